"""Sending requests through the broker, and gathering the receipts."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from crewwatch.config.model import Mqtt as Settings
from crewwatch.delivery.base import SinkError
from crewwatch.fleet.control import LONGEST_SILENCE, Receipt, Request, read_receipt
from crewwatch.fleet.incoming import UnreadableError, incoming
from crewwatch.fleet.link import Connector, Link, Login, Publication
from crewwatch.fleet.topics import Kind, topic_filter

_PATIENCE = 3.0
# Nobody knows how many will answer, so after each receipt there is this much time for another.
_STRAGGLERS = 0.5
_LONGEST_WAIT = 15.0


class Addressed(NamedTuple):
    host: str  # or EVERY_HOST
    request: Request


async def send(
    settings: Settings, requests: Sequence[Addressed], is_enough: Callable[[list[Receipt]], bool]
) -> list[Receipt]:
    """Returns the receipts that came in time. Raises SinkError if the broker does not take a request."""
    async with Connector(settings).connect(Login(f"crewwatch-control-{secrets.token_hex(4)}")) as link:
        await link.listen(topic_filter(settings.prefix, "+", Kind.RECEIPTS), qos=0)
        for host, request in requests:
            topic = topic_filter(settings.prefix, host, Kind.CONTROL)
            refusal = await link.send(Publication(topic, msgspec.json.encode(request), expires_in=int(LONGEST_SILENCE)))
            if refusal:
                raise SinkError(f"the broker refuses the request: {refusal.reason}. Check its ACL for {topic}")
        return await _receipts(link, settings.prefix, {request.id for _, request in requests}, is_enough)


async def _receipts(
    link: Link, prefix: str, request_ids: set[str], is_enough: Callable[[list[Receipt]], bool]
) -> list[Receipt]:
    receipts: list[Receipt] = []
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_WAIT), asyncio.timeout(_PATIENCE) as deadline:
            async for message in link.messages:
                with contextlib.suppress(UnreadableError):
                    receipt = read_receipt(incoming(prefix, message))
                    if receipt.request in request_ids:
                        receipts.append(receipt)
                        deadline.reschedule(loop.time() + (_STRAGGLERS if is_enough(receipts) else _PATIENCE))
    return receipts
