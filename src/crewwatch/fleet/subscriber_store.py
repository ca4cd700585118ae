"""A subscriber's own store: its outbox, the alerts that it has announced, and the hosts that it knows.

It is a file apart from the daemon's store, so the two can share a state folder.
"""

import contextlib
import fcntl
import os
import sqlite3
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import structlog

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.units import iso
from crewwatch.delivery.alerts import as_alert
from crewwatch.store import outbox, sqlite
from crewwatch.store.records import OutboxChanges, unpack_message
from crewwatch.store.sqlite import is_corruption, set_aside
from crewwatch.system.folders import SUBSCRIBERS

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
_EFFECT = "working from memory, so a restart may lose alerts"
log = structlog.get_logger()


# A subscriber renews its report well within this time. An older one was left by a subscriber that has stopped.
REPORT_LASTS = 900.0


class SubscriberReport(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The alerts that the subscriber on `host` has raised itself: its firing conditions, and the last day's others."""

    host: str
    at: str
    alerts: list[Message] = []
    muted_by: dict[str, str] = {}  # by alert id; muted alerts are not published

    def is_current(self, wall: float) -> bool:
        return self.at > iso(wall - REPORT_LASTS)


def reported_alerts(folder: Path, wall: float) -> list[Alert]:
    """The own alerts of the subscribers that run on a state folder. One whose store cannot be read is left out."""
    alerts = []
    for path in sorted((folder / SUBSCRIBERS).glob("*.db")):
        with (
            contextlib.suppress(sqlite3.Error, UsageError, msgspec.DecodeError),
            contextlib.closing(sqlite.connect_reading(path, _MIGRATIONS)) as db,
        ):
            for (saved,) in db.execute("SELECT value FROM meta WHERE key = 'report'"):
                report = msgspec.json.decode(saved, type=SubscriberReport)
                if report.is_current(wall):
                    alerts += [as_alert(alert, report.muted_by.get(alert.id)) for alert in report.alerts]
    return alerts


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
            for output in self.outputs():
                self.outbox(output)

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

    def rescue_outbox(self, damaged: Path) -> int:
        return outbox.rescue(damaged, self._db)

    def meta(self, key: str) -> Any:
        """The last value set, even if it is not yet committed."""
        return self._meta.get(key)

    def set_meta(self, key: str, value: str | float | bytes | None) -> None:
        self._meta[key] = value
        self._changes["meta", key] = ("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))

    def outputs(self) -> list[str]:
        return outbox.outputs(self._db)

    def outbox(self, output: str) -> dict[int, Message]:
        return outbox.waiting(self._db, output)

    def mirror(self, output: str, number: int, message: Message | None) -> None:
        self._outbox.note(output, number, message)

    def report(self) -> SubscriberReport | None:
        try:
            return msgspec.json.decode(self.meta("report") or "", type=SubscriberReport)
        except msgspec.DecodeError:
            return None

    def save_report(self, report: SubscriberReport) -> None:
        self.set_meta("report", msgspec.json.encode(report))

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


class SubscriberState:
    """Each session name has a store of its own, and so has the subscriber with no name."""

    def __init__(self, folder: Path, session: str | None) -> None:
        """Raises UsageError if the session is in use, or its store is from a newer version."""
        name = "default" if session is None else "session-" + quote(os.fsencode(session), safe="")
        self._path = folder / SUBSCRIBERS / f"{name}.db"
        self.folder = folder
        self.own_folder = folder / SUBSCRIBERS / name  # for what it is asked through the broker
        self._problem: str | None = None
        self.durable = False
        try:
            self._lock(folder)
            self.store = self._open()
            self.durable = True
        except BlockingIOError:
            if session is not None:
                raise UsageError(
                    f"Another subscriber is using the session {session} in {folder}. Stop it, or give another name."
                ) from None
            self._fall_back("another subscriber is using it; give this one a --session name")
        except (OSError, sqlite3.Error) as error:
            self._fall_back(str(error))

    def commit(self) -> None:
        """Changes that cannot be written now are written with a later commit."""
        try:
            self.store.commit()
        except sqlite3.Error as error:
            if self._problem is None:
                log.error("store_unwritable", path=str(self._path), reason=str(error), effect=_EFFECT)
            self._problem = str(error)
        else:
            if self._problem is not None:
                log.info("store_writable", path=str(self._path))
            self._problem = None

    def close(self) -> None:
        self.commit()
        self.store.close()

    def _lock(self, folder: Path) -> None:
        """The descriptor stays open, and so holds the lock, until the process ends."""
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._path.parent.mkdir(exist_ok=True, mode=0o700)
        handle = os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_RDONLY, 0o600)
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _open(self) -> SubscriberStore:
        try:
            return SubscriberStore(self._path)
        except sqlite3.Error as error:
            if not is_corruption(error):
                raise
            aside = set_aside(self._path, time.time())
            store = SubscriberStore(self._path)
            rescued = store.rescue_outbox(aside)
            log.error("store_corrupt", reason=str(error), moved_to=str(aside), messages_rescued=rescued)
            return store

    def _fall_back(self, reason: str) -> None:
        log.warning("store_unusable", path=str(self._path), reason=reason, effect=_EFFECT)
        self.store = SubscriberStore(None)
