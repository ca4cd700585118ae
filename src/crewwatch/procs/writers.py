"""Where the processes of runs write a lot, so that those file systems are watched and the writer can be named."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crewwatch.core.model.facts import Proc, Writer
from crewwatch.core.model.run import Run
from crewwatch.procs.cgroups import counter
from crewwatch.procs.stat import descriptor_links, read_once, read_stat
from crewwatch.procs.view import ProcessView

_LEAST_WRITTEN = 1_000_000  # between two looks at a process
_MAX_WRITERS = 5
_MAX_FOLDERS = 8  # of one writer


class _LastCounts(NamedTuple):
    cpu_seconds: float
    written: int


class Writers:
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
