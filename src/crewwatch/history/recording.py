"""A run's facts with their times, kept until they are played. Memory does not grow with their number."""

import heapq
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.statuses import TASK_ACTIVE, RunState
from crewwatch.system.users import owner_of

_FACTS_IN_A_BLOCK = 10_000
_MOST_FACTS_AT_ONCE = 20_000


class Moment(NamedTuple):
    at: float
    facts: list[f.Fact]


class _TapeBlock(NamedTuple):
    """Some moments, sorted by time, and where they lie in the file."""

    began_at: float
    offset: int
    size: int


class Tape:
    """The tapes of all runs share one temporary file. All are recorded before any is played."""

    def __init__(self, key: RunKey, file: IO[bytes]) -> None:
        self.key = key
        self._file = file
        self._blocks: list[_TapeBlock] = []
        self._first_status: f.RunStatus | None = None

    def __bool__(self) -> bool:
        """False if no fact had a time."""
        return bool(self._blocks)

    @property
    def began_at(self) -> float:
        return min(block.began_at for block in self._blocks)

    def record(self, facts: Iterable[f.Fact], read_at: float, *, in_order: bool) -> None:
        """Facts that are not `in_order` come one file after another, and are sorted."""
        by_time: dict[float, list[f.Fact]] = defaultdict(list)
        waiting: list[f.Fact] = []
        at = 0.0
        count = 0
        for fact in facts:
            if self._first_status is None and isinstance(fact, f.RunStatus):
                self._first_status = fact
            # A fact with no time of its own goes with the one before it, or else with the first that has one.
            if (own_at := _time_of(fact, read_at)) is not None:
                at = max(at, own_at) if in_order else own_at
            waiting.append(fact)
            if at:
                by_time[at] += waiting
                waiting = []
                count += 1
            if count == _FACTS_IN_A_BLOCK:
                self._write(by_time)
                by_time.clear()
                count = 0
        if by_time:
            self._write(by_time)

    def moments(self) -> Iterator[Moment]:
        """Facts of one time are one moment, even from two blocks, unless they are very many."""
        at = self.began_at
        facts: list[f.Fact] = [f.Opened(since=0.0, user=owner_of(self.key.root)), f.Behind(False)]
        facts += self._status_at_start(at)
        for moment in self._in_order():
            if moment.at != at or len(facts) > _MOST_FACTS_AT_ONCE:
                yield Moment(at, facts)
                facts = []
            at = moment.at
            facts += moment.facts
        yield Moment(at, facts)

    def _write(self, by_time: dict[float, list[f.Fact]]) -> None:
        data = zlib.compress(msgspec.msgpack.encode(sorted(by_time.items())), 1)
        self._blocks.append(_TapeBlock(min(by_time), self._file.tell(), len(data)))
        self._file.write(data)

    def _in_order(self) -> Iterator[Moment]:
        """A block is read only when its time has come."""
        due: list[tuple[float, int, deque[Moment] | None]] = []
        for number, block in enumerate(self._blocks):
            heapq.heappush(due, (block.began_at, number, None))
        while due:
            _, number, moments = heapq.heappop(due)
            moments = moments or self._read(self._blocks[number])
            yield moments.popleft()
            if moments:
                heapq.heappush(due, (moments[0].at, number, moments))

    def _read(self, block: _TapeBlock) -> deque[Moment]:
        self._file.seek(block.offset)
        return deque(msgspec.msgpack.decode(zlib.decompress(self._file.read(block.size)), type=list[Moment]))

    def _status_at_start(self, began_at: float) -> list[f.Fact]:
        """A status file holds only the last status. Until then the run was running, as far as anybody can tell."""
        status = self._first_status
        if status is None or status.at <= began_at:
            return []
        # Its earlier pauses are unknown too, and would look like a deadlock of its graph.
        return [replace(status, status=RunState.RUNNING, at=began_at, awaits="", asker="", has_graph=False)]


def _time_of(fact: f.Fact, read_at: float) -> float | None:
    at: float | None
    if isinstance(fact, f.TaskStatus):
        at = fact.started_at if fact.status in TASK_ACTIVE else fact.finished_at
    else:
        at = getattr(fact, "at", None)
    # A reader stamps what has no time with the time of reading.
    return at if at and at < read_at else None
