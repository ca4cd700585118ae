"""Doing what a request from the broker asks. It can only acknowledge alerts, or set a silence that expires."""

import time
from functools import partial
from pathlib import Path

import aiomqtt
import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from crewwatch.core.alerting.marks import ack_of, silence_from, silence_view
from crewwatch.core.alerting.messages import Message, SilenceView
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.core.units import epoch, iso
from crewwatch.delivery.base import Present
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.fleet.control import (
    CLOCK_SLACK,
    LONGEST_SILENCE,
    Receipt,
    ReceiverRole,
    Request,
    read_request,
    request_filters,
)
from crewwatch.fleet.incoming import BadMessageError, SkipLog, incoming
from crewwatch.fleet.link import Publication
from crewwatch.fleet.topics import TopicKind, topic_filter
from crewwatch.store import marks
from crewwatch.system.threads import in_thread

_MOST_SILENCES = 100
_MOST_REQUESTS = 5000
# By then a request is too old to be read at all.
_REMEMBER_FOR = LONGEST_SILENCE + 2 * CLOCK_SLACK
log = structlog.get_logger()


class _Handled(Struct, frozen=True):
    id: str
    until: float
    silence: str | None = None  # the id of the silence that it set


_HANDLED = marks.ListFile("requests", list[_Handled])


class _RequestRefusedError(Exception):
    pass


class RequestHandler:
    def __init__(self, folder: Path, name: str, role: ReceiverRole) -> None:
        """`name` is our own host's."""
        self._folder = folder
        self._name = name
        self._role = role

    async def handle(self, request: Request, host: str | None, alerts: list[Message]) -> Receipt | None:
        """The request reaches only what concerns `host`; with None, every host. Returns None for a repeat."""
        receipt = Receipt(request=request.id, by=self._name, role=self._role)
        try:
            # On a thread, since a command may be holding a file's lock.
            done = await in_thread(partial(self._carry_out, request, host, alerts, receipt, time.time()))
        except (_RequestRefusedError, UsageError, OSError) as error:
            log.warning("request_refused", request=request.id, reason=str(error))
            return replace(receipt, problem=str(error))
        if done and (done.acked or done.silence):
            acked = [alert.id for alert in done.acked]
            log.info("request_obeyed", request=request.id, acked=acked, silence=msgspec.to_builtins(done.silence))
        return done

    def _carry_out(
        self, request: Request, host: str | None, alerts: list[Message], receipt: Receipt, wall: float
    ) -> Receipt | None:
        with _HANDLED.editing(self._folder, wall) as earlier:
            if any(each.id == request.id for each in earlier):
                return None
            if len(earlier) >= _MOST_REQUESTS:
                raise _RequestRefusedError(f"it has had {_MOST_REQUESTS:,} requests within a week, and takes no more")
            silence = None
            if request.silence:
                silence = self._silence(silence_from(request.silence), host, earlier, wall)
            seen = _seen(request, [alert for alert in alerts if host in {None, alert.host}], wall)
            if seen:
                marks.add_acks(self._folder, [ack_of(alert, wall) for alert in seen], wall)
            earlier.append(_Handled(request.id, wall + _REMEMBER_FOR, request.silence.id if request.silence else None))
        return replace(receipt, acked=[replace(alert, acked_at=iso(wall)) for alert in seen], silence=silence)

    def _silence(self, asked: Silence, host: str | None, earlier: list[_Handled], wall: float) -> SilenceView | None:
        """Returns the silence as it now stands, or None if nothing was done."""
        if asked.until > wall + LONGEST_SILENCE + CLOCK_SLACK:
            raise _RequestRefusedError("a silence from the broker may last a week at most")
        if host is not None:
            if asked.host not in {None, host}:
                return None
            asked = replace(asked, host=host)
        came_by_broker = {each.silence for each in earlier}
        with marks.SILENCES.editing(self._folder, wall) as silences:
            known = next((silence for silence in silences if silence.id == asked.id), None)
            if known is None:
                if asked.id in came_by_broker or asked.until <= wall:
                    return None
                if sum(silence.id in came_by_broker for silence in silences) >= _MOST_SILENCES:
                    raise _RequestRefusedError(f"it already has {_MOST_SILENCES} silences from the broker")
                silences.append(asked)
                return silence_view(asked)
            if known.id not in came_by_broker:
                raise _RequestRefusedError(f"the silence {known.id} was set on that host, so remove it there")
            if host not in {None, known.host}:
                return None
            # A silence can be ended early, but never widened or prolonged.
            shortened = replace(known, until=min(known.until, asked.until))
            silences[silences.index(known)] = shortened
            return silence_view(shortened)


def _seen(request: Request, alerts: list[Message], wall: float) -> list[Message]:
    """The alerts that a request acknowledges. None that began or escalated since the sender looked is among them."""
    newest = {alert.key: alert for alert in sorted(alerts, key=lambda alert: alert.revision)}
    firing = [alert for alert in newest.values() if alert.state == "firing"]
    exact = {(seen.id, seen.revision) for seen in request.ack}
    found = [alert for alert in firing if (alert.id, alert.revision) in exact]
    sent_at = epoch(request.sent_at) or 0.0
    if wall - sent_at <= CLOCK_SLACK:
        older = [alert for alert in firing if (epoch(alert.at) or 0.0) <= sent_at]
        if request.ack_all:
            found += [alert for alert in older if alert.needs_attention]
        for seen in request.ack:
            if seen.revision is None:
                matching = [alert for alert in older if alert.id.startswith(seen.id)]
                if len(matching) == 1:
                    found += matching
    return list({alert.key: alert for alert in found}.values())


class RequestListener:
    """The daemon's end of the control topics."""

    def __init__(self, prefix: str, host: str, handler: RequestHandler) -> None:
        self.topics = request_filters(prefix, host)
        self._prefix = prefix
        self._host = host
        self._handler = handler
        self._receipts: list[Publication] = []
        self._skips = SkipLog()

    async def receive(self, message: aiomqtt.Message, queue: OutputQueue, present: Present) -> None:
        wall = time.time()
        try:
            request = read_request(incoming(self._prefix, message), wall)
        except BadMessageError as error:
            self._skips.note(message, error)
            return
        marks = present.marks()
        alerts = [marks.mark(alert, wall) for alert in (*present.recent(), *present.firing())]
        if receipt := await self._handler.handle(request, self._host, alerts):
            topic = topic_filter(self._prefix, self._host, TopicKind.RECEIPTS)
            self._receipts.append(Publication(topic, msgspec.json.encode(receipt)))
            queue.wake()

    def take_receipts(self) -> list[Publication]:
        """Each is offered once. Its sender waits only a few seconds for it."""
        receipts = self._receipts
        self._receipts = []
        return receipts
