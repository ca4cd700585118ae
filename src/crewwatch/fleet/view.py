"""The fleet as its retained topics show it, for commands with `--fleet`."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiomqtt

from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.messages import FleetStatus, HostView, Message, RunView, SilenceView
from crewwatch.core.units import iso, plural
from crewwatch.delivery.base import RECENT_FOR, SinkError
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.control import read_silence
from crewwatch.fleet.incoming import BadMessageError, Incoming, incoming, read_alert, read_run
from crewwatch.fleet.link import Link
from crewwatch.fleet.topics import OFFLINE, ONLINE, TopicKind, topic_filter

_FIRST_KINDS = (TopicKind.STATUS, TopicKind.ACTIVE, TopicKind.RUNS)
# An ACL that was written for the first release may refuse these.
_LATER_KINDS = (TopicKind.FINDINGS, TopicKind.ACKED, TopicKind.RESOLVED, TopicKind.SILENCES)
_QUIET = 0.5
_LONGEST_GATHER = 15.0
# Brokers drop what overflows a client's queue, which may hold as few as this. A larger replay is checked.
_SMALL_REPLAY = 100
_HOSTS_AT_ONCE = 5


@dataclass(slots=True)
class _RetainedHost:
    online: bool | None = None
    runs: dict[str, RunView] = field(default_factory=dict)
    alerts: dict[tuple[TopicKind, str], Message] = field(default_factory=dict)  # by topic
    silences: dict[str, SilenceView] = field(default_factory=dict)

    def listed_alerts(self, since: str, *, everything: bool) -> list[Message]:
        """An alert is on two topics for a moment, while it moves from one to the other."""
        oldest_first = sorted(self.alerts.values(), key=lambda alert: (alert.revision, bool(alert.acked_at)))
        newest = {alert.id: alert for alert in oldest_first}
        listed = []
        for alert in newest.values():
            is_firing_condition = alert.kind == "condition" and alert.state == "firing"
            if alert.at < since and not is_firing_condition:
                continue
            is_loud_finding = alert.kind == "finding" and alert.severity != "low"
            if everything or (not alert.acked_at and (is_firing_condition or is_loud_finding)):
                listed.append(alert)
        return sorted(listed, key=lambda alert: alert.at)


class Fleet:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._hosts: dict[str, _RetainedHost] = defaultdict(_RetainedHost)
        self._replayed: set[str] = set()
        self._changed: set[str] = set()  # topics published during the replay
        self._unreadable: set[str] = set()
        self._missed_at_first = 0
        self._gathering = True
        self._timed_out = False
        self._retains = True
        self._kinds: tuple[TopicKind, ...] = _FIRST_KINDS

    def status(self, since: float = RECENT_FOR, *, everything: bool = False) -> FleetStatus:
        """Findings are shown for `since` seconds. `everything` adds low ones, and what is acknowledged or resolved."""
        wall = time.time()
        earliest = iso(max(0.0, wall - since))
        now = iso(wall)
        hosts = [
            HostView(
                host=name,
                online=host.online is True,
                stale=host.online is not True,
                alerts=host.listed_alerts(earliest, everything=everything),
                runs=[host.runs[item] for item in sorted(host.runs)],
                silences=[silence for silence in host.silences.values() if silence.until > now],
            )
            for name, host in sorted(self._hosts.items())
            if host.online is not None or host.runs or host.alerts
        ]
        return FleetStatus(hosts=hosts, incomplete=self._doubt())

    async def follow(self, link: Link) -> None:
        async for message in link.messages:
            self._receive(message)

    async def gather(self, link: Link) -> None:
        """Subscribe, and wait for the broker's replay. `follow` must be running."""
        self._retains = link.retains
        # At QoS 1 a broker would queue the replay, and drop what does not fit.
        await link.listen(*(topic_filter(self._prefix, "+", kind) for kind in _FIRST_KINDS), qos=0)
        try:
            async with asyncio.timeout(_LONGEST_GATHER):
                await link.wait_for_replay(_QUIET / 2)
                with contextlib.suppress(SinkError):
                    await link.listen(*(topic_filter(self._prefix, "+", kind) for kind in _LATER_KINDS), qos=0)
                    self._kinds += _LATER_KINDS
                await link.wait_for_replay(_QUIET)
                if len(self._replayed) >= _SMALL_REPLAY:
                    await self._ask_host_by_host(link)
        except (TimeoutError, aiomqtt.MqttError):
            # A broker that drops part of a replay may drop its answers too. `follow` tells if the link is lost.
            self._timed_out = True
        self._gathering = False

    async def _ask_host_by_host(self, link: Link) -> None:
        """Each of these replays should be small enough to arrive whole."""
        first_replay = set(self._replayed)
        names = list(self._hosts)
        for first in range(0, len(names), _HOSTS_AT_ONCE):
            some = names[first : first + _HOSTS_AT_ONCE]
            await link.ask_for_replay([topic_filter(self._prefix, name, kind) for name in some for kind in self._kinds])
        await link.wait_for_replay(_QUIET)
        self._missed_at_first = len(self._replayed - first_replay - self._changed)

    def _receive(self, message: aiomqtt.Message) -> None:
        topic = message.topic.value
        if message.retain:
            self._replayed.add(topic)
        elif self._gathering:
            self._changed.add(topic)
        try:
            self._update(incoming(self._prefix, message))
        except BadMessageError:
            self._unreadable.add(topic)
        else:
            self._unreadable.discard(topic)

    def _update(self, received: Incoming) -> None:
        host = self._hosts[received.host]
        if received.kind is TopicKind.STATUS:
            host.online = {ONLINE: True, OFFLINE: False}.get(received.payload)
        elif received.kind is TopicKind.RUNS:
            if received.payload:
                host.runs[received.item] = read_run(received)
            else:
                host.runs.pop(received.item, None)
        elif received.kind is TopicKind.SILENCES:
            if received.payload:
                host.silences[received.item] = read_silence(received)
            else:
                host.silences.pop(received.item, None)
        elif received.payload:
            host.alerts[received.kind, received.item] = read_alert(received, time.time())
        else:
            host.alerts.pop((received.kind, received.item), None)

    def _doubt(self) -> str | None:
        """Why hosts, runs or alerts may be missing."""
        if not self._retains:
            return "the broker keeps no retained messages. Turn them on there (`retain_available` in mosquitto)"
        if self._timed_out:
            return "the broker took too long to send its retained messages"
        if not self._replayed:
            return (
                "the broker sent no retained messages. No daemon has connected since it started, its ACL hides them, "
                "or it sends none to a wildcard subscription"
            )
        if TopicKind.FINDINGS not in self._kinds:
            return f"the broker's ACL hides findings and silences; allow reading {self._prefix}/#"
        if self._missed_at_first:
            missed = plural(self._missed_at_first, "retained message")
            return f"the broker left out {missed} at first, and may have left out more"
        unknown = sum(host.online is None and bool(host.runs or host.alerts) for host in self._hosts.values())
        if unknown:
            return f"the broker sent no status for {plural(unknown, 'host')}"
        if self._unreadable:
            return f"{plural(len(self._unreadable), 'topic')} could not be read, such as {min(self._unreadable)}"
        return None


@contextlib.asynccontextmanager
async def followed_fleet(settings: Mqtt) -> AsyncIterator[tuple[Fleet, asyncio.Task[None]]]:
    """The fleet, once its retained topics have arrived, and the task that keeps it current.

    Raises SinkError if the broker cannot be reached. The task raises if it is lost later.
    """
    fleet = Fleet(settings.prefix)
    async with Connector(settings).connect(Login(f"crewwatch-view-{secrets.token_hex(4)}")) as link:
        following = asyncio.create_task(fleet.follow(link))
        try:
            await fleet.gather(link)
            if following.done():
                following.result()
            yield fleet, following
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
