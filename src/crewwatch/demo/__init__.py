"""A staged pi-crew run with real processes, for `crewwatch demo`."""
