"""Finding tool calls that get nowhere, in constant work for each call."""

from collections import Counter, deque
from itertools import islice

from msgspec import Struct, field

from crewwatch.core.model.facts import ToolResult, ToolStarted
from crewwatch.core.model.mutable import Mutable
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
# A failure that nobody has met for this long is over.
FAILURE_GAP = 900.0
_MAX_FAILURES = 32


class CallDigest(Struct, frozen=True, gc=False):
    """Two calls are the same if all of this is."""

    tool: str
    arguments: int
    result: int
    polls: bool


class CallLoop(Streak):
    """A cycle of calls that came round at least twice. `count` is its rounds."""

    cycle: tuple[CallDigest, ...] = ()
    calls_timed: int = 0
    tool_seconds: float = 0.0

    @property
    def tool_seconds_a_round(self) -> float:
        return self.tool_seconds / self.calls_timed * len(self.cycle)


class Cycles(Mutable):
    loops: Streaks[CallLoop] = field(default_factory=Streaks)
    seen: int = 0
    recent: deque[CallDigest] = field(default_factory=lambda: deque(maxlen=MAX_PERIOD))
    times: deque[float] = field(default_factory=lambda: deque(maxlen=2 * MAX_PERIOD))
    # By period: how many calls in a row were the same as the call one period before. Periods with none are left out.
    matches: dict[int, int] = field(default_factory=dict)

    def add(self, call: CallDigest, at: float, seconds: float) -> None:
        self.seen += 1
        self.times.append(at)
        if call not in self.recent:
            self.recent.append(call)
            # With no match there was no loop to end.
            if self.matches:
                self.matches = {}
                self.loops.end()
            return
        before = self.matches
        self.matches = {}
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
            loop = self.loops.begin(CallLoop(first, began_at, at, cycle=tuple(self.recent)[-period:]))
        loop.count = length // period
        loop.last_at = at
        loop.calls_timed += 1
        loop.tool_seconds += seconds

    def end(self) -> None:
        self.recent.clear()
        self.matches = {}
        self.loops.end()


class Repeats(Mutable):
    """Pairs each call with its result, and keeps the streaks that the rules on progress look at."""

    count: int = 0
    cycles: Cycles = field(default_factory=Cycles)
    nothing_new: Streaks[Streak] = field(default_factory=Streaks)  # calls that were made before, with the same result
    one_error: Streaks[Streak] = field(default_factory=Streaks)  # replies whose calls all gave the same error
    compactions: Streaks[Streak] = field(default_factory=Streaks)  # with little work between them
    no_new_call: Streaks[Streak] = field(default_factory=Streaks)  # answers that the agent went on from by itself
    answered_at: float | None = None  # of the latest reply, while it is not known to have made a call
    answers: int = 0
    started: deque[ToolStarted] = field(default_factory=lambda: deque(maxlen=_MAX_OPEN_CALLS))  # without a result yet
    batch: set[CallDigest] = field(default_factory=set)  # the finished calls of the latest reply
    known: dict[int, None] = field(default_factory=dict)  # hashes of earlier calls, oldest first
    were_new: deque[bool] = field(default_factory=lambda: deque(maxlen=_AMONG))
    last_error: int | None = None
    calls_since_compaction: int = 0
    calls_since_waiting: int = 0

    def replied(self) -> None:
        self.started.clear()
        self.batch.clear()

    def answered(self, at: float) -> None:
        """A good reply began. A reply may come in parts, so only now is it known that the one before made no call."""
        if self.answered_at is not None:
            self.answers += 1
            streak = self.no_new_call.current or self.no_new_call.begin(Streak(self.answers, self.answered_at, at))
            streak.add(at)
        self.answered_at = at

    def began(self, call: ToolStarted) -> None:
        self.started.append(call)
        self.answered_at = None

    def got_news(self) -> None:
        """Somebody else has given the agent something to answer."""
        self.answered_at = None
        self.no_new_call.end()

    def finished(self, result: ToolResult) -> CallDigest | None:
        """Returns the call, unless it is unknown or only repeats another of its reply."""
        start = self._start_of(result)
        if start is None:
            return None
        self.count += 1
        self.calls_since_compaction += 1
        if self.calls_since_compaction == _CALLS_BETWEEN_COMPACTIONS + 1:
            self.compactions.end()
        call = CallDigest(start.name, start.digest, result.digest, start.polls)
        if result.failed or self.last_error is not None:
            self._note_error(result, first_of_reply=not self.batch)
        # The model saw no result before it made the other calls of one reply, so they are no repeats.
        if call in self.batch:
            return None
        if len(self.batch) < _MAX_OPEN_CALLS:
            self.batch.add(call)
        seconds = result.at - start.at
        self.cycles.add(call, result.at, seconds)
        is_new = self._remember(call)
        self.calls_since_waiting = 0 if call.polls or seconds >= _SLOW_CALL else self.calls_since_waiting + 1
        if is_new or self.calls_since_waiting > _LOOKS_AFTER_WAITING:
            self._note_novelty(is_new, result.at)
        if is_new or call.polls:
            self.no_new_call.end()
        return call

    @property
    def is_waiting(self) -> bool:
        """Whether it has just waited on purpose, so that its latest call may only look whether that is over."""
        return any(call.polls for call in islice(reversed(self.cycles.recent), _LOOKS_AFTER_WAITING + 1))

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

    def _remember(self, call: CallDigest) -> bool:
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
        error = (result.error or result.digest) if result.failed else None
        if error != self.last_error:
            self.last_error = error
            self.one_error.end()
        if error is not None and first_of_reply:
            streak = self.one_error.current or self.one_error.begin(Streak(self.count, result.at, result.at))
            streak.add(result.at)


class RepeatedFailure(Streak):
    by_task: Counter[str] = field(default_factory=Counter)


class RepeatedFailures(Mutable):
    """Failures that a run's tasks meet again and again, whatever they do in between.

    One is over as soon as a call that gave it gives anything else, such as a success or fewer failed tests.
    """

    count: int = 0
    current: dict[int, RepeatedFailure] = field(default_factory=dict)  # by the result's digest
    ended: Streaks[RepeatedFailure] = field(default_factory=Streaks)
    last_given: dict[int, int] = field(default_factory=dict)  # the failure's digest, by the call's arguments

    def note(self, task: str, call: CallDigest, at: float, *, failed: bool) -> None:
        before = self.last_given.pop(call.arguments, None)
        if before is not None and (before != call.result or not failed):
            self._end(before)
        if not failed or not call.result:
            return
        self.last_given[call.arguments] = call.result
        if len(self.last_given) > _REMEMBERED:
            del self.last_given[next(iter(self.last_given))]
        self.count += 1
        failure = self._streak_of(call.result, at)
        # Subagents' files may be read in any order.
        failure.started_at = min(failure.started_at, at)
        failure.add(max(failure.last_at, at))
        failure.by_task[task] += 1

    def start_over(self) -> None:
        for digest in list(self.current):
            self._end(digest)

    def _streak_of(self, digest: int, at: float) -> RepeatedFailure:
        if digest in self.current and at - self.current[digest].last_at > FAILURE_GAP:
            self._end(digest)
        if digest not in self.current:
            if len(self.current) >= _MAX_FAILURES:
                self._end(min(self.current, key=lambda known: self.current[known].last_at))
            self.current[digest] = RepeatedFailure(self.count, at, at)
        return self.current[digest]

    def _end(self, digest: int) -> None:
        failure = self.current.pop(digest, None)
        if failure and failure.count > 1:
            self.ended.begin(failure)
            self.ended.end()
