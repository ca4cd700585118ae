"""One incident for each job and kind of failure.

The first failure is announced like any other finding, and its alert becomes the incident. Later ones of that kind are
muted and counted on it. That gives it no new revision, so an acknowledgement holds. It resolves when a later run of the
job succeeds, and a provider's refusal also when the provider serves that login again.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.alerting.alert import HISTORY, Alert, AlertChange, Incident, ToldAlert
from crewwatch.core.alerting.causes import REFUSAL_GOES_ON, Notice
from crewwatch.core.alerting.inhibition import Effect, Explanation
from crewwatch.core.alerting.messages import Context, resolved
from crewwatch.core.alerting.wording import FoundBreach
from crewwatch.core.jobs.state import MAX_JOBS, Job
from crewwatch.core.model.constants import MAIN
from crewwatch.core.model.diagnosis import REFUSALS, UNDIAGNOSED
from crewwatch.core.model.facts import RANK, JobKey, Now, Severity
from crewwatch.core.model.run import Run
from crewwatch.core.model.task import Task
from crewwatch.core.model.turn_endings import RunOutcome
from crewwatch.core.patterns import signature
from crewwatch.core.rules.breach import Label
from crewwatch.core.text import encodable
from crewwatch.core.units import iso

# The findings that say why a run failed or fell short.
_FAILURES = frozenset(
    {"worker_died", "leader_died", "task_failed", "provider_refused", "false_completion"}
    | {"zero_output_completion", "run_problem", "high_failure_rate", "run_not_completed"}
)
# A failure this long after the one before is news again. A weekly job's are not.
_FORGOTTEN_AFTER = 8 * 86400.0
# So is one this long after it, if runs whose outcome is unknown lie between: they have probably worked.
_UNSURE_FOR = 3600.0
# A refusal that nothing has met for this long may have ended unseen.
_REFUSAL_LASTS = 86400.0
# Agents round the time of a reset, so two that are this close are the same one.
_SAME_RESET = 120.0
# A death is dated by when it was seen, and a retry may have begun by then.
_SEEN_LATE = 1.0
# A condition that came before earlier failures is news again once it has lasted twice as long, and this much more.
_OUTLASTS_BY = 300.0
_DEATHS = ("worker_died", "leader_died")
_CAUSE_UNSEEN = "unseen"
_PLAIN_DEATHS = ("SIG", "exit", _CAUSE_UNSEEN)
_MOST_KINDS = 16
_COUNTED = " runs in a row. The first: "


class _Recovery(NamedTuple):
    """The end of an incident. Failures from before it may still be read, as after a restart."""

    told: ToldAlert
    at: float


class Incidents:
    def __init__(self) -> None:
        self._open: dict[JobKey, dict[str, Alert]] = {}  # by kind; the job that failed longest ago first
        self.refusals: dict[str, Alert] = {}  # some of the same alerts, by id
        self._ended_by_reply: dict[JobKey, Incident] = {}
        self._recoveries: dict[tuple[JobKey, str], _Recovery] = {}  # by job and kind, the oldest first

    def all(self) -> list[Alert]:
        return [alert for kinds in self._open.values() for alert in kinds.values()]

    def restore(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._keep(alert)

    def explanations(self, found: FoundBreach, labels: Mapping[Label, str], now: Now) -> Iterator[Explanation]:
        """A page for a login or a limit stands for every job that it stops, until it ends."""
        if not self.refusals or not _is_refusal(found):
            return
        for alert in self.refusals.values():
            incident = _incident_of(alert)
            is_same = all(alert.labels.get(name) == labels.get(name) for name in REFUSAL_GOES_ON.same)
            goes_on = found.began_at(now) - incident.last_at < _REFUSAL_LASTS and not _was_reset(incident, found, now)
            # One that outlasts good replies is about its own job's key or model, so it says nothing of other jobs.
            if is_same and goes_on and alert.told == "high" and not incident.outlasts_replies:
                yield Explanation(REFUSAL_GOES_ON, alert.message.id, Notice.OWN_PAGE)

    def told_before(
        self, found: FoundBreach, job: Job, effect: Effect, severity: Severity, now: Now
    ) -> ToldAlert | None:
        """The alert of an earlier run that has said this already, at least as loudly."""
        if not _can_repeat(found, job.key):
            return None
        labels = effect.labels
        kind = self._kind_among(job.key, found, labels)
        recovery = self._recoveries.get((job.key, kind))
        if recovery and _failed_at(found, effect.began_at) < recovery.at and _is_as_loud(recovery.told, severity):
            return recovery.told
        for alert in self._open.get(job.key, {}).values():
            if alert.labels.get(Label.USER) != labels.get(Label.USER):
                continue
            incident = _incident_of(alert)
            told = incident.warnings.get(_variety_of(found)) if found.is_condition else None
            # A run that hangs for good never fails, so nothing would ever count it.
            if told and now.wall - effect.began_at > 2 * told.lasted + _OUTLASTS_BY:
                told = None
            if incident.kind == kind and alert.told:
                told = ToldAlert(alert.message.id, alert.told)
            is_loud_enough = told is not None and _is_as_loud(told, severity)
            if is_loud_enough and incident.last_run != labels[Label.RUN] and _goes_on(incident, found, job, now):
                return told
        return None

    def was_beside_the_first(self, found: FoundBreach, job: JobKey, alert_id: str) -> bool:
        """Whether a failed run was under way when an incident began. It is then other work, and no retry."""
        began_at = found.run.info.created_at if found.run else None
        if began_at is None or found.is_condition:
            return False
        incidents = (_incident_of(alert) for alert in self._open.get(job, {}).values() if alert.message.id == alert_id)
        return any(began_at < incident.first_at - _SEEN_LATE for incident in incidents)

    def note(
        self, found: FoundBreach, job: Job, change: AlertChange, others: Iterable[Alert], now: Now
    ) -> list[AlertChange]:
        """Count an alert on its incident, or begin one with it. The first change that is returned is its own.

        `others` are its run's alerts.
        """
        alert = change.alert
        is_failure = alert.slot.rule in _FAILURES and not found.is_condition and alert.natural != "low"
        if not is_failure or alert.muted_by == HISTORY or not _can_repeat(found, job.key):
            return [change]
        kind = self._kind_among(job.key, found, alert.labels)
        warnings = _warnings(others, now)
        earlier = self._open.get(job.key, {}).get(kind)
        is_repeat = not change.announce or alert.told == "low"
        if earlier and is_repeat and _goes_on(_incident_of(earlier), found, job, now):
            if _incident_of(earlier).last_run == alert.labels[Label.RUN]:
                return [change]
            return [change, self._count(earlier, alert, warnings, now)]
        if not (change.announce or warnings):
            return [change]
        ended = []
        if earlier and earlier.message.id != alert.message.id:
            ended.append(self._end(earlier, "a newer alert", now))
        before = self._ended_by_reply.pop(job.key, None)
        incident = Incident(
            kind,
            alert.labels[Label.RUN],
            alert.message.run or "",
            _failed_at(found, alert.began_at),
            told_of_at=_failed_at(found, alert.began_at),
            first_at=_failed_at(found, alert.began_at),
            warnings=warnings,
            is_refusal=_is_refusal(found),
            resets_at=(found.breach.diagnosis or UNDIAGNOSED).resets_at,
            outlasts_replies=before is not None and before.kind == kind and not _succeeded_after(before, job),
        )
        opened = replace(alert, incident=incident)
        self._keep(opened)
        return [AlertChange(opened, change.announce), *ended, *self._make_room(job.key)]

    def after_success(self, job: Job, now: Now) -> list[AlertChange]:
        changes = []
        for alert in list(self._open.get(job.key, {}).values()):
            incident = _incident_of(alert)
            if _succeeded_after(incident, job):
                self._note_recovery(alert, job.successes()[-1].ended_at)
                changes.append(self._end(alert, "a success", now))
            elif alert.told and _succeeded_between(incident, job):
                changes.append(self._tell_again(alert, now))
        return changes

    def _note_recovery(self, alert: Alert, at: float) -> None:
        if alert.job and alert.told:
            key = (alert.job, _incident_of(alert).kind)
            self._recoveries.pop(key, None)
            self._recoveries[key] = _Recovery(ToldAlert(alert.message.id, alert.told), at)
            if len(self._recoveries) > MAX_JOBS:
                del self._recoveries[next(iter(self._recoveries))]

    def _tell_again(self, alert: Alert, now: Now) -> AlertChange:
        """Its latest failure was counted as a repeat, and has turned out to follow a success."""
        incident = _incident_of(alert)
        message = alert.message
        summary = message.summary.removeprefix(f"{incident.runs:,}{_COUNTED}")
        context = message.context | {"runs": 1, "first_at": iso(now.wall)}
        message = replace(message, revision=message.revision + 1, summary=summary, context=context, at=iso(now.wall))
        told = replace(alert, message=message, incident=replace(incident, runs=1, told_of_at=incident.last_at))
        self._keep(told)
        return AlertChange(told, announce=True)

    def after_good_reply(self, run: Run, task: Task, now: Now) -> list[AlertChange]:
        """An agent keeps its login in its root, so only that root's replies show that a refusal has ended."""
        changes = []
        for alert in list(self.refusals.values()):
            incident = _incident_of(alert)
            is_same_login = (alert.message.root, alert.labels.get(Label.USER)) == (encodable(run.key.root), run.user)
            is_same_service = alert.labels.get(Label.SERVICE) in {task.replies.provider, run.key.source}
            is_later = task.replies.asked_at > incident.last_at
            if is_same_login and is_same_service and is_later and not incident.outlasts_replies:
                self._note_recovery(alert, task.replies.asked_at)
                changes.append(self._end(alert, "a good reply", now))
                if alert.job and len(self._ended_by_reply) < MAX_JOBS:
                    self._ended_by_reply[alert.job] = incident
        return changes

    def _kind_among(self, job: JobKey, found: FoundBreach, labels: Mapping[Label, str]) -> str:
        """An older kernel shows how a process ended only now and then, so an unseen end matches any signal or code."""
        kind = _kind_of(found, labels)
        kinds = self._open.get(job, {})
        if kind in kinds or found.configured.rule.name not in _DEATHS:
            return kind
        rule, cause, user = kind.split(" ", 2)
        for known in kinds:
            known_rule, known_cause, known_user = known.split(" ", 2)
            causes = (cause, known_cause)
            are_alike = _CAUSE_UNSEEN in causes and all(each.startswith(_PLAIN_DEATHS) for each in causes)
            if are_alike and (rule, user) == (known_rule, known_user):
                return known
        return kind

    def _count(self, earlier: Alert, repeat: Alert, warnings: dict[str, ToldAlert], now: Now) -> AlertChange:
        incident = _incident_of(earlier)
        runs = incident.runs + 1
        incident = replace(incident, runs=runs, warnings=incident.warnings | warnings)
        if repeat.began_at >= incident.last_at:
            name = repeat.message.run or ""
            incident = replace(incident, last_run=repeat.labels[Label.RUN], last_name=name, last_at=repeat.began_at)
        message = earlier.message
        first = message.summary.removeprefix(f"{runs - 1:,}{_COUNTED}")
        context = {"first_at": message.at} | message.context | {"runs": runs, "last_run": incident.last_name}
        message = replace(message, summary=f"{runs:,}{_COUNTED}{first}", context=context, at=iso(now.wall))
        counted = replace(earlier, message=message, incident=incident)
        self._keep(counted)
        return AlertChange(counted, announce=False)

    def _end(self, alert: Alert, cause: str, now: Now) -> AlertChange:
        self._drop(alert)
        message = resolved(replace(alert.message, context=alert.message.context | {"ended_by": cause}), now.wall)
        return AlertChange(replace(alert, message=message, incident=None), announce=alert.told is not None)

    def _make_room(self, job: JobKey) -> list[AlertChange]:
        """An incident that is given up stays an ordinary finding, and its next failure is announced."""
        oldest = []
        if len(self._open[job]) > _MOST_KINDS:
            oldest.append(next(iter(self._open[job].values())))
        if len(self._open) > MAX_JOBS:
            oldest += next(iter(self._open.values())).values()
        for alert in oldest:
            self._drop(alert)
        return [AlertChange(replace(alert, incident=None), announce=False) for alert in oldest]

    def _keep(self, alert: Alert) -> None:
        if alert.job and alert.incident:
            kinds = self._open[alert.job] = self._open.pop(alert.job, {})
            kinds[alert.incident.kind] = alert
            if alert.incident.is_refusal:
                self.refusals[alert.message.id] = alert

    def _drop(self, alert: Alert) -> None:
        self.refusals.pop(alert.message.id, None)
        if alert.job and alert.incident:
            del self._open[alert.job][alert.incident.kind]
            if not self._open[alert.job]:
                del self._open[alert.job]


def _incident_of(alert: Alert) -> Incident:
    assert alert.incident is not None
    return alert.incident


def _can_repeat(found: FoundBreach, job: JobKey) -> bool:
    """People start a framework's runs by hand too, and nothing in their files says so. A job's name or service does."""
    if found.run is None:
        return False
    main = found.run.tasks.get(MAIN)
    return job.is_declared or bool(job.unit) or (main is not None and main.dispatch.in_process)


def _is_as_loud(told: ToldAlert, severity: Severity) -> bool:
    return RANK[told.severity] >= RANK[severity]


def _failed_at(found: FoundBreach, began_at: float) -> float:
    """A death that no daemon saw is dated by the run's last record, and may have come at any time until the start."""
    if found.run and found.configured.rule.name == "worker_died":
        return max(began_at, found.run.reading.unwatched_until)
    return began_at


def _is_refusal(found: FoundBreach) -> bool:
    return not found.is_condition and (found.breach.diagnosis or UNDIAGNOSED).kind in REFUSALS


def _variety_of(found: FoundBreach) -> str:
    return f"{found.configured.rule.name}:{found.breach.variety}"


def _kind_of(found: FoundBreach, labels: Mapping[Label, str]) -> str:
    """The most general name that is known for its cause, so that ids and counts in an error make no new kind.

    A declared job may have several users. Each has kinds of their own, since only they and root see their alerts.
    """
    breach = found.breach
    if found.configured.rule.name in _DEATHS:
        return f"{found.configured.rule.name} {_cause_of_death(breach.context)} {labels.get(Label.USER)}"
    known = labels.get(Label.FAULT) or (breach.diagnosis or UNDIAGNOSED).kind or breach.context.get("reason")
    cause = known or labels.get(Label.SYMPTOM) or signature(breach.error)
    return f"{_variety_of(found)} {cause} {labels.get(Label.USER)}"


def _cause_of_death(context: Context) -> str:
    """A time limit, a stop and a reboot all send one signal, and each needs another remedy."""
    if context.get("oom_kill"):
        return "memory"
    if known := context.get("stopped_by") or context.get("signal"):
        return str(known).replace(" ", "_")
    return _CAUSE_UNSEEN if context.get("exit_code") is None else "exit"


def _warnings(alerts: Iterable[Alert], now: Now) -> dict[str, ToldAlert]:
    """The conditions that were announced before a run failed. The next run will probably meet them again."""
    return {
        f"{alert.slot.rule}:{alert.variety}": ToldAlert(alert.message.id, alert.told, now.wall - alert.began_at)
        for alert in alerts
        if alert.told and alert.message.kind == "condition"
    }


def _goes_on(incident: Incident, found: FoundBreach, job: Job, now: Now) -> bool:
    at = found.began_at(now)
    if at - incident.last_at > _FORGOTTEN_AFTER or _was_reset(incident, found, now):
        return False
    if at - incident.last_at > _UNSURE_FOR and _ran_unjudged_between(job, incident.last_at, at):
        return False
    return not _succeeded_after(incident, job, before=at)


def _ran_unjudged_between(job: Job, after: float, before: float) -> bool:
    return any(run.outcome == RunOutcome.UNKNOWN and after < run.began_at < before for run in job.recent)


def _was_reset(incident: Incident, found: FoundBreach, now: Now) -> bool:
    if incident.resets_at is None or found.began_at(now) < incident.resets_at:
        return False
    next_reset_at = (found.breach.diagnosis or UNDIAGNOSED).resets_at
    return next_reset_at is None or next_reset_at > incident.resets_at + _SAME_RESET


def _succeeded_between(incident: Incident, job: Job) -> bool:
    """Whether a whole good run lies between the failure that people heard of and the latest, with none during it."""
    told_of_at = incident.told_of_at
    if told_of_at is None:
        return False
    failures = [run.ended_at for run in job.recent if not run.shows_recovery]
    return any(
        told_of_at < run.began_at
        and run.ended_at < incident.last_at
        and not any(run.began_at <= at <= run.ended_at for at in failures)
        for run in job.successes()
    )


def _succeeded_after(incident: Incident, job: Job, before: float = float("inf")) -> bool:
    """A run that was already under way shows no recovery, and a framework may call the failed run itself a success."""
    return any(
        incident.last_at < run.ended_at < before
        and run.began_at > incident.last_at - (0.0 if run.name == incident.last_name else _SEEN_LATE)
        for run in job.successes()
    )
