"""Adding up runs' usage by day, project, model, source or run."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from crewwatch.core.alerting.messages import SCHEMA
from crewwatch.core.days import day_of, midnight
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import CostBasis, RunState
from crewwatch.core.model.timesheet import RunUsage, TimesheetEntry, quarter_of
from crewwatch.core.model.usage import TokenSum
from crewwatch.core.text import encodable
from crewwatch.sources.registry import CATALOG

UNKNOWN_MODEL = "unknown"
_DAY = 86400
# Nothing that an agent wrote is older.
_LONGEST = 50 * 365 * _DAY


class TokenPrice(Protocol):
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
    job: str = ""
    model: str = ""
    source: str = ""
    run: str = ""
    host: str = ""
    tokens: TokenSum = field(default_factory=TokenSum)
    cost: float = 0.0
    estimated_cost: float = 0.0  # the part of `cost` that is from prices
    unpriced_models: set[str] = field(default_factory=set)
    incomplete: bool = False
    run_ids: set[int] = field(default_factory=set)  # checksums, so that a run that is in several rows counts once
    failures: int = 0
    pages: int = 0

    def add(self, other: "Row") -> None:
        self.add_figures(other)
        self.unpriced_models |= other.unpriced_models
        self.incomplete = self.incomplete or other.incomplete
        self.run_ids |= other.run_ids

    def add_figures(self, other: "Row", sign: int = 1) -> None:
        self.tokens.add_tokens(other.tokens, sign)
        self.cost += sign * other.cost
        self.estimated_cost += sign * other.estimated_cost
        self.failures += sign * other.failures
        self.pages += sign * other.pages

    @property
    def all_tokens(self) -> int:
        return self.tokens.tokens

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
    incomplete: bool = False  # the host cannot read some place, so any of its days may lack runs


class Period(NamedTuple):
    """From `start` until now. The period before it, of the same length, begins at `earlier`."""

    start: float
    earlier: float
    days: int | None = None  # if it is made of whole days

    @property
    def is_endless(self) -> bool:
        return self.start == NEVER


class Totals(NamedTuple):
    rows: list[Row]
    total: Row
    before: Row | None  # the total of the period before, if it had any use
    doubts: list[str]  # why something may be missing


def period_of(seconds: float, wall: float, *, whole_days: bool = False) -> Period:
    """Two days or more are whole local days, of which today is the last. A shorter time is counted back from now."""
    if seconds > _LONGEST:
        return Period(NEVER, NEVER)
    if whole_days or (seconds >= 2 * _DAY and seconds % _DAY == 0):
        days = max(1, math.ceil(seconds / _DAY))
        return Period(midnight(wall, 1 - days), midnight(wall, 1 - 2 * days), days)
    return Period(quarter_of(wall - seconds), quarter_of(wall - 2 * seconds))


def usage_of(run: Run) -> RunUsage:
    """A copy, which later facts leave alone."""
    entries = [replace(entry) for entry in run.timesheet.entries.values()]
    began_at = run.info.created_at or run.log.first_at
    if began_at and not entries:
        entries = [TimesheetEntry(quarter_of(began_at), "")]
    failures = list(run.timesheet.failed_turns)
    if run.status is RunState.FAILED and run.info.at and not failures:
        failures = [run.info.at]
    key = run.key
    ending = ending_of(run)
    return RunUsage(
        key.source,
        encodable(key.root),
        encodable(run.name),
        run.info.folder,
        entries,
        failures,
        incomplete=run.usage.partial or run.reading.gap or run.reading.skipped > 0,
        began_at=began_at or 0.0,
        ended_at=run.info.at if run.over else 0.0,
        user=run.user,
        unit=run.processes.unit.name if run.processes.unit else "",
        job="" if run.info.attended else CATALOG.job(run.place, ()).name,
        repository=run.repository,
        attended=bool(run.info.attended),
        outcome=str(ending.outcome) if ending else "",
        reason=str(ending.reason) if ending else "",
    )


def place_of_usage(usage: RunUsage) -> f.Place:
    is_own_unit = f"{usage.job}.service" == usage.unit
    return f.Place(usage.source, usage.root, usage.folder, usage.repository, usage.user, usage.unit, is_own_unit)


def job_of_usage(usage: RunUsage, declared: Iterable[DeclaredJob]) -> f.JobKey | None:
    """The jobs that are declared today count. None if a person had the run open, or it was stored before jobs were."""
    return CATALOG.job(place_of_usage(usage), declared) if usage.job else None


def estimate_of(entry: TimesheetEntry, prices: Mapping[str, TokenPrice]) -> float | None:
    """The user's prices of today count, whatever was known when the run was read."""
    if entry.model in prices:
        return prices[entry.model].of(entry.unreported).total + entry.fees
    return entry.estimate


class Splitter:
    """Splits runs into rows of one day and model each."""

    def __init__(self, prices: Mapping[str, TokenPrice], jobs: Sequence[DeclaredJob] | None = None) -> None:
        """Rows name their job only if `jobs`, the declared ones, are given."""
        self._prices = prices
        self._jobs = jobs
        self._day_of = lru_cache(maxsize=256)(day_of)

    def rows(self, runs: Iterable[StoredUsage], start: float, end: float = math.inf) -> Iterator[Row]:
        for kept in runs:
            yield from self._rows_of(kept, start, end)

    def _rows_of(self, kept: StoredUsage, start: float, end: float) -> Iterable[Row]:
        usage = kept.usage
        entries: dict[tuple[str, str], list[TimesheetEntry]] = {}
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
        project = CATALOG.project(usage.source, usage.root, usage.repository or usage.folder) if usage.source else None
        job = None if self._jobs is None else job_of_usage(usage, self._jobs)
        for (day, model), row in rows.items():
            row.day = day
            row.model = model
            row.project = project or ""
            row.job = job.name if job else ""
            row.source = usage.source
            row.run = usage.name
            row.incomplete = usage.incomplete
            if usage.source:
                row.run_ids.add(crc32(kept.identity.encode()))
        return rows.values()

    def _sum(self, entries: list[TimesheetEntry]) -> Row:
        row = Row()
        for entry in entries:
            row.tokens.add_tokens(entry.tokens)
            estimate = estimate_of(entry, self._prices)
            lacks_a_price = entry.is_lower_bound or (entry.estimate is None and entry.unreported.total > 0)
            if lacks_a_price and entry.model not in self._prices:
                row.unpriced_models.add(entry.model or UNKNOWN_MODEL)
            row.estimated_cost += estimate or 0.0
            row.cost += entry.reported + (estimate or 0.0)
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


def totals_of(rows: Iterable[Row], rows_before: Iterable[Row], by: Sequence[str], doubts: list[str]) -> Totals:
    groups = grouped(rows, by)
    total = total_of(groups)
    total.incomplete = total.incomplete or bool(doubts)
    before = total_of(rows_before)
    return Totals(groups, total, before if before.all_tokens or before.run_ids else None, doubts)
