"""How much memory and disk the host has left."""

from collections.abc import Iterable, Iterator, Sequence

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import HostSample, Pool
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage
from crewwatch.core.text import label
from crewwatch.procs.cgroups import MemoryGroup, memory_group
from crewwatch.procs.disks import Disks
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_once

_CGROUPS_EVERY = 10.0


class Headroom:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._disks = Disks(kernel.proc)
        self._listings: dict[int, bytes] = {}
        self._listed_t = NEVER

    def sample(self, roots: Iterable[str], runs: Sequence[Run], t: float) -> HostSample:
        """For the file systems that hold these roots or that these runs use, and the cgroups that limit them."""
        import psutil  # it takes 1 MB, which an idle daemon can do without

        memory = psutil.virtual_memory()
        swap = psutil.swap_memory()
        host = Pool("The host", memory.available + swap.free, memory.total + swap.total)
        working = [run for run in runs if run.stage is not Stage.IDLE]
        return HostSample((host, *self._limited(working, memory.total, t)), self._disks.sample(roots, working, t))

    def _limited(self, runs: Iterable[Run], total: int, t: float) -> Iterator[Pool]:
        groups: set[MemoryGroup] = set()
        for listing in set(self._cgroup_listings(runs, t).values()):
            if group := memory_group(listing, self._kernel.cgroups):
                groups.update(group.with_parents())
        for group in sorted(groups):
            limit = group.limit()
            if limit is not None and limit < total and (used := group.used()) is not None:
                yield Pool(f"The cgroup {label(group.name, 300)}", max(0, limit - used), limit)

    def _cgroup_listings(self, runs: Iterable[Run], t: float) -> dict[int, bytes]:
        """By pid, for the newest process of each run. A process seldom moves, so it is seldom asked again."""
        known = self._listings
        if t - self._listed_t >= _CGROUPS_EVERY:
            self._listed_t = t
            known = {}
        pids = [max(run.processes.owners) for run in runs if run.processes.owners]
        self._listings = {pid: known.get(pid) or read_once(f"{self._kernel.proc}/{pid}/cgroup", 4096) for pid in pids}
        return self._listings
