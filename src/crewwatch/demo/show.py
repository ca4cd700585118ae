"""The demo from start to end: a real daemon, the staged agents, and the commands that look at them."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.core.errors import UsageError
from crewwatch.core.rules.base import Rule
from crewwatch.core.rules.expected import JOB_MISSED
from crewwatch.demo.night import StagedNight

_PATIENCE = 90.0


def perform(out: str | None) -> None:
    """`out` is the folder for the report."""
    with tempfile.TemporaryDirectory(prefix="crewwatch-demo-") as scratch:
        home = Path(scratch).resolve()
        staged = StagedNight(home)
        alerts = home / "alerts.jsonl"
        # The user's own settings must not send staged alerts to a real broker or phone.
        env = {name: it for name, it in os.environ.items() if not name.startswith(("CREWWATCH_", "NOTIFY_SOCKET"))}
        env["TZ"] = staged.time_zone

        def command(*words: str) -> list[str]:
            options = ["--config", str(staged.settings), "--state-dir", f"{home}/state"]
            return [sys.executable, "-m", "crewwatch", *words, *options]

        def output_of(*words: str) -> str:
            done = subprocess.run(command(*words), env=env, capture_output=True, text=True, check=False)
            if done.returncode:
                raise UsageError(f"`crewwatch {words[0]}` failed: {done.stderr.strip()}")
            return done.stdout

        def has_announced(rule: Rule) -> bool:
            return alerts.exists() and rule.name in alerts.read_text()

        daemon = subprocess.Popen(command("watch", "--log-format", "console"), env=env)
        try:
            _wait(daemon, "start", lambda: json.loads(output_of("status", "--json"))["daemon"]["pid"])
            staged.set_schedules()
            daemon.send_signal(signal.SIGHUP)
            staged.perform()
            _wait(daemon, "notice the missed start", lambda: has_announced(JOB_MISSED))
            folder = out or tempfile.mkdtemp(prefix="crewwatch-report-")
            output_of("report", "latest", "--root", str(staged.crew_root), "--out", folder)
            print(f"\nA report on the crew's run is in {folder}\n\n$ crewwatch jobs", flush=True)
            subprocess.run(command("jobs"), env=env, check=True)
            print("\nIn a moment comes the morning summary, which you would get on your phone:\n", flush=True)
            _wait(daemon, "send its summary", lambda: has_announced(DAILY_SUMMARY))
        finally:
            daemon.terminate()
            daemon.wait()


def _wait(daemon: subprocess.Popen[bytes], task: str, is_done: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not is_done():
        if daemon.poll() is not None or time.monotonic() > deadline:
            raise UsageError(f"The daemon did not {task}. Any message of its own is above.")
        time.sleep(0.1)
