"""The MQTT output: it publishes the queue's alerts, and keeps the host's retained topics up to date."""

import asyncio
import contextlib
import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import aiomqtt
import msgspec
import structlog

from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.messages import Message
from crewwatch.delivery.base import RECENT_FOR, Output, OutputError, Present
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.link import BrokerRefusal, Link, LostError, Publication, log_refused, until_one_ends
from crewwatch.fleet.refusals import Refusals
from crewwatch.fleet.requests import RequestHandler, RequestListener
from crewwatch.fleet.retained import RetainedState
from crewwatch.fleet.topics import (
    DAEMON_PROPERTY,
    OFFLINE,
    ONLINE,
    PAST_ALERTS,
    REPEAT_ONLINE,
    REPEAT_PROPERTY,
    TopicKind,
    alert_topic,
    topic_filter,
)

# The broker replays our own retained topics right after we subscribe. After that it would only echo what we publish.
_LISTEN_FOR = 3.0
_SUBSCRIBE_AGAIN = 600.0
_OWN_KINDS = (TopicKind.ACTIVE, *PAST_ALERTS, TopicKind.RUNS, TopicKind.JOBS, TopicKind.USAGE, TopicKind.SILENCES)
# A subscriber that was away for longer should get a fresh reminder, or none.
_REMINDER_LASTS = 600
_RECONNECT_AFTER_REFUSAL = 0.1
# Each retry may cost the connection, so only pages are retried often.
_LONGEST_ALERT_PAUSE = 10.0
_LONGEST_STATE_PAUSE = 60.0
_THIS_DAEMON = os.urandom(4).hex()
log = structlog.get_logger()


def daemon_login(settings: Mqtt, host: str, instance: str) -> Login:
    """`instance` tells apart daemons on one host, which must not take over each other's connection."""
    # With one id, two machines of one name would throw each other off the broker, and never hear of each other.
    # A lasting session is known by its id, so that one stays as it was.
    machine = b"" if settings.accept_control else _machine_id()
    digest = hashlib.sha256(os.fsencode(instance) + machine).hexdigest()
    will = aiomqtt.Will(topic_filter(settings.prefix, host, TopicKind.STATUS), OFFLINE, qos=1, retain=True)
    # In a lasting session, the broker keeps the requests that come while the host is offline.
    return Login(f"crewwatch-{host}-{digest[:6]}", will, lasting=settings.accept_control)


def _machine_id() -> bytes:
    try:
        return Path("/etc/machine-id").read_bytes()
    except OSError:
        return b""


class _OfferResult(NamedTuple):
    sent: bool = False
    hopeless: str | None = None  # why the broker will never take it


class MqttOutput(Output):
    name = "mqtt"
    needs_recent = True
    leaves_host = True
    pages_people = True
    takes_reminders = True
    takes_summary = True

    def __init__(self, settings: Mqtt, host: str, instance: str, handler: RequestHandler | None = None) -> None:
        """With no `handler` it does not even listen for requests."""
        self._requests = RequestListener(settings.prefix, host, handler) if handler else None
        self.settings = (settings, host)
        self.min_severity = settings.min_severity
        self._connector = Connector(settings)
        self._login = daemon_login(settings, host, instance)
        self._base = f"{settings.prefix}/{host}"
        self._status_topic = topic_filter(settings.prefix, host, TopicKind.STATUS)
        self._own_filters = [topic_filter(settings.prefix, host, kind) for kind in _OWN_KINDS]
        self._state = RetainedState(settings, host)
        # What the broker retains for us, by topic. None means that we do not know.
        self._held: dict[str, bytes | None] = {}
        # The size at which a retained topic proved too large.
        self._too_large: dict[str, int] = {}
        self._alert_refusals = Refusals(_LONGEST_ALERT_PAUSE)
        self._state_refusals = Refusals(_LONGEST_STATE_PAUSE)
        self._refused_on_this_link = False
        # After losing a link with several publishes in flight, we go singly to learn which one it was.
        self._singly = False
        self._may_subscribe_t = 0.0
        self._shortcomings: str | None = None
        self._namesake: str | None = None  # the other daemon with our host name that was last warned of

    async def serve(self, queue: OutputQueue, present: Present) -> None:
        while True:
            self._refused_on_this_link = False
            try:
                async with self._connector.connect(self._login) as link:
                    await self._serve_link(link, queue, present)
            except LostError:
                if not self._refused_on_this_link:
                    raise
                if problem := self._problem():
                    queue.report(problem)
                # Some brokers hang up on a message that they deny. Other topics must not wait for that.
                await asyncio.sleep(_RECONNECT_AFTER_REFUSAL)
            except OutputError:
                # The broker is down, so no message was to blame.
                self._alert_refusals.clear()
                self._state_refusals.clear()
                self._may_subscribe_t = 0.0
                raise

    def _problem(self) -> str | None:
        return self._alert_refusals.problem() or self._state_refusals.problem()

    async def _serve_link(self, link: Link, queue: OutputQueue, present: Present) -> None:
        # The broker may have restarted and forgotten everything.
        self._held = dict.fromkeys(self._held)
        self._state.refresh()
        if (shortcomings := link.shortcomings()) and shortcomings != self._shortcomings:
            log.warning("broker_limited", reason=shortcomings)
        self._shortcomings = shortcomings
        try:
            await until_one_ends(
                asyncio.create_task(self._listen(link, queue, present)),
                asyncio.create_task(self._deliver(link, queue, present)),
            )
        except asyncio.CancelledError:
            with contextlib.suppress(aiomqtt.MqttError, TimeoutError):
                async with asyncio.timeout(1):
                    # A silence that was set just before a reboot must get out.
                    for topic, payload in self._state.silences(present.marks()).items():
                        if self._is_change(topic, payload):
                            await link.send(self._retained(topic, payload))
                    await link.send(Publication(self._status_topic, OFFLINE, retain=True))
                    await link.leave()
            raise

    async def _listen(self, link: Link, queue: OutputQueue, present: Present) -> None:
        """Takes requests, learns of the retained topics that an earlier daemon left, and ends when the link does."""
        try:
            async for message in link.messages:
                if self._requests and message.topic.value in self._requests.topics:
                    await self._requests.receive(message, queue, present)
                elif message.topic.value == self._status_topic:
                    self._warn_of_namesake(message)
                elif message.retain and message.payload:
                    self._held.setdefault(message.topic.value, None)
                link.acknowledge(message)
        except aiomqtt.MqttError:
            # Let a publish in flight fail first, so that it is blamed.
            await asyncio.sleep(0.05)
            raise

    def _warn_of_namesake(self, status: aiomqtt.Message) -> None:
        """A retained `online` may be from a daemon that has ended. A fresh one is from one that runs."""
        daemon = dict(getattr(status.properties, "UserProperty", [])).get(DAEMON_PROPERTY)
        if not status.retain and daemon not in {None, _THIS_DAEMON, self._namesake}:
            self._namesake = daemon
            log.warning(
                "host_name_in_use",
                topic=self._base,
                effect="another daemon publishes here too, so each hides the other's runs, alerts and death",
                fix="give one of them another watch.host",
            )

    async def _deliver(self, link: Link, queue: OutputQueue, present: Present) -> None:
        online_due_t = 0.0
        subscribed = False
        listen_until: float | None = None
        while True:
            if time.monotonic() >= online_due_t and await self._say_online(link):
                online_due_t = time.monotonic() + REPEAT_ONLINE if link.is_version_5 else float("inf")
                if not link.retains:
                    self._repeat_present()
            # A receipt goes out behind the topics that its request has changed.
            receipts = self._requests.take_receipts() if self._requests else []
            await self._announce(link, queue)
            await self._mirror(link, queue, present)
            for receipt in receipts:
                await link.send(receipt)
            await self._retry_refused(link, queue)
            queue.report(self._problem())
            # Subscribe only after publishing: with echoes in between, a broker's answers each wait 40 ms for TCP.
            if not subscribed and time.monotonic() >= self._may_subscribe_t:
                await self._subscribe(link)
                subscribed = True
                listen_until = time.monotonic() + _LISTEN_FOR
            if listen_until is not None and time.monotonic() >= listen_until:
                listen_until = None
                await link.unsubscribe(self._own_filters)
            pause = present.until_next_look() if listen_until is None else 0.25
            await queue.wait(min(pause, max(1.0, online_due_t - time.monotonic())))

    def _repeat_present(self) -> None:
        """With nothing retained, a subscriber that was away learns of conditions and silences only from a repeat."""
        groups = {f"{self._base}/{TopicKind.ACTIVE}", f"{self._base}/{TopicKind.SILENCES}"}
        for topic in self._held:
            if _group_of(topic) in groups:
                self._held[topic] = None

    async def _subscribe(self, link: Link) -> None:
        """Some brokers hang up on a subscription that they deny. Then the next links do without it."""
        refused_before = self._refused_on_this_link
        self._refused_on_this_link = True
        self._may_subscribe_t = time.monotonic() + _SUBSCRIBE_AGAIN
        await link.listen(*self._own_filters, self._status_topic, qos=0)
        if self._requests:
            log_refused(await link.listen(*self._requests.topics))
        self._refused_on_this_link = refused_before
        self._may_subscribe_t = 0.0

    async def _say_online(self, link: Link) -> bool:
        properties = ((REPEAT_PROPERTY, str(REPEAT_ONLINE)), (DAEMON_PROPERTY, _THIS_DAEMON))
        online = Publication(self._status_topic, ONLINE, retain=True, user_properties=properties)
        outcome = await self._offer(link, self._state_refusals, self._status_topic, self._status_topic, online)
        return outcome.sent

    async def _announce(self, link: Link, queue: OutputQueue) -> None:
        """Publish the queue in order, except on topics that the broker is refusing."""
        for number, message in list(queue.waiting.items()):
            if self._alert_refusals.retry_t(alert_topic(self._base, message)) is None:
                await self._publish_alert(link, queue, number, message)

    async def _retry_refused(self, link: Link, queue: OutputQueue) -> None:
        """This comes last, since each try may cost the link. The topic that has waited longest goes first."""
        waiting = dict(queue.waiting)
        topics = {number: alert_topic(self._base, message) for number, message in waiting.items()}
        self._alert_refusals.keep_only({(topic, number) for number, topic in topics.items()})
        retry_t = {
            number: t for number, topic in topics.items() if (t := self._alert_refusals.retry_t(topic)) is not None
        }
        held_back: set[tuple[str, str]] = set()
        for number in sorted(retry_t, key=retry_t.__getitem__):
            topic = topics[number]
            message = waiting[number]
            # A smaller message may overtake a refused one, but not one of the same alert.
            if (topic, message.id) not in held_back:
                await self._publish_alert(link, queue, number, message)
            if number in queue.waiting:
                held_back.add((topic, message.id))

    async def _publish_alert(self, link: Link, queue: OutputQueue, number: int, message: Message) -> None:
        topic = alert_topic(self._base, message)
        publication = Publication(
            topic, msgspec.json.encode(message), expires_in=_REMINDER_LASTS if message.reminder else None
        )
        outcome = await self._offer(link, self._alert_refusals, topic, number, publication)
        if outcome.hopeless:
            queue.drop(number, outcome.hopeless)
        elif outcome.sent:
            queue.sent(number)
            if message.state == "resolved":
                self._held.setdefault(f"{self._base}/{TopicKind.ACTIVE}/{message.id}", None)

    async def _mirror(self, link: Link, queue: OutputQueue, present: Present) -> None:
        """Make the retained topics equal the present. An empty payload clears a topic."""
        wanted = self._state.wanted(present, present.recent())
        wanted |= {topic: b"" for topic in self._held if topic not in wanted}
        changes = [
            self._retained(topic, payload) for topic, payload in wanted.items() if self._is_change(topic, payload)
        ]
        waiting: set[tuple[str, object]] = {(_group_of(change.topic), change.topic) for change in changes}
        self._state_refusals.keep_only(waiting | {(self._status_topic, self._status_topic)})
        while changes:
            if self._singly:
                await self._retain(link, changes.pop(0))
            else:
                await self._retain_together(link, changes[: link.window])
                del changes[: link.window]
            if queue.waiting:
                await self._announce(link, queue)
        self._singly = self._state_refusals.problem() is not None

    def _is_change(self, topic: str, payload: bytes) -> bool:
        if topic in self._too_large and len(payload) >= self._too_large[topic]:
            return False
        return self._held.get(topic) != payload

    def _retained(self, topic: str, payload: bytes) -> Publication:
        """Past alerts expire, so that the broker clears them even if this host never returns."""
        is_past = _group_of(topic) in {f"{self._base}/{kind}" for kind in PAST_ALERTS}
        return Publication(topic, payload, retain=True, expires_in=int(RECENT_FOR) if is_past else None)

    async def _retain_together(self, link: Link, publications: list[Publication]) -> None:
        """Several at once, so that a distant broker costs one round trip and not twenty."""
        for publication in publications:
            self._held[publication.topic] = None
        try:
            answers = await link.send_together(publications)
        except aiomqtt.MqttError:
            self._singly = True
            self._refused_on_this_link = True
            raise
        for publication, answer in zip(publications, answers, strict=True):
            topic = publication.topic
            self._note(publication, self._judge(self._state_refusals, _group_of(topic), topic, publication, answer))

    async def _retain(self, link: Link, publication: Publication) -> None:
        topic = publication.topic
        self._held[topic] = None
        self._note(publication, await self._offer(link, self._state_refusals, _group_of(topic), topic, publication))

    def _note(self, publication: Publication, outcome: _OfferResult) -> None:
        topic = publication.topic
        if outcome.hopeless:
            self._too_large[topic] = len(publication.payload)
            log.warning("message_dropped", output=self.name, topic=topic, reason=outcome.hopeless)
        elif outcome.sent and publication.payload:
            self._held[topic] = publication.payload
        elif outcome.sent:
            del self._held[topic]
            self._too_large.pop(topic, None)

    async def _offer(self, link: Link, refusals: Refusals, group: str, key: object, offer: Publication) -> _OfferResult:
        """Publish one message, unless the broker has lately refused its like."""
        size = len(offer.payload)
        if refusals.is_too_large(group, key):
            refusals.forget(group, key)
            return _OfferResult(hopeless=f"the broker takes smaller messages, and hangs up on this one of {size} bytes")
        if refusals.is_paused(group, size, time.monotonic()):
            return _OfferResult()
        try:
            refusal = await link.send(offer)
        except aiomqtt.MqttError as error:
            self._refused_on_this_link = True
            problem = (
                f"{self._connector.broker} does not take our messages on {group}: {error}. "
                "Check its ACL and its limit on the size of a message."
            )
            refusals.hung_up(group, key, size, problem, time.monotonic())
            raise
        return self._judge(refusals, group, key, offer, refusal)

    def _judge(
        self, refusals: Refusals, group: str, key: object, offer: Publication, refusal: BrokerRefusal | None
    ) -> _OfferResult:
        size = len(offer.payload)
        if refusal is None:
            refusals.accepted(group, key, size)
            return _OfferResult(sent=True)
        self._refused_on_this_link = True
        if refusal.too_large:
            refusals.forget(group, key)
            return _OfferResult(hopeless=f"the broker refuses it ({size} bytes): {refusal.reason}")
        problem = f"{self._connector.broker} refuses our messages: {refusal.reason}. Check its ACL for {group}."
        refusals.denied(group, problem, time.monotonic())
        return _OfferResult()


def _group_of(retained_topic: str) -> str:
    return retained_topic.rpartition("/")[0]
