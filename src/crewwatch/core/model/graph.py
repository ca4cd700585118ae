"""The task graph: what can run, what is stuck, and what took the time."""

from enum import StrEnum
from graphlib import CycleError, TopologicalSorter

from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ENDED, TaskState
from crewwatch.core.text import plain_name

_SATISFIES = frozenset({TaskState.COMPLETED, TaskState.NEEDS_ATTENTION})
_DONE = _SATISFIES | {TaskState.SKIPPED, TaskState.CANCELLED}


class TaskQueue(StrEnum):
    READY = "ready"
    BLOCKED = "blocked"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


def dependencies(run: Run) -> dict[str, list[str]]:
    """Each task's dependencies as task ids. One that names nothing stays as it was written."""
    by_step = {task.listing.step: task.id for task in run.tasks.values() if task.listing.step}
    return {task.id: [by_step.get(need, need) for need in task.listing.needs] for task in run.tasks.values()}


def _unmet(run: Run, needs: list[str]) -> list[str]:
    return [need for need in needs if need not in run.tasks or run.tasks[need].status not in _SATISFIES]


def queues(run: Run) -> dict[str, TaskQueue]:
    """Each task's place in the graph."""
    return {name: _queue(run, run.tasks[name].status, needs) for name, needs in dependencies(run).items()}


def _queue(run: Run, status: str, needs: list[str]) -> TaskQueue:
    if status == TaskState.RUNNING:
        return TaskQueue.RUNNING
    if status in _DONE:
        return TaskQueue.DONE
    if status == TaskState.FAILED:
        return TaskQueue.FAILED
    if status in {TaskState.QUEUED, TaskState.IDLE} and not _unmet(run, needs):
        return TaskQueue.READY
    return TaskQueue.BLOCKED


def obstacle(run: Run) -> str:
    """Why the queued tasks cannot start; empty if the graph shows no reason."""
    graph = dependencies(run)
    waiting = {name: _unmet(run, needs) for name, needs in graph.items() if run.tasks[name].status == TaskState.QUEUED}
    try:
        TopologicalSorter(waiting).prepare()
    except CycleError as error:
        _, cycle = error.args
        cycle.reverse()  # so that each task is followed by the one that it needs
        return "they wait for each other: " + " → ".join(cycle[:8])
    for name, needs in waiting.items():
        for need in needs:
            if need not in run.tasks:
                return f"{name} needs {plain_name(need, 'a task')}, which does not exist"
            if run.tasks[need].status in TASK_ENDED:
                return f"{name} needs {need}, which is {run.tasks[need].status}"
    return ""


def critical_path(run: Run, seconds: dict[str, float]) -> list[str]:
    """The chain of dependencies that takes longest; empty if the graph has a cycle."""
    graph = {name: [need for need in needs if need in run.tasks] for name, needs in dependencies(run).items()}
    total: dict[str, float] = {}
    before: dict[str, str | None] = {}
    try:
        for name in TopologicalSorter(graph).static_order():
            slowest = before[name] = max(graph[name], key=total.__getitem__, default=None)
            total[name] = seconds.get(name, 0.0) + (total[slowest] if slowest else 0.0)
    except CycleError:
        return []
    path = []
    last = max(total, key=total.__getitem__, default=None)
    while last:
        path.append(last)
        last = before[last]
    return path[::-1]
