"""A connection to the broker.

This is the only module that uses private names of aiomqtt and paho. pyproject.toml bounds their versions.
"""

import asyncio
import select
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, TypeVar

import aiomqtt
import structlog
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from crewwatch.delivery.base import OutputError

T = TypeVar("T")

_PACKET_TOO_LARGE = 149
# The most publishes that wait for an answer at once. paho's own limit is 20.
_WINDOW = 20
_HUNG_UP = "it hung up"
log = structlog.get_logger()


class Publication(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = False
    expires_in: int | None = None  # seconds; MQTT 5 only
    user_properties: tuple[tuple[str, str], ...] = ()  # MQTT 5 only


class BrokerRefusal(NamedTuple):
    """Why the broker did not take a publication."""

    reason: str
    too_large: bool = False


class LostError(OutputError):
    """A connection that was open has ended, or has stopped answering."""


class HungUpError(aiomqtt.MqttError):
    """The broker closed the connection during the login, and gave no reason."""


class Link(aiomqtt.Client):
    """One connection. Never reuse it: a client that connects again resends what had already failed."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.is_version_5 = options["protocol"] is aiomqtt.ProtocolVersion.V5
        self.window = _WINDOW
        self.retains = True  # whether the broker keeps retained messages
        self.qos = 1
        self._largest_packet: int | None = None
        self._replayed = 0
        self._answers: dict[int, asyncio.Future[BrokerRefusal | None]] = {}
        self._read_once = self._client.loop_read
        self._client.loop_read = self._read  # type: ignore[method-assign]

    def _read(self, max_packets: int = 1) -> Any:
        """Read a packet, or all that is left if the connection was reset.

        uvloop reports a reset socket only once. Without reading to its end, paho would not see that it has closed.
        """
        result = self._read_once(max_packets)
        while (own_socket := self._client.socket()) and _is_reset(own_socket.fileno()):
            result = self._read_once(max_packets)
        return result

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        def watch() -> None:
            # The socket may have closed meanwhile. aiomqtt would watch its descriptor all the same.
            if client.socket() is sock:
                self._loop.add_writer(sock.fileno(), client.loop_write)

        self._loop.call_soon_threadsafe(watch)

    async def _misc_loop(self) -> None:
        # aiomqtt would wake an idle host every second, to see whether a ping is due.
        while self._client.loop_misc() == 0:  # noqa: ASYNC110
            await asyncio.sleep(max(1.0, self._client.keepalive / 10))

    def _on_connect(
        self, client: Any, userdata: Any, flags: Any, reason_code: ReasonCode, properties: Properties | None = None
    ) -> None:
        # paho ignores these limits, and brokers hang up on a client that exceeds them.
        self._largest_packet = getattr(properties, "MaximumPacketSize", None)
        self.window = min(_WINDOW, getattr(properties, "ReceiveMaximum", _WINDOW))
        self.retains = bool(getattr(properties, "RetainAvailable", True))
        self.qos = min(1, getattr(properties, "MaximumQoS", 1))
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_disconnect(
        self, client: Any, userdata: Any, flags: Any, reason_code: ReasonCode, properties: Properties | None = None
    ) -> None:
        super()._on_disconnect(client, userdata, flags, reason_code, properties)
        # aiomqtt ignores a hang-up during the login, and waits for its timeout.
        if not self._disconnected.done():
            self._disconnected.set_result(None)

    def _on_message(self, client: Any, userdata: Any, message: Any) -> None:
        if message.retain:
            self._replayed += 1
        super()._on_message(client, userdata, message)

    def _on_publish(self, client: Any, userdata: Any, mid: int, reason_code: ReasonCode, properties: Any) -> None:
        # aiomqtt drops the code, which makes a publish denied by ACL look like a success.
        answer = self._answers.pop(mid, None)
        if answer is None:
            return
        if reason_code.is_failure:
            answer.set_result(BrokerRefusal(str(reason_code).lower(), reason_code.value == _PACKET_TOO_LARGE))
        else:
            answer.set_result(None)

    async def _wait_for(self, fut: Awaitable[T], timeout: float | None) -> T:  # noqa: ASYNC109 - aiomqtt's signature
        # aiomqtt waits on after a hang-up, and on Python 3.11 swallows a cancellation that comes with the answer.
        answer = asyncio.ensure_future(fut)
        events: list[asyncio.Future[Any]] = [answer, self._disconnected]
        try:
            await asyncio.wait(events, timeout=timeout or self.timeout, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            raise aiomqtt.MqttError(self._why_it_ended() if self._disconnected.done() else "it does not answer")
        finally:
            if answer is not fut:
                answer.cancel()

    async def open(self) -> None:
        """Raises MqttError."""
        try:
            await self.__aenter__()
        except aiomqtt.MqttError as error:
            if str(error) == _HUNG_UP:
                raise HungUpError(_HUNG_UP) from None
            raise
        # aiomqtt forgets a hang-up that comes right behind the broker's welcome.
        if self._client.socket() is None:
            raise HungUpError(_HUNG_UP)

    async def send(self, publication: Publication) -> BrokerRefusal | None:
        """Returns None once the broker has taken it. Raises MqttError if no answer comes.

        It goes at QoS 0, or is not retained, if the broker offers no better.
        """
        (refusal,) = await self.send_together([publication])
        return refusal

    async def send_together(self, publications: Sequence[Publication]) -> list[BrokerRefusal | None]:
        """As `send`, with one wait for all the answers."""
        answers = [self._publish(publication) for publication in publications]
        if self.qos == 0:
            # Nothing confirms such a message, but the answer to a later packet shows that it has arrived.
            await self._round_trip()
        return await self._wait_for(asyncio.gather(*answers), None)

    def _publish(self, publication: Publication) -> asyncio.Future[BrokerRefusal | None]:
        answer: asyncio.Future[BrokerRefusal | None] = asyncio.Future()
        properties = self._properties_of(publication)
        if self._largest_packet is not None and _packet_size(publication, properties) > self._largest_packet:
            answer.set_result(BrokerRefusal(f"its packets are limited to {self._largest_packet} bytes", too_large=True))
            return answer
        retain = publication.retain and self.retains
        sent = self._client.publish(publication.topic, publication.payload, self.qos, retain, properties)
        if self.qos == 0:
            answer.set_result(None)
        else:
            self._answers[sent.mid] = answer
        return answer

    async def _round_trip(self) -> None:
        await self.unsubscribe("crewwatch/none")

    def shortcomings(self) -> str | None:
        """What the broker does not offer, and what that costs."""
        found = []
        if not self.retains:
            found.append("it keeps no retained messages, so the fleet view is empty")
        if self.qos == 0:
            found.append("it offers only QoS 0, so it reports no denied message and queues none for a subscriber")
        return "; ".join(found) or None

    async def listen(self, *topics: str, qos: int = 1, replay: bool = True) -> list[str]:
        """Returns the filters that the broker refuses. Only MQTT 5 can decline the retained messages."""
        if replay or not self.is_version_5:
            codes = await self.subscribe([(topic, qos) for topic in topics])
        else:
            options = SubscribeOptions(qos, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)
            codes = await self.subscribe([(topic, options) for topic in topics])
        values = [code if isinstance(code, int) else code.value for code in codes]
        return [topic for topic, value in zip(topics, values, strict=False) if value >= 128]

    async def wait_for_replay(self, quiet: float) -> None:
        """Until no retained message has come for `quiet` seconds, and all have been read. A replay has no end mark.

        Ask the broker nothing meanwhile: when its queue for us is full, mosquitto drops its answers too.
        """
        while True:
            before = self._replayed
            await asyncio.sleep(quiet)
            if self._replayed == before:
                # The answer comes behind whatever a slow network still holds.
                await self._round_trip()
            if self._replayed == before and not len(self.messages):
                return

    def acknowledge_by_hand(self) -> None:
        self._client.manual_ack_set(True)

    def acknowledge(self, message: aiomqtt.Message) -> None:
        """Let the broker forget a message. It does nothing without `acknowledge_by_hand`."""
        self._client.ack(message.mid, message.qos)

    async def leave(self) -> None:
        """Disconnect cleanly, so that the broker discards the will."""
        await self.__aexit__(None, None, None)

    def abort(self) -> None:
        """Close the socket with no DISCONNECT. A connect that timed out would otherwise leak it."""
        self._client._sock_close()
        if self._disconnected.done() and not self._disconnected.cancelled():
            # Reading the exception stops asyncio from logging that nobody did.
            self._disconnected.exception()

    def _properties_of(self, publication: Publication) -> Properties | None:
        # paho takes as long to make and pack empty properties as to do the rest of a publish.
        if not self.is_version_5 or (publication.expires_in is None and not publication.user_properties):
            return None
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        if publication.expires_in is not None:
            properties.MessageExpiryInterval = publication.expires_in
        if publication.user_properties:
            properties.UserProperty = list(publication.user_properties)
        return properties

    def _why_it_ended(self) -> str:
        code = getattr(self._disconnected.exception(), "rc", None)
        # paho reports a socket that was simply closed as 128, "unspecified error".
        if isinstance(code, ReasonCode) and code.value > 128:
            return f"it hung up, saying {str(code).lower()}"
        return _HUNG_UP


def log_refused(filters: list[str]) -> None:
    for topic in filters:
        log.warning("subscription_refused", fix=f"allow reading {topic} in the broker's ACL")


def _is_reset(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _packet_size(publication: Publication, properties: Properties | None) -> int:
    """Of a PUBLISH at QoS 1, as the standard counts it. Only MQTT 5 limits it."""
    body = 2 + len(publication.topic.encode()) + 2 + len(publication.payload)
    if properties is None:
        body += 1  # their length, which is zero
    else:
        body += len(properties.pack())  # type: ignore[no-untyped-call]
    length_bytes = (body.bit_length() + 6) // 7
    return 1 + length_bytes + body


async def until_one_ends(*jobs: "asyncio.Task[Any]") -> None:
    """Wait for the first of them to end, raise what it raised, and cancel the rest."""
    try:
        done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
