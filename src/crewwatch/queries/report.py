"""Gathering what a report on one run is made from: its files, and what the daemon has stored of it."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.errors import UsageError
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ENDED, RunState
from crewwatch.core.model.task import Task
from crewwatch.history import player, runs
from crewwatch.history.observers import Events, Resources
from crewwatch.history.reading import fold_all, from_files, store_knows_more
from crewwatch.history.turns import TurnSummary
from crewwatch.history.verdict import problems_among
from crewwatch.sources.base import EvidenceRequest, Source
from crewwatch.sources.registry import CATALOG
from crewwatch.store.database import Store
from crewwatch.store.records import StoredRun

# These tell how the daemon read a run, not what happened in it.
_OF_READING = (f.Opened, f.Behind, f.Closed, f.Tick, f.BlindSpot, f.Sample, f.Booted, f.Vanished)
_Samples = Iterator[tuple[float, f.Sample]]


@dataclass(frozen=True, kw_only=True)
class ReportRequest:
    name: str  # a run's id, a part of it, its path, or `latest`
    roots_are_given: bool  # look nowhere else
    keep_events: bool
    quotes_prompt: bool
    resources: str | None  # a file of samples
    profile: str


class RunSpan(NamedTuple):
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
    def turns(self) -> Sequence[TurnSummary]:
        """Empty unless the run is a conversation."""
        return self.events.turns.latest

    @property
    def span(self) -> RunSpan | None:
        """From the run's creation to its last end, or to its last sign of life."""
        run = self.run
        start = run.log.first_at or run.info.created_at
        if run.reading.gap and run.info.created_at:
            start = run.info.created_at
        if not start:
            return None
        if self.turns:
            return RunSpan(start, max(start, *(turn.last_at for turn in self.turns)))
        if run.status in RUN_ENDED:
            return RunSpan(start, max(start, self.events.ended_at or run.info.at))
        return RunSpan(start, max(start, run.log.last_at))

    def tasks(self) -> list[Task]:
        def order(task: Task) -> tuple[float, str]:
            return task.timeline.first_started_at or task.started_at or float("inf"), task.id

        return sorted(self.run.tasks.values(), key=order)


class _RunReading(NamedTuple):
    """A run, as one place tells it."""

    run: Run
    events: Events
    origin: str  # "files" or "store"
    leader_alive: bool | None = None


def gather(request: ReportRequest, settings: Settings, store: Store | None, warn: Callable[[str], None]) -> ReportInput:
    """Raises UsageError if there is no such run, or nothing of it can be read."""
    source, key = runs.find(request.name, settings, store, only_given=request.roots_are_given)
    stored = store.run(key) if store else None
    wall = time.time()
    events = Events(keep=request.keep_events)
    files = from_files(source, key, wall, watch=events.watch)
    reading = _RunReading(files.run, events, "files", files.leader_alive)
    unreadable = dict(files.run.reading.blind)
    if store and stored and stored.cursor:
        from_store = cache(partial(_from_store, request, store, stored, wall))
        if store_knows_more(files, lambda: from_store().run, is_followed=stored.open):
            reading = from_store()
    run = reading.run
    if run.status is RunState.UNKNOWN and not run.tasks:
        reasons = "; ".join(f"{where}: {reason}" for where, reason in unreadable.items())
        raise UsageError(f"Run {run.name} in {key.root} cannot be read: {reasons or 'its folder is empty'}.")

    samples_from, samples = _samples(request, source, run, store, stored)
    resources = Resources()
    policy = Policy(CATALOG, source.upstream_limits) if request.profile == "upstream" else settings.policy()
    anomalies = player.judge(run, policy, wall, samples, partial(resources.watch, run), reading.leader_alive)
    effect = "The report uses what the daemon stored" if reading.origin == "store" else "The report may be incomplete"
    for where, reason in (unreadable | run.reading.blind).items():
        warn(f"{where} of {run.name}: {reason}. {effect}.")
    if request.resources and not resources.count:
        warn(f"{request.resources} has no samples of this run, or is not plain JSON Lines.")
    live = store.alerts_of(stored.id) if store and stored else []
    return ReportInput(
        run=run,
        project=CATALOG.project_at(run.place),
        anomalies=anomalies,
        live_alerts=live,
        events=reading.events,
        resources=resources,
        goal=_goal(request, source, run),
        facts_from=reading.origin,
        samples_from=samples_from if resources.count else None,
        profile=request.profile,
        wall=wall,
        problem_names=source.upstream_names,
    )


def _goal(request: ReportRequest, source: Source, run: Run) -> str | None:
    """A report is made to be passed on, so it holds a conversation's first prompt only if that is asked for."""
    goal = source.goal(run.key)
    if goal or not request.quotes_prompt:
        return goal
    return source.evidence(EvidenceRequest(run=run, task="", turn_at=NEVER)).goal or None


def _from_store(request: ReportRequest, store: Store, stored: StoredRun, wall: float) -> _RunReading:
    events = Events(keep=request.keep_events)
    run = fold_all(stored.key, map(events.watch, _stored_facts(store, stored)), wall)
    return _RunReading(run, events, "store")


def _stored_facts(store: Store, stored: StoredRun) -> Iterator[Sequence[f.Fact]]:
    for step in store.steps(stored.id):
        yield [fact for fact in step.facts if not isinstance(fact, _OF_READING)]


def _samples(
    request: ReportRequest, source: Source, run: Run, store: Store | None, stored: StoredRun | None
) -> tuple[str, _Samples]:
    """Where the samples are from, and the samples: the daemon's if it saw any worker, else the framework's."""
    if store and stored and not request.resources:
        saw_workers = any(proc.task for _, sample in _stored_samples(store, stored) for proc in sample.changed)
        if saw_workers:
            return "store", _stored_samples(store, stored)
    name = request.resources or source.samples_file
    path = os.path.realpath(request.resources) if request.resources else None
    return name, _recorded_samples(source, run, path, name)


def _stored_samples(store: Store, stored: StoredRun) -> _Samples:
    for step in store.steps(stored.id):
        for fact in step.facts:
            if isinstance(fact, f.Sample):
                yield step.now.wall, fact


def _recorded_samples(source: Source, run: Run, path: str | None, name: str) -> _Samples:
    try:
        yield from source.samples(run, path)
    except OSError as error:
        run.reading.blind[name] = error.strerror or ""
