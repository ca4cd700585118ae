"""`crewwatch watch`."""

import argparse
import sys

from crewwatch.cli.common import add_mqtt, add_roots, settings_of
from crewwatch.system.folders import state_dir


def configure(parser: argparse.ArgumentParser) -> None:
    add_roots(parser)
    add_mqtt(parser)
    parser.add_argument(
        "--log-format",
        choices=["auto", "console", "json", "journal"],
        default="auto",
        help="auto is journal under systemd, console on a terminal, and else json",
    )


def run(args: argparse.Namespace) -> None:
    # structlog loads rich if it can, for tracebacks that the daemon never prints. That costs 0.1 s and 5 MB.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    from crewwatch.daemon import service
    from crewwatch.delivery.outputs.log import choose_format

    service.run(lambda: settings_of(args), state_dir(args.state_dir), choose_format(args.log_format))
