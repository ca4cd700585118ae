"""What a report keeps of a run's events and samples as they stream past, in bounded memory."""

import bisect
import heapq
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import msgspec

from crewwatch.core.model.facts import Fact, Logged, Proc, Resumed, TurnBegan
from crewwatch.core.model.run import Run
from crewwatch.core.model.stats import Stats
from crewwatch.history.turns import Turns

_GAPS = 15
_MAX_POINTS = 600
_MAX_PROCESSES = 1000
_OF_THE_RUN = frozenset({Logged, Resumed, TurnBegan})


class Pause(NamedTuple):
    """A stretch with no event, and the event that ended it."""

    seconds: float
    ended_at: float
    event: str
    task: str


class Events:
    """The longest pauses in the log, the turns, and the time of the run's end. With `keep`, every event, on disk."""

    def __init__(self, *, keep: bool) -> None:
        self.gaps: list[Pause] = []
        self.ended_at: float | None = None
        self.turns = Turns()
        self._last_at: float | None = None
        self._spool: IO[bytes] | None = tempfile.TemporaryFile() if keep else None  # noqa: SIM115 - `kept` closes it

    def watch(self, facts: Sequence[Fact]) -> Sequence[Fact]:
        # A worker's log has none of these, and is most of a long run.
        if not self.turns.latest and _OF_THE_RUN.isdisjoint(map(type, facts)):
            return facts
        for fact in facts:
            if type(fact) is Logged:
                self._note(fact)
            elif type(fact) is Resumed:
                self.ended_at = None
            elif type(fact) is TurnBegan:
                self.turns.begin(fact)
            elif self.turns.latest:
                self.turns.note(fact)
        return facts

    def kept(self) -> Iterator[Logged]:
        if self._spool:
            with self._spool as spool:
                spool.seek(0)
                yield from (msgspec.json.decode(line, type=Logged) for line in spool)

    def _note(self, event: Logged) -> None:
        if self._last_at and event.at - self._last_at > 1:
            push = heapq.heappush if len(self.gaps) < _GAPS else heapq.heappushpop
            push(self.gaps, Pause(event.at - self._last_at, event.at, event.event, event.task))
        self._last_at = event.at
        if event.ends_run:
            self.ended_at = self.ended_at or event.at
        if self._spool:
            self._spool.write(msgspec.json.encode(event) + b"\n")


class Point(NamedTuple):
    at: float
    rss: int
    cpu: float


@dataclass(slots=True)
class Series:
    """Thinned by merging neighbours. Each point keeps the peaks of those that it stands for."""

    points: list[Point] = field(default_factory=list)
    _stride: int = 1
    _merged: int = 0

    def add(self, point: Point) -> None:
        if self._merged % self._stride:
            self.points[-1] = _merge(self.points[-1], point)
        else:
            if len(self.points) == _MAX_POINTS:
                self.points = list(map(_merge, self.points[::2], self.points[1::2]))
                self._stride *= 2
            self.points.append(point)
        self._merged += 1

    def near(self, at: float) -> Point | None:
        """The last point before a time, if the series covers it."""
        index = bisect.bisect(self.points, at, key=lambda point: point.at)
        return self.points[index - 1] if index and at <= self.points[-1].at + 2 * self._stride else None


def _merge(first: Point, second: Point) -> Point:
    return Point(first.at, max(first.rss, second.rss), max(first.cpu, second.cpu))


@dataclass(slots=True)
class ProcessSummary:
    first: Proc
    last: Proc
    rss: Stats = field(default_factory=Stats)
    cpu: Stats = field(default_factory=Stats)


class Sighting(NamedTuple):
    at: float
    proc: Proc
    cpu: float


class ProcessId(NamedTuple):
    pid: int
    start: int


@dataclass(slots=True)
class Resources:
    series: dict[str, Series] = field(default_factory=dict)  # by task; the leader's name is empty
    processes: dict[ProcessId, ProcessSummary] = field(default_factory=dict)
    count: int = 0
    first: Sighting | None = None
    last: Sighting | None = None

    def watch(self, run: Run, at: float) -> None:
        """Call after each sample has been folded."""
        for owner in dict.fromkeys(run.processes.owners.values()):
            tree = run.tree_of(owner)
            self.series.setdefault(owner, Series()).add(Point(at, tree.rss, tree.cpu_pct))
            for pid, proc in tree.procs.items():
                self._note(Sighting(at, proc, tree.proc_pct.get(pid, 0.0)))
        if len(self.processes) > 2 * _MAX_PROCESSES + len(run.processes.owners):
            self._keep_the_largest(run)

    def _note(self, sighting: Sighting) -> None:
        proc = sighting.proc
        key = ProcessId(proc.pid, proc.start)
        if key not in self.processes:
            self.processes[key] = ProcessSummary(proc, proc)
        process = self.processes[key]
        process.last = proc
        process.rss.add(proc.rss)
        process.cpu.add(sighting.cpu)
        self.count += 1
        self.first = self.first or sighting
        self.last = sighting

    def _keep_the_largest(self, run: Run) -> None:
        """Live processes are kept too, because they may still grow."""
        live = run.processes.owners
        ranked = sorted(self.processes, key=lambda key: (key.pid not in live, -self.processes[key].rss.peak))
        self.processes = {key: self.processes[key] for key in ranked[: _MAX_PROCESSES + len(live)]}
