"""Has it left processes behind?"""

from collections.abc import Iterable

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Now, Proc
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ENDED
from crewwatch.core.model.task import Task
from crewwatch.core.model.trees import Tree
from crewwatch.core.rules.base import Limits, Rule, duration_limit, named, owner_name, program_name
from crewwatch.core.rules.breach import UNKNOWN, Breach, Identity, Measure, Timing, Verdict
from crewwatch.core.units import plural, size


def _orphan_process(run: Run, owner: str, tree: Tree, limits: Limits, now: Now) -> Verdict:
    if run.shared:
        return None
    outlived = _outlived(run, owner, tree, now)
    procs: Iterable[Proc] = tree.procs.values()
    if not outlived:
        if owner == LEADER or not tree.has_worker:
            return None
        outlived = "earlier attempt"
        procs = _of_earlier_attempts(run, run.tasks[owner])
    left = [proc for proc in procs if not proc.zombie]
    if not left:
        return None
    if run.processes.sampled_t is None:
        return UNKNOWN
    largest = max(left, key=lambda proc: proc.rss)
    rss = sum(proc.rss for proc in left)
    who = "The background leader" if owner == LEADER else f"{plural(len(left), 'process')} of {owner}"
    return Breach(
        f"{who} outlived the {outlived}, holding {size(rss)}; the largest is {named(largest)}",
        f"Nothing will stop {'it' if len(left) == 1 else 'them'} now. If unwanted: `kill {largest.pid}`.",
        Measure(len(left), None, "processes"),
        {"pid": largest.pid, "process": program_name(largest.name), "rss_bytes": rss},
        lasting_hint="Check whether they are still running. If they are unwanted, have the task stop what it starts.",
        identity=Identity(spans_lives=True),
        timing=Timing(hold=limits["after"]),
    )


def _outlived(run: Run, owner: str, tree: Tree, now: Now) -> str | None:
    """What the whole tree should have ended with, if that is gone."""
    # A report judges old samples against the final status, so the time of the end counts too.
    run_ended = run.over and (run.reading.vanished_t is not None or now.wall >= run.info.at)
    if owner == LEADER:
        # A leader in the foreground is a person's own session, which may well go on.
        return "run" if run_ended and any(map(run.is_background_leader, tree.procs)) else None
    if not tree.has_worker:
        return "worker" if tree.had_worker or run.tasks[owner].status in TASK_ENDED else None
    if run_ended:
        return "run"
    return None if run.leader.gone_t is None else "leader"


def _of_earlier_attempts(run: Run, task: Task) -> Iterable[Proc]:
    procs = task.tree.procs
    worker = task.worker
    if worker is None:
        return ()
    if worker.life < run.life and not task.opaque:
        return procs.values()
    current = procs.get(run.processes.outer_pid(worker.pid))
    if current is None or len(task.workers) < 2:
        return ()
    return [proc for proc in procs.values() if proc.start < current.start]


ORPHAN_PROCESS = Rule(
    "orphan_process",
    "condition",
    "medium",
    "A task's process outlives its worker, or a worker or background leader outlives its leader or run.",
    {"after": duration_limit("10s", "by how long")},
    tree=_orphan_process,
)


def _proc_zombie(_: Run, owner: str, tree: Tree, limits: Limits, __: Now) -> Verdict:
    if not tree.zombies:
        return None
    zombie = tree.zombies[0]
    return Breach(
        f"{named(zombie)} of {owner_name(owner)} has ended, and its parent has not collected it",
        f"Its parent (pid {zombie.ppid}) may be stuck.",
        Measure(len(tree.zombies), None, "processes"),
        report_shows="lists the processes",
        identity=Identity(key=str(zombie.pid)),
        timing=Timing(hold=limits["after"]),
    )


PROC_ZOMBIE = Rule(
    "proc_zombie",
    "condition",
    "low",
    "A process has ended, and its parent has not reaped it.",
    {"after": duration_limit("30s", "for how long")},
    tree=_proc_zombie,
)

RULES = (ORPHAN_PROCESS, PROC_ZOMBIE)
