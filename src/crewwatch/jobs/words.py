"""The words for jobs that the terminal and the daily summary share."""

from collections.abc import Sequence
from datetime import datetime

from crewwatch.core.alerting.messages import JobRunView, JobView
from crewwatch.core.jobs.schedules import LOCAL
from crewwatch.core.model.turn_endings import RunOutcome
from crewwatch.core.units import at_least, epoch, iso, plural

SIGNS = {RunOutcome.DONE: "✓", RunOutcome.UNFINISHED: "!", RunOutcome.FAILED: "✗", RunOutcome.CANCELLED: "-", None: "▸"}
_A_WEEK_OF_NAMES = 6 * 86400


def sign(run: JobRunView) -> str:
    return next((mark for outcome, mark in SIGNS.items() if outcome == run.outcome), "?")


def when(moment: str, wall: float) -> str:
    """As short as it can be said: `03:00` today, `Sat 03:00` within days, else `Jan 04`."""
    at = epoch(moment) or 0.0
    local = datetime.fromtimestamp(at, LOCAL)
    if local.date() == datetime.fromtimestamp(wall, LOCAL).date():
        return f"{local:%H:%M}"
    return f"{local:%a %H:%M}" if abs(wall - at) < _A_WEEK_OF_NAMES else f"{local:%b %d}"


def outcome_words(outcome: str | None, reason: str | None) -> str:
    if outcome is None:
        return "running"
    return outcome if outcome == RunOutcome.DONE or not reason else f"{outcome}: {reason.replace('_', ' ')}"


def state_of(job: JobView) -> str:
    if job.is_missed:
        return "missed"
    if job.last_outcome is None and not job.running:
        return "no run yet"
    if job.running and not job.needs_you:
        return "running"
    return outcome_words(job.last_outcome, job.last_reason)


def is_due(job: JobView, wall: float) -> bool:
    """Whether the time of its next start has passed."""
    return job.next_due_at is not None and job.next_due_at <= iso(wall)


def cost_of(jobs: Sequence[JobView]) -> str:
    dollars = sum(job.cost or 0.0 for job in jobs)
    is_lower_bound = any(job.lower_bounds for job in jobs)
    if is_lower_bound and not dollars:
        return "?"
    about = "~" if any(job.cost_is_estimated for job in jobs) else ""
    return at_least(f"{about}${dollars:,.2f}", is_lower_bound=is_lower_bound)


def verdict(jobs: Sequence[JobView]) -> str:
    """As in `2 of 5 jobs need you`."""
    needing = sum(job.needs_you for job in jobs)
    if not needing:
        return f"{plural(len(jobs), 'job')}, and none needs you" if jobs else "No job ran"
    return f"{needing} of {plural(len(jobs), 'job')} {'needs' if needing == 1 else 'need'} you"


def totals(jobs: Sequence[JobView]) -> str:
    """As in `41 runs (38 done, 3 failed), $12.50`."""
    runs = sum(job.runs for job in jobs)
    if not runs:
        return "no runs"
    counts = {name: sum(getattr(job, name) for job in jobs) for name in ("done", "unfinished", "failed", "running")}
    counts["other"] = runs - sum(counts.values())
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    cost = cost_of(jobs)
    return f"{plural(runs, 'run')} ({parts}), {'cost unknown' if cost == '?' else cost}"


def names(jobs: Sequence[JobView]) -> list[str]:
    """Jobs that nobody declared are named after their project, so their agent, or else their user, tells them apart."""
    namesakes: dict[tuple[str | None, str], list[JobView]] = {}
    for job in jobs:
        namesakes.setdefault((job.host, job.job), []).append(job)
    found = []
    for job in jobs:
        others = namesakes[job.host, job.job]
        if len({other.source for other in others}) > 1:
            found.append(f"{job.job} ({job.source})")
        elif len({other.user for other in others}) > 1:
            found.append(f"{job.job} ({job.user})")
        else:
            found.append(job.job)
    return found
