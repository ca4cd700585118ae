"""The engine alone, with no files, on a clock that the test moves."""

from typing import NamedTuple

from crewwatch.core.alerting.catalog import Judging, RuleCatalog
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.engine import Engine, refold
from crewwatch.core.model import facts as f
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RunState
from crewwatch.core.rules.base import Rule
from crewwatch.core.rules.breach import Breach

# The wall clock at second 0, which is also when watching began.
EPOCH = 1_800_000_000


class Rig:
    def __init__(self, policy):
        self.t = 0
        self.changes = []
        self.steps = {}
        self.engine = Engine(policy)
        self.engine.start("devbox", [], self.now)

    @property
    def now(self):
        return f.Now(1000 + self.t, EPOCH + self.t)

    def open(self, key, *facts):
        """A running run whose backlog is these facts."""
        self.engine.admit(Run(key), [], self.now)
        running = f.RunStatus(RunState.RUNNING, self.now.wall)
        self.step(key, f.Opened(EPOCH, self.now.wall), running, *facts, f.Behind(False))
        return key

    def step(self, key, *facts):
        self.steps.setdefault(key, []).append((facts, self.now))
        self.changes += self.engine.step(key, facts, self.now)
        assert self.engine.faults == []

    def tick(self, seconds=1, fact=f.Tick()):  # noqa: B008 - facts are frozen
        """Move the clock, and judge once."""
        self.t += seconds
        self.step(None, f.Tick())
        for key in list(self.engine.runs):
            self.step(key, fact)

    def restart(self):
        """A new engine, which has only what a store would keep."""
        stored = {alert.message.id: alert for alert, _ in self.changes}.values()
        keys = list(self.engine.runs)
        self.engine = Engine(self.engine.policy)
        self.engine.start("devbox", [alert for alert in stored if alert.message.run is None], self.now)
        for key in keys:
            run = refold(Run(key), [Stored(facts, now) for facts, now in self.steps[key]])
            self.engine.admit(run, [alert for alert in stored if alert.message.run == key.run], self.now)

    def messages(self):
        return [alert.message for alert, announce in self.changes if announce]

    def latest(self, rule):
        """The rule's alert that changed last, announced or not."""
        return [alert for alert, _ in self.changes if alert.slot.rule == rule][-1]


class Stored(NamedTuple):
    facts: tuple
    now: f.Now


class Scripted(Rig):
    """Its only rules are made up, and find whatever the test says is wrong. One run is open, with tasks `a` and `b`."""

    def __init__(self, kinds, causes=(), settings=None, hints=None, **rule_fields):
        self.wrong = {}
        self._reported = 0
        rules = tuple(self._rule(name, kind, rule_fields) for name, kind in kinds.items())
        judging = Judging(signals=frozenset(), rules=rules, causes=tuple(causes), hints=hints or {})
        catalog = RuleCatalog({"toy": judging})
        super().__init__(Policy(catalog, settings, off=catalog.rules.keys() - kinds.keys()))
        self.key = self.open_run("first")

    def open_run(self, name, root="/root"):
        tasks = [f.TaskStatus(task, "running", started_at=self.now.wall) for task in "ab"]
        return self.open(f.RunKey("toy", root, name), *tasks)

    def breach(self, rule, where="a", run="first", **fields):
        """`where` is a task, "run" or "host"."""
        self.wrong[rule, where, run] = Breach(**{"summary": "Trouble", "hint": "Look."} | fields)

    def end_breach(self, rule, where="a", run="first"):
        del self.wrong[rule, where, run]

    def after(self, seconds=1):
        """Tick. Returns what was announced since the last call, such as "slow firing high"."""
        self.tick(seconds)
        messages = self.messages()
        news = messages[self._reported :]
        self._reported = len(messages)
        return [f"{message.rule} {message.state} {message.severity}" for message in news]

    def _rule(self, name, kind, fields):
        return Rule(
            name,
            kind,
            "high",
            "Made up.",
            varieties=("odd",),
            host=lambda *_: self.wrong.get((name, "host", "first")),
            run=lambda run, *_: self.wrong.get((name, "run", run.name)),
            task=lambda run, task, *_: self.wrong.get((name, task.id, run.name)),
            **fields,
        )
