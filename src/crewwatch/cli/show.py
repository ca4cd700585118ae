"""`crewwatch show`."""

import argparse
import time

from crewwatch.cli.common import add_json, add_roots, print_json, settings_of, state_of, system_daemon_of, warn
from crewwatch.queries.evidence import ShowRequest
from crewwatch.queries.host import LocalHost


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="ALERT|RUN", help="an alert's or a run's id, a unique prefix of it, a run's path, or `latest`"
    )
    parser.add_argument("--task", metavar="ID", help="whose calls to show (default: the one in trouble, or the latest)")
    parser.add_argument("--full", action="store_true", help="print everything, even if it does not fit the screen")
    add_roots(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    request = ShowRequest(name=args.name, task=args.task, roots_are_given=bool(args.root))
    host = system_daemon_of(args) or LocalHost(state_of(args))
    with host.inquiry(settings_of(args), warn) as asking:
        evidence = asking.about(request)
    if args.json:
        print_json(evidence)
        return
    from crewwatch.reports import evidence_view, terminal

    screen = terminal.console()
    fits_screen = screen.is_terminal and not args.full
    # One row is left for the shell's prompt.
    rows = screen.height - 1 if fits_screen else None
    for line in evidence_view.lines(evidence, time.time(), screen.width, rows):
        # The terminal wraps a long command itself, so that it can be copied whole.
        screen.print(line, soft_wrap=True)
