"""What the commands that take `--fleet` share."""

import argparse
from typing import TYPE_CHECKING

from crewwatch.cli.common import add_mqtt, check_named_settings, settings_of, warn, warn_if_given
from crewwatch.queries.present import DAY

if TYPE_CHECKING:
    from crewwatch.config import Settings


def add_fleet(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument("--fleet", action="store_true", help=effect)
    add_mqtt(parser)


def fleet_settings(args: argparse.Namespace) -> "Settings | None":
    """None if the command is about this host. Naming a broker means the fleet."""
    if args.fleet or args.mqtt:
        warn_if_given("--state-dir", args.state_dir, "the fleet is read from the broker")
        return settings_of(args)
    check_named_settings(args)
    return None


def period(args: argparse.Namespace, *, in_fleet: bool) -> float:
    """The seconds of `--since`."""
    seconds: float = DAY if args.since is None else args.since
    if in_fleet and seconds > DAY:
        warn("the broker holds only the last 24h, so --since reaches no further. Ask the host itself for more.")
    return seconds
