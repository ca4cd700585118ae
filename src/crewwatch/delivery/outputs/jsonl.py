"""A JSON Lines file of alerts, for log shippers."""

import asyncio
import contextlib
import os
from functools import partial

import msgspec

from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Severity
from crewwatch.delivery.base import Feed, Live, SinkError
from crewwatch.delivery.deadlines import report_if_slow
from crewwatch.system.threads import in_thread

_GATHER = 0.05
_MODE = 0o640
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK


class JsonLines:
    name = "alert_file"

    def __init__(self, path: str, min_severity: Severity) -> None:
        self.min_severity = min_severity
        self._path = path
        # Do not create the file here: if `sudo crewwatch doctor` created it, the daemon could not write to it.
        target = path if os.path.exists(path) else os.path.dirname(path) + "/."
        if os.path.isdir(path) or not os.access(target, os.W_OK, effective_ids=True):
            raise UsageError(f"alert_file.path: cannot write {path}. Name a file in a folder that you can write to.")

    async def serve(self, feed: Feed, _: Live) -> None:
        # Even with nothing waiting, so that a log shipper finds the file.
        await self._write(feed, dict(feed.waiting))
        while True:
            while not feed.waiting:
                await feed.wait()
            await asyncio.sleep(_GATHER)
            await self._write(feed, dict(feed.waiting))

    async def _write(self, feed: Feed, batch: dict[int, Message]) -> None:
        lines = msgspec.json.Encoder().encode_lines(batch.values())
        try:
            await report_if_slow(in_thread(partial(self._append, lines)), feed, f"writing {self._path} hangs")
        except OSError as error:
            raise SinkError(f"cannot write {self._path}: {error.strerror}") from None
        for number in batch:
            feed.sent(number)
        feed.report(None)

    def _open(self) -> int:
        try:
            handle = os.open(self._path, _APPEND | os.O_CREAT | os.O_EXCL, _MODE)
        except FileExistsError:
            return os.open(self._path, _APPEND | os.O_CREAT, _MODE)
        # The units' umask would close a new file to its group, which is how a log shipper is given access.
        with contextlib.suppress(OSError):
            os.fchmod(handle, _MODE)
        return handle

    def _append(self, data: bytes) -> None:
        """It is opened each time, so that logrotate may move or truncate it without telling us."""
        handle = self._open()
        written = 0
        try:
            while written < len(data):
                written += os.write(handle, data[written:])
        except OSError:
            if written:  # leave no half line
                os.ftruncate(handle, max(0, os.fstat(handle).st_size - written))
            raise
        finally:
            os.close(handle)
