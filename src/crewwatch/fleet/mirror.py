"""A copy of the broker's retained topics, for the fleet view, fleet usage and the subscriber.

A broker replays its retained messages to each new subscription. The replay has no end mark, and whatever overflows the
client's queue is dropped in silence. So a large replay is asked for again, a few hosts at a time.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import aiomqtt

from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.messages import JobView, Message, RunView, SilenceView
from crewwatch.core.units import plural
from crewwatch.delivery.base import OutputError
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.control import read_silence
from crewwatch.fleet.incoming import (
    BadMessageError,
    Incoming,
    incoming,
    read_alert,
    read_day,
    read_job,
    read_report,
    read_run,
)
from crewwatch.fleet.link import Link
from crewwatch.fleet.subscriber_store import SubscriberReport
from crewwatch.fleet.topics import OFFLINE, ONLINE, TopicKind, topic_filter
from crewwatch.usage.totals import DayUsage

K = TypeVar("K")
V = TypeVar("V")

_QUIET = 0.5
_LONGEST_GATHER = 15.0
# A client's queue may hold as few messages as this.
_SMALL_REPLAY = 100
_HOSTS_AT_ONCE = 5
# AWS IoT allows 8 filters in one request.
_STATUSES_AT_ONCE = 8


@dataclass(slots=True)
class RetainedHost:
    """Each table's keys are the last levels of the topics."""

    online: bool | None = None
    runs: dict[str, RunView] = field(default_factory=dict)
    jobs: dict[str, JobView] = field(default_factory=dict)
    alerts: dict[tuple[TopicKind, str], Message] = field(default_factory=dict)
    silences: dict[str, SilenceView] = field(default_factory=dict)
    days: dict[str, DayUsage] = field(default_factory=dict)
    reports: dict[str, SubscriberReport] = field(default_factory=dict)


class FleetMirror:
    """It serves one link, and must be given every message of that link while `subscribe` and `gather` run."""

    def __init__(self, link: Link, prefix: str, kinds: Sequence[TopicKind], passing: Sequence[TopicKind] = ()) -> None:
        """It holds each host's status, and the topics of these `kinds`.

        The `passing` kinds are replayed but not held. They are asked for only one host at a time, so that they never
        crowd live messages out of the broker's queue.
        """
        self.hosts: dict[str, RetainedHost] = defaultdict(RetainedHost)
        self.refused: list[str] = []  # the filters that the broker's ACL denies
        self.missed_at_first = 0
        self._link = link
        self._prefix = prefix
        self._kinds = (TopicKind.STATUS, *kinds)
        self._passing = passing
        self._replayed: set[str] = set()
        self._changed: set[str] = set()  # topics published during the replay
        self._unreadable: set[str] = set()
        self._gathering = True
        self._timed_out = False

    def receive(self, message: aiomqtt.Message) -> Incoming:
        """Raises BadMessageError."""
        received = incoming(self._prefix, message)
        if received.kind in self._kinds:
            if message.retain:
                self._replayed.add(message.topic.value)
            elif self._gathering:
                self._changed.add(message.topic.value)
            self._hold(received)
        return received

    async def follow(self) -> None:
        """For a link that carries nothing else. It ends with the link."""
        async for message in self._link.messages:
            try:
                self.receive(message)
            except BadMessageError:
                self._unreadable.add(message.topic.value)
            else:
                self._unreadable.discard(message.topic.value)

    async def subscribe(self) -> None:
        """Raises OutputError if not even the hosts' statuses may be read."""
        link = self._link
        # At QoS 1 a broker would queue the replay, and drop what does not fit.
        if self._passing:
            self.refused += await link.listen(*self._filters(["+"], self._passing), qos=0, replay=False)
            if not link.is_version_5:
                await link.wait_for_replay(_QUIET)
        self.refused += await link.listen(*self._filters(["+"], self._kinds), qos=0)
        if (statuses := topic_filter(self._prefix, "+", TopicKind.STATUS)) in self.refused:
            raise OutputError(f"the broker's ACL does not allow reading {statuses}")

    async def gather(self, expected_hosts: Iterable[str] = ()) -> None:
        """Wait until the replay is over. Raises MqttError."""
        await self._link.wait_for_replay(_QUIET)
        await self._ask_for_statuses([name for name in expected_hosts if self.hosts[name].online is None])
        if self._passing:
            await self._ask_by_host(1)
        elif len(self._replayed) >= _SMALL_REPLAY:
            await self._ask_by_host(_HOSTS_AT_ONCE)
        self._gathering = False

    async def gather_in_time(self) -> None:
        """As `gather`, but it settles for what has come within a time limit."""
        try:
            async with asyncio.timeout(_LONGEST_GATHER):
                await self.gather()
        except (TimeoutError, aiomqtt.MqttError):
            # A broker that drops part of a replay may drop its answers too. `follow` tells if the link is lost.
            self._timed_out = True
            self._gathering = False

    def replay_problem(self) -> str | None:
        """Why the broker may not have sent everything."""
        if not self._link.retains:
            return "the broker keeps no retained messages. Turn them on there (`retain_available` in mosquitto)"
        if self._timed_out:
            return "the broker took too long to send its retained messages"
        if not self._replayed:
            return (
                "the broker sent no retained messages. No daemon has connected since it started, its ACL hides them, "
                "or it sends none to a wildcard subscription"
            )
        if self.refused:
            return f"the broker's ACL hides {self.refused[0]}; allow reading {self._prefix}/#"
        return None

    def reading_problem(self) -> str | None:
        if not self._unreadable:
            return None
        return f"{plural(len(self._unreadable), 'topic')} could not be read, such as {min(self._unreadable)}"

    def _filters(self, hosts: Sequence[str], kinds: Sequence[TopicKind]) -> list[str]:
        return [topic_filter(self._prefix, host, kind) for host in hosts for kind in kinds]

    async def _ask_for_statuses(self, hosts: list[str]) -> None:
        """Some brokers replay a retained message only to a filter with no wildcard, and only after a moment."""
        for first in range(0, len(hosts), _STATUSES_AT_ONCE):
            filters = self._filters(hosts[first : first + _STATUSES_AT_ONCE], [TopicKind.STATUS])
            await self._link.listen(*filters, qos=0)
            await asyncio.sleep(_QUIET / 2)
            await self._link.unsubscribe(filters)

    async def _ask_by_host(self, at_once: int) -> None:
        first_replay = set(self._replayed)
        hosts = list(self.hosts)
        if not hosts:
            return
        for first in range(0, len(hosts), at_once):
            filters = self._filters(hosts[first : first + at_once], [*self._kinds, *self._passing])
            await self._link.listen(*filters, qos=0)
            # The broker's answer to this comes behind the replay.
            await self._link.unsubscribe(filters)
        await self._link.wait_for_replay(_QUIET)
        self.missed_at_first = len(self._replayed - first_replay - self._changed)

    def _hold(self, received: Incoming) -> None:
        host = self.hosts[received.host]
        if received.kind is TopicKind.STATUS:
            host.online = {ONLINE: True, OFFLINE: False}.get(received.payload)
        elif received.kind is TopicKind.RUNS:
            _update(host.runs, received.item, received, read_run)
        elif received.kind is TopicKind.JOBS:
            _update(host.jobs, received.item, received, read_job)
        elif received.kind is TopicKind.SILENCES:
            _update(host.silences, received.item, received, read_silence)
        elif received.kind is TopicKind.USAGE:
            _update(host.days, received.item, received, read_day)
        elif received.kind is TopicKind.SUBSCRIBERS:
            _update(host.reports, received.item, received, lambda it: read_report(it, time.time()))
        else:
            _update(host.alerts, (received.kind, received.item), received, lambda it: read_alert(it, time.time()))


def _update(table: dict[K, V], key: K, received: Incoming, read: Callable[[Incoming], V]) -> None:
    """An empty payload clears a topic."""
    if received.payload:
        table[key] = read(received)
    else:
        table.pop(key, None)


@contextlib.asynccontextmanager
async def mirrored(settings: Mqtt, kinds: Sequence[TopicKind]) -> AsyncIterator[tuple[FleetMirror, asyncio.Task[None]]]:
    """A mirror, once its retained topics have arrived, and the task that keeps it current.

    Raises OutputError if the broker cannot be reached. The task raises if it is lost later.
    """
    async with Connector(settings).connect(Login(f"crewwatch-view-{secrets.token_hex(4)}")) as link:
        mirror = FleetMirror(link, settings.prefix, kinds)
        following = asyncio.create_task(mirror.follow())
        try:
            await mirror.subscribe()
            await mirror.gather_in_time()
            if following.done():
                following.result()
            yield mirror, following
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
