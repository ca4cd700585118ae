"""Is it still moving?"""

from enum import StrEnum
from typing import NamedTuple

from crewwatch.core.model import graph
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ACTIVE, TASK_ENDED, Outcome, Phase, RunState, Stage
from crewwatch.core.model.task import Task
from crewwatch.core.rules.alive import leader_just_went
from crewwatch.core.rules.base import PROVIDER_OUTAGE, Limits, Rule, Signal, duration_limit, fault_labels, named
from crewwatch.core.rules.breach import UNKNOWN, Breach, Label, Measure, Timing, Verdict
from crewwatch.core.rules.expected import overdue
from crewwatch.core.text import plain_name
from crewwatch.core.units import duration

# A worker may be receiving bytes that no file shows, so watch it this long before calling it silent.
_OBSERVE = 10.0
# The phases in which silence is a stall, and the name of the limit for each.
_LIMIT_FOR = {
    Phase.STARTUP: "startup",
    Phase.MODEL: "model",
    Phase.TOOL: "tool",
    Phase.WORKING: "tool",
    Phase.FINISHING: "tool",
}
_CHECK_THE_PROVIDER = "Check the provider's status and the network."
# A command that uses less than this share of a core, on average, is not working.
_IDLE_SHARE = 0.1
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "env", "timeout", "bwrap"})


class _StallKind(StrEnum):
    """Stalls that the task's phase alone does not describe."""

    SUSPENDED = "suspended"
    FAILING = "failing"  # every request to the model fails
    OPEN_CALL = "call"  # a command prints, and does no work
    ALONE = "alone"  # a worker that keeps no log runs no command


def _stalled(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    phase = task.phase
    if phase not in _LIMIT_FOR or run.over or task.delegates or task.activity.excused:
        return None
    stall = _find_stall(run, task, phase, limits, now)
    if stall is None:
        return None
    if not _can_be_seen(run, task, stall.limit, now):
        return UNKNOWN
    if stall.kind is _StallKind.FAILING and now.t - task.activity.busy_t < _OBSERVE:
        # These bytes are either one more error, or a good reply on its way.
        return UNKNOWN
    summary, hint = _stall_words(run, task, stall)
    is_failing = stall.kind is _StallKind.FAILING
    # A command that waits on purpose may wait for long.
    may_page = not (task.calls.polls and (phase is Phase.TOOL or task.activity.lingering))
    variety = Phase.MODEL.value if stall.kind in {_StallKind.FAILING, _StallKind.ALONE} else stall.kind.value
    labels = {Label.SYMPTOM: variety}
    if variety == Phase.MODEL:
        # A provider that says nothing is having an outage, as far as anybody can tell.
        kind = task.replies.last_diagnosis.kind if is_failing else ErrorKind.OUTAGE
        labels.update({**PROVIDER_OUTAGE, **fault_labels(run, task, kind)})
    return Breach(
        f"{summary} (limit {duration(stall.limit)})",
        hint,
        Measure(stall.seconds, stall.limit, "seconds"),
        {"tool": plain_name(task.current_tool, "") or None},
        error=task.replies.last_error if is_failing else "",
        diagnosis=task.replies.last_diagnosis if is_failing else None,
        severity="high" if may_page and stall.seconds >= 2 * stall.limit else "medium",
        at=now.wall - stall.seconds,
        lasting_hint="Find out what suspended it." if stall.kind is _StallKind.SUSPENDED else "",
        variety=variety,
        labels=labels,
        # Samples can miss a short command, so a silence that only they show must last a little longer.
        timing=Timing(hold=_OBSERVE if stall.kind is _StallKind.ALONE else 0.0),
    )


class _Stall(NamedTuple):
    kind: Phase | _StallKind
    seconds: float
    limit: float


def _find_stall(run: Run, task: Task, phase: Phase, limits: Limits, now: Now) -> _Stall | None:
    stall = _Stall(phase, task.silence(now), limits[_LIMIT_FOR[phase]])
    if _is_suspended(run, task):
        stall = _Stall(_StallKind.SUSPENDED, stall.seconds, min(stall.limit, limits["model"]))
    elif phase is Phase.MODEL and task.replies.last_outcome is Outcome.ERROR:
        # A failed request writes records, but it is no progress.
        stall = _Stall(_StallKind.FAILING, now.t - task.activity.success_t, stall.limit)
    elif phase is Phase.WORKING and not task.dispatch.in_process and len(task.tree.procs) == 1:
        # A worker that keeps no log, and runs no command, can only be waiting for its model.
        stall = _Stall(_StallKind.ALONE, stall.seconds, limits["model"])
    elif phase is Phase.TOOL and task.calls.open and stall.seconds < stall.limit:
        # A server that was started in the foreground prints now and then, and that is no progress either.
        seconds = now.t - max(task.calls.opened_t, task.activity.success_t)
        if task.tree.cpu_seconds - task.calls.opened_cpu < _IDLE_SHARE * seconds:
            stall = _Stall(_StallKind.OPEN_CALL, seconds, max(limits["call"], limits["tool"]))
    return stall if stall.seconds >= stall.limit else None


def _is_suspended(run: Run, task: Task) -> bool:
    process = task.tree.procs.get(run.processes.outer_pid(task.worker.pid)) if task.worker else None
    return process is not None and process.suspended


def _can_be_seen(run: Run, task: Task, limit: float, now: Now) -> bool:
    """Whether the task's signs of life would have reached us."""
    if run.processes.sampled_t is None or run.reading.watched_for(now) < min(limit, _OBSERVE):
        return False
    if task.id in run.reading.blind_tasks.values() or leader_just_went(run, now):
        return False
    # A task that keeps no log shows life only through its processes.
    return task.phase is not Phase.WORKING or bool(task.tree.procs)


def _command(task: Task) -> str:
    """The tool, and the program that it runs if that can be seen. Arguments may be private, so they are never shown."""
    tool = plain_name(task.current_tool, "a tool")
    children = [proc for proc in task.tree.procs.values() if proc.role == "child" and not proc.zombie]
    pids = {proc.pid for proc in children}
    # Servers that the agent keeps are older than the command, whose first process is the newest direct child.
    began = max((proc.start for proc in children if proc.ppid not in pids), default=0)
    own = [proc for proc in children if proc.start >= began]
    program = min(own, key=lambda proc: (proc.name in _SHELLS, proc.start, proc.pid), default=None)
    return f"{tool}, running {named(program)}," if program else tool


def _stall_words(run: Run, task: Task, stall: _Stall) -> tuple[str, str]:
    """The summary and the hint."""
    time = duration(stall.seconds)
    model = plain_name(task.replies.model, "its model")
    match stall.kind:
        case _StallKind.FAILING:
            summary = f"{task.id} has had only failed requests to {model} for {time}"
            hint = _CHECK_THE_PROVIDER
        case _StallKind.ALONE:
            summary = f"{task.id} has run no command and received nothing from its model for {time}"
            hint = _CHECK_THE_PROVIDER
        case _StallKind.OPEN_CALL:
            summary = (
                f"{task.id} has been in {_command(task)} for {time}; it prints now and then, and uses almost no CPU"
            )
            hint = "It may be a server or a watcher that never ends. Ending it lets the agent go on."
        case _StallKind.SUSPENDED:
            pid = run.processes.outer_pid(task.worker.pid) if task.worker else "PID"
            summary = f"The worker for {task.id} is suspended by a signal, and has been silent for {time}"
            hint = f"`kill -CONT {pid}` lets it go on."
        case Phase.STARTUP:
            summary = f"{task.id} has written nothing since its worker started {time} ago"
            hint = "The worker may lack an API key or be waiting for input. Check its environment."
        case Phase.MODEL:
            summary = f"{task.id} has received nothing from {model} for {time}"
            hint = _CHECK_THE_PROVIDER
        case Phase.TOOL:
            summary = f"{task.id} has been in {_command(task)} for {time} with no output and no CPU use"
            hint = "The command may be waiting for input or a lock. Ending it lets the agent go on."
        case Phase.WORKING:
            summary = f"{task.id} has used no CPU and received nothing for {time}"
            hint = "Check the provider's status and the worker's terminal."
        case Phase.FINISHING if task.activity.lingering:
            summary = (
                f"{task.id} has given its last answer and has not exited, with no output and no CPU use for {time}"
            )
            hint = "Whatever started it is still waiting. Look for a hook or a background command that never ends."
        case _:
            summary = f"{task.id} is still marked running {time} after its worker ended"
            hint = "The leader may be stuck. Cancel and resume the run."
    return summary, hint


STALLED = Rule(
    "stalled",
    "condition",
    "medium",
    "A running task makes no progress. High at twice the limit, unless its command sleeps or polls, or its "
    "conversation's process is unknown. Bytes arriving at the worker and a busy tool are progress, and a failed "
    "request is not. Waiting for a person, a delegate or a worker slot is not a stall. Also high "
    "while a run has gone on for longer than its job's `max_duration`.",
    {
        "startup": duration_limit("90s", "from the worker's start to its first record"),
        "model": duration_limit("3m", "waiting for the model, or suspended"),
        "tool": duration_limit(
            "15m", "in a tool, between a job's last answer and its exit, or if what it is doing is unknown"
        ),
        "call": duration_limit("30m", "in one tool call that prints, and uses almost no CPU"),
    },
    varieties=(*_LIMIT_FOR, _StallKind.SUSPENDED, _StallKind.OPEN_CALL),
    calm=1,  # a failed request looks like progress until its error has been read
    task=_stalled,
    job=overdue,
)


def _graph_deadlock(run: Run, limits: Limits, now: Now) -> Verdict:
    if run.stage is not Stage.ACTIVE or run.active or run.info.awaits or not run.info.has_graph or not run.tasks:
        return None
    idle = now.t - run.changes.any_status_t
    if idle < min(limits["after"], limits["closing"]):
        return None
    if run.reading.blind or run.reading.watched_for(now) < min(limits["after"], _OBSERVE):
        return UNKNOWN
    left = sum(1 for task in run.tasks.values() if task.status not in TASK_ENDED)
    # A leader can take minutes to load on a busy host.
    is_starting = run.status is RunState.QUEUED and run.leader.alive
    limit = limits["after"] if left and not is_starting else limits["closing"]
    if idle < limit:
        return None
    if is_starting:
        summary = f"The run has not started in {duration(idle)}, although its leader is alive"
    elif left:
        reason = graph.obstacle(run) or "the scheduler is starting none"
        summary = f"No task has run for {duration(idle)}, with {left} still to do: {reason}"
    else:
        summary = f"All tasks ended {duration(idle)} ago, but the run still says {run.status}"
    hint = "The run will not move by itself. Cancel it, fix the workflow if it is at fault, and resume."
    return Breach(summary, hint, Measure(idle, limit, "seconds"), at=now.wall - idle)


GRAPH_DEADLOCK = Rule(
    "graph_deadlock",
    "condition",
    "medium",
    "A run says running, but no task is running or waiting. Names the cycle or unmet dependency, if there is one.",
    {
        "after": duration_limit("2m", "with tasks still to do"),
        "closing": duration_limit("10m", "with all tasks ended, or while a live leader starts"),
    },
    needs=(Signal.TASK_GRAPH,),
    run=_graph_deadlock,
)


def _run_waiting(run: Run, limits: Limits, now: Now) -> Verdict:
    if run.changes.awaiting_t is None:
        return None
    return _waiting(f"The run has been waiting for {run.info.awaits}", now.t - run.changes.awaiting_t, limits, now)


def _task_waiting(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    since_t = task.question.waiting_t
    if since_t is None or task.status in TASK_ENDED:
        return None
    if run.status not in RUN_ACTIVE and run.status is not RunState.BLOCKED:
        return None
    return _waiting(f"{task.id} has been waiting for an answer", now.t - since_t, limits, now)


def _waiting(what: str, waited: float, limits: Limits, now: Now) -> Verdict:
    if waited < limits["after"]:
        return None
    return Breach(
        f"{what} for {duration(waited)}",
        "Nothing is wrong, but nothing moves until you answer it in the agent's own interface.",
        Measure(waited, limits["after"], "seconds"),
        at=now.wall - waited,
    )


WAITING_FOR_HUMAN = Rule(
    "waiting_for_human",
    "condition",
    "medium",
    "A plan approval, a proposal or a question is open, or the run is paused or stuck until somebody acts.",
    {"after": duration_limit("5m", "how long it may wait")},
    run=_run_waiting,
    task=_task_waiting,
)

RULES = (STALLED, GRAPH_DEADLOCK, WAITING_FOR_HUMAN)
