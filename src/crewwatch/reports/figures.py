"""The words and figures that `status`, `top` and `show` all use for runs and tasks."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from crewwatch.core.alerting.messages import RunView, TaskView
from crewwatch.core.model.statuses import RUN_ACTIVE, TASK_ENDED, CostBasis
from crewwatch.core.model.turn_endings import RunOutcome
from crewwatch.core.units import at_least, compact, duration, epoch, size

_HALF_A_DAY = 12 * 3600


class Cells(NamedTuple):
    """The figures in a row of `status` or `top`. What is not known is empty."""

    silent: str = ""
    cpu: str = ""
    memory: str = ""
    tokens: str = ""
    cost: str = ""


def cells(spender: RunView | TaskView, tasks: Sequence[TaskView], silent_s: float | None) -> Cells:
    """CPU and memory are the sums over `tasks`."""
    cpu = cpu_of(tasks)
    held = memory_of(tasks)
    return Cells(
        silent="" if silent_s is None else duration(int(silent_s)),
        cpu="" if cpu is None else f"{cpu:.0f}%",
        memory="" if held is None else size(held),
        tokens=tokens(spender),
        cost=cost(spender),
    )


def clock(moment: str, wall: float) -> str:
    """Local time, with the date unless it is recent."""
    at = datetime.fromtimestamp(epoch(moment) or 0, UTC).astimezone()
    return f"{at:%H:%M:%S}" if wall - at.timestamp() < _HALF_A_DAY else f"{at:%b %d %H:%M}"


def has_dead_leader(run: RunView) -> bool:
    return run.leader_alive is False and run.status in RUN_ACTIVE


def run_state(run: RunView) -> str:
    """Its status, and its outcome once it has one."""
    if has_dead_leader(run):
        return f"{run.status}, leader dead"
    if run.outcome == run.status:
        return f"{run.status} ({run.reason})"
    if run.outcome in (None, RunOutcome.DONE):
        return f"{run.status}, done" if run.outcome else run.status
    return f"{run.status}, {run.outcome} ({run.reason})"


def doing(task: TaskView) -> str:
    if task.status in TASK_ENDED:
        return task.status
    return f"tool {task.tool}" if task.tool else task.phase


def memory(task: TaskView) -> int | None:
    """With shared pages counted once, where that was measured."""
    return task.pss_bytes or task.rss_bytes


def cpu_of(tasks: Sequence[TaskView]) -> float | None:
    known = [task.cpu_pct for task in tasks if task.cpu_pct is not None]
    return sum(known) if known else None


def memory_of(tasks: Sequence[TaskView]) -> int | None:
    known = [amount for amount in map(memory, tasks) if amount is not None]
    return sum(known) if known else None


def tokens(view: RunView | TaskView) -> str:
    counts = view.tokens
    total = counts.input + counts.output + counts.cache_read + counts.cache_write
    if view.lower_bounds and not total:
        return "?"
    return at_least(compact(total), is_lower_bound=view.lower_bounds)


def cost(view: RunView | TaskView) -> str:
    if view.cost is None:
        return "?"
    about = "~" if view.cost_basis == CostBasis.ESTIMATED else ""
    return at_least(f"{about}${view.cost:.2f}", is_lower_bound=view.lower_bounds)


def cost_of_all(runs: Sequence[RunView]) -> str:
    dollars = sum(run.cost or 0 for run in runs)
    incomplete = any(run.lower_bounds or run.cost is None for run in runs)
    if incomplete and not dollars:
        return "?"
    about = "~" if any(run.cost_basis == CostBasis.ESTIMATED for run in runs) else ""
    return at_least(f"{about}${dollars:.2f}", is_lower_bound=incomplete)
