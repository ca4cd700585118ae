"""Turning the end of a worker or leader into a fact for each run that had it."""

from collections.abc import Callable
from typing import NamedTuple

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, ProcessEnded, RunKey, StopExplained
from crewwatch.core.model.statuses import StopCause
from crewwatch.procs.cgroups import MemoryGroup, counter, memory_group
from crewwatch.procs.exits import Ending, Exits
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import Stat, read_once
from crewwatch.procs.stops import StopInquiry, Surroundings, surroundings_of
from crewwatch.procs.tracked import ProcessTable, Tracked
from crewwatch.procs.view import ProcessView

_POLL_EVERY = 0.5  # where there are no pidfds
# A launcher exits with 137 when the program that it started is killed.
_MAYBE_SIGKILL = (Ending(signal="SIGKILL"), Ending(code=137), Ending())
# The counter rises when the signal is sent, and a large process takes a while to die.
_TIME_TO_DIE = 10.0
_READ_EVERY = 3.0
_NO_LIMIT = 2**62  # version 1 of cgroups gives a larger number for none


class GroupCount(NamedTuple):
    """A process's cgroup, and its count of OOM kills at an earlier time."""

    group: MemoryGroup
    kills: int

    def limit_that_killed(self) -> int | None:
        """The tightest limit on the group, if it has had another OOM kill."""
        if (self.group.oom_kills() or 0) <= self.kills:
            return None
        limits = (group.limit() for group in self.group.with_parents())
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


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
    surroundings: Surroundings | None  # of a leader
    has_ended: bool = False


class ProcessEndings:
    def __init__(self, kernel: Kernel, table: ProcessTable, view: Callable[[int, Stat], ProcessView]) -> None:
        self._proc = kernel.proc
        self._view = view
        self._inquiries: dict[RunKey, StopInquiry] = {}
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
            process = named[pid]
            leads = any(owner.role == "leader" for owner in process.owners.values())
            surroundings = surroundings_of(self._view(pid, process.stat)) if leads else None
            self._watched[pid] = _Watched(process, self._oom.group_count(pid), surroundings)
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
        for key, inquiry in list(self._inquiries.items()):
            if inquiry.is_over(now):
                del self._inquiries[key]
                self._table.news[key].facts += inquiry.facts()
        return ended

    def forget(self, key: RunKey) -> None:
        self._inquiries.pop(key, None)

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
        limit = watched.oom_before.limit_that_killed() if oom and watched.oom_before else None
        for key, owner in process.owners.items():
            if owner.role == "child":
                continue
            facts = self._table.news[key].facts
            facts.append(ProcessEnded(process.pid, owner.task, now.wall, ending.code, ending.signal, oom))
            if limit:
                facts.append(StopExplained(process.pid, StopCause.CGROUP_OOM, limit, is_certain=False))
            elif owner.role == "leader" and watched.surroundings and ending.code != 0:
                self._inquiries[key] = StopInquiry(self._proc, process.pid, watched.surroundings, now)
