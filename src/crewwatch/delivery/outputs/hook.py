"""Running the user's own program for each alert."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence

import msgspec

from crewwatch.config.model import Hook
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.units import duration
from crewwatch.delivery.sending import BatchOutput, BatchRefusedError
from crewwatch.system.memory_file import memory_file

_STANDARD_ERROR = 2
# Our settings may hold passwords and tokens. The others would let the program speak to systemd in our name.
_WITHHELD = ("CREWWATCH_", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET", "WATCHDOG_")
_HARMLESS = frozenset({"CREWWATCH_STATE_DIR"})


class HookOutput(BatchOutput):
    """One call at a time, in order. An alert that the program fails on holds up no other alert."""

    name = "hook"
    batch_size = 1
    first_pause = 1.0
    longest_pause = 60.0
    settings: Hook

    def __init__(self, settings: Hook) -> None:
        self.min_severity = settings.min_severity
        self.settings = settings
        program = settings.command[0]
        if shutil.which(program) is None:
            raise UsageError(f"hook.command: {program} is not a program that can be run. Check its path and its mode.")

    async def send(self, batch: Sequence[Message]) -> None:
        (message,) = batch
        if problem := await self._call(message):
            raise BatchRefusedError(problem)

    async def _call(self, message: Message) -> str | None:
        """Returns how it failed, if it did. Its arguments may hold a token, so they are never named."""
        try:
            process = await self._start(message)
        except OSError as error:
            return f"the program cannot be started: {error.strerror}"
        try:
            async with asyncio.timeout(self.settings.timeout):
                status = await process.wait()
        except TimeoutError:
            return f"the program was still running after {duration(self.settings.timeout)}, and was killed"
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status < 0:
            return f"the program was killed by signal {-status}"
        return f"the program exited with {status}" if status else None

    async def _start(self, message: Message) -> asyncio.subprocess.Process:
        # A file in memory, since a pipe would block us if the program did not read it.
        with memory_file() as text:
            text.write(msgspec.json.encode(message) + b"\n")
            text.seek(0)
            return await asyncio.create_subprocess_exec(
                *self.settings.command,
                stdin=text,
                # Our standard output may be a log of JSON lines.
                stdout=_STANDARD_ERROR,
                stderr=subprocess.STDOUT,
                env=_environment(),
                start_new_session=True,
            )


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _HARMLESS or not name.startswith(_WITHHELD)}
