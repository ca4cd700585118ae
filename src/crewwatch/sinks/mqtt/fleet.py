"""The fleet as a subscriber sees it. Anything may arrive on these topics, so nothing is trusted."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from crewwatch.core.messages import FleetStatus, HostView, Message, RunView, notice
from crewwatch.core.text import label
from crewwatch.core.units import iso

T = TypeVar("T")
_REMEMBERED = 50_000


@dataclass(slots=True)
class _Host:
    online: bool | None = None
    outage: Message | None = None
    runs: dict[str, RunView] = field(default_factory=dict)
    alerts: dict[str, Message] = field(default_factory=dict)


class Fleet:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._hosts: dict[str, _Host] = defaultdict(_Host)
        self._seen: OrderedDict[tuple[str, str], int] = OrderedDict()
        self.malformed = 0

    def topics(self, *kinds: str) -> list[str]:
        levels = {"status": "status", "alerts": "alerts/#", "active": "active/+", "runs": "runs/+"}
        return [f"{self._prefix}/+/{levels[kind]}" for kind in kinds]

    def forget_state(self) -> None:
        """Before reconnecting: what was cleared meanwhile will not be cleared again."""
        for host in self._hosts.values():
            host.runs, host.alerts = {}, {}

    def receive(self, topic: str, payload: bytes, wall: float, *, retained: bool) -> Message | None:
        """Take in one message. Returns the alert in it, if that is news."""
        name, kind, item = [*topic.removeprefix(f"{self._prefix}/").split("/"), "", ""][:3]
        name = label(name)
        host = self._hosts[name]
        if kind == "status":
            return self._status(name, host, payload, wall, retained=retained)
        if not payload:
            (host.runs if kind == "runs" else host.alerts).pop(item, None)
        elif kind == "runs":
            if run := self._decode(payload, RunView):
                host.runs[item] = run
        elif message := self._decode(payload, Message):
            # An ACL vouches for the topic's host, not for the payload's.
            message = replace(message, host=name)
            if kind == "active":
                host.alerts[item] = message
            return message if self._is_news(message) else None
        return None

    def firing(self) -> list[Message]:
        return [alert for host in self._hosts.values() for alert in (*host.alerts.values(), host.outage) if alert]

    def status(self) -> FleetStatus:
        hosts = [
            HostView(
                host=name,
                online=host.online is True,
                stale=host.online is not True,
                alerts=sorted(host.alerts.values(), key=lambda alert: alert.at),
                runs=[host.runs[topic] for topic in sorted(host.runs)],
            )
            for name, host in sorted(self._hosts.items())
            if host.online is not None or host.runs or host.alerts
        ]
        return FleetStatus(hosts=hosts)

    def _decode(self, payload: bytes, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(payload, type=kind)
        except (ValueError, RecursionError):
            self.malformed += 1
            return None

    def _is_news(self, message: Message) -> bool:
        key = (message.host, message.id)
        if self._seen.get(key, 0) >= message.revision:
            return False
        self._seen[key] = message.revision
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return True

    def _status(self, name: str, host: _Host, payload: bytes, wall: float, *, retained: bool) -> Message | None:
        was, outage = host.online, host.outage
        host.online = {b"online": True, b"offline": False}.get(payload)
        if host.online is False:
            if outage:
                return None
            # A host that was down before we came is worth a line, not a page.
            host.outage = _outage(name, wall, old=retained and was is None)
            return host.outage
        host.outage = None
        return outage and replace(outage, state="resolved", revision=2, at=iso(wall))


def _outage(host: str, wall: float, *, old: bool) -> Message:
    summary = f"{host} is offline, so trouble with its agents will not be heard of"
    hint = "Check that the host is up and can reach the broker, then `systemctl status crewwatch` there."
    return replace(
        notice("host_offline", "medium" if old else "high", host, summary, hint, wall), kind="condition", late=old
    )
