"""When a job is due. Cron lines and calendars are in the host's local time."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise

from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import Schedule, ServiceState
from crewwatch.core.units import duration

_SHORTEST_GRACE = 60.0
_LONGEST_GRACE = 1800.0
_CRON_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_STARTS_FOR_A_GUESS = 4
_DAY = 86400


class _LocalZone(tzinfo):
    """The host's zone with its daylight saving. `astimezone` gives only a fixed offset."""

    def utcoffset(self, moment: datetime | None) -> timedelta | None:
        if moment is None:
            return None
        return moment.replace(tzinfo=UTC) - datetime.fromtimestamp(moment.replace(tzinfo=None).timestamp(), UTC)

    def fromutc(self, moment: datetime) -> datetime:
        return datetime.fromtimestamp(moment.replace(tzinfo=UTC).timestamp()).replace(tzinfo=self)  # noqa: DTZ006

    def dst(self, _: datetime | None) -> None:
        return None

    def tzname(self, _: datetime | None) -> None:
        return None


LOCAL = _LocalZone()


def next_after(schedule: Schedule, at: float) -> float | None:
    """None if a calendar has no later date. Raises ValueError for a bad cron line or calendar."""
    if schedule.every:
        return at + schedule.every
    # In the hour that repeats each autumn, the libraries may first name a time that has passed.
    times = (moment.timestamp() for moment in _moments(schedule, datetime.fromtimestamp(at, LOCAL)))
    return next((time for time in times if time > at), None)


def _moments(schedule: Schedule, start: datetime) -> Iterator[datetime]:
    if schedule.cron:
        from cronsim import CronSim, CronSimError

        try:
            return CronSim(_CRON_WORDS.get(schedule.cron, schedule.cron), start)
        except CronSimError as error:
            raise ValueError(str(error).lower()) from None
    from oncalendar import OnCalendar, OnCalendarError

    try:
        return OnCalendar(schedule.on_calendar, start)
    except OnCalendarError as error:
        raise ValueError(str(error).lower()) from None


def usual_grace(schedule: Schedule, at: float) -> float:
    """One period, within limits."""
    first = next_after(schedule, at)
    second = first and next_after(schedule, first)
    period = second - first if first and second else _LONGEST_GRACE
    return min(max(period, _SHORTEST_GRACE), _LONGEST_GRACE)


def due_at(job: Job) -> float | None:
    """When the job's next run should start. That time has passed if the job is late."""
    expected = job.expected
    if expected is None or expected.schedule is None:
        return None
    schedule = expected.schedule
    last_start = job.last_start_at or 0.0
    last_end = job.recent[-1].ended_at if job.recent else 0.0
    if schedule.every and last_start:
        after = max(last_start, last_end if schedule.counts_from_end else 0.0, expected.at - schedule.every)
    else:
        after = max(last_start, expected.at)
    due = next_after(schedule, after)
    # systemd and `flock` skip a start while the last run goes on.
    return next_after(schedule, last_end) if due is not None and due <= last_end else due


def is_late(job: Job, wall: float) -> bool:
    return job.next_due_at is not None and job.next_due_at <= wall and not job.running


def has_started_since(job: Job, service: ServiceState, due: float) -> bool:
    # An interval counts from the service's start, which is some time before the run's.
    if job.expected and job.expected.schedule and job.expected.schedule.every and job.recent:
        return service.started_at > job.recent[-1].ended_at
    return service.started_at >= due - 1  # it is known only in whole seconds


def next_check_at(job: Job, wall: float) -> float:
    """When time alone next makes the job late, or one of its runs overdue."""
    times = [job.next_due_at or math.inf]
    if job.duties.max_duration:
        times += [run.at + job.duties.max_duration for run in job.running.values()]
    return min((at for at in times if at > wall), default=math.inf)


def in_words(schedule: Schedule) -> str:
    if schedule.counts_from_end:
        return f"{duration(schedule.every)} after each run"
    if schedule.every:
        return f"every {duration(schedule.every)}"
    return schedule.cron or schedule.on_calendar.replace("\n", " and ").replace("*-*-* ", "")


def guess(starts: Sequence[float]) -> Schedule | None:
    """The schedule that a job's latest starts suggest, if they are evenly spaced."""
    latest = sorted(starts)[-10:]
    if len(latest) < _STARTS_FOR_A_GUESS:
        return None
    gaps = [later - earlier for earlier, later in pairwise(latest)]
    # The median. `statistics` is slow to import.
    in_order = sorted(gaps)
    period = (in_order[len(gaps) // 2] + in_order[(len(gaps) - 1) // 2]) / 2
    even = [gap for gap in gaps if abs(gap - period) <= period / 10]
    if period < 5 or len(even) < 0.75 * len(gaps):
        return None
    if abs(period - _DAY) < _LONGEST_GRACE:
        return _daily([datetime.fromtimestamp(start, LOCAL) for start in latest])
    step = next(step for step in (3600, 300, 60, 1) if period >= 5 * step or abs(period - step) < step / 20)
    return Schedule(every=round(period / step) * step)


def _daily(starts: list[datetime]) -> Schedule:
    """A cron line, since an interval of 24 hours is an hour out when daylight saving changes."""
    hour, minute = sorted((start.hour, start.minute) for start in starts)[len(starts) // 2]
    has_passed_a_weekend = any(later.weekday() < earlier.weekday() for earlier, later in pairwise(starts))
    weekdays_only = has_passed_a_weekend and all(start.weekday() < 5 for start in starts)
    return Schedule(cron=f"{minute // 5 * 5} {hour} * * {'1-5' if weekdays_only else '*'}")
