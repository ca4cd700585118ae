"""Running the user's own program for each alert."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess

import msgspec

from crewwatch.config.model import Hook as Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.units import duration
from crewwatch.delivery.base import Feed, Live

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_STANDARD_ERROR = 2
# Our settings may hold passwords and tokens. The others would let the program speak to systemd in our name.
_WITHHELD = ("CREWWATCH_", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET", "WATCHDOG_")
_HARMLESS = frozenset({"CREWWATCH_STATE_DIR"})


class Hook:
    """One call at a time, in order. An alert that the program fails on holds up no other alert."""

    name = "hook"

    def __init__(self, settings: Settings) -> None:
        self.min_severity = settings.min_severity
        self._settings = settings
        program = settings.command[0]
        if shutil.which(program) is None:
            raise UsageError(f"hook.command: {program} is not a program that can be run. Check its path and its mode.")

    async def serve(self, feed: Feed, _: Live) -> None:
        pause = _FIRST_PAUSE
        while True:
            while not feed.waiting:
                await feed.wait()
            if problem := await self._call_for_waiting(feed):
                feed.report(problem)
                await feed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                feed.report(None)
                pause = _FIRST_PAUSE

    async def _call_for_waiting(self, feed: Feed) -> str | None:
        """Returns what is wrong, if the program works for no message."""
        problem = None
        failed: dict[tuple[str, str], tuple[int, Message]] = {}
        for number, message in list(feed.waiting.items()):
            # An alert's end must not overtake its start.
            if message.key in failed or number not in feed.waiting:
                continue
            problem = await self._call(message)
            if problem:
                failed[message.key] = (number, message)
                feed.report(problem)
                continue
            feed.sent(number)
            feed.report(None)
            await self._settle(feed, list(failed.values()))
            if failed:
                return None
        return problem

    async def _settle(self, feed: Feed, failed: list[tuple[int, Message]]) -> None:
        """The program has just worked. Either it has been repaired, or the fault is in these messages."""
        for number, message in failed:
            if problem := await self._call(message):
                feed.drop(number, f"{problem}, though it works for other alerts")
            else:
                feed.sent(number)

    async def _call(self, message: Message) -> str | None:
        """Returns how it failed, if it did. Its arguments may hold a token, so they are never named."""
        try:
            process = await self._start(message)
        except OSError as error:
            return f"the program cannot be started: {error.strerror}"
        try:
            async with asyncio.timeout(self._settings.timeout):
                status = await process.wait()
        except TimeoutError:
            return f"the program was still running after {duration(self._settings.timeout)}, and was killed"
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status < 0:
            return f"the program was killed by signal {-status}"
        return f"the program exited with {status}" if status else None

    async def _start(self, message: Message) -> asyncio.subprocess.Process:
        # A file in memory, since a pipe would block us if the program did not read it.
        with open(os.memfd_create("alert"), "w+b") as text:  # noqa: ASYNC230 - it cannot block
            text.write(msgspec.json.encode(message) + b"\n")
            text.seek(0)
            return await asyncio.create_subprocess_exec(
                *self._settings.command,
                stdin=text,
                # Our standard output may be a log of JSON lines.
                stdout=_STANDARD_ERROR,
                stderr=subprocess.STDOUT,
                env=_environment(),
                start_new_session=True,
            )


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _HARMLESS or not name.startswith(_WITHHELD)}
