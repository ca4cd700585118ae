"""What systemd says of a job's service and its timer. Asking blocks, so do it on another thread."""

import os
import re
from typing import NamedTuple

from crewwatch.core.jobs.schedules import next_after
from crewwatch.core.model.facts import Schedule, ServiceState
from crewwatch.core.units import epoch
from crewwatch.system.services import Service, properties

_OF_SERVICE = ("LoadState", "ActiveState", "Result", "ExecMainStatus", "InactiveExitTimestamp", "TriggeredBy")
_OF_TIMER = ("ActiveState", "TimersCalendar", "TimersMonotonic", "AccuracyUSec", "RandomizedDelayUSec")
_SECONDS = {"y": 31557600, "month": 2629800, "w": 604800, "d": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}


class TimedService(NamedTuple):
    state: ServiceState
    schedule: Schedule | None = None  # its timer's
    slack: float = 0.0  # how much later than that the timer may start it


def ask(unit: str, known_timer: str, wall: float) -> TimedService | None:
    """None if no systemd that answers us knows the service.

    systemd forgets a service's timer once that is stopped, so the name that it last gave is passed in.
    """
    for manager_uid in (os.getuid(), None):
        service = properties(Service(unit, manager_uid), *_OF_SERVICE)
        if not service:
            continue
        timers = [name for name in service.get("TriggeredBy", "").split() if name.endswith(".timer")]
        name = next(iter(timers), known_timer or f"{unit.removesuffix('.service')}.timer")
        if service.get("LoadState") != "not-found" or (known_timer and manager_uid is None):
            timer = properties(Service(name, manager_uid), *_OF_TIMER)
            return _read(service, name, timer, wall, is_users=manager_uid is not None) if timer else None
    return None


def _read(
    service: dict[str, str], timer_name: str, timer: dict[str, str], wall: float, *, is_users: bool
) -> TimedService:
    schedule = _schedule_of(timer, wall)
    # As in `Fri 2027-01-01 03:00:02 UTC`.
    started = " ".join(service.get("InactiveExitTimestamp", "").split()[1:3])
    state = ServiceState(
        timer=timer_name if schedule else "",
        timer_is_active=timer.get("ActiveState") == "active",
        activity=service.get("ActiveState", ""),
        result=service.get("Result", ""),
        status=int(service.get("ExecMainStatus") or 0),
        started_at=epoch(started) or 0.0,
        is_users=is_users,
    )
    slack = _seconds(timer.get("AccuracyUSec", "")) + _seconds(timer.get("RandomizedDelayUSec", ""))
    return TimedService(state, schedule, slack)


def _schedule_of(timer: dict[str, str], wall: float) -> Schedule | None:
    if calendars := re.findall(r"OnCalendar=(.+?) ;", timer.get("TimersCalendar", "")):
        schedule = Schedule(on_calendar="\n".join(sorted(calendars)))
        try:
            next_after(schedule, wall)
        except ValueError:
            return None
        return schedule
    repeats = re.findall(r"OnUnit(Active|Inactive)USec=(.+?) ;", timer.get("TimersMonotonic", ""))
    schedules = [Schedule(every=_seconds(span), counts_from_end=after == "Inactive") for after, span in repeats]
    return min((each for each in schedules if each.every), key=lambda each: each.every, default=None)


def _seconds(span: str) -> float:
    """As in `1h 30min`."""
    return sum(float(amount) * _SECONDS.get(unit, 0) for amount, unit in re.findall(r"([\d.]+)([a-z]+)", span))
