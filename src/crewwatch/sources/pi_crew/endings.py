"""`run_not_completed` for pi-crew's runs: it adds the foreground deadline, and waits for a goal loop's turn."""

from msgspec.structs import replace

from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RunState
from crewwatch.core.rules import outcome
from crewwatch.core.rules.base import Limits
from crewwatch.core.rules.breach import Breach, Verdict
from crewwatch.core.units import duration

# A goal loop ends a moment after its turn does. The turn's alert names the cause, so it must come first.
_TURN_FIRST = 4.0
_BARE_ABORT = "operation was aborted"
_DEFAULT_DEADLINE = 3600.0
# The deadline's timer starts just before the run is created, and stopping the workers takes a few seconds.
_DEADLINE_EARLY = 3.0
_DEADLINE_LATE = 10.0


def _run_not_completed(run: Run, limits: Limits, now: Now) -> Verdict:
    if run.info.group == run.key.run and now.t - run.changes.status_t < _TURN_FIRST:
        return None
    breach = outcome.run_not_completed(run, limits, now)
    deadline = _deadline_reached(run)
    if breach is None or deadline is None:
        return breach
    return Breach(
        f"The run was ended by pi-crew's time limit for foreground runs, after {duration(deadline)}",
        "Raise `limits.maxRunMinutes` in pi-crew's settings, or run it in the background. It can be resumed.",
        at=run.info.at,
        report_shows="shows how far it got",
    )


def _deadline_reached(run: Run) -> float | None:
    """pi-crew does not log its deadline. It shows as an abort that nobody asked for, at the deadline's age."""
    info = run.info
    if run.status is not RunState.CANCELLED or run.lives.stopped_by_person is not None:
        return None
    began_at = max(run.lives.resumed_at, default=info.created_at)
    if _BARE_ABORT not in info.detail or began_at is None:
        return None
    # The limit is set in whole minutes.
    minutes, late = divmod(info.at - began_at + _DEADLINE_EARLY, 60)
    deadline = 60 * minutes
    if deadline >= _DEFAULT_DEADLINE or (minutes >= 1 and late <= _DEADLINE_EARLY + _DEADLINE_LATE):
        return deadline
    return None


RUN_NOT_COMPLETED = replace(outcome.RUN_NOT_COMPLETED, run=_run_not_completed)
