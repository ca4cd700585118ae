"""pi-crew runs in real pid namespaces, watched from outside."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from crewwatch.procs.namespaces import pids_of
from tests.sources.rummy.test_live import WRITER
from tests.support.crew import Crew, started
from tests.support.namespaces import children_of, own_pids
from tests.support.programs import stop, until

PROMPTLY = "[rules.leader_died]\nafter = '0s'"
# Starts a worker for each line of variables that it is given.
LEADER = """
import json, os, subprocess, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(subprocess.Popen(["sleep", "600"], env=os.environ | json.loads(line)).pid, flush=True)
"""


class Container:
    """Its leader has the pid that it is told to, which a process of the host may have too."""

    def __init__(self, script, cwd, pid):
        wrapper = own_pids(script)
        start = f'echo {pid - 1} > /proc/sys/kernel/ns_last_pid; "$@"; sleep 600'
        argv = [*wrapper, "sh", "-c", start, "sh", sys.executable, "-S", "-c", LEADER]
        self.process = subprocess.Popen(
            argv, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self.inner_leader = int(self.process.stdout.readline())
        (self.first,) = children_of(self.process.pid)
        (self.leader,) = children_of(self.first)

    def spawn(self, variables):
        """Returns the worker's pid inside, and on the host."""
        print(json.dumps(variables), file=self.process.stdin)
        inner = int(self.process.stdout.readline())
        return inner, next(pid for pid in children_of(self.leader) if pids_of("/proc", pid)[-1] == inner)


@pytest.fixture
def containers():
    made = []

    def make(cwd, script="", pid=None):
        made.append(Container(script, cwd, pid or os.getpid()))
        return made[-1]

    yield make
    for container in made:
        stop(container.process)


def leader_of(daemon, run):
    return next(((view.leader_pid, view.leader_alive) for view in daemon.status().runs if view.run == run.name), None)


def test_equal_pids_in_two_containers_and_on_the_host_are_told_apart(daemons, containers, tmp_path):
    daemon = daemons(PROMPTLY).start()
    (tmp_path / "elsewhere").mkdir()
    os.chdir("/")
    containers(tmp_path / "elsewhere")
    ours = containers(daemon.root.parent)
    run = started(daemon.root, leader=ours.inner_leader)
    inner, outer = ours.spawn({})
    run.start("build", inner)
    until(lambda: (task := daemon.task("build")) and (task.pid, task.processes) == (outer, 1))
    assert (leader_of(daemon, run), daemon.alerts()) == ((ours.leader, True), [])

    daemon.stop()
    daemon.start()
    until(lambda: leader_of(daemon, run) == (ours.leader, True))
    os.kill(ours.leader, signal.SIGTERM)
    alert = daemon.alert("leader_died")
    assert alert["context"]["pid"] == ours.leader
    assert f"(pid {ours.leader} in a container) is gone (killed by SIGTERM)" in alert["summary"]


def test_markers_hold_the_containers_paths_and_its_end_is_noticed_after_a_restart(daemons, containers, tmp_path):
    daemon = daemons(PROMPTLY).start()
    (tmp_path / "work").mkdir()
    container = containers("/", f"mount --bind {daemon.root.parent} {tmp_path}/work")
    run = started(daemon.root, leader=container.inner_leader)
    inside = tmp_path / "work/.crew/state/runs" / run.name
    container.spawn(run.markers("build", container.inner_leader, STATE_ROOT=inside))
    run.start("build")
    until(lambda: (task := daemon.task("build")) and task.processes == 1)
    until(lambda: leader_of(daemon, run) == (container.leader, True))

    daemon.stop()
    container.process.kill()
    until(lambda: not Path(f"/proc/{container.leader}").exists())
    assert daemon.start().alert("leader_died")["context"]["pid"] == container.leader


def test_a_run_in_a_private_folder_is_found_by_its_worker(daemons, containers, tmp_path):
    """Discovery is on, so the daemon gets a pid namespace of its own, and the container is made inside that."""
    (tmp_path / "private").mkdir()
    daemon = daemons()
    daemon.configure(PROMPTLY, discover=True)
    folder = tmp_path / "private/.crew/state/runs/team_private"
    markers = " ".join(f"{name}={value}" for name, value in Crew(daemon.root, "x").markers("build", 1).items())
    markers += f" PI_CREW_STATE_ROOT={folder}"
    staged = started(tmp_path / "staged/.crew", "team_private", leader=1)
    staged.start("build", 2_000)
    inside = (
        f"mount -t tmpfs none private; cp -a staged/.crew private; echo 1999 > /proc/sys/kernel/ns_last_pid; "
        f"{markers} sleep 600; true"
    )
    script = f"unshare --pid --fork --mount-proc sh -c '{inside}' &"
    daemon.start(wrapper=own_pids(script))
    until(lambda: (task := daemon.task("build")) and task.processes == 1)
    (view,) = [view for view in daemon.status().runs if view.run == "team_private"]
    assert (view.root, view.leader_alive) == (f"/proc/{view.leader_pid}/root{tmp_path}/private/.crew", True)
    assert daemon.alerts() == []


def test_a_rummy_server_in_a_container(daemons):
    daemon = daemons(PROMPTLY).start()
    wrapper = own_pids()
    argv = [*wrapper, sys.executable, "-c", WRITER, daemon.root.parent / "rummy.db"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as outer:
        until(lambda: (task := daemon.task("agent")) and task.processes)
        (writer,) = children_of(outer.pid)
        os.kill(writer, signal.SIGKILL)
    assert f"(pid {writer} in a container) is gone" in daemon.alert("leader_died", run="waiting")["summary"]
