"""A busy host: real processes, and run files that keep changing."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import threading
import time

from tests.support.crew import started

TASKS = [f"0{number}_execute" for number in range(5)]
# A leader, its five workers and their fourteen commands.
_TREE = """
for commands in 3 3 3 3 2; do
    (while [ $commands -gt 0 ]; do sleep 9999 & commands=$((commands - 1)); done; wait) &
    echo $!
done
wait
"""
# About 6 kB for each task, as in real task lists.
_BULK = {
    "taskPacket": {"objective": "x" * 1000},
    "dependencyContextText": "x" * 1100,
    "modelAttempts": [{"model": "acme-large", "success": False}],
    "agentProgress": {"recentTools": [{"tool": "read", "args": "x" * 60}] * 25, "recentOutput": ["x" * 30] * 50},
}


@contextlib.contextmanager
def _groups():
    shells = []

    def start(shell, script):
        shells.append(subprocess.Popen([shell, "-c", script], stdout=subprocess.PIPE, start_new_session=True))
        return shells[-1]

    try:
        yield start
    finally:
        for shell in shells:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.communicate()


@contextlib.contextmanager
def busy_host(root, runs, bystanders):
    """Each second every worker writes a record and every run its task list, spread evenly over the second."""
    if not (shell := root.parent / "pi").exists():
        shell.symlink_to(shutil.which("sh"))
    with _groups() as start:
        start("sh", f"for n in $(seq {bystanders}); do sleep 9999 & done; echo; wait").stdout.readline()
        crews = []
        for number in range(runs):
            leader = start(shell, _TREE)
            crews.append(run := started(root, f"team_{number:03}", leader.pid))
            for task in TASKS:
                worker = int(leader.stdout.readline())
                run.set_task(task, checkpoint={"childPid": worker}, **_BULK)
                run.start(task, worker)
        stop = threading.Event()
        writer = threading.Thread(target=_write, args=(crews, stop))
        writer.start()
        try:
            yield crews
        finally:
            stop.set()
            writer.join()


def _write(runs, stop):
    began, slots = time.monotonic(), [(run, task) for task in (*TASKS, None) for run in runs]
    for count, (run, task) in enumerate(itertools.cycle(slots)):
        second = count // len(slots)
        if stop.wait(began + count / len(slots) - time.monotonic()):
            return
        if task is None:
            for entry in run.tasks.values():
                entry["heartbeat"] = {"lastSeenAt": run.now()}
            run.replace("tasks.json", list(run.tasks.values()))
        elif second % 4 == 0:
            run.reply(task, "read")
        elif second % 4 == 1:
            run.record(task, "tool_execution_start", toolName="read", args={"path": f"part-{second}.py"})
        elif second % 4 == 2:
            run.record(task, "tool_execution_end", toolName="read")
        else:
            run.record(task, "message_end", message={"role": "toolResult", "content": "x" * 2000})
