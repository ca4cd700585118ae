"""The protocol between the outbox and an output."""

import time
from collections.abc import Mapping
from typing import Protocol

from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import Message, RunView
from crewwatch.core.model.facts import Severity
from crewwatch.core.units import epoch

RECENT_FOR = 86400.0
# A finding never resolves, so Alertmanager and Prometheus are shown it as active for this long.
FINDING_LASTS = 3600.0


class SinkError(Exception):
    """An output is down. The message is safe to log."""


class Feed(Protocol):
    """One output's queue. A message stays in it, across restarts, until the output has taken it."""

    @property
    def waiting(self) -> Mapping[int, Message]:
        """By number, oldest first. Take a copy before awaiting anything."""

    def recent(self) -> list[Message]:
        """The findings and resolves queued within `RECENT_FOR`, sent or not. Empty unless the output keeps them."""

    async def wait(self, seconds: float | None = None) -> None:
        """Until something has been queued since the last call, or the time is up."""

    def wake(self) -> None:
        """End the `wait` now, since the output has other work."""

    def sent(self, number: int) -> None: ...

    def drop(self, number: int, reason: str) -> None:
        """Set aside a message that can never be accepted. It is counted, logged and announced on the other outputs.

        Call it only when the fault is in the message. If the output might take it later, or after a change of
        settings, leave it waiting and `report` the problem.
        """

    def report(self, problem: str | None) -> None:
        """Say what is wrong with the output, or that it has just worked. Only changes are logged.

        A problem that lasts is announced on the other outputs, until this is called with None.
        """


class Live(Protocol):
    """The present, for outputs that mirror state."""

    def firing(self) -> list[Message]:
        """The announced conditions that have not resolved."""

    def run_views(self) -> list[RunView]: ...

    def cost_today(self) -> float: ...

    def usage_by_day(self) -> Mapping[str, bytes]:
        """Each recent day's `DayUsage`, as JSON."""


class NoRuns:
    """The part of `Live` that is empty in a program which watches no runs itself."""

    def run_views(self) -> list[RunView]:
        return []

    def cost_today(self) -> float:
        return 0.0

    def usage_by_day(self) -> Mapping[str, bytes]:
        return {}


class Present(Live, Protocol):
    """What an output is told of the present."""

    def healthy(self) -> bool:
        """Whether trouble would now be noticed, and a page could get out."""

    def marks(self) -> Marks:
        """The acknowledgements and silences."""


class Sink(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def min_severity(self) -> Severity | None:
        """None if it takes no alerts."""

    async def serve(self, feed: Feed, present: Present, /) -> None:
        """Deliver until cancelled. On an exception it is called again after a pause."""


def finding_ends(message: Message) -> float:
    return (epoch(message.at) or 0.0) + FINDING_LASTS


def active_findings(feed: Feed) -> list[Message]:
    wall = time.time()
    newest = {message.key: message for message in feed.recent() if message.kind == "finding"}
    return [message for message in newest.values() if message.state == "firing" and finding_ends(message) > wall]
