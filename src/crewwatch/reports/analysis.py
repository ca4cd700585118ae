"""A run's report as data. It keeps every key of the upstream analyzer (see docs/pi-crew.md), and adds its own."""

from collections import Counter
from collections.abc import Iterator

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.model import graph
from crewwatch.core.model.facts import RANK
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Outcome, ProblemKind, TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.model.usage import Usage
from crewwatch.core.text import exit_meaning
from crewwatch.core.units import iso
from crewwatch.history.turns import TurnSummary
from crewwatch.history.verdict import verdict_on
from crewwatch.queries.report import ReportInput
from crewwatch.reports.resource_data import milliseconds, resources_of_run, resources_of_task
from crewwatch.sources.digest import RUN, Json

# The analyzer ranks problems from 1, the worst, to 5.
_RANKS = {
    ProblemKind.TIMEOUT: 2,
    ProblemKind.ABORT: 2,
    ProblemKind.PHASE: 2,
    ProblemKind.PLAN: 3,
    ProblemKind.ATTENTION: 3,
    ProblemKind.LOG: 3,
    ProblemKind.RECOVERY: 3,
    ProblemKind.GUARD: 3,
}


def analyse(inputs: ReportInput) -> Json:
    run = inputs.run
    tasks = inputs.tasks()
    per_task = {task.id: resources_of_task(task, inputs.resources) for task in tasks if inputs.resources.count}
    worst_first = sorted(inputs.anomalies, key=_worst_first)
    return {
        "runId": run.name,
        "generatedAt": iso(inputs.wall),
        "source": {
            "framework": run.key.source,
            "root": run.key.root,
            "facts": inputs.facts_from,
            "samples": inputs.samples_from,
            "profile": inputs.profile,
            "lowerBounds": run.reading.gap or run.usage.partial,
            "recordsLost": run.reading.gap,
            "usageMissing": run.usage.partial,
            "skippedLines": run.reading.skipped,
            "unreadable": run.reading.blind,
        },
        "verdict": _verdict(inputs),
        "summary": _summary(inputs, tasks),
        "turns": [_turn(turn) for turn in inputs.turns],
        "subagents": [_subagent(task, per_task.get(task.id)) for task in tasks],
        "problems": sorted(_problems(inputs, tasks), key=lambda problem: problem["severity"]),
        "bottlenecks": sorted(
            (item for task in tasks for item in _bottlenecks(task)), key=lambda item: -item["durationMs"]
        ),
        "resources": resources_of_run(inputs.resources, list(per_task.values())),
        "anomalies": [_anomaly(alert) for alert in worst_first],
        "eventTimeline": _event_timeline(inputs),
        "typeCounts": dict(run.log.event_counts),
        "graph": _graph(run, tasks),
        "emptyOutputs": [task.id for task in tasks if _is_empty(task)],
        "alerts": [alert.as_json() for alert in inputs.live_alerts],
        "recommendations": list(dict.fromkeys(_recommendations(worst_first))),
    }


def _verdict(inputs: ReportInput) -> Json:
    verdict = verdict_on(inputs.run, inputs.problems)
    problems = [
        {
            "severity": alert.message.severity,
            "rule": alert.message.rule,
            "taskId": alert.message.task,
            "message": alert.message.summary,
            "advice": alert.advice,
            "at": alert.message.started_at,
        }
        for alert in verdict.problems
    ]
    ending = ending_of(inputs.run)
    return {
        "level": verdict.level,
        "text": verdict.text,
        "outcome": ending.outcome if ending else None,
        "reason": ending.reason if ending else None,
        "evidence": ending.evidence if ending else None,
        "problems": problems,
    }


def _turn(turn: TurnSummary) -> Json:
    return {
        "turn": turn.number,
        "startedAt": iso(turn.began_at),
        "durationMs": milliseconds(turn.last_at - turn.began_at),
        "automatic": turn.automatic,
        "outcome": turn.outcome,
        "error": turn.error or None,
        "replies": turn.replies,
        "apiErrors": turn.failed_requests,
        "tools": dict(turn.tools.most_common()),
        "subagents": sorted(turn.subagents),
        "usage": _tokens(turn.usage),
        "cost": turn.usage.rounded_cost,
    }


def _event_timeline(inputs: ReportInput) -> Json:
    start = inputs.span.start if inputs.span else 0.0
    return {
        "eventCount": inputs.run.log.event_counts.total(),
        "topGaps": [
            {
                "deltaMs": milliseconds(gap.seconds),
                "elapsedMs": milliseconds(gap.ended_at - start),
                "type": gap.event,
                "taskId": gap.task or None,
            }
            for gap in sorted(inputs.events.gaps, reverse=True)
        ],
    }


def _graph(run: Run, tasks: list[Task]) -> Json:
    seconds = {task.id: task.durations().total or 0.0 for task in tasks}
    places = graph.queues(run)
    needs = graph.dependencies(run)
    path = graph.critical_path(run, seconds)
    return {
        "tasks": [{"taskId": task.id, "dependsOn": needs[task.id], "queue": places[task.id]} for task in tasks],
        "criticalPath": path,
        "criticalPathMs": milliseconds(sum(seconds[name] for name in path)),
    }


def _recommendations(anomalies: list[Alert]) -> Iterator[str]:
    return (f"{alert.message.rule}: {alert.advice}" for alert in anomalies if not alert.muted_by)


def _is_empty(task: Task) -> bool:
    if task.status not in {TaskState.COMPLETED, TaskState.FAILED, TaskState.NEEDS_ATTENTION}:
        return False
    no_answer = task.replies.last_outcome in {Outcome.EMPTY, Outcome.ERROR} and not task.calls.handed_in
    return task.has_empty_result or no_answer


def _phases(task: Task) -> Json:
    durations = task.durations()
    return {
        "launch": milliseconds(durations.launch),
        "respawn": milliseconds(durations.respawn),
        "startup": milliseconds(durations.startup),
        "activeWork": milliseconds(durations.work),
        "drain": milliseconds(durations.drain),
        "finalize": milliseconds(durations.finalize),
        "total": milliseconds(durations.total),
        "wall": milliseconds(durations.worker),
    }


def _costs(task: Task) -> Json:
    cost = task.replies.cost
    return {
        "input": cost.input,
        "output": cost.output,
        "cacheRead": cost.cache_read,
        "cacheWrite": cost.cache_write,
        "total": task.usage.cost,
    }


def _tokens(usage: Usage) -> Json:
    return {
        "input": usage.input,
        "output": usage.output,
        "cacheRead": usage.cache_read,
        "cacheWrite": usage.cache_write,
        "totalTokens": usage.tokens,
    }


def _summary(inputs: ReportInput, tasks: list[Task]) -> Json:
    run = inputs.run
    span = inputs.span
    wall_ms = milliseconds(span.end - span.start) if span else None
    events = run.log.event_counts.total()
    return {
        "status": run.status,
        "project": inputs.project,
        "startedAt": iso(span.start) if span else None,
        "resumes": run.life - 1,
        "wallMs": wall_ms,
        "totalCost": sum(task.usage.cost for task in tasks),
        "costKnown": run.usage.known_cost is not None,
        "costBasis": run.usage.basis.value,
        "totalTokens": _tokens(run.usage),
        "modelBreakdown": dict(Counter(model for task in tasks for model in task.replies.by_model if model)),
        "subagentCount": len(tasks),
        "eventCount": events,
        "tokensPerSec": round(1000 * run.usage.output / wall_ms, 2) if wall_ms else 0,
        "eventsPerSec": round(1000 * events / wall_ms, 2) if wall_ms else 0,
        "workflow": run.info.workflow or None,
        "goal": None if inputs.goal is None else inputs.goal[:200],
        "parentModel": run.info.model or None,
    }


def _exit_code(task: Task) -> int | None:
    """The task list's code comes first. A worker that the framework stopped has not failed, whatever its code."""
    if task.listing.exit_code is not None or task.worker is None or task.worker.stopped:
        return task.listing.exit_code
    return task.worker.code


def _signal(task: Task) -> str | None:
    """A signal that the framework sent itself is no news."""
    if task.worker is None or task.worker.stopped:
        return None
    return task.worker.signal or None


def _subagent(task: Task, resources: Json | None) -> Json:
    line = task.timeline
    listing = task.listing
    return {
        "taskId": task.id,
        "role": task.role,
        "model": ", ".join(filter(None, task.replies.by_model)),
        "modelRouting": listing.routing or None,
        "usage": _tokens(task.usage),
        "cost": _costs(task),
        "costKnown": task.usage.known_cost is not None,
        "costBasis": task.usage.basis.value,
        "lowerBounds": task.usage.partial,
        "byModel": {
            model: _tokens(usage) | {"cost": usage.known_cost} for model, usage in task.replies.by_model.items()
        },
        "timeline": {
            "phases": _phases(task),
            "progressCount": line.progress,
            "maxGap": milliseconds(line.max_gap),
        },
        "tools": task.calls.requested,
        "assistantMsgs": task.replies.count,
        "messageEndCount": task.replies.count + task.calls.results,
        "apiErrors": task.replies.errors,
        "spawnCount": max(line.spawns, len(task.workers)),
        "exitCode": _exit_code(task),
        "signal": _signal(task),
        "error": listing.error or None,
        "attempts": max(listing.tries, len(listing.attempts)),
        "modelAttempts": [
            {"model": attempt.model, "success": attempt.success, "exitCode": attempt.exit_code}
            | ({"error": attempt.error} if attempt.error else {})
            for attempt in listing.attempts
        ],
        "status": task.status,
        "phase": task.phase,
        "pid": task.worker.pid if task.worker else None,
        "spawnMs": milliseconds(line.last_spawn_at),
        "exitMs": milliseconds(line.exit_at),
        "hasTranscript": task.activity.recorded_at is not None,
        "resource": resources,
    }


def _problems(inputs: ReportInput, tasks: list[Task]) -> Iterator[Json]:
    def problem(rank: int, kind: str, task: str, message: str, value: object = None) -> Json:
        found = {"severity": rank, "type": kind, "taskId": task or None, "message": message}
        return found | {"value": value, "seq": None, "phaseName": None}

    for task in tasks:
        for worker in task.workers.values():
            if (meaning := exit_meaning(worker.code, worker.signal)) and not worker.stopped:
                yield problem(1, "exit_code", task.id, f"Worker {worker.pid} ended: {meaning}", worker.code)
        for failure in task.endings.failures.values():
            yield problem(2, "task.failed", task.id, failure.error)
        if task.status in {TaskState.FAILED, TaskState.NEEDS_ATTENTION} and not task.endings.failures:
            yield problem(2, "task_status", task.id, f"Ended {task.status}: {task.listing.error}", task.status)
        if task.status == TaskState.COMPLETED and task.listing.verified is False:
            yield problem(2, "verification_failed", task.id, "Completed without passing its verification")
        if (attempts := len(task.listing.attempts)) > 1:
            yield problem(4, "retry", task.id, f"{attempts} model attempts", attempts)
    for logged in inputs.run.log.problems.values():
        fact = logged.problem
        name = inputs.problem_names.get(fact.event, fact.event)
        yield problem(_RANKS.get(fact.kind, 5), name, fact.task, fact.detail)


def _bottlenecks(task: Task) -> Iterator[Json]:
    durations = task.durations()
    line = task.timeline
    candidates = (
        ("total", durations.total, 30, f"{task.role} total wall"),
        ("intra_gap", line.max_gap, 30, f"gap @ {iso(line.max_gap_at or 0)}"),
        ("activeWork", durations.work, 60, f"{task.role} active work"),
    )
    for phase, seconds, limit, text in candidates:
        if seconds and seconds > limit:
            yield {"taskId": task.id, "phase": phase, "durationMs": milliseconds(seconds), "label": text}


def _anomaly(alert: Alert) -> Json:
    message = alert.message
    return {
        "severity": message.severity.upper(),
        "category": message.rule,
        "subagent": message.task or RUN,
        "message": message.summary,
        "hint": message.hint,
        "id": message.id,
        "event": message.context.get("event"),
        "at": message.started_at,
        "mutedBy": alert.muted_by,
    }


def _worst_first(alert: Alert) -> tuple[bool, int, str]:
    return bool(alert.muted_by), -RANK[alert.message.severity], alert.message.task or RUN
