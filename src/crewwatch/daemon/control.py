"""The state folder's lock, and the sockets on which the daemon tells its status and reloads its settings.

Commands ask the daemon instead of reading a file that it keeps fresh, so an idle daemon writes nothing to disk.
Connecting is the whole request: the daemon answers and hangs up.
"""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from crewwatch.core.alerting.messages import Status
from crewwatch.core.errors import UsageError

if TYPE_CHECKING:
    import asyncio

_STATUS_SOCKET = "status.sock"
_RELOAD_SOCKET = "reload.sock"
_STATUS_TIMEOUT = 2.0
_RELOAD_TIMEOUT = 30.0


class _Reloaded(msgspec.Struct):
    problem: str | None


def lock(folder: Path) -> int:
    """Take the folder for this daemon. Returns the descriptor that holds it."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(f"Cannot use the state folder {folder}: {error.strerror}. Give another --state-dir.") from None
    # A command that is checking for a daemon holds the lock for a moment.
    for _ in range(10):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return handle
        time.sleep(0.03)
    os.close(handle)
    raise UsageError(f"Another crewwatch is already running on {folder}. Stop it, or give another --state-dir.")


def is_running(folder: Path) -> bool:
    try:
        with _opened(folder) as handle:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Server:
    """The daemon's end of both sockets."""

    def __init__(self, folder_handle: int) -> None:
        self._folder_handle = folder_handle
        self._servers: list[asyncio.Server] = []

    async def start(self, status: Callable[[], Status], reload: Callable[[], str | None]) -> None:
        """`reload` returns what is wrong with the new settings, if anything is. Raises OSError."""
        self._remove_sockets()
        await self._listen(_STATUS_SOCKET, status)
        await self._listen(_RELOAD_SOCKET, lambda: _Reloaded(reload()))

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self._remove_sockets()

    async def _listen(self, name: str, answer: Callable[[], msgspec.Struct]) -> None:
        # Commands import this module too, and asyncio is slow to import.
        import asyncio

        from crewwatch.system.clients import Clients

        async def reply(_: asyncio.StreamReader) -> bytes:
            return msgspec.json.encode(answer())

        address = _address(self._folder_handle, name)
        self._servers.append(await asyncio.start_unix_server(Clients(reply).handle, address))
        os.chmod(name, 0o600, dir_fd=self._folder_handle)

    def _remove_sockets(self) -> None:
        for name in (_STATUS_SOCKET, _RELOAD_SOCKET):
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self._folder_handle)


def ask(folder: Path) -> Status | None:
    """The daemon's status, with only its firing conditions as alerts; None if it does not answer."""
    try:
        return msgspec.json.decode(_read(folder, _STATUS_SOCKET, _STATUS_TIMEOUT), type=Status)
    except (OSError, ValueError):
        return None


def reload(folder: Path) -> None:
    """Have the daemon read its settings again. Raises UsageError if it did not take them."""
    try:
        answer = msgspec.json.decode(_read(folder, _RELOAD_SOCKET, _RELOAD_TIMEOUT), type=_Reloaded)
    except PermissionError:
        raise UsageError(f"No permission to reach the daemon on {folder}. Run this with sudo.") from None
    except (OSError, ValueError):
        raise UsageError(f"No daemon answers on {folder}. Start or restart it, or give its --state-dir.") from None
    if answer.problem:
        raise UsageError(f"{answer.problem} The old settings stay in force.")


def _read(folder: Path, name: str, timeout: float) -> bytes:
    with _opened(folder) as handle, socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout)
        link.connect(_address(handle, name))
        with link.makefile("rb") as answer:
            return answer.read()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield handle
    finally:
        os.close(handle)


def _address(folder_handle: int, name: str) -> str:
    """The path goes through the folder's descriptor, since a socket's path may have only 107 bytes."""
    return f"/proc/self/fd/{folder_handle}/{name}"
