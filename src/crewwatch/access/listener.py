"""The daemon's end of the users' socket.

The daemon reads nothing from a user. A thread asks the kernel who has connected, and passes the connection to that
user's own process, which takes one at a time. So a user who floods or stalls holds up only that process.
"""

import contextlib
import pickle
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import structlog

from crewwatch.config import Settings
from crewwatch.system import threads
from crewwatch.system.memory_file import memory_file

MAX_USERS = 16
# The kernel doubles this, and counts some 770 bytes for each connection that waits for its user's process.
_QUEUE_BYTES = 6000
# This bounds what a flood of connections can cost the daemon.
_PAUSE = 0.005
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
log = structlog.get_logger()


class AnsweringTerms(NamedTuple):
    uid: int
    folder: Path
    settings: Settings


class UserListener:
    def __init__(self, path: Path, folder: Path) -> None:
        self._path = path
        self._folder = folder
        self._settings: Settings | None = None
        self._channels: dict[int, socket.socket] = {}  # to each user's process
        self._lock = threading.Lock()

    def configure(self, settings: Settings) -> None:
        """The first call begins to listen. Processes with the old settings end once they have answered."""
        is_first = self._settings is None
        self._settings = settings
        if is_first:
            self._listen()
            return
        with self._lock:
            channels, self._channels = self._channels, {}
        for channel in channels.values():
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        server = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)
            server.bind(str(self._path))
            self._path.chmod(0o666)
            server.listen()
        except OSError as error:
            server.close()
            log.warning("no_users_socket", reason=str(error), effect="only root can ask this daemon")
            return
        threads.start_loop("users", lambda: self._accept(server))

    def _accept(self, server: socket.socket) -> None:
        while True:
            # A connection that cannot be passed on is closed, which its command reports.
            with contextlib.suppress(OSError), server.accept()[0] as link:
                _, uid, _ = _CREDENTIALS.unpack(
                    link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                self._pass_on(link, uid)
            time.sleep(_PAUSE)

    def _pass_on(self, link: socket.socket, uid: int) -> None:
        """Raises BlockingIOError if too many of this user's connections wait."""
        with self._lock:
            # A process that has been idle shuts its end, and a new one takes its place.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                if uid in self._channels:
                    socket.send_fds(self._channels[uid], [b"."], [link.fileno()])
                    return
            if uid in self._channels or len(self._channels) < MAX_USERS:
                self._channels[uid] = self._start(uid)
                socket.send_fds(self._channels[uid], [b"."], [link.fileno()])

    def _start(self, uid: int) -> socket.socket:
        assert self._settings
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUE_BYTES)
        ours.setblocking(False)
        with theirs, memory_file() as terms:
            pickle.dump(AnsweringTerms(uid, self._folder, self._settings), terms)
            terms.seek(0)
            handle = theirs.fileno()
            argv = [sys.executable, "-P", "-m", "crewwatch.access.answering", str(handle)]
            process = subprocess.Popen(argv, stdin=terms, stdout=subprocess.DEVNULL, pass_fds=[handle], cwd="/")
        threads.start(lambda: self._forget_at_end(process, uid, ours))
        return ours

    def _forget_at_end(self, process: "subprocess.Popen[bytes]", uid: int, channel: socket.socket) -> None:
        process.wait()
        with self._lock:
            if self._channels.get(uid) is channel:
                del self._channels[uid]
            channel.close()
