"""A conversation as opencode writes it, in a real database and log, with a process in the night's /proc."""

import itertools
import json
import os
import sqlite3
from contextlib import closing

from crewwatch.core.text import encodable
from crewwatch.core.units import iso
from tests.support.conversations import ERRORS, SECRET, Talk

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE session (id text PRIMARY KEY, parent_id text, directory text, permission text, time_created integer);
CREATE TABLE message (id text PRIMARY KEY, session_id text, time_created integer, time_updated integer, data text);
CREATE TABLE part (id text PRIMARY KEY, message_id text, data text);
CREATE TABLE credential (value text);
CREATE INDEX message_session_time_created_id_idx ON message (session_id, time_created, id);
CREATE INDEX part_message_id_id_idx ON part (message_id, id);
"""
_numbers = itertools.count(1)


class OpencodeTalk(Talk):
    source = program = "opencode"
    home_folder = ".local/share/opencode"
    marker = "OPENCODE_PID"
    parent = None
    reply_id = None

    def __init__(self, night, *, run=None, **options):
        super().__init__(night, run=run or f"ses_{next(_numbers):08}", **options)

    @property
    def path(self):
        return self.root / "opencode.db"

    @property
    def now(self):
        return int(self.night.wall * 1000)

    def words(self):
        return [] if self.attended else ["run", SECRET]

    def execute(self, statement, *values):
        is_new = not self.path.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = OFF")
            if is_new:
                db.executescript(SCHEMA)
            db.execute(statement, values)

    def log(self, text):
        path = self.root / "log/opencode.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"timestamp={iso(self.night.wall)} level=INFO run={self.process.pid if self.process else 0} ")
            file.write(f"message={text}\n")
        if self.process:
            (self.proc_folder / "fdinfo").mkdir(exist_ok=True)
            (self.proc_folder / "fdinfo/7").write_text(f"pos:\t{os.path.getsize(path)}\nflags:\t02001\n")
            if not (self.proc_folder / "fd/7").is_symlink():
                (self.proc_folder / "fd/7").symlink_to(path)

    def message(self, role, **data):
        message_id = f"msg_{next(_numbers):08}"
        data = json.dumps({"role": role, "time": {"created": self.now}, **data})
        self.execute("INSERT INTO message VALUES (?, ?, ?, ?, ?)", message_id, self.run, self.now, self.now, data)
        return message_id

    def part(self, message_id, part_id=None, **data):
        part_id = part_id or f"prt_{next(_numbers):08}"
        self.execute("REPLACE INTO part VALUES (?, ?, ?)", part_id, message_id, json.dumps(data))
        return part_id

    def prompt(self):
        permission = None if self.attended else '[{"permission": "question", "pattern": "*", "action": "deny"}]'
        row = (self.run, self.parent, encodable(str(self.folder)), permission, self.now)
        self.execute("INSERT OR IGNORE INTO session VALUES (?, ?, ?, ?, ?)", *row)
        self.part(self.message("user"), type="text", text=SECRET)
        self.request()

    def request(self):
        self.log(f"loop session.id={self.run} step=0")
        self.reply_id = self.message("assistant", modelID=self.model, providerID="acme")

    def complete(self, **changes):
        if "finish" in changes:
            self.replies += 1
            changes["tokens"] = {"input": 100, "output": 30, "reasoning": 10, "cache": {"read": 2000, "write": 30}}
        patch = json.dumps({"time": {"completed": self.now}, **changes})
        statement = "UPDATE message SET data = json_patch(data, ?), time_updated = ? WHERE id = ?"
        self.execute(statement, patch, self.now, self.reply_id)

    def call(self, command, tool="bash"):
        self.part(self.reply_id, type="step-start")
        state = {"status": "running", "input": {"command": command + SECRET}, "time": {"start": self.now}}
        self.tool = {"type": "tool", "tool": tool, "callID": self.new_call(), "state": state}
        self.tool_id = self.part(self.reply_id, **self.tool)

    def result(self, text):
        self.tool["state"] |= {"status": "completed", "output": text + SECRET}
        self.tool["state"]["time"]["end"] = self.now
        self.part(self.reply_id, self.tool_id, **self.tool)
        self.complete(finish="tool-calls")
        self.request()

    def answer(self, text=SECRET):
        if text:
            self.part(self.reply_id, type="text", text=text)
        self.complete(finish="stop")

    def retry(self, text="Overloaded"):
        self.log(f'"stream error" modelID=m session.id={self.run} small=false error.error="AI_APICallError: {text}"')

    def fail(self, kind):
        status, text = ERRORS[kind]
        self.complete(error={"name": "APIError", "data": {"message": text, "statusCode": status}})

    def interrupt(self):
        self.complete(error={"name": "MessageAbortedError"})

    def terminate(self):
        self.kill(15)

    def delegate(self, _name):
        child = OpencodeTalk(self.night, attended=self.attended, process=self.process)
        child.parent = self.run
        return child
