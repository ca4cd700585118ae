"""Measuring how much of a tree's resident memory is shared, and so counted more than once.

It takes about 15 ms a gigabyte, and can wait on the process's own locks. So it is done on demand, on another thread.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Fact, MemoryMeasured, Now, RunKey, SharedMemory
from crewwatch.core.model.run import Run
from crewwatch.core.model.trees import Tree
from crewwatch.procs.cgroups import counter
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_once

_TreeId = tuple[RunKey, str]  # a run, and one of its tasks or LEADER
_SOONEST = 2.0
_LATEST = 20.0
# A tree is measured before `_LATEST` if its memory has changed by this share of its PSS.
_CHANGE = 0.25


class MemoryMeter:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._job: Future[dict[RunKey, list[Fact]]] | None = None
        self._measured: set[_TreeId] = set()  # those whose PSS may still be shown

    def measure(self, trees: Iterable[_TreeId], runs: Mapping[RunKey, Run], now: Now) -> dict[RunKey, list[Fact]]:
        """Return a measurement that has finished, or else begin one of those of these trees that are due."""
        if self._job is None:
            due = {(key, owner) for key, owner in trees if _is_due(runs[key].tree_of(owner), now)}
            due |= self._outgrown(runs, now)
            if due:
                self._measured |= due
                sizes = {
                    (key, owner): {pid: proc.rss for pid, proc in runs[key].tree_of(owner).procs.items()}
                    for key, owner in sorted(due)
                }
                self._job = self._kernel.in_background(partial(_measure, self._kernel.proc, sizes))
        elif self._job.done():
            job = self._job
            self._job = None
            return job.result()
        return {}

    def _outgrown(self, runs: Mapping[RunKey, Run], now: Now) -> set[_TreeId]:
        """A measurement that ends an alert is still shown for a while, and must follow the tree until then."""
        found = set()
        for key, owner in list(self._measured):
            run = runs.get(key)
            tree = run.tree_of(owner) if run and (owner == LEADER or owner in run.tasks) else None
            if tree is None or tree.pss(now.t) is None:
                self._measured.remove((key, owner))
            elif _is_due(tree, now) and _has_changed(tree):
                found.add((key, owner))
        return found


def _has_changed(tree: Tree) -> bool:
    return abs(tree.rss - tree.measured_rss) > _CHANGE * tree.measured_pss


def _is_due(tree: Tree, now: Now) -> bool:
    age = now.t - tree.measured_t
    if len(tree.procs) < 2 or age < _SOONEST:
        return False
    return age >= _LATEST or _has_changed(tree)


def _measure(proc: str, trees: dict[_TreeId, dict[int, int]]) -> dict[RunKey, list[Fact]]:
    """Each tree has the resident memory of its processes by pid, as last sampled."""
    facts: dict[RunKey, list[Fact]] = defaultdict(list)
    for (key, owner), sizes in trees.items():
        shared = []
        for pid in sizes:
            rollup = read_once(f"{proc}/{pid}/smaps_rollup", 4096)  # since Linux 4.14
            rss_kib = counter(rollup, "Rss:")
            pss_kib = counter(rollup, "Pss:")
            if rss_kib is not None and pss_kib is not None:
                shared.append(SharedMemory(pid, 1024 * (rss_kib - pss_kib)))
                sizes[pid] = 1024 * rss_kib
        facts[key].append(MemoryMeasured(owner, tuple(shared), sum(sizes.values())))
    return facts
