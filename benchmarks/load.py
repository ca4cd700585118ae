"""A busy host: real processes, and the files of runs or conversations that keep changing."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import uuid
from functools import partial

from crewwatch.core.units import iso
from crewwatch.procs.stat import read_stat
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
PRICES = "[prices.acme-large]\ninput = 3\noutput = 15\n"
# An agent and its three commands, which carry the name of its conversation.
_AGENT = """
for command in 1 2 3; do CLAUDE_CODE_SESSION_ID={run} sleep 9999 & done
echo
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

    def start(shell, script, env=None):
        argv = [shell, "-c", script]
        shells.append(subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, start_new_session=True))
        return shells[-1]

    try:
        yield start
    finally:
        for shell in shells:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.communicate()


def _shell_named(path):
    if not path.exists():
        path.symlink_to(shutil.which("sh"))
    return path


def _start_bystanders(start, count):
    start("sh", f"for n in $(seq {count}); do sleep 9999 & done; echo; wait").stdout.readline()


@contextlib.contextmanager
def _each_second(writes):
    """Make each write once a second, spread evenly over it. A write is given the number of the second."""
    stop = threading.Event()

    def repeat():
        began = time.monotonic()
        for count, write in enumerate(itertools.cycle(writes)):
            if stop.wait(began + count / len(writes) - time.monotonic()):
                return
            write(count // len(writes))

    writer = threading.Thread(target=repeat)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


@contextlib.contextmanager
def busy_host(root, runs, bystanders):
    """Each second every worker writes a record and every run its task list."""
    shell = _shell_named(root.parent / "pi")
    with _groups() as start:
        _start_bystanders(start, bystanders)
        crews = []
        for number in range(runs):
            leader = start(shell, _TREE)
            crews.append(run := started(root, f"team_{number:03}", leader.pid))
            for task in TASKS:
                worker = int(leader.stdout.readline())
                run.set_task(task, checkpoint={"childPid": worker}, **_BULK)
                run.start(task, worker)
        writes = [partial(_write_record, run, task) for task in TASKS for run in crews]
        writes += [partial(_write_tasks, run) for run in crews]
        with _each_second(writes):
            yield crews


def _write_tasks(run, _second):
    for entry in run.tasks.values():
        entry["heartbeat"] = {"lastSeenAt": run.now()}
    run.replace("tasks.json", list(run.tasks.values()))


def _write_record(run, task, second):
    if second % 4 == 0:
        run.reply(task, "read")
    elif second % 4 == 1:
        run.record(task, "tool_execution_start", toolName="read", args={"path": f"part-{second}.py"})
    elif second % 4 == 2:
        run.record(task, "tool_execution_end", toolName="read")
    else:
        run.record(task, "message_end", message={"role": "toolResult", "content": "x" * 2000})


class Conversation:
    """A shell under Claude Code's name, with the files that Claude Code keeps in the middle of a turn."""

    def __init__(self, folder, start):
        root = folder / "shop/.claude"
        self.run = str(uuid.uuid4())
        self.cwd = f"/home/dev/{self.run}"  # failures in one folder would be one incident
        self.path = root / f"projects/-shop/{self.run}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        (root / "sessions").mkdir(exist_ok=True)
        env = {"PATH": os.environ["PATH"], "CLAUDE_CONFIG_DIR": str(root)}
        self.process = start(_shell_named(folder / "claude"), _AGENT.format(run=self.run), env)
        self.process.stdout.readline()
        state = {"sessionId": self.run, "entrypoint": "sdk-cli", "status": "busy", "cwd": self.cwd}
        state["procStart"] = read_stat("/proc", self.process.pid).start
        (root / f"sessions/{self.process.pid}.json").write_text(json.dumps(state))
        self._append("user", {"content": "Do it."})

    def write(self, second):
        """One call takes four rows, as it does in a run: three blocks of a reply, and the result."""
        call = f"{self.run}-{second // 4}"
        if second % 4 == 3:
            self._append("user", {"content": [{"type": "tool_result", "tool_use_id": call, "content": "x" * 2000}]})
            return
        blocks = (
            {"type": "thinking", "thinking": "x" * 200},
            {"type": "text", "text": "x" * 100},
            {"type": "tool_use", "id": call, "name": "Read", "input": {"file_path": f"part-{second}.py"}},
        )
        reply = {"id": call, "model": "acme-large", "stop_reason": "tool_use", "content": [blocks[second % 4]]}
        self._append("assistant", reply | {"usage": {"input_tokens": 900, "output_tokens": 90}})

    def _append(self, role, message):
        row = {
            "type": role,
            "timestamp": iso(time.time()),
            "cwd": self.cwd,
            "entrypoint": "sdk-cli",
            "message": message,
        }
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")


@contextlib.contextmanager
def conversations(folder, count):
    """Conversations that have had their prompt, and write nothing by themselves."""
    with _groups() as start:
        yield [Conversation(folder, start) for _ in range(count)]


@contextlib.contextmanager
def working_conversations(folder, bystanders):
    """Fifty conversations with 200 processes. Each appends a row every second."""
    with _groups() as start, conversations(folder, 50) as working:
        _start_bystanders(start, bystanders)
        with _each_second([conversation.write for conversation in working]):
            yield working
