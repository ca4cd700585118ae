"""The daemon on a host in trouble."""

import os
import resource
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.crew import started
from tests.support.namespaces import unshare
from tests.support.programs import until


def test_its_own_disk_fills_and_is_freed(daemons, broker):
    client = broker.start().listen()
    daemon = daemons(broker.setting)
    daemon.state.mkdir()
    daemon.start(wrapper=unshare(f"mount -t tmpfs -o size=2m none {daemon.state}"))
    daemon.state = Path(f"/proc/{daemon.process.pid}/root{daemon.state}")
    with open(daemon.state / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(3 * 2**20))
    alert = daemon.lose_a_worker("team_meanwhile")
    assert "has 0B free" in daemon.alert("disk_exhaustion", severity="high")["summary"]
    assert "store cannot be written" in daemon.alert("monitor_blind")["summary"]
    assert {"worker_died", "disk_exhaustion"} <= {alert["rule"] for alert in client.alerts(2)}

    (daemon.state / "filler").unlink()
    daemon.alert("monitor_blind", state="resolved")
    assert alert["id"].encode() in b"".join(path.read_bytes() for path in daemon.state.glob("crewwatch.db*"))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_start_on_a_disk_that_is_really_full_sends_what_was_waiting(daemons, broker, ending):
    daemon = daemons(broker.setting).start()
    alert = daemon.lose_a_worker()
    daemon.stop(ending)
    client = broker.start().listen()
    saved = daemon.state.rename(daemon.state.with_name("saved"))
    daemon.state.mkdir()
    fill = f"cp {saved}/crewwatch.db* {daemon.state}; cat /dev/zero > {daemon.state}/filler 2>/dev/null || true"
    daemon.start(wrapper=unshare(f"mount -t tmpfs -o size=2m none {daemon.state}; {fill}"))
    assert client.alerts(1)[0] == alert
    daemon.alert("disk_exhaustion")


def test_a_corrupt_store_is_set_aside_and_reported(daemons):
    daemon = daemons()
    daemon.state.mkdir()
    (daemon.state / "crewwatch.db").write_bytes(garbage := b"not a database " * 500)
    assert "corrupt" in daemon.start().alert("monitor_blind")["summary"]
    assert Path(daemon.event("store_corrupt")["moved_to"]).read_bytes() == garbage
    alert = daemon.lose_a_worker()
    assert alert["id"] in [stored["id"] for stored in daemon.json("alerts")]


def test_damage_inside_a_stored_run_costs_no_alert_and_no_totals(daemon):
    run = started(daemon.root)
    run.start("build")
    run.work("build", 3)
    until(lambda: (task := daemon.task("build")) and task.tool_calls == 3)
    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "crewwatch.db")) as db, db:
        db.execute("UPDATE steps SET data = randomblob(40)")
    run.complete_after_sigkill("docs")
    daemon.start().event("store_corrupt")
    daemon.alert("worker_died")
    assert daemon.task("build").tool_calls == 3


def test_a_newer_store_is_refused_untouched(daemon):
    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "crewwatch.db")) as db:
        db.execute("PRAGMA user_version = 99")
    before = {path.name: path.read_bytes() for path in daemon.state.iterdir()}
    for command in ("watch", "status", "alerts"):
        assert "format 99, from a newer crewwatch" in daemon.command(command, expect=2).stderr
    assert {path.name: path.read_bytes() for path in daemon.state.iterdir()} == before


def test_a_second_daemon_is_refused(daemon):
    assert "already running" in daemon.command("watch", expect=2).stderr
    assert daemon.status().daemon.pid == daemon.process.pid


def test_an_inotify_overflow(daemon):
    run = started(daemon.root)
    run.start("build")
    until(lambda: daemon.task("build"))
    daemon.process.send_signal(signal.SIGSTOP)
    with open(run.folder / "a.lock", "wb", buffering=0) as a, open(run.folder / "b.lock", "wb", buffering=0) as b:
        for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
            a.write(b".")
            b.write(b".")
    run.complete_after_sigkill("build")
    daemon.process.send_signal(signal.SIGCONT)
    daemon.event("file_events_lost")
    assert daemon.alert("worker_died")["late"] is False


def test_exhausted_watches(daemons):
    daemon = daemons().start(wrapper=unshare("echo 1 > /proc/sys/user/max_inotify_watches"))
    daemon.lose_a_worker()
    assert "max_user_watches" in daemon.event("cannot_watch_files")["fix"]


def test_too_few_descriptors(daemons):
    daemon = daemons().start(wrapper=["sh", "-c", 'ulimit -n 40; exec "$@"', "sh"])
    run = started(daemon.root)
    for number in range(100):
        run.start(f"task{number}")
        run.work(f"task{number}")
    run.api_error("task99", 3)
    daemon.alert("api_error_storm", task="task99")
    assert daemon.status().runs[0].tokens.input == 100_000
    assert daemon.alerts(rule="monitor_blind") == []


def test_no_descriptor_at_all_for_a_while(daemon):
    run = started(daemon.root)
    run.start("build")
    until(lambda: daemon.task("build"))
    soft, hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, hard))
    run.complete_after_sigkill("build")
    assert "too many open files" in daemon.alert("monitor_blind")["summary"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
    daemon.alert("worker_died")
    until(lambda: not daemon.status().alerts)
    assert daemon.alerts(rule="leader_died") == []


def test_an_unreadable_run_harms_no_other(daemons):
    daemon = daemons()
    closed = started(daemon.root, "team_closed")
    os.chmod(closed.folder / "manifest.json", 0)
    # Without its capabilities even root is refused.
    daemon.start(wrapper=[*unshare(""), "setpriv", "--bounding-set=-all"])
    assert "manifest.json: permission denied" in daemon.alert("monitor_blind", run="team_closed")["summary"]
    daemon.lose_a_worker()
    os.chmod(closed.folder / "manifest.json", 0o600)
    daemon.alert("monitor_blind", state="resolved")


def test_sighup_reloads_and_keeps_the_old_settings_if_the_new_are_bad(daemon):
    daemon.configure("[rules.worker_died]\nseverity = 'medium'")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.event("reloaded")
    daemon.configure("[rules.worker_died]\nseverity = 'loud'")
    daemon.process.send_signal(signal.SIGHUP)
    assert "rules.worker_died.severity" in daemon.event("reload_failed")["reason"]
    assert daemon.lose_a_worker()["severity"] == "medium"
    assert daemon.stop() == 0


def test_it_writes_nothing_under_a_root(daemon):
    daemon.stop()
    started(daemon.root).complete_after_sigkill("build")

    def snapshot():
        return {path: path.stat().st_ctime_ns for path in daemon.root.parent.rglob("*")}

    before = snapshot()
    daemon.start().alert("worker_died")
    daemon.command("report", "latest")
    assert snapshot() == before
