"""Making an alert's message from a breach."""

import hashlib
import shlex
from typing import NamedTuple

from crewwatch.core.alerting.alert import Alert, Slot
from crewwatch.core.alerting.messages import BEFORE_EXCERPT, Context, Message
from crewwatch.core.alerting.policy import ConfiguredRule
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.diagnosis import Diagnosis
from crewwatch.core.model.facts import Now, Severity
from crewwatch.core.model.run import Run
from crewwatch.core.model.views import Attribution
from crewwatch.core.patterns import diagnose
from crewwatch.core.rules.breach import About, Breach
from crewwatch.core.rules.error_words import cause_words, error_context, reset_words
from crewwatch.core.text import encodable, flat, session_argument
from crewwatch.core.units import iso

# An alert this soon after catching up, about something from before the daemon started, is marked late.
_LATE_WINDOW = 15.0
_MAX_TEXT = 400


class FoundBreach(NamedTuple):
    """A breach, with the rule that found it and what it was judging."""

    configured: ConfiguredRule
    run: Run | None  # None for the host, or a job
    subject: str  # a task, or empty for the run or the host
    breach: Breach
    job: Job | None = None  # set if a check on a job found it

    @property
    def is_condition(self) -> bool:
        return self.configured.rule.kind == "condition" and not self.breach.timing.final

    @property
    def about(self) -> About:
        if self.breach.about:
            return self.breach.about
        if self.run:
            return About(self.run.key, self.run.name, self.subject or None)
        return About()

    def owner(self, origin: Attribution) -> str | None:
        """Whose alert it is. The host's are nobody's, since they concern every user."""
        return origin.user if self.run or self.job else None

    def began_at(self, now: Now) -> float:
        return self.breach.at or now.wall - self.breach.timing.hold

    @property
    def advice(self) -> str:
        """The framework's hint if it has one, and else the rule's."""
        hints = self.configured.hints
        hint = hints.get(self.breach.variety) or hints.get("")
        if hint is None or self.run is None:
            return self.breach.hint
        return hint.replace("{run}", session_argument(self.run.name))


def new_id(host: str, found: FoundBreach, slot: Slot, earlier: Alert | None, now: Now) -> str:
    """The same incident always gets the same id, so that a message sent twice is known as a repeat.

    A condition that comes back is a new incident, so its id builds on the earlier one's. The host's
    earlier alerts are forgotten at a restart, so its ids use the time instead.
    """
    if found.run is None:
        parts = [host, *(found.job.key if found.job else ()), *slot, f"{now.t:.3f}"]
    else:
        parts = [host, *found.run.key, *slot, earlier.message.id if earlier else ""]
    return hashlib.blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=8).hexdigest()


def compose(
    found: FoundBreach, host: str, alert_id: str, severity: Severity, known: Alert | None, origin: Attribution, now: Now
) -> Message:
    """`known` is the same alert as it was last raised, if it was."""
    breach = found.breach
    about = found.about
    measure = found.breach.measure
    hint = found.advice
    if breach.report_shows:
        hint += f" `crewwatch report {shlex.quote(about.run or '')}` {breach.report_shows}."
    diagnosis = breach.diagnosis or diagnose(breach.error)
    context = {**error_context(diagnosis, now.wall), "folder": origin.folder, **breach.context}
    if found.owner(origin) is None:
        context["run_user"] = origin.user
    given = {key: value for key, value in context.items() if value is not None}
    summary = _own_summary(breach, diagnosis, now)
    excerpt = flat(breach.error, _MAX_TEXT)
    return Message(
        id=alert_id,
        revision=known.message.revision if known else 1,
        state="firing",
        kind="condition" if found.is_condition else "finding",
        rule=found.configured.rule.name,
        severity=severity,
        host=host,
        source=about.key.source if about.key else None,
        root=encodable(about.key.root) if about.key else None,
        run=about.run and encodable(about.run),
        task=about.task,
        summary=f"{summary}{BEFORE_EXCERPT}{excerpt}" if excerpt else summary,
        excerpt=excerpt,
        hint=flat(hint, _MAX_TEXT),
        value=round(float(measure.value), 4) if measure else None,
        limit=float(measure.limit) if measure and measure.limit is not None else None,
        unit=measure.unit if measure else None,
        context=_task_context(found) | _place_context(found) | given,
        started_at=known.message.started_at if known else iso(found.began_at(now)),
        at=iso(now.wall),
        late=known.message.late if known else _is_late(found, now),
        # Alertmanager knows an alert by its labels, so they stay as they first were.
        project=known.message.project if known else origin.project,
        job=known.message.job if known else origin.job_name,
        user=known.message.user if known else found.owner(origin),
        labels=known.message.labels if known else dict(origin.labels),
    )


def _own_summary(breach: Breach, diagnosis: Diagnosis, now: Now) -> str:
    summary = flat(breach.summary, _MAX_TEXT)
    cause = cause_words(diagnosis)
    return f"{summary}: {cause}{reset_words(diagnosis, now.wall)}" if cause else summary


def _task_context(found: FoundBreach) -> Context:
    if found.run is None or not found.subject:
        return {}
    task = found.run.tasks[found.subject]
    cost = task.usage.known_cost
    return {
        "phase": task.phase.value,
        "pid": found.run.processes.outer_pid(task.worker.pid) if task.worker and task.worker.pid else None,
        "cost": None if cost is None else round(cost, 4),
    }


def _place_context(found: FoundBreach) -> Context:
    """The systemd unit is here because a message's own `unit` is that of its `value`."""
    if found.run is None:
        return {"unit": found.job.place.unit} if found.job and found.job.place.unit else {}
    processes = found.run.processes
    places = {"container": processes.container, "unit": processes.unit.name if processes.unit else ""}
    return {kind: name for kind, name in places.items() if name}


def _is_late(found: FoundBreach, now: Now) -> bool:
    if found.run is None or found.breach.at is None:
        return False
    reading = found.run.reading
    return reading.watched_for(now) < _LATE_WINDOW and found.breach.at < reading.unwatched_until
