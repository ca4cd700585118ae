"""The life of an alert. Rules only say what is true now; this file turns that into announcements.

An alert is in one of these states:

    held       A condition is in breach, but not yet for as long as its rule demands. No `Alert` exists yet.
    announced  People have been told. `told` is the highest severity that they were told.
    muted      It is stored, and nobody was told. `muted_by` names a cause, a silence, or history.
    resolved   A condition has ended. A finding does only if it is a job's incident: see `incidents`.

and moves between them like this:

    (none)    → held                A condition is breached.
    held      → (none)              The breach ends before the hold is up.
    held      → announced or muted  The hold is up. A finding has no hold, and starts here.
    muted     → announced           A condition still fires when its cause or silence has ended.
    announced → announced           It escalates, or the cause that lowered it has ended: a new revision is sent.
    announced → resolved            The breach has been gone for the rule's calm period. People are told.
    muted     → resolved            The same, and nobody is told.
    resolved  → held                The breach comes back. That is a new alert, with a new id.

`inhibition.decide` chooses between announced and muted. It is asked again at each step while a
condition fires below its full severity. For a finding it is asked again only if the finding gets worse.
An alert is never announced again at the same severity or a lower one, except to say that it has resolved.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert, AlertChange, Slot
from crewwatch.core.alerting.incidents import Incidents
from crewwatch.core.alerting.inhibition import Candidate, CauseIndex, CauseTable, Decision, Effect, Variety, decide
from crewwatch.core.alerting.messages import resolved
from crewwatch.core.alerting.wording import FoundBreach, compose, new_id
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import RANK, JobKey, Now, Place, RunKey, Severity
from crewwatch.core.model.host import Host
from crewwatch.core.model.statuses import Stage
from crewwatch.core.model.views import NO_ORIGIN, Attribution
from crewwatch.core.rules.breach import Label
from crewwatch.core.text import label

# The same finding about the host is a new alert after this long.
_HOST_MEMORY = 3600.0
_MAX_REPLACED = 16

# Whose a set of alerts is. None stands for the host.
SetKey = RunKey | JobKey | None


class WatchedCondition(NamedTuple):
    """A condition that is held or firing."""

    began_t: float
    seen_t: float  # when it was last in breach


@dataclass(slots=True)
class AlertSet:
    """The alerts of one run, of one job, or of the host."""

    alerts: dict[Slot, Alert] = field(default_factory=dict)
    watched: dict[Slot, WatchedCondition] = field(default_factory=dict)
    # Pages whose condition has since come back as a new alert. They may still explain that one.
    replaced: deque[Alert] = field(default_factory=deque)

    def all(self) -> list[Alert]:
        return [*self.replaced, *self.alerts.values()]


class Lifecycle:
    def __init__(
        self, host: Host, causes: CauseTable, origin_of: Callable[[SetKey], Attribution] = lambda key: NO_ORIGIN
    ) -> None:
        self.host = host
        self._origin_of = origin_of
        self.alert_sets: dict[SetKey, AlertSet] = {None: AlertSet()}
        self.incidents = Incidents()
        self._index = CauseIndex(causes)

    def open(self, key: SetKey, alerts: Iterable[Alert], now: Now) -> None:
        """Take up stored alerts, oldest first. Holds are not stored, so they start again."""
        if key in self.alert_sets:
            self.close(key)
        if key is None:
            self._index.forget_retired()
        alert_set = self.alert_sets[key] = AlertSet()
        for alert in alerts:
            self._keep(alert_set, alert)
        for slot in sorted(alert_set.alerts):
            if alert_set.alerts[slot].firing:
                alert_set.watched[slot] = WatchedCondition(now.t, now.t)

    def close(self, key: SetKey) -> list[Alert]:
        """Forget a set, and return its alerts."""
        alerts = self.alert_sets.pop(key).all()
        for alert in alerts:
            self._index.retire(alert)
        return alerts

    def firing(self) -> Iterator[Alert]:
        for alert_set in self.alert_sets.values():
            for slot in alert_set.watched:
                alert = alert_set.alerts.get(slot)
                if alert and alert.firing:
                    yield alert

    def apply(
        self, key: SetKey, found: list[FoundBreach], has_ended: Callable[[Slot, float], bool], now: Now
    ) -> list[AlertChange]:
        """Raise and escalate what was found, and end the conditions that were not.

        `has_ended` is asked about each of those, with the seconds since it was last in breach.
        """
        alert_set = self.alert_sets[key]
        changes = []
        in_breach = set()
        for item in sorted(found, key=self._causes_first):
            slot = _slot(item)
            if item.is_condition and not item.breach.timing.over:
                in_breach.add(slot)
            if change := self._advance(alert_set, item, slot, now):
                caused = [change]
                if item.run and change.alert.job:
                    job = self._job(change.alert.job)
                    caused = self.incidents.note(item, job, change, alert_set.alerts.values(), now)
                self._keep(alert_set, caused[0].alert)
                changes += caused
        for slot, watch in list(alert_set.watched.items()):
            if slot not in in_breach and has_ended(slot, now.t - watch.seen_t):
                changes += self._resolve(alert_set, slot, now)
        if isinstance(key, JobKey):
            # A job never ends, so its set keeps only what is still true.
            for slot in alert_set.alerts.keys() - alert_set.watched.keys() - set(map(_slot, found)):
                self._index.remove(alert_set.alerts.pop(slot))
        return changes

    def is_firing(self, key: SetKey, slot: Slot) -> bool:
        alert = self.alert_sets[key].alerts.get(slot)
        return alert is not None and alert.firing

    def _causes_first(self, found: FoundBreach) -> tuple[int, bool]:
        """Among equals, a task's alert says more than its run's, so it goes first."""
        return self._index.table.depth(Variety(found.configured.rule.name, found.breach.variety)), not found.subject

    def _advance(self, alert_set: AlertSet, found: FoundBreach, slot: Slot, now: Now) -> AlertChange | None:
        known = alert_set.alerts.get(slot)
        if not found.is_condition:
            if known and found.run is None and found.job is None and now.t - known.t > _HOST_MEMORY:
                known = None
            return self._raise(alert_set, found, slot, known, now)
        timing = found.breach.timing
        if known and not known.firing:
            if timing.over:
                return None
            known = None
        began_t = alert_set.watched[slot].began_t if slot in alert_set.watched else now.t
        began_t = max(began_t, timing.hold_from_t or 0.0)
        alert_set.watched[slot] = WatchedCondition(began_t, now.t)
        if known is None and now.t - began_t < timing.hold:
            return None
        return self._raise(alert_set, found, slot, known, now)

    def _raise(
        self, alert_set: AlertSet, found: FoundBreach, slot: Slot, known: Alert | None, now: Now
    ) -> AlertChange | None:
        natural = found.breach.severity or found.configured.rule.severity
        severity = _graded(found, natural)
        if known:
            is_worse = RANK[natural] > RANK[known.natural]
            goes_on = known.firing and not found.breach.timing.over
            has_more_to_tell = goes_on and _is_above(severity, known.told)
            if not (is_worse or has_more_to_tell):
                return None
            if not is_worse:
                natural = known.natural
        told = known.told if known else None
        alert_id = known.message.id if known else new_id(self.host.name, found, slot, alert_set.alerts.get(slot), now)
        origin = self._origin_of(found.job.key if found.job else found.about.key)
        labels = self._labels(found, origin)
        began_at = known.began_at if known and known.began_at else found.began_at(now)
        effect = Effect(alert_id, Variety(slot.rule, found.breach.variety), labels, began_at)
        candidate = Candidate(severity, _is_history(found, told), self._silence(found, origin, now))
        decision = self._decide(found, candidate, effect, origin.job, now)
        announce = decision.muted_by is None and _is_above(decision.severity, told)
        paged = decision.paged or told == "high"
        if (
            known
            and not announce
            and (known.natural, known.muted_by, known.paged) == (natural, decision.muted_by, paged)
        ):
            return None
        if known and told and not announce:
            # What people were told stays on record.
            message = known.message
        else:
            message = compose(found, self.host.name, alert_id, decision.severity, known, origin, now)
            if decision.related:
                message.context["related"] = decision.related
            if told:
                message = replace(message, revision=message.revision + 1)
        alert = Alert(
            message,
            slot,
            _life(found),
            natural,
            t=known.t if known else now.t,
            variety=found.breach.variety,
            labels=labels,
            told=decision.severity if announce else told,
            muted_by=decision.muted_by,
            paged=paged,
            advice=found.breach.lasting_hint or found.advice,
            began_at=began_at,
            job=origin.job,
            is_about_job=found.job is not None,
        )
        return AlertChange(alert, announce)

    def _decide(
        self, found: FoundBreach, candidate: Candidate, effect: Effect, job: JobKey | None, now: Now
    ) -> Decision:
        causes = self._index.explanations(effect, self.host.good_requests, now.t)
        decision = decide(candidate, chain(causes, self.incidents.explanations(found, effect.labels, now)))
        if job is None or decision.muted_by:
            return decision
        earlier = self.incidents.told_before(found, self._job(job), effect, decision.severity, now)
        if earlier is None:
            return decision
        if self.incidents.was_beside_the_first(found, job, earlier.id):
            return decision._replace(severity="low", related=earlier.id)
        return decision._replace(muted_by=earlier.id)

    def _job(self, key: JobKey) -> Job:
        """A run that is read late may fail before the host has heard of its job."""
        return self.host.jobs.by_key.get(key) or Job(key, Place("", ""))

    def _resolve(self, alert_set: AlertSet, slot: Slot, now: Now) -> list[AlertChange]:
        del alert_set.watched[slot]
        alert = alert_set.alerts.get(slot)
        if alert is None or not alert.firing:
            return []
        message = replace(resolved(alert.message, now.wall), severity=alert.told or alert.message.severity)
        ended = replace(alert, message=message, t=now.t)
        self._keep(alert_set, ended)
        return [AlertChange(ended, announce=alert.told is not None)]

    def _keep(self, alert_set: AlertSet, alert: Alert) -> None:
        before = alert_set.alerts.get(alert.slot)
        if before and before.told == "high" and before.message.id != alert.message.id:
            alert_set.replaced.append(before)
            if len(alert_set.replaced) > _MAX_REPLACED:
                self._index.remove(alert_set.replaced.popleft())
        elif before:
            self._index.remove(before)
        alert_set.alerts[alert.slot] = alert
        self._index.add(alert)

    def _labels(self, found: FoundBreach, origin: Attribution) -> dict[Label, str]:
        labels = {}
        if run := found.run:
            labels[Label.RUN] = run_label(run.key, _life(found), _turn(found))
            if run.info.group:
                labels[Label.GROUP] = ascii((run.key.source, run.key.root, run.info.group))
            labels[Label.TASK] = found.about.task or ""
            labels[Label.MOUNT] = self.host.mount_of(run.key.root)
            labels[Label.USER] = run.user
            labels[Label.ROUTE] = ascii(sorted(origin.labels.items()))
        elif found.about.key in self.host.runs:
            culprit = self.host.runs[found.about.key]
            labels[Label.RUN] = run_label(culprit.key, culprit.life, culprit.turn.number)
        if origin.job:
            labels[Label.JOB] = ascii(tuple(origin.job))
        labels.update(found.breach.labels)
        if Label.MOUNT in labels:
            labels[Label.MOUNT] = label(labels[Label.MOUNT], 4096)
        return labels

    def _silence(self, found: FoundBreach, origin: Attribution, now: Now) -> str | None:
        about = found.about
        rule = found.configured.rule.name
        for silence in self.host.silences:
            matches = silence.matches(
                rule,
                about.run,
                about.task,
                project=origin.project,
                host=self.host.name,
                job=origin.job_name,
                folder=origin.folder,
                user=found.owner(origin),
            )
            if matches and now.wall < silence.until:
                return silence.id
        return None


def run_label(key: RunKey, life: int, turn: int) -> str:
    """Labels are stored as JSON, so `ascii` escapes any bytes of a path that are not UTF-8."""
    return ascii((*key, life, turn))


def _is_above(severity: Severity, told: Severity | None) -> bool:
    return told is None or RANK[severity] > RANK[told]


def _graded(found: FoundBreach, natural: Severity) -> Severity:
    """The severity that the user asked for. What the rule itself calls a mere note stays one."""
    if found.breach.severity == "low" or (found.run and found.run.abandoned):
        return "low"
    return found.configured.severity or natural


def _life(found: FoundBreach) -> int:
    run = found.run
    if run is None:
        return 0
    if found.breach.identity.life:
        return found.breach.identity.life
    return run.life_of_task(run.tasks[found.subject]) if found.subject else run.life


def _turn(found: FoundBreach) -> int:
    if found.run is None:
        return 0
    return found.run.tasks[found.subject].dispatch.turn if found.subject else found.run.turn.number


def _slot(found: FoundBreach) -> Slot:
    rule = found.configured.rule
    identity = found.breach.identity
    key = identity.key
    if rule.per_turn and (turn := _turn(found)):
        key = f"{key} turn {turn}"
    return Slot(rule.name, found.subject, 0 if identity.spans_lives else _life(found), key)


def _is_history(found: FoundBreach, told: Severity | None) -> bool:
    """Whether it was over and done with before anybody watched its root."""
    run = found.run
    at = found.breach.at
    if run is None or at is None or at >= run.reading.since:
        return False
    if found.is_condition:
        return found.breach.timing.over and told is None
    if run.stage in {Stage.OVER, Stage.IDLE} and run.info.at < run.reading.since:
        return True
    in_earlier_life = _life(found) < run.life and run.life_of(at) < run.life
    return in_earlier_life or at < run.turn.began_at
