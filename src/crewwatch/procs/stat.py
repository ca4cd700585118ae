"""Reading single processes from /proc. One that vanishes mid-read is normal."""

import os
import time
from typing import NamedTuple

from crewwatch.core.text import label
from crewwatch.procs.descriptors import may_keep

HZ = os.sysconf("SC_CLK_TCK")
PAGE = os.sysconf("SC_PAGE_SIZE")
_MAX_ENVIRON = 2**20


# Where the fields of /proc/PID/stat are, counting from the one after the name. See proc_pid_stat(5).
_STATE = 0
_PPID = 1
_USER_TIME = 11
_SYSTEM_TIME = 12
_CHILDREN_USER_TIME = 13
_CHILDREN_SYSTEM_TIME = 14
_THREADS = 17
_START_TIME = 19
_RSS_PAGES = 21
_EXIT_SIGNAL = 35


class Stat(NamedTuple):
    name: str
    ppid: int
    start: int  # clock ticks after boot
    rss: int
    own: float  # CPU seconds
    reaped: float  # CPU seconds of the children that it has waited for
    zombie: bool
    thread: bool
    suspended: bool

    @property
    def kernel_thread(self) -> bool:
        return not self.rss and not self.zombie and self.ppid in {0, 2}


def parse_stat(data: bytes) -> Stat | None:
    """The name may hold anything, brackets and spaces too, so the fields start after the last `)`."""
    head, _, tail = data.rpartition(b")")
    fields = tail.split(None, _EXIT_SIGNAL + 1)
    try:
        return Stat(
            name=label(head.partition(b"(")[2].decode(errors="replace"), 32),
            ppid=int(fields[_PPID]),
            start=int(fields[_START_TIME]),
            rss=int(fields[_RSS_PAGES]) * PAGE,
            own=(int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])) / HZ,
            reaped=(int(fields[_CHILDREN_USER_TIME]) + int(fields[_CHILDREN_SYSTEM_TIME])) / HZ,
            # A process whose first thread has ended shows as a zombie while its others run.
            zombie=fields[_STATE] in {b"Z", b"X"} and int(fields[_THREADS]) <= 1,
            thread=fields[_EXIT_SIGNAL] == b"-1",
            suspended=fields[_STATE] == b"T",
        )
    except (IndexError, ValueError):
        return None


class ProcFile:
    """A file of /proc that is read again and again. Held open, it cannot come to mean a reused pid."""

    __slots__ = ("_handle", "_path")

    def __init__(self, path: str) -> None:
        self._path = path
        self._handle: int | None = None

    def read(self, size: int = 1024) -> bytes:
        """Empty if the process is gone, or hidden from us. Raises OSError for others, such as too many open files."""
        try:
            if self._handle is not None:
                return os.pread(self._handle, size, 0)
            self._handle = os.open(self._path, os.O_RDONLY)
            try:
                return os.pread(self._handle, size, 0)
            finally:
                if not may_keep(self._handle):
                    self.close()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return b""

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None


def read_once(path: str, size: int = _MAX_ENVIRON) -> bytes:
    """Like ProcFile.read, for a file that is not needed again."""
    try:
        handle = os.open(path, os.O_RDONLY)
        try:
            return os.read(handle, size)
        finally:
            os.close(handle)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def read_stat(proc: str, pid: int) -> Stat | None:
    """None if no process has this pid. A thread is not a process."""
    stat = parse_stat(read_once(f"{proc}/{pid}/stat", 1024))
    return None if stat is None or stat.thread else stat


def cpu_clock(proc: str, pid: int) -> int | None:
    """The nanoseconds for which all of a process's threads have run. None if it is gone, or we cannot tell."""
    # The pids of another /proc are not the ones that our system calls mean.
    if proc != "/proc":
        return None
    try:
        # This is the id that clock_getcpuclockid(3) gives, which Python lacks.
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None


def read_link(path: str) -> str:
    """Empty if it is no link, is gone, or is hidden from us."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def list_pids(proc: str) -> list[int]:
    return [int(name) for name in os.listdir(proc) if name.isdigit()]


def descriptor_links(proc: str, pid: int) -> dict[int, str]:
    """What each of a process's open descriptors points to, such as a path or "socket:[123]"."""
    folder = f"{proc}/{pid}/fd"
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return {}
    return {int(name): read_link(f"{folder}/{name}") for name in names}
