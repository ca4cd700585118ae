"""What ended a job, under a real systemd and by its journal."""

import json

import pytest

from crewwatch.core.model.statuses import StopCause
from crewwatch.procs.stops import cause_in_journal, time_limit_in
from tests.support.programs import SCRIPT, until
from tests.support.systemd import booted

KILLED = {"MESSAGE_ID": "d9b373ed55a64feb8242e02dbe79a49c", "UNIT_RESULT": "signal"}
OOM = {"MESSAGE_ID": "fe6faa94e7774663a0da52717891d8ef"}


@pytest.mark.parametrize(
    ("words", "seconds"),
    [("20 x", 20), ("-s KILL -k5 1.5h x -k", 5400), ("--kill 3 --fore 2m x", 120), ("inf x", 0), ("--new 5 x", 0)],
)
def test_the_limit_of_timeout(words, seconds):
    assert time_limit_in(("timeout", *words.split())) == seconds


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([OOM, {"JOB_TYPE": "stop"}], StopCause.UNIT_OOM),
        ([KILLED | {"UNIT_RESULT": "oom-kill"}], StopCause.UNIT_OOM),
        ([KILLED, {"JOB_TYPE": "start"}, OOM], None),
    ],
    ids=["a tool's OOM kill", "its result", "the next run's"],
)
def test_the_cause_in_a_journal(entries, cause):
    assert cause_in_journal(entries) == cause


# A Codex job that holds its transcript, and waits for the model.
JOB = """
exec 3>> $HOME/.codex/sessions/2026/01/01/rollout-$1.jsonl
row() { echo "{\\"timestamp\\":\\"$(date -u +%FT%T.%3NZ)\\",\\"type\\":\\"$1\\",\\"payload\\":{$2}}" >&3; }
row session_meta "\\"id\\":\\"$1\\",\\"cwd\\":\\"/home/dev\\",\\"source\\":\\"exec\\""
row event_msg '"type":"task_started"'
read line < /home/dev/never
"""
SERVICES = {
    "limit": ("RuntimeMaxSec=4", "stopped by systemd at the time limit of limit.service"),
    "oneshot": ("Type=oneshot\nTimeoutStartSec=4", "stopped by systemd at the time limit of oneshot.service"),
    "stopped": ("Type=oneshot", "stopped by a stop or restart of stopped.service"),
    "mine": ("RuntimeMaxSec=4", "stopped by systemd at the time limit of mine.service"),
    "killed": ("Restart=always\nRestartSec=0", "in killed.service) ended before its work was done"),
}
SETUP = """
mkdir -p /home/dev/.codex/sessions/2026/01/01; ln -s /bin/sh /home/dev/codex; mkfifo /home/dev/never
printf '[Service]\\nType=notify\\nUser=dev\\nDelegate=yes\\nRuntimeDirectory=user/1000\\n%s\\n%s\\n' \\
    Environment=XDG_RUNTIME_DIR=/run/user/1000 'ExecStart=/lib/systemd/systemd --user --unit=mine.service' \\
    > /etc/systemd/system/user@.service
chown -R dev: /home/dev
systemctl daemon-reload; systemctl start crewwatch
systemctl start --no-block limit oneshot stopped killed user@1000
"""


def test_the_system_unit_names_what_systemd_did_to_a_job(tmp_path):
    home = tmp_path / "machine/home/dev"
    (home / ".config/systemd/user").mkdir(parents=True)
    (home / "job").write_text(JOB)
    (tmp_path / "machine/etc/systemd/system").mkdir(parents=True)
    for name, (settings, _) in SERVICES.items():
        folder = home / ".config/systemd/user" if name == "mine" else tmp_path / "machine/etc/systemd/system"
        user = "" if name == "mine" else "User=dev"
        command = f"ExecStart=/home/dev/codex -c '. /home/dev/job' exec {name}"
        (folder / f"{name}.service").write_text(f"[Service]\n{user}\n{settings}\n{command}\n")

    with booted(tmp_path / "machine") as machine:

        def bound():
            return {run["unit"] for run in json.loads(machine.run(SCRIPT, "status", "--json", check=False))["runs"]}

        def pages():
            lines = machine.run("journalctl", "-q", "-o", "json", "--all", "CREWWATCH_RULE=worker_died").splitlines()
            return {entry["CREWWATCH_RUN"]: entry["MESSAGE"] for entry in map(json.loads, lines)}

        machine.give_to_user(home, 1000)
        machine.run(SCRIPT, "install", "--system")
        machine.run("sh", "-ec", SETUP)
        until(lambda: {"stopped.service", "killed.service"} <= bound(), lambda: machine.run("journalctl"))
        machine.run("sh", "-ec", "systemctl stop stopped; rm /home/dev/job; systemctl kill -s KILL killed")
        until(lambda: pages().keys() >= SERVICES.keys(), lambda: machine.run("journalctl"))
        found = pages()
        for name, (_, words) in SERVICES.items():
            assert words in found[name], machine.run("journalctl")
        assert "stopped by" not in found["killed"]
