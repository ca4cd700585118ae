"""The demo from start to end: a real daemon, the staged agents, and the commands that look at them."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from crewwatch.core.errors import UsageError
from crewwatch.demo import crew
from crewwatch.demo.conversation import StagedConversation

_SETTINGS = """\
[watch]
discover = false
[rules.rss_high]
limit = "200MB"
[prices.acme-large]
input = 3
output = 15
cache_read = 0.3
"""


def perform(out: str | None) -> int:
    """`out` is the folder for the report. Returns the exit status."""
    # The user's own settings must not send staged alerts to a real broker or phone.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CREWWATCH_", "NOTIFY_SOCKET"))}
    with tempfile.TemporaryDirectory(prefix="crewwatch-demo-") as scratch:
        root = Path(scratch, "shop/.crew").resolve()
        settings = Path(scratch, "settings.toml")
        options = ["--config", str(settings), "--state-dir", f"{scratch}/state"]
        settings.write_text(_SETTINGS)
        (root / "state/runs").mkdir(parents=True)

        def command(*words: str) -> list[str]:
            return [sys.executable, "-m", "crewwatch", *words, *options]

        def show(*words: str) -> int:
            print(f"\n$ crewwatch {' '.join(words)}", flush=True)
            return subprocess.run(command(*words), env=env, check=False).returncode

        def show_status() -> None:
            show("status")
            print(flush=True)

        agent_root = root.parent.with_name(".claude")
        agent_root.mkdir()
        watch = command("watch", "--root", str(root), "--root", str(agent_root), "--log-format", "console")
        with (
            _daemon(watch, command("status", "--json"), env),
            closing(StagedConversation(agent_root, root.parent)) as conversation,
        ):
            name = crew.perform(root, conversation.act, midway=show_status)
        return show("report", name, "--out", out or tempfile.mkdtemp(prefix="crewwatch-report-"))


@contextmanager
def _daemon(command: list[str], status: list[str], env: dict[str, str]) -> Iterator[None]:
    daemon = subprocess.Popen(command, env=env)
    try:
        while not json.loads(subprocess.run(status, env=env, capture_output=True, check=True).stdout)["daemon"]["pid"]:
            if daemon.poll() is not None:
                raise UsageError("The daemon did not start; its message is above.")
        yield
    finally:
        daemon.terminate()
        daemon.wait()
