"""File events, read on the daemon's own thread.

watchdog's observers cost a thread for each watch and several hand-overs for each event, and most
events here are for locks and temporary files. So this uses watchdog's inotify binding directly.
"""

import ctypes
import errno
import os
import struct

import structlog
from watchdog.observers.inotify_c import InotifyConstants as In
from watchdog.observers.inotify_c import WatchDescriptor, inotify_add_watch, inotify_init, inotify_rm_watch

from crewwatch.system import fs
from crewwatch.system.watching import OnChange, Urgency

# A replaced file shows as MOVED_TO under its final name; MOVED_FROM and DELETE would only add noise.
_MASK = In.IN_MODIFY | In.IN_MOVED_TO | In.IN_CREATE | In.IN_DELETE_SELF | In.IN_MOVE_SELF | In.IN_ONLYDIR
_HEADER = struct.Struct("iIII")
_MAX_READS = 16
_READ_SIZE = 32768
# With less room than this left, a read may have stopped short of an event that did not fit.
_LONGEST_EVENT = 512
log = structlog.get_logger()


class Inotify:
    """Where it cannot watch, it warns once and stays silent: the sweeps still see all."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._folders: dict[str, int] = {}
        self._handlers: dict[int, OnChange] = {}
        self._warned = quiet
        self.handle: int | None = inotify_init()
        if self.handle == -1:
            self.handle = None
            self._warn("fs.inotify.max_user_instances")
        else:
            os.set_blocking(self.handle, False)
            os.set_inheritable(self.handle, False)

    def watch(self, folder: str, on_change: OnChange) -> bool:
        if self.handle is None:
            return False
        self.unwatch(folder)
        try:
            number = fs.call(folder, _add_watch, self.handle, folder)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._warn("fs.inotify.max_user_watches")
            return False
        self._folders[folder] = number
        self._handlers[number] = on_change
        return True

    def unwatch(self, folder: str) -> None:
        number = self._folders.pop(folder, None)
        if self.handle is not None and number is not None and number in self._handlers:
            del self._handlers[number]
            inotify_rm_watch(self.handle, WatchDescriptor(number))

    def drain(self) -> Urgency:
        """Pass on the events that are waiting. Returns the urgency of the most urgent."""
        if self.handle is None:
            return Urgency.NONE
        changed: set[tuple[int, bytes]] = set()
        for _ in range(_MAX_READS):
            try:
                data = os.read(self.handle, _READ_SIZE)
            except BlockingIOError:
                break
            offset = 0
            while offset < len(data):
                number, mask, _, length = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + length
                if mask & In.IN_Q_OVERFLOW:
                    log.warning("file_events_lost", action="looking at every file again")
                    changed.update((watched, b"") for watched in self._handlers)
                else:
                    changed.add((number, data[offset - length : offset]))
            if len(data) < _READ_SIZE - _LONGEST_EVENT:
                break
        urgency = Urgency.NONE
        for number, name in changed:
            if handler := self._handlers.get(number):
                urgency = max(urgency, handler(os.fsdecode(name.rstrip(b"\0"))))
        return urgency

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
            self.handle = None

    def _warn(self, limit: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "cannot_watch_files", effect="alerts may come a few seconds later", fix=f"raise the sysctl {limit}"
            )


def _add_watch(handle: int, folder: str) -> int:
    number = inotify_add_watch(handle, os.fsencode(folder), _MASK)
    if number < 0:
        raise OSError(ctypes.get_errno(), "it cannot be watched")
    return number
