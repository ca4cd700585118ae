"""Options and output that several commands share."""

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from crewwatch.core.encoding import encode
from crewwatch.core.text import flat
from crewwatch.core.units import parse_duration
from crewwatch.system.folders import state_dir, system_state_is_closed, users_socket

# The settings and the registry bring in every rule and dialect, which `status` and `alerts` do not need.
if TYPE_CHECKING:
    from crewwatch.access.client import SystemDaemon
    from crewwatch.config import Settings
    from crewwatch.queries.host import HostRecords

T = TypeVar("T")


def duration_option(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_mqtt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mqtt", metavar="URL", help="the broker, as mqtt://host:port or mqtts://host:port")


def add_fleet(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument("--fleet", action="store_true", help=effect)
    add_mqtt(parser)


def add_roots(parser: argparse.ArgumentParser, *aliases: str) -> None:
    from crewwatch.sources.registry import PLACES

    parser.add_argument(
        "--root",
        *aliases,
        metavar="PATH",
        action="append",
        help=f"{PLACES}; may be repeated",
    )


def add_since(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--since", metavar="TIME", type=duration_option, default="24h", help=f"{what} (default: 24h)")


def add_period(parser: argparse.ArgumentParser, default: str) -> None:
    """`--since` for commands that read history. `all` is parsed as infinity."""

    def period(text: str) -> float:
        return math.inf if text == "all" else duration_option(text)

    words = "how far back to look, or `all` (default: %(default)s)"
    parser.add_argument("--since", metavar="TIME", type=period, default=default, help=words)


def settings_of(args: argparse.Namespace) -> "Settings":
    from crewwatch.config.loader import Flag, config_path, load

    flags = {}
    if roots := getattr(args, "root", None):
        flags["watch.roots"] = Flag("--root", roots)
    if url := getattr(args, "mqtt", None):
        flags["mqtt.url"] = Flag("--mqtt", url)
    return load(config_path(args.config), flags)


def check_named_settings(args: argparse.Namespace) -> None:
    """For commands that use no setting: a mistake in the usual file must not hide a running daemon's alerts."""
    if args.config:
        settings_of(args)


def warn(message: str) -> None:
    print(flat(f"crewwatch: {message}", 1000), file=sys.stderr)


def where_else_to_look(args: argparse.Namespace) -> str:
    """Advice for a command that read history and found nothing."""
    if args.since == math.inf:
        return "Name a folder with --root."
    return "Try --since all, or name a folder with --root."


def warn_if_given(flag: str, value: object, reason: str) -> None:
    """For a flag that is accepted but cannot apply, as `--state-dir` is by a command that reads no store."""
    if value is not None:
        warn(f"{flag} has no effect here: {reason}.")


def state_of(args: argparse.Namespace) -> Path:
    return state_dir(args.state_dir, reading=True)


def daemon_state_of(args: argparse.Namespace) -> Path:
    """For commands that ask a daemon. A user who has none is told that the system's daemon needs sudo."""
    from crewwatch.daemon import control

    folder = state_of(args)
    if not args.state_dir and system_state_is_closed() and not control.is_running(folder):
        warn("you have no daemon running. To reach the system unit's daemon or its last record, run this with sudo.")
    return folder


def system_daemon_of(args: argparse.Namespace) -> "SystemDaemon | None":
    """None if the user has a daemon of their own, or names a folder or settings."""
    path = users_socket(args.state_dir)
    if path is None or args.config or getattr(args, "root", None):
        return None
    from crewwatch.daemon import control

    if control.is_running(state_of(args)):
        return None
    from crewwatch.access.client import SystemDaemon

    return SystemDaemon(path)


def host_of(args: argparse.Namespace) -> "HostRecords":
    from crewwatch.queries.host import LocalHost

    return system_daemon_of(args) or LocalHost(daemon_state_of(args))


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(encode(msgspec.json.encode, value)) + b"\n")


def progress(items: Sequence[T]) -> Iterable[T]:
    if not sys.stderr.isatty():
        return items
    from rich.progress import track

    from crewwatch.reports.terminal import console

    return track(items, "Reading runs", console=console(stderr=True), transient=True)
