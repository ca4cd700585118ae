"""Where a process's memory is accounted, under either version of cgroups."""

import os
from typing import NamedTuple

from crewwatch.procs.stat import read_once


class _ControlFiles(NamedTuple):
    limit: str
    usage: str
    events: str
    cache: tuple[str, ...]  # the lines of memory.stat that the kernel can take back


_V2 = _ControlFiles(
    "memory.max", "memory.current", "memory.events", ("inactive_file", "active_file", "slab_reclaimable")
)
_V1 = _ControlFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", ("total_inactive_file", "total_active_file")
)


class MemoryGroup(NamedTuple):
    mount: str
    name: str  # such as /user.slice/agents.scope
    files: _ControlFiles

    def with_parents(self) -> list["MemoryGroup"]:
        groups = [self]
        while (parent := os.path.dirname(groups[-1].name)) != groups[-1].name:
            groups.append(MemoryGroup(self.mount, parent, self.files))
        return groups

    def limit(self) -> int | None:
        """None if it has no limit."""
        text = self._read(self.files.limit).strip()
        return int(text) if text.isdigit() else None

    def used(self) -> int | None:
        """Without the caches of pages and of file names. Version 1 does not report the second."""
        text = self._read(self.files.usage).strip()
        if not text.isdigit():
            return None
        statistics = self._read("memory.stat")
        return int(text) - sum(counter(statistics, name) or 0 for name in self.files.cache)

    def oom_kills(self) -> int | None:
        return counter(self._read(self.files.events), "oom_kill")

    def _read(self, name: str) -> bytes:
        try:
            return read_once(f"{self.mount}{self.name}/{name}", 8192)
        except OSError:
            return b""  # a cgroup that is removed in mid-read gives ENODEV


def memory_group(listing: bytes, mount: str) -> MemoryGroup | None:
    """The group that a /proc/PID/cgroup file names. None if it lies outside the cgroups that we can see."""
    group = None
    for line in os.fsdecode(listing).splitlines():
        _, controllers, name = line.split(":", 2)
        if ".." in name.split("/"):
            continue
        if "memory" in controllers.split(","):
            return MemoryGroup(f"{mount}/memory", name, _V1)
        if not controllers:
            group = MemoryGroup(mount, name, _V2)
    return group


def counter(text: bytes, name: str) -> int | None:
    """The number on the line that begins with `name`."""
    _, found, rest = (b"\n" + text).partition(b"\n%s " % name.encode())
    return int(rest.split(None, 1)[0]) if found else None
