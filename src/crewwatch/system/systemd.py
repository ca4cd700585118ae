"""Telling systemd that the daemon is ready, and still alive."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable

from crewwatch.core.alerting.messages import Message, whose
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import RANK
from crewwatch.core.text import flat
from crewwatch.core.units import plural
from crewwatch.system.folders import serves_all_users

_LONGEST_PAUSE = 5.0
_PINGS_PER_WATCHDOG_PERIOD = 4


class Notifier:
    """Does nothing outside a `Type=notify` unit."""

    def __init__(self) -> None:
        self._address = os.environ.get("NOTIFY_SOCKET", "")
        if self._address.startswith("@"):  # systemd's way to write an abstract socket
            self._address = "\0" + self._address[1:]
        self._socket = None
        if self._address:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._pause = _LONGEST_PAUSE
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        if microseconds.isdecimal():
            self._pause = min(int(microseconds) / 1e6 / _PINGS_PER_WATCHDOG_PERIOD, _LONGEST_PAUSE)
        self._pinged_t = NEVER

    @property
    def is_listening(self) -> bool:
        return self._socket is not None

    def send(self, *lines: str) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(), self._address)

    def feed(self, t: float, describe: Callable[[], str]) -> None:
        """Ping the watchdog if it is due. Call this after each completed pass."""
        if self._socket and t - self._pinged_t >= self._pause:
            self._pinged_t = t
            self.send("WATCHDOG=1", f"STATUS={describe()}")


def status_line(runs: int, alerts: Iterable[Message]) -> str:
    """For `systemctl status`. Of the alerts that nobody has acknowledged, it names the worst and latest."""
    active = [alert for alert in alerts if alert.needs_attention]
    if not active:
        return f"Live runs: {runs}. No active alerts."
    worst = max(active, key=lambda alert: (RANK[alert.severity], alert.at))
    # Any user can read a system unit's status.
    where = f" in {whose(worst)}" if whose(worst) and not serves_all_users() else ""
    return flat(f"Live runs: {runs}. {plural(len(active), 'active alert')}: {worst.severity} {worst.rule}{where}")
