"""What a report on one run is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ENDED
from crewwatch.core.model.task import Task
from crewwatch.reports.observers import Events, Resources
from crewwatch.reports.turns import Turn
from crewwatch.reports.verdict import problems_among


class Span(NamedTuple):
    start: float
    end: float


@dataclass(kw_only=True)
class ReportInput:
    """All that a report is made from."""

    run: Run
    project: str | None
    anomalies: list[Alert]
    live_alerts: list[Alert]
    events: Events
    resources: Resources
    goal: str | None
    facts_from: str  # "files" or "store"
    samples_from: str | None
    profile: str
    wall: float
    problem_names: Mapping[str, str]  # where the framework's own analyzer names an event differently

    @cached_property
    def problems(self) -> list[Alert]:
        return problems_among(self.anomalies, self.live_alerts)

    @property
    def turns(self) -> Sequence[Turn]:
        """Empty unless the run is a conversation."""
        return self.events.turns.latest

    @property
    def span(self) -> Span | None:
        """From the run's creation to its last end, or to its last sign of life."""
        run = self.run
        start = run.log.first_at or run.info.created_at
        if run.reading.gap and run.info.created_at:
            start = run.info.created_at
        if not start:
            return None
        if self.turns:
            return Span(start, max(start, *(turn.last_at for turn in self.turns)))
        if run.status in RUN_ENDED:
            return Span(start, max(start, self.events.ended_at or run.info.at))
        return Span(start, max(start, run.log.last_at))

    def tasks(self) -> list[Task]:
        def order(task: Task) -> tuple[float, str]:
            return task.timeline.first_started_at or task.started_at or float("inf"), task.id

        return sorted(self.run.tasks.values(), key=order)
