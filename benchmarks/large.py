"""Hundreds of megabytes in one run."""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time

from benchmarks.measure import cpu, daemon_with_broker, show, time_an_alert
from tests.support.crew import started
from tests.support.programs import CREWWATCH

# A small parent, since a child's peak memory starts from its parent's.
_METER = """
import os, sys, time
began = time.monotonic()
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, status)
"""


def _records(folder, options):
    """Lines of real transcripts, or staged ones without a corpus."""
    if options.corpus:
        paths = sorted((options.corpus / "data/public-runs/llm-transcripts").rglob("*.jsonl"))
        return [line for path in paths for line in path.read_bytes().splitlines()]
    print("  staged records stand in for real ones, which need --corpus")
    run = started(folder / "staged")
    for number in range(200):
        run.call("task", "read", f"part-{number}.py", "x" * 2500)
    lines = (run.folder / "agents/task/events.jsonl").read_text().splitlines()
    return [json.dumps(json.loads(line)["event"]).encode() for line in lines]


def _fill(path, lines, size):
    block = b"\n".join(lines) + b"\n"
    with open(path, "wb") as file:
        file.writelines(itertools.repeat(block, round(size / len(block))))


def _entries(run, records):
    return [b'{"time":"%s","event":%s}' % (run.now().encode(), record) for record in records]


def _note_feeds(systemd, feeds):
    with contextlib.suppress(OSError):
        while systemd.recv(1024):
            feeds.append(time.monotonic())


def catch_up(folder, options):
    feeds = []
    with daemon_with_broker(folder) as (daemon, broker), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        threading.Thread(target=_note_feeds, args=(systemd, feeds), daemon=True).start()
        env = os.environ | {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "1000000"}
        client = broker.listen("+/+/alerts/+/api_error_storm")
        large, probe = started(daemon.root, "team_large"), started(daemon.root, "team_probe")
        for run in (large, probe):
            run.start("build", runtime="live-session")
        (large.folder / "agents/build").mkdir(parents=True)
        _fill(folder / "log", _entries(large, _records(folder, options)), 500e6)

        for name in ("reading 500 MB", "taking that run up again after a restart"):
            began = time.monotonic()
            times = []
            feeds[:] = [began]
            daemon.start(env=env)
            if (folder / "log").exists():
                (folder / "log").rename(large.folder / "agents/build/events.jsonl")
            large.api_error("build", 3)
            large.reply("build")
            storms = len(daemon.alerts(run=large.name))
            while len(daemon.alerts(run=large.name)) == storms:
                times.append(time_an_alert(probe, "build", client))
            show(name, time.monotonic() - began, "s", 10.5)
            show("  CPU", cpu(daemon.process.pid), "s")
            show(f"  slowest of {len(times)} alerts from another run", max(times), "ms", 1200)
            show(
                "  longest wait for READY or WATCHDOG",
                max(b - a for a, b in itertools.pairwise([*feeds, time.monotonic()])),
                "s",
                2,
            )
            show("  peak memory", daemon.peak_memory() / 1e6, "MB")
            daemon.stop()


def _meter(argv, folder):
    done = subprocess.run([sys.executable, "-S", "-c", _METER, *argv], cwd=folder, capture_output=True, text=True)
    *figures, status = map(float, done.stdout.splitlines()[-1].split())
    assert not status, done.stderr
    return figures


def report(folder, options):
    run = started(folder / ".crew")
    records = _records(folder, options)
    tasks = [f"{number:02}_execute" for number in range(3)]
    for pid, task in enumerate(tasks, 4_000_000):
        run.start(task, pid)
        _fill(run.transcript(f"{task}.attempt-0.jsonl"), records, 200e6 / len(tasks))
        run.exit(task, pid)
        run.finish(task)
    run.set_status("completed")
    commands = {"crewwatch": [*CREWWATCH, "report", run.name, "--crew-root", run.root, "--state-dir", folder / "none"]}
    if options.analyzer:
        commands["analyzer"] = ["node", options.analyzer.resolve(), run.name, "--crew-root", run.root]
    else:
        print("  no peer: it needs --analyzer")

    for name in ("transcripts", "agent logs beside them"):
        rounds = [[_meter(argv, folder) for argv in commands.values()] for _ in range(7)]
        medians = [[statistics.median(part) for part in zip(*own, strict=True)] for own in zip(*rounds, strict=True)]
        for who, (seconds, used, memory) in zip(commands, medians, strict=True):
            show(f"200 MB of {name}: {who}, time", seconds, "s")
            show(f"200 MB of {name}: {who}, CPU", used, "s")
            show(f"200 MB of {name}: {who}, memory", memory, "MB")
        if options.analyzer:
            show("ratio of time", medians[0][0] / medians[1][0], most=0.85)
            show("ratio of CPU", medians[0][1] / medians[1][1])
            show("ratio of memory", medians[0][2] / medians[1][2], most=0.2)
        for task in tasks:
            run.record(task, "session")
            _fill(run.folder / f"agents/{task}/events.jsonl", _entries(run, records), 200e6 / len(tasks))
