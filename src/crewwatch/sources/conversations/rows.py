"""Helpers for dialects. Content stays raw bytes, to be hashed or skipped."""

import os
import re
from zlib import crc32

from msgspec import Raw

from crewwatch.core.model.statuses import Refusal
from crewwatch.procs.view import ProcessView

_REFUSALS = {
    Refusal.CREDIT: re.compile(r"(?i)\b402\b|credit balance|insufficient.(quota|credit|funds|balance)|billing"),
    Refusal.USAGE_LIMIT: re.compile(r"(?i)usage.limit|hit your .{0,20}limit|quota"),
    Refusal.LOGIN: re.compile(r"(?i)\b401\b|unauthorized|authentication|(invalid|incorrect|no) .{0,8}api.key|/login"),
}
_INTERPRETERS = ("node", "MainThread", "node-MainThread", "bun", "env")


def digest(content: bytes | Raw) -> int:
    return crc32(content)


def refusal_in(error: str) -> Refusal | None:
    """What an error's words say, for agents that give it no code."""
    return next((refusal for refusal, words in _REFUSALS.items() if words.search(error)), None)


def runs_script(process: ProcessView, name: str) -> bool:
    """Whether Node is running a script of this name, which has not yet renamed the process."""
    return process.name in _INTERPRETERS and name in map(os.path.basename, process.cmdline[1:3])
