"""Driving the daemon's own engine through the past, for `report`, `backtest` and `replay`."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from crewwatch.core.alerting.alert import Alert, AlertChange
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.engine import Engine
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.core.rules.outcome import PROBLEM_WAIT

# Rules that wait for an explanation have stopped waiting after this long.
_PAST_WAITS = PROBLEM_WAIT + 1.0


class Player:
    """A run that is put down keeps its state and its alerts, and goes on from them when it is opened again."""

    def __init__(self, policy: Policy, host: str = "") -> None:
        self.engine = Engine(policy)
        self.engine.start(host, [], Now(0.0, 0.0))
        self._put_down: dict[RunKey, tuple[Run, list[Alert]]] = {}

    def open(self, key: RunKey, now: Now) -> Run:
        if key in self.engine.runs:
            self.put_down(key)
        run, alerts = self._put_down.pop(key, (Run(key), []))
        self.engine.admit(run, alerts, now)
        return run

    def put_down(self, key: RunKey) -> None:
        self._put_down[key] = self.engine.release(key)

    def step(self, key: RunKey | None, facts: Sequence[f.Fact], now: Now) -> list[AlertChange]:
        """The daemon survives a bug in a rule. A command raises it, since its answer would be wrong."""
        changes = self.engine.step(key, facts, now)
        if self.engine.faults:
            raise self.engine.faults[0]
        if key and (news := self.engine.job_news(key, facts, now)):
            changes += self.step(None, news, now)
        return changes

    def replay(self, history: Iterable[tuple[RunKey | None, f.Step]]) -> Iterator[AlertChange]:
        """Take stored steps, opening and closing runs and restarting as the daemon did."""
        engine = self.engine
        for key, step in history:
            kinds = {type(fact): fact for fact in step.facts}
            if isinstance(started := kinds.get(f.Started), f.Started):
                for open_key in list(engine.runs):
                    self.put_down(open_key)
                engine.start(started.host, engine.lifecycle.alert_sets[None].all(), step.now)
            if key and f.Opened in kinds:
                self.open(key, step.now)
            if key is None or key in engine.runs:
                # A bug that the daemon survived at the time is part of what is replayed.
                yield from engine.step(key, step.facts, step.now)
                if key and f.Closed in kinds:
                    self.put_down(key)


def judge(
    run: Run,
    policy: Policy,
    wall: float,
    samples: Iterable[tuple[float, f.Sample]] = (),
    on_sample: Callable[[float], None] = lambda _: None,
    leader_alive: bool | None = None,
) -> list[Alert]:
    """Play a folded run's samples through the rules on processes, then apply all rules to the result."""
    now = Now(wall, wall)
    player = Player(policy.without(name for name, rule in policy.catalog.rules.items() if not rule.tree))
    player.engine.admit(run, (), now)
    alerts: dict[str, Alert] = {}

    def step(fact: f.Fact, at: float) -> None:
        changes = player.step(run.key, [fact], Now(at, min(at, wall)))
        alerts.update((alert.message.id, alert) for alert, _ in changes)

    for at, sample in samples:
        step(sample, at)
        on_sample(at)
    alive = run.leader.alive if leader_alive is None else leader_alive
    player.engine.set_policy(policy)
    player.engine.admit(run, alerts.values(), now)
    fold(run, f.Sample(gone=tuple(run.processes.owners), leader_alive=alive), now)
    step(f.Tick(), wall + _PAST_WAITS)
    return list(alerts.values())
