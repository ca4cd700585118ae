"""Finding the alerts that `crewwatch ack` names, and acknowledging them."""

import re
import time
from collections.abc import Callable

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.queries import present, respond
from crewwatch.queries.host import HostRecords, acknowledge_every, why_left
from crewwatch.queries.respond import AlertFilter


def on_host(host: HostRecords, prefixes: list[str], among: AlertFilter, warn: Callable[[str], None]) -> list[Message]:
    """With no prefixes, every active alert that the filter matches. If one prefix is wrong, nothing is acknowledged."""
    active = host.status(acknowledged=bool(prefixes)).alerts
    if not prefixes:
        matching = list(filter(among.matches, active))
        acked = host.acknowledge(matching) if matching else []
        if problem := why_left(matching, acked):
            warn(problem)
        return acked
    stored = host.alerts(time.time())
    never_announced = {alert.message.id for alert in stored if alert.told is None}
    known = [*(alert.message for alert in stored), *active]
    chosen = {}
    for prefix in prefixes:
        alert = respond.by_prefix(known, prefix)
        if alert is None:
            raise UsageError(f"No alert on this host has the id {prefix}. For another host's, add --fleet.")
        if alert.id in never_announced:
            raise UsageError(f"The alert {prefix} is muted, so there is nothing to acknowledge.")
        chosen[alert.id] = alert
    return acknowledge_every(host, list(chosen.values()))


async def in_fleet(
    settings: Settings, prefixes: list[str], warn: Callable[[str], None], among: AlertFilter
) -> tuple[list[Message], list[str]]:
    """Returns what is now acknowledged, and why anything else is not."""
    from crewwatch.fleet import remote

    fleet = await present.fleet_status(settings, everything=True)
    present.warn_if_incomplete(fleet, warn)
    listed = [alert for host in fleet.hosts for alert in host.alerts]
    found = {prefix: respond.by_prefix(listed, prefix) for prefix in prefixes}
    # The view lacks alerts if the broker retains none, or does not let a subscriber publish its own.
    unlisted = [prefix for prefix, alert in found.items() if alert is None]
    for prefix in unlisted:
        if not re.fullmatch(r"[0-9a-f]{4,16}", prefix):
            raise UsageError(f"No alert has the id {prefix}. `crewwatch alerts --fleet` lists them.")
    chosen = list({alert.id: alert for alert in found.values() if alert}.values())
    if not prefixes:
        chosen = [alert for alert in listed if alert.needs_attention and among.matches(alert)]
    for alert in chosen:
        if alert.state == "resolved":
            warn(f"{alert.short_id} has resolved, so it needs no acknowledgement.")
    wanted = [alert for alert in chosen if alert.state == "firing" and not alert.acked_at]
    acked = [alert for alert in chosen if alert.acked_at]
    everything = not prefixes and not any(among)
    if not everything and not wanted and not unlisted:
        return acked, []
    answers = await remote.acknowledge(settings, wanted, prefixes=unlisted, everything=everything)
    return acked + answers.acked, answers.problems + remote.shortfalls(answers, wanted, unlisted)
