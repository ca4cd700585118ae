"""`crewwatch top`."""

import argparse
import os
import sys
from functools import partial

from crewwatch.cli import status
from crewwatch.cli.common import (
    add_fleet,
    add_json,
    duration_option,
    settings_of,
    state_of,
    system_daemon_of,
    warn_if_given,
)
from crewwatch.cli.fleet import fleet_settings
from crewwatch.queries.present import DAY

_SHORTEST_INTERVAL = 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interval", metavar="TIME", type=duration_option, help="time between refreshes (default: 1s)")
    add_fleet(parser, "show every host, from the broker")
    add_json(parser)
    parser.set_defaults(all=False, since=DAY)


def run(args: argparse.Namespace) -> int | None:
    """Without a terminal there is nothing to refresh, so it prints once."""
    if args.json or not sys.stdout.isatty():
        warn_if_given("--interval", args.interval, "with --json, or with no terminal, it prints once")
        status.run(args)
        return None
    from crewwatch.queries.host import LocalHost
    from crewwatch.top.app import Top
    from crewwatch.top.feeds import FleetFeed, HostFeed, PictureFeed

    feed: PictureFeed
    if settings := fleet_settings(args):
        feed = FleetFeed(state_of(args), settings)
    else:
        feed = HostFeed(system_daemon_of(args) or LocalHost(state_of(args)), partial(settings_of, args))
    if not os.isatty(0):
        # Textual would spin on an input that has ended, so it gets a pipe that stays open and silent.
        silent_input, _ = os.pipe()
        os.dup2(silent_input, 0)
    interval = 1.0 if args.interval is None else args.interval
    app = Top(feed, max(_SHORTEST_INTERVAL, interval))
    app.run()
    return app.return_code
