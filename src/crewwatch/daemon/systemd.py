"""Telling systemd that the daemon is ready, and alive."""

import contextlib
import os
import socket


class Notifier:
    """Does nothing outside a `Type=notify` unit."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) if address else None
        period = os.environ.get("WATCHDOG_USEC", "")
        self._feed_every = min(int(period) / 4e6, 5.0) if period.isdecimal() else 5.0
        self._fed_t = float("-inf")

    def send(self, *lines: str) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(), self._address)

    def feed(self, t: float, runs: int) -> None:
        """Call after each completed turn."""
        if t - self._fed_t >= self._feed_every:
            self._fed_t = t
            self.send("WATCHDOG=1", f"STATUS=Live runs: {runs}")
