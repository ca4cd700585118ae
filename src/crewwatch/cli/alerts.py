"""`crewwatch alerts`."""

import argparse
import asyncio
import time
from typing import NamedTuple

import msgspec

from crewwatch.cli.common import add_fleet, add_json, add_since, host_of, print_json, warn
from crewwatch.cli.filters import check_filters
from crewwatch.cli.fleet import fleet_period, fleet_settings
from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.queries import present
from crewwatch.queries.respond import AlertFilter


class _ListedAlert(NamedTuple):
    message: Message
    muted_by: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="add acknowledged, resolved, muted and low alerts")
    add_since(parser, "how far back to look; firing conditions are always listed")
    parser.add_argument("--rule", help="only this rule")
    parser.add_argument("--run", dest="run_id", metavar="ID", help="only runs whose id contains this")
    parser.add_argument("--project", metavar="NAME", help="only this project")
    parser.add_argument("--job", metavar="NAME", help="only this job")
    add_fleet(parser, "list every host's, from the broker")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    filters = {"--rule": args.rule, "--run": args.run_id, "--project": args.project, "--job": args.job}
    check_filters(filters)
    settings = fleet_settings(args)
    everything = _of_fleet(args, settings) if settings else _of_host(args)
    wanted = AlertFilter(args.rule, args.project, args.job, args.run_id)
    listed = [each for each in everything if wanted.matches(each.message)]
    if args.json:
        print_json([msgspec.to_builtins(message) | _more_fields(message, muted_by) for message, muted_by in listed])
    elif listed:
        from crewwatch.reports import terminal

        rules = {message.id: message.rule for message, _ in everything}
        pairs = [(message, rules.get(muted_by, muted_by) if muted_by else None) for message, muted_by in listed]
        terminal.show([terminal.alert_lines(pairs, time.time(), hosts=True, hints=True)])
    else:
        nothing = "No alerts" if args.all else "No active alerts"
        print(f"{nothing} match." if any(filters.values()) else f"{nothing}.")


def _of_host(args: argparse.Namespace) -> list[_ListedAlert]:
    host = host_of(args)
    alerts = host.alerts(args.since)
    host.warn_if_down(warn, "this list may be out of date")
    return [_ListedAlert(alert.message, alert.muted_by) for alert in alerts if args.all or alert.is_active]


def _of_fleet(args: argparse.Namespace, settings: Settings) -> list[_ListedAlert]:
    fleet = asyncio.run(present.fleet_status(settings, fleet_period(args), everything=args.all))
    present.warn_if_incomplete(fleet, warn)
    if offline := [host.host for host in fleet.hosts if host.stale]:
        warn(f"these hosts are offline, so their alerts may be out of date: {', '.join(offline)}")
    alerts = sorted((alert for host in fleet.hosts for alert in host.alerts), key=lambda alert: alert.at)
    return [_ListedAlert(alert) for alert in alerts if args.all or alert.needs_attention]


def _more_fields(message: Message, muted_by: str | None) -> dict[str, str | None]:
    return {"muted_by": muted_by, "short_id": message.short_id}
