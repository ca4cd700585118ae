"""`crewwatch status`."""

import argparse
import time

from crewwatch.cli.common import add_fleet, add_json, add_since, host_of, print_json, settings_of, state_of, warn
from crewwatch.cli.fleet import fleet_period, fleet_settings
from crewwatch.core.alerting.messages import FleetStatus, RunView, Status
from crewwatch.core.errors import UsageError
from crewwatch.queries import present


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="add acknowledged alerts, and the runs that finished lately")
    add_since(parser, "how far back findings and finished runs are shown")
    add_fleet(parser, "show every host, from the broker")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    status: Status | FleetStatus
    if settings := fleet_settings(args):
        import asyncio

        if args.all:
            warn("the broker holds no finished runs, so --all adds only acknowledged, resolved and low alerts.")
        status = asyncio.run(present.fleet_status(settings, fleet_period(args), everything=args.all))
    else:
        status = host_of(args).status(args.since, finished=args.all, acknowledged=args.all)
        if args.all:
            status.runs += _past_runs(args, status)
    if args.json:
        print_json(status)
        return
    from crewwatch.reports import status_view, terminal

    wall = time.time()
    width = terminal.console().width
    if isinstance(status, FleetStatus):
        terminal.show(status_view.fleet_view(status, wall, width, with_low=args.all))
    else:
        terminal.show(status_view.host_view(status, state_of(args), wall, width, times=args.all))


def _past_runs(args: argparse.Namespace, status: Status) -> list[RunView]:
    """A mistake in the settings must not hide what the daemon has to say."""
    from crewwatch.history import past_runs

    try:
        settings = settings_of(args)
    except UsageError as error:
        warn(f"runs that the daemon has not seen are left out: {error}")
        return []
    return past_runs.views(settings, state_of(args), args.since, status.runs)
