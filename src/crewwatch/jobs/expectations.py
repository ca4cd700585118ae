"""Telling the engine what is expected of each job, by the settings and by systemd, and looking into late ones."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from crewwatch.core.engine import Engine
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.jobs.schedules import has_started_since, usual_grace
from crewwatch.core.jobs.state import Job
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import JobKey, Now, Place, RunKey
from crewwatch.jobs import timers
from crewwatch.system import threads
from crewwatch.system.users import owner_of

# After a start, the runs that came while no daemon was watching have to be found and read.
_FIRST_LOOK_AFTER = 5.0
_LONGEST_CATCH_UP = 120.0
# After a boot or a suspend, timers make up for what they missed. A job gets its grace again, up to this.
_AFTER_WAKING = 300.0
_SOONEST_LOOK = 2.0
_LATEST_LOOK = 300.0
_ASK_AGAIN_AFTER = 600.0
_MOST_QUESTIONS = 4
log = structlog.get_logger()

TakeFacts = Callable[[RunKey | None, Sequence[f.Fact]], None]


class _Question(NamedTuple):
    at: float
    answer: Future[timers.TimedService | None]


class ScheduleWatch:
    def __init__(self, engine: Engine, take: TakeFacts, now: Now, awake_for: float) -> None:
        """`awake_for` is the time since the host was booted, or last woke."""
        self._engine = engine
        self._take = take
        self._jobs = engine.host.jobs
        self._last_tick = now
        self._started = now
        self._woke_t = now.t - awake_for
        self._caught_up_t = now.t
        self._wanted: dict[JobKey, None] = {}  # those that systemd is to be asked about, in order
        self._questions: dict[JobKey, _Question] = {}
        self._next_look_at: dict[tuple[JobKey, float], float] = {}  # for late jobs, with their due times
        self._without_timer_t: dict[JobKey, float] = {}  # when each was last asked about
        self._asked_after_run_t: dict[JobKey, float] = {}

    def configure(self, now: Now) -> None:
        """Bring what is expected of each job into line with the engine's policy."""
        policy = self._engine.policy
        for job in list(self._jobs.by_key.values()):
            is_gone = job.name not in policy.jobs if job.key.is_declared else policy.job_at(job.place) != job.key
            if job.expected and is_gone:
                self._take(None, [f.JobExpected(job.key, now.wall, job.place, is_withdrawn=True)])
        for declared in policy.jobs.values():
            key = JobKey(declared.name, is_declared=True)
            known = self._jobs.by_key.get(key)
            wanted = _as_declared(declared, now)
            if known and known.expected and known.expected.timer and declared.unit in {"", known.expected.unit}:
                timed = known.expected
                wanted = replace(wanted, timer=timed.timer, unit=timed.unit)
                if wanted.schedule is None:
                    grace = timed.grace if declared.grace is None else declared.grace
                    wanted = replace(wanted, schedule=timed.schedule, grace=grace)
            self._expect(wanted)
            if _unit_of(self._jobs.by_key[key]):
                self._wanted[key] = None

    def note_news(self, news: Sequence[f.Fact], now: Now) -> None:
        """A run under a service may have been started by a timer."""
        for fact in news:
            if not isinstance(fact, f.JobRunBegan | f.JobRunEnded) or fact.job not in self._jobs.by_key:
                continue
            job = self._jobs.by_key[fact.job]
            if _unit_of(job) and now.t - self._asked_after_run_t.get(job.key, NEVER) >= _ASK_AGAIN_AFTER:
                self._asked_after_run_t[job.key] = now.t
                self._wanted[job.key] = None

    def tick(self, now: Now, *, is_behind: bool) -> None:
        if (now.wall - self._last_tick.wall) - (now.t - self._last_tick.t) > _FIRST_LOOK_AFTER:
            self._woke_t = now.t
        self._last_tick = now
        if not is_behind:
            self._caught_up_t = now.t
        for key, question in list(self._questions.items()):
            if question.answer.done():
                del self._questions[key]
                if job := self._jobs.by_key.get(key):
                    self._hear(job, question, now)
        if self.has_caught_up(now):
            self._look_at_late_jobs(now)
        self._ask_again_for_timers(now)
        for key in list(self._wanted)[: _MOST_QUESTIONS - len(self._questions)]:
            del self._wanted[key]
            if job := self._jobs.by_key.get(key):
                ask = partial(timers.ask, _unit_of(job), job.expected.timer if job.expected else "", now.wall)
                self._questions[key] = _Question(now.wall, threads.start(ask))

    def has_caught_up(self, now: Now) -> bool:
        """Whether every run so far has been read. One that never catches up must not hide a missed job for ever."""
        if now.t - self._started.t < _FIRST_LOOK_AFTER:
            return False
        return self._caught_up_t == now.t or now.t - self._caught_up_t > _LONGEST_CATCH_UP

    def _look_at_late_jobs(self, now: Now) -> None:
        before = self._next_look_at
        self._next_look_at = {}
        for key in list(self._engine.agenda.late):
            job = self._jobs.by_key.get(key)
            if job and job.expected and (due := job.next_due_at):
                look_at = before.get((key, due)) or _next_look(job.expected, due, due)
                if look_at <= now.wall and key not in self._questions and self._has_been_awake(job.expected, now):
                    look_at = _next_look(job.expected, due, now.wall)
                    if job.expected.unit:
                        self._wanted[key] = None
                    else:
                        self._take(None, [f.JobChecked(key, now.wall)])
                self._next_look_at[key, due] = look_at

    def _has_been_awake(self, expected: f.JobExpected, now: Now) -> bool:
        return now.t - self._woke_t >= min(expected.grace, _AFTER_WAKING)

    def _hear(self, job: Job, question: _Question, now: Now) -> None:
        answer = None if question.answer.exception() else question.answer.result()
        declared = self._engine.policy.jobs.get(job.name) if job.key.is_declared else None
        if job.key.is_declared and declared is None:
            return
        if answer and answer.schedule and (declared or answer.state.timer_is_active):
            self._expect(_with_timer(job, declared, answer, now))
        elif declared and declared.unit and job.expected and job.expected.schedule is None:
            self._note_no_timer(job, now, has_answered=answer is not None)
        expected = job.expected
        due = job.next_due_at or math.inf
        if not (expected and (job.key, due) in self._next_look_at and self._has_been_awake(expected, now)):
            return
        if answer is None:
            # With no word from systemd, nothing says that a job which nobody declared should still run.
            if declared:
                self._take(None, [f.JobChecked(job.key, question.at)])
            return
        service = answer.state
        # Only a process shows a run's unit, so a run that came and went while no daemon was watching has none.
        may_show_no_run = declared is None or (bool(declared.unit) and service.started_at < self._started.wall)
        if may_show_no_run and service.activity == "inactive" and has_started_since(job, service, due):
            interval = expected.schedule.every if expected.schedule else 0.0
            if (at := service.started_at + (interval or 1.0)) > expected.at:
                self._take(None, [replace(expected, at=at)])
                return
        self._take(None, [f.JobChecked(job.key, question.at, service)])
        if declared is None and not service.timer_is_active and question.at >= due + expected.grace:
            self._take(None, [replace(expected, is_withdrawn=True)])
            self._asked_after_run_t.pop(job.key, None)

    def _note_no_timer(self, job: Job, now: Now, *, has_answered: bool) -> None:
        """The timer may be installed later, and early in a boot systemd may not answer yet."""
        if job.key not in self._without_timer_t:
            reason = "its service has no timer" if has_answered else "no systemd that answers knows its service"
            log.warning("job_has_no_schedule", job=job.name, reason=reason, fix="give it every, cron or on_calendar")
        self._without_timer_t[job.key] = now.t

    def _ask_again_for_timers(self, now: Now) -> None:
        for key, asked_t in list(self._without_timer_t.items()):
            job = self._jobs.by_key.get(key)
            if job is None or job.expected is None or job.expected.schedule:
                del self._without_timer_t[key]
            elif now.t - asked_t >= _ASK_AGAIN_AFTER:
                self._without_timer_t[key] = now.t
                self._wanted[key] = None

    def _expect(self, wanted: f.JobExpected) -> None:
        """Runs are expected from when the schedule was first known, however often it is told again."""
        job = self._jobs.by_key.get(wanted.job)
        before = job.expected if job else None
        if before and before.schedule == wanted.schedule:
            wanted = replace(wanted, at=before.at)
        has_moved = job is not None and not job.place.root and job.place != wanted.place
        if before is None or has_moved or replace(wanted, place=before.place) != before:
            self._take(None, [wanted])


def _as_declared(job: DeclaredJob, now: Now) -> f.JobExpected:
    grace = job.grace
    if grace is None:
        grace = usual_grace(job.schedule, now.wall) if job.schedule else 0.0
    unit = "" if "*" in job.unit or "?" in job.unit else job.unit
    place = Place(job.source, "", job.folder, user=owner_of(job.folder) if job.folder else "", unit=unit)
    return f.JobExpected(JobKey(job.name, is_declared=True), now.wall, place, job.schedule, grace, job.duties, unit)


def _with_timer(job: Job, declared: DeclaredJob | None, timed: timers.TimedService, now: Now) -> f.JobExpected:
    """What the settings say comes before what the timer says."""
    expected = _as_declared(declared, now) if declared else f.JobExpected(job.key, now.wall, job.place)
    expected = replace(expected, unit=_unit_of(job), timer=timed.state.timer)
    if expected.schedule or timed.schedule is None:
        return expected
    has_grace = declared is not None and declared.grace is not None
    grace = expected.grace if has_grace else usual_grace(timed.schedule, now.wall) + timed.slack
    return replace(expected, schedule=timed.schedule, grace=grace)


def _unit_of(job: Job) -> str:
    """The service to ask about."""
    if not job.key.is_declared:
        return job.key.unit
    if job.expected and job.expected.unit:
        return job.expected.unit
    return job.place.unit if job.place.is_own_unit else ""


def _next_look(expected: f.JobExpected, due: float, wall: float) -> float:
    """A service is looked at often at first: if it has failed, there is no need to wait for the grace time."""
    deadline = due + expected.grace
    look_at = wall + min(max((wall - due) / 2, _SOONEST_LOOK), _LATEST_LOOK) if expected.unit else math.inf
    return min(look_at, deadline) if wall < deadline or wall == due else look_at
