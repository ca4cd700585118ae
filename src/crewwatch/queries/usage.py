"""Usage on this host, or in the fleet."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.days import day_of, midnight
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.timesheet import quarter_of
from crewwatch.history import runs
from crewwatch.sources.base import Listed
from crewwatch.sources.registry import CATALOG
from crewwatch.usage.reading import refresh, with_usage_store
from crewwatch.usage.store import UsageStore
from crewwatch.usage.totals import Row, Splitter, grouped, total_of

_DAY = 86400
# Nothing that an agent wrote is older.
_LONGEST = 50 * 365 * _DAY


class Period(NamedTuple):
    """From `start` until now. The period before it, of the same length, begins at `earlier`."""

    start: float
    earlier: float
    days: int | None = None  # if it is made of whole days

    @property
    def is_endless(self) -> bool:
        return self.start == NEVER


class Usage(NamedTuple):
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


def on_host(
    settings: Settings,
    state: Path,
    period: Period,
    by: Sequence[str],
    *,
    only_given: bool,
    progress: Callable[[Sequence[Listed]], Iterable[Listed]],
    warn: Callable[[str], None],
) -> Usage:
    """With `only_given`, just the runs that are under the settings' roots, or once were."""
    sources = runs.sources_on_disk(settings, state, only_given=only_given)

    def add_up(store: UsageStore) -> Usage:
        found = refresh(store, sources, settings.prices, period.earlier, progress, as_guests=only_given)
        kept = list(store.runs(period.earlier, guests=only_given))
        kept = [run for run in kept if not run.usage.source or run.usage.source in settings.watch.sources]
        if only_given:
            roots = runs.roots_under(settings.watch.roots, (run.usage.root for run in kept if run.usage.root))
            kept = [run for run in kept if run.identity in found.identities or run.usage.root in roots]
        splitter = Splitter(settings.prices, CATALOG.project)
        doubts = [f"{where} cannot be read: {reason}" for where, reason in found.unreadable.items()]
        return _usage(splitter.rows(kept, period.start), splitter.rows(kept, period.earlier, period.start), by, doubts)

    return with_usage_store(state, add_up, warn)


async def in_fleet(settings: Settings, period: Period, by: Sequence[str]) -> Usage:
    """Each host has its own days and prices. Raises UsageError."""
    from crewwatch.delivery.base import SinkError
    from crewwatch.fleet.usage import fleet_usage
    from crewwatch.queries.present import unreachable

    try:
        days, doubts = await fleet_usage(settings.mqtt)
    except SinkError as error:
        raise unreachable(error) from None
    rows = [replace(row, host=host, day=usage.day) for host, usage in days for row in usage.rows]
    first = earlier = ""
    if not period.is_endless:
        first = day_of(period.start)
        earlier = day_of(period.earlier)
    now = [row for row in rows if row.day >= first]
    return _usage(now, (row for row in rows if earlier <= row.day < first), by, doubts)


def _usage(rows: Iterable[Row], rows_before: Iterable[Row], by: Sequence[str], doubts: list[str]) -> Usage:
    groups = grouped(rows, by)
    total = total_of(groups)
    total.incomplete = total.incomplete or bool(doubts)
    before = total_of(rows_before)
    return Usage(groups, total, before if before.all_tokens or before.run_ids else None, doubts)
