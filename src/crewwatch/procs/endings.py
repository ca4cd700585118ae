"""Turning the end of a worker or leader into a fact for each run that had it."""

from typing import NamedTuple

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, ProcessEnded
from crewwatch.procs.cgroups import MemoryGroup, counter, memory_group
from crewwatch.procs.exits import Ending, Exits
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_once
from crewwatch.procs.tracked import ProcessTable, Tracked

_POLL_EVERY = 0.5  # where there are no pidfds
# A launcher exits with 137 when the program that it started is killed.
_MAYBE_SIGKILL = (Ending(signal="SIGKILL"), Ending(code=137), Ending())
# The counter rises when the signal is sent, and a large process takes a while to die.
_TIME_TO_DIE = 10.0
_READ_EVERY = 3.0


class GroupCount(NamedTuple):
    """A process's cgroup, and its count of OOM kills at an earlier time."""

    group: MemoryGroup
    kills: int


class OomCounters:
    """Whether the kernel's OOM killer ended a process. Its counters name no victim, so the answer is only likely."""

    def __init__(self, proc: str, cgroups: str) -> None:
        self._proc = proc
        self._cgroups = cgroups
        self._kills: int | None = None
        self._read_t = NEVER
        self._rose_t = NEVER

    def read(self, t: float) -> None:
        """Call this regularly while processes are watched, so that a rise has a time."""
        if t - self._read_t >= _READ_EVERY:
            self._read_now(t)

    def _read_now(self, t: float) -> None:
        kills = counter(read_once(f"{self._proc}/vmstat", 2**14), "oom_kill")
        is_recent = t - self._read_t <= _TIME_TO_DIE
        if kills is not None and self._kills is not None and kills > self._kills and is_recent:
            self._rose_t = t
        self._kills = kills
        self._read_t = t

    def group_count(self, pid: int) -> GroupCount | None:
        group = memory_group(read_once(f"{self._proc}/{pid}/cgroup", 8192), self._cgroups)
        if group is None or (kills := group.oom_kills()) is None:
            return None
        return GroupCount(group, kills)

    def explain_kill(self, before: GroupCount | None, t: float) -> bool | None:
        """Whether a process that just died of SIGKILL was probably the OOM killer's victim. None if we cannot tell."""
        has_baseline = t - self._read_t <= _TIME_TO_DIE
        self._read_now(t)
        # The host's counter also rises for kills in other cgroups. A removed cgroup has no counter.
        if before and before.group.oom_kills() == before.kills:
            return False
        if self._kills is None or not has_baseline:
            return None
        return t - self._rose_t <= _TIME_TO_DIE


class _Watched(NamedTuple):
    process: Tracked
    oom_before: GroupCount | None
    has_ended: bool = False


class ProcessEndings:
    def __init__(self, kernel: Kernel, table: ProcessTable) -> None:
        self._table = table
        self._exits = Exits(kernel.proc)
        self._oom = OomCounters(kernel.proc, kernel.cgroups)
        self._watched: dict[int, _Watched] = {}
        self._polled_t = NEVER

    def fileno(self) -> int:
        return self._exits.fileno()

    def follow_table(self, t: float) -> list[int]:
        """Watch exactly the workers and leaders. Returns the pids that are no longer watched."""
        named = self._table.named
        dropped = [pid for pid, watched in self._watched.items() if named.get(pid) is not watched.process]
        for pid in dropped:
            del self._watched[pid]
            self._exits.unwatch(pid)
        for pid in named.keys() - self._watched.keys():
            self._watched[pid] = _Watched(named[pid], self._oom.group_count(pid))
            self._exits.watch(pid, named[pid].stat.start)
        if self._watched:
            self._oom.read(t)
        return dropped

    def check(self, now: Now) -> list[Tracked]:
        """Report the processes that have ended, and return them."""
        pids = self._exits.ended()
        if now.t - self._polled_t >= _POLL_EVERY:
            self._polled_t = now.t
            pids += self._exits.ended_without_pidfd()
        ended = [self._watched[pid].process for pid in pids]
        for process in ended:
            self.report(process, now)
        return ended

    def report(self, process: Tracked, now: Now) -> None:
        """For a process that is gone or a zombie. Only the first report counts."""
        watched = self._watched.get(process.pid)
        if watched is None or watched.has_ended:
            return
        self._watched[process.pid] = watched._replace(has_ended=True)
        ending = self._exits.take(process.pid)
        oom = None
        if ending in _MAYBE_SIGKILL:
            oom = self._oom.explain_kill(watched.oom_before, now.t)
        for key, owner in process.owners.items():
            if owner.role != "child":
                fact = ProcessEnded(process.pid, owner.task, now.wall, ending.code, ending.signal, oom)
                self._table.news[key].facts.append(fact)
