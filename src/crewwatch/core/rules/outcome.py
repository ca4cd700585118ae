"""Did it work?"""

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.facts import Now
from crewwatch.core.model.outcomes import missing_output, shortfall_of_run, shortfall_of_task, why_it_ended
from crewwatch.core.model.run import LoggedProblem, Run
from crewwatch.core.model.statuses import ProblemKind, RunState, TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.model.turn_endings import Reason
from crewwatch.core.patterns import diagnose, signature
from crewwatch.core.rules.base import Limits, Rule, Signal, number_limit, outage_labels, severity_limit
from crewwatch.core.rules.breach import About, Breach, Identity, Label, Measure, Verdict
from crewwatch.core.rules.error_words import advice_for
from crewwatch.core.text import exit_meaning
from crewwatch.core.units import plural

# Some logged problems are followed by a failure, which makes the better alert. They wait this long for it.
PROBLEM_WAIT = 5.0
NO_REASON = "no reason given"
_MAY_END_IN_FAILURE = {ProblemKind.TIMEOUT, ProblemKind.PHASE, ProblemKind.RECOVERY}
_PROBLEM_HINTS = {
    ProblemKind.TIMEOUT: "Something waited too long and was given up on.",
    ProblemKind.ABORT: "The run hit a limit. Raise the limit or narrow the goal, then resume.",
    ProblemKind.PLAN: "The planner gave no usable plan, so nothing else can start.",
    ProblemKind.ATTENTION: "The task ended without handing in a result, and wants a review.",
}


def _zero_output_completion(run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    replies = task.replies
    if missing_output(run, task) is None:
        return None
    return Breach(
        f"{task.id} was marked completed with no output tokens in {plural(replies.count, 'reply')}",
        "It did no work. Check the provider's quota and key, then run it again.",
        Measure(0, None, "tokens"),
        error=replies.last_error,
        diagnosis=replies.last_diagnosis,
        at=task.ended_at,
        labels=outage_labels(task, "no output"),
    )


ZERO_OUTPUT_COMPLETION = Rule(
    "zero_output_completion",
    "finding",
    "high",
    "A task was marked completed, but its model's replies had no output tokens at all.",
    needs=(Signal.RESULTS,),
    ended=_zero_output_completion,
)


def _false_task_completion(run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    shortfall = shortfall_of_task(run, task)
    if shortfall is None:
        return None
    # A worker that was killed between calls had no chance to answer, and `worker_died` says so.
    if shortfall.reason is Reason.NO_ANSWER and not task.calls.open and task.worker and task.worker.signal:
        return None
    return Breach(
        f"{task.id} was marked completed, but {shortfall.evidence}",
        "Treat its work as not done: later tasks will build on it. Check the result and run it again.",
        context={"reason": str(shortfall.reason)},
        error=task.replies.last_error,
        diagnosis=task.replies.last_diagnosis,
        at=task.ended_at,
        variety="task",
        labels=outage_labels(task, task.replies.last_outcome or ""),
    )


def _false_run_completion(run: Run, _: Limits, now: Now) -> Verdict:
    if run.status is not RunState.COMPLETED or not run.settled(now):
        return None
    shortfall = shortfall_of_run(run)
    if shortfall is None:
        return None
    return Breach(
        f"The run was marked completed, but {shortfall.evidence}",
        "Do not rely on this run.",
        severity=None if shortfall.is_certain else "medium",
        context={"reason": str(shortfall.reason)},
        at=run.info.at,
        report_shows="shows what each task did",
        variety="run",
    )


FALSE_COMPLETION = Rule(
    "false_completion",
    "finding",
    "high",
    "Work was marked completed but is not done. For a task: its last reply was an error, empty or cut off, its "
    "worker exited with no answer after its last call, or its result is empty. For a run: tasks never ran, or it "
    "missed its goal and edited nothing.",
    needs=(Signal.RESULTS,),
    varieties=("task", "run"),
    per_turn=True,
    ended=_false_task_completion,
    run=_false_run_completion,
)


def _failed_before_resume(run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    """Failures that a resume has since wiped from the task list."""
    return [
        _failure(run, task, failure.error, failure.cause, failure.at, life)
        for life, failure in task.endings.failures.items()
        if life < run.life and not run.is_bystander(task, life)
    ]


def _task_failed(run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    if task.status != TaskState.FAILED or (run.cancelled_by_person and task.listing.stopped):
        return None
    life = run.life_of_task(task)
    failure = task.endings.failures.get(life) or task.listing
    return _failure(run, task, task.listing.error or failure.error, failure.cause, task.ended_at, life)


def _failure(run: Run, task: Task, error: str, kind: ErrorKind, at: float | None, life: int) -> Breach:
    code = task.listing.exit_code if task.status == TaskState.FAILED else None
    if task.worker and task.worker.life == life:
        ending = exit_meaning(code or task.worker.code, task.worker.signal)
    else:
        ending = exit_meaning(code)
    how = f" ({ending})" if ending else ""
    symptom = signature(error)
    diagnosis = _diagnosis_of_failure(task, error, kind)
    return Breach(
        f"{task.id} failed{how}",
        f"{advice_for(diagnosis.kind)} Then resume the run.",
        context={"exit_code": code},
        error=error or NO_REASON,
        diagnosis=diagnosis,
        at=at,
        report_shows="shows what led to it",
        variety=kind,
        labels=outage_labels(task, symptom) if life == run.life else {Label.SYMPTOM: symptom},
        identity=Identity(life=life),
    )


def _diagnosis_of_failure(task: Task, error: str, kind: ErrorKind) -> Diagnosis:
    """A framework's account of a failed request is shorter than the reply's, which may say when a limit resets."""
    found = diagnose(error, kind)
    of_reply = task.replies.last_diagnosis
    return of_reply if found.kind and found.kind is of_reply.kind else found


TASK_FAILED = Rule(
    "task_failed",
    "finding",
    "high",
    "A task failed. Not if it was cancelled, skipped, aborted for another task's failure, or retried at once.",
    needs=(Signal.RESULTS,),
    varieties=tuple(kind for kind in ErrorKind if kind),
    per_turn=True,
    task=_failed_before_resume,
    ended=_task_failed,
)


def _run_problem(run: Run, limits: Limits, now: Now) -> Verdict:
    breaches = []
    for logged in run.log.problems.values():
        problem = logged.problem
        if _failure_may_follow(run, logged, now):
            continue
        detail = f": {problem.detail}" if problem.own_words else ""
        breaches.append(
            Breach(
                f"{problem.task or 'The run'} had {problem.event}{detail}",
                _PROBLEM_HINTS.get(problem.kind, "Often harmless."),
                context={"event": problem.event},
                error="" if problem.own_words else problem.detail,
                severity=limits[problem.kind],
                at=problem.at,
                report_shows="has the details",
                about=About(run.key, run.name, problem.task or None),
                variety=problem.kind,
                labels={Label.SYMPTOM: problem.kind},
                identity=Identity(key=f"{problem.event} {problem.task}", life=logged.life),
            )
        )
    return breaches


def _failure_may_follow(run: Run, logged: LoggedProblem, now: Now) -> bool:
    if logged.problem.kind not in _MAY_END_IN_FAILURE or run.settled(now):
        return False
    task = run.tasks.get(logged.problem.task)
    if task and run.task_settled(task, now):
        return False
    # A task that has failed gets its own alert as soon as that has settled.
    return now.t - logged.seen_t < PROBLEM_WAIT or (task is not None and task.status == TaskState.FAILED)


RUN_PROBLEM = Rule(
    "run_problem",
    "finding",
    "high",
    "The run logged a problem. There is one alert for each event type and task. Each limit is a severity.",
    {
        "timeout": severity_limit("high", "a worker, question or delegate timed out"),
        "abort": severity_limit("high", "a budget, time or turn limit ended the run"),
        "plan": severity_limit("high", "the plan is missing or beyond repair"),
        "attention": severity_limit("medium", "a task ended needing attention"),
        "log": severity_limit("medium", "the event log is nearly too large"),
        "phase": severity_limit("low", "a workflow phase failed"),
        "recovery": severity_limit("low", "recovery was planned or tried"),
        "guard": severity_limit("low", "a phase guard objected"),
        "note": severity_limit("low", "a missing deliverable, a dropped plan item and the like"),
    },
    varieties=tuple(ProblemKind),
    run=_run_problem,
)


def _high_failure_rate(run: Run, limits: Limits, now: Now) -> Verdict:
    if not run.settled(now) or run.cancelled_by_person:
        return None
    counted = {TaskState.COMPLETED, TaskState.FAILED, TaskState.NEEDS_ATTENTION}
    ended = [task.status for task in run.tasks.values() if task.status in counted and not run.is_bystander(task)]
    failed = ended.count(TaskState.FAILED)
    if len(ended) < limits["tasks"] or not failed or failed / len(ended) <= limits["share"]:
        return None
    return Breach(
        f"{failed} of the {len(ended)} tasks that ended failed",
        "Look for a common cause.",
        Measure(failed / len(ended), limits["share"], "ratio"),
        at=run.info.at,
        report_shows="lists the errors",
    )


HIGH_FAILURE_RATE = Rule(
    "high_failure_rate",
    "finding",
    "high",
    "Most of a run's tasks failed. Cancelled and skipped ones do not count.",
    {"tasks": number_limit(2, "tasks that must have ended"), "share": number_limit(0.5, "fires above this share")},
    needs=(Signal.TASK_GRAPH,),
    run=_high_failure_rate,
)


def run_not_completed(run: Run, _: Limits, now: Now) -> Breach | None:
    if run.status is RunState.COMPLETED or not run.settled(now) or run.blocked_on_person:
        return None
    if run.cancelled_by_person:
        return Breach("The run was cancelled on request", "Nothing to do.", severity="low", at=run.info.at)
    error = why_it_ended(run)
    failed = sorted(task.id for task in run.tasks.values() if task.status == TaskState.FAILED)
    after = f", after the failure of {', '.join(failed[:3])}" if failed and run.info.has_graph else ""
    return Breach(
        f"The run ended {run.status}{after}",
        "It can be resumed.",
        error=error or NO_REASON,
        diagnosis=diagnose(error, run.info.cause if error == run.info.detail else ErrorKind.UNKNOWN),
        at=run.info.at,
        report_shows="shows how far it got",
    )


RUN_NOT_COMPLETED = Rule(
    "run_not_completed",
    "finding",
    "high",
    "The run failed, was cancelled, or is blocked on something other than a person. Low if a person cancelled it.",
    needs=(Signal.VERDICT,),
    run=run_not_completed,
)

RULES = (ZERO_OUTPUT_COMPLETION, FALSE_COMPLETION, TASK_FAILED, RUN_PROBLEM, HIGH_FAILURE_RATE, RUN_NOT_COMPLETED)
