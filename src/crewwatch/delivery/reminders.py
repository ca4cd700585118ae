"""Repeating a page until somebody acknowledges it, it resolves, or it is a finding that is a day old."""

import asyncio
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from crewwatch.core.alerting.marks import key_of
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.units import iso
from crewwatch.delivery.base import Feed, Present
from crewwatch.delivery.state import Told

_LOOK_EVERY = 0.5
# After a start it takes a moment to learn what is still firing, and what was acknowledged meanwhile.
_LONGEST_SETTLING = 10.0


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


class Reminders:
    """It runs as an output, since an output's queue is what keeps the last day's findings across restarts."""

    name = "reminders"

    def __init__(self, every: float, min_severity: Severity, remind: Callable[[list[Message]], None]) -> None:
        """`remind` is given every page that is firing, twice a second."""
        self.min_severity: Severity = "medium" if min_severity == "low" else min_severity
        self._every = every
        self._remind = remind

    async def serve(self, feed: Feed, present: Present) -> None:
        settled_t = time.monotonic() + min(self._every / 2, _LONGEST_SETTLING)
        feed.report(None)
        while True:
            for number in list(feed.waiting):
                feed.sent(number)
            if time.monotonic() >= settled_t:
                self._remind(self._pages(feed, present))
            await asyncio.sleep(_LOOK_EVERY)

    def _pages(self, feed: Feed, present: Present) -> list[Message]:
        findings = [message for message in feed.recent() if message.kind == "finding"]
        newest = {message.key: message for message in (*findings, *present.firing())}
        marks = present.marks()
        wall = time.time()
        least = RANK[self.min_severity]
        return [marks.mark(message, wall) for message in newest.values() if RANK[message.severity] >= least]
