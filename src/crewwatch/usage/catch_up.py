"""Counting what was used while no daemon was watching.

Another process reads the files and writes the usage store, so that a long history costs the daemon no time or memory.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import structlog

from crewwatch.config import Settings
from crewwatch.core.days import midnight
from crewwatch.core.model.facts import Now
from crewwatch.sources.prices import Price
from crewwatch.usage.days import PUBLISHED_DAYS

# Only a budget is in a hurry for the past. Otherwise the daemon's start is left alone.
_FIRST_AFTER = 20.0
log = structlog.get_logger()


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
        self._started_t = now.t
        self._child: subprocess.Popen[bytes] | None = None
        self._done_for: object = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def tick(self, settings: Settings, now: Now, *, is_urgent: bool) -> None:
        if self._child:
            if code := self._child.poll():
                log.warning("usage_not_caught_up", code=code, fix="run `crewwatch usage`")
            if code is not None:
                self._child = None
            return
        if settings.mqtt.url and now.t - self._started_t >= _FIRST_AFTER:
            days = PUBLISHED_DAYS
        elif is_urgent:
            days = 1
        else:
            return
        if self._done_for != (settings.watch, days):
            self._done_for = (settings.watch, days)
            try:
                self._child = _start(settings, self._folder, midnight(now.wall, 1 - days))
            except OSError as error:
                log.warning("usage_not_caught_up", reason=error.strerror, fix="run `crewwatch usage`")

    def stop(self) -> None:
        if self._child:
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)


def _start(settings: Settings, folder: Path, since: float) -> "subprocess.Popen[bytes]":
    """Raises OSError."""
    watch = settings.watch
    roots = [os.fsencode(root) for root in watch.roots]
    request = CatchUpRequest(os.fsencode(folder), roots, watch.discover, watch.sources, settings.prices, since)
    # A pipe could fill up, and hold the daemon until the program has started.
    with open(os.memfd_create("request"), "w+b") as given:
        given.write(msgspec.json.encode(request))
        given.seek(0)
        argv = [sys.executable, "-P", "-m", "crewwatch.usage.reading"]
        return subprocess.Popen(argv, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
