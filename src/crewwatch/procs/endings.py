"""Turning the end of a worker or leader into a fact for each run that had it."""

from typing import NamedTuple

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, ProcessEnded
from crewwatch.procs.exits import Ending, Exits
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.oom import GroupCount, OomCounters
from crewwatch.procs.tracked import ProcessTable, Tracked

_POLL_EVERY = 0.5  # where there are no pidfds
# A launcher exits with 137 when the program that it started is killed.
_MAYBE_SIGKILL = (Ending(signal="SIGKILL"), Ending(code=137), Ending())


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
