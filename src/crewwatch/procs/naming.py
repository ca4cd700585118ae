"""Matching the pids that a run names, as its leader and workers, with processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from crewwatch.core.model.constants import GRACE, LEADER
from crewwatch.core.model.facts import Located, Now, RunKey
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ENDED
from crewwatch.procs.claims import ProcessTraits
from crewwatch.procs.locate import Locator, Missing
from crewwatch.procs.ownership import Ownership
from crewwatch.procs.tracked import ProcessOwner, ProcessTable
from crewwatch.procs.view import ProcessView
from crewwatch.system import fs

_RETRY_UNCERTAIN = 2.0


class _Name(NamedTuple):
    pid: int  # as the run gives it
    owner: ProcessOwner
    at: float  # when the run last gave it


class _Miss(NamedTuple):
    why: Missing
    named_at: float
    t: float


@dataclass(slots=True)
class _Names:
    """What became of one run's pids. Both are by the pid as the run gives it."""

    found: dict[int, int] = field(default_factory=dict)
    missed: dict[int, _Miss] = field(default_factory=dict)


class Naming:
    def __init__(
        self, table: ProcessTable, ownership: Ownership, locator: Locator, view: Callable[[int], ProcessView | None]
    ) -> None:
        self._table = table
        self._ownership = ownership
        self._locator = locator
        self._view = view
        self._runs: dict[RunKey, _Names] = {}

    def restore(self, run: Run) -> None:
        """Remember which processes a run's pids meant before a restart."""
        named_as = {place.pid: place.named for place in run.processes.places.values()}
        found = {named_as.get(pid, pid): pid for pid in run.processes.owners}
        self._runs[run.key] = _Names(found)

    def forget(self, key: RunKey) -> None:
        self._runs.pop(key, None)

    def update(self, run: Run, traits: ProcessTraits, now: Now) -> None:
        names = self._runs[run.key]
        if traits.outlives_runs:
            self._let_go_of_finished(run, names)
        elif self._all_are_held(run, names):
            return
        for name in _names_of(run, traits):
            pid = names.found.get(name.pid)
            held = self._table.owner(pid, run.key) if pid else None
            if held and (held == name.owner or held.role == "worker"):
                continue
            if pid and not held and pid in self._table.news[run.key].gone:
                del names.found[name.pid]
                names.missed[name.pid] = _Miss(Missing.GONE, name.at, now.t)
            elif self._is_due(names.missed.get(name.pid), name, now):
                self._find(run, traits, name, now)

    def leader_alive(self, run: Run) -> bool | None:
        leader = run.current_leader
        if leader is None:
            return None
        names = self._runs[run.key]
        if miss := names.missed.get(leader.pid):
            return None if _is_in_doubt(miss, run) else False
        process = self._table.tracked.get(names.found.get(leader.pid, 0))
        return process is not None and run.key in process.owners and not process.stat.zombie

    def _all_are_held(self, run: Run, names: _Names) -> bool:
        """A quick check for the usual case, in which the leader and every worker have been found."""
        for name in run.active:
            worker = run.tasks[name].worker
            if worker and worker.pid and worker.exited_at is None:
                held = self._table.owner(names.found.get(worker.pid, 0), run.key)
                if held is None or held.role != "worker":
                    return False
        leader = run.leader.named
        if leader is None:
            return True
        held = self._table.owner(names.found.get(leader.pid, 0), run.key)
        return held is not None and held.role != "child"

    @staticmethod
    def _is_due(miss: _Miss | None, name: _Name, now: Now) -> bool:
        if miss is None or miss.named_at != name.at:
            return True
        return miss.why is Missing.UNCERTAIN and now.t - miss.t >= _RETRY_UNCERTAIN

    def _find(self, run: Run, traits: ProcessTraits, name: _Name, now: Now) -> None:
        names = self._runs[run.key]
        if not traits.names_own_pids:
            result = self._locator.on_host(name.pid, name.at)
        elif member := self._member(run, name):
            result = self._locator.beside(member, name.pid, name.at)
        else:
            result = self._locator.anywhere(run, name.pid, name.at)
        if isinstance(result, Missing):
            before = names.missed.get(name.pid)
            still_nowhere = before is not None and before.why is result is Missing.NOWHERE
            names.found.pop(name.pid, None)
            names.missed[name.pid] = _Miss(result, name.at, before.t if before and still_nowhere else now.t)
            return
        names.missed.pop(name.pid, None)
        names.found[name.pid] = result.pid
        if result.contained or name.pid in run.processes.places:
            self._table.news[run.key].facts.append(Located(name.pid, result.pid, result.contained, result.container))
        view = self._view(result.pid)
        if view and view.unit and view.unit != run.processes.unit:
            self._table.news[run.key].facts.append(view.unit)
        held = self._table.owner(result.pid, run.key)
        if held is None or held.role != "worker" or held.task not in run.active:
            self._ownership.take(result.pid, result.stat, run.key, name.owner)

    def _member(self, run: Run, name: _Name) -> ProcessView | None:
        """A process that is in the same namespace as the one that is named."""
        root, _ = fs.split_root(run.key.root)
        pids = [int(root.split("/")[2])] if root else []
        leader = run.current_leader
        if name.owner.role == "worker" and leader:
            pids.append(self._runs[run.key].found.get(leader.pid, 0))
        pids += self._ownership.waiting_workers(run.key)
        # After a resume, the workers that are left may be in the container of an earlier life.
        if run.life == 1:
            pids += [pid for pid, process in self._table.named.items() if run.key in process.owners]
        views = (self._view(pid) for pid in pids if pid)
        return next((view for view in views if view and not view.stat.zombie), None)

    def _let_go_of_finished(self, run: Run, names: _Names) -> None:
        """A worker that the run says has left, and that lives on, has turned to other work."""
        for task in run.tasks.values():
            for worker in task.workers.values():
                if worker.exited_at is None or worker.pid not in names.found:
                    continue
                pid = names.found[worker.pid]
                if self._table.owner(pid, run.key) != ProcessOwner(task.id, "worker"):
                    continue
                view = self._view(pid)
                if view and view.again():
                    del names.found[worker.pid]
                    self._ownership.let_go(pid, run.key)


def _names_of(run: Run, traits: ProcessTraits) -> Iterator[_Name]:
    """The leader comes first, since it shows which namespace the workers are in."""
    if traits.outlives_runs:
        tasks = [task for task in run.tasks.values() if task.status not in TASK_ENDED]
    else:
        tasks = [run.tasks[name] for name in run.active]
    workers = [
        _Name(task.worker.pid, ProcessOwner(task.id, "worker"), task.worker.named_at)
        for task in tasks
        if task.worker and task.worker.pid and task.worker.exited_at is None
    ]
    leader = run.current_leader
    if leader and all(worker.pid != leader.pid for worker in workers):
        yield _Name(leader.pid, ProcessOwner(LEADER, "leader"), leader.at)
    yield from workers


def _is_in_doubt(miss: _Miss, run: Run) -> bool:
    """A run that goes on writing after its leader was missed is led from somewhere that we cannot see."""
    if miss.why is not Missing.NOWHERE:
        return miss.why is Missing.UNCERTAIN
    written_t = max([run.log.last_t, *(run.tasks[name].activity.progress_t for name in run.active)])
    return written_t > miss.t + GRACE
