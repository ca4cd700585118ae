"""A job: the headless runs that do one piece of recurring work. Its state outlives its runs, and the daemon.

It is stored as JSON, so a field that has a default can be added without a new format of the store.
"""

from bisect import insort
from operator import attrgetter

import msgspec
from msgspec import Struct, field

from crewwatch.core.jobs.series import RunSeries, Rut, rut_after, series_after
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import JobKey, Place, RunKey
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.turn_endings import RunOutcome

RECENT_RUNS = 50
# Runs in temporary folders make a new job each, so the jobs that have been quiet longest are forgotten.
MAX_JOBS = 2000


class EndedRun(Struct, frozen=True, array_like=True, gc=False):
    name: str
    began_at: float
    ended_at: float
    outcome: str  # a RunOutcome
    reason: str
    cost: float | None
    seems_well: bool = False  # as in JobRunEnded

    @property
    def shows_recovery(self) -> bool:
        """A job that keeps no transcript is never `done`, and its next failure must still be news."""
        return self.outcome == RunOutcome.DONE or self.seems_well


class Job(Struct, omit_defaults=True):
    key: JobKey
    place: Place  # of its latest run, or else as declared
    running: dict[str, f.JobRunBegan] = msgspec.field(default_factory=dict)  # by `run_id`
    recent: list[EndedRun] = msgspec.field(default_factory=list)  # by their ends, oldest first
    latest_run: RunKey | None = None  # the last of those
    last_success_at: float = 0.0
    series: RunSeries | None = None
    rut: Rut | None = None
    expected: f.JobExpected | None = None
    checked: f.JobChecked | None = None
    next_due_at: float | None = None  # the job is judged when this time comes, even on an idle host

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def duties(self) -> f.Duties:
        return self.expected.duties if self.expected else f.NO_DUTIES

    @property
    def last_start_at(self) -> float | None:
        starts = [*(run.at for run in self.running.values()), *(run.began_at for run in self.recent)]
        return max(starts, default=None)

    def successes(self) -> list[EndedRun]:
        return [run for run in self.recent if run.shows_recovery]

    def has_counted(self, name: str, ended_at: float) -> bool:
        """A run may be read again, after a restart or a change to its files."""
        if len(self.recent) >= RECENT_RUNS and ended_at < self.recent[0].ended_at:
            return True
        return any(run.name == name and run.ended_at >= ended_at for run in self.recent)

    def add(self, ended: f.JobRunEnded) -> None:
        run = EndedRun(ended.name, ended.began_at, ended.at, ended.outcome, ended.reason, ended.cost, ended.seems_well)
        insort(self.recent, run, key=attrgetter("ended_at"))
        del self.recent[:-RECENT_RUNS]
        if run is self.recent[-1]:
            self.place = ended.place
            self.latest_run = ended.run
        if ended.outcome == RunOutcome.DONE:
            self.last_success_at = max(self.last_success_at, ended.at)
        if not ended.is_history:
            self.series = series_after(self.series, ended)
            self.rut = rut_after(self.rut, ended)


class Jobs(Mutable):
    by_key: dict[JobKey, Job] = field(default_factory=dict)  # the one that changed longest ago first
    changed: set[JobKey] = field(default_factory=set)  # since they were stored; one that is gone is to be deleted
    changes: int = 0  # goes up with each
    _job_of_running: dict[str, JobKey] = field(default_factory=dict)
    _services: dict[Place, Place] = field(default_factory=dict)  # of the latest runs, by their places without it

    def restore(self, job: Job) -> None:
        self._note_service(job.place)
        self.by_key[job.key] = job
        self._job_of_running.update(dict.fromkeys(job.running, job.key))

    def likely_place(self, place: Place) -> Place:
        """For a run that was too short for its process to be seen: with the service of the run before it."""
        return self._services.get(place, place)

    def running_in(self, run: RunKey) -> JobKey | None:
        return self._job_of_running.get(run_id(run))

    def edit(self, key: JobKey, place: Place) -> Job:
        """A job that is about to change, so that it will be stored. `place` is used if it is new."""
        job = self.by_key[key] = self.by_key.pop(key, Job(key, place))
        self.changed.add(key)
        if len(self.by_key) > MAX_JOBS:
            self._forget(next((each for each in self.by_key.values() if not each.running and not each.expected), job))
        return job

    def fold(self, fact: f.JobFact) -> None:
        self.changes += 1
        if isinstance(fact, f.JobExpected):
            job = self.edit(fact.job, fact.place)
            if not job.place.root:  # no run has told where it works
                job.place = fact.place
            job.expected = None if fact.is_withdrawn else fact
            self._forget_if_empty(job)
        elif isinstance(fact, f.JobChecked):
            if fact.job in self.by_key:
                self.by_key[fact.job].checked = fact
        else:
            self._fold_run(fact)

    def _fold_run(self, fact: f.JobRunBegan | f.JobRunEnded | f.JobRunLeft) -> None:
        name = run_id(fact.run)
        before = self._job_of_running.pop(name, None)
        if before in self.by_key:
            left = self.by_key[before]
            left.running.pop(name, None)
            self.changed.add(before)
            if before != fact.job or isinstance(fact, f.JobRunLeft):
                self._forget_if_empty(left)
        match fact:
            case f.JobRunBegan():
                self.edit(fact.job, fact.place).running[name] = fact
                self._job_of_running[name] = fact.job
            case f.JobRunEnded():
                self.edit(fact.job, fact.place).add(fact)
                self._note_service(fact.place)

    def _note_service(self, place: Place) -> None:
        without = place._replace(unit="", is_own_unit=False)
        self._services.pop(without, None)
        if place.unit:
            self._services[without] = place
        if len(self._services) > MAX_JOBS:
            del self._services[next(iter(self._services))]

    def _forget_if_empty(self, job: Job) -> None:
        if not (job.running or job.recent or job.expected):
            self._forget(job)

    def _forget(self, job: Job) -> None:
        del self.by_key[job.key]
        self.changed.add(job.key)


def run_id(key: RunKey) -> str:
    """`ascii` escapes any bytes of a path that are not UTF-8, which JSON cannot hold."""
    return ascii(tuple(key))
