"""Taking and printing figures."""

import contextlib
import json
import os
import time
from pathlib import Path

import psutil

from tests.support.broker import Broker
from tests.support.daemon import Daemon
from tests.support.programs import until


def show(what, value, unit="", most=None):
    verdict = "" if most is None else f"target {most:g}: {'met' if value <= most else 'MISSED'}"
    figure = f"{value:,}" if isinstance(value, int) else f"{value:,.{1 if value >= 10 else 3}f}"
    print(f"  {what:58} {figure:>9} {unit:5} {verdict}".rstrip(), flush=True)


def cpu(pid):
    """Seconds used by all of a process's threads, from its CPU clock."""
    return time.clock_gettime(~pid << 3 | 2)


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def idle_figures(pids, seconds):
    """For each process over the same period: percent of a core, megabytes, and bytes written to disk."""

    def counts(pid):
        return cpu(pid), psutil.Process(pid).io_counters().write_bytes

    before = [counts(pid) for pid in pids]
    time.sleep(seconds)
    return [
        (100 * (cpu(pid) - used) / seconds, megabytes(pid), counts(pid)[1] - written)
        for pid, (used, written) in zip(pids, before, strict=True)
    ]


def show_idle(what, figures, most_cpu=None, most_memory=None):
    share, memory, written = figures
    show(f"{what}: CPU", share, "%", most_cpu)
    show("  memory", memory, "MB", most_memory)
    show("  written to disk", written, "bytes", 0)


def holdings(pid):
    """The least of a few looks, since a checkpoint holds a thread and a descriptor for a moment."""
    looks = []
    for _ in range(6):
        time.sleep(0.5)
        looks.append(_holdings(pid))
    return {name: min(look[name] for look in looks) for name in looks[0]}


def _holdings(pid):
    infos = []
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has just been closed
            infos.append(path.read_text())
    return {
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "descriptors": len(infos),
        "watches": sum(info.count("inotify wd:") for info in infos),
    }


@contextlib.contextmanager
def daemon_with_broker(folder, settings=""):
    """The daemon is not yet started."""
    folder.mkdir(exist_ok=True)
    broker = Broker(folder / "broker").start()
    daemon = Daemon(folder, f"[mqtt]\nurl = '{broker.url}'\n{settings}")
    try:
        yield daemon, broker
    finally:
        daemon.stop()
        broker.stop()


def time_an_alert(run, task, client):
    """Milliseconds from the append that makes three errors in a row to the alert's arrival."""
    run.reply(task)
    run.api_error(task, 2)
    time.sleep(0.05 * int.from_bytes(os.urandom(1)) / 255)
    seen = len(client.received)
    began = time.monotonic()
    run.api_error(task)
    return 1000 * (arrival(client, run.name, seen) - began)


def arrival(client, run, seen=0, state="firing"):
    """When an alert about the run reached the client, among the messages after the first `seen`."""

    def times():
        alerts = ((item.at, json.loads(item.payload)) for item in client.received[seen:])
        return [at for at, alert in alerts if alert["state"] == state and alert["run"] == run]

    return until(times, f"an alert about {run}")[0]
