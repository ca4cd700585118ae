"""`crewwatch jobs`."""

import argparse
import math
import time
from collections.abc import Iterable, Sequence

from crewwatch.cli.common import (
    add_fleet,
    add_json,
    add_period,
    add_roots,
    print_json,
    progress,
    settings_of,
    state_of,
    system_daemon_of,
    warn,
    where_else_to_look,
)
from crewwatch.core.alerting.messages import JobList, JobView
from crewwatch.core.errors import UsageError, did_you_mean
from crewwatch.core.units import duration
from crewwatch.queries import jobs as queries
from crewwatch.sources.base import Listed
from crewwatch.usage.ledger import Ledger

_DAY = 86400
_FEW_RUNS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="list this job's runs")
    add_period(parser, "24h")
    add_roots(parser)
    add_fleet(parser, "show every host's jobs, from the broker")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    in_fleet = args.fleet or bool(args.mqtt)
    jobs, doubts = _in_fleet(args) if in_fleet else _on_host(args)
    for doubt in doubts:
        warn(doubt)
    if args.name is not None:
        jobs = _named(args.name, jobs)
    if args.json:
        print_json(JobList(jobs=jobs))
    elif jobs:
        _show(jobs, args)
    elif in_fleet:
        print("No host has published a job.")
    else:
        print(f"No headless run was found in that period. {where_else_to_look(args)}")


def _on_host(args: argparse.Namespace) -> tuple[list[JobView], list[str]]:
    if daemon := system_daemon_of(args):
        return daemon.jobs(args.since, args.name)
    settings = settings_of(args)
    ledger = Ledger(settings=settings, state=state_of(args), only_given=bool(args.root), progress=_progress, warn=warn)
    return queries.on_host(ledger, args.since, args.name)


def _progress(runs: Sequence[Listed]) -> Iterable[Listed]:
    """For a few runs, a bar would only flicker."""
    return progress(runs) if len(runs) > _FEW_RUNS else runs


def _in_fleet(args: argparse.Namespace) -> tuple[list[JobView], list[str]]:
    import asyncio

    if args.root or args.since != _DAY:
        raise UsageError("Hosts publish all their jobs, for the last 24h. For --root or --since, ask the host itself.")
    return asyncio.run(queries.in_fleet(settings_of(args)))


def _named(name: str, jobs: list[JobView]) -> list[JobView]:
    if named := [job for job in jobs if job.job == name]:
        return named
    advice = did_you_mean(name, {job.job for job in jobs}) or "`crewwatch jobs --since all` lists them."
    raise UsageError(f"No job is named {name}. {advice}")


def _show(jobs: list[JobView], args: argparse.Namespace) -> None:
    from crewwatch.reports import jobs_view, terminal

    wall = time.time()
    period = "In all" if args.since == math.inf else f"Last {'24h' if args.since == _DAY else duration(args.since)}"
    if args.name is None:
        terminal.show(jobs_view.all_jobs(jobs, period, wall, terminal.console().width))
        return
    for number, job in enumerate(jobs):
        if number:
            print()
        terminal.show(jobs_view.one_job(job, period, wall))
