"""Writing a headless run's files as Claude Code does."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crewwatch.core.units import iso
from crewwatch.procs.stat import read_stat

# It exits when its input closes, so it cannot outlive the demo.
_AGENT = "import sys; sys.stdin.read()"


class StagedConversation:
    def __init__(self, root: Path, project: Path, seconds_ago: float = 0.0) -> None:
        self._root = root
        self._project = project
        self._seconds_ago = seconds_ago
        self._run = str(uuid.uuid4())
        self._transcript = root / f"projects/-{project.name}/{self._run}.jsonl"
        self._transcript.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def process(self) -> Iterator[None]:
        """A sleeping process stands in for the agent, and exits 0."""
        with subprocess.Popen(
            [sys.executable, "-S", "-c", _AGENT],
            stdin=subprocess.PIPE,
            env={"CLAUDE_CONFIG_DIR": str(self._root)},
            start_new_session=True,
        ) as agent:
            stat = read_stat("/proc", agent.pid)
            state = {"sessionId": self._run, "procStart": stat and stat.start, "entrypoint": "sdk-cli"}
            state_file = self._root / f"sessions/{agent.pid}.json"
            state_file.parent.mkdir(exist_ok=True)
            state_file.write_text(json.dumps(state | {"status": "busy"}))
            yield
            state_file.unlink()

    def prompt(self, text: str) -> None:
        self._row("user", {"content": text})

    def call(self, tool: str, arguments: dict[str, str], result: str, *, has_failed: bool = False) -> None:
        call_id = uuid.uuid4().hex
        self._reply({"type": "tool_use", "id": call_id, "name": tool, "input": arguments}, "tool_use")
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result, "is_error": has_failed}
        self._row("user", {"content": [block]})

    def answer(self, text: str) -> None:
        self._reply({"type": "text", "text": text}, "end_turn")

    def _reply(self, block: object, stop_reason: str) -> None:
        usage = {"input_tokens": 9000, "output_tokens": 2500, "cache_read_input_tokens": 80_000}
        message = {"id": f"msg_{uuid.uuid4().hex}", "model": "acme-large", "content": [block], "usage": usage}
        self._row("assistant", message | {"stop_reason": stop_reason})

    def _row(self, kind: str, message: object) -> None:
        at = time.time() - self._seconds_ago
        row = {"type": kind, "timestamp": iso(at), "cwd": str(self._project), "entrypoint": "sdk-cli"}
        with self._transcript.open("a") as file:
            file.write(json.dumps(row | {"message": message}) + "\n")
        os.utime(self._transcript, (at, at))
