"""Lines that an agent has packed with Zstandard, once their conversation had been still for long."""

import errno
import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
from msgspec import Raw

from crewwatch.sources.conversations.storage import RecordFeed, Storage
from crewwatch.sources.io.files import open_regular
from crewwatch.sources.io.tail import MAX_LINE, Chunk
from crewwatch.system import fs

_LAST_RECORDS = 500


class _Packed(io.RawIOBase):
    """A file that is opened for each read, so that none stays open on a mount, or while others are read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def read(self, size: int = -1) -> bytes:
        data = fs.call(self._path, self._read, size)
        self._offset += len(data)
        return data

    def _read(self, size: int) -> bytes:
        handle = open_regular(self._path)
        try:
            return os.pread(handle, size, self._offset)
        finally:
            os.close(handle)


def _unpacked_lines(path: str) -> Iterator[bytes | None]:
    """None stands for a line that is too long. Raises OSError."""
    # Few hosts have such files, and it is slow to import.
    import zstandard

    stream = zstandard.ZstdDecompressor().stream_reader(_Packed(path), read_across_frames=True)
    lines = io.BufferedReader(stream)
    try:
        while line := lines.readline(MAX_LINE + 1):
            if len(line) <= MAX_LINE:
                yield line
                continue
            while line and not line.endswith(b"\n"):
                line = lines.readline(MAX_LINE)
            yield None
    except zstandard.ZstdError as error:
        raise OSError(errno.EIO, f"it cannot be unpacked: {error}") from None
    # A file that was cut short raises nothing. It gives a last line that is malformed, or no line at all.
    if not stream.tell():
        raise OSError(errno.EIO, "it cannot be unpacked: it ends too early")


class _CompressedFeed:
    def __init__(self, path: str, count: int) -> None:
        """`count` lines have been read before."""
        self.path = path
        self._count = count
        self._lines = islice(_unpacked_lines(path), count, None)

    def read(self, budget: int) -> Chunk:
        lines = []
        size = too_long = 0
        for line in self._lines:
            self._count += 1
            if line is None:
                too_long += 1
            else:
                lines.append(line)
            size += len(line) if line else MAX_LINE
            if size >= budget:
                break
        return Chunk(lines, more=size >= budget, too_long=too_long, size=size)

    def cursor(self) -> Raw:
        return Raw(msgspec.json.encode(self._count))

    def close(self) -> None:
        """No file stays open between reads."""


class CompressedLines(Storage):
    is_archive = True

    def open(self, path: str, cursor: Raw | None = None) -> RecordFeed:
        return _CompressedFeed(path, msgspec.json.decode(cursor, type=int) if cursor else 0)

    def first_record(self, path: str) -> bytes | None:
        return next(_unpacked_lines(path)) or b""

    def last_records(self, path: str) -> Iterable[bytes]:
        return deque(self.records(path), _LAST_RECORDS)


COMPRESSED_LINES = CompressedLines()
