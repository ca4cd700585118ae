"""Finding tool calls that get nowhere, in constant work for each call."""

from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from crewwatch.core.model.facts import ToolResult, ToolStarted
from crewwatch.core.model.streaks import Streak, Streaks

MAX_PERIOD = 12
# A call is new unless it is among this many different ones before it.
_REMEMBERED = 128
# A stretch with nothing new survives a stray new call. It ends at the third new one in a dozen.
_NEW_CALLS = 3
_AMONG = 12
# A call that takes this long may be waiting for something, and the next few may look whether it has happened.
# Repeating those is no sign of being lost.
_SLOW_CALL = 10.0
_LOOKS_AFTER_WAITING = 3
# Compactions belong to one streak if at most this many calls lie between them.
_CALLS_BETWEEN_COMPACTIONS = 20
_MAX_OPEN_CALLS = 1024


class Call(Struct, frozen=True, gc=False):
    """Two calls are the same if all of this is."""

    tool: str
    arguments: int
    result: int
    polls: bool


@dataclass(slots=True)
class Loop(Streak):
    """A cycle of calls that came round at least twice. `count` is its rounds."""

    cycle: tuple[Call, ...] = ()
    calls_timed: int = 0
    tool_seconds: float = 0.0

    @property
    def tool_seconds_a_round(self) -> float:
        return self.tool_seconds / self.calls_timed * len(self.cycle)


@dataclass(slots=True)
class Cycles:
    loops: Streaks[Loop] = field(default_factory=Streaks)
    seen: int = 0
    recent: deque[Call] = field(default_factory=lambda: deque(maxlen=MAX_PERIOD))
    times: deque[float] = field(default_factory=lambda: deque(maxlen=2 * MAX_PERIOD))
    # By period: how many calls in a row were the same as the call one period before. Periods with none are left out.
    matches: dict[int, int] = field(default_factory=dict)

    def add(self, call: Call, at: float, seconds: float) -> None:
        self.seen += 1
        self.times.append(at)
        before = self.matches
        self.matches = {}
        if call not in self.recent:
            self.recent.append(call)
            self.loops.end()
            return
        for period, earlier in enumerate(reversed(self.recent), 1):
            if earlier == call:
                self.matches[period] = before.get(period, 0) + 1
        self.recent.append(call)
        periods = [period for period, matched in self.matches.items() if matched >= period]
        if not periods:
            self.loops.end()
            return
        # The cycle that explains the most calls wins. Of equals, `max` takes the first, which is the shortest.
        period = max(periods, key=lambda period: self.matches[period] + period)
        self._follow(period, self.matches[period] + period, at, seconds)

    def _follow(self, period: int, length: int, at: float, seconds: float) -> None:
        first = self.seen - length
        loop = self.loops.current
        if loop is None or loop.number != first or len(loop.cycle) != period:
            began_at = self.times[-min(length, len(self.times))]
            loop = self.loops.begin(Loop(first, began_at, at, cycle=tuple(self.recent)[-period:]))
        loop.count = length // period
        loop.last_at = at
        loop.calls_timed += 1
        loop.tool_seconds += seconds

    def end(self) -> None:
        self.recent.clear()
        self.matches = {}
        self.loops.end()


@dataclass(slots=True)
class Repeats:
    """Pairs each call with its result, and keeps the streaks that the rules on progress look at."""

    count: int = 0
    cycles: Cycles = field(default_factory=Cycles)
    nothing_new: Streaks[Streak] = field(default_factory=Streaks)  # calls that were made before, with the same result
    one_error: Streaks[Streak] = field(default_factory=Streaks)  # replies whose calls all gave the same error
    compactions: Streaks[Streak] = field(default_factory=Streaks)  # with little work between them
    started: deque[ToolStarted] = field(default_factory=lambda: deque(maxlen=_MAX_OPEN_CALLS))  # without a result yet
    batch: set[Call] = field(default_factory=set)  # the finished calls of the latest reply
    known: dict[int, None] = field(default_factory=dict)  # hashes of earlier calls, oldest first
    were_new: deque[bool] = field(default_factory=lambda: deque(maxlen=_AMONG))
    last_error: int | None = None
    calls_since_compaction: int = 0
    calls_since_waiting: int = 0

    def replied(self) -> None:
        self.started.clear()
        self.batch.clear()

    def finished(self, result: ToolResult) -> None:
        start = self._start_of(result)
        if start is None:
            return
        self.count += 1
        self.calls_since_compaction += 1
        if self.calls_since_compaction > _CALLS_BETWEEN_COMPACTIONS:
            self.compactions.end()
        call = Call(start.name, start.digest, result.digest, start.polls)
        self._note_error(result, first_of_reply=not self.batch)
        # The model saw no result before it made the other calls of one reply, so they are no repeats.
        if call in self.batch:
            return
        if len(self.batch) < _MAX_OPEN_CALLS:
            self.batch.add(call)
        seconds = result.at - start.at
        self.cycles.add(call, result.at, seconds)
        is_new = self._remember(call)
        self.calls_since_waiting = 0 if call.polls or seconds >= _SLOW_CALL else self.calls_since_waiting + 1
        if is_new or self.calls_since_waiting > _LOOKS_AFTER_WAITING:
            self._note_novelty(is_new, result.at)

    def compacted(self, at: float) -> None:
        streak = self.compactions.current or self.compactions.begin(Streak(self.count, at, at))
        streak.add(at)
        self.calls_since_compaction = 0

    def start_over(self) -> None:
        """After a new prompt, doing the same things again is not going round in circles."""
        self.cycles.end()
        self.known.clear()
        for streaks in (self.nothing_new, self.one_error, self.compactions):
            streaks.end()

    def _start_of(self, result: ToolResult) -> ToolStarted | None:
        """Where a format gives calls no ids they are all 0, so results pair with calls in order."""
        for start in self.started:
            if start.call == result.call:
                self.started.remove(start)
                return start
        return None

    def _remember(self, call: Call) -> bool:
        """Returns whether the call is new."""
        # Numbers hash alike in every process, which text does not.
        key = hash((call.arguments, call.result))
        if key in self.known:
            return False
        self.known[key] = None
        if len(self.known) > _REMEMBERED:
            del self.known[next(iter(self.known))]
        return True

    def _note_novelty(self, is_new: bool, at: float) -> None:
        self.were_new.append(is_new)
        if self.were_new.count(True) >= _NEW_CALLS:
            self.nothing_new.end()
        elif not is_new:
            streak = self.nothing_new.current or self.nothing_new.begin(Streak(self.count, at, at))
            streak.add(at)

    def _note_error(self, result: ToolResult, *, first_of_reply: bool) -> None:
        error = result.digest if result.failed else None
        if error != self.last_error:
            self.last_error = error
            self.one_error.end()
        if error is not None and first_of_reply:
            streak = self.one_error.current or self.one_error.begin(Streak(self.count, result.at, result.at))
            streak.add(result.at)
