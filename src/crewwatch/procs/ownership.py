"""Which run a process belongs to. That is settled once, and survives reparenting.

- A process that a run names is its worker or leader. It leaves any run where it was only a child.
- A child belongs to its parent's task. Under a parent that serves several runs, it goes by its claim.
- A process with no owned parent goes by its claim, once its run is open.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Nested, Now, RunKey, StartedBy
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ACTIVE
from crewwatch.procs.births import Births
from crewwatch.procs.claims import Claim
from crewwatch.procs.stat import Stat
from crewwatch.procs.tracked import ProcessOwner, ProcessTable, Tracked
from crewwatch.procs.view import ProcessView

# An agent's launcher may take this long to start the real program, or to rename itself.
_YOUNG = 15.0
_MAX_YOUNG = 500


class _Newcomer(NamedTuple):
    """A young process without an owner."""

    stat: Stat
    seen_t: float
    looks: int


class _Stray(NamedTuple):
    """A claimed process that its run has not taken yet."""

    start: int
    claim: Claim
    is_worker: bool


class Ownership:
    def __init__(
        self,
        table: ProcessTable,
        births: Births,
        claim: Callable[[ProcessView], Claim | None],
        view: Callable[[int, Stat], ProcessView],
    ) -> None:
        self._table = table
        self._births = births
        self._claim = claim
        self._view = view
        self._young: dict[int, _Newcomer] = {}
        self._strays: dict[int, _Stray] = {}

    def wanted(self) -> set[RunKey]:
        return {stray.claim.key for stray in self._strays.values()}

    def waiting_workers(self, key: RunKey) -> list[int]:
        """The processes that are this run's workers by their claim, and that it has not taken yet."""
        return [pid for pid, stray in self._strays.items() if stray.is_worker and stray.claim.key == key]

    # New processes

    def may_have_newcomers(self) -> bool:
        return bool(self._young) or self._births.may_have_news()

    def find_new(self, now: Now) -> None:
        self._look_again(now.t)
        for pid in self._births.candidates(now.t):
            stat = self._table.stat(pid)
            if stat is None:
                continue
            self._births.note(pid, stat.ppid)
            if pid in self._table.tracked:
                continue
            self._strays.pop(pid, None)
            self._place(pid, stat)
            is_young = now.wall - self._view(pid, stat).started_at < _YOUNG
            if is_young and pid not in self._table.tracked and len(self._young) < _MAX_YOUNG:
                self._young[pid] = _Newcomer(stat, now.t, looks=1)

    def offer_again(self, process: Tracked) -> None:
        """An owned process has a new name, so it may have become an agent of its own."""
        if not process.is_named:
            self._place(process.pid, process.stat)
        else:
            self._claim(self._view(process.pid, process.stat))

    def _look_again(self, t: float) -> None:
        for pid, newcomer in list(self._young.items()):
            stat = None if pid in self._table.tracked else self._table.stat(pid)
            if stat is None or stat.start != newcomer.stat.start or t - newcomer.seen_t > _YOUNG:
                del self._young[pid]
                continue
            self._young[pid] = _Newcomer(stat, newcomer.seen_t, newcomer.looks + 1)
            # A process caught between fork and exec has no markers yet, so each gets a second look.
            if newcomer.looks == 1 or stat.name != newcomer.stat.name:
                self._births.note(pid, stat.ppid)
                self._place(pid, stat)

    def _place(self, pid: int, stat: Stat) -> None:
        view = self._view(pid, stat)
        # Kernel threads and zombies have no memory, and nothing for a source to read.
        claim = self._claim(view) if stat.rss else None
        is_worker = claim is not None and _is_worker(view, claim)
        process = self._table.tracked.get(pid)
        if process and not (claim and is_worker and claim.key not in process.owners):
            self._check_depth(claim, *next(iter(process.owners.items())))
            return
        inherited = self._inheritance(stat, claim, is_worker=is_worker)
        if inherited:
            self._table.own(pid, stat, *inherited)
            self._check_depth(claim, *inherited)
        elif claim:
            self._strays[pid] = _Stray(stat.start, claim, is_worker)

    def _inheritance(self, stat: Stat, claim: Claim | None, *, is_worker: bool) -> tuple[RunKey, ProcessOwner] | None:
        """The run and task that a process gets from its parent. A leader passes on nothing."""
        parent = self._table.tracked.get(stat.ppid)
        tasks = {key: owner.task for key, owner in parent.owners.items() if owner.task != LEADER} if parent else {}
        if not tasks:
            return None
        if claim and claim.key in tasks:
            return claim.key, ProcessOwner(tasks[claim.key], "child")
        key = next(iter(tasks))
        # Another run's worker, or a command of a run that shares the parent but has not named it yet.
        if claim and (is_worker or (len(tasks) > 1 and claim.key.source == key.source)):
            return None
        return key, ProcessOwner(tasks[key], "child")

    def take_strays(self, runs: Mapping[RunKey, Run]) -> None:
        for pid, stray in list(self._strays.items()):
            if pid not in self._strays:
                continue  # it was taken with its parent
            stat = self._table.stat(pid)
            if stat is None or stat.start != stray.start:
                del self._strays[pid]
            elif (run := runs.get(stray.claim.key)) and (task := stray.claim.task or _shared_task(run)):
                self.take(pid, stat, run.key, ProcessOwner(task, "worker" if stray.is_worker else "child"))
                if self._table.owner(pid, run.key):
                    self._table.news[run.key].facts += stray.claim.facts

    # Processes that a run names

    def take(self, pid: int, stat: Stat, key: RunKey, owner: ProcessOwner) -> None:
        """Give a process to a run, with everything below it."""
        if owner.role == "worker" and (parent := self._starter_of(pid, stat, key)):
            self._note_start(pid, stat, key, parent)
        self.give(pid, stat, key, owner)
        if owner.task != LEADER:
            self.take_descendants(pid, key, owner.task)
            self._check_depth(self._claim(self._view(pid, stat)), key, owner)

    def give(self, pid: int, stat: Stat, key: RunKey, owner: ProcessOwner) -> None:
        """Give a run one process. Runs that had it only as a child lose it, with what is below it."""
        process = self._table.tracked.get(pid)
        earlier = [other for other, held in process.owners.items() if held.role == "child"] if process else []
        self._table.own(pid, stat, key, owner)
        self._strays.pop(pid, None)
        for other in earlier:
            if other != key:
                self.let_go(pid, other)

    def take_descendants(self, pid: int, key: RunKey, task: str) -> None:
        """Take up the processes that were seen before their ancestor had this owner."""
        children = self._children()
        parents = [pid]
        for parent in parents:
            for child in children.pop(parent, ()):
                stat = self._table.stat(child)
                if stat is None or stat.ppid != parent:
                    continue
                if self._may_take(child, stat, key):
                    self._move(child, stat, key, ProcessOwner(task, "child"))
                    parents.append(child)
                elif process := self._table.named.get(child):
                    for other in process.owners.keys() - {key}:
                        self._note_start(child, stat, other, key)

    def let_go(self, pid: int, key: RunKey) -> None:
        """A process, and all that is still below it, is no longer this run's. Another run that has it gets the rest."""
        for member in list(self._family(pid, key)):
            self._table.disown(member, key)
        if process := self._table.tracked.get(pid):
            for other, owner in list(process.owners.items()):
                if owner.task != LEADER:
                    self.take_descendants(pid, other, owner.task)

    def _starter_of(self, pid: int, stat: Stat, key: RunKey) -> RunKey | None:
        """The other run that has a new worker as a child, or has its parent."""
        process = self._table.tracked.get(pid) or self._table.tracked.get(stat.ppid)
        if process is None or key in process.owners or (process.pid == pid and process.is_named):
            return None
        return next(iter(process.owners))

    def _note_start(self, pid: int, stat: Stat, key: RunKey, parent: RunKey) -> None:
        self._table.news[key].facts.append(StartedBy(parent, self._view(pid, stat).started_at))

    def _may_take(self, pid: int, stat: Stat, key: RunKey) -> bool:
        process = self._table.tracked.get(pid)
        if process and process.is_named:
            return False
        stray = self._strays.get(pid)
        if stray and stray.is_worker and stray.claim.key != key:
            return False
        parent = self._table.tracked.get(stat.ppid)
        sharing = [other for other, owner in parent.owners.items() if owner.role == "worker"] if parent else []
        if len(sharing) < 2:
            return True
        claim = self._claim(self._view(pid, stat))
        if claim and claim.key.source == key.source:
            return claim.key == key
        return process is None

    def _move(self, pid: int, stat: Stat, key: RunKey, owner: ProcessOwner) -> None:
        self._strays.pop(pid, None)
        if self._table.owner(pid, key) != owner:
            self._table.own(pid, stat, key, owner)
        if process := self._table.tracked.get(pid):
            for other in process.owners.keys() - {key}:
                self._table.disown(pid, other)

    def _children(self) -> dict[int, list[int]]:
        children = defaultdict(list)
        for child, parent in self._births.known.items():
            children[parent].append(child)
        return children

    def _family(self, pid: int, key: RunKey) -> Iterator[int]:
        children = defaultdict(list)
        for process in self._table.tracked.values():
            if key in process.owners and process.owners[key].role == "child":
                children[process.stat.ppid].append(process.pid)
        members = [pid]
        for member in members:
            yield member
            members += children.pop(member, ())

    def _check_depth(self, claim: Claim | None, key: RunKey, owner: ProcessOwner) -> None:
        if claim and 0 < claim.max_depth < claim.depth:
            self._table.news[key].facts.append(Nested(owner.task, claim.depth, claim.max_depth))


def _is_worker(view: ProcessView, claim: Claim) -> bool:
    if claim.facts:
        return True
    if not claim.parent:
        return False
    if not view.contained:
        return view.stat.ppid == claim.parent
    parent = view.other(view.stat.ppid)
    return parent is not None and parent.namespace == view.namespace and parent.inner_pid == claim.parent


def _shared_task(run: Run) -> str:
    """A worker that names no task serves a coalesced group: its first task is charged."""
    group = (task.id for task in run.tasks.values() if task.opaque and task.status in TASK_ACTIVE and not task.parent)
    return min(group, default="")
