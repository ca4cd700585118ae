"""How each job did, from the daemon's state of it and from the ledger. Either may be missing."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import JobRunView, JobView, Message
from crewwatch.core.jobs import schedules
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.jobs.state import EndedRun, Job
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import RANK, JobExpected, JobKey, Place
from crewwatch.core.model.statuses import CostBasis
from crewwatch.core.model.timesheet import QUARTER, RunUsage
from crewwatch.core.model.turn_endings import RunOutcome
from crewwatch.core.rules.expected import JOB_MISSED
from crewwatch.core.units import duration, iso
from crewwatch.sources.registry import CATALOG
from crewwatch.store.database import Store
from crewwatch.usage.totals import Row, Splitter, StoredUsage, job_of_usage, place_of_usage, total_of

RUNNING = "running"
SHOWN_RUNS = 12
# Earlier runs than the period's fill a daily job's strip, and show that it is periodic.
LOOK_BACK = 8 * 86400.0
_BAD_OUTCOMES = (RunOutcome.FAILED, RunOutcome.UNFINISHED)


@dataclass
class RunTally:
    """The sums of a job's runs in a period, and its last success at any time."""

    outcomes: Counter[str] = field(default_factory=Counter)
    cost: float | None = None
    cost_is_estimated: bool = False
    lower_bounds: bool = False
    success_at: float = 0.0

    def add(self, run: EndedRun, row: Row | None, since: float) -> None:
        if run.outcome == RunOutcome.DONE:
            self.success_at = max(self.success_at, run.ended_at)
        if run.ended_at < since:
            return
        self.outcomes[run.outcome] += 1
        if run.cost is not None:
            self.cost = (self.cost or 0.0) + run.cost
        if row is not None and row.basis is CostBasis.ESTIMATED:
            self.cost_is_estimated = True
        if run.cost is None or (row is not None and row.unpriced_models):
            self.lower_bounds = True


class TallyTerms(NamedTuple):
    """How to add up runs as they are gathered. `views` must be given the same prices and times."""

    splitter: Splitter
    since: float
    wall: float


@dataclass
class JobRecord:
    """All that is known of one job."""

    state: Job
    usage: dict[str, StoredUsage] = field(default_factory=dict)  # by the run's name
    alerts: list[Message] = field(default_factory=list)
    older: RunTally = field(default_factory=RunTally)  # the runs that were added up, and dropped from `usage`

    def names_in_state(self) -> Counter[str]:
        """A conversation that was resumed is there several times."""
        return Counter([*(run.name for run in self.state.recent), *(run.name for run in self.state.running.values())])


def gather(
    states: Iterable[Job],
    usage: Iterable[StoredUsage],
    alerts: Iterable[Alert],
    declared: Sequence[DeclaredJob],
    *,
    add_up: TallyTerms | None = None,
) -> list[JobRecord]:
    """Runs from before a job was declared count as that job's.

    With `add_up`, runs too old to be shown are only counted, so that memory does not grow with their number.
    """
    records: dict[JobKey, JobRecord] = {}
    by_stored_key: dict[JobKey | None, JobRecord] = {}
    by_run: dict[str, JobRecord] = {}

    def record_of(key: JobKey, place: Place) -> JobRecord:
        if key not in records:
            records[key] = JobRecord(Job(key, place))
        return records[key]

    for state in sorted(states, key=lambda state: state.key.is_declared):
        record = record_of(state.key if state.key.is_declared else CATALOG.job(state.place, declared), state.place)
        earlier = record.state
        record.state = replace(
            state,
            key=earlier.key,
            place=state.place if state.place.root else earlier.place,
            running=earlier.running | state.running,
            recent=sorted([*earlier.recent, *state.recent], key=attrgetter("ended_at")),
            last_success_at=max(earlier.last_success_at, state.last_success_at),
        )
        by_stored_key[state.key] = record
        by_run |= dict.fromkeys(record.names_in_state(), record)
    for kept in usage:
        if kept.usage.name in by_run:
            by_run[kept.usage.name].usage[kept.usage.name] = kept
        elif key := job_of_usage(kept.usage, declared):
            record = record_of(key, place_of_usage(kept.usage))
            record.usage[kept.usage.name] = kept
            if not record.state.place.root:
                record.state.place = place_of_usage(kept.usage)
            if add_up:
                _add_up_oldest(record, [it for name, it in record.usage.items() if name not in by_run], add_up)
    for job in declared:
        record_of(JobKey(job.name, is_declared=True), Place(job.source, "", job.folder))
    for alert in alerts:
        if alert.job in by_stored_key and alert.told and alert.message.is_loud:
            by_stored_key[alert.job].alerts.append(alert.message)
    return list(records.values())


def _add_up_oldest(record: JobRecord, only_in_ledger: list[StoredUsage], terms: TallyTerms) -> None:
    if len(only_in_ledger) <= SHOWN_RUNS:
        return
    oldest = min(only_in_ledger, key=lambda kept: kept.usage.began_at or min(last_written_at(kept.usage), terms.wall))
    del record.usage[oldest.usage.name]
    row = total_of(terms.splitter.rows([oldest], NEVER))
    record.older.add(_with_cost(_ledger_run(oldest.usage, terms.wall), row), row, terms.since)


def views(
    records: Iterable[JobRecord], settings: Settings, since: float, wall: float, *, is_named: bool = False
) -> list[JobView]:
    """Of the jobs that ran since then, are expected to, or have an alert. Those that need a person come first.

    A job that `is_named` is shown anyway, with every run of the period.
    """
    splitter = Splitter(settings.prices)
    declared = {job.name: job for job in settings.jobs}
    found = []
    for record in records:
        key = record.state.key
        costs = {name: total_of(splitter.rows([kept], NEVER)) for name, kept in record.usage.items()}
        runs = _runs_of(record, costs, wall)
        job = _with_schedule(record.state, runs, declared.get(key.name) if key.is_declared else None, wall)
        tally = deepcopy(record.older)
        for run in runs:
            tally.add(run, costs.get(run.name), since)
        view = _view(job, runs, tally, wall, every_run=is_named)
        if is_named or view.runs or view.schedule or record.alerts or (key.is_declared and key.name in declared):
            found.append(with_alerts(view, record.alerts))
    return in_order(found)


def with_alerts(view: JobView, alerts: Sequence[Message]) -> JobView:
    """With no daemon there is no alert, and a bad ending or a missed start speaks for itself."""
    if alerts:
        needs_you = any(alert.needs_attention and not alert.silenced_by for alert in alerts)
    else:
        needs_you = view.is_missed or view.last_outcome in _BAD_OUTCOMES
    worst_first = sorted(alerts, key=lambda alert: (not alert.acked_at, RANK[alert.severity], alert.at), reverse=True)
    # A service that has failed makes a start missed before its grace time is over.
    is_missed = view.is_missed or any(alert.rule == JOB_MISSED.name and alert.kind == "condition" for alert in alerts)
    return replace(view, alerts=worst_first, needs_you=needs_you, is_missed=is_missed and bool(view.next_due_at))


def in_order(jobs: Iterable[JobView]) -> list[JobView]:
    def place(job: JobView) -> tuple[bool, int, int, str, str]:
        severity = RANK[job.alerts[0].severity if job.alerts else "high"] if job.needs_you else 0
        return not job.needs_you, -severity, -job.failed - job.unfinished, job.job.lower(), job.host or ""

    return sorted(jobs, key=place)


def last_written_at(usage: RunUsage) -> float:
    """The ledger may know only in which quarter of an hour a run last spent something."""
    return usage.ended_at or max([usage.began_at, *(entry.at + QUARTER for entry in usage.entries)])


def _runs_of(record: JobRecord, costs: Mapping[str, Row], wall: float) -> list[EndedRun]:
    """Oldest first. One that goes on has the outcome RUNNING, and ends now."""
    in_state = record.names_in_state()
    runs = list(record.state.recent)
    runs += [EndedRun(run.name, run.at, wall, RUNNING, "", None) for run in record.state.running.values()]
    runs += [_ledger_run(kept.usage, wall) for name, kept in record.usage.items() if name not in in_state]
    for number, run in enumerate(runs):
        if run.name in costs and in_state[run.name] <= 1:
            runs[number] = _with_cost(run, costs[run.name])
    return sorted(runs, key=attrgetter("began_at"))


def _ledger_run(usage: RunUsage, wall: float) -> EndedRun:
    ended_at = min(last_written_at(usage), wall)
    outcome = usage.outcome or RunOutcome.UNKNOWN
    return EndedRun(usage.name, usage.began_at or ended_at, ended_at, outcome, usage.reason, None)


def _with_cost(run: EndedRun, row: Row) -> EndedRun:
    return replace(run, cost=None if row.basis is CostBasis.UNKNOWN else row.cost)


def _with_schedule(state: Job, runs: list[EndedRun], declared: DeclaredJob | None, wall: float) -> Job:
    """The job as a daemon that had seen all these runs would hold it."""
    expected = state.expected
    if declared and declared.schedule and (expected is None or expected.schedule != declared.schedule):
        grace = schedules.usual_grace(declared.schedule, wall) if declared.grace is None else declared.grace
        expected = JobExpected(state.key, runs[-1].began_at if runs else wall, state.place, declared.schedule, grace)
    return replace(state, recent=runs, expected=expected)


def _view(job: Job, runs: list[EndedRun], tally: RunTally, wall: float, *, every_run: bool) -> JobView:
    outcomes = tally.outcomes
    in_period = outcomes.total()
    last = next((run for run in reversed(runs) if run.outcome != RUNNING), None)
    success_at = max(job.last_success_at, tally.success_at)
    due = schedules.due_at(job)
    expected = job.expected
    schedule = expected.schedule if expected else None
    place = job.place
    shown = runs[-max(SHOWN_RUNS, in_period if every_run else 0) :]
    return JobView(
        job=job.name,
        project=CATALOG.project_at(place),
        source=place.source or None,
        user=place.user or None,
        unit=(expected.unit if expected else "") or place.unit or None,
        declared=job.key.is_declared,
        runs=in_period,
        done=outcomes[RunOutcome.DONE],
        unfinished=outcomes[RunOutcome.UNFINISHED],
        failed=outcomes[RunOutcome.FAILED],
        running=outcomes[RUNNING],
        cost=round(tally.cost or 0.0, 8) if tally.cost is not None or not in_period else None,
        cost_is_estimated=tally.cost_is_estimated,
        lower_bounds=tally.lower_bounds,
        last_outcome=last.outcome if last else None,
        last_reason=(last.reason or None) if last else None,
        last_run_at=iso(runs[-1].began_at) if runs else None,
        last_success_at=iso(success_at) if success_at else None,
        schedule=schedules.in_words(schedule) if schedule else None,
        next_due_at=iso(due) if due else None,
        is_missed=bool(expected and due and due + expected.grace <= wall and not outcomes[RUNNING]),
        suggested_settings=None if schedule or job.key.is_declared else _suggestion(job, runs),
        recent=[_run_view(run) for run in shown],
    )


def _run_view(run: EndedRun) -> JobRunView:
    return JobRunView(
        run=run.name,
        started_at=iso(run.began_at),
        duration_s=round(max(0.0, run.ended_at - run.began_at), 1),
        outcome=None if run.outcome == RUNNING else run.outcome,
        reason=run.reason or None,
        cost=None if run.cost is None else round(run.cost, 8),
    )


def _suggestion(job: Job, runs: list[EndedRun]) -> str | None:
    """The settings that would declare a job which looks periodic."""
    schedule = schedules.guess([run.began_at for run in runs])
    if schedule is None:
        return None
    key = job.key
    settings = {"unit": key.unit} if key.unit else {"folder": key.folder, "source": key.source}
    settings |= {"cron": schedule.cron} if schedule.cron else {"every": duration(schedule.every)}
    name = re.sub(r"[^A-Za-z0-9_]+", "-", key.name).strip("-")[:60] or "job"
    lines = [f"{setting} = {json.dumps(value, ensure_ascii=False)}" for setting, value in settings.items()]
    return "\n".join([f"[jobs.{name}]", *lines])


def stored_alerts(store: Store | None, marks: Marks, since: float, wall: float) -> list[Alert]:
    """Those of the period, and older ones that still hold, with their acknowledgements and silences."""
    found = {alert.message.id: alert for alert in (*store.incidents(), *store.alerts(since))} if store else {}
    return [replace(alert, message=marks.mark(alert.message, wall)) for alert in found.values()]
