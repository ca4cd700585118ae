"""The index and the errors of many runs that have tasks."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RunState, TaskState
from crewwatch.core.text import flat
from crewwatch.core.units import iso
from crewwatch.history import player, reading
from crewwatch.sources.base import Listed, Source
from crewwatch.sources.digest import NONE, RUN, Digest, DigestedRun, DigestRequest

COLUMNS = (
    *("run", "status", "workflow", "started", "wall_seconds", "tasks", "completed", "failed"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cost", "markers", "problem", "project"),
)
# Findings that are errors in their own right, and that no failed task or reply already stands for.
_SILENT_FAILURES = {"worker_died", "leader_died", "false_completion", "zero_output_completion", "verification_failed"}


def task_digest(sources: Mapping[str, Source], request: DigestRequest) -> Digest | None:
    """None if the sources list no run."""
    found = [listed for source in sources.values() for listed in source.listing()]
    if not found:
        return None
    if request.wanted:
        found = [request.choose(found)]
    runs = (_digested(sources[listed.key.source], listed, request.policy) for listed in request.progress(found))
    return Digest(COLUMNS, runs)


def _digested(source: Source, listed: Listed, policy: Policy) -> DigestedRun:
    problem = listed.problem
    if not problem:
        try:
            return _judged(source, listed, policy)
        except Exception as error:  # noqa: BLE001 - one broken run must not stop the rest
            problem = str(error) or type(error).__name__
    project = policy.catalog.project(listed.key.source, listed.key.root)
    row = {"run": listed.name, "markers": "digest_failed", "problem": problem, "project": project}
    return DigestedRun(row, unreadable=(listed.name, problem))


def _judged(source: Source, listed: Listed, policy: Policy) -> DigestedRun:
    wall = time.time()
    read = reading.from_files(source, listed.key, wall)
    run = read.run
    alerts = player.judge(run, policy, wall, leader_alive=read.leader_alive)
    if source.status_file and run.status is RunState.UNKNOWN:
        run.reading.blind.setdefault(source.status_file, "it is missing")
    row = _row(run, alerts) | {"project": policy.catalog.project_at(run.place)}
    return DigestedRun(row, list(errors(run, alerts)), (listed.name, _problem(run)) if run.reading.blind else None)


def _problem(run: Run) -> str:
    return "; ".join(f"{where}: {reason}" for where, reason in run.reading.blind.items())


def _row(run: Run, alerts: list[Alert]) -> dict[str, object]:
    statuses = [task.status for task in run.tasks.values()]
    started = run.info.created_at or run.log.first_at
    usage = run.usage
    wall = round(max(run.info.at, run.log.last_at) - started, 1) if started else None
    loud = (alert.message.rule for alert in alerts if alert.muted_by is None and not alert.message.is_note)
    problem = _problem(run)
    markers = list(dict.fromkeys(rule for rule in loud if rule != "monitor_blind"))
    if problem:
        markers.append("digest_failed")
    row: dict[str, object] = {
        "run": run.name,
        "status": run.status,
        "workflow": run.info.workflow,
        "started": iso(started) if started else None,
        "wall_seconds": wall,
        "tasks": len(statuses),
        "completed": statuses.count(TaskState.COMPLETED),
        "failed": statuses.count(TaskState.FAILED),
        "cost": usage.rounded_cost,
        "markers": ";".join(markers),
        "problem": problem,
    }
    if not usage.is_unknown:
        row.update(input_tokens=usage.input, output_tokens=usage.output, cache_read_tokens=usage.cache_read)
    return row


def errors(run: Run, alerts: list[Alert]) -> Iterator[dict[str, Any]]:
    """One for each failed task, each spell of failed replies, and each failure that the framework did not record."""
    for task in run.tasks.values():
        for storm in task.replies.storms.found:
            yield _record(run, task.id, "api_error", storm.error, soft=True)
        failures = {life: failure.error for life, failure in task.endings.failures.items()}
        for turn in task.endings.turns:
            if turn.error:
                yield _record(run, task.id, "task_failed", turn.error)
        if task.endings.last_turn:
            continue
        if task.status == TaskState.FAILED:
            life = run.life_of_task(task)
            failures[life] = task.listing.error or failures.get(life, "")
        for life, error in failures.items():
            if not run.is_bystander(task, life):
                yield _record(run, task.id, "task_failed", error or "no reason given")
    for alert in alerts:
        message = alert.message
        is_problem = message.rule == "run_problem" and message.severity == "high"
        if alert.muted_by is None and (message.rule in _SILENT_FAILURES or is_problem):
            body = _without_name(message.summary, message.task) if message.task else message.summary
            yield _record(run, message.task or RUN, message.rule, body)


def _without_name(summary: str, task: str) -> str:
    """So that tasks which fail alike are one group. The name may have an article, as in "The agent"."""
    name = rf"(?<![\w-])([Tt]he )?{re.escape(task)}(?![\w-])"
    return re.sub(name, lambda found: "A task" if found[1] == "The " else "a task", summary)


def _record(run: Run, task: str, outcome: str, body: str, *, soft: bool = False) -> dict[str, Any]:
    return {
        "run": {"task": task, "alias": run.name},
        "turn": None,
        "outcome": outcome,
        "soft": soft,
        "sourcePath": None,
        "sourceAction": None,
        "body": body,
        "bodySig": f"{outcome} :: {NONE} :: {flat(body, 80)}",
    }
