"""Did the work get done? Every command, rule and output that says so asks `ending_of`."""

from crewwatch.core.model.constants import MAIN
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ACTIVE, RUN_ENDED, Outcome, RunState, StopCause, TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.model.turn_endings import (
    NO_ENDING,
    Reason,
    RunEnding,
    RunOutcome,
    ending_of_turn,
    may_have_worked,
    unfinished,
)
from crewwatch.core.patterns import diagnose
from crewwatch.core.text import plain_name
from crewwatch.core.units import plural

_NO_RECORD = RunEnding(RunOutcome.UNKNOWN, Reason.NO_RECORD, "it left no record of its work")

_STOP_REASONS: dict[StopCause, tuple[str, str]] = {
    StopCause.TIMEOUT_COMMAND: (ErrorKind.TIMEOUT, "`timeout` ended it"),
    StopCause.UNIT_TIME_LIMIT: (ErrorKind.TIMEOUT, "systemd ended it at its unit's time limit"),
    StopCause.UNIT_WATCHDOG: (ErrorKind.TIMEOUT, "its unit's watchdog ended it"),
    StopCause.UNIT_STOPPED: (StopCause.UNIT_STOPPED, "its unit was stopped"),
    StopCause.UNIT_OOM: (ErrorKind.MEMORY, "a process in its unit ran out of memory"),
    StopCause.CGROUP_OOM: (ErrorKind.MEMORY, "its cgroup ran out of memory"),
    StopCause.REBOOT: (StopCause.REBOOT, "the host rebooted or shut down"),
}


def ending_of(run: Run) -> RunEnding | None:
    """None while the run goes on, and for a conversation that a person had open."""
    ending = _ending_by_its_records(run)
    if ending and may_have_worked(ending):
        return _missed_duty(run) or ending
    return ending


def _missed_duty(run: Run) -> RunEnding | None:
    """An overdue run has paged while it went on, and its work may be whole."""
    if run.duties is None or not run.duties.reason:
        return None
    reason = Reason(run.duties.reason)
    return unfinished(reason, run.duties.evidence, is_certain=reason is not Reason.OVERDUE)


def _ending_by_its_records(run: Run) -> RunEnding | None:
    if run.info.attended:
        return None
    main = run.tasks.get(MAIN)
    if main and (main.dispatch.in_process or run.info.attended is False):
        return _ending_of_conversation(run, main)
    if run.status in RUN_ACTIVE:
        return _ending_while_marked_active(run)
    if run.status not in RUN_ENDED or run.blocked_on_person:
        return None
    return _marked_ending(run) or _ending_by_status(run)


def _ending_of_conversation(run: Run, main: Task) -> RunEnding | None:
    if not run.over and not main.endings.files_ended:
        return None
    last_turn = main.endings.last_turn
    if last_turn is None:
        return _NO_RECORD
    ending = ending_of_turn(last_turn)
    if ending.outcome is RunOutcome.FAILED and ending.reason in {Reason.KILLED, Reason.DIED}:
        ending = _ending_from_outside(run, last_turn.pid or 0) or ending
    if ending.outcome is RunOutcome.DONE and main.activity.recorded_at is None:
        return _NO_RECORD
    return ending if run.status in RUN_ENDED or main.endings.files_ended else NO_ENDING


def _ending_from_outside(run: Run, named_pid: int) -> RunEnding | None:
    """For a process that died at work, if the cause is known."""
    pid = run.processes.outer_pid(named_pid)
    if stop := run.processes.stops.get(pid):
        reason, evidence = _STOP_REASONS[stop.cause]
        return RunEnding(RunOutcome.FAILED, reason, evidence if stop.is_certain else f"probably {evidence}")
    ended = run.processes.ended.get(pid)
    if ended and ended.oom:
        return RunEnding(RunOutcome.FAILED, ErrorKind.MEMORY, "probably the OOM killer ended it")
    return None


# Runs of a framework, which gives each a status of its own


def _ending_while_marked_active(run: Run) -> RunEnding | None:
    if run.life in run.leader.lost or run.leader.alive is False:
        known = _ending_from_outside(run, run.leader.named.pid) if run.leader.named else None
        return known or RunEnding(RunOutcome.FAILED, Reason.DIED, "its leader ended, and left it marked as running")
    return NO_ENDING if run.over or run.abandoned else None


def _marked_ending(run: Run) -> RunEnding | None:
    """An ending that only the source can recognise."""
    for marks in run.log.marks.values():
        for mark, life in marks:
            if life == run.life and mark.outcome:
                reason = mark.reason or diagnose(mark.detail).kind or Reason.ERROR
                return RunEnding(RunOutcome(mark.outcome), reason, f"its records show {mark.rule}")
    return None


def _ending_by_status(run: Run) -> RunEnding:
    if run.cancelled_by_person:
        return RunEnding(RunOutcome.CANCELLED, Reason.INTERRUPTED, "a person cancelled it")
    if run.status is not RunState.COMPLETED:
        return _failure(run)
    for task in _by_id(run):
        if shortfall := missing_output(run, task) or shortfall_of_task(run, task):
            return shortfall._replace(evidence=f"{task.id} was marked completed, but {shortfall.evidence}")
    return shortfall_of_run(run) or RunEnding(RunOutcome.DONE, Reason.COMPLETED, "it was marked completed")


def _by_id(run: Run) -> list[Task]:
    """The order in which tasks became known depends on which file was read first, and the reason must not."""
    return [run.tasks[name] for name in sorted(run.tasks)]


def _failure(run: Run) -> RunEnding:
    failed = [task for task in _by_id(run) if task.status == TaskState.FAILED and not run.is_bystander(task)]
    kinds = [diagnose(task.listing.error, task.listing.cause).kind for task in failed]
    error = why_it_ended(run)
    kinds.append(diagnose(error, run.info.cause if error == run.info.detail else ErrorKind.UNKNOWN).kind)
    after = f", after the failure of {failed[0].id}" if failed and run.info.has_graph else ""
    return RunEnding(RunOutcome.FAILED, next(filter(None, kinds), Reason.ERROR), f"it ended {run.status}{after}")


def why_it_ended(run: Run) -> str:
    """The framework's own words, which stay on the host."""
    if run.status is RunState.CANCELLED:
        for logged in run.log.problems.values():
            if logged.life == run.life and logged.problem.explains_cancel and logged.problem.detail:
                return logged.problem.detail
    return run.info.detail


def missing_output(run: Run, task: Task) -> RunEnding | None:
    """For a task that was marked completed although its model wrote nothing."""
    replies = task.replies
    if task.status != TaskState.COMPLETED or not replies.count or task.usage.output or run.reading.gap:
        return None
    # Some providers report no usage at all. A good reply then shows that work was done.
    if replies.last_outcome is Outcome.OK and not task.usage.tokens:
        return None
    return unfinished(Reason.NO_ANSWER, "its replies had no output tokens")


def shortfall_of_task(run: Run, task: Task) -> RunEnding | None:
    """Why a task that was marked completed is not done."""
    if task.status != TaskState.COMPLETED:
        return None
    last_reply = task.replies.last_outcome
    if last_reply is Outcome.ERROR:
        return unfinished(Reason.ERROR, "its last reply was an error")
    if not task.calls.handed_in:
        if last_reply is Outcome.EMPTY:
            return unfinished(Reason.EMPTY_ANSWER, "its last reply was empty")
        if last_reply is Outcome.CUT_OFF:
            return unfinished(Reason.CUT_OFF, "its last reply was cut off at the model's output limit")
        if task.calls.awaits_reply and _exited_by_itself(task) and not run.reading.gap:
            when = "inside" if task.calls.open else "after"
            tool = plain_name(task.calls.tool, "a tool")
            return unfinished(Reason.NO_ANSWER, f"its worker exited {when} a call of {tool}, and gave no answer")
    return unfinished(Reason.EMPTY_ANSWER, "its result is empty") if task.has_empty_result else None


def _exited_by_itself(task: Task) -> bool:
    return task.worker is not None and task.worker.exited_at is not None and not task.worker.stopped


def shortfall_of_run(run: Run) -> RunEnding | None:
    """Why a run that was marked completed is not done, whatever its finished tasks did."""
    left = sorted(task.id for task in run.tasks.values() if task.status == TaskState.QUEUED and not task.opaque)
    if left and run.info.has_graph:
        return unfinished(Reason.TASKS_LEFT, f"{plural(len(left), 'task')} never ran ({', '.join(left[:3])})")
    if run.info.goal_met is False and _nobody_edited(run):
        return unfinished(Reason.GOAL_MISSED, "its goal was not achieved: it changed no file")
    return _missed_duty(run)


def _nobody_edited(run: Run) -> bool:
    """A framework may call a goal unmet only because the work was committed, or done in another tree.

    So it counts only if every task of a role that edits is known to have edited nothing.
    """
    idle = {logged.problem.task for logged in run.log.problems.values() if logged.problem.no_edits}
    roles = {run.tasks[name].role for name in idle if name in run.tasks}
    return bool(roles) and all(task.id in idle for task in run.tasks.values() if task.role in roles)
