"""Learning at once that a process has ended, and how, without being its parent."""

import fcntl
import os
import select
import signal
import struct
from typing import NamedTuple

from crewwatch.procs.descriptors import may_keep
from crewwatch.procs.stat import parse_stat, read_link, read_once, read_stat

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8  # since Linux 6.15
_PIDFD_INFO = struct.Struct("=Q52xi")  # which fields are filled in, and the wait status
_MAX_AT_ONCE = 32  # the default would allocate room for a thousand on every pass
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the first after the name


class Ending(NamedTuple):
    """Neither is set if the kernel did not tell."""

    code: int | None = None
    signal: str = ""


class ExitWatch:
    """One process, followed through a pidfd where the kernel has them. Begin while it lives, and close it after."""

    def __init__(self, pid: int, start: int, proc: str = "/proc") -> None:
        self.pid = pid
        self._start = start
        self._stat_file = f"{proc}/{pid}/stat"
        # For anybody who may not look into a process, its zombie's exit status reads as 0.
        self._inspectable = bool(read_link(f"{proc}/{pid}/cwd"))
        self._ending: Ending | None = None
        # The pids of another /proc are not the ones that our system calls mean.
        self.handle = _open_pidfd(pid) if proc == "/proc" else None
        self._ended = select.poll()
        if self.handle is not None:
            self._ended.register(self.handle, select.POLLIN)
        stat = read_stat(proc, pid)
        if stat is None or stat.start != start:
            self.close()

    def poll(self) -> Ending | None:
        """None while it lives."""
        if self._ending is not None:
            return self._ending
        if self.handle is not None and not self._ended.poll(0):
            return None
        data = read_once(self._stat_file, 1024)
        stat = parse_stat(data)
        if stat is None or stat.start != self._start:
            status = None
        elif stat.zombie:
            status = self._status_of_zombie(data)
        else:
            return None
        # The pidfd answers only once the parent has collected the zombie.
        if status is None and self.handle is not None:
            status = _status_from_pidfd(self.handle)
        self._ending = Ending() if status is None else _ending(status)
        return self._ending

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
            self.handle = None

    def _status_of_zombie(self, stat: bytes) -> int | None:
        fields = stat.rpartition(b")")[2].split()
        if len(fields) <= _EXIT_CODE_FIELD:
            return None
        status = int(fields[_EXIT_CODE_FIELD])
        return status if status or self._inspectable else None


class Exits:
    """Many watches behind one descriptor."""

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._poll = select.epoll()
        self._watches: dict[int, ExitWatch] = {}  # by pid
        self._pids: dict[int, int] = {}  # by pidfd

    def fileno(self) -> int:
        """Readable while `ended` has something to return."""
        return self._poll.fileno()

    def watch(self, pid: int, start: int) -> None:
        watch = self._watches[pid] = ExitWatch(pid, start, self._proc)
        if watch.handle is not None:
            self._pids[watch.handle] = pid
            self._poll.register(watch.handle, select.EPOLLIN)

    def unwatch(self, pid: int) -> None:
        watch = self._watches.pop(pid, None)
        if watch and watch.handle is not None:
            del self._pids[watch.handle]
            self._poll.unregister(watch.handle)
            watch.close()

    def ended(self) -> list[int]:
        return [self._pids[handle] for handle, _ in self._poll.poll(0, _MAX_AT_ONCE)]

    def ended_without_pidfd(self) -> list[int]:
        """This reads a file for each such process."""
        if len(self._pids) == len(self._watches):
            return []
        return [pid for pid, watch in self._watches.items() if watch.handle is None and watch.poll() is not None]

    def take(self, pid: int) -> Ending:
        """How a process ended. It is no longer watched."""
        ending = self._watches[pid].poll()
        self.unwatch(pid)
        return ending or Ending()


def _open_pidfd(pid: int) -> int | None:
    try:
        handle = os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None  # it is gone, or the kernel or this Python is from before Linux 5.3
    if may_keep(handle):
        return handle
    os.close(handle)
    return None


def _status_from_pidfd(handle: int) -> int | None:
    try:
        answer = fcntl.ioctl(handle, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    filled, status = _PIDFD_INFO.unpack(answer)
    return int(status) if filled & _PIDFD_INFO_EXIT else None


def _ending(status: int) -> Ending:
    if not os.WIFSIGNALED(status):
        return Ending(code=os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    try:
        return Ending(signal=signal.Signals(number).name)
    except ValueError:
        return Ending(signal=f"signal {number}")
