"""A run's final state does not depend on the order in which its files are read."""

import shutil
from collections import defaultdict
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.core.model.views import run_view
from crewwatch.history.player import judge
from crewwatch.sources.registry import sources_for
from tests.support.crew import Crew


class Taped(Crew):
    """Keeps each file's writes, to be made later."""

    def __init__(self, root):
        self.second = 1.8e9
        self.writes = defaultdict(list)
        super().__init__(root, "team_1", lambda: self.second)

    def replace(self, name, document):
        self.second += 0.1
        self.writes[name].append((Crew.replace, deepcopy(document)))

    def append(self, name, line):
        self.second += 0.1
        self.writes[name].append((Crew.append, line))


def script(run):
    run.set_status("running")
    run.set_task("c", dependsOn=["a", "b"])
    for pid, task in enumerate("ab", 5000):
        run.start(task, pid)
        run.set_task(task, checkpoint={"childPid": pid})
        run.work(task, 3)
    run.api_error("a", 4)
    run.exit("a", 5000)
    run.finish("a")
    run.exit("b", 5001, 1)
    run.finish("b", "failed", "No luck")
    run.set_status("failed")
    run.resume("b")
    for pid, task in enumerate("bc", 5002):
        run.start(task, pid)
        run.set_task(task, checkpoint={"childPid": pid})
        run.work(task, 2)
        run.exit(task, pid, *((None, "SIGKILL") if task == "c" else ()))
        run.finish(task)
    run.set_status("completed")


def outcome(root, batches):
    """Make the script's writes in batches of (which file, how many), reading after each; then the rest at once."""
    script(taped := Taped(root))
    key = RunKey("pi-crew", str(root), "team_1")
    now = Now(2e9, 2e9)
    target = Crew(root, "team_1", lambda: now.wall)
    target.folder.mkdir(parents=True)
    run = Run(key)
    reader = sources_for([])["pi-crew"].open(key, None)

    def write(name, count):
        for method, content in taped.writes[name][:count]:
            method(target, name, content)
        del taped.writes[name][:count]

    def read():
        nonlocal now
        now = Now(now.t + 1, now.wall + 1)
        reader.sweep()
        for fact in reader.read(now, 2**20):
            fold(run, fact, now)

    for choice, count in batches:
        if unfinished := sorted(name for name, left in taped.writes.items() if left):
            write(unfinished[choice % len(unfinished)], count)
            read()
    for name in sorted(taped.writes):
        write(name, None)
    for _ in range(6):
        read()
    reader.close()
    shutil.rmtree(root)
    run.reading.behind = False
    alerts = {(a.message.rule, a.message.task) for a in judge(run, Settings().policy(), now.wall) if not a.muted_by}
    view = run_view(run, now)
    return replace(view, cost=round(view.cost, 6)), run.life, {t.id: t.durations() for t in run.tasks.values()}, alerts


@pytest.fixture(scope="module")
def root(new_folder):
    return new_folder() / "root"


@pytest.fixture(scope="module")
def read_at_the_end(root):
    expected = outcome(root, [])
    assert {("worker_died", "c"), ("false_completion", "a"), ("task_failed", "b")} <= expected[-1]
    return expected


@settings(max_examples=30)
@given(batches=st.lists(st.tuples(st.integers(0, 59), st.integers(1, 6)), min_size=60, max_size=60))
def test_any_interleaving_ends_in_the_same_state(root, read_at_the_end, batches):
    assert outcome(root, batches) == read_at_the_end
