"""Staged agents with real processes, for `crewwatch demo`."""
