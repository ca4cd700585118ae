"""Reading what arrives from the broker. Any client may have published it, so nothing is trusted."""

import re
import time
from datetime import date
from typing import NamedTuple, TypeVar

import aiomqtt
import msgspec
import structlog
from msgspec.structs import replace

from crewwatch.core.alerting.labels import MOST_LABELS, fault_in
from crewwatch.core.alerting.messages import JobView, Message, RunView
from crewwatch.core.model.constants import NEVER
from crewwatch.core.text import flat, label
from crewwatch.core.units import epoch, iso
from crewwatch.fleet.subscriber_store import SubscriberReport
from crewwatch.fleet.topics import REPEAT_PROPERTY, TopicKind
from crewwatch.usage.totals import DayUsage

T = TypeVar("T")

# In the fleet view, this key of an alert's context names the host of the subscriber that raised it.
RAISED_BY = "subscriber"
_LARGEST_ALERT = 1_000_000
_LARGEST_RUN = 8_000_000
_LARGEST_DAY = 8_000_000
_LARGEST_FIGURE = 1e15
# Larger alerts are shortened to this, so that every output can take them.
_USUAL_ALERT = 16_000
_LONGEST_TEXT = 1000
_LOG_SKIPS_EVERY = 60.0
log = structlog.get_logger()


class Incoming(NamedTuple):
    host: str
    kind: TopicKind
    item: str  # the topic's level after the kind
    payload: bytes
    retained: bool = False  # the broker replayed it when we subscribed
    repeat: float | None = None  # for `online`: the host will say it again within this many seconds


class BadMessageError(Exception):
    """Says why a message was skipped."""


class SkipLog:
    """Logs skipped messages seldom, so that a flood of them cannot flood the log."""

    def __init__(self) -> None:
        self._count = 0
        self._logged_t = NEVER

    def note(self, message: aiomqtt.Message, error: BadMessageError) -> None:
        self._count += 1
        if time.monotonic() - self._logged_t >= _LOG_SKIPS_EVERY:
            self._logged_t = time.monotonic()
            log.warning("message_skipped", topic=message.topic.value[:200], reason=str(error), so_far=self._count)


def incoming(prefix: str, message: aiomqtt.Message) -> Incoming:
    """Raises BadMessageError."""
    host, _, rest = message.topic.value.removeprefix(f"{prefix}/").partition("/")
    kind, _, item = rest.partition("/")
    if not host or kind not in set(TopicKind):
        raise BadMessageError("its topic is not one of crewwatch's")
    repeat = dict(getattr(message.properties, "UserProperty", [])).get(REPEAT_PROPERTY, "")
    seconds = float(repeat) if re.fullmatch(r"[1-9][0-9]{0,5}", repeat) else None
    return Incoming(label(host), TopicKind(kind), item, message.payload, message.retain, seconds)


def read_run(received: Incoming) -> RunView:
    """Raises BadMessageError."""
    run = decode(received.payload, RunView, _LARGEST_RUN)
    return replace(run, project=label(run.project) or None, job=label(run.job) or None)


def read_job(received: Incoming) -> JobView:
    """Raises BadMessageError."""
    job = decode(received.payload, JobView, _LARGEST_ALERT)
    if not all(
        abs(figure) < _LARGEST_FIGURE
        for figure in (
            job.runs,
            job.done,
            job.unfinished,
            job.failed,
            job.running,
            *(run.duration_s for run in job.recent),
        )
    ):
        raise BadMessageError("a figure is out of range")
    return replace(job, job=label(job.job), host=received.host, alerts=[])


def read_alert(received: Incoming, wall: float) -> Message:
    """An alert with bad times or overlong text is repaired, since it may be a real page. Raises BadMessageError."""
    message = decode(received.payload, Message, _LARGEST_ALERT)
    # An ACL vouches for the host in the topic, not for the one in the payload.
    message = _repaired(message, received.host, wall)
    if len(received.payload) > _USUAL_ALERT:
        return _shortened(message)
    return message


def read_report(received: Incoming, wall: float) -> SubscriberReport:
    """Each alert's context names the subscriber's host. Raises BadMessageError."""
    report = decode(received.payload, SubscriberReport, _LARGEST_RUN)
    host = label(report.host)
    alerts = [_repaired(alert, label(alert.host), wall) for alert in report.alerts]
    alerts = [replace(alert, context=alert.context | {RAISED_BY: host}) for alert in alerts]
    return SubscriberReport(host=host, at=iso(epoch(report.at) or 0.0), alerts=alerts)


def _repaired(message: Message, host: str, wall: float) -> Message:
    if not message.id or not message.rule or not 0 < message.revision < 2**31:
        raise BadMessageError("it has no valid id, rule or revision")
    at = epoch(message.at) or wall
    started_at = min(at, epoch(message.started_at) or at)
    return replace(
        message,
        host=host,
        id=label(message.id),
        rule=label(message.rule),
        at=iso(at),
        started_at=iso(started_at),
        project=label(message.project) or None,
        job=label(message.job) or None,
        labels=_valid(message.labels),
    )


def read_day(received: Incoming) -> DayUsage:
    """Raises BadMessageError."""
    usage = decode(received.payload, DayUsage, _LARGEST_DAY)
    if usage.day != received.item or not _is_date(usage.day):
        raise BadMessageError("it has no valid day")
    for row in usage.rows:
        if not all(abs(figure) < _LARGEST_FIGURE for figure in (row.all_tokens, row.cost, row.estimated_cost)):
            raise BadMessageError("a figure is out of range")
    return usage


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _valid(labels: dict[str, str]) -> dict[str, str]:
    valid = [(name, value) for name, value in labels.items() if fault_in(name, value) is None]
    return dict(valid[:MOST_LABELS])


def _shortened(message: Message) -> Message:
    """Each text is cut, and the context is emptied."""
    changes: dict[str, object] = {"context": {}}
    for name, value in msgspec.structs.asdict(message).items():
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            changes[name] = flat(value, _LONGEST_TEXT)
    return replace(message, **changes)


def decode(payload: bytes, kind: type[T], limit: int) -> T:
    """Raises BadMessageError."""
    if len(payload) > limit:
        raise BadMessageError(f"it has {len(payload):,} bytes, and the limit is {limit:,}")
    try:
        return msgspec.json.decode(payload, type=kind)
    except (ValueError, RecursionError):
        raise BadMessageError("it is not a crewwatch message") from None
