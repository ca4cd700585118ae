"""What `no_progress` and `spend` check on a job, across its runs."""

from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import Now
from crewwatch.core.rules.base import Limits
from crewwatch.core.rules.breach import About, Breach, Identity, Measure, Verdict
from crewwatch.core.units import compact, duration, money

# A loop that has started no run for this long has been stopped.
_STOPPED_AFTER = 900.0


def job_gets_nowhere(job: Job, limits: Limits, now: Now) -> Verdict:
    rut = job.rut
    if rut is None or (now.wall - rut.ended_at > _STOPPED_AFTER and not job.running):
        return None
    limit = limits["runs"] if rut.failure else limits["idle_runs"]
    if rut.runs < limit:
        return None
    has_schedule = job.expected is not None and job.expected.schedule is not None
    if rut.looks_scheduled or (rut.is_slow and has_schedule):
        return None
    lasted = rut.ended_at - rut.began_at
    what = "met the same failure and changed nothing" if rut.failure else "called no tool"
    return Breach(
        f"{rut.runs:,} runs of the job in a row, with one prompt, {what}, over {duration(lasted)}",
        "The loop is spending tokens and getting nowhere. Stop it, or change its prompt.",
        Measure(rut.runs, limit, "runs"),
        # A loop that mostly sleeps may be a check, and it costs little.
        severity="high" if lasted >= limits["high"] and not rut.mostly_rests else "medium",
        at=rut.began_at,
        about=_latest_run(job),
        identity=Identity(key=f"{rut.began_at:.3f}"),
    )


def job_overspends(job: Job, limits: Limits, now: Now) -> Verdict:
    """A series whose cost is mostly one run's is left to that run's own alert."""
    series = job.series
    if series is None:
        return None
    if _is_over(series.cost, series.highest_cost, limits["cost"]):
        measure = Measure(series.cost, limits["cost"], "dollars")
        what = f"cost {money(series.cost)} (limit {money(limits['cost'])})"
        is_far_over = series.cost > 2 * limits["cost"]
    elif _is_over(series.tokens, series.most_tokens, limits["tokens"]):
        measure = Measure(series.tokens, limits["tokens"], "tokens")
        what = f"used {compact(series.tokens)} tokens (limit {compact(limits['tokens'])})"
        is_far_over = series.tokens > 2 * limits["tokens"]
    else:
        return None
    return Breach(
        f"{series.runs:,} runs of the job, one after another, have {what}, "
        f"over {duration(series.ended_at - series.began_at)}",
        "Stop it if that is more than the work is worth. `crewwatch usage --by job` shows its share.",
        measure,
        severity="high" if is_far_over and not series.is_advancing else "medium",
        at=series.ended_at,
        about=_latest_run(job),
        identity=Identity(key=f"{series.began_at:.3f}"),
    )


def _is_over(total: float, largest: float, limit: float) -> bool:
    return total > limit if largest <= limit else total - largest > limit


def _latest_run(job: Job) -> About:
    return About(job.latest_run, job.recent[-1].name) if job.latest_run else About()
