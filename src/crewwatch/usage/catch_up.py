"""Saving what the agents' files hold before the agents delete it, and what was used while no daemon was watching.

Another process reads the files and writes the usage store, so that a long history costs the daemon no time or memory.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from crewwatch.config import Settings
from crewwatch.core.days import midnight
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.sources.prices import Price
from crewwatch.system.memory_file import memory_file

# Only a budget is in a hurry, and only for today. The rest leaves the daemon's start alone.
_FIRST_AFTER = 20.0
# The daemon does not follow files that arrive with old dates, or what a root held before it was discovered.
_AGAIN_AFTER = 6 * 3600.0
_FIRST_RETRY = 10.0


class CatchUpRequest(msgspec.Struct):
    """Paths are bytes, since they need not be UTF-8."""

    folder: bytes
    roots: list[bytes]
    discover: bool
    sources: tuple[str, ...]
    prices: dict[str, Price]
    since: float


class CatchUp:
    def __init__(self, folder: Path, now: Now) -> None:
        self._folder = folder
        self._child: subprocess.Popen[bytes] | None = None
        self._terms: object = None
        self._has_today = False
        self._all_due_t = now.t + _FIRST_AFTER
        self._retry_t = NEVER
        self._pause = _FIRST_RETRY

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def tick(self, settings: Settings, now: Now, *, has_budget: bool) -> str:
        """Returns why a reading has just failed, if one has. It is tried again after ever longer pauses."""
        if self._child:
            code = self._child.poll()
            if code is None:
                return ""
            self._child = None
            if code:
                return self._failed(
                    f"its process ended with code {code}; `crewwatch usage --since all` may say why", now
                )
            self._pause = _FIRST_RETRY
        if self._terms != (settings.watch, settings.prices):
            self._terms = (settings.watch, settings.prices)
            self._has_today = False
            self._all_due_t = now.t + _FIRST_AFTER
        if now.t < self._retry_t:
            return ""
        if has_budget and not self._has_today:
            since = midnight(now.wall)
        elif now.t >= self._all_due_t:
            since = 0.0
            self._all_due_t = now.t + _AGAIN_AFTER
        else:
            return ""
        self._has_today = True
        try:
            self._child = _start(settings, self._folder, since)
        except OSError as error:
            return self._failed(error.strerror or "its process did not start", now)
        return ""

    def stop(self) -> None:
        if self._child:
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)

    def _failed(self, reason: str, now: Now) -> str:
        self._has_today = False
        self._all_due_t = self._retry_t = now.t + self._pause
        self._pause = min(_AGAIN_AFTER, 2 * self._pause)
        return reason


def _start(settings: Settings, folder: Path, since: float) -> "subprocess.Popen[bytes]":
    """Raises OSError."""
    watch = settings.watch
    roots = [os.fsencode(root) for root in watch.roots]
    request = CatchUpRequest(os.fsencode(folder), roots, watch.discover, watch.sources, settings.prices, since)
    # A pipe could fill up, and hold the daemon until the program has started.
    with memory_file() as given:
        given.write(msgspec.json.encode(request))
        given.seek(0)
        argv = [sys.executable, "-P", "-m", "crewwatch.usage.reading"]
        return subprocess.Popen(argv, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
