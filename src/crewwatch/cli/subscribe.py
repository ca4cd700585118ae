"""`crewwatch subscribe`."""

import argparse

from crewwatch.cli.common import add_json, add_mqtt, settings_of
from crewwatch.core.model.facts import RANK
from crewwatch.delivery.outputs.log import Format, LogOutput, choose_format
from crewwatch.fleet import subscriber
from crewwatch.system.folders import state_dir


def configure(parser: argparse.ArgumentParser) -> None:
    add_mqtt(parser)
    parser.add_argument("--min-severity", choices=list(RANK), default="low", help="for the printed alerts")
    parser.add_argument("--session", metavar="NAME", help="names its session on the broker, and its store here")
    parser.add_argument("--check", action="store_true", help="only check the settings")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.check:
        subscriber.prepare(settings_of(args))
        return
    own_log = LogOutput(_log_format(args), args.min_severity, hosts=True)
    subscriber.run(lambda: settings_of(args), state_dir(args.state_dir), own_log, args.session or None)


def _log_format(args: argparse.Namespace) -> Format:
    if args.json:
        return "json"
    if choose_format("auto") == "journal":
        return "journal"
    return "console"
