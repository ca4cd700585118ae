"""What a job's runs come to when they follow each other closely, in constant work for each run."""

from math import remainder

from msgspec import Struct

from crewwatch.core.model.facts import JobRunEnded, TurnWork
from crewwatch.core.model.turn_endings import RunOutcome

# A check that runs each minute would pass any limit in the end, so a series begins anew after this long.
_LONGEST_SERIES = 86400.0
# Runs further apart than this may be on a schedule, and a scheduled check may rightly find the same each time.
_LOOP_PAUSE = 120.0
# A loop may sleep this long. Cron and timers start runs a whole number of minutes apart, give or take a little.
_SLOW_LOOP_PAUSE = 660.0
_START_JITTER = 5.0
# A run that calls no tool may be a check that the model answers, which a timer can make each minute.
_IDLE_LOOP_PAUSE = 30.0
_REMEMBERED_RUNS = 8
# A series has stopped advancing after this many runs in a row that showed no advance.
_STALE_RUNS = 5
WORDLESS_FAILURE = 1  # as TurnWork.failure


class RunSeries(Struct):
    """Runs with pauses that are short, or shorter than the runs."""

    began_at: float
    ended_at: float = 0.0
    runs: int = 0
    cost: float = 0.0
    tokens: int = 0
    highest_cost: float = 0.0  # of one run
    most_tokens: int = 0
    stale_runs: int = 0  # the latest that changed nothing, and finished no new prompt
    prompt: int = 0  # of the latest run
    commit: str = ""

    @property
    def is_advancing(self) -> bool:
        return self.stale_runs < _STALE_RUNS

    def add(self, run: JobRunEnded) -> None:
        self.ended_at = max(self.ended_at, run.at)
        self.runs += 1
        self.cost += run.cost or 0.0
        self.tokens += run.tokens
        self.highest_cost = max(self.highest_cost, run.cost or 0.0)
        self.most_tokens = max(self.most_tokens, run.tokens)
        has_changed = run.work.changes or run.commit != self.commit
        is_other_work = run.work.prompt == 0 or run.work.prompt != self.prompt
        advanced = has_changed or (is_other_work and run.outcome == RunOutcome.DONE)
        self.stale_runs = 0 if advanced else self.stale_runs + 1
        self.prompt = run.work.prompt
        self.commit = run.commit


class Rut(Struct):
    """Runs in a row that had one prompt and changed nothing. Each met the same failure, or called no tool."""

    began_at: float
    ended_at: float
    prompt: int
    failure: int  # 0 if they called no tool
    commit: str
    results: list[int]  # of the latest runs, as in TurnWork
    runs: int = 1
    last_began_at: float = 0.0
    slow_starts: int = 0  # the runs that began after a long pause
    punctual_starts: int = 0  # those of them that began as a schedule's do
    rested: float = 0.0  # in those pauses

    @property
    def is_slow(self) -> bool:
        return 2 * self.slow_starts >= self.runs

    @property
    def looks_scheduled(self) -> bool:
        return 2 * self.punctual_starts >= self.runs

    @property
    def mostly_rests(self) -> bool:
        return 2 * self.rested > self.ended_at - self.began_at

    def takes(self, run: JobRunEnded) -> bool:
        is_alike = (run.work.prompt, run.work.failure, run.commit) == (self.prompt, self.failure, self.commit)
        return is_alike and run.began_at - self.ended_at <= self._longest_pause

    def add(self, run: JobRunEnded) -> None:
        self.runs += 1
        pause = run.began_at - self.ended_at
        if pause > _LOOP_PAUSE:
            self.slow_starts += 1
            self.punctual_starts += abs(remainder(run.began_at - self.last_began_at, 60)) <= _START_JITTER
            self.rested += pause

    @property
    def _longest_pause(self) -> float:
        if not self.failure:
            return _IDLE_LOOP_PAUSE
        # A command that fails without a word is often a check that has found nothing.
        return _LOOP_PAUSE if self.failure == WORDLESS_FAILURE else _SLOW_LOOP_PAUSE


def series_after(series: RunSeries | None, run: JobRunEnded) -> RunSeries:
    """Runs that overlap end in any order, and so may those that are read late."""
    pause = max(_LOOP_PAUSE, run.at - run.began_at)
    if series is None or run.began_at > min(series.ended_at + pause, series.began_at + _LONGEST_SERIES):
        series = RunSeries(run.began_at)
    if run.at >= series.began_at - pause:
        series.add(run)
    return series


def rut_after(rut: Rut | None, run: JobRunEnded) -> Rut | None:
    """A run that failed or fell short has an alert of its own, and leaves a rut as it is."""
    work = run.work
    if run.outcome != RunOutcome.DONE:
        return None if work.changes else rut
    if not _got_nowhere(work):
        return None
    if rut is None or not rut.takes(run):
        rut = Rut(run.began_at, run.at, work.prompt, work.failure, run.commit, [])
    elif work.ends_on_failure or work.results in rut.results:
        rut.add(run)
    else:
        # A harmless failure may come before each run's real work, which then has new results.
        rut = Rut(run.began_at, run.at, work.prompt, work.failure, run.commit, rut.results)
    rut.last_began_at = run.began_at
    rut.ended_at = max(rut.ended_at, run.at)
    rut.results = [*rut.results, work.results][-_REMEMBERED_RUNS:]
    return rut


def _got_nowhere(work: TurnWork) -> bool:
    if work.changes:
        return False
    return bool(work.failure) if work.calls else bool(work.prompt)
