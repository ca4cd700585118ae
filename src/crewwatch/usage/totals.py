"""Adding up runs' usage by day, project, model, source or run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from crewwatch.core.alerting.messages import SCHEMA, Tokens
from crewwatch.core.days import day_of
from crewwatch.core.model import facts as f
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import CostBasis, RunState
from crewwatch.core.model.timesheet import Entry, RunUsage, quarter_of
from crewwatch.core.text import encodable

UNKNOWN_MODEL = "unknown"


class Rate(Protocol):
    def of(self, tokens: f.TokenCount) -> f.Cost: ...


class StoredUsage(NamedTuple):
    """A run as it is remembered. Pages about the host come as a run with no source."""

    identity: str
    usage: RunUsage
    pages: Sequence[float] = ()


class Row(Struct, kw_only=True, omit_defaults=True):
    """A sum. Hosts publish these, so fields may be added, never changed or removed."""

    day: str = ""
    project: str = ""
    model: str = ""
    source: str = ""
    run: str = ""
    host: str = ""
    tokens: Tokens = Tokens()
    cost: float = 0.0
    estimated_cost: float = 0.0  # the part of `cost` that is from prices
    unpriced_models: set[str] = field(default_factory=set)
    incomplete: bool = False
    run_ids: set[int] = field(default_factory=set)  # checksums, so that a run that is in several rows counts once
    failures: int = 0
    pages: int = 0

    def add(self, other: "Row") -> None:
        mine = self.tokens
        theirs = other.tokens
        self.tokens = Tokens(
            mine.input + theirs.input,
            mine.output + theirs.output,
            mine.cache_read + theirs.cache_read,
            mine.cache_write + theirs.cache_write,
        )
        self.cost += other.cost
        self.estimated_cost += other.estimated_cost
        self.unpriced_models |= other.unpriced_models
        self.incomplete = self.incomplete or other.incomplete
        self.run_ids |= other.run_ids
        self.failures += other.failures
        self.pages += other.pages

    @property
    def all_tokens(self) -> int:
        return self.tokens.input + self.tokens.output + self.tokens.cache_read + self.tokens.cache_write

    @property
    def basis(self) -> CostBasis:
        if not self.cost and (self.unpriced_models or (self.incomplete and not self.all_tokens)):
            return CostBasis.UNKNOWN
        return CostBasis.ESTIMATED if round(self.estimated_cost, 8) else CostBasis.REPORTED

    def as_json(self, by: Sequence[str] = ()) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) or None for name in by},
            "tokens": asdict(self.tokens),
            "cost": None if self.basis is CostBasis.UNKNOWN else round(self.cost, 8),
            "cost_basis": self.basis,
            "estimated_cost": round(self.estimated_cost, 8),
            "unpriced_models": sorted(self.unpriced_models),
            "incomplete": self.incomplete,
            "runs": len(self.run_ids),
            "failures": self.failures,
            "pages": self.pages,
        }


class DayUsage(Struct, kw_only=True):
    """One host's day, by project, source and model."""

    schema: int = SCHEMA
    day: str
    rows: list[Row]


def usage_of(run: Run) -> RunUsage:
    """A copy, which later facts leave alone."""
    entries = [replace(entry) for entry in run.timesheet.entries.values()]
    began_at = run.info.created_at or run.log.first_at
    if began_at and not entries:
        entries = [Entry(quarter_of(began_at), "")]
    failures = list(run.timesheet.failed_turns)
    if run.status is RunState.FAILED and run.info.at and not failures:
        failures = [run.info.at]
    incomplete = run.usage.partial or run.reading.gap
    key = run.key
    return RunUsage(
        key.source, encodable(key.root), encodable(run.name), run.info.folder, entries, failures, incomplete
    )


def estimate_of(entry: Entry, prices: Mapping[str, Rate]) -> float | None:
    """The user's prices of today count, whatever was known when the run was read."""
    if entry.model in prices:
        return prices[entry.model].of(entry.unreported).total
    return entry.estimate


def cost_between(usage: RunUsage, start: float, end: float, prices: Mapping[str, Rate]) -> float:
    entries = (entry for entry in usage.entries if start <= entry.at < end)
    return sum(entry.reported + (estimate_of(entry, prices) or 0.0) for entry in entries)


class Splitter:
    """Splits runs into rows of one day and model each."""

    def __init__(self, prices: Mapping[str, Rate], project_of: Callable[[str, str, str], str | None]) -> None:
        """`project_of` is given a run's source, root and working folder."""
        self._prices = prices
        self._project_of = project_of
        self._day_of = cache(day_of)

    def rows(self, runs: Iterable[StoredUsage], start: float, end: float = math.inf) -> Iterator[Row]:
        for kept in runs:
            yield from self._rows_of(kept, start, end)

    def _rows_of(self, kept: StoredUsage, start: float, end: float) -> Iterable[Row]:
        usage = kept.usage
        entries: dict[tuple[str, str], list[Entry]] = {}
        for entry in usage.entries:
            if start <= entry.at < end:
                entries.setdefault((self._day_of(entry.at), entry.model), []).append(entry)
        rows = {key: self._sum(each) for key, each in entries.items()}
        # A failure or a page has no model of its own, so it goes with the one that did the most work at once.
        model = ""
        if usage.entries and (usage.failures or kept.pages):
            model = max(usage.entries, key=lambda entry: entry.tokens.total).model
        for at in usage.failures:
            if start <= at < end:
                rows.setdefault((self._day_of(at), model), Row()).failures += 1
        for at in kept.pages:
            if start <= at < end:
                rows.setdefault((self._day_of(at), model), Row()).pages += 1
        project = self._project_of(usage.source, usage.root, usage.folder) if usage.source else None
        for (day, model), row in rows.items():
            row.day = day
            row.model = model
            row.project = project or ""
            row.source = usage.source
            row.run = usage.name
            row.incomplete = usage.incomplete
            if usage.source:
                row.run_ids.add(crc32(kept.identity.encode()))
        return rows.values()

    def _sum(self, entries: list[Entry]) -> Row:
        row = Row()
        tokens = f.TokenCount()
        for entry in entries:
            tokens += entry.tokens
            estimate = estimate_of(entry, self._prices)
            if estimate is None and entry.unreported.total:
                row.unpriced_models.add(entry.model or UNKNOWN_MODEL)
            row.estimated_cost += estimate or 0.0
            row.cost += entry.reported + (estimate or 0.0)
        row.tokens = Tokens(tokens.input, tokens.output, tokens.cache_read, tokens.cache_write)
        return row


def grouped(rows: Iterable[Row], by: Sequence[str]) -> list[Row]:
    """Days are in order of time. Everything else has the most costly first."""
    groups: dict[tuple[str, ...], Row] = {}
    for row in rows:
        key = tuple(getattr(row, name) for name in by)
        if key not in groups:
            groups[key] = replace(Row(), **dict(zip(by, key, strict=True)))
        groups[key].add(row)
    in_order = sorted(groups, key=lambda key: (groups[key].day, -groups[key].cost, -groups[key].all_tokens, key))
    return [groups[key] for key in in_order]


def total_of(rows: Iterable[Row]) -> Row:
    total = Row()
    for row in rows:
        total.add(row)
    return total
