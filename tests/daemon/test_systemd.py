"""The units, `install`, and the journal, against the real programs."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from crewwatch.core.alerting.messages import notice
from crewwatch.delivery.outputs.journal import ALERT_MESSAGE_ID
from crewwatch.system.systemd import status_line
from tests.support.crew import started
from tests.support.namespaces import Journald
from tests.support.programs import CREWWATCH, PATIENCE, REPOSITORY, SCRIPT, program, stop, until
from tests.support.systemd import booted


def analyze(*words):
    done = subprocess.run([program("systemd-analyze"), *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("kind", "flags"), [("user", []), ("system", ["--system"])])
def test_shipped_and_installed_units_verify(cli, tmp_path, kind, flags):
    cli("install", "--unit-dir", tmp_path, *flags)
    assert f"\nExecStart={SCRIPT} watch\n" in (tmp_path / "crewwatch.service").read_text()
    for folder in (tmp_path, REPOSITORY / "systemd" / kind):
        analyze("verify", "--recursive-errors=no", folder / "crewwatch.service")


def test_the_system_unit_scores_at_most_2_5():
    analyze("security", "--offline=true", "--threshold=25", REPOSITORY / "systemd/system/crewwatch.service")


def test_install_prints_the_next_commands_and_keeps_the_users_files(cli, home):
    settings = home / ".config/crewwatch/config.toml"
    unit = home / ".config/systemd/user/crewwatch.service"
    settings.unlink()
    printed = cli("install").out
    assert "systemctl --user enable --now crewwatch" in printed
    assert "loginctl enable-linger" in printed
    assert settings.read_text() == (REPOSITORY / "config/config.toml").read_text()
    settings.write_text("# mine")
    unit.write_text("# mine too")
    cli("install", "--state-dir", "/srv/my 100% state")
    assert (settings.read_text(), unit.with_suffix(".service.old").read_text()) == ("# mine", "# mine too")
    assert '--state-dir "/srv/my 100%% state"' in unit.read_text()


@pytest.fixture
def journald():
    journald = Journald()
    yield journald
    stop(journald.process)


def entries(machine, *matches):
    return [json.loads(line) for line in machine.run("journalctl", "-q", "-o", "json", "--all", *matches).splitlines()]


@pytest.fixture
def journaled(daemons, journald, broker):
    daemon = daemons(broker.start().setting)
    daemon.argv[daemon.argv.index("json")] = "journal"
    daemon.start(ready=False, wrapper=journald.inside)
    until(lambda: entries(journald, "CREWWATCH_EVENT=ready"))
    yield daemon
    journald.process.kill()


def test_journal_fields(journaled, journald):
    run = started(journaled.root, leader=1)
    run.complete_after_sigkill("build\nPRIORITY=0")
    until(lambda: entries(journald, "CREWWATCH_RULE=worker_died"))
    for rule, write in {
        "api_error_storm": lambda: run.api_error("docs", 3),
        "run_problem": lambda: run.event("task.model_dropped", "docs"),
    }.items():
        write()
        until(lambda: entries(journald, f"CREWWATCH_RULE={rule}"))
    run.reply("docs")
    until(lambda: entries(journald, "CREWWATCH_STATE=resolved"))

    names = ("PRIORITY", "CREWWATCH_SEVERITY", "CREWWATCH_STATE", "CREWWATCH_TASK")
    found = [entry for entry in entries(journald, f"CREWWATCH_RUN={run.name}") if "missing" not in entry["MESSAGE"]]
    assert [tuple(entry[name] for name in names) for entry in found] == [
        ("3", "high", "firing", "build PRIORITY=0"),
        ("4", "medium", "firing", "docs"),
        ("6", "low", "firing", "docs"),
        ("5", "medium", "resolved", "docs"),
    ]
    assert found[1]["CREWWATCH_ALERT_ID"] == found[3]["CREWWATCH_ALERT_ID"]
    assert found[1]["CREWWATCH_PROJECT"] == "shop"
    warnings = journald.run("journalctl", "-t", "crewwatch", "-p", "warning")
    assert "devbox: MEDIUM api_error_storm: shop (pi-crew): docs got 3 errors" in warnings
    assert "the test was written and read back" in journald.run(*CREWWATCH, "doctor", "--send-test", *journaled.options)


def test_journalctl_explains_an_alert_once_the_catalog_is_installed(journaled, journald):
    started(journaled.root, leader=1).complete_after_sigkill("build")
    (entry,) = until(lambda: entries(journald, f"MESSAGE_ID={ALERT_MESSAGE_ID}", "CREWWATCH_RULE=worker_died"))
    # The mounts keep the catalog inside this journald's own namespace.
    journald.run("sh", "-ec", "mount -t tmpfs none /usr/local/lib; mount -t tmpfs none /var/lib")
    journald.run(*CREWWATCH, "install", "--catalog")
    explained = journald.run("journalctl", "-x", "CREWWATCH_RULE=worker_died")
    assert "Subject: crewwatch alert: worker_died" in explained
    assert f"crewwatch show {entry['CREWWATCH_ALERT_ID']}" in explained


def test_the_status_line_names_the_worst_active_alert(daemons, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}{os.getpid()}")
        systemd.settimeout(PATIENCE)
        variables = {"NOTIFY_SOCKET": f"@{tmp_path.name}{os.getpid()}", "WATCHDOG_USEC": "1000"}
        daemon = daemons().start(env=os.environ | variables)
        until(lambda: systemd.recv(999).endswith(b"STATUS=Live runs: 0. No active alerts."))
        daemon.lose_a_worker()
        until(lambda: systemd.recv(999).endswith(b"Live runs: 1. 1 active alert: high worker_died in shop (pi-crew)"))


def test_the_system_daemons_status_line_names_no_project_since_any_user_can_read_it(monkeypatch):
    monkeypatch.setenv("CREWWATCH_ALL_USERS", "1")
    alert = replace(notice("stalled", "high", "devbox", "", "", 0.0), project="shop")
    assert status_line(1, [alert]) == "Live runs: 1. 1 active alert: high stalled"


def test_a_frozen_journald_delays_nothing_and_loses_nothing(journaled, journald, broker):
    client = broker.listen()
    run = started(journaled.root, leader=1)
    journald.signal("STOP")
    # More than its socket holds.
    count = int(Path("/proc/sys/net/unix/max_dgram_qlen").read_text()) + 30
    for number in range(count):
        run.complete_after_sigkill(f"task{number}")
    until(lambda: len(client.on("+/+/alerts/+/worker_died")) == count)
    assert journaled.output("log").waiting > 0
    journald.signal("CONT")
    until(lambda: len(entries(journald, "CREWWATCH_RULE=worker_died")) == count)


def let_a_shipper_read(machine):
    """The steps of docs/outputs.md, with `dev` as the shipper's group."""
    steps = """
        install -d -o crewwatch -g dev -m 2750 /var/log/crewwatch-alerts
        cd /etc/systemd/system/crewwatch.service.d
        printf '[Service]\\nReadWritePaths=/var/log/crewwatch-alerts\\n' > shipper.conf
        printf '[alert_file]\\npath = "/var/log/crewwatch-alerts/alerts.jsonl"\\n' > /etc/crewwatch/config.toml
    """
    machine.run("sh", "-ec", steps)


def read_alerts(machine, group):
    as_user = ["setpriv", "--reuid=1000", f"--regid={group}", "--clear-groups"]
    return machine.run(*as_user, "cat", "/var/log/crewwatch-alerts/alerts.jsonl", check=False)


# Runs each command in one process, and prints their exit statuses and output.
COMMANDS = """
import io, json, sys
from crewwatch.cli import main
results = []
for words in sys.argv[1:]:
    sys.stdout = sys.stderr = io.TextIOWrapper(io.BytesIO(), write_through=True)
    results.append([main(words.split()), sys.stdout.buffer.getvalue().decode()])
json.dump(results, sys.__stdout__)
"""


def commands_of(machine, user, *commands):
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "env", f"HOME=/home/{user}"]
    return json.loads(machine.run(*as_user, sys.executable, "-c", COMMANDS, *commands))


def check_that_users_have_only_their_own(machine, run, alert_id):
    """The run and its alert are dev's."""
    reading = ["status --json", "alerts --all --json", "jobs --json", "usage --by run --json", f"show {alert_id}"]
    *read, ack, silence = commands_of(machine, "ops", *reading, f"ack {alert_id}", "silence --for 1h")
    assert [status for status, _ in (*read, ack, silence)] == [0, 0, 0, 0, 2, 2, 0], read
    assert not any(run.name in text or "/home/dev" in text for _, text in (*read, ack, silence))

    *read, ack = commands_of(machine, "dev", *reading, f"ack {alert_id}")
    assert all(status == 0 and run.name in text for status, text in read), read
    status = json.loads(read[0][1])
    assert (status["silences"], status["alerts"][0]["silenced_by"]) == ([], None)
    assert "Acknowledged 1 alert" in ack[1]


def test_the_system_unit_under_a_real_systemd(tmp_path):
    with booted(tmp_path / "machine") as machine:

        def shown(name):
            return machine.run("systemctl", "show", "--value", "-p", name, "crewwatch")

        def logged(*matches):
            return until(lambda: entries(machine, "-t", "crewwatch", *matches), lambda: machine.run("journalctl"))

        machine.run(SCRIPT, "install", "--system")
        hasten = "mkdir -p $0; printf '[Service]\\nWatchdogSec=8\\nRestartSec=0\\n' > $0/test.conf"
        machine.run("sh", "-c", hasten, "/etc/systemd/system/crewwatch.service.d")
        machine.run("systemctl", "daemon-reload")
        machine.run("systemctl", "start", "crewwatch")
        assert shown("SubState") == "running"

        home = tmp_path / "machine/home/dev"
        run = started(tmp_path / "dev/.pi/agent/extensions/pi-crew", leader=1)
        run.complete_after_sigkill("build")
        run.reply("build")
        run.write("../../../../../../../secret", b'{"type": "run.budget_abort", "message": "canary"}\n')
        machine.give_to_user(tmp_path / "dev", 1000)
        (tmp_path / "dev").rename(home)
        (alert,) = logged("CREWWATCH_RULE=worker_died")
        assert (alert["PRIORITY"], alert["_SYSTEMD_UNIT"]) == ("3", "crewwatch.service")
        assert alert["_UID"] == machine.run("id", "-u", "crewwatch")
        assert 0 < int(alert["_UID"]) < 1000
        assert [item["rule"] for item in json.loads(machine.run(SCRIPT, "alerts", "--json"))] == ["worker_died"]

        check_that_users_have_only_their_own(machine, run, alert["CREWWATCH_ALERT_ID"])

        events = home / ".pi/agent/extensions/pi-crew/state/runs" / run.name / "events.jsonl"
        events.unlink()
        events.symlink_to("/home/dev/secret")
        assert "symbolic link" in logged("CREWWATCH_RULE=monitor_blind")[0]["MESSAGE"]

        machine.run(SCRIPT, "silence", "--rule", "run_problem", "--for", "1h")
        settings = machine.files / "etc/crewwatch/config.toml"
        settings.write_text(settings.read_text().replace("#group =", "group ="))
        machine.run("systemctl", "reload", "crewwatch")
        logged("CREWWATCH_EVENT=reloaded")
        assert run.name in commands_of(machine, "ops", "status --json")[0][1]
        good = settings.read_text()
        settings.write_text("[store]\noutbox = 'many'")
        assert machine.run("sh", "-c", "systemctl reload crewwatch; echo $?") == "1"
        assert "store.outbox" in logged("CREWWATCH_EVENT=reload_failed")[0]["MESSAGE"]
        settings.write_text(good)

        let_a_shipper_read(machine)
        machine.run("systemctl", "daemon-reload")
        machine.run("systemctl", "restart", "crewwatch")
        events.unlink()
        until(lambda: "monitor_blind" in read_alerts(machine, group=1000), lambda: machine.run("journalctl"))
        assert read_alerts(machine, group=1001) == ""

        stuck = shown("MainPID")
        machine.run("sh", "-c", f"kill -{signal.SIGSTOP} {stuck}")
        until(lambda: shown("NRestarts") == "1" and shown("SubState") == "running", lambda: machine.run("journalctl"))
        assert shown("MainPID") != stuck
        machine.run("systemctl", "stop", "crewwatch")
        assert shown("Result") == "success"
        journal = machine.run("journalctl")
        assert "Watchdog timeout" in journal
        assert "canary" not in journal
        assert "silences_unreadable" not in journal
        assert len(logged("CREWWATCH_RULE=worker_died")) == 1
