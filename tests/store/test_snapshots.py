"""A restart starts from a run's snapshot, and ends in the same state as if it had folded everything."""

import os
import pickle
import sqlite3
import zlib
from contextlib import closing

import pytest

from crewwatch.core.engine import refold
from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.run import Run
from crewwatch.store import schema, snapshots
from crewwatch.store.database import Store


@pytest.fixture
def old_run(night):
    """A run with thousands of facts, whose daemon has stopped."""
    night.configure("[rules.tool_churn]\nenabled = false")
    run = night.run()
    run.begin("build", calls=250)
    run.api_error("build", 3)
    night.wait(3)
    run.work("build", 2)
    night.wait(3)
    night.stop()
    return run


def test_few_facts_are_left_to_fold_and_the_state_is_the_same(night, old_run):
    with closing(Store.for_reading(night.state)) as store:
        (stored,) = store.runs()
        run, steps = store.latest_state(stored, stored.key)
        steps = list(steps)
        assert 0 < sum(len(step.facts) for step in steps) < 50
        assert refold(run, steps) == refold(Run(stored.key), store.steps(stored.id))


@pytest.mark.parametrize("change", ["data", "substr(data, 1, 200)", "x'00' || data"])
def test_a_restart_loses_nothing_whatever_became_of_the_snapshot(night, old_run, change):
    with closing(sqlite3.connect(night.state / schema.FILE)) as db, db:
        assert db.execute(f"UPDATE snapshots SET data = {change}").rowcount == 1
    old_run.work("build")
    night.wait(3)
    assert night.task(old_run, "build").tool_calls == 253
    assert night.told() == [("medium", "api_error_storm", "build")]


def test_a_sound_snapshot_from_another_version_of_the_model_is_not_used(monkeypatch):
    key = RunKey("pi-crew", "/shop/.crew", "first")
    data = snapshots.pack(Run(key))
    assert snapshots.unpack(data, key) == Run(key)
    monkeypatch.setattr(snapshots, "_model_version", lambda: b"upgraded")
    assert snapshots.unpack(data, key) is None


def test_a_snapshot_can_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    version = snapshots.pack(Run(None))[:8]
    assert snapshots.unpack(version + zlib.compress(pickle.dumps(Trap())), None) is None
    assert not (tmp_path / "made").exists()
