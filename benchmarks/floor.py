"""The least that any Python daemon could spend on the busy host: the same wake-ups and system calls, and no more.

It decodes nothing, judges nothing, and has no store or broker. Run as `python -m benchmarks.floor ROOT PID...`.
"""

import asyncio
import contextlib
import itertools
import os
import sys
from pathlib import Path

import uvloop

from crewwatch.daemon.pacing import CHECK_EVERY
from crewwatch.procs.stat import cpu_clock
from crewwatch.sources.io.files import read_whole
from crewwatch.system.inotify import Inotify
from crewwatch.system.watching import Urgency


class Floor:
    def __init__(self, root, pids):
        self.inotify = Inotify()
        self.changed = set()
        self.runs = sorted(root.glob("state/runs/*"))
        self.logs = {str(path): os.open(path, os.O_RDONLY) for path in root.glob("state/runs/*/agents/*/events.jsonl")}
        self.pids = list(map(int, pids))
        self.stats = itertools.cycle([os.open(f"/proc/{pid}/stat", os.O_RDONLY) for pid in pids])
        names = ("", "manifest.json", "tasks.json", "heartbeat.json", "async.pid", "events.jsonl")
        self.swept = [str(run / name) for run in self.runs for name in names]
        self.listed = [str(run / "agents") for run in self.runs]
        for folder in (*map(str, self.runs), *map(os.path.dirname, self.logs)):
            self.inotify.watch(folder, lambda name, folder=folder: self.note(f"{folder}/{name}"))

    def note(self, path):
        self.changed.add(path)
        return Urgency.NONE

    def read(self, path):
        if path in self.logs:
            os.lstat(path)
            os.pread(self.logs[path], 256, 0)
            os.read(self.logs[path], 65536)
        elif path.endswith("/tasks.json"):
            read_whole(path, 2**20)

    def tick(self):
        self.inotify.drain()
        for path in self.changed:
            self.read(path)
        self.changed.clear()
        for path in self.swept:
            with contextlib.suppress(FileNotFoundError):
                os.lstat(path)
        for folder in self.listed:
            os.listdir(folder)
        for pid in self.pids:
            cpu_clock("/proc", pid)
        # The processes sleep, so each is read at every tenth tick.
        for handle in itertools.islice(self.stats, len(self.pids) // 10):
            os.pread(handle, 1024, 0)

    async def take_events(self):
        while True:
            await asyncio.sleep(CHECK_EVERY)
            self.inotify.drain()

    async def take_ticks(self):
        while True:
            await asyncio.sleep(1)
            self.tick()

    async def run(self):
        await asyncio.gather(self.take_events(), self.take_ticks())


if __name__ == "__main__":
    uvloop.run(Floor(Path(sys.argv[1]), sys.argv[2:]).run())
