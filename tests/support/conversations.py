"""Conversations as each agent writes them, with a process in the night's /proc."""

import itertools
import json
import os
import signal
import uuid

from crewwatch.core.units import iso
from tests.support.programs import REPOSITORY

SAMPLES = REPOSITORY / "tests/sources/conversations/samples"
SECRET = "zebrafish-words-that-must-stay-on-the-host"
TOKENS = {"input": 100, "output": 40, "cache_read": 2000, "cache_write": 30}
PRICES = '[prices."acme-large"]\ninput = 3\noutput = 15\ncache_read = 0.3\ncache_write = 3.75\n'
COST = (100 * 3 + 40 * 15 + 2000 * 0.3 + 30 * 3.75) / 1e6
ERRORS = {
    "overloaded": (529, "Overloaded"),
    "login": (401, "invalid x-api-key"),
    "limit": (429, "You have hit your usage limit"),
    "credit": (400, "Your credit balance is too low"),
}
_numbers = itertools.count(1)


class Talk:
    """What the agents have in common. Every reply uses TOKENS."""

    model = "acme-large"
    reply_cost = COST
    own_processes = 1

    def __init__(self, night, *, attended=False, started=True, run=None, flags=(), process=None):
        self.night = night
        self.attended = attended
        self.home = night.folder / "dev"
        self.folder = night.folder / "shop"
        self.root = self.home / self.home_folder
        self.run = self.name = run or str(uuid.UUID(int=next(_numbers)))
        self.process = process
        self.replies = 0
        self.calls = []
        if started and process is None:
            self.start(*flags)

    def start(self, *flags):
        proc = self.night.proc
        self.process = proc.spawn(self.program, env={"HOME": self.home}, terminal=self.attended)
        self.proc_folder.joinpath("cmdline").write_text("\0".join([self.program, *self.words(), *flags, ""]))
        self.proc_folder.joinpath("cwd").symlink_to(self.folder)
        self.proc_folder.joinpath("fd").mkdir(exist_ok=True)
        for number in "01":
            self.proc_folder.joinpath("fd", number).symlink_to("/dev/pts/3" if self.attended else "/dev/null")

    @property
    def proc_folder(self):
        return self.night.proc.path / str(self.process.pid)

    def words(self):
        return []

    def write(self, **row):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps({"timestamp": iso(self.night.wall), **row}) + "\n")
        os.utime(self.path, (self.night.wall, self.night.wall))

    def work(self, calls=2):
        """A prompt and some calls, after which it waits for the model."""
        self.prompt()
        for number in range(calls):
            self.call(f"cat part-{number}")
            self.result(f"part {number}")
        return self

    def command(self, name="make", **load):
        """A call that stays open, and its process."""
        self.call(name)
        return self.night.proc.spawn(
            name, self.process, {"HOME": self.home, self.marker: self.run}, **{"rss": 5e6} | load
        )

    def new_call(self):
        self.calls.append(f"call_{next(_numbers)}")
        return self.calls[-1]

    def tidy(self):
        """What it writes when it exits by itself, or on a signal that it catches."""

    def exit(self, code=0):
        self.tidy()
        self._end(code << 8)

    def kill(self, number=signal.SIGKILL):
        self._end(number)

    def vanish(self):
        """As on a kernel that does not say how a process ended."""
        self.night.proc.kill(self.process)

    def _end(self, status):
        self.night.proc.end(self.process, status)
        if self.night.monitor:
            self.night.wait(1)
        self.vanish()

    @property
    def tokens(self):
        return {kind: count * self.replies for kind, count in TOKENS.items()}


class PiTalk(Talk):
    source = program = "pi"
    home_folder = ".pi/agent"
    marker = "PI_SESSION_ID"

    @property
    def path(self):
        return self.root / f"sessions/--shop--/2026-01-01T00-00-00-000Z_{self.run}.jsonl"

    def message(self, role, **message):
        self.write(type="message", id=f"{next(_numbers):08x}", message={"role": role, **message})

    def prompt(self):
        if not self.path.exists():
            self.write(type="session", version=3, id=self.run, cwd=str(self.folder))
        self.message("user", content=[{"type": "text", "text": SECRET}])

    def reply(self, stop, content):
        self.replies += 1
        usage = {"input": 100, "output": 40, "cacheRead": 2000, "cacheWrite": 30, "cost": {"total": 0}}
        self.message("assistant", content=content, model=self.model, usage=usage, stopReason=stop)

    def call(self, command):
        call = {"type": "toolCall", "id": self.new_call(), "name": "bash", "arguments": {"command": command + SECRET}}
        self.reply("toolUse", [call])

    def result(self, text):
        self.message("toolResult", toolCallId=self.calls.pop(), content=[{"type": "text", "text": text + SECRET}])

    def answer(self, text=SECRET):
        self.reply("stop", [{"type": "text", "text": text}])

    def fail(self, kind):
        status, text = ERRORS[kind]
        error = f"{status} {json.dumps({'error': {'message': text}})}"
        self.message("assistant", content=[], model=self.model, stopReason="error", errorMessage=error)

    def interrupt(self):
        self.message("assistant", content=[], model=self.model, stopReason="aborted")

    def terminate(self):
        self.interrupt()
        self.exit(143)


class ClaudeTalk(Talk):
    source = "claude-code"
    program = "claude"
    home_folder = ".claude"
    marker = "CLAUDE_CODE_SESSION_ID"
    subagent = None
    recorded = True

    @property
    def path(self):
        folder = self.root / "projects/-shop"
        if self.subagent:
            return folder / f"{self.run}/subagents/agent-{self.subagent}.jsonl"
        return folder / f"{self.run}.jsonl"

    @property
    def state_file(self):
        return self.root / f"sessions/{self.process.pid}.json"

    def words(self):
        return [] if self.attended else ["-p", SECRET]

    def say(self, status, waiting_for=None):
        if self.process is None or self.subagent:
            return
        state = {"pid": self.process.pid, "procStart": str(self.process.start), "sessionId": self.run, "name": SECRET}
        state |= {"cwd": str(self.folder), "entrypoint": self.entrypoint, "status": status, "waitingFor": waiting_for}
        self.state_file.parent.mkdir(parents=True, exist_ok=True)
        self.state_file.write_text(json.dumps(state | {"statusUpdatedAt": self.night.wall * 1000}))
        os.utime(self.state_file, (self.night.wall, self.night.wall))

    @property
    def entrypoint(self):
        return "cli" if self.attended else "sdk-cli"

    def message(self, role, content, message=None, **row):
        row |= {"sessionId": self.run, "cwd": str(self.folder), "entrypoint": self.entrypoint}
        message = {"role": role, "content": content, **(message or {})}
        self.write(type=role, isSidechain=bool(self.subagent), message=message, **row)

    def prompt(self):
        self.say("busy")
        self.message("user", SECRET)

    def reply(self, stop, *blocks):
        """Each block has a row of its own, which repeats the usage."""
        self.replies += 1
        usage = {"input_tokens": 100, "output_tokens": 40}
        usage |= {"cache_read_input_tokens": 2000, "cache_creation_input_tokens": 30}
        message = {"id": f"msg_{next(_numbers)}", "model": self.model, "stop_reason": stop, "usage": usage}
        for block in ({"type": "thinking", "thinking": SECRET}, *blocks):
            self.message("assistant", [block], message)

    def call(self, command, tool="Bash"):
        self.reply(
            "tool_use", {"type": "tool_use", "id": self.new_call(), "name": tool, "input": {"c": command + SECRET}}
        )

    def result(self, text):
        self.message("user", [{"type": "tool_result", "tool_use_id": self.calls.pop(), "content": text + SECRET}])

    def answer(self, text=SECRET, *, busy=False):
        self.reply("end_turn", {"type": "text", "text": text})
        if not busy:
            self._rest()

    def fail(self, kind):
        status, text = ERRORS[kind]
        code = {"login": "authentication_failed", "limit": "rate_limit", "credit": "billing_error"}.get(kind)
        row = {"isApiErrorMessage": True, "error": code or "server_error"}
        if kind == "limit":
            row |= {"apiError": "usage_limit_reached", "quotaLimits": {"resetsAt": self.night.wall + 7200}}
        content = [{"type": "text", "text": f"API Error: {status} {text}"}]
        self.message("assistant", content, {"model": "<synthetic>"}, **row)
        self._rest()

    def interrupt(self):
        self.message("user", [{"type": "text", "text": "[Request interrupted by user]"}])
        self._rest()

    def _rest(self):
        if self.attended:
            self.say("idle")

    def tidy(self):
        self.state_file.unlink()
        if self.recorded:
            self.write(type="cost-state", modelUsage={})

    def terminate(self):
        self.exit(143)

    def delegate(self, name):
        child = ClaudeTalk(self.night, attended=self.attended, run=self.run, process=self.process)
        child.subagent = name
        return child


class CodexTalk(Talk):
    source = program = "codex"
    home_folder = ".codex"
    marker = "CODEX_THREAD_ID"
    parent = None

    @property
    def path(self):
        return self.root / f"sessions/2026/01/01/rollout-2026-01-01T00-00-00-{self.run}.jsonl"

    def words(self):
        return ["app-server", "--managed-daemon"] if self.attended else ["exec", SECRET]

    def row(self, kind, **payload):
        self.write(type=kind, payload=payload)

    def prompt(self):
        if not self.path.exists():
            source = "vscode" if self.attended else "exec"
            self.row("session_meta", id=self.run, cwd=str(self.folder), source=source, parent_thread_id=self.parent)
        if self.process and not self.descriptor.is_symlink():
            self.descriptor.symlink_to(self.path)
        self.row("event_msg", type="task_started")
        self.row("turn_context", model=self.model, approval_policy="on-request" if self.attended else "never")
        self.row("response_item", type="message", role="user", content=[{"text": SECRET}])

    @property
    def descriptor(self):
        return self.proc_folder / "fd" / str(uuid.UUID(self.run).int + 2)

    def reply(self, **item):
        self.replies += 1
        self.row("response_item", **item)
        usage = {"input_tokens": 2130, "cached_input_tokens": 2000, "cache_write_input_tokens": 30, "output_tokens": 40}
        self.row("token_usage_record", response_id=f"resp_{next(_numbers)}", model=self.model, usage=usage)

    def call(self, command, tool="exec_command"):
        self.reply(type="function_call", name=tool, call_id=self.new_call(), arguments=json.dumps(command + SECRET))

    def result(self, text):
        header = f"Chunk ID: {next(_numbers):06x}\nWall time: 0.{next(_numbers)} seconds\nProcess exited with code 0\n"
        self.row("response_item", type="function_call_output", call_id=self.calls.pop(), output=header + text + SECRET)

    def answer(self, text=SECRET):
        self.reply(type="message", role="assistant", content=[{"text": text}])
        self.row("event_msg", type="task_complete", last_agent_message=text or None)

    def fail(self, kind):
        status, text = ERRORS[kind]
        window = {"used_percent": 100 if kind == "limit" else 5, "resets_at": self.night.wall + 7200}
        self.row("event_msg", type="token_count", rate_limits={"primary": window})
        info = "usage_limit_exceeded" if kind == "limit" else {"http_connection_failed": {"http_status_code": status}}
        self.row("event_msg", type="task_complete", error={"message": f"{status} {text}", "codex_error_info": info})

    def interrupt(self):
        self.row("event_msg", type="turn_aborted", reason="interrupted")

    def terminate(self):
        self.interrupt()
        self.exit(1)

    def delegate(self, _name):
        child = CodexTalk(self.night, attended=self.attended, process=self.process)
        child.parent = self.run
        return child


TALKS = (PiTalk, ClaudeTalk, CodexTalk)


def watch(night, settings="", kinds=TALKS):
    """Have the night watch these agents' folders, and nothing else."""
    sources = f"sources = {[kind.source for kind in kinds]}\n"
    night.configure(sources + PRICES + settings, [night.folder / "dev" / kind.home_folder for kind in kinds])
    night.proc.spawn("init", rss=1e6)
    night.wait(1)
