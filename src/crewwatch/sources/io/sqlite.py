"""Reading an agent's SQLite database without leaving a trace.

A file created beside it, a write, or a connection left open can each damage the agent's own output.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import sqlite3
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Generic, TypeVar
from urllib.parse import quote
from weakref import WeakValueDictionary

from crewwatch.sources.io.files import RefusedError, Stamp, open_regular, stamp_of, why
from crewwatch.system import fs, threads

T = TypeVar("T")
_BUSY_WAIT = 0.02
_LOCK_WAIT = 30.0
_MAX_COPY = 512 * 2**20
# A container's database is copied at every change, for as long as its agent works.
_MAX_CONTAINED_COPY = 64 * 2**20
_MAX_VALUE = 32 * 2**20
# SQLite instructions in one read. A view that never ends must not hang the daemon.
_MAX_INSTRUCTIONS = 50_000_000
_INSTRUCTIONS_PER_CHECK = 100_000
_COMPLAINTS = {
    "SQLITE_NOTADB": "file is not a database",
    "SQLITE_CORRUPT": "database disk image is malformed",
    "SQLITE_BUSY": "database is locked",
    "SQLITE_CANTOPEN": "unable to open database file",
    "SQLITE_TOOBIG": "string or blob too big",
    "SQLITE_INTERRUPT": "reading it took too long",
    "SQLITE_ERROR": "its tables are not in a format that crewwatch knows",
}
# Up to this size, reading all of a database takes a few hundredths of a second.
_SMALL = 2 * 2**20
# Most reads want only the newest rows, and are over within this time however large the database is.
_SHORT_WAIT = 0.01
_OVERDUE_AFTER = 60.0
# The bytes of a database that SQLite locks for as long as it reads.
_SHARED_LOCK_START = 0x40000002
_SHARED_LOCK_LENGTH = 510
# Closing any descriptor of a file drops all of a process's locks on it, so one thread reads a database at a time.
_locks: "WeakValueDictionary[str, threading.RLock]" = WeakValueDictionary()
_locks_guard = threading.Lock()


class UnreadableError(Exception):
    """A database cannot be read now. It may be readable later."""


class EmptyError(UnreadableError):
    """There is no database, or nothing in it."""


def _complaint(error: sqlite3.Error) -> str:
    """SQLite's own message can quote what the database holds, and this one goes into alerts."""
    name = getattr(error, "sqlite_errorname", "")
    if name in _COMPLAINTS:
        return _COMPLAINTS[name]
    return f"SQLite cannot read it ({name})" if name else "it holds text that is not UTF-8"


def stamps(path: str) -> tuple[Stamp | None, Stamp | None]:
    """Of the database and its WAL. Between checkpoints only the WAL changes."""
    return stamp(path), stamp(f"{path}-wal")


def stamp(path: str) -> Stamp | None:
    try:
        return stamp_of(fs.lstat(path))
    except OSError:
        return None


def read(path: str, work: Callable[[sqlite3.Connection], T]) -> T:
    """Run `work` in one short transaction. It must fetch all that it selects."""
    with _locks_guard:
        lock = _locks.setdefault(path, threading.RLock())
    on_the_loop = threading.current_thread() is threading.main_thread()
    if not lock.acquire(timeout=_BUSY_WAIT if on_the_loop else _LOCK_WAIT):
        raise UnreadableError("an earlier read of it has not finished")
    try:
        return _read(path, work)
    finally:
        lock.release()


def read_tables(path: str, tables: Collection[str], work: Callable[[sqlite3.Connection], T]) -> T:
    """As `read`, for a database that also holds secrets. No other table can be read, not even through a view."""

    def allow(action: int, table: str | None, *_: object) -> int:
        is_refused = action == sqlite3.SQLITE_READ and table not in tables and table != "sqlite_master"
        return sqlite3.SQLITE_DENY if is_refused else sqlite3.SQLITE_OK

    def guarded(db: sqlite3.Connection) -> T:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise EmptyError("it has no tables yet")
        db.set_authorizer(allow)
        return work(db)

    return read(path, guarded)


def _read(path: str, work: Callable[[sqlite3.Connection], T]) -> T:
    try:
        before = stamps(path)
        main, wal = before
        if stat.S_ISREG(fs.lstat(path).st_mode) and not (main and main.size) and not (wal and wal.size):
            raise EmptyError("the file is empty")
        # SQLite follows links and opens whatever it finds, so look first.
        os.close(open_regular(path))
        for suffix in ("-wal", "-shm", "-journal"):
            if os.path.lexists(path + suffix) and not stat.S_ISREG(os.lstat(path + suffix).st_mode):
                raise RefusedError(f"its {suffix} is not a regular file")
        # SQLite resolves /proc/PID/root as a link, and would open the host's file of that name.
        is_contained = fs.is_through_root(path)
        if not is_contained and ((wal and os.path.exists(f"{path}-shm")) or (not wal and not _in_wal_mode(path))):
            with _keeping_wal(path) if wal else contextlib.nullcontext():
                return _query(f"file:{quote(os.fsencode(path))}?mode=ro&readonly_shm=1", work)
        if is_contained or (wal and wal.size):
            with _private_copy(path) as copy:
                result = _query(f"file:{quote(os.fsencode(copy))}", partial(_unlink_then, copy, work))
        else:
            result = _query(f"file:{quote(os.fsencode(path))}?mode=ro&immutable=1", work)
    except FileNotFoundError:
        raise EmptyError("there is no such file") from None
    except OSError as error:
        raise UnreadableError(why(error)) from None
    except sqlite3.Error as error:
        raise UnreadableError(_complaint(error)) from None
    except UnicodeDecodeError:  # SQLite's complaint quotes the damage
        raise UnreadableError("its schema is damaged") from None
    if stamps(path) != before:
        raise UnreadableError("it changed while it was read")
    return result


@contextlib.contextmanager
def _keeping_wal(path: str) -> Iterator[None]:
    """The last writer to leave deletes the WAL, and opening the database just after that would create another.

    It does so only if no reader has this lock. The lock holds up no write.
    """
    with open(open_regular(path), "rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, _SHARED_LOCK_LENGTH, _SHARED_LOCK_START)
        except (BlockingIOError, PermissionError):
            raise UnreadableError(_COMPLAINTS["SQLITE_BUSY"]) from None
        if not os.path.exists(f"{path}-wal"):
            raise UnreadableError("it changed while it was read")
        yield


def _in_wal_mode(path: str) -> bool:
    """Bytes 18 and 19 of SQLite's header are both 2 in that mode."""
    with open(open_regular(path), "rb") as file:
        return file.read(20)[18:] == b"\2\2"


@contextlib.contextmanager
def _private_copy(path: str) -> Iterator[str]:
    """For a database that cannot be read in place: a container's, or one whose WAL has no index."""
    suffixes = ("", "-wal") if os.path.lexists(f"{path}-wal") else ("",)
    size = sum(os.path.getsize(path + suffix) for suffix in suffixes)
    if fs.is_through_root(path) and size > _MAX_CONTAINED_COPY:
        raise RefusedError("only its container has it, and it is too large to copy; mount its folder from the host")
    if size > _MAX_COPY:
        raise RefusedError("it has a -wal file but no -shm file, and is too large to copy")
    with tempfile.TemporaryDirectory(prefix="crewwatch-") as folder:
        for suffix in suffixes:
            with open(open_regular(path + suffix), "rb") as source, open(f"{folder}/copy{suffix}", "wb") as copy:
                shutil.copyfileobj(source, copy)
        yield f"{folder}/copy"


def _unlink_then(copy: str, work: Callable[[sqlite3.Connection], T], db: sqlite3.Connection) -> T:
    """A copy may hold credentials, which a kill must not leave behind. SQLite opens the WAL at its first read."""
    db.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
    folder = os.path.dirname(copy)
    for name in os.listdir(folder):
        os.unlink(f"{folder}/{name}")
    return work(db)


def _query(uri: str, work: Callable[[sqlite3.Connection], T]) -> T:
    with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_BUSY_WAIT)) as db:
        db.text_factory = lambda data: data.decode(errors="replace")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE)
        executed = itertools.count(_INSTRUCTIONS_PER_CHECK, _INSTRUCTIONS_PER_CHECK)
        db.set_progress_handler(lambda: next(executed) > _MAX_INSTRUCTIONS, _INSTRUCTIONS_PER_CHECK)
        db.execute("BEGIN")
        return work(db)


class BackgroundRead(Generic[T]):
    """One `read`. A small local database is read at once, and any other on a thread of its own.

    `work` may run on that thread, so it must not change anything.
    """

    def __init__(self, path: str, work: Callable[[sqlite3.Connection], T]) -> None:
        size = sum(stamp.size for stamp in stamps(path) if stamp)
        # On a mount that is known to be stuck, the read fails at once.
        is_quick = fs.is_stuck(path) or (size <= _SMALL and not fs.can_hang(path))
        begin = threads.run_here if is_quick else threads.start
        self._path = path
        self._job = begin(partial(read, path, work))
        self._began = time.monotonic()

    @property
    def overdue(self) -> bool:
        """Whether it has taken so long that it is no longer worth waiting for."""
        return time.monotonic() - self._began > _OVERDUE_AFTER or fs.is_stuck(self._path)

    def is_ready(self) -> bool:
        """Whether `result` has something to say. This waits a moment."""
        return self.overdue or threads.finishes(self._job, _SHORT_WAIT)

    def result(self) -> T:
        """Raises UnreadableError, also if the read is overdue."""
        try:
            return self._job.result(0)
        except OSError:  # a timeout, or no thread could be started
            raise UnreadableError("reading it does not finish") from None
