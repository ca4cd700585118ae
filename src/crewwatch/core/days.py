"""Days in the local time zone. Around a change of daylight saving, one may have 23 or 25 hours."""

import re
from datetime import UTC, date, datetime, time, timedelta

from crewwatch.core.model.timesheet import quarter_of


def day_of(at: float) -> str:
    """As in `2026-12-24`."""
    return datetime.fromtimestamp(quarter_of(at), UTC).astimezone().date().isoformat()


def midnight(at: float, days_later: int = 0) -> float:
    """When the day of `at` began, or one that is some days later or earlier."""
    day = date.fromisoformat(day_of(at)) + timedelta(days=days_later)
    return datetime.combine(day, time()).timestamp()


def clock_time(text: str) -> time:
    """A time of day such as `7:00`, or as TOML writes it. Raises ValueError."""
    match = re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(:00)?", text.strip())
    if match is None:
        raise ValueError('write a time of day such as "07:30"')
    return time(int(match[1]), int(match[2]))


def next_time(text: str, after: float) -> float:
    """When the local clock next shows a time such as `07:00`. Raises ValueError."""
    clock = clock_time(text)
    today = date.fromisoformat(day_of(after))
    times = (datetime.combine(today + timedelta(days=later), clock).timestamp() for later in range(3))
    return next(at for at in times if at > after)
