"""The usage store: what each run used, kept after its files and its stored facts are gone.

It is a file of its own beside the store, since commands write it as well as the daemon.
Everything here may raise sqlite3.Error.
"""

import ast
import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from crewwatch.core.model.charges import Pricing
from crewwatch.core.model.facts import RunKey, TokenCount
from crewwatch.core.model.timesheet import QUARTER, RunUsage, TimesheetEntry, quarter_of
from crewwatch.core.text import encodable
from crewwatch.sources.io.files import why
from crewwatch.store import sqlite
from crewwatch.store.marks import give_to_owner_of
from crewwatch.usage.salvage import salvage
from crewwatch.usage.schema import MIGRATIONS
from crewwatch.usage.totals import StoredUsage

T = TypeVar("T")

FILE = "usage.db"
_USAGE = msgspec.msgpack.Decoder(RunUsage)
_REVISION = "revision"
_LOST_AT = "lost at"
# One statement for several replies is a third quicker than one for each.
_ROWS_AT_ONCE = 16
_CHARGE_VALUES = "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_HOST = RunUsage("", "", "", "", [], [])


class Page(NamedTuple):
    alert: str
    identity: str  # empty for the host
    at: float


class ChargeRow(Struct, gc=False):
    run: int
    reply: int
    at: float
    model: str
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost: float
    fees: float
    pricing: int
    is_copy: int

    @property
    def tokens(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write


class UsageStore:
    """A run is known by its *identity*, which its copies share."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.damaged: dict[str, RunUsage] = {}  # the records that could not be read, and what is left of each
        self._before: dict[str, StoredUsage] | None = None  # the host's runs as `begin` found them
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
            return cls(sqlite.connect_writing(folder / FILE, MIGRATIONS, timeout=20))

    @classmethod
    def in_memory(cls, copy_of: Path | None = None) -> Self:
        """One that is forgotten when it is closed. It may begin as a copy of a folder's."""
        db = sqlite3.connect(":memory:", isolation_level=None)
        if copy_of:
            with contextlib.closing(_connect_reading(copy_of)) as stored:
                stored.execute("SELECT count(*) FROM runs")  # `backup` would wait for ever on a lock
                stored.backup(db)
        sqlite.migrate(db, MIGRATIONS)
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
        self._before = {}
        return self._note(_REVISION)

    def changes(self) -> list[tuple[StoredUsage, StoredUsage]]:
        """The host's runs that have changed since `begin`, as they were and as they are."""
        return [(before, self._of_host(identity)) for identity, before in (self._before or {}).items()]

    def commit(self) -> bytes:
        """Returns the new revision."""
        if self._db.total_changes != self._rows_changed:
            self._set_note(_REVISION, os.urandom(8))
        revision = self._note(_REVISION)
        self._db.commit()
        self._before = None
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
            yield StoredUsage(identity, self._unpack(identity, data), pages.pop(identity, ()))
        for identity, times in pages.items():
            yield StoredUsage(identity, self.get(identity) or _HOST, times)

    def get(self, identity: str) -> RunUsage | None:
        row = self._db.execute("SELECT data FROM runs WHERE identity = ? AND data NOTNULL", (identity,)).fetchone()
        return self._unpack(identity, row[0]) if row else None

    def stamps(self) -> dict[bytes, str]:
        """By `place_of` each run's key."""
        return dict(self._db.execute("SELECT place, stamp FROM stamps"))

    def guests(self) -> set[str]:
        return {identity for (identity,) in self._db.execute("SELECT identity FROM runs WHERE guest")}

    def lost_at(self) -> float | None:
        """When damage to the file last cost it some runs."""
        with contextlib.suppress(ValueError):
            return float(self._note(_LOST_AT))
        return None

    def charge_like(self, row: ChargeRow) -> tuple[ChargeRow, str, bool]:
        """The stored row of the same reply, with its run's identity and whether that is a guest."""
        query = "SELECT charges.*, identity, guest FROM charges JOIN runs ON runs.id = run WHERE reply = ? AND "
        found = self._db.execute(query + "run = ?", (row.reply, row.run)).fetchone()
        found = found or self._db.execute(query + "at = ?", (row.reply, row.at)).fetchone()
        if found is None:
            raise sqlite.CorruptError("a reply belongs to no run")
        return ChargeRow(*found[:-2]), found[-2], bool(found[-1])

    def charges_of(self, identity: str, since: float, cuts: Sequence[float] = ()) -> list[TimesheetEntry]:
        """A run's replies, added up by quarter and model. In a quarter that holds one of `cuts`, they stay apart."""
        quarter = f"CAST(at AS INTEGER) / {QUARTER} * {QUARTER}"
        cut_quarters = ", ".join(str(at) for at in set(map(quarter_of, cuts)))
        query = f"""
            SELECT CASE WHEN {quarter} IN ({cut_quarters}) THEN at ELSE {quarter} END, model, pricing,
                total(cost), total(fees), total(input), total(output), total(cache_read), total(cache_write)
            FROM charges WHERE run = (SELECT id FROM runs WHERE identity = ?) AND +at >= ? GROUP BY 1, 2, 3
        """
        entries = []
        for at, model, pricing, cost, fees, *counts in self._db.execute(query, (identity, since)):
            tokens = TokenCount(*map(int, counts))
            if pricing == Pricing.REPORTED:
                entries.append(TimesheetEntry(at, model, tokens, reported=cost))
            else:
                estimate = None if pricing == Pricing.UNKNOWN else cost
                entries.append(
                    TimesheetEntry(at, model, tokens, 0.0, tokens, estimate, fees, pricing != Pricing.ESTIMATED)
                )
        return entries

    def has_old_runs(self) -> bool:
        """Whether format 1 has left any record of a reply."""
        return self._db.execute("SELECT 1 FROM replies LIMIT 1").fetchone() is not None

    def old_owner(self, reply: int) -> str | None:
        """The host's run that a reply was counted in under format 1, by a hash of its id and time."""
        query = "SELECT identity FROM replies JOIN runs ON runs.id = run WHERE replies.id = ? AND NOT guest"
        row = self._db.execute(query, (reply,)).fetchone()
        return row[0] if row else None

    # Writing

    def enter(self, identity: str, *, as_guest: bool) -> tuple[int, bool]:
        """Returns the run's number, and whether it is still only a guest."""
        self._begin()
        self._keep_before(identity)
        self._db.execute("INSERT OR IGNORE INTO runs (identity) VALUES (?)", (identity,))
        if not as_guest:
            self.adopt([identity])
        number, is_guest = self._db.execute("SELECT id, guest FROM runs WHERE identity = ?", (identity,)).fetchone()
        return number, bool(is_guest)

    def adopt(self, identities: Iterable[str]) -> None:
        """Make these runs part of the host's totals."""
        for identity in identities:
            self._begin()
            self._db.execute("UPDATE runs SET guest = 0 WHERE identity = ? AND guest", (identity,))

    def put(self, identity: str, usage: RunUsage) -> None:
        """For a run that has been entered."""
        self._begin()
        self._keep_before(identity)
        last_at = max([*(entry.at + QUARTER for entry in usage.entries), *usage.failures], default=0)
        self._db.execute(
            "UPDATE runs SET last_at = ?1, data = ?2 WHERE identity = ?3 AND data IS NOT ?2",
            (last_at, msgspec.msgpack.encode(usage), identity),
        )

    def add_charges(self, rows: Sequence[ChargeRow]) -> bool:
        """Returns whether all were new. The others are left as they are."""
        added = 0
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            statement = "INSERT OR IGNORE INTO charges VALUES " + ", ".join([_CHARGE_VALUES] * len(some))
            added += self._db.execute(statement, list(chain.from_iterable(map(astuple, some)))).rowcount
        return added == len(rows)

    def replace_charge(self, known: ChargeRow, row: ChargeRow) -> None:
        self._db.execute("DELETE FROM charges WHERE run = ? AND reply = ?", (known.run, known.reply))
        self.add_charges([row])

    def set_stamp(self, identity: str, key: RunKey, stamp: str) -> None:
        self._begin()
        self._db.execute("INSERT OR REPLACE INTO stamps VALUES (?, ?, ?)", (place_of(key), identity, stamp))

    def add_pages(self, pages: Iterable[Page]) -> None:
        self._begin()
        for page in pages:
            self._keep_before(page.identity)
            self._db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", page)

    def repair(self) -> None:
        """Keep what is left of the damaged records, and have their files read again."""
        for identity, usage in list(self.damaged.items()):
            self.put(identity, usage)
            self._db.execute("DELETE FROM stamps WHERE identity = ?", (identity,))
        self.damaged = {}

    def note_loss(self, wall: float) -> None:
        self._set_note(_LOST_AT, str(wall).encode())

    def take_over(self, damaged: Path, wall: float) -> None:
        """Fill a new store with what can be read of one that was set aside."""
        self._begin()
        if not salvage(damaged, self._db):
            self.note_loss(wall)
        # Some replies' rows may be lost, so each run's sums count as older ones that its replies may not cover.
        for run in list(self.runs(-math.inf, guests=True)):
            self.put(run.identity, replace(run.usage, carried=None))
        self.commit()

    def _unpack(self, identity: str, data: bytes) -> RunUsage:
        try:
            return _USAGE.decode(data)
        except (ValueError, TypeError):
            self.damaged[identity] = self._what_is_left_of(identity)
            return self.damaged[identity]

    def _what_is_left_of(self, identity: str) -> RunUsage:
        """A conversation's replies are stored apart from its record. Its folder and its bills are not."""
        try:
            source, name = map(str, ast.literal_eval(identity))
        except (ValueError, TypeError, SyntaxError):
            source = name = ""
        (last_at,) = self._db.execute("SELECT last_at FROM runs WHERE identity = ?", (identity,)).fetchone()
        entries = self.charges_of(identity, 0) or [TimesheetEntry(quarter_of(last_at - 1), "")]
        return RunUsage(source, "", encodable(name), "", entries, [], incomplete=True)

    def _keep_before(self, identity: str) -> None:
        if self._before is not None and identity not in self._before:
            self._before[identity] = self._of_host(identity)

    def _of_host(self, identity: str) -> StoredUsage:
        query = "SELECT data FROM runs WHERE identity = ? AND data NOTNULL AND NOT guest"
        row = self._db.execute(query, (identity,)).fetchone()
        pages = [at for (at,) in self._db.execute("SELECT at FROM pages WHERE identity = ?", (identity,))]
        return StoredUsage(identity, self._unpack(identity, row[0]) if row else _HOST, pages)

    def _note(self, name: str) -> bytes:
        row = self._db.execute("SELECT data FROM notes WHERE name = ?", (name,)).fetchone()
        return row[0] if row else b""

    def _set_note(self, name: str, data: bytes) -> None:
        self._db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, data))

    def _begin(self) -> None:
        if not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")


def place_of(key: RunKey) -> bytes:
    """What tells a run from its copies."""
    return os.fsencode("\0".join(key))


class StoreResult(NamedTuple, Generic[T]):
    value: T
    problem: str = ""
    is_kept: bool = True


def with_usage_store(folder: Path, work: Callable[[UsageStore], T]) -> StoreResult[T]:
    """Do the work on the folder's store. If that cannot be written, do it on a copy in memory, and say why."""
    try:
        return _with_repairs(folder, work)
    except (sqlite3.Error, OSError) as error:
        problem = why(error) if isinstance(error, OSError) else str(error)
    with contextlib.suppress(sqlite3.Error), contextlib.closing(UsageStore.in_memory(folder)) as store:
        problem_and_effect = f"{folder / FILE} cannot be written ({problem}), so new totals are not kept."
        return StoreResult(work(store), problem_and_effect, is_kept=False)
    with contextlib.closing(UsageStore.in_memory()) as store:
        if os.path.isfile(folder / FILE):
            store.note_loss(time.time())
        effect = "only runs whose files are still there are counted"
        return StoreResult(work(store), f"{folder / FILE} cannot be used ({problem}), so {effect}.", is_kept=False)


def _with_repairs(folder: Path, work: Callable[[UsageStore], T]) -> StoreResult[T]:
    try:
        with contextlib.closing(UsageStore.for_writing(folder)) as store:
            return StoreResult(work(store))
    except sqlite3.Error as error:
        if not sqlite.is_corruption(error):
            raise
        problem = str(error)
    aside = sqlite.set_aside(folder / FILE, time.time())
    with contextlib.closing(UsageStore.for_writing(folder)) as store:
        store.take_over(aside, time.time())
        effect = f"It is now {aside.name}, and a new one has all that could be read of it."
        return StoreResult(work(store), f"{folder / FILE} cannot be used ({problem}). {effect}")


def _connect_reading(folder: Path) -> sqlite3.Connection:
    with _newer_is_unusable():
        return sqlite.connect_reading(folder / FILE, MIGRATIONS, timeout=2)


@contextlib.contextmanager
def _newer_is_unusable() -> Iterator[None]:
    """Usage can be read from the agents' files, so a newer store is no reason to stop."""
    try:
        yield
    except sqlite.NewerStoreError:
        raise sqlite3.NotSupportedError("it is from a newer crewwatch") from None
