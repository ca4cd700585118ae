"""Opening the store, and bringing it to the current format."""

import os
import sqlite3
from pathlib import Path

from crewwatch.core.errors import UsageError
from crewwatch.store.records import CorruptError

FILE = "crewwatch.db"
# Entry n takes a store from version n to n + 1. Never change one that has been released.
MIGRATIONS = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE roots (path TEXT PRIMARY KEY, since REAL NOT NULL, found_by TEXT) WITHOUT ROWID;
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        source TEXT NOT NULL, root TEXT NOT NULL, run TEXT NOT NULL, name TEXT NOT NULL,
        open INTEGER NOT NULL, updated REAL NOT NULL, stamp TEXT, cursor BLOB,
        UNIQUE (source, root, run)
    );
    -- The host's own rows have run 0. A row of steps is a deflated MessagePack list.
    CREATE TABLE steps (batch INTEGER NOT NULL, run INTEGER NOT NULL, at REAL NOT NULL, data BLOB NOT NULL);
    CREATE INDEX steps_of_run ON steps (run, batch);
    CREATE TABLE alerts (
        id TEXT NOT NULL UNIQUE, run INTEGER NOT NULL, at REAL NOT NULL, firing INTEGER NOT NULL, data BLOB NOT NULL
    );
    CREATE INDEX alerts_of_run ON alerts (run);
    CREATE TABLE outbox (
        sink TEXT NOT NULL, seq INTEGER NOT NULL, message BLOB NOT NULL, PRIMARY KEY (sink, seq)
    ) WITHOUT ROWID;
    """,
    """
    -- Which stored run has an identity, so that a copy of it elsewhere is known for one.
    CREATE TABLE origins (
        source TEXT NOT NULL, identity TEXT NOT NULL, run INTEGER NOT NULL, progress REAL NOT NULL,
        PRIMARY KEY (source, identity)
    ) WITHOUT ROWID;
    CREATE INDEX origins_of_run ON origins (run);
    -- A run's state after the steps of a batch. It is only a cache.
    CREATE TABLE snapshots (run INTEGER PRIMARY KEY, batch INTEGER NOT NULL, data BLOB NOT NULL);
    """,
)
VERSION = len(MIGRATIONS)


class NewerStoreError(UsageError):
    def __init__(self, path: Path | str, version: int, newest: int = VERSION) -> None:
        super().__init__(
            f"{path} has format {version}, from a newer crewwatch; this one reads up to {newest}. "
            "Upgrade crewwatch, or give another --state-dir. The store was left as it is."
        )


def connect_reading(path: Path, *, alone: bool = False) -> sqlite3.Connection:
    """Raises sqlite3.Error, or NewerStoreError. Leaves no file behind beside a store that was closed."""
    # `alone` means that no other daemon runs. An empty WAL was then left by a failed start, and can be ignored.
    closed = not os.path.exists(f"{path}-wal") or (alone and not os.path.getsize(f"{path}-wal"))
    options = "mode=ro&immutable=1" if closed else "mode=ro"
    db = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, isolation_level=None)
    try:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise NewerStoreError(path, version)
        db.execute("SELECT count(*) FROM sqlite_master")
    except UnicodeDecodeError:  # SQLite's complaint quotes the damage
        db.close()
        raise CorruptError("its schema is damaged") from None
    except BaseException:
        db.close()
        raise
    return db


def connect_writing(path: Path) -> sqlite3.Connection:
    """Create or migrate the store. Raises OSError, sqlite3.Error or NewerStoreError."""
    if path.exists():
        connect_reading(path).close()
    else:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, isolation_level=None, timeout=0.2)
    try:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if not version:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -1024;"
            "PRAGMA wal_autocheckpoint = 0;"
        )
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
    except BaseException:
        db.close()
        raise
    return db


def connect_again(path: Path) -> sqlite3.Connection:
    """A second writer for a store that is open. Raises sqlite3.Error."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, timeout=0.2)
