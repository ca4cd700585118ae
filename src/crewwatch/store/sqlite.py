"""Opening, migrating and setting aside a database of crewwatch's own.

A database's format is a list of migrations: entry n takes it from version n to n + 1. Never change one that has been
released.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from crewwatch.core.errors import UsageError

# Readers never wait for the writer, and a commit does not wait for the disk.
WAL = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"


class CorruptError(sqlite3.DatabaseError):
    """A row that SQLite returned is not what was written."""


class NewerStoreError(UsageError):
    def __init__(self, path: Path | None, version: int, newest: int) -> None:
        super().__init__(
            f"{path} has format {version}, from a newer crewwatch; this one reads up to {newest}. "
            "Upgrade crewwatch, or give another --state-dir. The store was left as it is."
        )


def connect_reading(
    path: Path, migrations: Sequence[str], *, timeout: float = 5.0, immutable: bool = False
) -> sqlite3.Connection:
    """The database may have an older format. Raises sqlite3.Error or NewerStoreError."""
    options = "mode=ro&immutable=1" if immutable else "mode=ro"
    db = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, isolation_level=None, timeout=timeout)
    with closed_on_error(db):
        _check_format(db, path, migrations)
    return db


def connect_writing(
    path: Path | None, migrations: Sequence[str], *, timeout: float = 0.2, pragmas: str = ""
) -> sqlite3.Connection:
    """Create or migrate a database, in memory if it has no path. Raises OSError, sqlite3.Error or NewerStoreError."""
    if path and not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path or ":memory:", isolation_level=None, timeout=timeout)
    with closed_on_error(db):
        _check_format(db, path, migrations)
        db.executescript(pragmas)
        migrate(db, migrations)
    return db


def migrate(db: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Bring a database to the newest format: all of the way, or not at all."""
    if version_of(db) >= len(migrations):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        # Another process may have migrated it while this one waited for the lock.
        version = version_of(db)
        for number, script in enumerate(migrations[version:], version + 1):
            for statement in _statements(script):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {number}")


def version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def verify(db: sqlite3.Connection) -> None:
    """Read the whole database. Raises CorruptError."""
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise CorruptError(f"it is corrupt: {verdict}")


def is_corruption(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    garbled = str(error).startswith(("no such column", "no such table", "Could not decode"))
    return garbled or isinstance(error, CorruptError) or code in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


def set_aside(database: Path, wall: float) -> Path:
    """Move a corrupt database out of the way, and return its new path. Raises OSError."""
    aside = Path(f"{database}.corrupt-{int(wall)}")
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{database}{suffix}").rename(f"{aside}{suffix}")
    return aside


def connect_damaged(path: Path) -> sqlite3.Connection:
    """For saving what can be read of a database that was set aside. Raises sqlite3.Error."""
    options = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    db = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
    db.text_factory = lambda text: text.decode(errors="replace")
    # With this SQLite reads a file whose schema is damaged, or whose end is missing.
    with contextlib.suppress(sqlite3.Error):
        db.execute("PRAGMA writable_schema = ON")
    return db


@contextlib.contextmanager
def closed_on_error(db: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise


def _check_format(db: sqlite3.Connection, path: Path | None, migrations: Sequence[str]) -> None:
    try:
        if (version := version_of(db)) > len(migrations):
            raise NewerStoreError(path, version, len(migrations))
        db.execute("SELECT count(*) FROM sqlite_master")
    except UnicodeDecodeError:  # SQLite's complaint quotes the damage
        raise CorruptError("its schema is damaged") from None


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit first, and so give up the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
