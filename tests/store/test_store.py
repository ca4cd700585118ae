"""Retention, and stores of released formats."""

import os
import shutil
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from crewwatch.core.model.facts import Silence, Started
from crewwatch.history import replay
from crewwatch.store import marks, retention, schema
from crewwatch.store.database import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The alerts in the stored example of each format.
STORED_ALERTS = {
    1: ["worker_died", "false_completion", "stalled"],
    2: ["worker_died", "stalled"],
    3: ["worker_died", "stalled"],
}


def stored_runs(night):
    with closing(Store.for_reading(night.state)) as store:
        return [run.name for run in store.runs()]


def size(night):
    return sum(path.stat().st_size for path in night.state.iterdir())


def noisy(run, lines):
    """Facts that do not deflate."""
    data = (b'{"type": "%s"}\n' % os.urandom(30).hex().encode() for _ in range(lines))
    run.write("events.jsonl", b"".join(data))


def test_old_runs_go_and_are_not_announced_again(night):
    night.configure("[store]\nmax_age = '1d'")
    runs = []
    for _ in range(3):
        runs.append(night.run())
        runs[-1].fail("build")
        runs[-1].end_failed()
        night.wait(10)
        night.pass_time(10 * 3600)
    night.wait(2)
    assert stored_runs(night) == [run.name for run in runs[1:]]
    night.stop()
    night.wait(10)
    assert len(night.told()) == 3


def test_the_oldest_runs_go_when_it_is_too_large(night):
    night.configure("[store]\nmax_size = '1MB'")
    for _ in range(12):
        noisy(run := night.run(), 5000)
        run.set_status("completed")
        night.wait(10)
    night.stop()
    assert 0.2e6 < size(night) < 1e6
    assert stored_runs(night)[-1] == run.name


def test_one_live_run_larger_than_the_store_keeps_its_totals_and_alerts(night):
    night.configure("[store]\nmax_size = '1MB'")
    run = night.run()
    run.begin("build", calls=2)
    run.complete_after_sigkill("docs")
    noisy(run, 40_000)
    night.wait(5)
    night.stop()
    assert size(night) < 1e6
    run.work("build")
    night.wait(5)
    assert night.task(run, "build").tool_calls == 3
    assert night.told() == [("high", "worker_died", "docs")]


def test_a_checkpoint_that_hangs_on_a_busy_disk_delays_no_alert(night):
    run = night.run()
    with night.disk.stuck():
        noisy(run, 20_000)
        night.wait(2)
        run.complete_after_sigkill("build")
        night.wait(1)
        assert (night.told(), night.stored()) == ([("high", "worker_died", "build")], [])
    night.stop()
    assert [alert.message.rule for alert in night.stored()] == ["worker_died"]


def test_an_idle_monitor_writes_nothing(night):
    night.run().set_status("completed")
    night.wait(70)
    before = {path: path.stat().st_mtime_ns for path in night.state.iterdir()}
    night.wait(600)
    assert {path: path.stat().st_mtime_ns for path in night.state.iterdir()} == before


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
def test_a_store_of_each_released_format_opens_whole(night, cli, version):
    shutil.copy(FIXTURES / f"store-v{version}.db", night.state / schema.FILE)
    options = ["--state-dir", night.state, "--json"]
    ever = ["--since", "36500d", *options]
    alerts = cli("alerts", "--all", *ever).json
    assert [alert["rule"] for alert in alerts] == STORED_ALERTS[version]
    assert cli("report", "team_00000000000001_run", *options).json["summary"]["totalTokens"]["input"] == 4000
    assert cli("replay", *ever).json["unchanged"] == 2
    assert [run["status"] for run in cli("status", "--all", *ever).json["runs"]] == ["running", "completed"]

    night.configure("[store]\nmax_age = '36500d'")
    night.start()
    assert [message.rule for message in night.monitor.recorder.outboxes()["mqtt"].values()] == [
        "worker_died",
        "stalled",
    ]
    assert [task.tokens.input for view in night.monitor.run_views() for task in view.tasks] == [1000]
    night.stop()
    assert sorted(path.name for path in night.state.iterdir()) == [schema.FILE, "usage.db"]


@pytest.mark.parametrize(("version", "outcomes"), [(1, []), (2, []), (3, ["unfinished"])])
def test_jobs_are_read_from_a_store_of_each_format(night, version, outcomes):
    shutil.copy(FIXTURES / f"store-v{version}.db", night.state / schema.FILE)
    for opening in (Store.for_reading, Store.for_writing):
        with closing(opening(night.state)) as store:
            assert [run.outcome for job in store.jobs() for run in job.recent] == outcomes
            assert store.incidents() == []


def test_a_long_run_is_pruned_a_few_rows_at_a_time(night, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS", 3)
    run = night.run()
    run.begin("build")
    run.steady("build", 45, every=1)
    run.succeed("build")
    run.set_status("completed")
    night.wait(10)
    night.stop()
    with closing(Store.for_writing(night.state)) as store:
        (stored,) = store.runs()
        rows = [store._value("SELECT count(*) FROM steps")]
        while store.prune(night.wall + 1, 1e9):
            rows.append(store._value("SELECT count(*) FROM steps"))
        assert (store.runs(), rows[-1], store.meta("horizon")) == ([], 0, stored.updated)
    assert rows[0] > 12
    assert max(before - after for before, after in pairwise(rows)) <= 6


def test_replay_reads_only_its_period_and_knows_the_silences_set_before_it(night):
    with marks.SILENCES.editing(night.state, night.wall) as current:
        current.append(Silence("quiet", night.wall + 86400, task="docs"))
    run = night.run()
    run.complete_after_sigkill("old")
    run.set_status("completed")
    night.wait(10)
    long_run = night.run()
    long_run.complete_after_sigkill("early")
    night.wait(3)
    night.stop()
    night.wait(3)
    night.pass_time(3 * 3600)
    since = night.wall
    for task in ("build", "docs"):
        long_run.complete_after_sigkill(task)
    night.wait(5)
    night.stop()

    with closing(Store.for_reading(night.state)) as store:
        history = list(store.history(since - 3600))
    assert {key.run for key, _ in history if key} == {long_run.name}
    assert not [fact for _, step in history for fact in step.facts if isinstance(fact, Started)]
    result = replay.compare(night.state, night.settings.policy(), since)
    pages = [(message.rule, message.task) for message in result.alerts if message.severity == "high"]
    assert pages == [("worker_died", "build")]
    assert (result.added, result.removed, result.changed) == ([], [], [])
