"""A conversation as Gemini CLI writes it, with its two processes in the night's /proc."""

import json
import os
import uuid

from crewwatch.core.units import iso
from tests.support.conversations import COST, ERRORS, SECRET, TOKENS, Talk


class GeminiTalk(Talk):
    source = "gemini"
    program = "MainThread"
    home_folder = ".gemini"
    marker = "GEMINI_CLI"
    reply_cost = COST - TOKENS["cache_write"] * 3.75 / 1e6
    own_processes = 2
    child = None
    subagent = None

    def __init__(self, night, *, text=SECRET, **options):
        self.text = text
        super().__init__(night, **options)

    @property
    def path(self):
        folder = self.root / "tmp/shop/chats"
        if self.subagent:
            return folder / f"{self.run}/{self.subagent}.jsonl"
        return folder / f"session-2026-01-01T00-00-{self.run[-8:]}.jsonl"

    @property
    def tokens(self):
        return super().tokens | {"cache_write": 0}

    def words(self):
        return ["/usr/bin/gemini", "-i" if self.attended else "-p", self.text]

    def start(self, *flags):
        super().start(*flags)
        proc = self.night.proc
        self.proc_folder.joinpath("environ").write_text(f"HOME={self.home}\0TMPDIR={self.night.folder}\0")
        self.proc_folder.joinpath("status").write_text(f"Uid:\t{os.getuid()}\n")
        self.child = proc.spawn("node", self.process, {"HOME": self.home})
        words = ["node", "--max-old-space-size=4000", *self.words(), *flags, ""]
        (proc.path / f"{self.child.pid}/cmdline").write_text("\0".join(words))
        (proc.path / f"{self.child.pid}/cwd").symlink_to(self.folder)

    def open(self):
        if not self.path.exists():
            self.write(sessionId=self.run, startTime=iso(self.night.wall), kind="subagent" if self.subagent else "main")
            (self.root / "tmp/shop/.project_root").write_bytes(os.fsencode(self.folder))
            self.message("user", [{"text": "<session_context>\n</session_context>"}])

    def message(self, kind, content, **fields):
        row = {"id": str(uuid.uuid4()), "timestamp": iso(self.night.wall), "type": kind, "content": content, **fields}
        self.write(**row)
        return row

    def prompt(self):
        self.open()
        self.message("user", [{"text": self.text}])

    def reply(self, content):
        self.replies += 1
        tokens = {"input": 2100, "cached": 2000, "output": 30, "thoughts": 10}
        return self.message("gemini", content, model=self.model, tokens=tokens)

    def call(self, command, tool="run_shell_command", text=""):
        self.row = self.reply(text)
        call = {"id": self.new_call(), "name": tool, "args": {"command": command + SECRET}, "status": "scheduled"}
        self.row["toolCalls"] = [call]
        self.write(**self.row)

    def result(self, text):
        output = f"Output: {text}{SECRET}\nProcess Group PGID: {self.replies}"
        parts = [{"functionResponse": {"id": self.calls.pop(), "response": {"output": output}}}]
        self.row["toolCalls"][0] |= {"status": "success", "result": parts, "timestamp": iso(self.night.wall)}
        self.write(**self.row)
        self.message("user", parts)

    def command(self, name="make", **load):
        self.call(name)
        return self.night.proc.spawn(name, self.child, {"HOME": self.home, self.marker: 1}, **{"rss": 5e6} | load)

    def answer(self, text=SECRET):
        self.reply(text.strip() or [])

    def fail(self, kind):
        status, text = ERRORS[kind]
        error = json.dumps({"error": {"code": status, "message": text}})
        if self.process is None or self.attended:
            self.message("error", f"[API Error: {error}]")
        else:
            report = self.night.folder / f"gemini-client-error-Turn.run-sendMessageStream-{self.night.wall}.json"
            report.write_text(json.dumps({"error": {"message": error}, "context": [SECRET]}, indent=2))
            os.utime(report, (self.night.wall, self.night.wall))

    def interrupt(self):
        self.message("info", "Request cancelled.")

    def terminate(self):
        self.exit(143)

    def _end(self, status):
        self._end_child()
        super()._end(status)

    def vanish(self):
        self._end_child()
        super().vanish()

    def _end_child(self):
        if self.child.pid in self.night.proc.processes:
            self.night.proc.kill(self.child)
