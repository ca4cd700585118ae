"""Counting what was used while no daemon was watching.

Another process reads the files and writes the usage store, so that a long history costs the daemon no time or memory.
"""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from crewwatch.config import Settings
from crewwatch.sources.prices import Price


class Request(msgspec.Struct):
    """Paths are bytes, since they need not be UTF-8."""

    folder: bytes
    roots: list[bytes]
    discover: bool
    sources: tuple[str, ...]
    prices: dict[str, Price]
    since: float


def start(settings: Settings, folder: Path, since: float) -> "subprocess.Popen[bytes]":
    """Raises OSError."""
    watch = settings.watch
    roots = [os.fsencode(root) for root in watch.roots]
    request = Request(os.fsencode(folder), roots, watch.discover, watch.sources, settings.prices, since)
    # A pipe could fill up, and hold the daemon until the program has started.
    with open(os.memfd_create("request"), "w+b") as given:
        given.write(msgspec.json.encode(request))
        given.seek(0)
        argv = [sys.executable, "-P", "-m", "crewwatch.usage.reading"]
        return subprocess.Popen(argv, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
