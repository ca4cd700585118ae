"""CPU, memory and latency on a busy host."""

import contextlib
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from functools import partial

import psutil

from benchmarks.load import PRICES, busy_host, conversations, working_conversations
from benchmarks.measure import arrival, cpu, daemon_with_broker, megabytes, show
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
# The daemon looks again at each new process for 15 s, and here all 2,000 are new.
_SETTLING = 20
_APPENDS = 4
_DEATHS = 40


def _followed(daemon):
    """How many processes the daemon charges to tasks."""
    return sum(task.processes for run in daemon.status().runs for task in run.tasks)


def _settle(daemon, processes):
    daemon.start()
    began = time.monotonic()
    until(lambda: _followed(daemon) == processes, lambda: f"{processes} processes, not {_followed(daemon)}")
    time.sleep(max(0, began + _SETTLING - time.monotonic()))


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


def _beside_the_peer(daemon, name, processes, seconds, most, others=()):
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
    show("ratio", shares[0] / shares[1], most=most)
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
            ours, theirs, least = _beside_the_peer(daemon, "pi", 190, options.seconds, 0.10, [floor.pid])
        memory = megabytes(daemon.process.pid)
    show("the floor, CPU", least, "%")
    show("the floor's ratio to process-exporter", least / theirs)
    with daemon_with_broker(folder / "ten") as (daemon, _), busy_host(daemon.root, 100, _BYSTANDERS):
        _settle(daemon, 1900)
        show("ten times the runs and workers: CPU", _shares([daemon.process.pid], 10)[0] / ours, "x", 10)
        show("ten times the runs and workers: memory", megabytes(daemon.process.pid) / memory, "x", 10)


def talking(folder, options):
    with daemon_with_broker(folder, PRICES) as (daemon, _), working_conversations(folder, _BYSTANDERS):
        _beside_the_peer(daemon, "claude", 200, options.seconds, 0.15)


def latency(folder, _):
    with daemon_with_broker(folder, PRICES) as (daemon, broker):
        client = broker.listen("+/+/alerts/+/+")
        run = started(daemon.root, "team_probe")
        run.start("probe", runtime="live-session")
        daemon.start()
        _time_appends("on a quiet host", run, client, pause=1.1)
        with busy_host(daemon.root, 10, _BYSTANDERS):
            until(lambda: _followed(daemon) == 190)
            time.sleep(2)  # new runs are followed closely for a moment
            _time_appends("on the busy host", run, client)
            with _running([sys.executable, "-c", _RENAMES, run.folder / "agents.json"]):
                _time_appends("with bursts of renames too", run, client)
            _time_deaths(folder, daemon, client)


def _time_appends(where, run, client, pause=0.0):
    """On a busy host each append comes just after the tick that resolved the last alert, which is the worst time."""
    times = []
    for _ in range(_APPENDS):
        run.api_error("probe", 2)
        time.sleep(pause)
        seen = len(client.received)
        began = time.monotonic()
        run.api_error("probe")
        times.append(1000 * (arrival(client, run.name, seen) - began))
        run.reply("probe")
        arrival(client, run.name, seen, state="resolved")
    show(f"slowest append to a subscriber, {where}", max(times), "ms", 1200)


def _time_deaths(folder, daemon, client):
    """Agents are killed one by one in the middle of a turn."""
    with conversations(folder, _DEATHS) as doomed:
        until(lambda: _followed(daemon) == 190 + 4 * _DEATHS)
        times = []
        for conversation in doomed:
            time.sleep(random.uniform(0, 0.2))
            began = time.monotonic()
            os.killpg(conversation.process.pid, signal.SIGKILL)
            conversation.process.wait()
            times.append(1000 * (arrival(client, conversation.run) - began))
    show("from a bound agent's death to a subscriber, median", statistics.median(times), "ms")
    show("from a bound agent's death to a subscriber, slowest", max(times), "ms", 1000)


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
