"""A run's JSON files as facts. pi-crew replaces each of them whole."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAX_TASKS
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.statuses import RUN_ACTIVE, RUN_ENDED, ProblemKind, RunState
from crewwatch.core.patterns import sounds_automatic
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.sources.io.errors import readable_error
from crewwatch.sources.io.files import ANY_JSON, RefusedError, decode
from crewwatch.sources.io.loose import NULL, items, pid, table, whole
from crewwatch.sources.pi_crew.errors import error_kind
from crewwatch.sources.pi_crew.paths import project_folder

MAX_DOCUMENT = 32 * 2**20
# Every decoded value takes memory, so a small file with very many values is refused too.
_MAX_VALUES = 1_500_000
# Half of the engine's limit on tasks. The other half is left for tasks that appear only in the event log.
_MAX_LISTED = MAX_TASKS // 2
_MAX_ATTEMPTS = 200
GOAL_LOOP = "goal-loop"
_SCRIPT = "dynamic-workflow"
_STATUSES = {"ok": "completed", "done": "completed", "succeeded": "completed"}
_GOAL_PAUSES = {"paused": "someone to resume its paused goal", "stuck": "help with its stuck goal"}
_GOAL_LIMITS = {
    "max_turns": "the goal loop used all its turns",
    "budget_exceeded": "the goal loop spent its budget",
}


class Manifest(Struct, gc=False, rename="camel"):
    schema_version: Any = None
    status: Any = None
    summary: Any = None
    team: Any = None
    cwd: Any = None
    workflow: Any = None
    created_at: Any = None
    updated_at: Any = None
    run_kind: Any = None
    goal: Raw = NULL
    goal_achieved: Any = None
    plan_approval: Any = None
    wait_state: Any = None
    runtime_resolution: Any = None
    model_context: Any = None
    surface: Any = None
    background: Any = msgspec.field(default=None, name="async")


class Goal(NamedTuple):
    """What a goal loop's own file says, and its manifest does not."""

    state: str = ""
    turn: str = ""  # the id of the run that is its latest turn


class _TaskEntry(Struct, gc=False, rename="camel"):
    id: Any = None
    status: Any = None
    step_id: Any = None
    role: Any = None
    agent: Any = None
    depends_on: Any = None
    started_at: Any = None
    finished_at: Any = None
    completed_at: Any = None
    error: Any = None
    failure_cause: Any = None
    exit_code: Any = None
    checkpoint: Any = None
    attempts: Any = None
    model_attempts: Any = None
    model_routing: Any = None
    verification: Any = None
    result_artifact: Any = None
    worker_exit_status: Any = None


class _Envelope(Struct):
    tasks: list[Raw]


_MANIFEST = msgspec.json.Decoder(Manifest)
_TASKS = msgspec.json.Decoder(list[Raw] | _Envelope)
_TASK = msgspec.json.Decoder(_TaskEntry)
_TASK_LIST = msgspec.json.Decoder(list[_TaskEntry])


def _parse(decoder: msgspec.json.Decoder[Any], data: bytes) -> Any:
    if len(data) > _MAX_VALUES and data.count(b",") > _MAX_VALUES:
        raise RefusedError(f"it holds over {_MAX_VALUES:,} values")
    if (document := decode(decoder, data)) is None:
        raise RefusedError("it is not valid JSON, or not in a format that crewwatch knows")
    return document


def parse_any(data: bytes) -> Any:
    return _parse(ANY_JSON, data)


def parse_manifest(data: bytes) -> Manifest:
    manifest: Manifest = _parse(_MANIFEST, data)
    if label(manifest.status) not in RUN_ACTIVE | RUN_ENDED:
        raise RefusedError("its status is not one that crewwatch knows")
    # Raw text points into the file's bytes, and would keep them all in memory.
    manifest.goal = manifest.goal.copy()
    return manifest


def goal_of(manifest: Manifest) -> str | None:
    goal = decode(ANY_JSON, manifest.goal)
    return goal if isinstance(goal, str) else None


def parse_goal(data: bytes) -> Goal:
    goal = table(parse_any(data))
    return Goal(label(goal.get("state") or goal.get("status")), label(goal.get("currentRunId")))


def manifest_facts(manifest: Manifest, written_at: float, goal: Goal, root: str) -> list[f.Fact]:
    at = epoch(manifest.updated_at) or written_at
    facts: list[f.Fact] = []
    if goal.state in _GOAL_LIMITS:
        facts.append(
            f.Problem(at, f"goal.{goal.state}", ProblemKind.ABORT, "", _GOAL_LIMITS[goal.state], own_words=True)
        )
    background = table(manifest.background)
    if leader := pid(background.get("pid")):
        facts.append(f.Leader(leader, epoch(background.get("spawnedAt")) or at, background=True))
    facts.append(_run_status(manifest, at, goal, root))
    return facts


def _run_status(manifest: Manifest, at: float, goal: Goal, root: str) -> f.RunStatus:
    status = _real_status(manifest, goal.state)
    awaits = _awaited(manifest, goal.state)
    detail = ""
    if status in RUN_ENDED and status is not RunState.COMPLETED and not awaits:
        detail = readable_error(manifest.summary)
        if not detail and goal.turn:
            detail = f"its goal loop stopped after the turn {goal.turn}"
    question = table(manifest.wait_state)
    asked_at = question.get("askedAt")
    if awaits and not asked_at:
        asked_at = table(manifest.plan_approval).get("requestedAt")
    runtime = label(table(manifest.runtime_resolution).get("kind"))
    # A scaffold run only writes prompts, so it never achieves its goal.
    knows_goal = isinstance(manifest.goal_achieved, bool) and runtime != "scaffold"
    return f.RunStatus(
        status,
        at,
        detail=detail,
        created_at=epoch(manifest.created_at),
        workflow=label(manifest.workflow),
        model=label(table(manifest.model_context).get("parentModel")),
        runtime=runtime,
        has_graph=manifest.run_kind in (None, "team-run"),
        goal_met=manifest.goal_achieved if knows_goal else None,
        awaits=awaits,
        asker=label(question.get("taskId")),
        asked_at=epoch(asked_at),
        cause=error_kind(manifest.summary) if detail else ErrorKind.UNKNOWN,
        automatic=sounds_automatic(detail),
        folder="" if project_folder(root) else label(manifest.cwd, 4096),
        group=_goal_loop_of(manifest),
        # A goal loop calls its judge, and a script calls its agents, without a transcript.
        unmetered=manifest.run_kind in (GOAL_LOOP, _SCRIPT),
    )


def _goal_loop_of(manifest: Manifest) -> str:
    """A goal loop and each of its turns have a team that is named after the loop's id."""
    team = label(manifest.team, 200)
    if manifest.workflow in (GOAL_LOOP, "goal-turn") and team.startswith("goal-"):
        return team.removeprefix("goal-")
    return ""


def _real_status(manifest: Manifest, goal_state: str) -> RunState:
    status = RunState(manifest.status)
    if status in RUN_ACTIVE and goal_state in _GOAL_PAUSES:
        return RunState.BLOCKED
    # A goal loop and a script stay queued until they end.
    if status is RunState.QUEUED and (goal_state == "running" or manifest.run_kind == _SCRIPT):
        return RunState.RUNNING
    return status


def _awaited(manifest: Manifest, goal_state: str) -> str:
    """What the run needs from a person, if anything."""
    is_blocked = manifest.status == RunState.BLOCKED
    if goal_state in _GOAL_PAUSES and (is_blocked or manifest.status in RUN_ACTIVE):
        return _GOAL_PAUSES[goal_state]
    approval = table(manifest.plan_approval).get("status")
    if is_blocked and approval == "pending":
        return "approval of its plan"
    if is_blocked and approval == "approved" and _blocked_for_approval(manifest):
        return "someone to resume it, now that its plan is approved"
    return ""


def _blocked_for_approval(manifest: Manifest) -> bool:
    summary = label(manifest.summary, 1000).lower()
    return not summary or "approv" in summary


def pane_pids(manifest: Manifest) -> dict[str, int]:
    """Workers that run in terminal panes, which tasks.json does not name."""
    named = table(table(manifest.surface).get("workerPids"))
    return {task: worker for task, value in named.items() if (worker := pid(value))}


def leader_facts(data: bytes, written_at: float, *, background: bool) -> list[f.Fact]:
    """From heartbeat.json, or from async.pid, which only a background runner writes."""
    beat = table(parse_any(data))
    leader = pid(beat.get("pid"))
    if not leader:
        return []
    at = epoch(beat.get("at") or beat.get("startedAt")) or written_at
    # Only a background runner puts its use of memory in its heartbeat.
    return [f.Leader(leader, at, background or "memory" in beat)]


def task_digest(data: bytes) -> int | None:
    """Equal for two task lists that differ only in fields which give no facts. None if that cannot be told."""
    try:
        return hash(msgspec.json.encode(_TASK_LIST.decode(data)))
    except (ValueError, RecursionError):
        return None


def task_facts(data: bytes, panes: dict[str, int]) -> tuple[list[f.TaskStatus], str]:
    """The tasks, and what was wrong with the list if some had to be left out."""
    document = _parse(_TASKS, data)
    raws: list[Raw] = document.tasks if isinstance(document, _Envelope) else document
    problem = ""
    if len(raws) > _MAX_LISTED:
        problem = f"it lists {len(raws):,} tasks, and only {_MAX_LISTED:,} are followed"
        raws = sorted(raws, key=_urgency)[:_MAX_LISTED]
    tasks = [task for raw in raws if (task := decode(_TASK, raw)) and label(task.id) and label(task.status)]
    if len(tasks) < len(raws) and not problem:
        problem = f"{len(raws) - len(tasks):,} of its entries are not tasks"
    return [_status(task, panes) for task in tasks], problem


def _urgency(raw: Raw) -> int:
    """Sorts failed tasks first and queued ones last, without parsing them."""
    text = bytes(raw)
    if b'"failed"' in text:
        return 0
    if b'"running"' in text:
        return 1
    if b'"queued"' in text:
        return 3
    return 2


def _status(task: _TaskEntry, panes: dict[str, int]) -> f.TaskStatus:
    name = label(task.id)
    status = label(task.status, 32)
    checkpoint = table(task.checkpoint)
    worker = pid(checkpoint.get("childPid")) or panes.get(name)
    ending = table(task.worker_exit_status)
    verified = table(task.verification).get("satisfied")
    return f.TaskStatus(
        name,
        _STATUSES.get(status, status),
        role=label(task.role),
        step=label(task.step_id),
        needs=tuple(map(label, items(task.depends_on)[:MAX_TASKS])),
        started_at=epoch(task.started_at),
        finished_at=epoch(task.finished_at or task.completed_at),
        error=readable_error(task.error),
        cause=error_kind(task.error, task.failure_cause) if status == "failed" else ErrorKind.UNKNOWN,
        exit_code=whole(task.exit_code),
        pid=worker,
        pid_at=epoch(checkpoint.get("updatedAt")) if worker else None,
        attempts=tuple(_attempt(table(item)) for item in items(task.model_attempts)[-_MAX_ATTEMPTS:]),
        tries=len(items(task.attempts)),
        routing=label(table(task.model_routing).get("resolved")),
        verified=verified if isinstance(verified, bool) else None,
        result_bytes=whole(table(task.result_artifact).get("sizeBytes")),
        stopped=bool(ending.get("cancelled") or ending.get("timedOut") or ending.get("killed")),
        signalled=ending.get("crashClass") == "signal_exit" and task.exit_code != 0,
        opaque=task.agent == "delegate" or name in panes,
        aborted=ending.get("cancelled") is True,
    )


def _attempt(attempt: dict[str, Any]) -> f.Attempt:
    # The attempt in flight is listed as a failure with neither an exit code nor an error.
    success = attempt.get("success") is True
    finished = success or "exitCode" in attempt or "error" in attempt
    return f.Attempt(
        label(attempt.get("model")),
        success if finished else None,
        whole(attempt.get("exitCode")),
        readable_error(attempt.get("error")),
    )
