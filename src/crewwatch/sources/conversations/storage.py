"""How an agent keeps its records, apart from what they mean: appended lines, SQLite rows, or a rewritten document.

A transcript is one agent's records in one conversation, and each record is a JSON object. A transcript's path is
its file's. Where a file holds many, it is the file's path, a slash and the conversation's id.
"""

import errno
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, TypeVar
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from crewwatch.sources.io.files import read_part
from crewwatch.sources.io.tail import Chunk, Position, Tail
from crewwatch.system import fs

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")

HEAD_BYTES = 2**19
_TAIL_BYTES = 4 * 2**20
_BATCH_BYTES = 2**20
# A file's time is coarse, and SQLite writes a commit before it shows it. So a young stamp proves nothing.
_STAMP_SETTLES = 2.0
_BESIDE_DATABASE = re.compile(r"(?<=\.db)(-wal|/[^/]+)$")


class Stored(NamedTuple):
    """A transcript, as its storage lists it."""

    path: str
    written_at: float
    stamp: str = ""  # differs whenever it has changed
    header: bytes = b""  # its first record, if listing has shown that


class RecordFeed(Protocol):
    """The new records of one transcript."""

    path: str

    def read(self, budget: int) -> Chunk:
        """Raises OSError."""

    def cursor(self) -> Raw:
        """Where to go on from. It holds no content."""

    def close(self) -> None: ...


class Storage:
    """The defaults are for one transcript in each file. Methods that read raise OSError."""

    # An older layout's transcript is ignored once the agent has copied it into a newer one.
    is_older_layout: ClassVar[bool] = False
    # An archive is unpacked before its conversation goes on, so only commands read it.
    is_archive: ClassVar[bool] = False

    def open(self, path: str, cursor: Raw | None = None) -> RecordFeed:
        """Raises ValueError if the cursor is damaged."""
        raise NotImplementedError

    def file_of(self, path: str) -> str:
        """The file that holds a transcript, or that a companion belongs to."""
        return path

    def companions(self, file: str) -> list[str]:
        """Other files that change when its transcripts do."""
        return []

    def transcripts(self, file: str) -> list[Stored]:
        status = fs.lstat(file)
        return [Stored(file, status.st_mtime, f"{status.st_size}:{status.st_ctime_ns}")]

    def changed(self, file: str, written_at: float, mark: int) -> tuple[list[Stored], int]:
        """The transcripts that a write may have changed, and the mark for the next call. The first mark is 0."""
        return [Stored(file, written_at)], 0

    def first_record(self, path: str) -> bytes | None:
        """None if it has yet to be written whole."""
        return next(self.records(path), None)

    def first_records(self, path: str) -> Iterable[bytes]:
        return self.records(path)

    def last_records(self, path: str) -> Iterable[bytes]:
        return self.records(path)

    def records(self, path: str) -> Iterator[bytes]:
        with closing(self.open(path)) as feed:
            more = True
            while more:
                chunk = feed.read(_BATCH_BYTES)
                more = chunk.more
                yield from chunk.lines


class _LineFeed(Tail):
    def cursor(self) -> Raw:
        return Raw(msgspec.json.encode(self.position))


class AppendedLines(Storage):
    def open(self, path: str, cursor: Raw | None = None) -> RecordFeed:
        return _LineFeed(path, msgspec.json.decode(cursor, type=Position) if cursor else None)

    def first_record(self, path: str) -> bytes | None:
        start = b""
        for size in (2**15, HEAD_BYTES):
            start = read_part(path, 0, size)
            line, newline, _ = start.lstrip().partition(b"\n")
            if newline or len(start) < size:
                return line if newline or (line.endswith(b"}") and _is_json(line)) else None
        return start

    def first_records(self, path: str) -> Iterable[bytes]:
        return read_part(path, 0, 2 * HEAD_BYTES).splitlines()

    def last_records(self, path: str) -> Iterable[bytes]:
        return read_part(path, -_TAIL_BYTES, _TAIL_BYTES).splitlines()


APPENDED_LINES = AppendedLines()


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


class KeyedRecord(NamedTuple):
    """A record of a storage that changes in place. Only the last may still change, and it then comes again."""

    key: str  # where it stands in its transcript
    data: bytes


class RecordBatch(NamedTuple):
    records: list[KeyedRecord]
    more: bool = False


class _ChangedInPlace(Storage):
    def open(self, path: str, cursor: Raw | None = None) -> RecordFeed:
        return _RevisedFeed(self, path, msgspec.json.decode(cursor, type=_Bookmark) if cursor else _Bookmark())

    def stamp(self, path: str) -> object:
        """Equal only while nothing has changed. None if that cannot be told."""
        file = self.file_of(path)
        stamps = []
        for each in filter(fs.lexists, [file, *self.companions(file)]):
            status = fs.lstat(each)
            if abs(time.time() - status.st_ctime) < _STAMP_SETTLES:
                return None
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        return stamps

    def fetch(self, path: str, key: str) -> RecordBatch:
        """The records from this key on. An empty key stands for the start."""
        raise NotImplementedError


class _Bookmark(Struct, array_like=True):
    """The last record that was read."""

    key: str = ""
    digest: int = 0


class _RevisedFeed:
    def __init__(self, storage: _ChangedInPlace, path: str, bookmark: _Bookmark) -> None:
        self.path = path
        self._storage = storage
        self._bookmark = bookmark
        self._waiting: deque[KeyedRecord] = deque()
        self._more = False
        self._stamp: object = None

    def read(self, budget: int) -> Chunk:
        if not self._waiting:
            self._fetch()
        records = []
        size = 0
        while self._waiting and size < budget:
            record = self._waiting.popleft()
            bookmark = _Bookmark(record.key, crc32(record.data))
            if bookmark != self._bookmark:
                self._bookmark = bookmark
                records.append(record.data)
                size += len(record.data)
        return Chunk(records, more=bool(self._waiting) or self._more, size=size)

    def _fetch(self) -> None:
        stamp = self._storage.stamp(self.path)
        if stamp is not None and stamp == self._stamp and not self._more:
            return
        try:
            batch = self._storage.fetch(self.path, self._bookmark.key)
        except FileNotFoundError:
            batch = RecordBatch([])
        self._waiting += batch.records
        self._more = batch.more
        self._stamp = stamp

    def cursor(self) -> Raw:
        return Raw(msgspec.json.encode(self._bookmark))

    def close(self) -> None:
        """Nothing stays open between reads."""


class RewrittenDocument(_ChangedInPlace):
    """JSON that is written whole at each change. A dialect's subclass splits it into records."""

    def split(self, path: str, key: str) -> Iterable[KeyedRecord]:
        """The records from this key on, in order. It raises OSError while the document is half written."""
        raise NotImplementedError

    def fetch(self, path: str, key: str) -> RecordBatch:
        return RecordBatch(list(self.split(path, key)))

    def first_record(self, path: str) -> bytes | None:
        return next((record.data for record in self.split(path, "")), None)


class ConversationRow(NamedTuple):
    id: str
    written_at: float
    header: bytes


class DatabaseRows(_ChangedInPlace):
    """A SQLite file named `*.db` that holds many conversations. A dialect's subclass has the queries.

    Their cost must not grow with the database. A query that does not fit the schema makes the file a blind spot.
    """

    tables: ClassVar[frozenset[str]]  # no other can be read

    def conversations(self, db: "Connection", mark: int) -> tuple[list[ConversationRow], int]:
        """Those that may have changed since the mark, parents first, and a new mark. All of them for the mark 0."""
        raise NotImplementedError

    def rows(self, db: "Connection", path: str, key: str) -> Iterable[KeyedRecord]:
        """The records of the conversation that `path` ends with, from this key on."""
        raise NotImplementedError

    def file_of(self, path: str) -> str:
        return path if path.endswith(".db") else _BESIDE_DATABASE.sub("", path)

    def companions(self, file: str) -> list[str]:
        return [f"{file}-wal"]

    def transcripts(self, file: str) -> list[Stored]:
        return self.changed(file, 0.0, 0)[0]

    def changed(self, file: str, written_at: float, mark: int) -> tuple[list[Stored], int]:
        rows, mark = self._read(file, lambda db: self.conversations(db, mark)) or ([], 0)
        named = (row for row in rows if row.id and os.sep not in row.id)
        return [Stored(f"{file}/{row.id}", row.written_at, repr(row.written_at), row.header) for row in named], mark

    def fetch(self, path: str, key: str) -> RecordBatch:
        def take(db: "Connection") -> RecordBatch:
            records: list[KeyedRecord] = []
            size = 0
            for record in self.rows(db, path, key):
                # The first may have been read before, so a batch needs two to get any further.
                if size > _BATCH_BYTES and len(records) > 1:
                    return RecordBatch(records, more=True)
                records.append(record)
                size += len(record.data)
            return RecordBatch(records)

        return self._read(self.file_of(path), take) or RecordBatch([])

    def _read(self, file: str, work: Callable[["Connection"], T]) -> T | None:
        """None if the database is missing, or has no tables yet."""
        # It is slow to import, and most hosts have no such agent.
        from crewwatch.sources.io import sqlite

        try:
            return fs.call(file, lambda: sqlite.read_tables(file, self.tables, work))
        except sqlite.EmptyError:
            return None
        except sqlite.UnreadableError as error:
            raise OSError(errno.EIO, str(error)) from None
