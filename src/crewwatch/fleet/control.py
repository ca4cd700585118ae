"""The messages with which people acknowledge alerts and set silences through the broker.

Any client may have published one, so each field is bounded, and a field that is not known makes it unreadable.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from crewwatch.core.alerting.messages import Message, SilenceView
from crewwatch.core.text import label
from crewwatch.core.units import epoch, iso
from crewwatch.fleet.incoming import BadMessageError, Incoming, decode
from crewwatch.fleet.topics import EVERY_HOST, TopicKind, topic_filter

LONGEST_SILENCE = 7 * 86400.0
# How far apart the clocks of two machines may be.
CLOCK_SLACK = 300.0
MOST_ALERTS = 500
_NO_RUN = "(one job) "
_LARGEST_REQUEST = 100_000
_LARGEST_RECEIPT = 8_000_000

ReceiverRole = Literal["daemon", "subscriber"]
# `$` alone would allow a line feed at the end.
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{4,64}$(?!\n)", max_length=64)]


class Seen(Struct, frozen=True, forbid_unknown_fields=True):
    """An alert to acknowledge. With no `revision` it is the current one, and `id` may be a prefix."""

    id: Token
    revision: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """On `control`. Each is obeyed once. A silence that came this way ends when it is sent again with a past time."""

    id: Token
    sent_at: str
    ack: Annotated[list[Seen], Meta(max_length=MOST_ALERTS)] = []
    ack_all: bool = False
    silence: SilenceView | None = None


class Receipt(Struct, frozen=True, kw_only=True):
    """On `receipts`: what a daemon or a subscriber did about a request."""

    request: str
    by: str
    role: ReceiverRole
    acked: list[Message] = []
    silence: SilenceView | None = None  # as it now stands
    problem: str | None = None


def read_request(received: Incoming, wall: float) -> Request:
    """Raises BadMessageError."""
    if received.retained:
        raise BadMessageError("it was retained, so it is not a new request")
    request = decode(received.payload, Request, _LARGEST_REQUEST)
    sent_at = epoch(request.sent_at)
    if sent_at is None or not wall - LONGEST_SILENCE <= sent_at <= wall + CLOCK_SLACK:
        raise BadMessageError("its time is over a week ago, or in the future")
    if request.silence:
        return msgspec.structs.replace(request, silence=_from_broker(request.silence))
    return request


def request_filters(prefix: str, host: str) -> list[str]:
    """Where requests for a host come."""
    return [topic_filter(prefix, name, TopicKind.CONTROL) for name in (host, EVERY_HOST)]


def read_receipt(received: Incoming) -> Receipt:
    """Raises BadMessageError."""
    receipt = decode(received.payload, Receipt, _LARGEST_RECEIPT)
    # An ACL vouches for the host in the topic, not for the one in the payload.
    return msgspec.structs.replace(receipt, by=received.host) if receipt.role == "daemon" else receipt


def read_silence(received: Incoming) -> SilenceView:
    """A silence that a host says it has. It applies to that host alone. Raises BadMessageError."""
    silence = _from_broker(decode(received.payload, SilenceView, _LARGEST_REQUEST))
    until = iso(epoch(silence.until) or 0.0)
    return msgspec.structs.replace(silence, id=label(received.item), host=received.host, until=until)


def for_broker(silence: SilenceView) -> SilenceView:
    """A reader that does not know `job` would silence every job. This gives it a `run` that matches none."""
    if silence.job is None:
        return silence
    return msgspec.structs.replace(silence, run=_NO_RUN + (silence.run or ""))


def _from_broker(silence: SilenceView) -> SilenceView:
    """Raises BadMessageError."""
    _check(silence)
    if silence.job is None or silence.run is None:
        return silence
    return msgspec.structs.replace(silence, run=silence.run.removeprefix(_NO_RUN) or None)


def _check(silence: SilenceView) -> None:
    try:
        msgspec.convert(silence.id, Token)
    except msgspec.ValidationError:
        raise BadMessageError("its silence has no valid id") from None
    if epoch(silence.until) is None:
        raise BadMessageError("its silence has no valid end")
    for text in msgspec.structs.astuple(silence):
        if text is not None and not (text.strip() and text.isprintable() and len(text) <= 256):
            raise BadMessageError("its silence has a text that is empty, too long or not printable")
