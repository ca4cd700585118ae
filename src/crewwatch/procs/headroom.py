"""How much memory and disk the host has left."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import psutil

from crewwatch.core.model.facts import HostSample, Pool, Proc, Writer
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage
from crewwatch.core.text import label
from crewwatch.procs.cgroups import MemoryGroup, counter, memory_group
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import descriptor_links, read_once, read_stat
from crewwatch.procs.view import ProcessView
from crewwatch.system import fs

# A file system is watched, and its writer named, for this long after the last heavy write.
_AFTER_WRITING = 300.0
_LEAST_WRITTEN = 1_000_000  # between two looks at a process
_MAX_WRITERS = 5
_MAX_FOLDERS = 8  # of one writer


class _LastCounts(NamedTuple):
    cpu_seconds: float
    written: int


class Writers:
    """Where the processes of runs write a lot, so that those file systems are watched and the writer can be named."""

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._seen: dict[tuple[int, int], _LastCounts] = {}  # by pid and start time

    def look(self, runs: Iterable[Run]) -> Iterator[tuple[str, Writer]]:
        """The folders that have been written to heavily since the last look, the heaviest writer's last."""
        before = self._seen
        self._seen = {}
        heavy: dict[Writer, int] = {}
        for run in runs:
            for pid, owner in run.processes.owners.items():
                proc = run.tree_of(owner).procs[pid]
                written = self._newly_written(proc, before.get((pid, proc.start)))
                if written >= _LEAST_WRITTEN:
                    heavy[Writer(run.name, owner, pid, proc.name)] = written
        for writer in sorted(heavy, key=heavy.__getitem__)[-_MAX_WRITERS:]:
            for folder in self._folders_of(writer.pid):
                yield folder, writer

    def _newly_written(self, proc: Proc, before: _LastCounts | None) -> int:
        # Writing takes CPU time, so a process that has used none need not be asked.
        if before is not None and before.cpu_seconds == proc.own:
            self._seen[proc.pid, proc.start] = before
            return 0
        written = counter(read_once(f"{self._proc}/{proc.pid}/io", 256), "wchar:") or 0
        self._seen[proc.pid, proc.start] = _LastCounts(proc.own, written)
        if before is None:
            return 0 if proc.old else written
        return written - before.written

    def _folders_of(self, pid: int) -> list[str]:
        """The folders of the files that it has open for writing."""
        process = read_stat(self._proc, pid)
        if process is None:
            return []
        folders = {
            os.path.dirname(link)
            for number, link in descriptor_links(self._proc, pid).items()
            if _is_stored(link) and _is_for_writing(f"{self._proc}/{pid}/fd/{number}")
        }
        view = ProcessView(self._proc, pid, process)
        return [ours for folder in sorted(folders)[:_MAX_FOLDERS] if (ours := view.reachable(folder))]


def _is_stored(link: str) -> bool:
    """Whether a descriptor points to a file that takes up space on a file system."""
    if link.startswith("/dev/shm/"):
        return True
    return link.startswith("/") and not link.startswith(("/dev/", "/proc/", "/sys/", "/memfd:"))


def _is_for_writing(descriptor: str) -> bool:
    """The link's own permissions show how the file was opened."""
    try:
        return bool(os.lstat(descriptor).st_mode & stat.S_IWUSR)
    except OSError:
        return False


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
