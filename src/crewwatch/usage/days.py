"""The daemon's sums: today's cost, each budget's share of it, and the days that a fleet is sent.

A changed run's old rows are taken off and its new ones added, so the cost of a change does not grow with the day.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from crewwatch.core.days import day_of, midnight
from crewwatch.sources.prices import Price
from crewwatch.usage.budgets import BudgetSums
from crewwatch.usage.store import UsageStore
from crewwatch.usage.totals import DayUsage, Row, Splitter, StoredUsage, grouped

# Five weeks, so that a fleet's last 30 days are whole.
PUBLISHED_DAYS = 35
_PUBLISHED_BY = ("day", "project", "source", "model")


class DayTerms(NamedTuple):
    """What the sums depend on besides the store. If it changes, they begin again."""

    began_at: float
    ends_at: float
    prices: Mapping[str, Price]
    budgets: Sequence[str]  # their folders and patterns; the empty one is the host
    publishes: bool


class _Group:
    """Today's rows of one project, source and model. Its marks are counted, so that a row can be taken off."""

    def __init__(self, like: Row) -> None:
        self.row = Row(day=like.day, project=like.project, source=like.source, model=like.model)
        self.rows = 0
        self._incomplete = 0
        self._unpriced: Counter[str] = Counter()

    def add(self, row: Row, sign: int) -> None:
        self.rows += sign
        self._incomplete += sign * row.incomplete
        self._unpriced.update(dict.fromkeys(row.unpriced_models, sign))
        self.row.add_figures(row, sign)
        self.row.incomplete = self._incomplete > 0
        self.row.unpriced_models = set(+self._unpriced)
        if sign > 0:
            self.row.run_ids |= row.run_ids
        else:
            self.row.run_ids -= row.run_ids


class DaySums:
    def __init__(self, terms: DayTerms) -> None:
        self.terms = terms
        self.spent = BudgetSums(terms.budgets)
        self.revision: bytes | None = None  # of the store, when these sums last agreed with it
        self._splitter = Splitter(terms.prices)
        self._first_at = midnight(terms.began_at, 1 - PUBLISHED_DAYS) if terms.publishes else terms.began_at
        self._groups: dict[tuple[str, str, str], _Group] = {}
        self._past: dict[str, bytes] = {}
        self._past_changed_at = self._first_at

    @property
    def cost(self) -> float:
        return max(0.0, sum(group.row.cost for group in self._groups.values()))

    def start_over(self, store: UsageStore) -> None:
        self.spent = BudgetSums(self.terms.budgets)
        self._groups = {}
        self._past_changed_at = self._first_at
        for run in store.runs(self.terms.began_at):
            self._add(run, 1)

    def replace(self, before: StoredUsage, after: StoredUsage) -> None:
        self._add(before, -1)
        self._add(after, 1)
        old, new = (list(self._splitter.rows([run], self._first_at, self.terms.began_at)) for run in (before, after))
        if old != new:
            starts = (entry.at for run in (before, after) for entry in run.usage.entries)
            changed_at = midnight(max(self._first_at, min(starts, default=0)))
            self._past_changed_at = min(self._past_changed_at, changed_at)

    def add_up_past(self, store: UsageStore) -> None:
        """Earlier days seldom change, so only their payloads are kept."""
        since = self._past_changed_at
        if since < self.terms.began_at:
            self._past |= {day: _payload(day, []) for day in self._past if day >= day_of(since)}
        # A week at a time, since Python would keep the memory that all the rows take.
        while since < self.terms.began_at:
            until = min(midnight(since, 7), self.terms.began_at)
            self._past |= _payloads(self._splitter.rows(store.runs(since), since, until))
            since = until
        self._past_changed_at = math.inf

    def published(self) -> dict[str, bytes]:
        if not self.terms.publishes:
            return {}
        return self._past | _payloads(group.row for group in self._groups.values())

    def _add(self, run: StoredUsage, sign: int) -> None:
        for row in self._splitter.rows([run], self.terms.began_at, self.terms.ends_at):
            key = (row.project, row.source, row.model)
            if key not in self._groups:
                self._groups[key] = _Group(row)
            self._groups[key].add(row, sign)
            if not self._groups[key].rows:
                del self._groups[key]
            self.spent.add(run, row, sign)


def marked_incomplete(days: dict[str, bytes], wall: float) -> dict[str, bytes]:
    """Today's payload carries the mark, even if nothing that can be read was used today."""
    day = day_of(wall)
    today = msgspec.json.decode(days[day], type=DayUsage) if day in days else DayUsage(day=day, rows=[])
    today.incomplete = True
    return days | {day: msgspec.json.encode(today, order="deterministic")}


def _payloads(rows: Iterable[Row]) -> dict[str, bytes]:
    by_day = groupby(grouped(rows, _PUBLISHED_BY), lambda row: row.day)
    return {day: _payload(day, list(its_rows)) for day, its_rows in by_day}


def _payload(day: str, rows: list[Row]) -> bytes:
    return msgspec.json.encode(DayUsage(day=day, rows=rows), order="deterministic")
