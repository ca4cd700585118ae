"""Settings: what there is (`model`), and how it is read (`loader`)."""

from crewwatch.config.loader import config_path, load
from crewwatch.config.model import Settings

__all__ = ["Settings", "config_path", "load"]
