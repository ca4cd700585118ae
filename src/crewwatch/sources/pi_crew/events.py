"""A run's event log as facts."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import RUN_ENDED, ProblemKind
from crewwatch.core.text import label
from crewwatch.sources.io.errors import readable_error
from crewwatch.sources.io.files import ANY_JSON, decode
from crewwatch.sources.io.loose import NULL, amount, items, pid, table, whole
from crewwatch.sources.pi_crew.errors import error_kind
from crewwatch.sources.pi_crew.records import RECORD, WorkerRecord

_ENDINGS = {f"task.{status}": status for status in ("completed", "failed", "cancelled", "needs_attention")}
_RUN_ENDINGS = {f"run.{status}" for status in RUN_ENDED}
_STOPPING = {"worker.final_drain", "worker.hard_kill", "worker.response_timeout", "worker.cancelled"}
_STOPS_BY_PERSON = {
    "async.kill_requested",
    "async.interrupt_detected",
    "foreground.interrupt_requested",
    "plan.rejected",
    "plan.cancelled",
}
_STOPS_FROM_OUTSIDE = {"async.sigterm_received_graceful_shutdown", "async.watchdog_fired"}
_LEADER_LOST = {"async.died", "async.stale", "crew.run.reconciled_stale", "crew.run.orphan_cancelled"}
_PROBLEMS = {
    ProblemKind.TIMEOUT: ("worker.response_timeout", "crew.task.heartbeat_dead", "ask.timedout", "delegate.timed_out"),
    ProblemKind.ABORT: (
        "run.budget_abort",
        "async.watchdog_fired",
        "goal.verification_compromised",
        "goal.resume_spawn_failed",
        "goal.workspace_lock_failed",
        "dwf.trust_denied",
    ),
    ProblemKind.PLAN: ("adaptive.plan_missing", "adaptive.plan_repair_failed"),
    ProblemKind.ATTENTION: ("task.needs_attention",),
    ProblemKind.PHASE: ("workflow.phase_failed", "dwf.failed"),
    ProblemKind.RECOVERY: ("recovery.attempted", "recovery.escalated", "recovery.rerun_task"),
    ProblemKind.GUARD: ("workflow.phase_guard_blocked",),
    ProblemKind.NOTE: (
        "run.deliverable_warning",
        "run.budget_warning",
        "goal.budget_warning",
        "plan.item.dropped",
        "plan.item_dropped",
        "task.model_dropped",
        "hook.pre_step_failed",
        "surface.degraded",
        "agent.group_join.ack_timeout",
        "async.failed",
    ),
}
_PROBLEM_KINDS = {name: kind for kind, names in _PROBLEMS.items() for name in names}
# The messages of these events quote a question, a plan or a command, so they must not reach an alert.
_PRIVATE_MESSAGES = ("ask.", "delegate.", "plan.", "goal.", "hook.")


class _Metadata(Struct, gc=False):
    seq: Any = None


class CrewEvent(Struct, gc=False, rename="camel"):
    type: str
    time: Any = None
    run_id: Any = None
    task_id: Any = None
    message: Any = None
    data: Raw = NULL
    metadata: _Metadata | None = None

    @property
    def seq(self) -> int | None:
        return whole(self.metadata.seq) if self.metadata else None


class _TaskProgress(Struct, gc=False, rename="camel"):
    current_tool: Any = None
    event: Raw = Raw(b"")


EVENT = msgspec.json.Decoder(CrewEvent)
_PROGRESS = msgspec.json.Decoder(_TaskProgress | None)


def progress(event: CrewEvent, task: str, at: float) -> tuple[f.Logged, WorkerRecord | None]:
    """A task's sign of life, and the worker's record that 0.1.x puts inside it."""
    data = decode(_PROGRESS, event.data) or _TaskProgress()
    record = decode(RECORD, data.event) if len(data.event) else None
    return f.Logged(at, event.type, task, event.seq, progress=True, tool=label(data.current_tool, 64)), record


def event_facts(event: CrewEvent, task: str, at: float) -> Iterator[f.Fact]:
    """The facts in an event other than a task's progress."""
    name = label(event.type, 64)
    yield f.Logged(at, name, task, event.seq, ends_run=name in _RUN_ENDINGS)
    data = table(decode(ANY_JSON, event.data))
    if kind := _PROBLEM_KINDS.get(name):
        detail = "" if name.startswith(_PRIVATE_MESSAGES) else readable_error(data.get("error") or event.message)
        yield f.Problem(at, name, kind, task, detail, explains_cancel=name == "async.failed")
    yield from _run_facts(name, data, at)
    if task:
        yield from _task_facts(name, task, event, data, at)
        yield from _worker_facts(name, task, data, at)


def _run_facts(name: str, data: dict[str, Any], at: float) -> Iterator[f.Fact]:
    if name == "run.resume_requested":
        yield f.Resumed(at)
    elif name in {"async.spawned", "async.started"} and (leader := pid(data.get("pid"))):
        yield f.Leader(leader, at, background=True)
    elif name in _LEADER_LOST:
        yield f.LeaderLost(at)
    elif name in _STOPS_BY_PERSON or name in _STOPS_FROM_OUTSIDE:
        yield f.StopRequested(by_person=name in _STOPS_BY_PERSON)
    elif name == "async.failed" and (data.get("reason") or data.get("signal") == "SIGINT"):
        # After a crash or a SIGINT the runner cancels the run, in the words that it uses for a person's cancel.
        # It logs this event for other signals too, but survives those.
        yield f.StopRequested(by_person=False)
    elif name.startswith("task.coalesced_dispatch_"):
        # The group shares one worker, which logs nothing about its tasks.
        for member in filter(None, map(label, items(data.get("taskIds"))[:100])):
            if name.endswith("_start"):
                yield f.TaskStarted(member, at, opaque=True)
            else:
                yield f.TaskEnded(member, at, "failed" if data.get("success") is False else "completed")


def _task_facts(name: str, task: str, event: CrewEvent, data: dict[str, Any], at: float) -> Iterator[f.Fact]:
    if name == "task.started":
        runtime = label(data.get("runtime"))
        yield f.TaskStarted(task, at, label(data.get("role")), runtime, in_process=runtime == "live-session")
    elif status := _ENDINGS.get(name):
        error = event.message if status == "failed" else ""
        yield f.TaskEnded(task, at, status, readable_error(error), error_kind(error, data.get("failureCause")))
    elif name == "crew.task.retry_attempt":
        yield f.RetryPlanned(task, amount(data.get("delayMs")) / 1000)
    elif name in {"ask.requested", "ask.answered", "ask.timedout", "task.resumed"}:
        yield f.Asked(task, at, open=name == "ask.requested")
    elif name == "task.attention" and data.get("reason") == "completion_guard":
        detail = "an implementing task ended without editing anything"
        yield f.Problem(at, name, ProblemKind.NOTE, task, detail, no_edits=True, own_words=True)
    elif name == "task.output_validation" and data.get("failureCause") == "empty-or-stderr-only-result":
        yield f.EmptyResult(task)
    elif name.startswith("delegate.") and (delegate := label(data.get("subId"))):
        if name == "delegate.admitted":
            yield f.TaskStarted(delegate, at, label(data.get("role")), opaque=True, parent=task)
        elif name == "delegate.completed":
            yield f.TaskEnded(delegate, at, "failed" if data.get("ok") is False else "completed")
        elif name == "delegate.timed_out":
            yield f.TaskEnded(delegate, at, "cancelled")


def _worker_facts(name: str, task: str, data: dict[str, Any], at: float) -> Iterator[f.Fact]:
    worker = pid(data.get("pid"))
    if name in {"worker.spawned", "worker.started"} and worker:
        yield f.Spawned(task, at, worker, opaque=name == "worker.started")
    elif name == "worker.surface_spawned":
        yield f.Spawned(task, at, 0, opaque=True)
    elif name in {"worker.exit", "worker.completed"}:
        drained = table(data.get("diagnostic")).get("forcedFinalDrain") is True
        yield f.Exited(task, at, worker, whole(data.get("exitCode")), label(data.get("signal"), 16), drained)
    elif name == "worker.spawn_error":
        yield f.SpawnFailed(task, at, readable_error(data.get("error")))
    elif name in _STOPPING:
        yield f.Stopping(task, at, worker, aborted=name == "worker.cancelled")
