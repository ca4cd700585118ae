"""`crewwatch replay`."""

import argparse
import time

from crewwatch.cli.common import add_json, add_since, print_json, settings_of, state_of
from crewwatch.core.units import plural
from crewwatch.history import replay


def configure(parser: argparse.ArgumentParser) -> None:
    add_since(parser, "how far back to replay")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    wall = time.time()
    since = wall - args.since
    result = replay.compare(state_of(args), settings_of(args).policy(), since)
    if args.json:
        print_json(result._asdict() | {"changed": [pair._asdict() for pair in result.changed]})
        return
    from crewwatch.reports import terminal

    groups = {
        "Would be new": result.added,
        "Would be gone": result.removed,
        "Were": [pair.before for pair in result.changed],
        "and would instead be": [pair.after for pair in result.changed],
    }
    for title, messages in groups.items():
        if messages:
            lines = terminal.alert_lines([(message, None) for message in messages], wall)
            terminal.show([terminal.plain(f"{title}:", "bold"), lines])
    print(
        f"{plural(len(result.alerts), 'alert')}, {result.originally} originally: {len(result.added)} new, "
        f"{len(result.removed)} gone, {len(result.changed)} different, {result.unchanged} the same."
    )
