"""The formats of the daemon's store, and opening it."""

import contextlib
import os
import sqlite3
from pathlib import Path

from crewwatch.store import sqlite

FILE = "crewwatch.db"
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
    """
    -- The key and the state are JSON. A job that has a schedule is kept however long it has been quiet.
    CREATE TABLE jobs (key BLOB PRIMARY KEY, at REAL NOT NULL, scheduled INTEGER NOT NULL, data BLOB NOT NULL);
    -- Whether the alert still stands for a job's failures. It outlives its run, so a start reads it back.
    ALTER TABLE alerts ADD COLUMN incident INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX open_incidents ON alerts (at) WHERE incident;
    """,
)


def connect_reading(path: Path, *, alone: bool = False) -> sqlite3.Connection:
    """Raises sqlite3.Error, or NewerStoreError. Leaves no file behind beside a store that was closed."""
    # `alone` means that no other daemon runs. An empty WAL was then left by a failed start, and can be ignored.
    closed = not os.path.exists(f"{path}-wal") or (alone and not os.path.getsize(f"{path}-wal"))
    return sqlite.connect_reading(path, MIGRATIONS, immutable=closed)


def connect_writing(path: Path) -> sqlite3.Connection:
    """Create or migrate the store. Raises OSError, sqlite3.Error or NewerStoreError."""
    version = 0
    # A writer would fold a newer store's WAL into it, so the format is checked by a reader.
    if path.exists():
        with contextlib.closing(connect_reading(path)) as db:
            version = sqlite.version_of(db)
    pragmas = f"{sqlite.WAL} PRAGMA cache_size = -1024; PRAGMA wal_autocheckpoint = 0;"
    if not version:
        pragmas = f"PRAGMA auto_vacuum = INCREMENTAL; {pragmas}"
    return sqlite.connect_writing(path, MIGRATIONS, pragmas=pragmas)


def connect_again(path: Path) -> sqlite3.Connection:
    """A second writer for a store that is open. Raises sqlite3.Error."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, timeout=0.2)
