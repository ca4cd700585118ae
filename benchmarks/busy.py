"""CPU, memory and latency on a busy host."""

import os
import shlex
import subprocess
import sys
import time
import urllib.request

from benchmarks.load import busy_host
from benchmarks.measure import cpu, daemon_with_broker, megabytes, percentile, show, time_an_alert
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


def _settle(daemon, processes):
    daemon.start()
    until(lambda: sum(task.processes for run in daemon.status().runs for task in run.tasks) == processes)
    time.sleep(5)


def _shares(pids, seconds, each_second=lambda: None):
    """Percent of a core."""
    before, began = [cpu(pid) for pid in pids], time.monotonic()
    for second in range(1, seconds + 1):
        each_second()
        time.sleep(max(0, began + second - time.monotonic()))
    return [100 * (cpu(pid) - used) / (time.monotonic() - began) for pid, used in zip(pids, before, strict=True)]


def cpu_and_scale(folder, options):
    port = free_port()
    argv = [program("prometheus-process-exporter"), "-procnames=pi", "-threads=false", "-gather-smaps=false"]
    with daemon_with_broker(folder / "one") as (daemon, _), busy_host(daemon.root, 10, 1800):
        peer = subprocess.Popen([*argv, f"-web.listen-address=127.0.0.1:{port}"], stderr=subprocess.DEVNULL)
        try:
            _settle(daemon, 190)
            until(lambda: listening(port))
            scrape = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            pids = [daemon.process.pid, peer.pid]
            ours, theirs = _shares(pids, options.seconds, lambda: scrape(f"http://127.0.0.1:{port}/metrics").read())
            memory = megabytes(daemon.process.pid)
        finally:
            stop(peer)
    show("crewwatch, CPU", ours, "%")
    show("process-exporter, CPU", theirs, "%")
    show("ratio", ours / theirs, most=0.25)
    show("crewwatch, memory", memory, "MB")
    with daemon_with_broker(folder / "ten") as (daemon, _), busy_host(daemon.root, 100, 1800):
        _settle(daemon, 1900)
        show("ten times the runs and workers: CPU", _shares([daemon.process.pid], options.seconds)[0] / ours, "x", 10)
        show("ten times the runs and workers: memory", megabytes(daemon.process.pid) / memory, "x", 10)


def latency(folder, _):
    with daemon_with_broker(folder) as (daemon, broker), busy_host(daemon.root, 10, 1800):
        client, run = broker.listen("+/+/alerts/+/api_error_storm"), started(daemon.root, "team_probe")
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
