"""The error that is the user's to fix."""


class UsageError(Exception):
    """Bad usage, settings or input. The message names the cause and the fix; commands exit 2."""
