"""Which processes are new, mostly without listing /proc."""

from crewwatch.core.model.constants import NEVER
from crewwatch.procs.namespaces import pids_of
from crewwatch.procs.stat import list_pids, read_link, read_once

# Probing this many pids costs about as much as one listing of a busy host.
_MAX_PROBES = 200
_LIST_EVERY = 60.0


class Births:
    """The kernel gives out pids in order, so the new ones lie between two readings of the last.

    That also finds a pid that was reused between two looks. A listing backs it up.
    """

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._last = 0
        self._listed_t = NEVER
        self.known: dict[int, int] = {}  # every process looked at, and its parent
        self._inner_pids: dict[int, int | None] = {}  # filled in on demand; None outside containers

    def candidates(self, t: float) -> list[int]:
        """Pids that may be new processes, oldest first. Some are threads, or gone already."""
        before = self._last
        last = self._last_pid()
        if last and 0 <= last - before <= _MAX_PROBES and t - self._listed_t < _LIST_EVERY:
            self._last = last
            return list(range(before + 1, last + 1))
        pids = set(list_pids(self._proc))
        self._last = last
        self._listed_t = t
        self.known = {pid: parent for pid, parent in self.known.items() if pid in pids}
        self._inner_pids = {pid: inner for pid, inner in self._inner_pids.items() if pid in pids}
        if before <= last:
            return sorted(pid for pid in pids if before < pid <= last or pid not in self.known)
        # The pids have wrapped around.
        new = (pid for pid in pids if pid > before or pid <= last or pid not in self.known)
        return sorted(new, key=lambda pid: (pid <= before, pid))

    def may_have_news(self) -> bool:
        """False if no process has begun since the last `candidates`."""
        return not self._last or self._last_pid() != self._last

    def _last_pid(self) -> int:
        """0 if the kernel does not say."""
        words = read_once(f"{self._proc}/loadavg", 128).split()
        return int(words[-1]) if words and words[-1].isdigit() else 0

    def note(self, pid: int, parent: int) -> None:
        self.known[pid] = parent
        self._inner_pids.pop(pid, None)

    def in_containers(self, inner_pid: int) -> list[int]:
        """The known processes that have this pid in a namespace below ours."""
        ours = read_link(f"{self._proc}/self/ns/pid")
        for pid in self.known.keys() - self._inner_pids.keys():
            # The link is much cheaper to read than the list of pids.
            is_ours = read_link(f"{self._proc}/{pid}/ns/pid") == ours
            pids = [pid] if is_ours else pids_of(self._proc, pid)
            self._inner_pids[pid] = pids[-1] if len(pids) > 1 else None
        return [pid for pid, inner in self._inner_pids.items() if inner == inner_pid]
