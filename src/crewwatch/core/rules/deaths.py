"""What is known of how a run's process ended, and the words for it."""

from typing import NamedTuple

from crewwatch.core.alerting.messages import Context
from crewwatch.core.model.facts import StopExplained
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import StopCause
from crewwatch.core.text import signal_of
from crewwatch.core.units import duration, size

# The variety of a death that a shortage of memory could have caused.
KILL = "kill"


# For each cause: what it did, and what to do about it.
_STOP_WORDS = {
    StopCause.TIMEOUT_COMMAND: (
        "stopped by `timeout` at its limit of {limit}",
        "Raise that limit, or give it less to do.",
    ),
    StopCause.UNIT_TIME_LIMIT: (
        "stopped by systemd at the time limit of {unit}",
        "Raise the unit's TimeoutStartSec= or RuntimeMaxSec=, or give it less to do.",
    ),
    StopCause.UNIT_WATCHDOG: (
        "stopped by systemd's watchdog for {unit}",
        "An agent sends no pings, so remove the unit's WatchdogSec=.",
    ),
    StopCause.UNIT_STOPPED: ("stopped by a stop or restart of {unit}", "Find out who or what stopped the unit."),
    StopCause.UNIT_OOM: (
        "stopped because a process in {unit} ran out of memory",
        "Raise the unit's MemoryMax=. With OOMPolicy=continue, a tool's OOM kill leaves the rest of the unit running.",
    ),
    StopCause.CGROUP_OOM: (
        "killed by the OOM killer, in a cgroup whose memory is limited to {limit}",
        "Raise that limit, or run less at once.",
    ),
    StopCause.REBOOT: ("stopped by a reboot or shutdown of the host", "Keep reboots away from the hours when it runs."),
}
_OUT_OF_MEMORY = (StopCause.UNIT_OOM, StopCause.CGROUP_OOM)


class Death(NamedTuple):
    pid: int  # as the daemon sees it
    container: str | None  # None on the host, and empty if the container has no name
    code: int | None
    signal: str
    oom: bool | None  # whether an OOM counter rose; None if that is unknown
    unit: str = ""
    stop: StopExplained | None = None

    @property
    def who(self) -> str:
        """Such as "pid 812 in docker 3f2a9c1b7d4e" or "pid 812 in nightly.service"."""
        if self.container is None:
            return f"pid {self.pid} in {self.unit}" if self.unit else f"pid {self.pid}"
        return f"pid {self.pid} in {self.container or 'a container'}"

    @property
    def variety(self) -> str:
        """An OOM killer uses SIGKILL. A process whose end is unknown may have had one too."""
        if self.stop:
            return KILL if self.stop.cause in _OUT_OF_MEMORY else ""
        is_unknown = not self.signal and self.code is None
        was_killed = "SIGKILL" in {self.signal, signal_of(self.code)}
        return KILL if self.oom or was_killed or is_unknown else ""

    @property
    def how(self) -> str:
        """Such as "killed by SIGTERM" or "exit code 7". Empty if nothing is known."""
        if stop := self.stop:
            limit = (size if stop.cause in _OUT_OF_MEMORY else duration)(stop.limit or 0.0)
            words = _STOP_WORDS[stop.cause][0].format(limit=limit, unit=self.unit or "its unit")
            return words if stop.is_certain else f"probably {words}"
        if self.signal:
            return f"killed by {self.signal}, probably by the OOM killer" if self.oom else f"killed by {self.signal}"
        if self.code is not None:
            return f"exit code {self.code}, probably after an OOM kill" if self.oom else f"exit code {self.code}"
        return "probably killed by the OOM killer" if self.oom else ""

    @property
    def advice(self) -> str:
        """Where to look for the cause."""
        if self.stop:
            return _STOP_WORDS[self.stop.cause][1]
        if self.oom:
            return "The host or its cgroup ran out of memory: give it more, or run less at once."
        if self.signal == "SIGKILL" and self.oom is None:
            return "Look for an OOM kill in `journalctl -k`."
        if self.signal == "SIGKILL":
            return "It was not the kernel's OOM killer. Look for a timeout, a person, systemd-oomd or earlyoom."
        if self.signal:
            return "Find out what sent the signal."
        if self.code is None and self.oom is None:
            return "Look for the cause in its log, and for an OOM kill in `journalctl -k`."
        return "Look for the cause in its log."

    @property
    def context(self) -> Context:
        cause = self.stop.cause if self.stop else None
        return {
            "pid": self.pid,
            "exit_code": self.code,
            "signal": self.signal or None,
            "oom_kill": self.oom or cause in _OUT_OF_MEMORY or None,
            "stopped_by": cause.value if cause else None,
        }


def death_of(run: Run, named_pid: int, signal: str = "") -> Death:
    """For a pid as the run gives it. `signal` is the framework's own word, if it has one."""
    processes = run.processes
    pid = processes.outer_pid(named_pid)
    container = processes.places[named_pid].container if processes.was_contained(named_pid) else None
    unit = processes.unit.name if processes.unit else ""
    stop = processes.stops.get(pid)
    ended = processes.ended.get(pid)
    if ended is None:
        return Death(pid, container, None, signal, None, unit, stop)
    signal = ended.signal or signal
    return Death(pid, container, ended.code, signal, ended.oom if signal in {"SIGKILL", ""} else None, unit, stop)
