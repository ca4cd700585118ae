"""Opening and decoding files that somebody else writes."""

import errno
import glob
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from crewwatch.core.text import saved_text
from crewwatch.system import fs
from crewwatch.system.folders import serves_all_users

T = TypeVar("T")

# For JSON of any shape.
ANY_JSON = msgspec.json.Decoder()
_BEHIND_LINK = "it is behind a symbolic link"
# What follows a backslash: another or a whole pair, which are kept, or else half of a pair.
_SURROGATE = re.compile(rb"\\(?:(\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|u[dD][89a-fA-F]\w\w)")


class Stamp(NamedTuple):
    """Differs whenever a file has been written or replaced."""

    inode: int
    size: int
    mtime_ns: int

    @property
    def written_at(self) -> float:
        return self.mtime_ns / 1e9


class RefusedError(OSError):
    """A file that crewwatch will not read."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.EPERM, reason)


def why(error: OSError) -> str:
    reason = error.strerror or type(error).__name__
    return reason[0].lower() + reason[1:]


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def expand(patterns: Iterable[str]) -> Iterator[str]:
    """Each path as it is, whether or not it exists, and what each pattern matches now."""
    for pattern in patterns:
        literal = not glob.has_magic(pattern) or fs.exists(fs.realpath(pattern))
        yield from [pattern] if literal else fs.glob(pattern)


def real_paths(patterns: Iterable[str]) -> list[str]:
    """What `expand` gives, each once, with symbolic links followed. A root may be behind a link; its files may not."""
    return list(dict.fromkeys(map(fs.realpath, expand(patterns))))


def own_folder(path: str, root: str) -> str:
    """The real path of a folder below a root. If it is a link, the link and its target must be the root's owner's.

    An administrator may have made the link. Raises OSError.
    """
    link = fs.lstat(path)
    if not stat.S_ISLNK(link.st_mode):
        return path
    real = fs.realpath(path)
    target = fs.lstat(real)
    if not stat.S_ISDIR(target.st_mode):
        raise NotADirectoryError(errno.ENOTDIR, "It does not lead to a folder")
    owner = fs.lstat(root).st_uid
    if target.st_uid != owner:
        raise RefusedError("it is a link to another user's folder")
    if link.st_uid not in {owner, 0}:
        raise RefusedError("it is a link that another user made")
    return real


def is_absent(pattern: str) -> bool:
    return not any(map(fs.lexists, real_paths([pattern])))


def open_regular(path: str) -> int:
    """Open a regular file for reading. No part of `path` may be a symbolic link, but for a leading /proc/PID/root.

    The file is examined before it is opened, since opening a FIFO blocks and opening a device acts.
    A privileged daemon must not be led from one user's run to another file.
    This may hang, as may any use of the descriptor, so open, read and close within one `fs.call`.
    """
    root, inside = fs.split_root(path)
    handle = _locate_inside(root, inside) if root else _locate(path)
    try:
        status = os.fstat(handle)
        if stat.S_ISLNK(status.st_mode):
            raise RefusedError(_BEHIND_LINK)
        if not stat.S_ISREG(status.st_mode):
            raise RefusedError("it is not a regular file")
        if status.st_nlink > 1 and status.st_uid != os.stat(os.path.dirname(path)).st_uid:
            raise RefusedError("it is a hard link to another user's file")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)


def _locate(path: str) -> int:
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if os.readlink(f"/proc/self/fd/{handle}") not in {path, f"{path} (deleted)"}:
            raise RefusedError(_BEHIND_LINK)
    except OSError:
        os.close(handle)
        raise
    return handle


def _locate_inside(root: str, path: str) -> int:
    """Walk down from a container's root one name at a time. The root is the only link that is followed."""
    handle = os.open(root, os.O_PATH | os.O_DIRECTORY)
    try:
        status = folder = os.fstat(handle)
        for name in filter(None, path.split("/")):
            if name == "..":
                raise RefusedError("its path holds `..`")
            parent = handle
            handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            folder = status
            status = os.fstat(handle)
            if stat.S_ISLNK(status.st_mode):
                raise RefusedError(_BEHIND_LINK)
        # Whoever makes a container can mount a file that they cannot read over one of their own.
        if status.st_uid != folder.st_uid:
            raise RefusedError("it does not belong to the owner of its folder")
        return os.dup(handle)
    finally:
        os.close(handle)


def read_whole(path: str, limit: int) -> bytes:
    return fs.call(path, _read_whole, path, limit)


def read_part(path: str, start: int, length: int) -> bytes:
    """A negative `start` counts from the end of the file."""
    return fs.call(path, _read_part, path, start, length)


def _read_part(path: str, start: int, length: int) -> bytes:
    handle = open_regular(path)
    try:
        if start < 0:
            start = max(0, os.fstat(handle).st_size + start)
        return os.pread(handle, length, start)
    finally:
        os.close(handle)


def _read_whole(path: str, limit: int) -> bytes:
    handle = open_regular(path)
    try:
        size = os.fstat(handle).st_size
        if size > limit:
            raise RefusedError(f"it is larger than {limit // 2**20} MiB")
        return os.read(handle, size + 1)
    finally:
        os.close(handle)


def decode(decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw) -> T | None:
    """Decode what Node would accept, and what editors make of it. None if it is malformed."""
    try:
        try:
            return decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return decoder.decode(repaired(bytes(data)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def repaired(data: bytes) -> bytes:
    data = saved_text(data, "replace").encode()
    # A crash leaves NULs, and Node writes half of a surrogate pair where it cuts an emoji.
    return _SURROGATE.sub(lambda match: match[0] if match[1] else b"?", data.replace(b"\0", b""))


def homes() -> list[str]:
    """The home folders to look in: the user's own, or every person's for the system daemon."""
    found = [os.path.expanduser("~")]
    if serves_all_users():
        found += [user.pw_dir for user in pwd.getpwall() if user.pw_uid == 0 or 1000 <= user.pw_uid < 65534]
    return list(dict.fromkeys(map(fs.realpath, found)))
