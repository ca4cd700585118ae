"""What ended a process from outside: `timeout`, systemd or a reboot.

The kernel does not say who sent a signal. So what could send one is noted while the process lives, and checked after.
"""

import getopt
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from crewwatch.core.model.facts import InUnit, Now, StopExplained
from crewwatch.core.model.statuses import StopCause
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import read_stat
from crewwatch.procs.view import ProcessView
from crewwatch.system import services

# A process may outlive the signal that ends it by this long. systemd sends SIGKILL after 90 s.
_TIME_TO_STOP = 100.0
# Start times come from the kernel's ticks.
_SLACK = 0.1
# A page waits this long at most for systemd's answer.
_PATIENCE = 4.0
# systemd may log why it stopped a unit only once all of its processes have gone.
_PAUSES = (0.0, 0.4)

_TIMEOUT_OPTIONS = ["foreground", "kill-after=", "preserve-status", "signal=", "verbose"]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_UNIT_RESULTS = {
    "timeout": StopCause.UNIT_TIME_LIMIT,
    "watchdog": StopCause.UNIT_WATCHDOG,
    "oom-kill": StopCause.UNIT_OOM,
}
_FAILED_BY_ITSELF = ("exit-code", "signal", "core-dump")
# Messages of systemd's catalog.
_OUT_OF_MEMORY = "fe6faa94e7774663a0da52717891d8ef"
_RESTART_SCHEDULED = "5eb03494b6584870a536b337290809b3"
_SUCCEEDED = "7ad2d189f7e94e70a38c781354912448"
# These two have no id. systemd does not translate them.
_TIME_IS_UP = ("start operation timed out", "reached runtime time limit")

# Each is called, on the asking thread, when systemd has answered an inquiry.
answer_listeners: list[Callable[[], object]] = []


class Surroundings(Struct, frozen=True, array_like=True):
    """What could end a process. It is saved, since the process may end while no daemon runs."""

    boot: str = ""
    unit: InUnit | None = None
    started_at: float = 0.0
    time_limit: float = 0.0  # that a `timeout` above it sets
    deadline: float = 0.0  # when that runs out


def surroundings_of(process: ProcessView) -> Surroundings:
    timers = (each for each in process.ancestors() if each.name == "timeout")
    limits = [(timer.started_at + limit, limit) for timer in timers if (limit := time_limit_in(timer.cmdline))]
    deadline, limit = min(limits, default=(0.0, 0.0))
    return Surroundings(Kernel(process.proc).boot_id(), process.unit, process.started_at, limit, deadline)


def time_limit_in(cmdline: tuple[str, ...]) -> float:
    """The seconds that a command line of `timeout` allows, or 0 for no limit."""
    try:
        duration = getopt.getopt(list(cmdline[1:]), "fk:ps:v", _TIMEOUT_OPTIONS)[1][0]
        seconds = float(duration.rstrip("smhd")) * _SECONDS.get(duration[-1], 1)
    except (getopt.GetoptError, IndexError, ValueError):
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0


class _SystemdAnswer(NamedTuple):
    cause: StopCause | None = None
    unit_failed: bool = False


class StopInquiry:
    """Why one process ended. Only a death is worth one, since asking systemd runs programs on another thread."""

    def __init__(self, proc: str, pid: int, around: Surroundings, now: Now, *, alive_at: float | None = None) -> None:
        """For a process that has just ended. If it ended unwatched, `alive_at` is when it last showed life."""
        self._pid = pid
        self._give_up_t = now.t + _PATIENCE
        self._found: StopExplained | None = None
        self._asked: Future[_SystemdAnswer] | None = None
        self._was_watched = alive_at is None
        since = max(around.started_at, now.wall - _TIME_TO_STOP if alive_at is None else alive_at)
        kernel = Kernel(proc)
        if around.boot and around.boot != kernel.boot_id():
            self._found = StopExplained(pid, StopCause.REBOOT, is_certain=False)
            return
        if around.deadline and since <= around.deadline <= now.wall + _SLACK:
            self._found = StopExplained(pid, StopCause.TIMEOUT_COMMAND, around.time_limit, self._was_watched)
            if self._was_watched:
                return
        init = read_stat(proc, 1)
        if init and init.name == "systemd":
            self._asked = kernel.in_background(partial(_ask_systemd, around.unit, since, was_watched=self._was_watched))
            self._asked.add_done_callback(_tell_listeners)

    @property
    def is_answered(self) -> bool:
        return self._asked is None or self._asked.done()

    def is_over(self, now: Now) -> bool:
        return self.is_answered or now.t >= self._give_up_t

    def facts(self) -> list[StopExplained]:
        """The cause, if one was found."""
        if cause := self._answer.cause:
            return [StopExplained(self._pid, cause, is_certain=self._was_watched)]
        return [self._found] if self._found else []

    @property
    def shows_failure(self) -> bool:
        """Whether it was seen to be stopped, or its service failed with it. That stands in for an exit status."""
        return self._was_watched and (self._answer.unit_failed or bool(self.facts()))

    @property
    def _answer(self) -> _SystemdAnswer:
        asked = self._asked
        return asked.result() if asked and asked.done() and not asked.exception() else _SystemdAnswer()


def _tell_listeners(_: Future[_SystemdAnswer]) -> None:
    for listener in answer_listeners:
        listener()


def _ask_systemd(unit: InUnit | None, since: float, *, was_watched: bool) -> _SystemdAnswer:
    if was_watched and services.properties(None, "SystemState").get("SystemState") == "stopping":
        return _SystemdAnswer(StopCause.REBOOT)
    if unit is None:
        return _SystemdAnswer()
    service = services.Service(unit.name, unit.manager_uid)
    entries: list[dict[str, str]] = []
    for pause in _PAUSES:
        time.sleep(pause)
        entries = services.journal(service, since, time.time())
        if cause := cause_in_journal(entries):
            return _SystemdAnswer(cause)
    if any("UNIT_RESULT" in entry for entry in entries):
        return _SystemdAnswer(None, any(entry.get("UNIT_RESULT") in _FAILED_BY_ITSELF for entry in entries))
    if entries:
        return _SystemdAnswer()
    # A daemon that may not read the journal still learns the result, though that does not show a stop.
    result = services.properties(service, "Result").get("Result", "")
    return _SystemdAnswer(_UNIT_RESULTS.get(result), result in _FAILED_BY_ITSELF)


def cause_in_journal(entries: list[dict[str, str]]) -> StopCause | None:
    """Why systemd ended the first run of a service that these entries tell of."""
    has_ended = False
    for entry in entries:
        kind = entry.get("MESSAGE_ID")
        job = entry.get("JOB_TYPE")
        if kind == _RESTART_SCHEDULED or (has_ended and job == "start" and "JOB_RESULT" not in entry):
            break
        if kind == _OUT_OF_MEMORY:
            return StopCause.UNIT_OOM
        if any(words in entry.get("MESSAGE", "") for words in _TIME_IS_UP):
            return StopCause.UNIT_TIME_LIMIT
        if job in {"stop", "restart"}:
            return StopCause.UNIT_STOPPED
        if cause := _UNIT_RESULTS.get(entry.get("UNIT_RESULT", "")):
            return cause
        has_ended = has_ended or kind == _SUCCEEDED or "UNIT_RESULT" in entry
    return None
