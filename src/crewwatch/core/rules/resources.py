"""Is a task's process tree, or the leader, hurting the host?"""

from itertools import pairwise

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.stats import Trail
from crewwatch.core.model.trees import Tree
from crewwatch.core.rules.base import (
    Limits,
    Rule,
    above,
    duration_limit,
    named,
    number_limit,
    owner_name,
    program_name,
    size_limit,
)
from crewwatch.core.rules.breach import UNKNOWN, Breach, Measure, Timing, Verdict
from crewwatch.core.units import duration, size

# If commands finish at least this often, a busy tree is a build or a test suite that is getting on.
_TURNOVER = 120.0
_MEASURING = 5.0


def _rss_high(run: Run, owner: str, tree: Tree, limits: Limits, now: Now) -> Verdict:
    if tree.rss <= limits["limit"]:
        return None
    memory = _memory(tree, now)
    if memory <= limits["limit"]:
        return None
    if run.processes.sampled_t is None:
        return UNKNOWN
    largest = tree.largest()
    return Breach(
        f"{owner_name(owner, 'The leader')} holds {size(memory)} (limit {size(limits['limit'])}); "
        f"the largest process is {named(largest)} at {size(largest.rss)}",
        f"If it should not need that much, `kill {largest.pid}` before the host runs short.",
        Measure(memory, limits["limit"], "bytes"),
        {"pid": largest.pid, "process": program_name(largest.name)},
        lasting_hint="Find out why it needed that much, or raise the limit for this project.",
        timing=_once_measured(tree, limits["after"], now),
    )


def _memory(tree: Tree, now: Now) -> int:
    pss = tree.pss(now.t)
    return pss if pss is not None and tree.is_measured(now.t) else tree.rss


def _once_measured(tree: Tree, hold: float, now: Now) -> Timing:
    """The daemon measures shared memory while a breach is held. The hold is longer until it has."""
    return Timing(hold=hold if tree.is_measured(now.t) else max(hold, _MEASURING))


RSS_HIGH = Rule(
    "rss_high",
    "condition",
    "medium",
    "A task's process tree, or the leader by itself, holds too much memory.",
    {
        "limit": size_limit("4GB", "memory allowed, with shared pages counted once"),
        "after": duration_limit("3s", "for how long"),
    },
    calm=2,
    tree=_rss_high,
)


def _rss_growth(_: Run, owner: str, tree: Tree, limits: Limits, now: Now) -> Verdict:
    growth = limits["growth"]
    window = limits["window"]
    if tree.rss < growth:
        return None
    points = tree.rss_trail.since(now.t - window)
    low = min(point.value for point in points)
    grown = _memory(tree, now) - low
    if grown < growth:
        return None
    # The climb began at the first point after the level was last near its low.
    step = growth / 20
    last_low = max(index for index, point in enumerate(points) if point.value <= low + step / 2)
    began_t = points[min(last_low + 1, len(points) - 1)].t
    if now.t - began_t < window / 3 or not _floor_keeps_rising(tree.rss_trail, began_t, now.t, tree.rss, step):
        return None
    largest = tree.largest()
    return Breach(
        f"{owner_name(owner, 'The leader')} has grown by {size(grown)} in {duration(now.t - began_t)} "
        f"(limit {size(growth)}) and is still growing; the largest process is {named(largest)} at {size(largest.rss)}",
        f"It may be leaking. If it keeps on, `kill {largest.pid}`.",
        Measure(grown, growth, "bytes"),
        {"pid": largest.pid, "process": program_name(largest.name)},
        lasting_hint="Check that program for a leak.",
        timing=_once_measured(tree, 0.0, now),
    )


def _floor_keeps_rising(trail: Trail, start_t: float, end_t: float, level: float, step: float) -> bool:
    """Whether the lowest level rises in each third of the time. One jump, or memory that comes and goes, fails this."""
    third = (end_t - start_t) / 3
    floors = [trail.floor(start_t + index * third, start_t + (index + 1) * third) for index in range(3)]
    return all(later - earlier >= step for earlier, later in pairwise([*floors, level]))


RSS_GROWTH = Rule(
    "rss_growth",
    "condition",
    "medium",
    "A task's or the leader's memory keeps rising, steadily or in steps.",
    {"growth": size_limit("500MB", "growth that counts"), "window": duration_limit("5m", "within this time")},
    calm=60,
    tree=_rss_growth,
)


def _sustained_cpu(run: Run, owner: str, tree: Tree, limits: Limits, now: Now) -> Verdict:
    limit = limits["leader"] if owner == LEADER else limits["limit"]
    if tree.cpu_pct <= limit:
        return None
    busiest = tree.busiest()
    severity = above(tree.cpu_pct, limit, limits["high"])
    hint = f"It may be spinning. If it is not meant to be this busy, `kill {busiest.pid}`."
    lasting_hint = "If it is not meant to be that busy, find out why it was spinning."
    hold_from_t = None
    if owner == LEADER:
        hint = "The run logs nothing meanwhile, so the leader may be spinning. Restart it and resume."
        lasting_hint = hint
        hold_from_t = run.log.last_t
    elif now.t - tree.turnover_t < min(_TURNOVER, limits["after"]):
        hint = "Its commands keep finishing, as in a long build."
        lasting_hint = hint
        severity = "low"
    return Breach(
        f"{owner_name(owner, 'The leader')} has used over {limit:g}% CPU for {duration(limits['after'])}, "
        f"now {tree.cpu_pct:.0f}%; the busiest process is {named(busiest)}",
        hint,
        Measure(tree.cpu_pct, limit, "percent"),
        {"pid": busiest.pid, "process": program_name(busiest.name)},
        severity=severity,
        lasting_hint=lasting_hint,
        timing=Timing(hold=limits["after"], hold_from_t=hold_from_t),
    )


SUSTAINED_CPU = Rule(
    "sustained_cpu",
    "condition",
    "medium",
    "A task stays busy, or a leader does while its run logs nothing. "
    "Low while the task's commands keep finishing, as in a build.",
    {
        "limit": number_limit(150, "percent of a core"),
        "high": number_limit(300, "high above this"),
        "leader": number_limit(50, "percent for a leader"),
        "after": duration_limit("10m", "for how long"),
    },
    calm=5,
    tree=_sustained_cpu,
)

RULES = (RSS_HIGH, RSS_GROWTH, SUSTAINED_CPU)
