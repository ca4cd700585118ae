"""Thousands of runs and transcripts: finished long ago, or coming and going."""

import contextlib
import json
import os
import shutil
import time
from collections import Counter
from unittest import mock

import psutil

from benchmarks.conversations import write_transcript
from benchmarks.load import busy_host
from benchmarks.measure import cpu, daemon_with_broker, holdings, idle_figures, megabytes, show, show_idle
from crewwatch.config.model import Settings, Watch
from crewwatch.core.model.facts import HostSample, Now
from crewwatch.daemon.host_watch import HostWatch
from crewwatch.daemon.monitor import Monitor
from crewwatch.daemon.pacing import Pacing
from crewwatch.daemon.recorder import Recorder
from crewwatch.procs.kernel import Kernel
from crewwatch.system.inotify import Inotify
from tests.support.crew import Crew, started
from tests.support.daemon import Daemon
from tests.support.programs import until

# Every periodic job of an idle daemon comes round in this time, or does an even share of its work.
_IDLE_SECONDS = 60


def _finished(root, count):
    artifacts = [{"kind": "result", "path": "x" * 150, "contentHash": "0" * 64}] * 80
    for number in range(count):
        run = Crew(root, f"team_2025{number:010}_old", lambda: time.time() - 86400)
        run.set_status("completed", artifacts=artifacts)
        for task in "abc":
            (run.folder / "agents" / task).mkdir(parents=True)


@contextlib.contextmanager
def _plain_daemon(folder, root, *, discover):
    """With no output but its log."""
    folder.mkdir()
    daemon = Daemon(folder)
    daemon.settings_file.write_text(f"[watch]\nroots = ['{root}']\ndiscover = {str(discover).lower()}\n")
    try:
        yield daemon
    finally:
        daemon.stop()


def idle(folder, _):
    """Three daemons at once, over the same runs."""
    with (
        daemon_with_broker(folder) as (daemon, _),
        _plain_daemon(folder / "plain", daemon.root, discover=False) as plain,
        _plain_daemon(folder / "discovering", daemon.root, discover=True) as discovering,
    ):
        _finished(daemon.root, 10_000)
        for number in range(10_000):
            write_transcript(daemon.root.with_name(".claude"), number % 50, time.time() - 86400 - 750 * number)
        began = time.monotonic()
        pid = daemon.start().process.pid
        show("ready, with 10,000 finished runs and 10,000 old transcripts", time.monotonic() - began, "s", 2)
        pids = [plain.start().process.pid, discovering.start().process.pid, pid]
        # A child process of each adds the past to the usage totals, once and soon after the start.
        processes = [psutil.Process(each) for each in pids]
        until(lambda: all(each.cpu_times().children_user for each in processes), "their reading", patience=300)
        time.sleep(10)
        show("CPU for the start and a first look at them all", cpu(pid), "s")
        times = processes[-1].cpu_times()
        show("CPU of the child process that adds up their usage", times.children_user + times.children_system, "s")
        alone, with_discovery, with_mqtt = idle_figures(pids, _IDLE_SECONDS)
        show_idle("idle over 10,000 runs", alone, 0.1, 45)
        show_idle("the same with discovery on", with_discovery)
        show_idle("the same with MQTT and 10,000 transcripts", with_mqtt, 0.15, 55)


def churn(folder, _):
    with daemon_with_broker(folder, "[store]\nmax_size = '2MB'") as (daemon, _):
        pid = daemon.start().process.pid
        levels = []
        largest = 0
        for numbers in (range(1000), range(1000, 5000)):
            for number in numbers:
                run = started(daemon.root, f"team_{number:05}")
                run.start("build", runtime="live-session")
                run.work("build", 3)
                run.finish("build", *(["failed", "No luck"] if number % 10 == 0 else []))
                run.set_status("failed" if number % 10 == 0 else "completed")
                shutil.rmtree(run.folder.with_name(f"team_{number - 1000:05}"), ignore_errors=True)
                largest = max(largest, sum(path.stat().st_size for path in daemon.state.glob("crewwatch.db*")))
                time.sleep(0.02)
            until(lambda: not daemon.status().runs)
            levels.append(holdings(pid) | {"memory": megabytes(pid)})
        show("failures announced, of 500", len(daemon.alerts(rule="task_failed")))
        show("memory after 1,000 runs", levels[0]["memory"], "MB")
        show("memory after 5,000 runs", levels[1].pop("memory"), "MB", round(1.05 * levels[0]["memory"], 1))
        for name, count in levels[1].items():
            show(f"{name} after 5,000 runs", count, most=levels[0][name])
        show("store at its largest, with a limit of 2 MB", largest / 1e6, "MB", 2)


def watcher(folder, options):
    """The real monitor in this process, so that its calls can be counted."""
    root = folder / ".crew"
    settings = Settings(watch=Watch((str(folder / ".crew"),), discover=False))
    _finished(root, 1000)
    with busy_host(root, 10, 0):
        inotify = Inotify()
        pacing = Pacing()
        calls = Counter()
        lstat = os.lstat
        recorder = Recorder(folder, settings.store, time.time())
        host = HostWatch(folder, lambda *_: HostSample())
        monitor = Monitor(settings, recorder, inotify, host, Now(time.monotonic(), time.time()), Kernel())
        cache = monitor.sources["pi-crew"].inner.cache

        def one_pass():
            is_wanted = pacing.wants_pass(inotify.drain(), time.monotonic())
            if is_wanted or monitor.busy or time.monotonic() >= monitor.tick_t:
                monitor.run_pass(Now(time.monotonic(), time.time()))

        def rescan():
            for entry in os.scandir(root / "state/runs"):
                os.lstat(f"{entry.path}/manifest.json")
                with open(f"{entry.path}/manifest.json", "rb") as file:
                    json.load(file)
                cache.counts["parses"] += 1

        def counted(path):
            calls["manifest stats" if path.endswith("manifest.json") else "other stats"] += 1
            return lstat(path)

        _repeat(one_pass, 0.04, 3)
        for name, step, pause in (("crewwatch", one_pass, 0.04), ("plain rescan", rescan, 0.5)):
            calls.clear()
            cache.counts.clear()
            with mock.patch("os.lstat", counted):
                _repeat(step, pause, options.seconds)
            for what, count in (*sorted(calls.items()), ("manifest parses", cache.counts["parses"])):
                show(f"1,000 finished runs and 10 live: {name}, {what}", count / options.seconds, "/s")
        monitor.close()
        inotify.close()


def _repeat(step, pause, seconds):
    began = time.monotonic()
    for count in range(1, round(seconds / pause) + 1):
        step()
        time.sleep(max(0, began + count * pause - time.monotonic()))
