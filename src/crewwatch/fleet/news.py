"""What a subscriber announces: each alert once, and each host that goes offline.

An alert reaches us on `alerts/`, and again on a retained topic, which the host publishes again at each connect. So it
is heard even if the broker has forgotten our session, and whoever reconnects first. Repeats are dropped by id and
revision. Everything here is decided from the messages and the time that the caller passes in.
"""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from crewwatch.config.model import HostOffline
from crewwatch.core.alerting.messages import Message, notice, resolved
from crewwatch.core.alerting.notices import HOST_OFFLINE
from crewwatch.core.model.facts import Now, Severity
from crewwatch.core.units import epoch
from crewwatch.fleet.incoming import BadMessageError, Incoming, read_alert
from crewwatch.fleet.subscriber_store import SubscriberStore
from crewwatch.fleet.topics import OFFLINE, ONLINE, TopicKind

_REMEMBERED = 100_000
# A host that promised to repeat `online` may be at least this late.
_LEAST_SLACK = 90.0
_OFFLINE_HINT = "Check that the host is up and can reach the broker, then `systemctl status crewwatch` there."


@dataclass(slots=True)
class _KnownHost:
    outage: Message | None = None
    heard: bool = False  # whether its status has come on this connection
    offline_t: float | None = None  # when it counts as offline, unless it says `online` first
    said_offline: bool = False
    offline_before_us: bool = False


class FleetNews:
    def __init__(
        self, store: SubscriberStore, since: float, keepalive: float, offline: HostOffline | None = None
    ) -> None:
        """`since` is when this subscriber first started. Retained alerts that were over by then are not news."""
        self._store = store
        self._revisions = OrderedDict(store.revisions())
        self._hosts = {name: _KnownHost(outage=alert) for name, alert in store.hosts().items()}
        self._firing: dict[tuple[str, str], Message] = {}
        self._reminders: dict[tuple[str, str], int] = {}  # the last that was passed on
        self._since = since
        self._first_connection = False
        self.configure(keepalive, offline or HostOffline())

    def configure(self, keepalive: float, offline: HostOffline) -> None:
        self._offline = offline
        # If our own link is dead, we must notice that first. It takes up to two keep-alive periods.
        self._slack = max(_LEAST_SLACK, 3 * keepalive, offline.after)

    def retire(self, name: str, now: Now) -> list[Message]:
        """Expect nothing more of a host. Returns the end of its `host_offline`, if that was firing."""
        self._store.forget_host(name)
        return _end_outage(self._hosts.pop(name, _KnownHost()), now)

    def hosts(self) -> list[str]:
        return list(self._hosts)

    def came_from_a_host(self, alert: Message) -> bool:
        return alert.key in self._revisions

    def firing(self) -> list[Message]:
        return [*self._firing.values(), *(host.outage for host in self._hosts.values() if host.outage)]

    def connected(self, *, first_ever: bool) -> None:
        """The broker will now replay the present. It will not tell us what was cleared meanwhile."""
        self._first_connection = first_ever
        self._firing = {}
        self._hosts = {name: _KnownHost(outage=host.outage) for name, host in self._hosts.items()}

    def expect_hosts(self, by_t: float) -> None:
        """A broker that has restarted knows nothing of a host that died meanwhile, but we do."""
        for host in self._hosts.values():
            if not host.heard:
                host.offline_t = by_t

    def receive(self, received: Incoming, now: Now) -> list[Message]:
        """Returns what to announce. Raises BadMessageError."""
        if received.kind is TopicKind.STATUS:
            return self._receive_status(received, now)
        if not received.payload:
            if received.kind is TopicKind.ACTIVE:
                self._firing.pop((received.host, received.item), None)
            return []
        sent = read_alert(received, now.wall)
        # A reminder of an alert that we have missed is the alert itself.
        message = replace(sent, reminder=0, silenced_by=None)
        if received.kind is TopicKind.ACTIVE:
            if message.kind != "condition":
                raise BadMessageError("only conditions belong under active/")
        elif received.kind is not TopicKind.ALERTS and self._was_before_us(message.at):
            return []
        key = message.key
        known = self._revisions.get(key, 0)
        if message.kind == "condition" and message.revision >= known:
            if message.state == "firing":
                self._firing[key] = message
            else:
                self._firing.pop(key, None)
        self._remember(message, known)
        if message.revision == known and self._is_new_reminder(sent, received):
            return [sent]
        if message.revision <= known:
            return []
        self._reminders.pop(key, None)
        missed_its_firing = message.state == "resolved" and message.revision > known + 1
        if missed_its_firing and not self._was_before_us(message.started_at):
            return [replace(message, state="firing", revision=message.revision - 1, late=True), message]
        return [message]

    def newly_offline(self, now: Now) -> list[Message]:
        alerts: list[Message] = []
        if not self._offline.enabled:
            return alerts
        for name, host in self._hosts.items():
            if host.outage is None and host.offline_t is not None and now.t >= host.offline_t:
                summary = f"{name} is offline, so you will get no alerts from it"
                # A host that was down before our first start is worth a line, not a page.
                severity = self._offline.severity
                if host.offline_before_us and severity == "high":
                    severity = "medium"
                alert = outage(HOST_OFFLINE.name, severity, name, summary, _OFFLINE_HINT, now.wall)
                host.outage = replace(alert, late=host.offline_before_us)
                self._store.remember_host(name, host.outage)
                alerts.append(host.outage)
        return alerts

    def _is_new_reminder(self, message: Message, received: Incoming) -> bool:
        key = message.key
        if received.kind is not TopicKind.ALERTS or message.state != "firing":
            return False
        if message.reminder <= 0 or message.reminder == self._reminders.get(key):
            return False
        self._reminders[key] = message.reminder
        return True

    def _was_before_us(self, moment: str) -> bool:
        return (epoch(moment) or 0.0) < self._since

    def _remember(self, message: Message, known: int) -> None:
        key = message.key
        if message.revision > known:
            self._revisions[key] = message.revision
            self._store.remember_alert(*key, message.revision)
        self._revisions.move_to_end(key)
        if len(self._revisions) > _REMEMBERED:
            oldest, _ = self._revisions.popitem(last=False)
            self._reminders.pop(oldest, None)
            self._store.forget_alert(*oldest)

    def _receive_status(self, received: Incoming, now: Now) -> list[Message]:
        name = received.host
        if not received.payload:
            return self.retire(name, now)
        if received.payload not in {ONLINE, OFFLINE}:
            raise BadMessageError("a status is online or offline")
        if name not in self._hosts:
            self._hosts[name] = _KnownHost(offline_before_us=received.retained and self._first_connection)
            self._store.remember_host(name, None)
        host = self._hosts[name]
        host.heard = True
        if received.payload == OFFLINE:
            if not host.said_offline:
                host.said_offline = True
                host.offline_t = now.t + self._offline.after
            return []
        host.said_offline = False
        host.offline_before_us = False
        host.offline_t = None
        if received.repeat is not None:
            # A broker that crashed may come back with the `online` of a host that has since died.
            host.offline_t = now.t + received.repeat + self._slack
            if received.retained:
                # So only the repeat itself ends an outage.
                return []
        if host.outage:
            self._store.remember_host(name, None)
        return _end_outage(host, now)


def _end_outage(host: _KnownHost, now: Now) -> list[Message]:
    if host.outage is None:
        return []
    ended = resolved(host.outage, now.wall)
    host.outage = None
    return [ended]


def outage(rule: str, severity: Severity, host: str, summary: str, hint: str, wall: float) -> Message:
    return replace(notice(rule, severity, host, summary, hint, wall), kind="condition")
