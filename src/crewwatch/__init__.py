"""crewwatch: a monitor for hosts that run AI coding agents unattended.

The commands, settings and messages are the public interface. The modules are private.
"""

__version__ = "0.1.0"
