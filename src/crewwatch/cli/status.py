"""`crewwatch status`."""

import argparse
import asyncio
import time

from crewwatch.cli import present
from crewwatch.cli.common import add_json, add_mqtt, add_since, check_named_settings, print_json, settings_of, state_of
from crewwatch.config import Settings
from crewwatch.core.messages import FleetStatus, Status
from crewwatch.sinks.base import SinkError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="add the runs that finished lately")
    parser.add_argument("--fleet", action="store_true", help="show every host, from the broker")
    add_since(parser, "how far back findings and finished runs are shown")
    add_mqtt(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    status: Status | FleetStatus
    if args.fleet or args.mqtt:
        status = asyncio.run(_fleet(settings_of(args)))
    else:
        check_named_settings(args)
        status = present.host_status(state_of(args), args.since or present.DAY, finished=args.all)
    if args.json:
        print_json(status)
        return
    from crewwatch.reports import status_view, terminal

    wall, width = time.time(), terminal.console().width
    if isinstance(status, FleetStatus):
        terminal.show(status_view.fleet_view(status, wall, status_view.Room(width)))
    else:
        terminal.show(status_view.host_view(status, state_of(args), wall, status_view.Room(width)))


async def _fleet(settings: Settings) -> FleetStatus:
    try:
        async with present.fleet_of(settings) as (fleet, _):
            return fleet.status()
    except SinkError as error:
        raise present.unreachable(error) from None
