"""`crewwatch backtest`."""

import argparse
import time
from collections import Counter

from crewwatch.cli.common import (
    add_json,
    add_period,
    add_roots,
    print_json,
    progress,
    settings_of,
    state_of,
    warn,
    where_else_to_look,
)
from crewwatch.core.alerting.messages import SCHEMA
from crewwatch.core.units import plural
from crewwatch.history import backtest, runs
from crewwatch.history.backtest import Backtest
from crewwatch.usage.ledger import Ledger


def configure(parser: argparse.ArgumentParser) -> None:
    add_period(parser, "30d")
    add_roots(parser)
    parser.add_argument("--all", action="store_true", help="list low alerts too; JSON always has them")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    sources = runs.sources_on_disk(settings, state_of(args), only_given=bool(args.root))
    since = max(0.0, time.time() - args.since)
    result = backtest.run(sources, settings, since, progress)
    ledger = Ledger(settings=settings, state=state_of(args), only_given=bool(args.root), progress=progress, warn=warn)
    if of_budgets := ledger.budget_alerts(since):
        result = result._replace(alerts=sorted([*result.alerts, *of_budgets], key=lambda alert: alert.at))
    for where, reason in result.unreadable.items():
        warn(f"{where} cannot be read: {reason}")
    if args.json:
        print_json(
            {
                "schema": SCHEMA,
                "agent_hours": round(result.agent_hours, 4),
                "runs": result.runs,
                "alerts": result.alerts,
                "outcomes": [outcome._asdict() for outcome in result.outcomes],
                "rules": [total._asdict() for total in result.totals()],
            }
        )
    elif result.runs or result.alerts:
        _show(result, with_low=args.all)
    else:
        print(f"No run was found in that period. {where_else_to_look(args)}")


def _show(result: Backtest, *, with_low: bool) -> None:
    from crewwatch.reports import terminal

    shown = [message for message in result.alerts if with_low or not message.is_note]
    totals = [total for total in result.totals() if with_low or total.high or total.medium]
    if shown:
        numbers = ("PAGES", "PER 100 H", "MEDIUM", "PER 100 H", "LOW")
        table = terminal.columns("RULE", *numbers, right=numbers)
        for rule, high, medium, low in totals:
            table.add_row(rule, str(high), _rate(high, result), str(medium), _rate(medium, result), str(low))
        terminal.show([terminal.alert_lines([(message, None) for message in shown], time.time()), "", table, ""])
    pages = sum(total.high for total in totals)
    medium = sum(total.medium for total in totals)
    print(
        f"{plural(result.runs, 'run')} with {result.agent_hours:,.1f} agent-hours would have raised "
        f"{plural(pages, 'page')} and {plural(medium, 'medium alert')}."
    )
    if result.agent_hours >= 1:
        print(f"In 100 agent-hours that is {_rate(pages, result)} pages and {_rate(medium, result)} medium alerts.")
    if result.outcomes:
        counts = Counter(each.outcome for each in result.outcomes)
        tally = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
        print(f"Of the runs that were headless, or may have been: {tally}.")
    print("Files show no processes, so deaths, memory and CPU are not judged, and a slow stream looks like a stall.")


def _rate(count: int, result: Backtest) -> str:
    """A rate from a few minutes of work would mislead."""
    return f"{100 * count / result.agent_hours:.1f}" if result.agent_hours >= 1 else "?"
