"""The one place that decides what a user may see and change.

A record is the user's own, and passes whole; or it is another user's, and is dropped before anything is added up; or it
is the host's, and is built anew from the few fields that are named here. So a field that is added to a record reaches
nobody but its owner. A record with no known owner is never a user's own.
"""

import grp
import os
import pwd
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert, Slot
from crewwatch.core.alerting.marks import silence_from, silence_view
from crewwatch.core.alerting.messages import DaemonView, Message, OutputView, Status
from crewwatch.core.alerting.notices import NOTICES
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import Opened, Place, Silence
from crewwatch.core.rules.hostwide import DISK_EXHAUSTION, MEMORY_EXHAUSTION
from crewwatch.queries.jobs import JobSources
from crewwatch.sources.registry import CATALOG
from crewwatch.store.database import Store
from crewwatch.store.records import StoredRun
from crewwatch.system.users import owner_of, user_name
from crewwatch.usage.ledger import KeptRuns
from crewwatch.usage.totals import StoredUsage, place_of_usage

# `df` and `free` show these figures to anybody. Other rules add up what all users did.
_PUBLIC_MEASURES = frozenset({DISK_EXHAUSTION.name, MEMORY_EXHAUSTION.name})
# Any other rule of the host is told by its description.
_SUMMARIES = {
    "disk_exhaustion": "A file system is full, or soon will be",
    "memory_exhaustion": "Memory will soon run out",
    "monitor_blind": "crewwatch has a blind spot",
    "spend_rate": "All agents together are spending too fast",
    "repeated_error": "Several tasks failed with one error",
    "budget": "A daily budget is nearly or wholly spent, or lacks a price",
}
_ASK_ROOT = "root can see the details"


@dataclass(frozen=True)
class Viewer:
    user: str
    sees_all: bool = False

    def owns(self, user: str | None) -> bool:
        return self.sees_all or user == self.user

    @property
    def silences_for(self) -> str | None:
        """Whose alerts this viewer's silences are confined to."""
        return None if self.sees_all else self.user

    def may_silence(self, rule_name: str | None) -> bool:
        """A user's silence never matches the host's alerts, so one for a rule of the host would do nothing."""
        rule = CATALOG.rules.get(rule_name or "")
        is_only_the_hosts = rule_name in NOTICES or (rule is not None and rule.host is not None and rule.run is None)
        return self.sees_all or not is_only_the_hosts

    def status(self, status: Status) -> Status:
        if self.sees_all:
            return status
        daemon = status.daemon
        outputs = {
            name: OutputView(error=f"it is failing; {_ASK_ROOT}" if output.error else None)
            for name, output in daemon.outputs.items()
        }
        silences = self.silences(map(silence_from, status.silences))
        return Status(
            daemon=DaemonView(running=daemon.running, age_s=daemon.age_s, pid=daemon.pid, outputs=outputs),
            alerts=[seen for seen in map(self._message, status.alerts) if seen],
            runs=[run for run in status.runs if self.owns(run.user)],
            silences=[silence_view(silence) for silence in silences],
        )

    def alerts(self, alerts: Iterable[Alert]) -> list[Alert]:
        seen = []
        for alert in alerts:
            if self.owns(alert.message.user):
                seen.append(alert)
            elif message := self._message(alert.message):
                slot = Slot(message.rule, "", 0, "")
                seen.append(Alert(message, slot, 0, alert.natural, alert.t, told=alert.told, muted_by=alert.muted_by))
        return seen

    def silences(self, silences: Iterable[Silence]) -> list[Silence]:
        """Of root's, those that name nothing but a rule or a host, without their comments."""
        seen = []
        for silence in silences:
            nameless = Silence(silence.id, silence.until, silence.rule, host=silence.host)
            if self.owns(silence.user):
                seen.append(silence)
            elif replace(silence, comment=None) == nameless:
                seen.append(nameless)
        return seen

    def usage(self, kept: KeptRuns) -> KeptRuns:
        """The doubts name files, and say nothing of whose they are. A run's own `incomplete` stands for them."""
        if self.sees_all:
            return kept
        return KeptRuns([run for run in kept.runs if self.owns(run.usage.user)], [], kept.lost_at)

    def stored_runs(self, store: Store, runs: Iterable[StoredRun]) -> list[StoredRun]:
        """A folder that was deleted may be made again by somebody else, so the owner of that time counts."""
        if self.sees_all:
            return list(runs)
        owner_now = cache(owner_of)
        return [
            run
            for run in runs
            if owner_now(run.key.root) in {self.user, ""}
            and self.owns(_first_owner(store, run, unrecorded=owner_now(run.key.root)))
        ]

    def jobs(self, found: JobSources, store: Store | None) -> JobSources:
        if self.sees_all:
            return found
        usage = [run for run in found.usage if self.owns(run.usage.user)]
        places = [place_of_usage(run.usage) for run in usage]
        places += [job.place for job in found.states if self.owns(job.place.user)]
        declared = [job for job in found.declared if self._has_part_in(job, places)]
        states = [job for job in found.states if not job.key.is_declared and self.owns(job.key.user)]
        if declared and store:
            names = self._names_of_own_runs(found.usage, store)
            by_name = {job.name: job for job in declared}
            shared = [job for job in found.states if job.key.is_declared and job.key.name in by_name]
            states += [self._own_part(job, by_name[job.key.name], names) for job in shared]
        return JobSources(states, usage, self.alerts(found.alerts), declared)

    def _names_of_own_runs(self, usage: Sequence[StoredUsage], store: Store) -> set[str]:
        """A job knows its runs only by name, so a name that another user's run has too is nobody's."""
        stored = store.runs()
        own_ids = {run.id for run in self.stored_runs(store, stored)}
        own = {run.name for run in stored if run.id in own_ids}
        others = {run.name for run in stored if run.id not in own_ids}
        for run in usage:
            (own if self.owns(run.usage.user) else others).add(run.usage.name)
        return own - others

    def _has_part_in(self, job: DeclaredJob, places: Sequence[Place]) -> bool:
        return any(map(job.selects, places)) or (bool(job.folder) and self.owns(owner_of(job.folder)))

    def _own_part(self, job: Job, declared: DeclaredJob, own_runs: set[str]) -> Job:
        """A declared job may select the runs of several users."""
        running = {key: run for key, run in job.running.items() if run.name in own_runs}
        recent = [run for run in job.recent if run.name in own_runs]
        is_own_place = self.owns(job.place.user)
        if is_own_place and len(running) == len(job.running) and len(recent) == len(job.recent):
            return job
        place = job.place if is_own_place else Place(declared.source, "")
        return Job(job.key, place, running=running, recent=recent, expected=job.expected)

    def _message(self, message: Message) -> Message | None:
        if self.owns(message.user):
            return message
        return _as_the_hosts(message, self.user) if message.user is None and _is_hosts(message) else None


def viewer_of(uid: int, group: str | None) -> Viewer:
    """Members of the group have root's view."""
    return Viewer(user_name(uid), sees_all=uid == 0 or (group is not None and _is_member(uid, group)))


def _is_member(uid: int, group: str) -> bool:
    try:
        user = pwd.getpwuid(uid)
        return grp.getgrnam(group).gr_gid in os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        return False


def _first_owner(store: Store, run: StoredRun, unrecorded: str) -> str | None:
    """Earlier releases recorded no owner. None if the run's facts are gone."""
    for step in store.steps(run.id):
        return next((fact.user for fact in step.facts if isinstance(fact, Opened) and fact.user), unrecorded)
    return None


def _is_hosts(message: Message) -> bool:
    """An alert about a run whose owner is not known has no user either."""
    if message.rule in NOTICES:
        return True
    rule = CATALOG.rules.get(message.rule)
    return rule is not None and rule.host is not None and (rule.run is None or message.run is None)


def _as_the_hosts(message: Message, user: str) -> Message:
    """Its own words may name anybody's run, path or error, so it gets those of its rule."""
    rule = NOTICES.get(message.rule) or CATALOG.rules[message.rule]
    has_measure = message.rule in _PUBLIC_MEASURES
    blames_user = message.context.get("run_user") == user
    about = _SUMMARIES.get(rule.name) or rule.description.partition(". ")[0].removesuffix(".")
    return Message(
        id=message.id,
        revision=message.revision,
        state=message.state,
        kind=message.kind,
        rule=message.rule,
        severity=message.severity,
        host=message.host,
        source=message.source if blames_user else None,
        root=message.root if blames_user else None,
        run=message.run if blames_user else None,
        task=message.task if blames_user else None,
        project=message.project if blames_user else None,
        summary=f"{about}. It points to this run of yours" if blames_user else about,
        excerpt="",
        hint=f"This is about the whole host, so only {_ASK_ROOT}.",
        value=message.value if has_measure else None,
        limit=message.limit if has_measure else None,
        unit=message.unit if has_measure else None,
        context={},
        started_at=message.started_at,
        at=message.at,
        late=message.late,
        acked_at=message.acked_at,
        silenced_by=message.silenced_by,
    )
