"""Has a process, or the run itself, gone?"""

from crewwatch.core.model.constants import GRACE
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ACTIVE, TASK_ENDED, RunState, Stage, TaskState
from crewwatch.core.model.task import Task, Worker
from crewwatch.core.rules.base import Limits, Rule, Signal, duration_limit
from crewwatch.core.rules.breach import Breach, Identity, Label, Measure, Verdict
from crewwatch.core.rules.deaths import KILL, death_of
from crewwatch.core.units import duration, plural

# When the leader has just gone, rules about its tasks wait this long, so that `leader_died` comes first.
_LEADER_FIRST = 5.0
# A worker that ends this close to a cancel was ended by it.
_WIND_DOWN = 5.0


def leader_just_went(run: Run, now: Now) -> bool:
    return run.leader.gone_t is not None and now.t - run.leader.gone_t < _LEADER_FIRST


def _run_vanished(run: Run, limits: Limits, now: Now) -> Verdict:
    vanished_t = run.reading.vanished_t
    if vanished_t is None or now.t - vanished_t < limits["after"] or run.status not in RUN_ACTIVE:
        return None
    pids = sorted(run.processes.owners)
    if not pids:
        return None
    return Breach(
        f"The run's files were deleted while it was running; {plural(len(pids), 'process')} still alive",
        f"They may go on spending tokens with nowhere to report. Check pid {', '.join(map(str, pids[:8]))}.",
        Measure(len(pids), None, "processes"),
        lasting_hint="Check that none of its processes is still running.",
    )


RUN_VANISHED = Rule(
    "run_vanished",
    "finding",
    "high",
    "A run's files were deleted while its processes were still running.",
    {"after": duration_limit("2s", "how long the processes must outlive the files")},
    run=_run_vanished,
)


def _leader_died(run: Run, limits: Limits, now: Now) -> Verdict:
    leader = run.leader
    breaches = [_dead_leader(run, "was found dead", "", at, life) for life, at in leader.lost.items()]
    if run.stage is not Stage.ACTIVE or run.life in leader.lost:
        return breaches
    still_running = f", but the run still says {run.status}"
    if leader.gone_t is not None and now.t - leader.gone_t >= limits["after"]:
        breaches.append(_dead_leader(run, "is gone", still_running, leader.gone_at, run.life))
    elif run.abandoned and run.current_leader is None and run.processes.sampled_t is not None:
        silent = f"has written nothing for {duration(now.wall - run.written_at)}"
        breaches.append(_dead_leader(run, silent, still_running, run.written_at, run.life))
    return breaches


def _dead_leader(run: Run, what: str, status: str, at: float, life: int) -> Breach:
    named = run.leader.named
    death = death_of(run, named.pid) if named and life == run.life else None
    who = f"The run's leader ({death.who})" if death else "The run's leader"
    how = f" ({death.how})" if death and death.how else ""
    stranded = f"; {', '.join(sorted(run.active)[:3])} will not finish" if run.active else ""
    advice = death.advice if death else "Look for the cause in its log."
    return Breach(
        f"{who} {what}{how}{status}{stranded}",
        f"Nothing is driving this run. {advice} Stop any workers left behind, then resume it.",
        context=death.context if death else {},
        variety=death.variety if death else "",
        labels={Label.PID: str(death.pid)} if death else {},
        at=at,
        identity=Identity(life=life),
    )


LEADER_DIED = Rule(
    "leader_died",
    "finding",
    "high",
    "The leader is gone although the run still says running or queued, or the framework reports it dead.",
    {"after": duration_limit("3s", "how long it must be gone")},
    needs=(Signal.LEADER,),
    varieties=(KILL,),
    run=_leader_died,
)


def _worker_died(run: Run, task: Task, _: Limits, now: Now) -> Verdict:
    breaches = [
        Breach(
            f"The worker for {task.id} could not be started",
            "Check that the agent is installed, then resume the run.",
            error=failure.error,
            at=failure.at,
            variety="spawn",
            labels={Label.SYMPTOM: "spawn"},
            identity=Identity(life=life),
        )
        for life, failure in task.endings.spawn_failures.items()
    ]
    killed = [worker for worker in task.workers.values() if _was_killed(run, task, worker, now)]
    breaches += [_killed(run, task, worker, worker.signal) for worker in killed]
    if task.worker and _killed_without_a_record(task, task.worker) and run.task_settled(task, now):
        breaches.append(_killed(run, task, task.worker, "a signal"))
    return breaches


def _was_killed(run: Run, task: Task, worker: Worker, now: Now) -> bool:
    """Whether it is known that a signal from outside the run ended the worker."""
    if not worker.signal or worker.stopped:
        return False
    if worker is not task.worker:
        return True
    # Wait a moment for the task's new status: the alert tells it, and it may show a cancel.
    if task.status not in TASK_ENDED and (now.t - worker.exited_t < GRACE or leader_just_went(run, now)):
        return False
    if run.status is RunState.CANCELLED and abs(run.lives.ended_at - (worker.exited_at or 0.0)) < _WIND_DOWN:
        return False
    return not task.listing.stopped and task.status != TaskState.CANCELLED


def _killed_without_a_record(task: Task, worker: Worker) -> bool:
    """The exit may be missing from the log, if the log was compacted or full. The task list still tells."""
    if worker.exited_at is not None or worker.stopped or task.listing.stopped:
        return False
    # After a resume the list keeps the old signal until the task has ended again.
    return task.listing.signalled and task.status in {TaskState.COMPLETED, TaskState.FAILED}


def _killed(run: Run, task: Task, worker: Worker, signal: str) -> Breach:
    if worker is not task.worker:
        fate = "; a new worker took over"
        action = "Check that the new worker finishes."
    elif task.status == TaskState.COMPLETED:
        fate = "; the task was marked completed anyway"
        action = "Its work is unfinished, and later tasks will build on it: run it again."
    elif task.status == TaskState.FAILED:
        fate = "; the task failed"
        action = "Then resume the run."
    else:
        fate = ""
        action = "The task may need running again."
    death = death_of(run, worker.pid, signal)
    what = death.how
    # A framework that ends a worker itself starts with SIGTERM, and does not always log it.
    origin = "The run logged no reason for it." if signal == "SIGTERM" else "The signal came from outside the run."
    advice = death.advice if death.stop else f"{origin} {death.advice}"
    if worker.over_limit and not death.oom:
        what = f"ended by {run.key.source} at its {worker.over_limit}"
        advice = f"Raise the {worker.over_limit}, or narrow the task."
    return Breach(
        f"The worker for {task.id} ({death.who}) was {what}{fate}",
        f"{advice} {action}",
        context=death.context | {"status": task.status},
        at=worker.exited_at or task.ended_at,
        variety=death.variety,
        labels={Label.SYMPTOM: signal},
        identity=Identity(life=worker.life),
    )


WORKER_DIED = Rule(
    "worker_died",
    "finding",
    "high",
    "A worker was killed from outside or at its turn limit, or could not be started. "
    "Says so if the task was marked completed anyway.",
    needs=(Signal.WORKERS,),
    varieties=("spawn", KILL),
    task=_worker_died,
)

RULES = (RUN_VANISHED, LEADER_DIED, WORKER_DIED)
