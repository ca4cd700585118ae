"""`crewwatch watch`."""

import argparse
import os
import sys
from pathlib import Path

from crewwatch.cli.common import add_mqtt, add_roots, settings_of
from crewwatch.system.folders import USERS_SOCKET, serves_all_users, state_dir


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

    folder = state_dir(args.state_dir)
    on_settings = None
    if serves_all_users() and (runtime := os.environ.get("RUNTIME_DIRECTORY")):
        from crewwatch.access.listener import UserListener

        on_settings = UserListener(Path(runtime.partition(":")[0], USERS_SOCKET.name), folder).configure
    service.run(lambda: settings_of(args), folder, choose_format(args.log_format), on_settings)
