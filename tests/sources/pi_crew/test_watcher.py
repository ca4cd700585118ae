"""Finding runs, and reading no more than has changed."""

import json
import shutil
from unittest import mock

import pytest

from crewwatch.core.model.facts import Now, RunKey
from crewwatch.procs.stat import read_stat
from crewwatch.procs.view import ProcessView
from crewwatch.sources.pi_crew import documents
from crewwatch.sources.pi_crew.cache import ManifestCache
from crewwatch.sources.pi_crew.reader import CrewReader
from crewwatch.sources.pi_crew.source import PiCrew
from crewwatch.sources.registry import ReadOnlyMemory
from crewwatch.store import snapshots
from crewwatch.system.inotify import Inotify
from crewwatch.system.watching import NoWatcher
from tests.support.crew import started
from tests.support.namespaces import among_the_pids_of, own_pids
from tests.support.programs import until


@pytest.mark.parametrize("way", ["registry", "user root", "markers", "pi teams", "later"])
def test_runs_are_found(daemons, home, tmp_path, python, way):
    daemon = daemons()
    shutil.rmtree(daemon.root.parent)
    daemon.configure("", discover=way not in {"pi teams", "later"})
    daemon.start(wrapper=own_pids())
    user_root = home / ".pi/agent/extensions/pi-crew"
    roots = {"user root": user_root, "pi teams": daemon.root.parent / ".pi/teams", "later": daemon.root}
    run = started(roots.get(way, tmp_path / "elsewhere/.crew"), leader=1)
    if way == "registry":
        (user_root / "state/runs").mkdir(parents=True)
        (user_root / "state/runs/active-run-index.json").write_text(json.dumps([{"stateRoot": str(run.folder)}]))
    elif way == "markers":
        python("input()", env=run.markers("build", 1), wrapper=among_the_pids_of(daemon.process))
    run.complete_after_sigkill("build")
    assert daemon.alert("worker_died", root=str(run.root))["source"] == "pi-crew"


def test_a_root_that_is_deleted_and_made_again(daemon):
    first = started(daemon.root, "team_1")
    first.complete_after_sigkill("build")
    daemon.alert("worker_died", run="team_1")
    first.set_status("completed")
    # Deleted before its end is read, it would be a running run that vanished.
    until(lambda: all(run.status == "completed" for run in daemon.status().runs), "its end to be read")
    shutil.rmtree(daemon.root.parent)
    daemon.lose_a_worker("team_2")
    assert len(daemon.alerts(severity="high")) == 2


def test_a_resume_of_one_old_run_among_many_is_found_by_the_sweep(night):
    night.wall -= 86400
    runs = []
    for _ in range(260):
        runs.append(night.run(watched=False))
        runs[-1].set_status("completed")
        night.proc.kill(runs[-1].leader)
    night.wall += 86400
    night.wait(1)
    for run in (runs[0], runs[-1]):
        run.resume()
    night.wait(6)
    assert runs[-1].name in [view.run for view in night.monitor.run_views()]
    night.wait(120)
    assert len(night.monitor.run_views()) == 2


def test_a_file_event_touches_its_own_run_and_file_alone(tmp_path):
    inotify = Inotify()
    cache = ManifestCache()
    now = Now(1e9, 1e9)
    runs = [started(tmp_path, name) for name in ("team_1", "team_2")]
    for run in runs:
        run.start("build")
        run.work("build")
    readers = [CrewReader(RunKey("pi-crew", str(tmp_path), run.name), None, cache, inotify) for run in runs]
    for reader in readers:
        reader.read(now, 2**20)
    counts = cache.counts.copy()

    for name in ("agents.json", "events.jsonl.seq", "agents/build/status.json"):
        runs[0].replace(name, {})
    assert not inotify.drain()
    runs[0].reply("build")
    assert inotify.drain()
    assert [reader.dirty for reader in readers] == [True, False]
    assert [type(fact).__name__ for fact in readers[0].read(Now(2e9, 2e9), 2**20)] == ["Reply"]
    assert cache.counts == counts

    # The event forces a stat, although the last was within the TTL.
    runs[0].set_status("failed")
    inotify.drain()
    assert readers[0].read(now, 2**20)[-1].status == "failed"
    for closing in (*readers, inotify):
        closing.close()


def test_a_task_list_is_taken_again_only_if_it_says_something_new(tmp_path, monkeypatch):
    run = started(tmp_path)
    run.start("build")
    reader = CrewReader(RunKey("pi-crew", str(tmp_path), run.name), None, ManifestCache(), NoWatcher())
    reader.read(Now(1e9, 1e9), 2**20)
    task_facts = mock.Mock(wraps=documents.task_facts)
    monkeypatch.setattr(documents, "task_facts", task_facts)

    def read_after_writing(document):
        run.replace("tasks.json", document)
        reader.sweep()
        return [type(fact).__name__ for fact in reader.read(Now(1e9, 1e9), 2**20)]

    task = run.tasks["build"]
    assert read_after_writing([task | {"heartbeat": {"lastSeenAt": run.now()}}]) == []
    assert not task_facts.called
    assert read_after_writing("no list") == ["Unlisted", "BlindSpot"]
    assert read_after_writing([task]) == ["TaskStatus", "BlindSpot"]
    assert read_after_writing([task | {"status": "failed"}]) == ["TaskStatus"]
    reader.close()


def test_the_manifest_cache(tmp_path):
    run = started(tmp_path)
    cache = ManifestCache()
    for t, stats in ((0.0, 1), (0.24, 1), (0.26, 2)):
        cache.manifest(str(run.folder), t)
        assert cache.counts == {"stats": stats, "parses": 1}
    run.set_status("completed")
    assert cache.manifest(str(run.folder), 0.3).manifest.status == "running"
    assert cache.manifest(str(run.folder), 0.6).manifest.status == "completed"


def test_a_run_that_is_catching_up_delays_no_other_and_is_not_judged(night):
    small, large = night.run(), night.run()
    large.begin("build", calls=0)
    large.api_error("build", 2)
    large.write("agents/build/events.jsonl", (large.folder / "agents/build/events.jsonl").read_bytes() * 5000)
    small.complete_after_sigkill("build")
    night.pass_time(1)
    night.monitor.run_pass(night.now)
    assert [message.rule for message in night.monitor.outbox.queues["test"].waiting.values()] == ["worker_died"]
    assert night.monitor.busy
    night.wait(1)
    assert night.first("api_error_storm").message.value == 10_002


def test_a_long_past_is_refolded_in_pieces_after_a_restart(night, monkeypatch):
    """As after an upgrade, when no snapshot can be used."""
    monkeypatch.setattr(snapshots, "unpack", lambda *_: None)
    large, small = night.run(), night.run()
    large.begin("build")
    large.write("agents/build/events.jsonl", (large.folder / "agents/build/events.jsonl").read_bytes() * 9999)
    night.wait(2)
    night.stop()
    small.complete_after_sigkill("build")
    night.start(settle=False)
    assert [view.run for view in night.monitor.run_views()] == [small.name]
    assert [message.rule for message in night.monitor.outbox.queues["test"].waiting.values()] == ["worker_died"]
    night.wait(1)
    assert night.task(large, "build").tool_calls == 10_000


def test_a_first_run_is_found_as_soon_as_the_registry_is_made(home, tmp_path):
    inotify = Inotify()
    source = PiCrew(ReadOnlyMemory({}), inotify)
    source.configure([], discover=True)
    # The clock stands still, so no regular look can find the run.
    now = Now(1e9, 1e9)

    def found():
        inotify.drain()
        keys = []
        while source.busy:
            keys += source.scan(now)
        return [key.run for key in keys]

    assert found() == []
    run = started(tmp_path / "shop/.crew")
    folder = home
    for name in (".pi/agent", "extensions", "pi-crew/state/runs"):
        folder /= name
        folder.mkdir(parents=True, exist_ok=True)
        assert found() == []
    (folder / "active-run-index.json").write_text(json.dumps([{"stateRoot": str(run.folder)}]))
    assert found() == [run.name]
    inotify.close()


def test_a_background_runner_shows_where_its_run_is(night, tmp_path):
    run = started(tmp_path / "elsewhere/.crew", "goal_1_loop")
    runner = night.proc.spawn("node")
    words = ["node", "/opt/background-runner.ts", "--cwd", f"{tmp_path}/elsewhere/src", "--run-id", run.name]
    (night.proc.path / f"{runner.pid}/cmdline").write_text("\0".join(words))
    source = PiCrew(ReadOnlyMemory({}), NoWatcher())
    source.configure([], discover=True)
    proc = str(night.proc.path)
    assert source.claim(ProcessView(proc, runner.pid, read_stat(proc, runner.pid))) is None
    assert [listed.key.run for listed in source.listing()] == [run.name]
