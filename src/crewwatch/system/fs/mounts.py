"""Which mounts can hang, and calling into them with a deadline."""

import errno
import os
import re
import select
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from crewwatch.core.model.constants import NEVER

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_MOUNTINFO = "/proc/self/mountinfo"
# File systems that wait for a server or for another process.
_CAN_HANG = re.compile(
    rb"nfs4?|cifs|smb3|fuse(blk)?(\..*)?|9p|virtiofs|vboxsf|autofs|ceph|afs|coda|lustre|gpfs|beegfs|gfs2|ocfs2"
)
_MOUNT_POINT = 4  # its place among the fields of a line of mountinfo
_OCTAL_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
# The list of mounts is trusted for this long, so that the many calls of one pass ask the kernel only once.
_LIST_LASTS = 0.02
_THROUGH_ROOT = re.compile(r"(?P<root>/proc/[0-9]+/root)(?P<inside>/.*)", re.DOTALL)
_COMMAND_DEADLINE = 10.0
_DAEMON_DEADLINE = 1.0
# A mount that answers slowly would also starve the daemon. Calls that take longer than `_SLOW_CALL` are added
# up, and once they come to `_SLOW_TOTAL` within `_SLOW_WINDOW`, the mount is left alone for the rest of it.
_SLOW_CALL = 0.05
_SLOW_TOTAL = 3.0
_SLOW_WINDOW = 10.0


class StuckError(OSError):
    def __init__(self, reason: str) -> None:
        super().__init__(errno.ETIMEDOUT, reason)


class _Mount:
    """A mount that can hang."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._overdue: Future[Any] | None = None
        self._window_began = NEVER
        self._slow_seconds = 0.0

    def problem(self) -> str:
        if self._overdue and not self._overdue.done():
            return "its file system does not answer"
        if self._slow_seconds >= _SLOW_TOTAL and time.monotonic() - self._window_began < _SLOW_WINDOW:
            return "its file system answers too slowly"
        return ""

    def call(self, work: Callable[[], T], *, in_a_hurry: bool) -> T:
        from crewwatch.system import threads

        if problem := self.problem():
            raise StuckError(problem)
        began = time.monotonic()
        job = threads.start(work)
        finished = threads.finishes(job, _DAEMON_DEADLINE if in_a_hurry else _COMMAND_DEADLINE)
        if in_a_hurry:
            self._count(began, time.monotonic() - began)
        if not finished:
            self._overdue = job
            raise StuckError("its file system does not answer")
        return job.result()

    def _count(self, began: float, seconds: float) -> None:
        if began - self._window_began >= _SLOW_WINDOW:
            self._window_began = began
            self._slow_seconds = 0.0
        if seconds > _SLOW_CALL:
            self._slow_seconds += seconds


class _MountTable:
    """The mounts that can hang. The kernel says when the list changes, so asking is cheap."""

    def __init__(self) -> None:
        self.in_a_hurry = False
        self._by_id: dict[tuple[bytes, ...], _Mount] = {}
        self._deepest_first: list[_Mount] = []
        self._lock = threading.Lock()
        self._asked_t = NEVER
        self._forget_descriptors()
        # A copy of this process would share their offset and their events with it.
        os.register_at_fork(after_in_child=self._forget_descriptors)

    def _forget_descriptors(self) -> None:
        self._changes: select.epoll | None = None
        self._handle = -1

    def mounts(self) -> list[_Mount]:
        t = time.monotonic()
        if t - self._asked_t >= _LIST_LASTS:
            if self._changes is None or self._changes.poll(0, 1):
                with self._lock:
                    self._read()
            self._asked_t = t
        return self._deepest_first

    def holding(self, path: str) -> _Mount | None:
        for mount in self.mounts():
            # Most processes have our mounts. A mount that only a container has is not known to hang.
            _, inside = split_root(path)
            if f"{inside}/".startswith(f"{mount.path}/"):
                return mount
        return None

    def _read(self) -> None:
        try:
            if self._handle < 0:
                self._handle = os.open(_MOUNTINFO, os.O_RDONLY)
            if self._changes is None:
                changes = select.epoll()
                changes.register(self._handle, select.EPOLLPRI)
                self._changes = changes
            # The descriptor is kept, so this works when no other can be opened.
            with open(self._handle, "rb", closefd=False) as file:
                file.seek(0)
                lines = file.readlines()
        except OSError:
            return
        by_id = {}
        for line in lines:
            words = line.split(b" ")
            path = mount_path(words[_MOUNT_POINT])
            kind = words[words.index(b"-") + 1]
            # If the root file system hangs, so does the whole host.
            if _CAN_HANG.fullmatch(kind) and path != "/":
                identity = tuple(words[: _MOUNT_POINT + 1])
                by_id[identity] = self._by_id.get(identity) or _Mount(path)
        self._by_id = by_id
        # Of two mounts at one path, the later one is on top.
        self._deepest_first = sorted(by_id.values(), key=lambda mount: len(mount.path))[::-1]


_table = _MountTable()


def split_root(path: str) -> tuple[str, str]:
    """A path's leading /proc/PID/root, or "" if it has none, and the path inside that root."""
    match = _THROUGH_ROOT.fullmatch(path)
    return (match["root"], match["inside"]) if match else ("", path)


def mount_path(field: bytes) -> str:
    """A path in mountinfo, which writes a space as `\\040`."""
    return os.fsdecode(_OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))


def is_through_root(path: str) -> bool:
    """Whether it leads through /proc/PID/root. Such a path lasts only as long as its container."""
    return _THROUGH_ROOT.fullmatch(path) is not None


def hurry() -> None:
    """Give up on a mount after a second. The daemon has other roots to watch, while a command can wait."""
    _table.in_a_hurry = True


def can_hang(path: str) -> bool:
    return _table.holding(path) is not None


def is_stuck(path: str) -> bool:
    mount = _table.holding(path)
    return mount is not None and bool(mount.problem())


def any_can_hang() -> bool:
    return bool(_table.mounts())


def call(path: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that touches `path`. Raises StuckError.

    A call that is given up may still finish later, so it must not change anything that the caller holds.
    """
    mount = _table.holding(path)
    if mount is None:
        return function(*arguments)
    return mount.call(partial(function, *arguments), in_a_hurry=_table.in_a_hurry)


def stuck_mounts() -> dict[str, str]:
    """The mounts that were asked something and are not answering, each with the reason."""
    return {mount.path: problem for mount in _table.mounts() if (problem := mount.problem())}
