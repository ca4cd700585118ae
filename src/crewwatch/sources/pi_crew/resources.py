"""What pi-crew's own sampler recorded, as samples."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Proc, Role, Sample
from crewwatch.core.model.run import Run
from crewwatch.core.units import epoch
from crewwatch.sources.io.files import decode
from crewwatch.sources.io.loose import amount, pid
from crewwatch.sources.io.tail import Tail

# One tick's rows are written within this many seconds, and ticks are at least 0.1 s apart.
_TICK = 0.09
# A worker may be sampled a moment before its spawn is logged.
_EARLY = 2.0


class _SampleRow(Struct, gc=False, rename="camel"):
    ts: Any = None
    pid: Any = None
    ppid: Any = None
    label: Any = None
    rss_bytes: Any = None
    cpu_pct: Any = None


class _SampledOwner(NamedTuple):
    task: str
    role: Role


_ROW = msgspec.json.Decoder(_SampleRow)


def recorded_samples(run: Run, path: str) -> Iterator[tuple[float, Sample]]:
    """Every worker of a task counts, with its descendants. Raises OSError."""
    workers = {worker.pid: (task.id, worker) for task in run.tasks.values() for worker in task.workers.values()}
    before: dict[int, Proc] = {}
    before_at = None
    for at, rows in _ticks(path):
        elapsed = 0.0 if before_at is None else at - before_at
        spawned = {number: task for number, (task, worker) in workers.items() if at >= worker.spawned_at - _EARLY}
        procs: dict[int, Proc] = {}
        for number, row in rows.items():
            parent = pid(row.ppid) or 0
            known = before.get(number)
            owner = _owner(row, spawned.get(number), known, procs.get(parent))
            if owner is None:
                continue
            used = amount(row.cpu_pct) / 100 * elapsed
            if known:
                used += known.own
            procs[number] = Proc(
                number, parent, 0, owner.role, owner.task, owner.role, int(amount(row.rss_bytes)), used
            )
        gone = tuple(
            number for number, proc in before.items() if number not in procs or procs[number].task != proc.task
        )
        yield at, Sample(tuple(procs.values()), gone)
        before = procs
        before_at = at


def _owner(row: _SampleRow, works_for: str | None, known: Proc | None, parent: Proc | None) -> _SampledOwner | None:
    if works_for is not None:
        return _SampledOwner(works_for, "worker")
    if known:
        return _SampledOwner(known.task, known.role)
    if parent and parent.task != LEADER:
        return _SampledOwner(parent.task, "child")
    if row.label == "root":
        return _SampledOwner(LEADER, "leader")
    return None


def _ticks(path: str) -> Iterator[tuple[float, dict[int, _SampleRow]]]:
    """The rows of each of the sampler's ticks, by pid."""
    began = 0.0
    rows: dict[int, _SampleRow] = {}
    for line in _lines(path):
        row = decode(_ROW, line)
        if row is None or not (number := pid(row.pid)) or not (at := epoch(row.ts)):
            continue
        if rows and (number in rows or at - began > _TICK):
            yield began, rows
            rows = {}
        if not rows:
            began = at
        rows[number] = row
    if rows:
        yield began, rows


def _lines(path: str) -> Iterator[bytes]:
    with closing(Tail(path)) as tail:
        more = True
        while more:
            chunk = tail.read(2**18)
            more = chunk.more
            yield from chunk.lines
        yield tail.unfinished()
