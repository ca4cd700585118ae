"""Finding the process that a run's files mean by a pid. Files give pids as their writer sees them."""

import os
from collections.abc import Callable
from enum import Enum, auto

from crewwatch.core.model.run import Run
from crewwatch.procs import paths
from crewwatch.procs.births import Births
from crewwatch.procs.view import ProcessView

# A process that began this long after a file named its pid is another process.
_START_SLACK = 30.0


class Missing(Enum):
    GONE = auto()  # its namespace is known, and it is not there
    NOWHERE = auto()  # it is in no namespace that we can see
    UNCERTAIN = auto()  # it may be one of several, or is hidden from us


class Locator:
    def __init__(self, births: Births, view: Callable[[int], ProcessView | None]) -> None:
        self._births = births
        self._view = view

    def on_host(self, pid: int, named_at: float) -> ProcessView | Missing:
        """For a pid that is already as the daemon sees it."""
        view = self._view(pid)
        return view if view and view.started_at <= named_at + _START_SLACK else Missing.GONE

    def beside(self, member: ProcessView, pid: int, named_at: float) -> ProcessView | Missing:
        """For a run that is known to be in the namespace of `member`."""
        if member.contained and member.namespace is None:
            return Missing.UNCERTAIN
        outer = member.outer_pid(pid)
        return Missing.GONE if outer is None else self.on_host(outer, named_at)

    def anywhere(self, run: Run, pid: int, named_at: float) -> ProcessView | Missing:
        """For a run whose namespace is not known. Where several processes have the pid, their folders decide."""
        on_host = self.on_host(pid, named_at)
        candidates = []
        if isinstance(on_host, ProcessView) and not on_host.contained and not on_host.stat.kernel_thread:
            if _works_in(on_host, run):
                return on_host
            if not run.processes.was_contained(pid):
                candidates.append(on_host)
        for outer in self._births.in_containers(pid):
            view = self.on_host(outer, named_at)
            if isinstance(view, ProcessView) and view.inner_pid == pid and _may_see(view, run):
                candidates.append(view)
        at_work = [view for view in candidates if _works_in(view, run)]
        if len(at_work) == 1:
            return at_work[0]
        if not candidates:
            return Missing.GONE if run.processes.was_contained(pid) else Missing.NOWHERE
        # Every namespace has a pid 1, and a container whose files are hidden may have nothing to do with the run.
        only = candidates[0]
        if len(candidates) > 1 or pid == 1 or (only.contained and not only.cwd):
            return Missing.UNCERTAIN
        return only


def _works_in(view: ProcessView, run: Run) -> bool:
    """Whether its working folder is in the run's project, or holds the run's files."""
    cwd = view.reachable(view.cwd) if view.cwd not in {"", "/"} else None
    if cwd is None:
        return False
    project = run.info.folder or os.path.dirname(run.key.root)
    return _is_within(cwd, project) or _is_within(run.key.root, cwd)


def _is_within(path: str, folder: str) -> bool:
    """pathlib would intern every name, and with time double Python's table of those, which takes 1 MB."""
    return f"{os.path.normpath(path)}/".startswith(f"{os.path.normpath(folder).rstrip('/')}/")


def _may_see(view: ProcessView, run: Run) -> bool:
    """Whether a process in a container has the run's files at all. If its files are hidden from us, it may."""
    if not view.cwd:
        return True
    return paths.is_mounted_in(view.folder, run.key.root)
