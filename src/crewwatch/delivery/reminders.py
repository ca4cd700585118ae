"""Repeating a page until somebody acknowledges it, it resolves, or it is a finding that is a day old."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from crewwatch.config.model import Notify
from crewwatch.core.alerting.marks import key_of
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import Severity
from crewwatch.core.units import iso

_LONGEST_SETTLING = 10.0


class Told(Struct, frozen=True):
    """When people last heard of an alert, by our own clock: its host's may differ."""

    revision: int
    at: float
    reminders: int = 0


def least_severity(settings: Notify) -> Severity:
    return "medium" if settings.min_severity == "low" else settings.min_severity


def settling_time(every: float) -> float:
    """After a start it takes a moment to learn what is still firing, and what was acknowledged meanwhile."""
    return min(every / 2, _LONGEST_SETTLING)


def next_round(
    told: dict[str, Told], pages: Iterable[Message], every: float, wall: float
) -> tuple[dict[str, Told], list[Message]]:
    """Returns what replaces `told`, and the reminders that are due. `pages` are firing, and carry their marks."""
    after = {}
    reminders = []
    for page in pages:
        if page.acked_at:
            continue
        key = key_of(page)
        last = told.get(key)
        # The clock may have been set back.
        if last is None or last.revision != page.revision or last.at > wall:
            last = Told(page.revision, wall)
        elif wall - last.at >= every and not page.silenced_by:
            last = Told(page.revision, wall, last.reminders + 1)
            reminders.append(replace(page, reminder=last.reminders, at=iso(wall)))
        after[key] = last
    return after, reminders
