"""`crewwatch status`."""

import argparse
import asyncio
import time

from crewwatch.cli import present
from crewwatch.cli.common import add_json, add_mqtt, add_since, print_json, settings_of, state_of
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
    settings = settings_of(args)
    status: Status | FleetStatus
    if args.fleet:
        status = asyncio.run(_fleet(settings))
    else:
        status = present.host_status(state_of(args), args.since or present.DAY, finished=args.all)
    if args.json:
        print_json(status)
        return
    from crewwatch.reports import terminal

    wall, width = time.time(), terminal.console().width
    if isinstance(status, FleetStatus):
        terminal.show(terminal.fleet_view(status, wall, width))
    else:
        terminal.show(terminal.host_view(status, wall, width))


async def _fleet(settings: Settings) -> FleetStatus:
    try:
        async with present.fleet_of(settings) as (fleet, _):
            return fleet.status()
    except SinkError as error:
        raise present.unreachable(error) from None
