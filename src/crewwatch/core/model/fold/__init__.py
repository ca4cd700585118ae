"""The fold: one fact at a time into a run's state, in constant work.

Each file's facts arrive in order, but the files of a run may be read in any order. So statuses
come from the status files and history from the logs. Where two files tell of the same thing,
their own timestamps decide which came first.
"""

from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now
from crewwatch.core.model.fold import processes, records, runs, tasks
from crewwatch.core.model.run import Run

_RUN_HANDLERS = runs.HANDLERS | processes.HANDLERS


def fold(run: Run, fact: f.Fact, now: Now) -> str:
    """Apply a fact. Returns the id of the task that it is about, if any."""
    kind = type(fact)
    handler = records.HANDLERS.get(kind)
    # Nearly all facts are a worker's records, which cannot make a task fail.
    if handler is None:
        run.lives.first_failure_at.clear()
        handler = tasks.HANDLERS.get(kind)
        if handler is None:
            return _RUN_HANDLERS[kind](run, fact, now) or ""
    name: str = fact.task  # type: ignore[union-attr]
    task = run.tasks.get(name) or tasks.task_named(run, name)
    if task is None:
        return ""
    handler(run, task, fact, now)
    return name
