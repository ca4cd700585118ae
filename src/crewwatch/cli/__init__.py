"""The `crewwatch` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import atexit
import gc
import importlib
import os
import sqlite3
import sys
from collections.abc import Sequence

from crewwatch import __version__
from crewwatch.core.errors import UsageError
from crewwatch.core.text import printable

# Only the chosen command's module is imported, which keeps the daemon small and the rest quick.
COMMANDS = {
    "watch": (
        "Watch runs and announce alerts: the daemon",
        "watch --root ~/work/shop --mqtt mqtt://localhost",
    ),
    "reload": ("Make the daemon read its settings again, and say if they are bad", "reload"),
    "demo": ("Watch a night of staged jobs go wrong, in half a minute", "demo"),
    "status": ("Show live runs, tasks and active alerts", "status --json"),
    "jobs": ("Show how each job did, and which need you", "jobs nightly --since 7d"),
    "top": ("Browse live runs, tasks and alerts, and acknowledge or silence them", "top --fleet"),
    "show": ("Show what is behind an alert, or what a run is doing", "show latest"),
    "alerts": ("List alerts", "alerts --all --since 12h"),
    "ack": ("Acknowledge alerts, so that reminders stop", "ack 5be0c2 --fleet"),
    "silence": ("Set, list or remove expiring silences", "silence --rule stalled --task 02_execute --for 2h"),
    "rules": ("List every rule with the limits in force", "rules --root ~/work/shop"),
    "report": ("Write a report on one run", "report latest --out reports --events"),
    "digest": ("Index many runs, and group their errors", "digest ~/work/shop/.crew --out digest"),
    "usage": ("Show tokens, cost, runs, failures and pages", "usage --since 30d --by project --by model"),
    "backtest": ("Show what would have been announced for the runs on disk", "backtest --since 30d"),
    "replay": (
        "Show which alerts other settings would have raised",
        "replay --since 24h --config stricter.toml",
    ),
    "subscribe": (
        "Follow every host's alerts from the broker",
        "subscribe --mqtt mqtt://broker --min-severity high",
    ),
    "doctor": ("Check what crewwatch can see and reach", "doctor --send-test"),
    "install": ("Write the systemd unit and a starter settings file", "install --system"),
    "completion": ("Print a script that completes commands and options in a shell", "completion bash"),
}
_KEEP_RUNNING = {"watch", "subscribe", "top", "demo"}


def build_parser(chosen: str | None = None) -> argparse.ArgumentParser:
    """A parser for the command that was `chosen`, or for all. If that is no command, it only lists them."""
    parser = argparse.ArgumentParser(
        prog="crewwatch",
        description="A monitor for hosts that run AI coding agents unattended.",
        epilog="example: crewwatch demo",
    )
    parser.add_argument("--version", action="version", version=f"crewwatch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [chosen] if chosen in COMMANDS else COMMANDS:
        purpose, example = COMMANDS[name]
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose}.",
            epilog=f"example:\n  crewwatch {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if chosen in (None, name):
            module = importlib.import_module(f"crewwatch.cli.{name}")
            module.configure(command)
            command.add_argument("--config", metavar="FILE", help="the settings file")
            command.add_argument("--state-dir", metavar="DIR", help="the folder of the daemon's store")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    is_brief = argv is None and _KEEP_RUNNING.isdisjoint(words[:1])
    if is_brief:
        _collect_less_garbage()
    parser = build_parser(words[0] if words else "")
    if words and words[0].startswith(("--config", "--state-dir")):
        parser.error("--config and --state-dir go after the command, as in: crewwatch status --config FILE")
    args = parser.parse_args(words)
    if is_brief:
        # Imported this late, it does not slow `--help`.
        from crewwatch.system import forks

        forks.allow()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        status: int = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except KeyboardInterrupt:
        return 130
    except UsageError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except sqlite3.Error as error:
        return _fail(f"The store cannot be read: {error}. `crewwatch doctor` says more.")
    return status


def _collect_less_garbage() -> None:
    """Importing and reading make very many objects and few reference cycles, and none is worth finding at exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _fail(message: str) -> int:
    print(f"crewwatch: {printable(message)}", file=sys.stderr)
    return 2
