"""The error that is the user's to fix."""

from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, settings or input. The message names the cause and the fix; commands exit 2."""


def did_you_mean(given: str, known: Iterable[str], prefix: str = "") -> str:
    """A question that names the nearest known word. Empty if none is near."""
    import difflib

    near = difflib.get_close_matches(given, list(known), 1)
    return f"Did you mean {prefix}{near[0]}?" if near else ""
