"""What the daemon tells of its jobs: their views for the broker, and the daily summary."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import Context, JobView, Message, notice
from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.core.jobs.schedules import next_after
from crewwatch.core.jobs.state import Job, Jobs
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.core.text import flat
from crewwatch.core.units import iso, plural
from crewwatch.delivery.withholding import without_excerpts
from crewwatch.history.runs import sources_on_disk
from crewwatch.jobs import overview, unwatched, words
from crewwatch.store.reading import stored
from crewwatch.system import threads
from crewwatch.usage.store import with_usage_store
from crewwatch.usage.totals import Splitter

_DAY = 86400.0
_SOONEST_AGAIN = 2.0
# Runs leave the period as time passes.
_LATEST_AGAIN = 900.0
# Adding up the day takes at most this share of the time, however many runs there are.
_SHARE_OF_TIME = 0.002
_MOST_PUBLISHED = 200
_MOST_JOB_LINES = 15
_MOST_ALERT_LINES = 8
_RETRY_AFTER = 60.0
log = structlog.get_logger()


class SummaryMark(NamedTuple):
    """What the daemon stores, so that a summary is neither lost nor repeated at a restart."""

    schedule: str = ""
    at: float = 0.0  # when the last was sent, or else when the schedule was set


class _Outlook(NamedTuple):
    jobs: list[JobView]
    alerts: list[Alert]
    took: float


class JobReporter:
    """The stores are read on another thread."""

    def __init__(self, folder: Path, jobs: Jobs, mark: SummaryMark, save: Callable[[SummaryMark], None]) -> None:
        self.published: dict[str, bytes] = {}  # each job's view as JSON, by the last level of its topic
        # The service sets these.
        self.marks: Callable[[], Marks] = Marks
        self.announce: Callable[[list[Message], float], None] = lambda _messages, _wall: None
        self._folder = folder
        self._jobs = jobs
        self._mark = mark
        self._save = save
        self._settings = Settings()
        self._views: Future[_Outlook] | None = None
        self._viewed_changes = -1
        self._viewed_t = NEVER
        self._pause = _SOONEST_AGAIN
        self._summary: Future[_Outlook] | None = None
        self._summary_due_at: float | None = None

    def configure(self, settings: Settings, now: Now) -> None:
        self._settings = settings
        self._viewed_t = NEVER
        schedule = settings.summary.at
        line = schedule.cron if schedule else ""
        if line != self._mark.schedule or self._mark.at > now.wall + _DAY:
            self._set_mark(SummaryMark(line, now.wall))
        self._summary_due_at = next_after(schedule, self._mark.at) if schedule else None

    def tick(self, now: Now, *, has_caught_up: bool) -> None:
        if self._settings.mqtt.url:
            self._refresh_views(now)
        if self._summary_due_at is None:
            return
        if self._summary is None and has_caught_up and now.wall >= self._summary_due_at:
            self._summary = self._look(self._summary_since(now), now)
        if self._summary and self._summary.done():
            summary, self._summary = self._summary, None
            if error := summary.exception():
                log.warning("summary_failed", reason=str(error), action="it is tried again in a minute")
                self._summary_due_at = now.wall + _RETRY_AFTER
                return
            outlook = summary.result()
            message = summary_of(outlook.jobs, outlook.alerts, self._settings, self._summary_since(now), now.wall)
            self._set_mark(self._mark._replace(at=now.wall))
            self.configure(self._settings, now)
            self.announce([message], now.wall)

    def _summary_since(self, now: Now) -> float:
        """After downtime, one summary covers all that the missed ones would have."""
        return max(min(self._mark.at, now.wall - _DAY), now.wall - overview.LOOK_BACK)

    def _set_mark(self, mark: SummaryMark) -> None:
        self._mark = mark
        self._save(mark)

    def _refresh_views(self, now: Now) -> None:
        if self._views is None:
            pause = _LATEST_AGAIN if self._jobs.changes == self._viewed_changes else self._pause
            if now.t - self._viewed_t >= pause and (self._jobs.by_key or self.published):
                self._viewed_changes = self._jobs.changes
                self._viewed_t = now.t
                self._views = self._look(now.wall - _DAY, now, with_alerts=False)
        elif self._views.done():
            views, self._views = self._views, None
            if error := views.exception():
                log.warning("jobs_not_published", reason=str(error))
                return
            self._pause = max(_SOONEST_AGAIN, views.result().took / _SHARE_OF_TIME)
            self.published = {
                _topic_level(job): msgspec.json.encode(job) for job in views.result().jobs[:_MOST_PUBLISHED]
            }

    def _look(self, since: float, now: Now, *, with_alerts: bool = True) -> Future[_Outlook]:
        states = [
            replace(job, running=dict(job.running), recent=list(job.recent)) for job in self._jobs.by_key.values()
        ]
        marks = self.marks() if with_alerts else None
        return threads.start(partial(_outlook, self._folder, states, self._settings, marks, since, now.wall))


def _outlook(
    folder: Path, states: list[Job], settings: Settings, marks: Marks | None, since: float, wall: float
) -> _Outlook:
    began = time.thread_time()
    alerts: list[Alert] = []
    if marks is not None:
        with stored(folder) as store:
            alerts = overview.stored_alerts(store, marks, since, wall)
    # The summary needs every run at hand, to fill in its outcome.
    terms = overview.TallyTerms(Splitter(settings.prices), since, wall) if marks is None else None
    records = with_usage_store(
        folder, lambda ledger: overview.gather(states, ledger.runs(since), alerts, settings.jobs, add_up=terms)
    ).value
    # Only the summary is rare enough to pay for reading whole runs.
    if marks is not None and (lacking := unwatched.lacking_outcomes(records, since)):
        unwatched.fill_in_outcomes(lacking, sources_on_disk(settings, folder, only_given=False), wall)
    jobs = overview.views(records, settings, since, wall)
    return _Outlook(jobs, alerts, time.thread_time() - began)


def _topic_level(job: JobView) -> str:
    """A job's name may be unsafe in a topic, and may be another's too."""
    return hashlib.sha256(ascii((job.job, job.declared or (job.project, job.source, job.user))).encode()).hexdigest()[
        :12
    ]


def summary_of(
    jobs: Sequence[JobView], alerts: Sequence[Alert], settings: Settings, since: float, wall: float
) -> Message:
    lines = []
    for name, job in list(zip(words.names(jobs), jobs, strict=True))[:_MOST_JOB_LINES]:
        lines += _job_lines(name, job, wall)
    if len(jobs) > _MOST_JOB_LINES:
        lines.append(f"…and {plural(len(jobs) - _MOST_JOB_LINES, 'more job')}")
    shown = {job.alerts[0].id for job in jobs[:_MOST_JOB_LINES] if job.needs_you and job.alerts}
    medium = [alert.message for alert in alerts if alert.told == "medium" and alert.message.id not in shown]
    if medium:
        lines += ["", f"{plural(len(medium), 'medium alert')}:", *_alert_lines(medium)]
    headline = f"{words.verdict(jobs)}. Since {words.when(iso(since), wall)}: {words.totals(jobs)}"
    rule = DAILY_SUMMARY
    message = notice(rule.name, rule.severity, settings.watch.host, headline, "`crewwatch jobs` shows more.", wall)
    context: Context = {
        "details": "\n".join(lines).strip(),
        "since": iso(since),
        "jobs": len(jobs),
        "need_you": sum(job.needs_you for job in jobs),
        "runs": sum(job.runs for job in jobs),
        "cost": round(sum(job.cost or 0.0 for job in jobs), 4),
        "medium_alerts": sum(alert.told == "medium" for alert in alerts),
    }
    return replace(message, context=context, labels=settings.labels)


def _job_lines(name: str, job: JobView, wall: float) -> list[str]:
    parts = [words.state_of(job)]
    if job.runs > 1:
        parts.append(f"{job.done:,} of {job.runs:,} runs done")
    if job.runs and words.cost_of([job]) != "?":
        parts.append(words.cost_of([job]))
    if job.next_due_at and not job.is_missed:
        parts.append(f"{'was due' if words.is_due(job, wall) else 'next'} {words.when(job.next_due_at, wall)}")
    mark = "✗" if job.needs_you else "✓" if job.last_outcome == "done" else "·"
    lines = [f"{mark} {flat(name, 40)}: {', '.join(parts)}"]
    if job.needs_you and job.alerts:
        lines.append(f"→ {flat(without_excerpts(job.alerts[0]).summary, 160)} (id {job.alerts[0].short_id})")
    return lines


def _alert_lines(alerts: Sequence[Message]) -> list[str]:
    """One for each rule and job, with the latest of its alerts."""
    counts = Counter((alert.rule, alert.job or alert.project) for alert in alerts)
    latest = {(alert.rule, alert.job or alert.project): alert for alert in alerts}
    lines = []
    for (rule, owner), count in counts.most_common(_MOST_ALERT_LINES):
        alert = latest[rule, owner]
        where = f" in {flat(owner, 40)}" if owner else ""
        notes = [f"{count} times"] * (count > 1) + ["resolved"] * (alert.state == "resolved") + [f"id {alert.short_id}"]
        lines.append(f"· {rule}{where}: {flat(without_excerpts(alert).summary, 120)} ({', '.join(notes)})")
    if len(counts) > _MOST_ALERT_LINES:
        lines.append("…and more. `crewwatch alerts --all` lists them.")
    return lines
