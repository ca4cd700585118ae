"""Acknowledging and silencing through the broker: sending requests, and gathering the receipts."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from crewwatch.config import Settings
from crewwatch.config.model import Mqtt
from crewwatch.config.values import host_name
from crewwatch.core.alerting.marks import firing_revision, silence_from, silence_view
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.core.text import flat, label
from crewwatch.core.units import iso
from crewwatch.delivery.base import OutputError
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.control import (
    CLOCK_SLACK,
    LONGEST_SILENCE,
    MOST_ALERTS,
    Receipt,
    Request,
    Seen,
    for_broker,
    read_receipt,
)
from crewwatch.fleet.incoming import RAISED_BY, BadMessageError, incoming
from crewwatch.fleet.link import Link, Publication
from crewwatch.fleet.topics import EVERY_HOST, TopicKind, topic_filter

_PATIENCE = 3.0
# Nobody knows how many will answer, so after each receipt there is this much time for another.
_STRAGGLERS = 0.5
_LONGEST_WAIT = 15.0
NO_ANSWER = (
    "if it is offline, it gets the request when it is back. "
    "Otherwise mqtt.accept_control is not set there, or the broker's ACL is in the way."
)


class Addressed(NamedTuple):
    host: str  # or EVERY_HOST
    request: Request


class FleetAnswers(NamedTuple):
    """What the fleet said to a request. Whoever is down, or lacks `mqtt.accept_control`, says nothing."""

    acked: list[Message]
    hosts: list[str]  # whose daemons did it
    subscribers: list[str]  # the hosts of the subscribers that did it
    problems: list[str]
    answered: set[str]  # the hosts whose daemons answered, even if they had nothing to do
    silence: Silence | None  # as it now stands

    @property
    def obeyed(self) -> bool:
        return bool(self.hosts or self.subscribers)


async def acknowledge(
    settings: Settings, alerts: Sequence[Message], *, prefixes: Sequence[str] = (), everything: bool = False
) -> FleetAnswers:
    """`prefixes` name alerts that the fleet view lacks, as it may with some brokers. Raises UsageError."""

    seen_on = defaultdict(list)
    for alert in alerts:
        seen_on[alert.host].append(Seen(alert.id, firing_revision(alert)))
    for prefix in prefixes:
        seen_on[EVERY_HOST].append(Seen(prefix))
    sent_at = iso(time.time())
    requests = [
        Addressed(host, Request(id=secrets.token_hex(8), sent_at=sent_at, ack=seen[first : first + MOST_ALERTS]))
        for host, seen in seen_on.items()
        for first in range(0, len(seen), MOST_ALERTS)
    ]
    if everything:
        requests.append(Addressed(EVERY_HOST, Request(id=secrets.token_hex(8), sent_at=sent_at, ack_all=True)))

    hosts = {alert.host for alert in alerts if RAISED_BY not in alert.context}
    # A subscriber answers for these, and their host may be down.
    others = [*prefixes, *(alert.id for alert in alerts if RAISED_BY in alert.context)]

    def is_enough(receipts: list[Receipt]) -> bool:
        if everything or not _daemons_in(receipts).issuperset(hosts):
            return False
        acked = [alert.id for receipt in receipts for alert in receipt.acked]
        return all(any(each.startswith(prefix) for each in acked) for prefix in others)

    return await _send(settings, requests, is_enough)


def shortfalls(answers: FleetAnswers, wanted: list[Message], unlisted: list[str]) -> list[str]:
    """Why some of the `wanted` alerts, or of the `unlisted` prefixes, were not acknowledged."""
    acked = {alert.id for alert in answers.acked}
    problems = [
        f"The subscriber on {alert.context[RAISED_BY]} needs mqtt.accept_control to acknowledge {alert.short_id}."
        for alert in wanted
        if RAISED_BY in alert.context and alert.id not in acked
    ]
    of_hosts = [alert for alert in wanted if RAISED_BY not in alert.context]
    for host in sorted({alert.host for alert in of_hosts}):
        own = [alert for alert in of_hosts if alert.host == host]
        left = [alert for alert in own if alert.id not in acked or host not in answers.hosts]
        if not left:
            continue
        names = ", ".join(alert.short_id for alert in left)
        if host in answers.answered:
            problems.append(f"{host} did not acknowledge {names}, which has just escalated or ended. Look again.")
        elif all(alert.id in acked for alert in left):
            problems.append(f"Only a subscriber acknowledged {names}. {host} did not answer: {NO_ANSWER}")
        else:
            problems.append(f"{host} did not answer, so {names} stays active for now: {NO_ANSWER}")
    for prefix in unlisted:
        if not any(each.startswith(prefix) for each in acked):
            raise_it = "If a subscriber raised it, that subscriber needs mqtt.accept_control."
            problems.append(f"Nobody knows an alert {prefix}. {raise_it}")
    return problems


async def set_silence(settings: Settings, silence: Silence) -> FleetAnswers:
    """It goes to the silence's host, or to every host if it names none. Raises UsageError."""

    if silence.until > time.time() + LONGEST_SILENCE:
        raise UsageError("A silence that goes through the broker may last a week at most.")
    if silence.host is not None:
        try:
            host_name(silence.host)
        except ValueError as error:
            raise UsageError(f"{silence.host} cannot be a host's name: {error}.") from None
    request = Request(id=secrets.token_hex(8), sent_at=iso(time.time()), silence=for_broker(silence_view(silence)))

    def is_enough(receipts: list[Receipt]) -> bool:
        return silence.host in _daemons_in(receipts)

    return await _send(settings, [Addressed(silence.host or EVERY_HOST, request)], is_enough)


async def end_silence(settings: Settings, silence_id: str, host: str | None = None) -> FleetAnswers:
    """Only a silence that was set through the broker can be ended so. Raises UsageError."""

    return await set_silence(settings, Silence(label(silence_id), time.time() - CLOCK_SLACK, host=host))


def _daemons_in(receipts: list[Receipt]) -> set[str]:
    return {receipt.by for receipt in receipts if receipt.role == "daemon"}


async def _send(
    settings: Settings, requests: list[Addressed], is_enough: Callable[[list[Receipt]], bool]
) -> FleetAnswers:

    try:
        receipts = await _exchange(settings.mqtt, requests, is_enough)
    except OutputError as error:
        raise UsageError(f"The request cannot be sent: {error}.") from None
    obeyed = [receipt for receipt in receipts if receipt.acked or receipt.silence]
    acked = {alert.key: alert for receipt in receipts for alert in receipt.acked}
    return FleetAnswers(
        acked=list(acked.values()),
        hosts=sorted({label(receipt.by) for receipt in obeyed if receipt.role == "daemon"}),
        subscribers=sorted({label(receipt.by) for receipt in obeyed if receipt.role == "subscriber"}),
        problems=[flat(f"{receipt.by}: {receipt.problem}", 400) for receipt in receipts if receipt.problem],
        answered=_daemons_in(receipts),
        silence=next((silence_from(receipt.silence) for receipt in receipts if receipt.silence), None),
    )


async def _exchange(
    settings: Mqtt, requests: Sequence[Addressed], is_enough: Callable[[list[Receipt]], bool]
) -> list[Receipt]:
    """Returns the receipts that came in time. Raises OutputError if the broker does not take a request."""
    async with Connector(settings).connect(Login(f"crewwatch-control-{secrets.token_hex(4)}")) as link:
        if refused := await link.listen(topic_filter(settings.prefix, "+", TopicKind.RECEIPTS), qos=0):
            raise OutputError(f"the broker's ACL does not allow reading {refused[0]}")
        for host, request in requests:
            topic = topic_filter(settings.prefix, host, TopicKind.CONTROL)
            refusal = await link.send(Publication(topic, msgspec.json.encode(request), expires_in=int(LONGEST_SILENCE)))
            if refusal:
                raise OutputError(f"the broker refuses the request: {refusal.reason}. Check its ACL for {topic}")
        return await _receipts(link, settings.prefix, {request.id for _, request in requests}, is_enough)


async def _receipts(
    link: Link, prefix: str, request_ids: set[str], is_enough: Callable[[list[Receipt]], bool]
) -> list[Receipt]:
    receipts: list[Receipt] = []
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_WAIT), asyncio.timeout(_PATIENCE) as deadline:
            async for message in link.messages:
                with contextlib.suppress(BadMessageError):
                    receipt = read_receipt(incoming(prefix, message))
                    if receipt.request in request_ids:
                        receipts.append(receipt)
                        deadline.reschedule(loop.time() + (_STRAGGLERS if is_enough(receipts) else _PATIENCE))
    return receipts
