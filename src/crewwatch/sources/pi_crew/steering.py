"""The file through which pi-crew sends messages to a worker. It holds the only trace of a turn limit."""

from collections.abc import Iterable

from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import RunKey
from crewwatch.core.text import signal_of
from crewwatch.sources.io.files import read_part
from crewwatch.sources.pi_crew.paths import ID
from crewwatch.system import fs

_WARNING = b"You have reached your turn limit"
_TAIL = 2**16


def turn_limit_facts(key: RunKey, facts: Iterable[f.Fact]) -> list[f.Fact]:
    """For the exits among these facts. pi-crew warns a worker at the limit, and signals it a few turns later."""
    found: list[f.Fact] = []
    for fact in facts:
        if type(fact) is not f.Exited or fact.stopped or not ID.fullmatch(fact.task):
            continue
        if (fact.signal or signal_of(fact.code)) in {"SIGTERM", "SIGKILL"}:
            warned_at = _warned_at(f"{key.root}/artifacts/{key.run}/steering/{fact.task}.jsonl")
            if warned_at is not None:
                found.append(f.OverLimit(fact.task, warned_at, fact.pid, "turn limit"))
    return found


def _warned_at(path: str) -> float | None:
    try:
        status = fs.lstat(path)
        text = read_part(path, -_TAIL, _TAIL)
    except OSError:
        return None
    return status.st_mtime if _WARNING in text else None
