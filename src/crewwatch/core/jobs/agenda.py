"""When each job is to be judged next. A missed start produces no fact, so the daemon must wake for it."""

import math
from collections.abc import Iterable

from crewwatch.core.jobs import schedules
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import JobKey

# Time alone may end a job's condition, so a job that has one is judged this often.
_WATCH_EVERY = 300.0


class JobAgenda:
    def __init__(self) -> None:
        self.next_check_at = math.inf  # the host must take a step by then, even if it is idle
        self.late: set[JobKey] = set()  # those that are due and not running, for the daemon to look into
        self._checks: dict[JobKey, float] = {}

    def start_over(self, keys: Iterable[JobKey]) -> None:
        """These jobs are to be judged at once, and no others."""
        self._checks = dict.fromkeys(keys, 0.0)
        self.find_next_check()

    def to_check(self, wall: float) -> list[JobKey]:
        return [key for key, at in self._checks.items() if at <= wall]

    def plan(self, key: JobKey, job: Job | None, wall: float, *, has_condition: bool) -> None:
        """For a job that has just been judged. `job` is None if it has been forgotten."""
        if job and schedules.is_late(job, wall):
            self.late.add(key)
        else:
            self.late.discard(key)
        check_at = schedules.next_check_at(job, wall) if job else math.inf
        if has_condition:
            check_at = min(check_at, wall + _WATCH_EVERY)
        self._checks.pop(key, None)
        if check_at < math.inf:
            self._checks[key] = check_at
            self.next_check_at = min(self.next_check_at, check_at)

    def find_next_check(self) -> None:
        """`plan` only brings `next_check_at` forward, so call this once the jobs that were due have been judged."""
        self.next_check_at = min(self._checks.values(), default=math.inf)
