"""The central subscriber: every host's alerts, once each, to the terminal and to the configured outputs."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog
import uvloop
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import AlertChange
from crewwatch.core.alerting.messages import Message, resolved
from crewwatch.core.alerting.notices import BROKER_OFFLINE, NOTICES
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Now
from crewwatch.delivery.alerts import as_alert
from crewwatch.delivery.base import Output, OutputError, Present
from crewwatch.delivery.configured import relays
from crewwatch.delivery.outbox import Outbox
from crewwatch.delivery.outputs.log import LogOutput
from crewwatch.delivery.runner import Delivery, DeliveryStore
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.control import read_request
from crewwatch.fleet.incoming import BadMessageError, Incoming, SkipLog, read_alert
from crewwatch.fleet.link import Link, Publication, log_refused, until_one_ends
from crewwatch.fleet.mirror import FleetMirror
from crewwatch.fleet.news import FleetNews, outage
from crewwatch.fleet.own_alerts import OwnAlerts
from crewwatch.fleet.requests import RequestHandler
from crewwatch.fleet.subscriber_marks import SubscriberMarks
from crewwatch.fleet.subscriber_store import SubscriberState
from crewwatch.fleet.topics import EVERY_HOST, PAST_ALERTS, REPEAT_ONLINE, TopicKind, topic_filter
from crewwatch.system.systemd import Notifier

_RECONNECT = 1.0
_TICK = 0.5
_DRAIN_ON_EXIT = 3.0
# A host may need one keep-alive period to notice that its link is dead, and this long to connect again.
_HOST_RECONNECT = 8.0
log = structlog.get_logger()


def run(load: Callable[[], Settings], folder: Path, own_log: LogOutput, session: str | None) -> None:
    """Until SIGTERM or SIGINT. `load` is called again on SIGHUP. Raises UsageError at start-up."""
    # Until the loop takes it over, a reload must not kill us.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    own_log.install()
    try:
        setup = prepare(load())
        with contextlib.closing(SubscriberState(folder, session)) as state:
            uvloop.run(_Subscriber(setup, state, own_log, session).run(load))
    finally:
        own_log.close()


class SubscriberSetup(NamedTuple):
    settings: Settings
    connector: Connector
    outputs: list[Output]


def prepare(settings: Settings) -> SubscriberSetup:
    """Raises UsageError if a subscriber cannot run with these settings."""
    return SubscriberSetup(settings, Connector(settings.mqtt), relays(settings))


class _Subscriber:
    def __init__(self, setup: SubscriberSetup, state: SubscriberState, own_log: LogOutput, session: str | None) -> None:
        self._settings, self._connector, self._outputs = setup
        settings = setup.settings
        self._log = own_log
        self._state = state
        self._store = store = state.store
        if store.meta("since") is None:
            store.set_meta("since", time.time())
            store.set_meta("session", secrets.token_hex(4))
        state.commit()
        self._reconnect = asyncio.Event()
        self._news = FleetNews(store, store.meta("since"), setup.connector.keepalive, settings.host_offline)
        self._marks = SubscriberMarks(store, state.folder, state.own_folder)
        self._handler = RequestHandler(state.own_folder, settings.watch.host, "subscriber")
        self._login = Login(
            f"crewwatch-subscribe-{session or store.meta('session')}",
            lasting=state.durable or bool(session),
        )
        # With no session name, the log begins with every firing condition, even one announced before.
        self._printed: set[str] | None = None if session else set()
        self._down_t: float | None = time.monotonic()
        saved_outage = store.meta("broker_offline")
        self._outage = msgspec.json.decode(saved_outage, type=Message) if saved_outage else None
        self._skips = SkipLog()
        stored = {name: store.outbox(name) for name in store.outputs()}
        self._outbox = Outbox(settings.store.outbox, stored, self._mirror)
        self._own_alerts = OwnAlerts(store, settings.watch.host)
        self._delivery = Delivery(
            self._outbox,
            Present(firing=self._conditions, marks=self._marks.current, healthy=lambda: self._down_t is None),
            DeliveryStore(store.meta("delivery") or "", self._remember, self._record, self._commit),
            self._marks.silence_for,
        )
        # Earlier releases kept no report.
        for alert in self._delivery.firing():
            self._record(AlertChange(as_alert(alert), announce=False))

    def _conditions(self) -> list[Message]:
        """Those that a silence holds back are included."""
        alerts = self._news.firing()
        if self._outage:
            alerts.append(self._outage)
        return [self._labelled(alert) for alert in alerts]

    def _labelled(self, message: Message) -> Message:
        """A host's own labels win over ours."""
        if not self._settings.labels:
            return message
        return replace(message, labels=self._settings.labels | message.labels)

    async def run(self, load: Callable[[], Settings]) -> None:
        systemd = Notifier()
        self._apply_settings()
        working = asyncio.gather(self._keep_following(), self._keep_ticking(systemd))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, working.cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload, load)
        systemd.send("READY=1")
        with contextlib.suppress(asyncio.CancelledError):
            await working
        systemd.send("STOPPING=1")
        await self._delivery.stop(_DRAIN_ON_EXIT)
        log.info("stopped")

    def _reload(self, load: Callable[[], Settings]) -> None:
        before = self._settings
        try:
            setup = prepare(load())
            if setup.settings.watch.host != before.watch.host:
                raise UsageError("watch.host changes only on a restart.")
        except UsageError as error:
            log.error("reload_failed", reason=str(error), effect="the old settings stay in force")
            return
        self._settings, self._connector, self._outputs = setup
        self._apply_settings()
        if (self._settings.mqtt, self._settings.host_offline) != (before.mqtt, before.host_offline):
            self._reconnect.set()
        log.info("reloaded")

    def _apply_settings(self) -> None:
        self._outbox.set_limit(self._settings.store.outbox)
        self._delivery.apply([self._log, *self._outputs], self._settings)
        self._news.configure(self._connector.keepalive, self._settings.host_offline)

    def _mirror(self, output: str, number: int, message: Message | None) -> None:
        self._store.mirror(output, number, message)
        if message is None:
            asyncio.get_running_loop().call_soon(self._state.commit)

    def _remember(self, text: str) -> None:
        self._store.set_meta("delivery", text)

    def _record(self, change: AlertChange) -> None:
        message = change.alert.message
        if message.rule in NOTICES and not self._news.came_from_a_host(message):
            self._own_alerts.record(change.alert)

    def _commit(self) -> None:
        if self._own_alerts.has_changed:
            self._own_alerts.refresh(self._marks.current(), time.time())
        self._state.commit()

    def _report_topic(self) -> str:
        """A session's name may be unsafe in a topic."""
        name = hashlib.sha256(os.fsencode(self._login.identifier)).hexdigest()[:12]
        return f"{self._settings.mqtt.prefix}/{EVERY_HOST}/{TopicKind.SUBSCRIBERS}/{name}"

    async def _keep_following(self) -> None:
        while True:
            self._reconnect.clear()
            await until_one_ends(asyncio.create_task(self._follow()), asyncio.create_task(self._reconnect.wait()))
            self._down_t = self._down_t or time.monotonic()

    async def _follow(self) -> None:
        """Stay connected to the broker of the present settings."""
        broker = self._connector.broker
        prefix = self._settings.mqtt.prefix
        fleet_name = f"{broker.host}:{broker.port}/{prefix}"
        if self._store.meta("fleet") != fleet_name:
            # Hosts that we knew through another broker or prefix are not expected on this one.
            now = _now()
            for name in self._news.hosts():
                self._announce(self._news.retire(name, now))
        problem = None
        while True:
            try:
                async with self._connector.connect(self._login) as link:
                    self._news.connected(first_ever=self._store.meta("fleet") != fleet_name)
                    mirror = FleetMirror(link, prefix, [TopicKind.ACTIVE, TopicKind.SILENCES], passing=PAST_ALERTS)
                    await until_one_ends(
                        asyncio.create_task(self._receive_all(link, mirror)),
                        asyncio.create_task(self._subscribe(link, mirror, fleet_name)),
                    )
            except OutputError as error:
                if self._down_t is None:
                    self._down_t = time.monotonic()
                    problem = None
                if str(error) != problem:
                    problem = str(error)
                    log.warning("broker_down", reason=problem, action="trying again")
            await asyncio.sleep(_RECONNECT)

    async def _subscribe(self, link: Link, mirror: FleetMirror, fleet_name: str) -> None:
        """Then it publishes our own alerts. It ends only if it fails."""
        prefix = self._settings.mqtt.prefix
        if refused := await link.listen(topic_filter(prefix, "+", TopicKind.ALERTS)):
            raise OutputError(f"the broker's ACL does not allow reading {refused[0]}")
        if self._settings.mqtt.accept_control:
            log_refused(await link.listen(topic_filter(prefix, "+", TopicKind.CONTROL)))
        await mirror.subscribe()
        log_refused(mirror.refused)
        # At QoS 1 our session also gets the silences that are set or ended while we are away.
        await link.listen(topic_filter(prefix, "+", TopicKind.SILENCES), replay=False)
        self._down_t = None
        self._store.set_meta("fleet", fleet_name)
        self._state.commit()
        log.info("ready", broker=repr(self._connector.broker))
        if shortcomings := link.shortcomings():
            log.warning("broker_limited", reason=shortcomings)
        await mirror.gather(expected_hosts=self._news.hosts())
        patience = max(self._connector.keepalive + _HOST_RECONNECT, self._settings.host_offline.after)
        if link.retains:
            self._marks.forget_removed(mirror.hosts, time.time())
        else:
            # A host that stayed connected is heard only when it repeats its status.
            patience += REPEAT_ONLINE
        self._news.expect_hosts(time.monotonic() + patience)
        self._print_firing()
        await self._own_alerts.keep_publishing(link, self._report_topic())

    async def _receive_all(self, link: Link, mirror: FleetMirror) -> None:
        async for message in link.messages:
            try:
                await self._receive(link, mirror.receive(message))
            except BadMessageError as error:
                self._skips.note(message, error)
            # Only now that it is stored may the broker forget it.
            link.acknowledge(message)

    async def _receive(self, link: Link, received: Incoming) -> None:
        """Raises BadMessageError."""
        now = _now()
        if received.kind is TopicKind.CONTROL:
            await self._handle_request(link, received)
        elif received.kind is TopicKind.SILENCES:
            self._marks.hear_silence(received, now.wall)
            self._state.commit()
        else:
            if received.payload and received.kind in {TopicKind.ACTIVE, TopicKind.ACKED}:
                self._marks.hear_ack(read_alert(received, now.wall), now.wall)
            news = self._news.receive(received, now)
            self._announce([alert for alert in news if not alert.reminder or self._passes_on(alert, now.wall)])

    def _passes_on(self, reminder: Message, wall: float) -> bool:
        """Not if we send reminders of our own, or know that the alert has been acknowledged."""
        return not self._settings.notify.repeat and not self._marks.current().mark(reminder, wall).acked_at

    async def _handle_request(self, link: Link, received: Incoming) -> None:
        # The broker may have kept the subscription from before the setting was turned off.
        if not self._settings.mqtt.accept_control:
            return
        wall = time.time()
        request = read_request(received, wall)
        marks = self._marks.current()
        findings = [message for message in self._outbox.recent() if message.kind == "finding"]
        announced = [*findings, *self._own_alerts.announced(), *self._delivery.firing()]
        host = None if received.host == EVERY_HOST else received.host
        if receipt := await self._handler.handle(request, host, [marks.mark(alert, wall) for alert in announced]):
            # A receipt goes out behind the topic that its request has changed.
            self._own_alerts.refresh(self._marks.current(), wall)
            await self._own_alerts.publish(link, self._report_topic())
            topic = topic_filter(self._settings.mqtt.prefix, EVERY_HOST, TopicKind.RECEIPTS)
            if refusal := await link.send(Publication(topic, msgspec.json.encode(receipt))):
                log.warning("receipt_refused", reason=refusal.reason, fix=f"allow writing {topic} in the broker's ACL")

    async def _keep_ticking(self, systemd: Notifier) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now = _now()
            self._own_alerts.refresh(self._marks.current(), now.wall)
            self._announce(self._outage_news(now))
            systemd.send("WATCHDOG=1")

    def _outage_news(self, now: Now) -> list[Message]:
        if self._down_t is None:
            alerts = self._news.newly_offline(now)
            if self._outage:
                alerts.insert(0, resolved(self._outage, now.wall))
                self._outage = None
                self._store.set_meta("broker_offline", None)
            return alerts
        if self._outage is None and now.t - self._down_t >= self._connector.keepalive:
            summary = f"The broker {self._connector.broker} cannot be reached, so you will get no alerts from any host"
            hint = "Check the broker and the network. Each host keeps its alerts until it is back."
            host = self._settings.watch.host
            self._outage = outage(BROKER_OFFLINE.name, BROKER_OFFLINE.severity, host, summary, hint, now.wall)
            self._store.set_meta("broker_offline", msgspec.json.encode(self._outage))
            return [self._outage]
        return []

    def _announce(self, messages: list[Message]) -> None:
        if self._printed is not None:
            self._printed.update(message.id for message in messages)
        self._delivery.announce([self._labelled(message) for message in messages], time.time())

    def _print_firing(self) -> None:
        if self._printed is not None:
            queue = self._outbox.queues[LogOutput.name]
            for alert in self._delivery.present_for(LogOutput.name).firing():
                if alert.id not in self._printed:
                    queue.stage(alert)
            self._state.commit()
            queue.release()
            self._printed = None


def _now() -> Now:
    return Now(time.monotonic(), time.time())
