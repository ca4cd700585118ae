"""Following a file of lines through appends, replacement and truncation."""

import copy
import io
import os
import zlib
from typing import NamedTuple

from msgspec import Struct

from crewwatch.procs.descriptors import may_keep
from crewwatch.sources.io.files import open_regular
from crewwatch.system import fs

# The longest real line seen is 1.1 MB.
MAX_LINE = 4 * 2**20
_ANCHOR = 256


class Position(Struct, array_like=True):
    """Just after the last whole line. The checksum of the bytes before it recognises the same content."""

    inode: int = 0
    offset: int = 0
    anchor: int = 0
    lines: int = 0
    skipping: bool = False  # inside a line that is too long


class Restart(NamedTuple):
    """Reading began again at the top, because the file no longer holds what was read."""

    before: Position
    size: int
    in_place: bool
    drained: bool  # the old content was read to its end


class Chunk(NamedTuple):
    lines: list[bytes]  # each with its newline
    more: bool = False
    too_long: int = 0
    restart: Restart | None = None
    size: int = 0  # bytes read


_NOTHING = Chunk([])


class Tail:
    """Reads each byte once. An unfinished last line waits for its newline."""

    def __init__(self, path: str, position: Position | None = None) -> None:
        self.path = path
        self.position = position or Position()
        self.size = 0
        self._handle: int | None = None
        self._partial = b""
        self._last = b""  # the bytes that the anchor sums
        self._seen: tuple[int, int] | None = None

    def read(self, budget: int) -> Chunk:
        """Raises OSError if the file exists and cannot be read."""
        if not fs.can_hang(self.path):
            return self._read(budget)
        # A read that is given up may finish later, so it works on a copy, which is kept only if it returns in time.
        self.close()
        twin = copy.copy(self)
        twin.position = copy.copy(self.position)
        chunk = fs.call(self.path, twin._read_and_close, budget)
        vars(self).update(vars(twin))
        return chunk

    def is_unchanged(self) -> bool:
        """A quick look that can spare a read, for a caller that knows that the mount cannot hang."""
        if self._handle is None:
            return False
        try:
            status = os.lstat(self.path)
        except OSError:
            return False
        return self._has_read_all(status)

    def _has_read_all(self, status: os.stat_result) -> bool:
        position = self.position
        return (
            status.st_ino == position.inode
            and status.st_size == position.offset + len(self._partial)
            and self._seen == (status.st_size, status.st_mtime_ns)
        )

    def _read_and_close(self, budget: int) -> Chunk:
        """Closing a file can hang too, even at exit, so none stays open on such a mount."""
        try:
            return self._read(budget)
        finally:
            self.close()

    def _read(self, budget: int) -> Chunk:
        try:
            status = os.lstat(self.path)
        except FileNotFoundError:
            status = None
        position = self.position
        replaced = status is None or status.st_ino != position.inode
        if replaced and self._handle is not None:
            chunk = self._take(budget)
            if chunk.size:
                return chunk._replace(more=True)
        if status is None:
            return _NOTHING
        self.size = status.st_size
        if self._has_read_all(status):
            return _NOTHING
        kept = self._handle
        try:
            restart = self._attach(replaced=replaced)
        except FileNotFoundError:
            return _NOTHING
        chunk = self._take(budget)
        self._seen = (status.st_size, status.st_mtime_ns)
        if self._handle is not None and self._handle != kept and not may_keep(self._handle):
            self.close()
        return chunk._replace(restart=restart) if restart else chunk

    @property
    def end(self) -> int:
        """How far the file has been read, an unfinished line included."""
        return self.position.offset + len(self._partial)

    def unfinished(self) -> bytes:
        """The last line, if it has no newline yet."""
        return self._partial

    def accept_unfinished(self) -> None:
        """Count the last line as read, for a caller that has found it to be whole."""
        partial = self._partial
        self._partial = b""
        self._advance(partial, len(partial))

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    def _attach(self, *, replaced: bool) -> Restart | None:
        """Have the current file open, and check that it goes on from what was read."""
        position = self.position
        drained = self._handle is not None
        if replaced or self._handle is None:
            handle = open_regular(self.path)
            self.close()
            self._handle = handle
            status = os.fstat(handle)
            self.size = status.st_size
            replaced = status.st_ino != position.inode
            position.inode = status.st_ino
        length = min(position.offset, _ANCHOR)
        check = len(self._partial[:_ANCHOR])
        found = os.pread(self._handle, length + check, position.offset - length) if length + check else b""
        self._last = found[:length]
        whole = self.size >= position.offset + len(self._partial)
        if replaced or not whole or found[length:] != self._partial[:check]:
            self._partial = b""
        if len(self._last) == length and zlib.crc32(self._last) == position.anchor:
            return None
        self.position = Position(position.inode)
        self._partial = b""
        self._last = b""
        return Restart(position, self.size, in_place=not replaced, drained=drained and replaced)

    def _take(self, budget: int) -> Chunk:
        assert self._handle is not None
        position = self.position
        # Asking for no more than is there spares a large allocation on every small append.
        start = position.offset + len(self._partial)
        want = min(budget, max(self.size - start + 1, 4096))
        new = os.pread(self._handle, want, start)
        data = self._partial + new
        lines = io.BytesIO(data).readlines()  # several times faster than `split`
        self._partial = lines.pop() if data and not data.endswith(b"\n") else b""
        end = len(data) - len(self._partial)
        # A line that is too long is counted once, where that is first seen.
        too_long = 0
        if lines and (position.skipping or len(lines[0]) > MAX_LINE + 1):
            if not position.skipping:
                too_long += 1
            position.skipping = False
            lines[0] = b""
        if position.skipping or len(self._partial) > MAX_LINE:
            if not position.skipping:
                too_long += 1
            position.skipping = True
            end = len(data)
            self._partial = b""
        position.lines += len(lines)
        self._advance(data, end)
        return Chunk(lines, len(new) == want, too_long, None, len(new))

    def _advance(self, data: bytes, end: int) -> None:
        if end:
            self._last = (self._last + data[max(0, end - _ANCHOR) : end])[-_ANCHOR:]
            self.position.offset += end
            self.position.anchor = zlib.crc32(self._last)
