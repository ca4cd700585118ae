"""Charging a process tree with its CPU and memory."""

from msgspec import field

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import MemoryMeasured, Proc
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.stats import Stats, Trail

# Rules trust a measurement of shared memory for this long. It is shown a little longer, until the next has come.
_MEASURE_LASTS = 30.0
_MEASURE_SHOWN = 45.0


class Tree(Mutable):
    """The processes of one task, or the leader by itself."""

    procs: dict[int, Proc] = field(default_factory=dict)
    proc_pct: dict[int, float] = field(default_factory=dict)
    rss: int = 0
    cpu_pct: float = 0.0
    cpu_seconds: float = 0.0
    has_worker: bool = False
    had_worker: bool = False
    zombies: tuple[Proc, ...] = ()
    turnover_t: float = NEVER  # when a child last finished having used CPU
    rss_stats: Stats = field(default_factory=Stats)
    cpu_stats: Stats = field(default_factory=Stats)
    rss_trail: Trail = field(default_factory=Trail)
    shared: dict[int, int] = field(default_factory=dict)  # by pid, the memory that `rss` counts more than once
    measured_t: float = NEVER  # when `shared` was measured
    measured_rss: int = 0
    measured_pss: int = 0
    # CPU already charged for dead children, by the parent whose `reaped` is about to include it.
    _owed: dict[int, float] = field(default_factory=dict)

    def update(self, changed: list[Proc], gone: list[int], t: float, elapsed: float) -> None:
        """Apply one sample, taken `elapsed` seconds after the last."""
        owed_before = self._owed
        self._owed = {}
        self._remove(gone)
        self.proc_pct = {}
        for proc in changed:
            before = self.procs.get(proc.pid)
            self.procs[proc.pid] = proc
            if proc.borrowed:
                continue
            own = proc.own - (before.own if before else 0.0)
            reaped = proc.reaped - (before.reaped if before else 0.0)
            if reaped > 0:
                self.turnover_t = t
                reaped -= self._owed.pop(proc.pid, 0.0) + owed_before.get(proc.pid, 0.0)
            used = max(own, 0.0) + max(reaped, 0.0)
            self.cpu_seconds += used
            if used and elapsed > 0 and (before or not proc.old):
                self.proc_pct[proc.pid] = 100 * used / elapsed
        self.cpu_pct = sum(self.proc_pct.values())
        if changed or gone:
            self._recount(t)
        if self.procs:
            self.rss_stats.add(self.rss)
            self.cpu_stats.add(self.cpu_pct)

    def note_measured(self, fact: MemoryMeasured, t: float) -> None:
        self.shared = {shared.pid: shared.size for shared in fact.shared if shared.pid in self.procs}
        self.measured_t = t
        self.measured_rss = fact.rss or self.rss
        self.measured_pss = max(0, self.measured_rss - sum(shared.size for shared in fact.shared))

    def pss(self, t: float) -> int | None:
        """Its memory with shared pages counted once. None unless that was measured lately.

        What has been added since counts in full, as a leak must.
        """
        if not self.shared or t - self.measured_t > _MEASURE_SHOWN:
            return None
        return sum(max(0, proc.rss - self.shared.get(pid, 0)) for pid, proc in self.procs.items())

    def shown_pss(self, t: float) -> int | None:
        """No more than was measured, since the processes that have come since may add nothing."""
        pss = self.pss(t)
        return None if pss is None else min(pss, self.measured_pss)

    def is_measured(self, t: float) -> bool:
        """Whether there is nothing more to learn about its shared memory. One process counts nothing twice."""
        return len(self.procs) < 2 or t - self.measured_t <= _MEASURE_LASTS

    def largest(self) -> Proc:
        return max(self.procs.values(), key=lambda proc: proc.rss)

    def busiest(self) -> Proc:
        return max(self.procs.values(), key=lambda proc: self.proc_pct.get(proc.pid, 0.0))

    def _remove(self, gone: list[int]) -> None:
        """The kernel adds a dead process's CPU time to its nearest living ancestor, where it must not count again."""
        dead = {pid: self.procs.pop(pid) for pid in gone}
        for proc in dead.values():
            self.shared.pop(proc.pid, None)
            ancestor = proc.ppid
            for _ in range(len(dead)):  # bounded, since reused pids can form a cycle
                if ancestor not in dead:
                    break
                ancestor = dead[ancestor].ppid
            if ancestor in self.procs:
                self._owed[ancestor] = self._owed.get(ancestor, 0.0) + proc.own + proc.reaped

    def _recount(self, t: float) -> None:
        procs = self.procs.values()
        self.rss = sum(proc.rss for proc in procs)
        self.zombies = tuple(proc for proc in procs if proc.zombie)
        self.has_worker = any(proc.role == "worker" and not proc.zombie for proc in procs)
        self.had_worker |= self.has_worker
        self.rss_trail.add(t, self.rss, ignore=self.rss / 200)
