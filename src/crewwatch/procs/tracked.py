"""The processes that runs own, with their latest figures, and what each run has yet to be told."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from crewwatch.core.model.facts import Fact, Role, RunKey
from crewwatch.procs.stat import ProcFile, Stat, cpu_clock, parse_stat, read_stat

_MAX_TRACKED = 20_000
# The kernel can take memory from a process that does not run, so it is read again after this many skips.
_MOST_SKIPS = 9


class ProcessOwner(NamedTuple):
    task: str  # or LEADER
    role: Role


@dataclass(slots=True)
class Tracked:
    pid: int
    file: ProcFile
    stat: Stat
    raw: bytes = b""
    cpu_ns: int | None = None  # its CPU clock when it was last read; None if that is unknown
    skips: int = 0  # since then
    owners: dict[RunKey, ProcessOwner] = field(default_factory=dict)  # oldest first
    # A parent's `reaped` comes to include children that another run was charged for.
    foreign_due: float = 0.0  # CPU seconds of such children that it does not show yet
    foreign: float = 0.0  # those that it does

    @property
    def is_named(self) -> bool:
        """Whether it is some run's worker or leader."""
        return any(owner.role != "child" for owner in self.owners.values())


@dataclass(slots=True)
class RunNews:
    """What a run has not been told."""

    changed: dict[int, None] = field(default_factory=dict)  # pids, in order
    gone: list[int] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    joined: bool = False  # whether a process became the run's


class StatChange(NamedTuple):
    process: Tracked
    before: Stat


class ProcessTable:
    """A process is its pid and start time. Its file is held open, so a reused pid is never mistaken for it."""

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self.tracked: dict[int, Tracked] = {}  # parents before their children
        self.named: dict[int, Tracked] = {}  # the workers and leaders among them
        self.news: dict[RunKey, RunNews] = defaultdict(RunNews)

    def stat(self, pid: int) -> Stat | None:
        if process := self.tracked.get(pid):
            return process.stat
        return read_stat(self._proc, pid)

    def owner(self, pid: int, key: RunKey) -> ProcessOwner | None:
        process = self.tracked.get(pid)
        return process.owners.get(key) if process else None

    def own(self, pid: int, stat: Stat, key: RunKey, owner: ProcessOwner) -> None:
        process = self.tracked.get(pid)
        if process is None:
            if len(self.tracked) >= _MAX_TRACKED:
                return
            process = self.tracked[pid] = Tracked(pid, ProcFile(f"{self._proc}/{pid}/stat"), stat)
        if process.owners.get(key, owner).task != owner.task:
            self.news[key].gone.append(pid)
        process.owners[key] = owner
        self._owners_changed(process)

    def disown(self, pid: int, key: RunKey) -> None:
        process = self.tracked[pid]
        del process.owners[key]
        self.news[key].changed.pop(pid, None)
        self.news[key].gone.append(pid)
        self._owners_changed(process)

    def forget(self, key: RunKey) -> None:
        for pid in [pid for pid, process in self.tracked.items() if key in process.owners]:
            self.disown(pid, key)
        self.news.pop(key, None)

    def refresh(self, resting: set[RunKey]) -> tuple[list[StatChange], list[Tracked]]:
        """Read every process that has an owner outside `resting`. Returns those that changed, and those that are gone.

        Parents are read first, so a child's CPU time is never seen both in it and in its parent.
        """
        changes = []
        gone = []
        read_all = False
        for process in self.tracked.values():
            if resting and resting.issuperset(process.owners):
                continue
            # A process that has not run is as it was, and its clock costs far less to read than its file.
            cpu_ns = cpu_clock(self._proc, process.pid)
            if cpu_ns is not None and cpu_ns == process.cpu_ns and process.skips < _MOST_SKIPS and not read_all:
                process.skips += 1
                continue
            raw = process.file.read()
            process.cpu_ns = cpu_ns
            process.skips = 0
            if raw and raw == process.raw:
                continue
            stat = parse_stat(raw)
            if stat is None or stat.zombie:
                read_all = True  # its children have a new parent
            if stat is None or stat.start != process.stat.start:
                gone.append(process)
                continue
            process.raw = raw
            if stat != process.stat:
                changes.append(StatChange(process, process.stat))
                process.stat = stat
                for key in process.owners:
                    self.news[key].changed[process.pid] = None
        self._discount_foreign_cpu(changes, gone)
        return changes, gone

    def remove(self, process: Tracked) -> None:
        for key in list(process.owners):
            self.disown(process.pid, key)

    def _discount_foreign_cpu(self, changes: list[StatChange], gone: list[Tracked]) -> None:
        parents = {process.pid: process.stat.ppid for process in gone}
        for process in gone:
            ancestor = process.stat.ppid
            for _ in gone:
                if ancestor not in parents:
                    break
                ancestor = parents[ancestor]
            if heir := self.tracked.get(ancestor):
                if heir.owners.keys() & process.owners.keys():
                    heir.foreign_due += process.foreign + process.foreign_due
                else:
                    heir.foreign_due += process.stat.own + process.stat.reaped
        for process, before in changes:
            if process.foreign_due:
                shown = min(process.foreign_due, process.stat.reaped - before.reaped)
                process.foreign_due -= shown
                process.foreign += shown

    def _owners_changed(self, process: Tracked) -> None:
        # Which owner is charged may have changed too, so all of them hear of it.
        for key in process.owners:
            self.news[key].changed[process.pid] = None
            self.news[key].joined = True
        if process.is_named:
            self.named[process.pid] = process
        else:
            self.named.pop(process.pid, None)
        if not process.owners:
            process.file.close()
            del self.tracked[process.pid]
