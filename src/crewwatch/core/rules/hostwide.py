"""Rules about the host, all runs together, and what crewwatch itself can see."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from crewwatch.core.model.facts import Now, Pool
from crewwatch.core.model.host import Host, TaskFailure
from crewwatch.core.model.run import Run
from crewwatch.core.model.stats import Trail
from crewwatch.core.patterns import diagnose
from crewwatch.core.rules.base import (
    Limits,
    Rule,
    duration_limit,
    named,
    number_limit,
    owner_name,
    program_name,
    size_limit,
)
from crewwatch.core.rules.breach import UNKNOWN, About, Breach, Identity, Label, Measure, Timing, Verdict
from crewwatch.core.units import duration, money, plural, size

# A trend is measured over two spans of this length. Both must fall, so that one burst is no trend.
_TREND_SPAN = 10.0
_LONGEST_PROOF = 300.0
_LITTLE = 2e9  # bytes
# After a task fails for lack of space, its disk counts as full for this long.
_NO_SPACE_LASTS = 300.0
_BLIND_HOLD = 2.0
# Spending that hovers about its limit is one alert, which lasts until it falls to this share of the limit.
_STILL_FAST = 0.75


class _Culprit(NamedTuple):
    words: str
    about: About | None = None


def _time_left(pool: Pool, trail: Trail, within: float, now: Now) -> float | None:
    """How long until nothing is left, if that is under `within` and a reason to act.

    An install, or several runs starting together, falls as fast as a leak and then stops. So a trend counts
    only once it has lasted for a third of `within`, or only that much time or little space is left.
    """
    early = trail.at(now.t - 2 * _TREND_SPAN)
    middle = trail.at(now.t - _TREND_SPAN)
    if early is None or middle is None:
        return None
    rate = min(early - middle, middle - pool.free) / _TREND_SPAN
    if rate <= 0 or pool.free / rate >= within:
        return None
    left = pool.free / rate
    is_little = left < within / 3 or pool.free < min(pool.total / 10, _LITTLE)
    return left if is_little or _has_lasted(trail, min(within / 3, _LONGEST_PROOF), rate, now) else None


def _has_lasted(trail: Trail, seconds: float, rate: float, now: Now) -> bool:
    """Whether the level fell in each third of that time, by at least half of what the rate now gives."""
    third = seconds / 3
    levels = [trail.at(now.t - thirds * third) for thirds in (3, 2, 1, 0)]
    return all(
        earlier is not None and later is not None and earlier - later >= rate * third / 2
        for earlier, later in pairwise(levels)
    )


def _disk_exhaustion(host: Host, limits: Limits, now: Now) -> Verdict:
    breaches: dict[str, Breach] = {}
    for pool in host.sample.disks if host.sample else ():
        shortage = _short_of_space(pool, host, limits, now) or _short_of_inodes(pool, host, limits, now)
        if shortage is None:
            continue
        state, measure = shortage
        culprit = _writer_to(pool, host)
        summary = f"The file system at {pool.name} {state}{culprit.words}"
        breaches[pool.name] = _full_disk(pool.name, summary, measure, culprit.about)
    for root, failure in host.no_space.items():
        mount = host.mount_of(root)
        if now.t - failure.t < _NO_SPACE_LASTS and mount not in breaches:
            summary = f"{failure.task} failed because the disk or quota at {mount} is full"
            breaches[mount] = _full_disk(mount, summary, about=About(failure.key, failure.run, failure.task))
    if not breaches and host.sample is None:
        return UNKNOWN
    return list(breaches.values())


def _short_of_space(pool: Pool, host: Host, limits: Limits, now: Now) -> tuple[str, Measure] | None:
    # A file system that holds no run, such as /dev/shm, may be small by design.
    least = limits["free"] if pool.roots else min(limits["free"], pool.total / 10)
    if pool.free < least:
        return f"has {size(pool.free)} free (limit {size(least)})", Measure(pool.free, least, "bytes")
    left = _time_left(pool, host.disk_trails[pool.name], limits["within"], now)
    if left is None:
        return None
    state = f"will be full in about {duration(left)} ({size(pool.free)} free)"
    return state, Measure(left, limits["within"], "seconds")


def _short_of_inodes(pool: Pool, host: Host, limits: Limits, now: Now) -> tuple[str, Measure] | None:
    """With no inode left no file can be made, however many bytes are free."""
    inodes = pool.inodes
    if inodes is None:
        return None
    least = min(limits["inodes"], inodes.total / 10)
    if inodes.free < least:
        state = f"has inodes for {plural(inodes.free, 'more file')} (limit {least:,.0f})"
        return state, Measure(inodes.free, least, "inodes")
    left = _time_left(inodes, host.inode_trails[pool.name], limits["within"], now)
    if left is None:
        return None
    state = f"will run out of inodes in about {duration(left)} ({inodes.free:,} free)"
    return state, Measure(left, limits["within"], "seconds")


def _writer_to(pool: Pool, host: Host) -> _Culprit:
    writer = pool.writer
    if writer is None:
        return _Culprit("")
    words = (
        f"; {owner_name(writer.owner)} has lately written there, with {program_name(writer.process)} (pid {writer.pid})"
    )
    run = next((run for run in host.runs.values() if run.name == writer.run), None)
    return _Culprit(words, About(run.key, run.name, writer.owner or None) if run else None)


def _full_disk(mount: str, summary: str, measure: Measure | None = None, about: About | None = None) -> Breach:
    hint = "Delete some files there now. On a full disk workers hang or fail, and their logs stop."
    return Breach(summary, hint, measure, about=about, labels={Label.MOUNT: mount}, identity=Identity(key=mount))


DISK_EXHAUSTION = Rule(
    "disk_exhaustion",
    "condition",
    "high",
    "A file system that a live run is on, needs or writes to is nearly out of space or inodes, or is filling fast; "
    "or a task failed for lack of space.",
    {
        "free": size_limit("200MB", "fires below this much free space"),
        "inodes": number_limit(1000, "fires below this many free inodes"),
        "within": duration_limit("3m", "time until full, at the recent rate"),
    },
    calm=20,
    host=_disk_exhaustion,
)


def _memory_exhaustion(host: Host, limits: Limits, now: Now) -> Verdict:
    if host.sample is None:
        return UNKNOWN
    soonest: Pool | None = None
    soonest_left = limits["within"]
    for pool in host.sample.memory:
        left = _time_left(pool, host.memory_trails[pool.name], limits["within"], now)
        if left is not None and left < soonest_left:
            soonest = pool
            soonest_left = left
    if soonest is None:
        return None
    culprit = _fastest_growing(host, now)
    return Breach(
        f"{soonest.name} will run out of memory in about {duration(soonest_left)}, "
        f"with {size(soonest.free)} left; {culprit.words}",
        "Stop the process that is growing, or the OOM killer will choose one for you.",
        Measure(soonest_left, limits["within"], "seconds"),
        {"free_bytes": soonest.free},
        about=culprit.about,
        variety="host" if soonest is host.sample.memory[0] else "cgroup",
    )


def _fastest_growing(host: Host, now: Now) -> _Culprit:
    culprit = _Culprit("no agent is growing, so look at other programs")
    most = 0.0
    for run in host.runs.values():
        for owner in sorted(set(run.processes.owners.values())):
            tree = run.tree_of(owner)
            grown = tree.rss - (tree.rss_trail.at(now.t - 2 * _TREND_SPAN) or 0)
            if grown > most:
                most = grown
                largest = tree.largest()
                words = f"{owner_name(owner)} is growing fastest, with {named(largest)} at {size(largest.rss)}"
                culprit = _Culprit(words, About(run.key, run.name, owner or None))
    return culprit


MEMORY_EXHAUSTION = Rule(
    "memory_exhaustion",
    "condition",
    "high",
    "At the recent rate the host or the agents' cgroup will run out of memory. Names the fastest-growing task.",
    {"within": duration_limit("3m", "time left")},
    varieties=("host", "cgroup"),
    calm=20,
    host=_memory_exhaustion,
)


def _host_blind(host: Host, _: Limits, now: Now) -> Verdict:
    if not host.blind and now.t - host.started.t < _BLIND_HOLD:
        return UNKNOWN
    return [_blind_spot(f"{where}: {reason}", key=where) for where, reason in host.blind.items()]


def _run_blind(run: Run, _: Limits, __: Now) -> Verdict:
    blind = run.reading.blind
    if not blind:
        return None
    where = min(blind)
    more = f" (and {len(blind) - 1} more)" if len(blind) > 1 else ""
    return _blind_spot(f"{where}: {blind[where]}{more}")


def _blind_spot(what: str, key: str = "") -> Breach:
    return Breach(
        f"crewwatch has a blind spot at {what}",
        "Trouble there would go unreported. `crewwatch doctor` says how to fix it.",
        identity=Identity(key=key, spans_lives=True),
        timing=Timing(hold=_BLIND_HOLD),
    )


MONITOR_BLIND = Rule(
    "monitor_blind",
    "condition",
    "medium",
    "crewwatch cannot read a root, run or database, does not know its format, or cannot write its store.",
    host=_host_blind,
    run=_run_blind,
)


def _spend_rate(host: Host, limits: Limits, now: Now) -> Verdict:
    window = limits["window"]
    spent = sum(cost for t, cost in host.spending.items() if t > now.t - window)
    hourly = spent * 3600 / max(window, 1.0)
    is_page = hourly > limits["per_hour"]
    limit = limits["per_hour"] if is_page else min(limits["warn"], limits["per_hour"])
    if hourly <= limit:
        # A daemon that has just started has not seen a whole window, so it cannot say that all is well.
        is_new = now.t - host.started.t < window
        return UNKNOWN if is_new or hourly > _STILL_FAST * limit else None
    top = max(host.runs.values(), key=lambda run: run.usage.cost, default=None)
    most = f"; {top.name} has cost the most" if top else ""
    return Breach(
        f"Agents spent {money(spent)} in {duration(window)}, which is {money(hourly)} an hour "
        f"(limit {money(limit)}){most}",
        "`crewwatch top` shows the cost of each task. Cancel what should not be running.",
        Measure(hourly, limit, "dollars per hour"),
        severity="high" if is_page else "medium",
    )


SPEND_RATE = Rule(
    "spend_rate",
    "condition",
    "high",
    "All runs on the host together spend too fast. Resolves at three quarters of the lower limit.",
    {
        "per_hour": number_limit(500, "dollars an hour"),
        "warn": number_limit(200, "medium above this, if it is lower"),
        "window": duration_limit("10m", "measured over; at most 2h"),
    },
    calm=300,
    host=_spend_rate,
)


def _repeated_error(host: Host, limits: Limits, now: Now) -> Verdict:
    window = limits["window"]
    recent: dict[str, list[TaskFailure]] = defaultdict(list)
    for failure in host.failures:
        if now.t - failure.t <= window:
            recent[failure.signature].append(failure)
    breaches = []
    for signature, failures in recent.items():
        count = len({(failure.key, failure.task) for failure in failures})
        if count >= limits["tasks"]:
            mounts = {host.mount_of(failure.key.root) for failure in failures}
            breaches.append(
                Breach(
                    f"{count} tasks failed within {duration(window)} with one error",
                    "The cause is probably outside the tasks: a provider, a key, an upgrade or the host.",
                    Measure(count, limits["tasks"], "tasks"),
                    error=failures[-1].error,
                    diagnosis=diagnose(failures[-1].error, failures[-1].cause),
                    labels={Label.MOUNT: mounts.pop()} if len(mounts) == 1 else {},
                    identity=Identity(key=signature),
                )
            )
    return breaches


REPEATED_ERROR = Rule(
    "repeated_error",
    "finding",
    "medium",
    "Several tasks or runs fail with the same error, apart from numbers and ids.",
    {"tasks": number_limit(3, "fires at this many tasks"), "window": duration_limit("10m", "within this time")},
    host=_repeated_error,
)

RULES = (DISK_EXHAUSTION, MEMORY_EXHAUSTION, MONITOR_BLIND, SPEND_RATE, REPEATED_ERROR)
