"""Finding and reading runs with no daemon, and judging them afterwards."""
