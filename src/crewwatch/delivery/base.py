"""What an output is, and what it is told."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import Message, RunView
from crewwatch.core.model.facts import Severity
from crewwatch.core.units import epoch

if TYPE_CHECKING:
    from crewwatch.delivery.outbox import OutputQueue

RECENT_FOR = 86400.0
# A finding never resolves, so Alertmanager and Prometheus are shown it as active for this long.
FINDING_LASTS = 3600.0
_TICKS_SKIPPED_AT_REST = 4


class OutputError(Exception):
    """An output is down. The message is safe to log."""


@dataclass(frozen=True)
class Present:
    """How things stand now. The defaults are those of a program that watches nothing."""

    firing: Callable[[], list[Message]] = list  # the conditions that have not resolved
    recent: Callable[[], list[Message]] = list  # the findings and resolves of the last day, sent or not
    marks: Callable[[], Marks] = Marks  # the acknowledgements and silences
    healthy: Callable[[], bool] = lambda: True  # whether trouble would be noticed, and a page could get out
    is_at_rest: Callable[[], bool] = bool  # whether no work is going on, so that little is likely to change
    until_tick: Callable[[], float] = lambda: 1.0  # seconds until the monitor next looks at everything
    run_views: Callable[[], list[RunView]] = list
    cost_today: Callable[[], float] = float
    usage_by_day: Callable[[], Mapping[str, bytes]] = dict  # each recent day's `DayUsage`, as JSON
    job_views: Callable[[], Mapping[str, bytes]] = dict  # each `JobView` as JSON, by the last level of its topic

    def until_next_look(self) -> float:
        """For whatever follows the present. A queued message never waits for that.

        A look right after the monitor's tick finds the freshest figures, and needs no wake-up of its own.
        """
        seconds = self.until_tick()
        return seconds + _TICKS_SKIPPED_AT_REST if self.is_at_rest() else seconds


class Output:
    """Most outputs are a `BatchOutput`, which needs only `send`."""

    name: str
    settings: object = None  # a reload restarts the output only if these have changed
    min_severity: Severity | None = "low"  # None if it takes no alerts
    needs_recent = False  # whether it asks for `Present.recent`
    leaves_host = False  # whether it takes alerts to a person who is elsewhere
    pages_people = False  # if so, it is not sent an alert that is already acknowledged
    takes_reminders = False
    takes_summary = False  # the daily one, whatever its `min_severity`
    # The pause after a failure doubles from the first to the longest. A new message cuts it back to the first.
    first_pause = 0.25
    longest_pause = 5.0

    async def serve(self, queue: "OutputQueue", present: Present, /) -> None:
        """Deliver until cancelled. After an exception it is called again."""
        raise NotImplementedError


def finding_ends(message: Message) -> float:
    """A job's repeats do not renew it, or Alertmanager would page for them."""
    return (epoch(str(message.context.get("first_at", message.at))) or 0.0) + FINDING_LASTS


def active_findings(recent: Iterable[Message]) -> list[Message]:
    wall = time.time()
    newest = {message.key: message for message in recent if message.kind == "finding"}
    return [message for message in newest.values() if message.state == "firing" and finding_ends(message) > wall]
