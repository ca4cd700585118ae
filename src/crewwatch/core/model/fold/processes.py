"""Samples of a run's processes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import LEADER, MAX_KEPT
from crewwatch.core.model.facts import Now
from crewwatch.core.model.fold.tasks import task_named
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Phase
from crewwatch.core.model.task import Task

T = TypeVar("T")
# A tree that uses less CPU than this is idling. One clock tick a second is 1%.
_BUSY_PCT = 5.0


def _sample(run: Run, fact: f.Sample, now: Now) -> None:
    _update_trees(run, fact, now)
    for name in fact.receiving:
        if name in run.tasks:
            run.tasks[name].activity.busy_t = now.t
    leader = run.leader
    if fact.leader_alive is not False:
        leader.gone_t = None
    elif leader.gone_t is None:
        leader.gone_t = now.t
        leader.gone_at = now.wall if leader.alive else run.written_at
    leader.alive = fact.leader_alive


def _update_trees(run: Run, fact: f.Sample, now: Now) -> None:
    processes = run.processes
    elapsed = 0.0 if processes.sampled_t is None else now.t - processes.sampled_t
    processes.sampled_t = now.t
    changed: dict[str, list[f.Proc]] = defaultdict(list)
    gone: dict[str, list[int]] = defaultdict(list)
    for pid in fact.gone:
        if pid in processes.owners:
            gone[processes.owners.pop(pid)].append(pid)
    for proc in fact.changed:
        if proc.task == LEADER or task_named(run, proc.task):
            processes.owners[proc.pid] = proc.task
            changed[proc.task].append(proc)
            if not proc.zombie:
                processes.ended.pop(proc.pid, None)
                processes.stops.pop(proc.pid, None)
    for owner in {*processes.owners.values(), *gone}:
        tree = run.tree_of(owner)
        tree.update(changed.get(owner, []), gone.get(owner, []), now.t, elapsed)
        processes.sampled = True
        if owner != LEADER and _is_at_work(run.tasks[owner], lost_a_process=owner in gone):
            run.tasks[owner].activity.busy_t = now.t
        if owner != LEADER and tree.cpu_pct >= _BUSY_PCT:
            _credit_subagents(run, run.tasks[owner], now)


def _credit_subagents(run: Run, parent: Task, now: Now) -> None:
    """A subagent has no processes of its own: its commands run in its parent's tree."""
    for name in parent.delegates:
        task = run.tasks[name]
        if task.dispatch.in_process and task.phase is Phase.TOOL:
            task.activity.busy_t = now.t


def _is_at_work(task: Task, *, lost_a_process: bool) -> bool:
    if task.tree.cpu_pct >= _BUSY_PCT:
        return task.phase in {Phase.TOOL, Phase.WORKING} or task.activity.lingering
    # Where there is no log, the end of a command is the only sign that a tool call has returned.
    return lost_a_process and task.phase is Phase.WORKING


def _nested(run: Run, fact: f.Nested, _: Now) -> None:
    run.spawns.nested = run.spawns.nested or fact


def _started_by(run: Run, fact: f.StartedBy, _: Now) -> None:
    run.spawns.started_by = fact


def _booted(run: Run, fact: f.Booted, _: Now) -> None:
    run.processes.boot = fact.boot


def _located(run: Run, fact: f.Located, _: Now) -> None:
    _keep(run.processes.places, fact.named, fact)


def _in_unit(run: Run, fact: f.InUnit, _: Now) -> None:
    run.processes.unit = fact


def _process_ended(run: Run, fact: f.ProcessEnded, now: Now) -> str | None:
    _keep(run.processes.ended, fact.pid, fact)
    leader = run.current_leader
    if leader and run.processes.outer_pid(leader.pid) == fact.pid and run.leader.alive:
        run.leader.alive = False
        run.leader.gone_t = now.t
        run.leader.gone_at = fact.at
    return fact.owner if fact.owner in run.tasks else None


def _stop_explained(run: Run, fact: f.StopExplained, _: Now) -> None:
    _keep(run.processes.stops, fact.pid, fact)


def _memory_measured(run: Run, fact: f.MemoryMeasured, now: Now) -> None:
    if fact.owner == LEADER or fact.owner in run.tasks:
        run.tree_of(fact.owner).note_measured(fact, now.t)


def _keep(latest: dict[int, T], pid: int, fact: T) -> None:
    latest.pop(pid, None)
    latest[pid] = fact
    if len(latest) > MAX_KEPT:
        del latest[next(iter(latest))]


HANDLERS: dict[type, Callable[[Run, Any, Now], str | None]] = {
    f.Sample: _sample,
    f.Nested: _nested,
    f.StartedBy: _started_by,
    f.Booted: _booted,
    f.Located: _located,
    f.InUnit: _in_unit,
    f.StopExplained: _stop_explained,
    f.ProcessEnded: _process_ended,
    f.MemoryMeasured: _memory_measured,
}
