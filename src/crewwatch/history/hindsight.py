"""Judging a run after the fact, and stored steps again, with the daemon's own fold and rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from crewwatch.core.alerting.alert import Alert, Change
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.engine import Engine
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.core.rules.outcome import PROBLEM_WAIT
from crewwatch.system.users import owner_of

# Rules that wait for an explanation have stopped waiting after this long.
_PAST_WAITS = PROBLEM_WAIT + 1.0


def fold_all(key: RunKey, batches: Iterable[Sequence[f.Fact]], wall: float) -> Run:
    """A run's state from the facts of its files, as if it were read at this moment."""
    run = Run(key, user=owner_of(key.root))
    now = Now(wall, wall)
    for facts in batches:
        for fact in facts:
            fold(run, fact, now)
    fold(run, f.Behind(False), now)
    return run


def judge(
    run: Run,
    policy: Policy,
    wall: float,
    samples: Iterable[tuple[float, f.Sample]] = (),
    on_sample: Callable[[float], None] = lambda _: None,
    leader_alive: bool | None = None,
) -> list[Alert]:
    """Play a folded run's samples through the rules on processes, then apply all rules to the result."""
    engine = Engine(policy.without(name for name, rule in policy.catalog.rules.items() if not rule.tree))
    engine.admit(run, (), Now(wall, wall))
    alerts: dict[str, Alert] = {}

    def step(fact: f.Fact, at: float) -> None:
        changes = engine.step(run.key, [fact], Now(at, min(at, wall)))
        alerts.update((alert.message.id, alert) for alert, _ in changes)

    for at, sample in samples:
        step(sample, at)
        on_sample(at)
    last_seen = run.leader.alive
    engine.set_policy(policy)
    engine.admit(run, alerts.values(), Now(wall, wall))
    alive = last_seen if leader_alive is None else leader_alive
    fold(
        run,
        f.Sample(gone=tuple(run.processes.owners), leader_alive=alive),
        Now(wall, wall),
    )
    step(f.Tick(), wall + _PAST_WAITS)
    if engine.faults:
        raise engine.faults[0]
    return list(alerts.values())


def replay(history: Iterable[tuple[RunKey | None, f.Step]], policy: Policy, host: str) -> Iterator[Change]:
    """Stored steps through an engine, opening and closing runs and restarting as the daemon did."""
    engine = Engine(policy)
    engine.host.name = host
    shelved: dict[RunKey, tuple[Run, list[Alert]]] = {}
    for key, step in history:
        kinds = {type(fact): fact for fact in step.facts}
        if isinstance(started := kinds.get(f.Started), f.Started):
            shelved.update({open_key: engine.release(open_key) for open_key in list(engine.runs)})
            engine.start(started.host, engine.lifecycle.alert_sets[None].all(), step.now)
        if key and f.Opened in kinds:
            # The daemon may have put the run down with no step to say so, or have restarted before this history.
            if key in engine.runs:
                shelved[key] = engine.release(key)
            run, alerts = shelved.pop(key, (Run(key), []))
            engine.admit(run, alerts, step.now)
        if key is None or key in engine.runs:
            yield from engine.step(key, step.facts, step.now)
            if key and f.Closed in kinds:
                shelved[key] = engine.release(key)
