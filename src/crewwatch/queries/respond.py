"""Acknowledging alerts and setting silences, on this host or through the broker."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.config.loader import SUBSCRIBERS
from crewwatch.config.values import host_name
from crewwatch.core.alerting.marks import ack_of, firing_revision, silence_from, silence_view
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.core.text import flat, label
from crewwatch.core.units import iso
from crewwatch.delivery.base import SinkError
from crewwatch.fleet.topics import EVERY_HOST
from crewwatch.store import marks
from crewwatch.store.reading import stored

if TYPE_CHECKING:
    from crewwatch.fleet.control import Receipt
    from crewwatch.fleet.remote import Addressed


NO_ANSWER = "it is offline, mqtt.accept_control is not set there, or the broker's ACL is in the way."


class Answers(NamedTuple):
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


def by_prefix(alerts: Iterable[Message], prefix: str) -> Message | None:
    """The alert whose id begins so, if there is one. Raises UsageError if there are several."""
    found = {alert.key: alert for alert in alerts if alert.id.startswith(prefix)}
    if len(found) > 1:
        some = ", ".join(f"{alert.id} ({alert.rule})" for alert in list(found.values())[:5])
        raise UsageError(f"{len(found)} alerts have an id that begins with {prefix}: {some}. Give more of it.")
    return next(iter(found.values()), None)


def acknowledge(folder: Path, alerts: Sequence[Message]) -> list[Message]:
    """Works whether or not the daemon runs. Returns the alerts, marked. Raises UsageError or OSError."""
    wall = time.time()
    marks.add_acks(folder, [ack_of(alert, wall) for alert in alerts], wall)
    return [replace(alert, acked_at=alert.acked_at or iso(wall)) for alert in alerts]


def new_silence(
    seconds: float,
    *,
    rule: str | None = None,
    run: str | None = None,
    task: str | None = None,
    project: str | None = None,
    host: str | None = None,
    comment: str | None = None,
) -> Silence:
    def text(value: str | None) -> str | None:
        return label(value, 200).strip() or None

    return Silence(
        id=secrets.token_hex(4),
        until=time.time() + seconds,
        rule=text(rule),
        run=text(run),
        task=text(task),
        comment=text(comment),
        project=text(project),
        host=text(host),
    )


def set_silence(folder: Path, silence: Silence) -> None:
    """Works whether or not the daemon runs. Raises UsageError or OSError."""
    with marks.SILENCES.editing(folder, time.time()) as silences:
        silences.append(silence)


def end_silence(folder: Path, silence_id: str) -> Silence:
    """Raises UsageError or OSError."""
    with marks.SILENCES.editing(folder, time.time()) as silences:
        for silence in silences:
            if silence.id == silence_id:
                silences.remove(silence)
                return silence
        raise UsageError(f"No silence has the id {silence_id}. `crewwatch silence --list` shows them.")


def check_that_it_can_apply(silence: Silence, folder: Path) -> None:
    """Raises UsageError for another host's silence, unless a subscriber here can apply it."""
    if silence.host is None or (folder / SUBSCRIBERS).exists():
        return
    with stored(folder) as store:
        own_name = store.meta("host") if store else None
    if own_name not in {None, silence.host}:
        raise UsageError(f"This host is {own_name}, and has no subscriber. To reach {silence.host}, add --fleet.")


async def acknowledge_in_fleet(
    settings: Settings, alerts: Sequence[Message], *, prefixes: Sequence[str] = (), everything: bool = False
) -> Answers:
    """`prefixes` name alerts that the fleet view lacks, such as a subscriber's own. Raises UsageError."""
    from crewwatch.fleet.control import MOST_ALERTS, Request, Seen
    from crewwatch.fleet.remote import Addressed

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

    def is_enough(receipts: list["Receipt"]) -> bool:
        if everything or not _daemons_in(receipts).issuperset(alert.host for alert in alerts):
            return False
        acked = [alert.id for receipt in receipts for alert in receipt.acked]
        return all(any(each.startswith(prefix) for each in acked) for prefix in prefixes)

    return await _send(settings, requests, is_enough)


async def silence_in_fleet(settings: Settings, silence: Silence) -> Answers:
    """It goes to the silence's host, or to every host if it names none. Raises UsageError."""
    from crewwatch.fleet.control import LONGEST_SILENCE, Request
    from crewwatch.fleet.remote import Addressed

    if silence.until > time.time() + LONGEST_SILENCE:
        raise UsageError("A silence that goes through the broker may last a week at most.")
    if silence.host is not None:
        try:
            host_name(silence.host)
        except ValueError as error:
            raise UsageError(f"{silence.host} cannot be a host's name: {error}.") from None
    request = Request(id=secrets.token_hex(8), sent_at=iso(time.time()), silence=silence_view(silence))

    def is_enough(receipts: list["Receipt"]) -> bool:
        return silence.host in _daemons_in(receipts)

    return await _send(settings, [Addressed(silence.host or EVERY_HOST, request)], is_enough)


async def end_silence_in_fleet(settings: Settings, silence_id: str, host: str | None = None) -> Answers:
    """Only a silence that was set through the broker can be ended so. Raises UsageError."""
    from crewwatch.fleet.control import CLOCK_SLACK

    return await silence_in_fleet(settings, Silence(label(silence_id), time.time() - CLOCK_SLACK, host=host))


def _daemons_in(receipts: list["Receipt"]) -> set[str]:
    return {receipt.by for receipt in receipts if receipt.role == "daemon"}


async def _send(
    settings: Settings, requests: list["Addressed"], is_enough: Callable[[list["Receipt"]], bool]
) -> Answers:
    from crewwatch.fleet import remote

    try:
        receipts = await remote.send(settings.mqtt, requests, is_enough)
    except SinkError as error:
        raise UsageError(f"The request cannot be sent: {error}.") from None
    obeyed = [receipt for receipt in receipts if receipt.acked or receipt.silence]
    acked = {alert.key: alert for receipt in receipts for alert in receipt.acked}
    return Answers(
        acked=list(acked.values()),
        hosts=sorted({label(receipt.by) for receipt in obeyed if receipt.role == "daemon"}),
        subscribers=sorted({label(receipt.by) for receipt in obeyed if receipt.role == "subscriber"}),
        problems=[flat(f"{receipt.by}: {receipt.problem}", 400) for receipt in receipts if receipt.problem],
        answered=_daemons_in(receipts),
        silence=next((silence_from(receipt.silence) for receipt in receipts if receipt.silence), None),
    )
