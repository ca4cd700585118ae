"""Telling a transcript from its copies: a sync tool's conflict copy, a backup or a restore.

One conversation may be resumed in several places at once, so ids and times do not prove a copy. Only content does.
"""

from contextlib import suppress

from crewwatch.sources.io.files import read_part
from crewwatch.system import fs

# Rows carry ids and times, so two files that agree for this long at one offset agree before it too.
_COMPARED = 4096


def lead_of(path: str, over: str) -> int | None:
    """By how many bytes a file continues another. None unless it holds all that the other does."""
    with suppress(OSError):
        # The shorter is measured first, so that a backup which keeps up with its original never seems to be ahead.
        size = fs.lstat(over).st_size
        lead = fs.lstat(path).st_size - size
        start = max(0, size - _COMPARED)
        if size and lead >= 0 and read_part(path, start, size - start) == read_part(over, start, size - start):
            return lead
    return None
