"""CPU, memory and latency on a busy host."""

import contextlib
import os
import random
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from functools import partial

import psutil

from benchmarks.load import PRICES, busy_host, conversations, working_conversations
from benchmarks.measure import arrival, cpu, daemon_with_broker, megabytes, percentile, show, time_an_alert
from tests.support.crew import started
from tests.support.programs import free_port, listening, program, stop, until

_RENAMES = """
import os, sys, time
while True:
    for _ in range(10):
        with open(sys.argv[1] + ".tmp", "w") as file:
            file.write("[]")
        os.replace(sys.argv[1] + ".tmp", sys.argv[1])
    time.sleep(0.01)
"""
_TIMED = """
import sys, time
from crewwatch.cli import main
began = time.monotonic()
main(sys.argv[2:])
open(sys.argv[1], "w").write(f"{time.process_time()} {time.monotonic() - began}")
"""


_BYSTANDERS = 1800
_TARGET_RATIO = 1 / 8
# The daemon looks again at each new process for 15 s, and here all 2,000 are new.
_SETTLING = 16
_DEATHS = 100


def _followed(daemon):
    """How many processes the daemon charges to tasks."""
    return sum(task.processes for run in daemon.status().runs for task in run.tasks)


def _settle(daemon, processes):
    daemon.start()
    until(lambda: _followed(daemon) == processes, lambda: f"{processes} processes, not {_followed(daemon)}")
    time.sleep(_SETTLING)


def _shares(pids, seconds, each_second=lambda: None):
    """Percent of a core."""
    before = [cpu(pid) for pid in pids]
    began = time.monotonic()
    for second in range(1, seconds + 1):
        each_second()
        time.sleep(max(0, began + second - time.monotonic()))
    return [100 * (cpu(pid) - used) / (time.monotonic() - began) for pid, used in zip(pids, before, strict=True)]


@contextlib.contextmanager
def _running(argv):
    process = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
    try:
        yield process
        assert process.poll() is None, f"{argv[0]} ended early"
    finally:
        stop(process)


def _beside_the_peer(daemon, name, processes, seconds, others=()):
    """Show the daemon beside process-exporter. Returns the shares of the daemon, the peer and the other pids."""
    port = free_port()
    argv = [program("prometheus-process-exporter"), f"-procnames={name}", "-threads=false", "-gather-smaps=false"]
    scrape = partial(
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open, f"http://127.0.0.1:{port}/metrics"
    )
    with _running([*argv, f"-web.listen-address=127.0.0.1:{port}"]) as peer:
        _settle(daemon, processes)
        until(lambda: listening(port))
        shares = _shares([daemon.process.pid, peer.pid, *others], seconds, lambda: scrape().read())
    show("crewwatch, CPU", shares[0], "%")
    show("process-exporter, CPU", shares[1], "%")
    show("ratio", shares[0] / shares[1], most=_TARGET_RATIO)
    show("crewwatch, memory", megabytes(daemon.process.pid), "MB", 60)
    show("alerts", len(daemon.alerts()), most=0)
    return shares


def _processes_named(name):
    """Their pids, with those of their children."""
    named = [process for process in psutil.process_iter(["name"]) if process.info["name"] == name]
    parents = {process.pid for process in named}
    children = {process.pid for process in psutil.process_iter(["ppid"]) if process.info["ppid"] in parents}
    return sorted(parents | children)


def cpu_and_scale(folder, options):
    with daemon_with_broker(folder / "one") as (daemon, _), busy_host(daemon.root, 10, _BYSTANDERS):
        # Every worker has written its first record by then.
        time.sleep(2)
        with _running(
            [sys.executable, "-m", "benchmarks.floor", daemon.root, *map(str, _processes_named("pi"))]
        ) as floor:
            ours, theirs, least = _beside_the_peer(daemon, "pi", 190, options.seconds, [floor.pid])
        memory = megabytes(daemon.process.pid)
    show("the floor, CPU", least, "%")
    show("the floor's ratio to process-exporter", least / theirs, most=_TARGET_RATIO)
    with daemon_with_broker(folder / "ten") as (daemon, _), busy_host(daemon.root, 100, _BYSTANDERS):
        _settle(daemon, 1900)
        show("ten times the runs and workers: CPU", _shares([daemon.process.pid], options.seconds)[0] / ours, "x", 10)
        show("ten times the runs and workers: memory", megabytes(daemon.process.pid) / memory, "x", 10)


def talking(folder, options):
    with daemon_with_broker(folder, PRICES) as (daemon, _), working_conversations(folder, _BYSTANDERS):
        _beside_the_peer(daemon, "claude", 200, options.seconds)


def deaths(folder, _):
    """Agents are killed one by one in the middle of a turn, on the busy host."""
    with (
        daemon_with_broker(folder, PRICES) as (daemon, broker),
        busy_host(daemon.root, 10, _BYSTANDERS),
        conversations(folder, _DEATHS) as doomed,
    ):
        client = broker.listen("+/+/alerts/+/worker_died")
        daemon.start()
        until(lambda: _followed(daemon) == 190 + 4 * _DEATHS)
        times = []
        for conversation in doomed:
            time.sleep(random.uniform(0, 0.2))
            began = time.monotonic()
            os.killpg(conversation.process.pid, signal.SIGKILL)
            conversation.process.wait()
            times.append(1000 * (arrival(client, conversation.run) - began))
        show("from a bound agent's death to a subscriber, p50", percentile(times, 0.5), "ms")
        show("from a bound agent's death to a subscriber, p99", percentile(times, 0.99), "ms", 1000)


def latency(folder, _):
    with daemon_with_broker(folder) as (daemon, broker), busy_host(daemon.root, 10, _BYSTANDERS):
        client = broker.listen("+/+/alerts/+/api_error_storm")
        run = started(daemon.root, "team_probe")
        run.start("probe", runtime="live-session")
        _settle(daemon, 190)
        for name, code in (("append to subscriber", "input()"), ("with bursts of 10 renames every 10 ms", _RENAMES)):
            noise = subprocess.Popen([sys.executable, "-c", code, run.folder / "agents.json"], stdin=subprocess.PIPE)
            try:
                times = [time_an_alert(run, "probe", client) for _ in range(300)]
            finally:
                stop(noise)
            show(f"{name}, p50", percentile(times, 0.5), "ms")
            show(f"{name}, p99", percentile(times, 0.99), "ms", 100)


def recordings(folder, options):
    """All recordings of the real pi-crew at once, with their bursts."""
    if not options.corpus:
        print("  skipped: it needs --corpus")
        return
    command = shlex.join([sys.executable, "-c", _TIMED, str(folder / "times")])
    argv = [sys.executable, "-B", options.corpus / "tools/score.py", "--command", command]
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"HOME": str(folder)})
    print(*(f"  {line}" for line in done.stdout.splitlines() if not line.endswith(" ok")), sep="\n")
    used, took = map(float, (folder / "times").read_text().split())
    show(f"CPU in {took:.0f} s, start-up included", used, "s")
    show("that is, of a core", 100 * used / took, "%")
