"""`crewwatch ack`."""

import argparse
import asyncio
import time

from crewwatch.cli.common import add_fleet, add_json, host_of, print_json, warn
from crewwatch.cli.filters import check_filters
from crewwatch.cli.fleet import fleet_settings
from crewwatch.core.errors import UsageError
from crewwatch.core.units import plural
from crewwatch.queries import acks
from crewwatch.queries.respond import AlertFilter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="an alert's id, or the start of it")
    parser.add_argument("--all", action="store_true", help="every active alert")
    parser.add_argument("--job", metavar="NAME", help="every active alert of this job")
    parser.add_argument("--project", metavar="NAME", help="every active alert of this project")
    parser.add_argument("--rule", help="every active alert of this rule")
    add_fleet(parser, "acknowledge on whichever host it is, through the broker")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    check_filters({"--rule": args.rule, "--project": args.project, "--job": args.job})
    wanted = AlertFilter(args.rule, args.project, args.job)
    if bool(args.ids) == (args.all or any(wanted)):
        raise UsageError(
            "Give either the ids of alerts, or --all, or any of --job, --project and --rule. "
            "`crewwatch alerts` lists them."
        )
    if not all(prefix.strip() for prefix in args.ids):
        raise UsageError("An id is empty.")
    problems: list[str] = []
    if settings := fleet_settings(args):
        acked, problems = asyncio.run(acks.in_fleet(settings, args.ids, warn, wanted))
    else:
        acked = acks.on_host(host_of(args), args.ids, wanted, warn)
    if args.json:
        print_json(acked)
    elif acked:
        from crewwatch.reports import terminal

        lines = terminal.alert_lines([(alert, None) for alert in acked], time.time(), hosts=True)
        terminal.show([f"Acknowledged {plural(len(acked), 'alert')}.", lines])
    elif not problems:
        print("No active alerts match." if any(wanted) else "No active alerts.")
    for problem in problems:
        warn(problem)
    return 1 if problems else 0
