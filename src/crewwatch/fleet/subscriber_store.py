"""A subscriber's own store: its outbox, the alerts that it has announced, and the hosts that it knows.

It is a file apart from the daemon's store, so the two can share a state folder.
"""

import sqlite3
from typing import Any

import msgspec

from crewwatch.core.alerting.messages import Message
from crewwatch.store.records import CorruptError, unpack_message
from crewwatch.store.schema import NewerStoreError

VERSION = 1
_TABLES = """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE outbox (
        sink TEXT NOT NULL, seq INTEGER NOT NULL, message BLOB NOT NULL, PRIMARY KEY (sink, seq)
    ) WITHOUT ROWID;
    CREATE TABLE announced (host TEXT NOT NULL, id TEXT NOT NULL, revision INTEGER NOT NULL, UNIQUE (host, id));
    CREATE TABLE hosts (name TEXT PRIMARY KEY, outage BLOB) WITHOUT ROWID;
"""
IN_MEMORY = ":memory:"


class SubscriberStore:
    """Opening and reading may raise sqlite3.Error. A change takes effect at the next `commit`."""

    def __init__(self, path: str) -> None:
        """Raises UsageError for a store of a newer version."""
        self._db = sqlite3.connect(path, isolation_level=None, timeout=0.2)
        # The latest change to each row, so that they stay few while the disk is full.
        self._changes: dict[tuple[object, ...], tuple[str, tuple[object, ...]]] = {}
        try:
            self._prepare(path)
            self._meta: dict[str, Any] = dict(self._db.execute("SELECT key, value FROM meta"))
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, path: str) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise NewerStoreError(path, version, newest=VERSION)
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if not version:
            self._db.executescript(f"BEGIN; {_TABLES} PRAGMA user_version = {VERSION}; COMMIT;")
        (verdict,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise CorruptError(f"it is corrupt: {verdict}")
        # Damage inside a message shows only when it is decoded.
        self.hosts()
        for sink in self.sinks():
            self.outbox(sink)

    def close(self) -> None:
        self._db.close()

    def commit(self) -> None:
        """Raises sqlite3.Error, and then keeps the changes for the next try."""
        if not self._changes:
            return
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for statement, values in self._changes.values():
                self._db.execute(statement, values)
        self._changes.clear()

    def meta(self, key: str) -> Any:
        """The last value set, even if it is not yet committed."""
        return self._meta.get(key)

    def set_meta(self, key: str, value: str | float | bytes | None) -> None:
        self._meta[key] = value
        self._changes["meta", key] = ("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))

    def sinks(self) -> list[str]:
        """Those with messages waiting."""
        return [sink for (sink,) in self._db.execute("SELECT DISTINCT sink FROM outbox")]

    def outbox(self, sink: str) -> dict[int, Message]:
        rows = self._db.execute("SELECT seq, message FROM outbox WHERE sink = ? ORDER BY seq", (sink,))
        return {number: unpack_message(message) for number, message in rows}

    def mirror(self, sink: str, number: int, message: Message | None) -> None:
        """Add a message to an output's queue, or with None remove it."""
        if message is None:
            self._changes["outbox", sink, number] = ("DELETE FROM outbox WHERE sink = ? AND seq = ?", (sink, number))
        else:
            row = (sink, number, msgspec.json.encode(message))
            self._changes["outbox", sink, number] = ("INSERT OR REPLACE INTO outbox VALUES (?, ?, ?)", row)

    def revisions(self) -> dict[tuple[str, str], int]:
        rows = self._db.execute("SELECT host, id, revision FROM announced ORDER BY rowid")
        return {(host, alert_id): revision for host, alert_id, revision in rows}

    def remember_alert(self, host: str, alert_id: str, revision: int) -> None:
        row = (host, alert_id, revision)
        self._changes["announced", host, alert_id] = ("INSERT OR REPLACE INTO announced VALUES (?, ?, ?)", row)

    def forget_alert(self, host: str, alert_id: str) -> None:
        key = (host, alert_id)
        self._changes["announced", host, alert_id] = ("DELETE FROM announced WHERE host = ? AND id = ?", key)

    def hosts(self) -> dict[str, Message | None]:
        rows = self._db.execute("SELECT name, outage FROM hosts")
        return {name: unpack_message(outage) if outage else None for name, outage in rows}

    def remember_host(self, name: str, outage: Message | None) -> None:
        row = (name, msgspec.json.encode(outage) if outage else None)
        self._changes["hosts", name] = ("INSERT OR REPLACE INTO hosts VALUES (?, ?)", row)

    def forget_host(self, name: str) -> None:
        self._changes["hosts", name] = ("DELETE FROM hosts WHERE name = ?", (name,))
