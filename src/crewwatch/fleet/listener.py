"""The daemon's end of the control topics."""

import time

import aiomqtt
import msgspec
import structlog

from crewwatch.delivery.base import Feed, Present, SinkError
from crewwatch.fleet.control import HandlesRequests, read_request, request_filters
from crewwatch.fleet.incoming import SkipLog, UnreadableError, incoming
from crewwatch.fleet.link import Link, Publication
from crewwatch.fleet.topics import Kind, topic_filter

log = structlog.get_logger()


class RequestListener:
    def __init__(self, prefix: str, host: str, handler: HandlesRequests) -> None:
        self.topics = request_filters(prefix, host)
        self._prefix = prefix
        self._host = host
        self._handler = handler
        self._receipts: list[Publication] = []
        self._skips = SkipLog()

    async def subscribe(self, link: Link) -> None:
        for topic in self.topics:
            try:
                await link.listen(topic)
            except SinkError:
                log.warning("subscription_refused", fix=f"allow reading {topic} in the broker's ACL")

    async def receive(self, message: aiomqtt.Message, feed: Feed, present: Present) -> None:
        wall = time.time()
        try:
            request = read_request(incoming(self._prefix, message), wall)
        except UnreadableError as error:
            self._skips.note(message, error)
            return
        marks = present.marks()
        alerts = [marks.mark(alert, wall) for alert in (*feed.recent(), *present.firing())]
        if receipt := await self._handler.handle(request, self._host, alerts):
            topic = topic_filter(self._prefix, self._host, Kind.RECEIPTS)
            self._receipts.append(Publication(topic, msgspec.json.encode(receipt)))
            feed.wake()

    def take_receipts(self) -> list[Publication]:
        """Each is offered once. Its sender waits only a few seconds for it."""
        receipts = self._receipts
        self._receipts = []
        return receipts
