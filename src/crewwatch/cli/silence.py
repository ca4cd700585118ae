"""`crewwatch silence`."""

import argparse
import asyncio
import time

from crewwatch.cli.common import add_fleet, add_json, duration_option, host_of, print_json, warn
from crewwatch.cli.filters import check_filters
from crewwatch.cli.fleet import fleet_settings
from crewwatch.config import Settings
from crewwatch.core.alerting.marks import silence_from, silence_view
from crewwatch.core.days import next_time
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.core.text import flat
from crewwatch.core.units import duration
from crewwatch.queries import present, respond
from crewwatch.system.folders import SUBSCRIBERS


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--for", dest="length", metavar="TIME", type=duration_option, help="silence for this long")
    action.add_argument(
        "--until", metavar="HH:MM", dest="length", type=_time_until, help="silence until this local time"
    )
    action.add_argument("--list", action="store_true", help="list the silences in force")
    action.add_argument("--remove", metavar="ID", help="end a silence now")
    parser.add_argument("--rule", help="only this rule; for a planned reboot, host_offline")
    parser.add_argument("--run", dest="run_id", metavar="ID", help="only runs whose id contains this")
    parser.add_argument("--task", metavar="ID", help="only this task")
    parser.add_argument("--project", metavar="NAME", help="only this project")
    parser.add_argument("--job", metavar="NAME", help="only this job")
    parser.add_argument("--host", metavar="NAME", help="only this host")
    parser.add_argument("--comment", metavar="TEXT", help="why")
    add_fleet(parser, "on every host, or on --host, through the broker")
    add_json(parser)


def _time_until(text: str) -> float:
    wall = time.time()
    try:
        return next_time(text, wall) - wall
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, or use --for") from None


def run(args: argparse.Namespace) -> int:
    _check(args)
    settings = fleet_settings(args)
    if args.list:
        _list(_of_fleet(settings) if settings else host_of(args).silences(), args)
        return 0
    if settings:
        return _through_broker(settings, args)
    host = host_of(args)
    silence = host.set_silence(_new(args)) if args.remove is None else host.end_silence(args.remove)
    if not (host.folder / SUBSCRIBERS).exists():
        host.warn_if_down(warn, "this applies once one is")
    _print(silence, args)
    return 0


def _check(args: argparse.Namespace) -> None:
    scope = {
        "--rule": args.rule,
        "--run": args.run_id,
        "--task": args.task,
        "--project": args.project,
        "--job": args.job,
    }
    check_filters(scope | {"--host": args.host})
    if args.length is not None:
        if not 0 < args.length <= respond.LONGEST_SILENCE:
            raise UsageError("--for must be above zero and at most ten years.")
        return
    unused = scope | {"--comment": args.comment}
    if not args.list and not (args.fleet or args.mqtt):
        unused["--host"] = args.host
    for flag, value in unused.items():
        if value is not None:
            raise UsageError(f"{flag} describes a new silence, so it goes with --for or --until.")


def _new(args: argparse.Namespace) -> Silence:
    return respond.new_silence(
        args.length,
        rule=args.rule,
        run=args.run_id,
        task=args.task,
        project=args.project,
        host=args.host,
        job=args.job,
        comment=args.comment,
    )


def _of_fleet(settings: Settings) -> list[Silence]:
    fleet = asyncio.run(present.fleet_status(settings))
    present.warn_if_incomplete(fleet, warn)
    return [silence_from(silence) for host in fleet.hosts for silence in host.silences]


def _list(silences: list[Silence], args: argparse.Namespace) -> None:
    listed = [silence for silence in silences if args.host is None or silence.host in {None, args.host}]
    if args.json:
        print_json([silence_view(silence) for silence in listed])
    else:
        print("\n".join(_as_text(silence, silence.until - time.time()) for silence in listed) or "No silences.")


def _through_broker(settings: Settings, args: argparse.Namespace) -> int:
    from crewwatch.fleet import remote

    if args.remove is None:
        silence = _new(args)
        answers = asyncio.run(remote.set_silence(settings, silence))
    else:
        answers = asyncio.run(remote.end_silence(settings, args.remove, args.host))
    for problem in answers.problems:
        warn(problem)
    if answers.silence is None:
        if args.remove is None:
            warn(f"nobody took the silence {silence.id} yet. For each host, {remote.NO_ANSWER}")
        elif not answers.problems:
            warn(f"nobody who answers has a silence {args.remove}. `crewwatch silence --list --fleet` shows them.")
        return 1
    _print(silence if args.remove is None else answers.silence, args)
    if not args.json:
        takers = [*answers.hosts, *(f"the subscriber on {host}" for host in answers.subscribers)]
        print(f"Done by {', '.join(takers)}.")
    if args.remove is None:
        expected = [silence.host] if silence.host else _hosts_of_fleet(settings)
        if missing := ", ".join(host for host in expected if host not in answers.answered):
            warn(f"no answer from {missing}, whose own outputs are not yet silenced. For each, {remote.NO_ANSWER}")
    return 1 if answers.problems else 0


def _hosts_of_fleet(settings: Settings) -> list[str]:
    return [host.host for host in asyncio.run(present.fleet_status(settings)).hosts]


def _print(silence: Silence, args: argparse.Namespace) -> None:
    if args.json:
        print_json(silence_view(silence))
    elif args.remove is None:
        print(_as_text(silence, args.length))
    else:
        print(flat(f"Removed {silence.id}."))


def _as_text(silence: Silence, seconds: float) -> str:
    named = {
        "rule": silence.rule,
        "project": silence.project,
        "job": silence.job,
        "run": silence.run,
        "task": silence.task,
    }
    text = ", ".join(f"{name} {value}" for name, value in named.items() if value) or "every alert"
    if silence.user:
        text += f" of the user {silence.user}"
    if silence.host:
        text += f" on {silence.host}"
    text += f" for {duration(round(seconds))}"
    if silence.comment:
        text += f" ({silence.comment})"
    return flat(f"{silence.id} silences {text}", 1400)
