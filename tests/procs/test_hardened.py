"""The kernel's evidence about another user's container, as the hardened system unit gets it under a real systemd."""

import json
import sys

from tests.support.programs import REPOSITORY, SCRIPT, until
from tests.support.systemd import booted

# The leader. Both of its workers wait with recv, and one is sent a slow stream.
LEADER = """
import os, socket, subprocess, sys, time
from pathlib import Path
from tests.support.crew import started
run = started(Path("/home/private/.crew"))
provider = socket.create_server(("127.0.0.1", 0))
wait = f"import socket; link = socket.create_connection({provider.getsockname()})\\nwhile link.recv(99): pass"
links = {}
for task in ("slow", "hung"):
    worker = subprocess.Popen([sys.executable, "-c", wait], env=run.markers(task, os.getpid()))
    links[task], _ = provider.accept()
    run.start(task, worker.pid)
    run.work(task)
while not os.path.exists("/home/end"):
    links["slow"].send(b"data: a few more tokens")
    time.sleep(0.1)
os._exit(7)
"""
CONTAINER = f"""
mount -t tmpfs -o uid=1000,mode=700 none /home/private; cd {REPOSITORY}
setpriv --reuid=1000 --regid=1000 --clear-groups {sys.executable} -B -c "$0"
sleep 600
"""


def test_a_contained_runs_stream_stall_and_exit_code(tmp_path):
    with booted(tmp_path / "machine") as machine:

        def alerts(rule):
            query = ("journalctl", "-q", "-o", "cat", f"CREWWATCH_RULE={rule}")
            until(lambda: machine.run(*query), lambda: machine.run("journalctl"))
            return [alert for alert in json.loads(machine.run(SCRIPT, "alerts", "--json")) if alert["rule"] == rule]

        machine.run(SCRIPT, "install", "--system")
        limits = "[rules]\nstalled.model = '7s'\nleader_died.after = '0s'"
        (machine.files / "etc/crewwatch/config.toml").write_text(limits)
        machine.run("systemctl", "daemon-reload")
        machine.run("systemctl", "start", "crewwatch")
        (tmp_path / "machine/home/private").mkdir()
        in_background = 'unshare --pid --fork --mount sh -c "$0" "$1" >/dev/null 2>&1 &'
        machine.run("sh", "-c", in_background, CONTAINER, LEADER)

        assert [stall["task"] for stall in alerts("stalled")] == ["hung"]
        (tmp_path / "machine/home/end").touch()
        (death,) = alerts("leader_died")
        assert "in a container) is gone (exit code 7)" in death["summary"]
        assert death["root"].endswith("/root/home/private/.crew")
