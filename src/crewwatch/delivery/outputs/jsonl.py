"""A JSON Lines file of alerts, for log shippers."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial

import msgspec

from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Severity
from crewwatch.delivery.base import OutputError, Present
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.sending import BatchOutput
from crewwatch.system.threads import in_thread

_MODE = 0o640
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK


class AlertFileOutput(BatchOutput):
    name = "alert_file"
    gather = 0.05

    def __init__(self, path: str, min_severity: Severity) -> None:
        self.min_severity = min_severity
        self.settings = (path, min_severity)
        self.problem_if_slow = f"writing {path} hangs"
        self._path = path
        # Do not create the file here: if `sudo crewwatch doctor` created it, the daemon could not write to it.
        target = path if os.path.exists(path) else os.path.dirname(path) + "/."
        if os.path.isdir(path) or not os.access(target, os.W_OK, effective_ids=True):
            raise UsageError(f"alert_file.path: cannot write {path}. Name a file in a folder that you can write to.")

    async def serve(self, queue: OutputQueue, present: Present, /) -> None:
        # Even with nothing waiting, so that a log shipper finds the file.
        if not queue.waiting:
            await self._offer(queue, {})
            queue.report(None)
        await super().serve(queue, present)

    async def send(self, batch: Sequence[Message]) -> None:
        try:
            await in_thread(partial(self._append, msgspec.json.Encoder().encode_lines(batch)))
        except OSError as error:
            raise OutputError(f"cannot write {self._path}: {error.strerror}") from None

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
