"""The usage store: what each run used, kept after its files and its stored facts are gone.

It is a file of its own beside the store, since commands write it as well as the daemon. A run's record is always
replaced whole and never added to, so it does no harm to read a run again. Everything here may raise sqlite3.Error.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import msgspec
from msgspec.structs import replace

from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.timesheet import QUARTER, RunUsage
from crewwatch.sources.io.files import why
from crewwatch.store import sqlite
from crewwatch.store.marks import give_to_owner_of
from crewwatch.store.sqlite import CorruptError
from crewwatch.usage.totals import StoredUsage, fullest_entries

T = TypeVar("T")

FILE = "usage.db"
_MIGRATIONS = (
    """
    -- A guest was only read for `usage --root`, and is no part of this host's totals.
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY, identity TEXT NOT NULL UNIQUE,
        last_at REAL NOT NULL DEFAULT 0, guest INTEGER NOT NULL DEFAULT 1, data BLOB
    );
    CREATE INDEX runs_by_time ON runs (last_at);
    -- How a run's files looked when they were last read, for each place that has a copy.
    CREATE TABLE stamps (
        identity TEXT NOT NULL, root BLOB NOT NULL, stamp TEXT NOT NULL, PRIMARY KEY (identity, root)
    ) WITHOUT ROWID;
    -- Which run each reply is counted in, by a hash of its id.
    CREATE TABLE replies (id INTEGER PRIMARY KEY, run INTEGER NOT NULL, copied INTEGER NOT NULL);
    CREATE TRIGGER reply_taken_back AFTER UPDATE ON replies WHEN old.run != new.run BEGIN
        DELETE FROM stamps WHERE identity = (SELECT identity FROM runs WHERE id = old.run);
    END;
    CREATE TABLE pages (alert TEXT PRIMARY KEY, identity TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;
    CREATE TABLE notes (name TEXT PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
    """,
)
_USAGE = msgspec.msgpack.Decoder(RunUsage)
_REVISION = "revision"
_HOST = RunUsage("", "", "", "", [], [])


class Page(NamedTuple):
    alert: str
    identity: str  # empty for the host
    at: float


class UsageStore:
    """A run is known by its *identity*, which its copies share."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._before: dict[str, StoredUsage] = {}  # the host's runs as this transaction found them
        self._rows_changed = 0  # by this connection, when the transaction began

    @classmethod
    def for_writing(cls, folder: Path) -> Self:
        """Also raises OSError."""
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Closing any descriptor of a database drops this process's locks on it, so only a new file is opened here.
        with contextlib.suppress(FileExistsError):
            handle = os.open(folder / FILE, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            try:
                give_to_owner_of(folder, handle)
            finally:
                os.close(handle)
        if (folder / FILE).is_symlink():
            raise sqlite3.NotSupportedError("it is a symbolic link")
        with _newer_is_unusable():
            return cls(sqlite.connect_writing(folder / FILE, _MIGRATIONS, timeout=20))

    @classmethod
    def for_reading(cls, folder: Path) -> Self:
        return cls(_connect_reading(folder))

    @classmethod
    def in_memory(cls, copy_of: Path | None = None) -> Self:
        """One that is forgotten when it is closed. It may begin as a copy of a folder's."""
        db = sqlite3.connect(":memory:", isolation_level=None)
        if copy_of:
            with contextlib.closing(_connect_reading(copy_of)) as stored:
                stored.execute("SELECT count(*) FROM runs")  # `backup` would wait for ever on a lock
                stored.backup(db)
        sqlite.migrate(db, _MIGRATIONS)
        return cls(db)

    def use_small_cache(self) -> None:
        """For the daemon, which would keep the memory of SQLite's usual 2 MB for good."""
        self._db.execute("PRAGMA cache_size = -256")

    def close(self) -> None:
        """What has not been committed is lost."""
        self._db.close()

    def begin(self) -> bytes:
        """Take the lock for writing. Returns the store's revision, which every commit of a change replaces."""
        self._begin()
        return self.note(_REVISION) or b""

    def changes(self) -> list[tuple[StoredUsage, StoredUsage]]:
        """The host's runs that this transaction has changed, as they were and as they are."""
        return [(before, self._of_host(identity)) for identity, before in self._before.items()]

    def commit(self) -> bytes:
        """Returns the new revision."""
        if self._db.total_changes != self._rows_changed:
            self.set_note(_REVISION, os.urandom(8))
        revision = self.note(_REVISION) or b""
        self._db.commit()
        self._before = {}
        self._rows_changed = self._db.total_changes
        return revision

    # Reading

    def runs(self, since: float, *, guests: bool = False) -> Iterator[StoredUsage]:
        """Those with usage, a failure or a page since then."""
        pages: dict[str, list[float]] = {}
        for identity, at in self._db.execute("SELECT identity, at FROM pages WHERE at >= ?", (since,)):
            pages.setdefault(identity, []).append(at)
        query = "SELECT identity, data FROM runs WHERE last_at >= ? AND guest <= ? AND data NOTNULL"
        for identity, data in self._db.execute(query, (since, guests)):
            yield StoredUsage(identity, _unpack(data), pages.pop(identity, ()))
        for identity, times in pages.items():
            yield StoredUsage(identity, self.get(identity) or _HOST, times)

    def get(self, identity: str) -> RunUsage | None:
        row = self._db.execute("SELECT data FROM runs WHERE identity = ? AND data NOTNULL", (identity,)).fetchone()
        return _unpack(row[0]) if row else None

    def stamps(self) -> dict[tuple[str, str], str]:
        """By identity and root."""
        rows = self._db.execute("SELECT identity, root, stamp FROM stamps")
        return {(identity, os.fsdecode(root)): stamp for identity, root, stamp in rows}

    def guests(self) -> set[str]:
        return {identity for (identity,) in self._db.execute("SELECT identity FROM runs WHERE guest")}

    def note(self, name: str) -> bytes | None:
        row = self._db.execute("SELECT data FROM notes WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    # Writing

    def put_read(self, identity: str, usage: RunUsage, elsewhere: int = 0) -> None:
        """Keep a run as its files tell it, unless they have lost some of what was known.

        `elsewhere` is how many more tokens the files hold, which are counted in other runs.
        """
        self._begin()
        known = self.get(identity)
        if known is None or usage.tokens + elsewhere >= known.tokens:
            self._put(identity, usage, known)

    def put_followed(self, identity: str, usage: RunUsage) -> None:
        """Keep a run as the daemon has seen it."""
        self._begin()
        self._keep_before(identity)
        known = self.get(identity)
        if known and known.tokens:
            # A run does not gain an earlier past. That is a fork's copy of a parent whose files have since gone.
            began_at = min(entry.at for entry in known.entries)
            usage = replace(usage, entries=[entry for entry in usage.entries if entry.at >= began_at])
            if usage.tokens < known.tokens:
                # It has lost old files, and may still have spent more since.
                usage = replace(usage, entries=fullest_entries(known.entries, usage.entries))
        if usage != known:
            self._put(identity, usage, known)
            self._db.execute("DELETE FROM stamps WHERE identity = ?", (identity,))
        self.adopt([identity])

    def set_stamp(self, identity: str, key: RunKey, stamp: str) -> None:
        self._begin()
        self._db.execute("INSERT OR REPLACE INTO stamps VALUES (?, ?, ?)", (identity, os.fsencode(key.root), stamp))

    def adopt(self, identities: Iterable[str]) -> None:
        """Make these runs part of the host's totals."""
        for identity in identities:
            self._begin()
            self._db.execute("UPDATE runs SET guest = 0 WHERE identity = ? AND guest", (identity,))

    def claim(self, identity: str, replies: Mapping[str, bool]) -> set[str]:
        """Count these replies in this run. Returns those that another run has already.

        The value says whether the reply is only a copy. An original takes a reply back from a copy,
        whose run loses its stamps, so that it is read again.
        """
        self._begin()
        self._db.execute("INSERT OR IGNORE INTO runs (identity) VALUES (?)", (identity,))
        run = self._db.execute("SELECT id FROM runs WHERE identity = ?", (identity,)).fetchone()[0]
        by_hash = {_hash(reply): reply for reply in replies}
        claimed = self._db.executemany(
            "INSERT INTO replies VALUES (?1, ?2, ?3) "
            "ON CONFLICT (id) DO UPDATE SET run = ?2, copied = ?3 WHERE copied > ?3",
            [(number, run, replies[reply]) for number, reply in by_hash.items()],
        )
        if claimed.rowcount == len(by_hash):
            return set()
        query = "SELECT 1 FROM replies WHERE id = ? AND run != ?"
        return {reply for number, reply in by_hash.items() if self._db.execute(query, (number, run)).fetchone()}

    def add_pages(self, pages: Iterable[Page]) -> None:
        self._begin()
        for page in pages:
            self._keep_before(page.identity)
            self._db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", page)

    def set_note(self, name: str, data: bytes) -> None:
        self._begin()
        self._db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, data))

    def _put(self, identity: str, usage: RunUsage, known: RunUsage | None) -> None:
        # Only the daemon sees a death, and it leaves no trace in the files.
        if known and len(known.failures) > len(usage.failures):
            usage = replace(usage, failures=known.failures)
        last_at = max([*(entry.at + QUARTER for entry in usage.entries), *usage.failures], default=0)
        self._db.execute(
            "INSERT INTO runs (identity, last_at, data) VALUES (?1, ?2, ?3) "
            "ON CONFLICT (identity) DO UPDATE SET last_at = ?2, data = ?3",
            (identity, last_at, msgspec.msgpack.encode(usage)),
        )

    def _keep_before(self, identity: str) -> None:
        if identity not in self._before:
            self._before[identity] = self._of_host(identity)

    def _of_host(self, identity: str) -> StoredUsage:
        query = "SELECT data FROM runs WHERE identity = ? AND data NOTNULL AND NOT guest"
        row = self._db.execute(query, (identity,)).fetchone()
        pages = [at for (at,) in self._db.execute("SELECT at FROM pages WHERE identity = ?", (identity,))]
        return StoredUsage(identity, _unpack(row[0]) if row else _HOST, pages)

    def _begin(self) -> None:
        if not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")


def with_usage_store(folder: Path, work: Callable[[UsageStore], T]) -> tuple[T, str]:
    """Do the work on the folder's store. If that cannot be written, do it on a copy in memory, and say why."""
    try:
        with contextlib.closing(UsageStore.for_writing(folder)) as store:
            return work(store), ""
    except (sqlite3.Error, OSError) as error:
        problem = why(error) if isinstance(error, OSError) else str(error)
        if sqlite.is_corruption(error):
            with contextlib.suppress(OSError):
                problem += f"; it is now {sqlite.set_aside(folder / FILE, time.time()).name}"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(UsageStore.in_memory(folder)) as store:
        return work(store), f"{folder / FILE} cannot be written ({problem}), so new totals are not kept."
    effect = "only runs whose files are still there are counted"
    with contextlib.closing(UsageStore.in_memory()) as store:
        return work(store), f"{folder / FILE} cannot be used ({problem}), so {effect}."


def _connect_reading(folder: Path) -> sqlite3.Connection:
    with _newer_is_unusable():
        return sqlite.connect_reading(folder / FILE, _MIGRATIONS, timeout=2)


@contextlib.contextmanager
def _newer_is_unusable() -> Iterator[None]:
    """Usage can be read from the agents' files, so a newer store is no reason to stop."""
    try:
        yield
    except sqlite.NewerStoreError:
        raise sqlite3.NotSupportedError("it is from a newer crewwatch") from None


def _hash(reply: str) -> int:
    return int.from_bytes(blake2b(reply.encode(), digest_size=8).digest(), signed=True)


def _unpack(data: bytes) -> RunUsage:
    try:
        return _USAGE.decode(data)
    except (ValueError, TypeError) as error:
        raise CorruptError(f"a run's usage is damaged: {error}") from None
