"""Whether the kernel's OOM killer ended a process. Its counters name no victim, so the answer is only likely."""

from typing import NamedTuple

from crewwatch.core.model.constants import NEVER
from crewwatch.procs.cgroups import MemoryGroup, counter, memory_group
from crewwatch.procs.stat import read_once

# The counter rises when the signal is sent, and a large process takes a while to die.
_TIME_TO_DIE = 10.0
_READ_EVERY = 3.0


class GroupCount(NamedTuple):
    """A process's cgroup, and its count of OOM kills at an earlier time."""

    group: MemoryGroup
    kills: int


class OomCounters:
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
