"""Did the job run when it should, and for no longer than it may?"""

from datetime import datetime
from signal import Signals

from crewwatch.core.jobs.schedules import LOCAL, has_started_since, in_words
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import JobExpected, Now, ServiceState
from crewwatch.core.rules.base import Limits, Rule
from crewwatch.core.rules.breach import UNKNOWN, About, Breach, Identity, Measure, Timing, Verdict
from crewwatch.core.text import exit_meaning
from crewwatch.core.units import duration, iso

_HALF_A_DAY = 12 * 3600
_RESULTS = {
    "timeout": "it timed out",
    "oom-kill": "it ran out of memory",
    "watchdog": "its watchdog ended it",
    "start-limit-hit": "it was started too often",
    "resources": "systemd could not set it up",
}
# systemd's own exit statuses, for a command that it could not start.
_CANNOT_START = {
    200: "its working folder is missing",
    203: "its program is missing or not executable",
    209: "its output cannot be opened",
    217: "its user does not exist",
    226: "its sandbox cannot be set up",
}


def _job_missed(job: Job, _: Limits, now: Now) -> Verdict:
    expected, due = job.expected, job.next_due_at
    if expected is None or expected.schedule is None or due is None or due > now.wall or job.running:
        return None
    # The daemon looks at a late job only once it has read what was written while it was away.
    if job.checked is None or job.checked.at < due:
        return UNKNOWN
    service = job.checked.service
    has_started = service is not None and has_started_since(job, service, due)
    has_failed = service is not None and has_started and service.activity == "failed"
    is_in_grace = job.checked.at < due + expected.grace
    if service and not (job.key.is_declared or service.timer_is_active or is_in_grace):
        return _timer_stopped(job, expected, due, now)
    # A service that nobody declared may start an agent late, or not at all. An interval pauses while the host sleeps.
    is_excused = not job.key.is_declared and (has_started or bool(expected.schedule.every))
    if not has_failed and (is_in_grace or is_excused):
        # A service that failed last time may be in the middle of failing again.
        return UNKNOWN
    cause, hint = _cause(expected.unit, service, has_started=has_started)
    return Breach(
        f"{job.name} did not run: it was due at {_clock(due, now)} ({in_words(expected.schedule)}){cause}",
        hint,
        Measure(now.wall - due, expected.grace, "seconds"),
        {
            "due_at": iso(due),
            "last_run_at": iso(job.last_start_at) if job.last_start_at else None,
            "unit_result": service.result if service and has_failed else None,
        },
        at=due,
    )


def _timer_stopped(job: Job, expected: JobExpected, due: float, now: Now) -> Breach:
    return Breach(
        f"{job.name} did not run at {_clock(due, now)}, because {expected.timer} was stopped",
        "If that was not meant, start the timer. crewwatch expects no more runs until it sees one.",
        context={"due_at": iso(due)},
        severity="medium",
        at=due,
        identity=Identity(key=f"stopped {due:.0f}"),
        timing=Timing(final=True),
    )


def _cause(unit: str, service: ServiceState | None, *, has_started: bool) -> tuple[str, str]:
    """The end of the summary, and the hint."""
    if service is None:
        return "", "Check its timer or crontab, then run its command by hand: a rejected flag leaves no trace."
    user = " --user" if service.is_users else ""
    journal = f"`journalctl{user} -u {unit} -e` shows its output."
    if has_started and service.activity == "failed":
        return f", and {unit} failed before an agent began: {_failure(service)}", journal
    if service.timer and not service.timer_is_active:
        return f", and {service.timer} is stopped", f"`systemctl{user} start {service.timer}` starts it."
    if has_started and service.activity == "inactive":
        return f", and {unit} ended well without starting an agent", journal
    if service.activity in {"active", "activating"}:
        return f", and {unit} is running but has started no agent", journal
    hint = f"The host may have been off or asleep: Persistent=true in a timer makes up for that. {journal}"
    return f", and nothing started {unit}", hint


def _failure(service: ServiceState) -> str:
    if service.result == "exit-code":
        return _CANNOT_START.get(service.status) or exit_meaning(service.status) or "one of its commands failed"
    if service.result in {"signal", "core-dump"} and service.status in set(Signals):
        return f"it was killed by {Signals(service.status).name}"
    return _RESULTS.get(service.result, service.result)


def _clock(at: float, now: Now) -> str:
    moment = datetime.fromtimestamp(at, LOCAL)
    return f"{moment:%H:%M}" if now.wall - at < _HALF_A_DAY else f"{moment:%H:%M on %b %d}"


JOB_MISSED = Rule(
    "job_missed",
    "condition",
    "high",
    "No run of a job with a schedule began within its grace time, or its service failed before one did. It ends with "
    "the next run. Medium, once, if a job that nobody declared has had its timer stopped.",
    job=_job_missed,
)


def overdue(job: Job, _: Limits, now: Now) -> Verdict:
    """The check of `stalled` on a job."""
    limit = job.duties.max_duration
    if not limit:
        return None
    return [
        Breach(
            f"{job.name} is overdue: its run has gone on for longer than its max_duration of {duration(limit)}",
            "crewwatch stops nothing by itself. End the run, or raise the limit.",
            Measure(now.wall - run.at, limit, "seconds"),
            {"reason": "overdue"},
            severity="high",
            at=run.at + limit,
            about=About(run.run, run.name),
            identity=Identity(key=f"overdue {run.name}"),
        )
        for run in job.running.values()
        if now.wall >= run.at + limit
    ]


RULES = (JOB_MISSED,)
