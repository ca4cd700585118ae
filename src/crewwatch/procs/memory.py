"""Measuring how much of a tree's resident memory is shared, and so counted more than once.

It takes about 15 ms a gigabyte, and can wait on the process's own locks. So it is done on demand, on another thread.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial

from crewwatch.core.model.facts import Fact, MemoryMeasured, Now, RunKey, SharedMemory
from crewwatch.core.model.run import Run
from crewwatch.procs.cgroups import counter
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_once

_TreeId = tuple[RunKey, str]  # a run, and one of its tasks or LEADER
_SOONEST = 2.0
_LATEST = 20.0
# A tree is measured before `_LATEST` if its memory has changed by this share.
_CHANGE = 0.25


class MemoryMeter:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._job: Future[dict[RunKey, list[Fact]]] | None = None

    def measure(self, trees: Iterable[_TreeId], runs: Mapping[RunKey, Run], now: Now) -> dict[RunKey, list[Fact]]:
        """Return a measurement that has finished, or else begin one of those of these trees that are due."""
        if self._job is None:
            due = [(key, owner) for key, owner in trees if _is_due(runs[key], owner, now)]
            if due:
                pids = {(key, owner): list(runs[key].tree_of(owner).procs) for key, owner in due}
                self._job = self._kernel.in_background(partial(_measure, self._kernel.proc, pids))
        elif self._job.done():
            job = self._job
            self._job = None
            return job.result()
        return {}


def _is_due(run: Run, owner: str, now: Now) -> bool:
    tree = run.tree_of(owner)
    age = now.t - tree.measured_t
    if len(tree.procs) < 2 or age < _SOONEST:
        return False
    return age >= _LATEST or abs(tree.rss - tree.measured_rss) > _CHANGE * tree.measured_rss


def _measure(proc: str, trees: dict[_TreeId, list[int]]) -> dict[RunKey, list[Fact]]:
    facts: dict[RunKey, list[Fact]] = defaultdict(list)
    for (key, owner), pids in trees.items():
        shared = []
        for pid in pids:
            rollup = read_once(f"{proc}/{pid}/smaps_rollup", 4096)  # since Linux 4.14
            rss_kib = counter(rollup, "Rss:")
            pss_kib = counter(rollup, "Pss:")
            if rss_kib is not None and pss_kib is not None:
                shared.append(SharedMemory(pid, 1024 * (rss_kib - pss_kib)))
        facts[key].append(MemoryMeasured(owner, tuple(shared)))
    return facts
