"""What the commands that take `--fleet` share."""

import argparse
from typing import TYPE_CHECKING

from crewwatch.cli.common import check_named_settings, settings_of, warn, warn_if_given
from crewwatch.queries.present import DAY

if TYPE_CHECKING:
    from crewwatch.config import Settings


def fleet_settings(args: argparse.Namespace) -> "Settings | None":
    """None if the command is about this host. Naming a broker means the fleet."""
    if args.fleet or args.mqtt:
        warn_if_given("--state-dir", args.state_dir, "the fleet is read from the broker")
        return settings_of(args)
    check_named_settings(args)
    return None


def fleet_period(args: argparse.Namespace) -> float:
    """The seconds of `--since`."""
    seconds: float = args.since
    if seconds > DAY:
        warn("the broker holds only the last 24h, so --since reaches no further. Ask the host itself for more.")
    return seconds
