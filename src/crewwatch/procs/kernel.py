"""What the sampler asks of the kernel, in one place, so that a test can stand in for it."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from crewwatch.procs.sockets import Traffic, traffic_of
from crewwatch.procs.stat import read_once

T = TypeVar("T")


class Kernel:
    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self.proc = proc
        self.cgroups = cgroups

    def boot_id(self) -> str:
        return read_once(f"{self.proc}/sys/kernel/random/boot_id", 64).decode().strip()

    def uptime(self) -> float:
        """The clock of processes' start times. /proc/uptime is not: under lxcfs it is the container's age."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def traffic(self, pids: Iterable[int]) -> dict[int, dict[int, Traffic]]:
        return traffic_of(self.proc, pids)

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """For reads that are slow or can hang."""
        from crewwatch.system import threads

        return threads.start(work)
