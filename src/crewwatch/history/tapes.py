"""Playing runs from their files on their own clock, as if a daemon had been there.

Only the files are known. There are no processes, so nothing can be found dead, and the clock of a
run stops with its last record.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import GRACE, RESUME_WAIT
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.turn_endings import RunOutcome
from crewwatch.core.rules.outcome import PROBLEM_WAIT
from crewwatch.core.text import encodable
from crewwatch.history.player import Player
from crewwatch.history.recording import Tape

# Rules wait this long for a run's other files after something has changed.
_SETTLING = (GRACE + 0.1, PROBLEM_WAIT + GRACE)
# Otherwise time passes in steps of this many seconds, which grow to a tenth of a long silence.
_TICK = 10.0
# A longer silence is counted as this much work, since the agent was probably waiting for a person.
_LONGEST_GAP = 900.0
# These facts change no status, so nothing has to settle after them.
_RECORDS = (f.SignOfLife, f.Reply, f.ToolStarted, f.ToolEnded, f.ToolResult, f.Logged)


class PastOutcome(NamedTuple):
    run: str
    job: str | None
    outcome: RunOutcome
    reason: str
    alert: str | None  # the id of the announced alert that stands for it, which may be another run's


class PlayedTapes(NamedTuple):
    alerts: list[Message]  # each time that one fired or escalated
    agent_seconds: float
    outcomes: list[PastOutcome]


def play(tapes: Iterable[Tape], policy: Policy, host: str, since: float) -> PlayedTapes:
    """All runs share one engine, so that an outage across runs is one page here too."""
    return _Schedule(Player(policy, host), since).play(tapes)


class _Schedule:
    """Says when each run takes its next step."""

    def __init__(self, player: Player, since: float) -> None:
        self._player = player
        self._since = since
        self._alerts: list[Message] = []
        self._agent_seconds = 0.0
        self._outcomes: list[PastOutcome] = []
        self._muted_by: dict[str, str] = {}  # by id, for the alerts that nobody was told of

    def play(self, tapes: Iterable[Tape]) -> PlayedTapes:
        numbers = count()
        due = [(tape.began_at, next(numbers), self._follow(tape)) for tape in tapes]
        heapq.heapify(due)
        host_at = 0.0
        while due:
            at, _, run = heapq.heappop(due)
            if at - host_at >= _TICK:
                host_at = at
                self._step(None, [f.Tick()], at)
            if (next_at := next(run, None)) is not None:
                heapq.heappush(due, (next_at, next(numbers), run))
            if not due:
                self._step(None, [f.Tick()], at)
        return PlayedTapes(self._alerts, self._agent_seconds, self._outcomes)

    def _follow(self, tape: Tape) -> Iterator[float]:
        """Plays one run. It yields the time of its next step, and goes on when all other runs have got there."""
        key = tape.key
        run = self._player.open(key, Now(tape.began_at, tape.began_at))
        settling: list[float] = []
        last_at = tick_at = tape.began_at
        for at, facts in tape.moments():
            while True:
                next_tick = min([*settling[:1], self._next_tick(key, tick_at, last_at, at)])
                if next_tick >= at:
                    break
                yield next_tick
                tick_at = next_tick
                settling = [due for due in settling if due > tick_at]
                self._step(key, [f.Sample()], tick_at)
            if at > self._since:
                self._agent_seconds += len(run.active) * min(at - last_at, _LONGEST_GAP)
            yield at
            last_at = at
            self._step(key, facts, at)
            if not all(isinstance(fact, _RECORDS) for fact in facts):
                settling = sorted([*settling[:1], *(at + wait for wait in _SETTLING)])
        may_be_resumed = any(task.may_be_resumed(Now(last_at, last_at)) for task in run.tasks.values())
        for wait in (*_SETTLING, RESUME_WAIT + GRACE) if may_be_resumed else _SETTLING:
            yield last_at + wait
            self._step(key, [f.Sample()], last_at + wait)
        engine = self._player.engine
        if news := engine.job_news(key, [f.Closed()], Now(last_at + wait, last_at + wait)):
            self._step(None, news, last_at + wait)
        job = engine.origin(key).job_name
        _, alerts = engine.release(key)
        if last_at >= self._since and (ending := ending_of(run)):
            alert = (
                self._announced_for(_standing_for(alerts))
                if ending.outcome in (RunOutcome.UNFINISHED, RunOutcome.FAILED)
                else None
            )
            self._outcomes.append(PastOutcome(encodable(run.name), job, ending.outcome, ending.reason, alert))

    def _announced_for(self, alert_id: str | None) -> str | None:
        """A failure may be muted by its run's own warning, and that by an earlier run's."""
        seen = set()
        while alert_id in self._muted_by and alert_id not in seen:
            seen.add(alert_id)
            alert_id = self._muted_by[alert_id]
        return alert_id

    def _next_tick(self, key: RunKey, tick_at: float, last_at: float, next_at: float) -> float:
        if key in self._player.engine.resting:
            return next_at
        due = max(last_at, tick_at + max(_TICK, (tick_at - last_at) / 10))
        # A silence is looked at just before it ends, when it is longest.
        just_before = next_at - 0.001
        if next_at - last_at > _TICK and tick_at < just_before < due:
            return just_before
        return due

    def _step(self, key: RunKey | None, facts: Sequence[f.Fact], at: float) -> None:
        changes = self._player.step(key, facts, Now(at, at))
        for alert, _ in changes:
            if alert.muted_by and not alert.told:
                self._muted_by[alert.message.id] = alert.muted_by
            else:
                self._muted_by.pop(alert.message.id, None)
        if at >= self._since:
            self._alerts += [change.alert.message for change in changes if change.fires]


def _standing_for(alerts: Sequence[Alert]) -> str | None:
    """Of a run that ended badly: its latest finding above low, or the alert that was announced in its place."""
    serious = [alert for alert in alerts if alert.natural != "low" and (alert.told or alert.muted_by)]
    latest = max(serious, key=lambda alert: (alert.message.kind == "finding", alert.t, bool(alert.told)), default=None)
    if latest is None:
        return None
    return latest.message.id if latest.told else latest.muted_by
