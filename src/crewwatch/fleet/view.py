"""The fleet as its retained topics show it, for commands with `--fleet`."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.messages import FleetStatus, HostView, JobView, Message
from crewwatch.core.days import day_of
from crewwatch.core.errors import UsageError
from crewwatch.core.units import iso, plural
from crewwatch.delivery.base import RECENT_FOR, OutputError
from crewwatch.fleet.mirror import FleetMirror, RetainedHost, mirrored
from crewwatch.fleet.topics import EVERY_HOST, PAST_ALERTS, TopicKind
from crewwatch.usage.totals import Period, Totals, totals_of

_SHOWN_KINDS = (TopicKind.ACTIVE, TopicKind.RUNS, TopicKind.SILENCES, TopicKind.SUBSCRIBERS, *PAST_ALERTS)


def followed(settings: Mqtt) -> contextlib.AbstractAsyncContextManager[tuple[FleetMirror, asyncio.Task[None]]]:
    """A mirror of all that `status` needs. See `mirrored`."""
    return mirrored(settings, _SHOWN_KINDS)


def status(mirror: FleetMirror, since: float = RECENT_FOR, *, everything: bool = False) -> FleetStatus:
    """Findings are shown for `since` seconds. `everything` adds low ones, and what is acknowledged or resolved."""
    wall = time.time()
    earliest = iso(max(0.0, wall - since))
    now = iso(wall)
    # Only subscribers may write under this name. A report under a host's own name could pose as another host.
    reports = [each for each in mirror.hosts.get(EVERY_HOST, RetainedHost()).reports.values() if each.is_current(wall)]
    reported = defaultdict(list)
    for report in reports:
        for alert in report.alerts:
            reported[alert.host].append(alert)
    hosts = []
    for name in sorted({*mirror.hosts, *reported}):
        host = mirror.hosts.get(name) or RetainedHost()
        alerts = _listed([*host.alerts.values(), *reported[name]], earliest, everything=everything)
        # A host that has been retired leaves nothing but its resolved `host_offline`.
        if host.online is None and not (host.runs or host.alerts or any(each.state == "firing" for each in alerts)):
            continue
        # A machine with only a subscriber has no status.
        online = any(report.host == name for report in reports) if host.online is None else host.online
        runs = [host.runs[item] for item in sorted(host.runs)]
        silences = [silence for silence in host.silences.values() if silence.until > now]
        hosts.append(HostView(host=name, online=online, stale=not online, alerts=alerts, runs=runs, silences=silences))
    return FleetStatus(hosts=hosts, incomplete=mirror.replay_problem() or _gap(mirror) or mirror.reading_problem())


def _listed(alerts: list[Message], since: str, *, everything: bool) -> list[Message]:
    """An alert is on two topics for a moment, while it moves from one to the other."""
    oldest_first = sorted(alerts, key=lambda alert: (alert.revision, bool(alert.acked_at)))
    newest = {alert.id: alert for alert in oldest_first}
    listed = []
    for alert in newest.values():
        is_firing_condition = alert.kind == "condition" and alert.state == "firing"
        if alert.at < since and not is_firing_condition:
            continue
        if everything or alert.needs_attention or (is_firing_condition and not alert.acked_at):
            listed.append(alert)
    return sorted(listed, key=lambda alert: alert.at)


def _gap(mirror: FleetMirror) -> str | None:
    """A sign that hosts, runs or alerts are missing."""
    if mirror.missed_at_first:
        missed = plural(mirror.missed_at_first, "retained message")
        return f"the broker left out {missed} at first, and may have left out more"
    if unknown := sum(host.online is None and bool(host.runs or host.alerts) for host in mirror.hosts.values()):
        return f"the broker sent no status for {plural(unknown, 'host')}"
    return None


async def fleet_usage(settings: Mqtt, period: Period, by: Sequence[str]) -> Totals:
    """Each host has its own days and prices. Raises UsageError."""
    hosts, doubts = await _hosts_with(settings, [TopicKind.USAGE])
    if silent := [name for name, host in hosts if host.online is not None and not host.days]:
        doubts.append(f"no usage is published by {', '.join(silent)}: it has had none, or has only just started.")
    if blind := [name for name, host in hosts if host.days and host.days[max(host.days)].incomplete]:
        doubts.append(f"some runs cannot be read on {', '.join(blind)}: `crewwatch doctor` there says which.")
    rows = [
        replace(row, host=name, day=day)
        for name, host in hosts
        for day in sorted(host.days)
        for row in host.days[day].rows
    ]
    first = earlier = ""
    if not period.is_endless:
        first = day_of(period.start)
        earlier = day_of(period.earlier)
    now = [row for row in rows if row.day >= first]
    return totals_of(now, (row for row in rows if earlier <= row.day < first), by, doubts)


async def fleet_jobs(settings: Mqtt) -> tuple[list[JobView], list[str]]:
    """Every host's jobs with their alerts, and why some may be missing or stale. Raises UsageError."""
    hosts, doubts = await _hosts_with(settings, [TopicKind.JOBS, TopicKind.ACTIVE, *PAST_ALERTS])
    if offline := [name for name, host in hosts if host.jobs and not host.online]:
        doubts.append(f"the jobs of {', '.join(offline)} are as last published, since it is offline.")
    jobs = []
    for _name, host in hosts:
        alerts = [alert for alert in _listed(list(host.alerts.values()), "", everything=True) if alert.is_loud]
        jobs += [replace(job, alerts=[each for each in alerts if _is_about(each, job)]) for job in host.jobs.values()]
    return jobs, doubts


def _is_about(alert: Message, job: JobView) -> bool:
    """Jobs that nobody declared may share a name."""
    is_namesakes = alert.source not in {None, job.source} or alert.user not in {None, job.user}
    return alert.job == job.job and (job.declared or not is_namesakes)


async def _hosts_with(settings: Mqtt, kinds: Sequence[TopicKind]) -> tuple[list[tuple[str, RetainedHost]], list[str]]:
    """The hosts by name, with their topics of these kinds, and why some may be missing."""
    try:
        async with mirrored(settings, kinds) as (mirror, _):
            hosts = sorted(mirror.hosts.items())
    except OutputError as error:
        raise unreachable(error) from None
    return hosts, [f"{problem}." for problem in (mirror.replay_problem(), mirror.reading_problem()) if problem]


def unreachable(error: OutputError) -> UsageError:
    return UsageError(f"The fleet cannot be read: {error}.")
