"""A subscriber's own store: its outbox, the alerts that it has announced, and the hosts that it knows.

It is a file apart from the daemon's store, so the two can share a state folder.
"""

from pathlib import Path
from typing import Any

import msgspec

from crewwatch.core.alerting.messages import Message
from crewwatch.store import outbox, sqlite
from crewwatch.store.records import OutboxChanges, unpack_message

_MIGRATIONS = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE outbox (
        sink TEXT NOT NULL, seq INTEGER NOT NULL, message BLOB NOT NULL, PRIMARY KEY (sink, seq)
    ) WITHOUT ROWID;
    CREATE TABLE announced (host TEXT NOT NULL, id TEXT NOT NULL, revision INTEGER NOT NULL, UNIQUE (host, id));
    CREATE TABLE hosts (name TEXT PRIMARY KEY, outage BLOB) WITHOUT ROWID;
    """,
)


class SubscriberStore:
    """Opening and reading may raise sqlite3.Error. A change takes effect at the next `commit`."""

    def __init__(self, path: Path | None) -> None:
        """With no path it is kept in memory. Raises OSError, or UsageError for a store of a newer version."""
        self._db = sqlite.connect_writing(path, _MIGRATIONS, pragmas=sqlite.WAL)
        # The latest change to each row, so that they stay few while the disk is full.
        self._changes: dict[tuple[object, ...], tuple[str, tuple[object, ...]]] = {}
        self._outbox = OutboxChanges()
        with sqlite.closed_on_error(self._db):
            sqlite.verify(self._db)
            self._meta: dict[str, Any] = dict(self._db.execute("SELECT key, value FROM meta"))
            # Damage inside a message shows only when it is decoded.
            self.hosts()
            for sink in self.sinks():
                self.outbox(sink)

    def close(self) -> None:
        self._db.close()

    def commit(self) -> None:
        """Raises sqlite3.Error, and then keeps the changes for the next try."""
        if not (self._changes or self._outbox.queued or self._outbox.dequeued):
            return
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for statement, values in self._changes.values():
                self._db.execute(statement, values)
            outbox.write(self._db, self._outbox)
        self._changes.clear()
        self._outbox = OutboxChanges()

    def meta(self, key: str) -> Any:
        """The last value set, even if it is not yet committed."""
        return self._meta.get(key)

    def set_meta(self, key: str, value: str | float | bytes | None) -> None:
        self._meta[key] = value
        self._changes["meta", key] = ("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))

    def sinks(self) -> list[str]:
        return outbox.outputs(self._db)

    def outbox(self, sink: str) -> dict[int, Message]:
        return outbox.waiting(self._db, sink)

    def mirror(self, sink: str, number: int, message: Message | None) -> None:
        self._outbox.note(sink, number, message)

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
