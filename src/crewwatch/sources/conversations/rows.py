"""Helpers for dialects. Content stays raw bytes, to be hashed or skipped."""

import os
from zlib import crc32

from msgspec import Raw

from crewwatch.procs.view import ProcessView

_INTERPRETERS = ("node", "MainThread", "node-MainThread", "bun", "env")


def digest(content: bytes | Raw) -> int:
    return crc32(content)


def runs_script(process: ProcessView, name: str) -> bool:
    """Whether Node is running a script of this name, which has not yet renamed the process."""
    return process.name in _INTERPRETERS and name in map(os.path.basename, process.cmdline[1:3])
