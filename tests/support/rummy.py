"""Writing a rummy 2.2 database, one statement at a time in rummy's order."""

import json
import sqlite3
import time

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY AUTOINCREMENT, alias TEXT UNIQUE, model TEXT,
    status INTEGER DEFAULT 100, next_turn INTEGER DEFAULT 1, next_loop INTEGER DEFAULT 1, created_at TEXT);
CREATE TABLE IF NOT EXISTS loops (id INTEGER PRIMARY KEY AUTOINCREMENT, run_id INTEGER, sequence INTEGER,
    prompt TEXT, status INTEGER, result TEXT, created_at TEXT);
CREATE TABLE IF NOT EXISTS turns (id INTEGER PRIMARY KEY AUTOINCREMENT, run_id INTEGER, loop_id INTEGER,
    sequence INTEGER, prompt_tokens INTEGER DEFAULT 0, cached_tokens INTEGER DEFAULT 0,
    completion_tokens INTEGER DEFAULT 0, reasoning_tokens INTEGER DEFAULT 0, total_tokens INTEGER DEFAULT 0,
    cost REAL DEFAULT 0, reasoning_content TEXT, created_at TEXT);
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT, path TEXT,
    scheme TEXT GENERATED ALWAYS AS (schemeOf(path)) STORED, body TEXT, attributes TEXT, created_at TEXT);
CREATE TABLE IF NOT EXISTS run_views (id INTEGER PRIMARY KEY AUTOINCREMENT, run_id INTEGER, entry_id INTEGER,
    loop_id INTEGER, turn INTEGER, state TEXT, outcome TEXT, visibility TEXT DEFAULT 'visible', created_at TEXT);
"""


class Server:
    """`pause` is called after every statement, which is when a reader may look."""

    def __init__(self, path, clock=time.time, pause=lambda: None):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.clock = clock
        self.pause = pause
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.create_function("schemeOf", 1, lambda path: path.partition("://")[0], deterministic=True)
        self.db.executescript(_SCHEMA)

    def insert(self, table, **row):
        row["created_at"] = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(self.clock()))
        return self.execute(
            f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values()
        )

    def execute(self, statement, *values):
        number = self.db.execute(statement, values).lastrowid
        self.pause()
        return number

    def run(self, alias="demo", prompt="Tidy the config"):
        run = Run(self, alias)
        run.prompt(prompt)
        return run

    def close(self):
        self.db.close()


class Run:
    def __init__(self, server, alias):
        self.server = server
        self.name = alias
        self.loops = 0
        self.turns = 0
        self._entries = 0
        self.id = server.insert("runs", alias=alias, model="acme-large")

    def prompt(self, text):
        self.loops += 1
        self.server.execute("UPDATE runs SET status = 102, next_loop = ? WHERE id = ?", self.loops + 1, self.id)
        self.loop = self.server.insert("loops", run_id=self.id, sequence=self.loops, prompt=text, status=102)
        self.entry(f"prompt://{self.turns + 1}", text)

    def ask_model(self):
        self.turns += 1
        self.server.execute("UPDATE runs SET next_turn = ? WHERE id = ?", self.turns + 1, self.id)
        self.turn_id = self.server.insert("turns", run_id=self.id, loop_id=self.loop, sequence=self.turns)

    def answer(self, reasoning="Thinking.", cost=0.01):
        self.entry(f"assistant://{self.turns}", "<update/>")
        self.server.execute(
            "UPDATE turns SET prompt_tokens = 1000, cached_tokens = 400, completion_tokens = 100, "
            "total_tokens = 1100, cost = ?, reasoning_content = ? WHERE id = ?",
            *(cost, reasoning, self.turn_id),
        )

    def turn(self, reasoning="Thinking.", *, path=None, cost=0.01, finish=False):
        """A whole, healthy turn."""
        self.ask_model()
        self.answer(reasoning, cost)
        self.log("get", path=path or f"part-{self.turns}.py")
        self.log("update", "Done" if finish else "Working", status=200 if finish else 102)

    def log(self, action, body="", state="resolved", outcome=None, **attributes):
        self._entries += 1
        return self.entry(f"log://turn_{self.turns}/{action}/entry{self._entries}", body, state, outcome, attributes)

    def strike(self, body, status=400, **attributes):
        self.log("error", body, "failed", f"status:{status}", status=status, **attributes)

    def entry(self, path, body, state="resolved", outcome=None, attributes=None):
        row = {"scope": f"run:{self.id}", "path": path, "body": body, "attributes": json.dumps(attributes or {})}
        view = {"run_id": self.id, "loop_id": self.loop, "turn": self.turns, "state": state, "outcome": outcome}
        return self.server.insert("run_views", entry_id=self.server.insert("entries", **row), **view)

    def end(self, status=200, error=None):
        self.server.execute("UPDATE runs SET status = ? WHERE id = ?", status, self.id)
        if error:
            self.strike(error, status)
        result = json.dumps({"status": status, "turn": self.turns, "reason": error})
        self.server.execute("UPDATE loops SET status = ?, result = ? WHERE id = ?", status, result, self.loop)


def verdict(task_folder, reward):
    (task_folder / "verifier").mkdir(parents=True, exist_ok=True)
    (task_folder / "verifier/reward.txt").write_text(f"{reward}\n")


def watched_task(night, database):
    """A benchmark task in a sweep that the night watches, with these bytes for its database."""
    night.configure("", [night.folder / "sweep"])
    night.start()
    (task := night.folder / "sweep/tidy__a1").joinpath("agent").mkdir(parents=True)
    (task / "agent/rummy.db").write_bytes(database)
    return task
