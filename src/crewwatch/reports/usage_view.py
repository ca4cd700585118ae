"""The table of `crewwatch usage`. It is plain text, since loading a rich console would add a tenth to the command."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from crewwatch.core.days import day_of, midnight
from crewwatch.core.model.statuses import CostBasis
from crewwatch.core.text import flat
from crewwatch.core.units import compact, duration, plural
from crewwatch.usage.totals import Row

_GAP = "  "
_WIDTH_OF_A_PIPE = 1000
_LONGEST_BAR = 20
_SHORTEST_BAR = 6
_EIGHTHS = " ▏▎▍▌▋▊▉"
_SHORTEST_NAME = 8
# Days with no use are shown only in a period that is no longer than this.
_MOST_DAYS_FILLED = 31
_DETAILS = ("INPUT", "OUTPUT", "CACHE")


class ShownPeriod(NamedTuple):
    days: int | None  # if it is made of whole days
    seconds: float
    ends_at: float


def show(rows: list[Row], total: Row, before: Row | None, by: Sequence[str], span: ShownPeriod) -> None:
    if list(by) == ["day"]:
        rows = _with_empty_days(rows, span)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_OF_A_PIPE
    print("\n".join(table(rows, total, by, width)))
    if notes := [*_comparison(total, before, span), *_legend(total)]:
        print("", *(textwrap.fill(flat(note, 600), width) for note in notes), sep="\n")


def table(rows: list[Row], total: Row, by: Sequence[str], width: int) -> list[str]:
    """On a narrow screen the kinds of tokens go first, then the bars, and then names are cut."""
    names = {name.upper(): [_name(row, name) for row in rows] + [""] for name in by}
    names[by[0].upper()][-1] = "Total"
    figures = [_figures(row) for row in (*rows, total)]
    columns = names | {header: [each[header] for each in figures] for header in figures[0]}
    widths = {header: max(map(cell_len, [header, *cells])) for header, cells in columns.items()}
    if _room(widths, width) < _SHORTEST_BAR:
        widths = {header: each for header, each in widths.items() if header not in _DETAILS}
    _shorten(widths, [header for header in names if header != "DAY"], width)
    bars = ["", *_bars(rows, min(_LONGEST_BAR, _room(widths, width))), ""]
    padded = [
        [_cut(cell, each) if header in names else cell.rjust(each) for cell in (header, *columns[header])]
        for header, each in widths.items()
    ]
    return [_GAP.join(cells).rstrip() for cells in zip(*padded, bars, strict=True)]


def _room(widths: dict[str, int], width: int) -> int:
    """What the columns leave for a bar."""
    return width - sum(widths.values()) - len(_GAP) * len(widths)


def _shorten(widths: dict[str, int], headers: list[str], width: int) -> None:
    """Take from the widest of these columns until the others fit."""
    while headers and _room(widths, width) + len(_GAP) < 0:
        widest = max(headers, key=widths.__getitem__)
        if widths[widest] <= _SHORTEST_NAME:
            return
        widths[widest] -= 1


def _cut(name: str, width: int) -> str:
    return set_cell_size(name, width) if cell_len(name) <= width else set_cell_size(name, width - 1) + "…"


def _name(row: Row, name: str) -> str:
    if name == "day":
        return f"{date.fromisoformat(row.day):%a} {row.day}"
    return flat(getattr(row, name)) or "-"


def _figures(row: Row) -> dict[str, str]:
    tokens = row.tokens
    return {
        "RUNS": f"{len(row.run_ids):,}",
        "FAILED": f"{row.failures:,}",
        "PAGES": f"{row.pages:,}",
        "INPUT": compact(tokens.input),
        "OUTPUT": compact(tokens.output),
        "CACHE": compact(tokens.cache_read + tokens.cache_write),
        "TOKENS": ("≥" if row.incomplete else "") + compact(row.all_tokens),
        "COST": _cost(row),
    }


def _cost(row: Row) -> str:
    if row.basis is CostBasis.UNKNOWN:
        return "unknown"
    text = f"${row.cost:.4f}" if 0 < row.cost < 0.01 else f"${row.cost:,.2f}"
    if row.basis is CostBasis.ESTIMATED:
        text = f"~{text}"
    if row.incomplete or row.unpriced_models:
        text = f"≥{text}"
    return text


def _bars(rows: list[Row], width: int) -> list[str]:
    """Of cost, or of tokens where nothing has a cost."""
    amounts = [row.cost for row in rows]
    if not any(amounts):
        amounts = [row.all_tokens for row in rows]
    most = max(amounts, default=0)
    if width < _SHORTEST_BAR or most <= 0:
        return ["" for _ in rows]
    lengths = (max(1, round(8 * width * amount / most)) if amount > 0 else 0 for amount in amounts)
    return [("█" * (eighths // 8) + _EIGHTHS[eighths % 8]).rstrip() for eighths in lengths]


def _with_empty_days(rows: list[Row], span: ShownPeriod) -> list[Row]:
    if span.days is None or span.days > _MOST_DAYS_FILLED:
        return rows
    days = (day_of(midnight(span.ends_at, -back)) for back in range(span.days))
    by_day = {day: Row(day=day) for day in days} | {row.day: row for row in rows}
    return [by_day[day] for day in sorted(by_day)]


def _comparison(total: Row, before: Row | None, span: ShownPeriod) -> Iterator[str]:
    if before is None:
        return
    length = plural(span.days, "day") if span.days else duration(span.seconds)
    changes = [f"tokens {_change(total.all_tokens, before.all_tokens)}"]
    if CostBasis.UNKNOWN not in (total.basis, before.basis):
        changes.insert(0, f"cost {_change(total.cost, before.cost)}")
    yield f"Against the {'week' if span.days == 7 else length} before: {', '.join(changes)}."
    counts = (plural(len(before.run_ids), "run"), plural(before.failures, "failure"), plural(before.pages, "page"))
    yield f"It had {', '.join(counts)} and {compact(before.all_tokens)} tokens, and cost {_cost(before)}."


def _change(now: float, before: float) -> str:
    if not before:
        return "up from none" if now else "+0%"
    return f"{now / before - 1:+.0%}"


def _legend(total: Row) -> Iterator[str]:
    if total.basis is CostBasis.ESTIMATED:
        yield f"~ ${total.estimated_cost:,.2f} is estimated from prices. A subscription is billed differently."
    if total.unpriced_models:
        models = ", ".join(sorted(total.unpriced_models))
        yield f"≥ No price is known for {models}, or not for every tier and search. Add one under [prices]."
    if total.incomplete:
        yield "≥ Some model calls were not recorded, or their files could not be read."
