"""Which file systems runs depend on, and how much room each has left."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.model.facts import Pool, Proc, RunKey, Writer
from crewwatch.core.model.run import Run
from crewwatch.core.text import label
from crewwatch.procs.cgroups import counter
from crewwatch.procs.stat import descriptor_links, read_once, read_stat
from crewwatch.procs.view import ProcessView
from crewwatch.system import fs

# A file system is watched, and its writer named, for this long after a run last wrote much there or needed it.
_AFTER_USE = 300.0
_LEAST_WRITTEN = 1_000_000  # between two looks at a process
_MAX_WRITERS = 5
_MAX_FOLDERS = 8  # of one writer, or one run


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


@dataclass(slots=True)
class _RunNeeds:
    mounts: dict[str, str] = field(default_factory=dict)  # by folder; empty where nothing can be written
    asked: set[tuple[int, int]] = field(default_factory=set)  # the pid and start time of each process looked at


class NeededMounts:
    """The file systems of each run's temporary, home and working folders. A job needs them, whoever fills them."""

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._runs: dict[RunKey, _RunNeeds] = {}

    def look(self, runs: Iterable[Run]) -> dict[str, set[str]]:
        """By mount, the roots of the runs that need it."""
        before = self._runs
        self._runs = {}
        roots = defaultdict(set)
        for run in runs:
            needs = self._runs[run.key] = before.get(run.key) or _RunNeeds()
            asked = set()
            for pid, owner in run.processes.owners.items():
                proc = run.tree_of(owner).procs[pid]
                asked.add((pid, proc.start))
                if (pid, proc.start) not in needs.asked:
                    self._ask(proc, needs.mounts)
            needs.asked = asked
            for mount in filter(None, needs.mounts.values()):
                roots[mount].add(run.key.root)
        return roots

    def _ask(self, proc: Proc, mounts: dict[str, str]) -> None:
        """A command may have a temporary folder of its own. Only the agent is asked for the other two."""
        process = read_stat(self._proc, proc.pid) if len(mounts) < _MAX_FOLDERS else None
        if process is None:
            return
        view = ProcessView(self._proc, proc.pid, process)
        folders = [view.variable("TMPDIR")]
        if proc.role != "child":
            folders = [folders[0] or "/tmp", view.home, view.cwd]
        for folder in folders:
            if folder and folder.startswith("/") and folder not in mounts:
                mounts[folder] = _writable_mount(view, folder)


def _writable_mount(view: ProcessView, folder: str) -> str:
    """Empty for a read-only one, which often has no room. The process is asked, as our own view may be read-only."""
    try:
        ours = view.reachable(folder)
        if ours is None or fs.call(ours, os.statvfs, f"{view.folder}/root{folder}").f_flag & os.ST_RDONLY:
            return ""
    except OSError:
        return ""
    return _mount_of(ours)


class Disks:
    def __init__(self, proc: str) -> None:
        self._mounts: dict[str, str] = {}  # by root
        self._writers = Writers(proc)
        self._needed = NeededMounts(proc)
        self._written: dict[str, _LastWrite] = {}  # by mount
        self._used_t: dict[str, float] = {}  # by mount, when a run last needed it or wrote much there

    def sample(self, roots: Iterable[str], runs: Sequence[Run], t: float) -> tuple[Pool, ...]:
        """The file systems that hold these roots, and those that these runs need or write to."""
        held = self._roots_by_mount(roots)
        needed = self._needed.look(runs)
        self._note_use(needed, runs, t)
        pools: list[Pool] = []
        for mount in sorted(held) + sorted(self._used_t.keys() - held.keys(), key=_host_paths_first):
            pool = _measure(mount)
            if pool is None:
                continue
            writer = self._written[mount].writer if mount in self._written else None
            needed_by = tuple(sorted(needed.get(mount, ())))
            if mount not in held and pool.is_low:
                # Runs fail on a full file system, which must still be watched until it has room again.
                self._used_t[mount] = t
                if writer:
                    self._written[mount] = _LastWrite(writer, t)
            twin = next((place for place, other in enumerate(pools) if _is_same_disk(pool, other)), None)
            if twin is None or mount in held:
                pools.append(replace(pool, roots=tuple(held.get(mount, ())), writer=writer, needed_by=needed_by))
            else:
                other = pools[twin]
                pools[twin] = replace(other, writer=other.writer or writer, needed_by=other.needed_by + needed_by)
        return tuple(pools)

    def _roots_by_mount(self, roots: Iterable[str]) -> dict[str, list[str]]:
        self._mounts = {root: self._mounts.get(root) or _mount_of(root) for root in roots}
        held = defaultdict(list)
        for root, mount in sorted(self._mounts.items()):
            if mount:
                held[mount].append(root)
        return held

    def _note_use(self, needed: Iterable[str], runs: Iterable[Run], t: float) -> None:
        self._written = {mount: last for mount, last in self._written.items() if t - last.t < _AFTER_USE}
        self._used_t = {mount: used_t for mount, used_t in self._used_t.items() if t - used_t < _AFTER_USE}
        self._used_t.update(dict.fromkeys(needed, t))
        for folder, writer in self._writers.look(runs):
            if mount := _mount_of(folder):
                self._written[mount] = _LastWrite(writer, t)
                self._used_t[mount] = t


def _host_paths_first(mount: str) -> tuple[bool, str]:
    return fs.is_through_root(mount), mount


def _measure(mount: str) -> Pool | None:
    """None if it does not answer, or stores nothing."""
    try:
        space = fs.call(mount, os.statvfs, mount)
    except OSError:
        return None
    if not space.f_blocks:
        return None
    name = label(mount, 300)
    # Every sample is stored, and nearly all file systems have inodes to spare.
    inodes = Pool(name, space.f_favail, space.f_files) if space.f_favail < space.f_files / 2 else None
    return Pool(name, space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize, inodes=inodes)


def _is_same_disk(pool: Pool, other: Pool) -> bool:
    """Containers' overlays and btrfs subvolumes are separate mounts that report the figures of one disk."""
    is_as_free = abs(pool.free - other.free) <= pool.total / 1000
    return pool.total == other.total and is_as_free and (pool.inodes is None) == (other.inodes is None)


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
