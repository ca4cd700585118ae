"""How much memory and disk the host has left."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import psutil

from crewwatch.core.model.facts import HostSample, Pool, Writer
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage
from crewwatch.core.text import label
from crewwatch.procs.cgroups import MemoryGroup, memory_group
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_once
from crewwatch.procs.writers import Writers
from crewwatch.system import fs

# A file system is watched, and its writer named, for this long after the last heavy write.
_AFTER_WRITING = 300.0


class _LastWrite(NamedTuple):
    writer: Writer
    t: float


class Headroom:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._mounts: dict[str, str] = {}  # by root
        self._writers = Writers(kernel.proc)
        self._written: dict[str, _LastWrite] = {}  # by mount

    def sample(self, roots: Iterable[str], runs: Sequence[Run], t: float) -> HostSample:
        """For the file systems that hold these roots or that these runs write to, and the cgroups that limit them."""
        memory = psutil.virtual_memory()
        swap = psutil.swap_memory()
        host = Pool("The host", memory.available + swap.free, memory.total + swap.total)
        working = [run for run in runs if run.stage is not Stage.IDLE]
        self._note_writers(working, t)
        return HostSample((host, *self._limited(working, memory.total)), tuple(self._disks(roots, t)))

    def _note_writers(self, runs: Iterable[Run], t: float) -> None:
        self._written = {mount: last for mount, last in self._written.items() if t - last.t < _AFTER_WRITING}
        for folder, writer in self._writers.look(runs):
            if mount := _mount_of(folder):
                self._written[mount] = _LastWrite(writer, t)

    def _disks(self, roots: Iterable[str], t: float) -> Iterator[Pool]:
        self._mounts = {root: self._mounts.get(root) or _mount_of(root) for root in roots}
        held = defaultdict(list)
        for root, mount in sorted(self._mounts.items()):
            if mount:
                held[mount].append(root)
        for mount in sorted(held.keys() | self._written.keys()):
            try:
                space = fs.call(mount, os.statvfs, mount)
            except OSError:
                continue
            if not space.f_blocks:
                continue
            total = space.f_blocks * space.f_frsize
            free = space.f_bavail * space.f_frsize
            if space.f_files and not space.f_favail:
                free = 0  # with no inode left, no file can be made however many bytes are free
            writer = self._written[mount].writer if mount in self._written else None
            if writer and mount not in held and free < total / 100:
                # Writing stops on a full file system, which must be watched until it has room again.
                self._written[mount] = _LastWrite(writer, t)
            yield Pool(label(mount, 300), free, total, tuple(held[mount]), writer)

    def _limited(self, runs: Iterable[Run], total: int) -> Iterator[Pool]:
        pids = [max(run.processes.owners) for run in runs if run.processes.owners]
        groups: set[MemoryGroup] = set()
        for listing in {read_once(f"{self._kernel.proc}/{pid}/cgroup", 4096) for pid in pids}:
            if group := memory_group(listing, self._kernel.cgroups):
                groups.update(group.with_parents())
        for group in sorted(groups):
            limit = group.limit()
            if limit is not None and limit < total and (used := group.used()) is not None:
                yield Pool(f"The cgroup {label(group.name, 300)}", max(0, limit - used), limit)


def _mount_of(path: str) -> str:
    """Where the file system that holds a path is mounted. Empty if it does not answer."""
    root, inside = fs.split_root(path)
    try:
        while inside != "/" and not fs.call(root + inside, _is_mount, root + inside):
            inside = os.path.dirname(inside)
    except OSError:
        return ""
    return root + inside


def _is_mount(path: str) -> bool:
    """os.path.ismount would resolve /proc/PID/root, and so compare with the host's folders."""
    try:
        return os.lstat(path).st_dev != os.lstat(f"{os.path.dirname(path)}/").st_dev
    except OSError:
        return False
