"""What is known of how a run's process ended, and the words for it."""

from typing import NamedTuple

from crewwatch.core.alerting.messages import Context
from crewwatch.core.model.run import Run
from crewwatch.core.text import signal_of

# The variety of a death that a shortage of memory could have caused.
KILL = "kill"


class Death(NamedTuple):
    pid: int  # as the daemon sees it
    container: str | None  # None on the host, and empty if the container has no name
    code: int | None
    signal: str
    oom: bool | None  # whether an OOM counter rose; None if that is unknown

    @property
    def who(self) -> str:
        """Such as "pid 812 in docker 3f2a9c1b7d4e"."""
        if self.container is None:
            return f"pid {self.pid}"
        return f"pid {self.pid} in {self.container or 'a container'}"

    @property
    def variety(self) -> str:
        """An OOM killer uses SIGKILL. A process whose end is unknown may have had one too."""
        is_unknown = not self.signal and self.code is None
        was_killed = "SIGKILL" in {self.signal, signal_of(self.code)}
        return KILL if self.oom or was_killed or is_unknown else ""

    @property
    def how(self) -> str:
        """Such as "killed by SIGTERM" or "exit code 7". Empty if nothing is known."""
        if self.signal:
            return f"killed by {self.signal}, probably by the OOM killer" if self.oom else f"killed by {self.signal}"
        if self.code is not None:
            return f"exit code {self.code}, probably after an OOM kill" if self.oom else f"exit code {self.code}"
        return "probably killed by the OOM killer" if self.oom else ""

    @property
    def advice(self) -> str:
        """Where to look for the cause."""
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
        return {"pid": self.pid, "exit_code": self.code, "signal": self.signal or None, "oom_kill": self.oom or None}


def death_of(run: Run, named_pid: int, signal: str = "") -> Death:
    """For a pid as the run gives it. `signal` is the framework's own word, if it has one."""
    processes = run.processes
    pid = processes.outer_pid(named_pid)
    container = processes.places[named_pid].container if processes.was_contained(named_pid) else None
    ended = processes.ended.get(pid)
    if ended is None:
        return Death(pid, container, None, signal, None)
    signal = ended.signal or signal
    return Death(pid, container, ended.code, signal, ended.oom if signal in {"SIGKILL", ""} else None)
