"""`crewwatch usage`."""

import argparse
import sys
import time
from typing import Any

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
from crewwatch.core.alerting.messages import SCHEMA
from crewwatch.core.errors import UsageError
from crewwatch.core.units import iso
from crewwatch.usage.ledger import Ledger
from crewwatch.usage.totals import Period, Row, Totals, period_of

_GROUPS = ("day", "project", "job", "model", "source", "run", "host")


def configure(parser: argparse.ArgumentParser) -> None:
    add_period(parser, "7d")
    words = f"{', '.join(_GROUPS[:-1])}, or host with --fleet; may be repeated (default: day)"
    parser.add_argument("--by", metavar="WHAT", choices=_GROUPS, action="append", help=words)
    add_roots(parser)
    add_fleet(parser, "add up every host's days, from the broker")
    parser.add_argument("--csv", action="store_true", help="print CSV")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    by = list(dict.fromkeys(args.by or ["day"]))
    fleet = args.fleet or bool(args.mqtt)
    _check(args, by, fleet=fleet)
    settings = settings_of(args)
    wall = time.time()
    period = period_of(args.since, wall, whole_days=fleet)
    if fleet:
        import asyncio

        from crewwatch.fleet.view import fleet_usage

        result = asyncio.run(fleet_usage(settings.mqtt, period, by))
    elif daemon := system_daemon_of(args):
        result = daemon.usage(args.since, by)
    else:
        ledger = Ledger(
            settings=settings, state=state_of(args), only_given=bool(args.root), progress=progress, warn=warn
        )
        result = ledger.totals(period, by)
    for doubt in result.doubts:
        warn(doubt)
    if args.json:
        print_json(_as_json(result, period, by))
    elif args.csv:
        _print_csv(result.rows, by)
    elif result.rows:
        from crewwatch.reports import usage_view

        span = usage_view.ShownPeriod(period.days, args.since, wall)
        usage_view.show(result.rows, result.total, result.before, by, span)
    elif fleet:
        print("No host has published usage for that period.")
    else:
        print(f"No usage was found in that period. {where_else_to_look(args)}")


def _check(args: argparse.Namespace, by: list[str], *, fleet: bool) -> None:
    if args.json and args.csv:
        raise UsageError("Give either --json or --csv.")
    if fleet and (args.root or "run" in by or "job" in by):
        raise UsageError("Hosts publish their usage by day, project, model and source, and not by root, job or run.")
    if "host" in by and not fleet:
        raise UsageError("--by host needs --fleet.")


def _as_json(result: Totals, period: Period, by: list[str]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "since": None if period.is_endless else iso(period.start),
        "rows": [row.as_json(by) for row in result.rows],
        "total": result.total.as_json(),
        "previous": result.before.as_json() if result.before else None,
    }


def _print_csv(rows: list[Row], by: list[str]) -> None:
    from crewwatch.reports.safe import write_csv

    write_csv(sys.stdout, list(_cells(Row(), by)), (list(_cells(row, by).values()) for row in rows))


def _cells(row: Row, by: list[str]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in row.as_json(by).items():
        if name == "tokens":
            cells.update((f"{kind}_tokens", count) for kind, count in value.items())
        elif name == "unpriced_models":
            cells[name] = ";".join(value)
        else:
            cells[name] = str(value).lower() if isinstance(value, bool) else value
    return cells
