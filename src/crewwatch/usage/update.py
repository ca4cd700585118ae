"""The daemon's use of the usage store. It is done on a thread, since a disk or a command may keep it waiting."""

import contextlib
import os
import sqlite3
import sys
import threading
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from crewwatch.core.days import day_of, midnight
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.sources.io.files import Stamp, stamp_of
from crewwatch.sources.prices import Price
from crewwatch.sources.registry import CATALOG
from crewwatch.store.sqlite import is_corruption, set_aside
from crewwatch.usage import store as usage
from crewwatch.usage.store import Page, UsageStore
from crewwatch.usage.totals import DayUsage, Splitter, cost_between, grouped

# Five weeks, so that a fleet's last 30 days are whole.
PUBLISHED_DAYS = 35
log = structlog.get_logger()


class Share(NamedTuple):
    """One run's part of today."""

    root: str
    folder: str
    tokens: int  # of the whole run, to tell which of two records is the fuller
    cost: float


class Today(NamedTuple):
    began_at: float
    ends_at: float
    prices: Mapping[str, Price]

    def share_of(self, run: RunUsage) -> Share:
        cost = cost_between(run, self.began_at, self.ends_at, self.prices)
        return Share(sys.intern(run.root), sys.intern(run.folder), run.tokens, cost)

    def shares_in(self, store: UsageStore) -> dict[str, Share]:
        """One run at a time, and only those with a cost, since a day may have thousands."""
        shares = ((kept.identity, self.share_of(kept.usage)) for kept in store.runs(self.began_at))
        return {identity: share for identity, share in shares if share.cost}


def stamp_of_store(folder: Path) -> Stamp | None:
    try:
        return stamp_of(os.stat(folder / usage.FILE))
    except OSError:
        return None


def stored_shares(folder: Path, today: Today) -> dict[str, Share]:
    """Empty if there is no store, or it cannot be read."""
    with contextlib.suppress(sqlite3.Error), contextlib.closing(UsageStore.for_reading(folder)) as store:
        store.use_small_cache()
        return today.shares_in(store)
    return {}


class UsageUpdate(threading.Thread):
    """Writes some runs and pages, and reads back what has changed. Use its results once it has ended."""

    def __init__(
        self,
        folder: Path,
        runs: dict[str, RunUsage],
        pages: list[Page],
        *,
        today: Today,
        wall: float,
        known: Stamp | None,
        publishes: bool,
    ) -> None:
        """`known` is the store's stamp after the last update. If it has another now, a command has written it."""
        super().__init__(name="usage", daemon=True)
        self.runs = runs
        self.pages = pages
        self.problem = ""
        self.stamp = known
        self.today = today
        self.shares: dict[str, Share] | None = None  # all of today's runs, if they were read again
        self.days: dict[str, bytes] = {}  # those that may have changed, as they are published
        self._folder = folder
        self._wall = wall
        self._publishes = publishes

    def run(self) -> None:
        try:
            self._update()
        except (sqlite3.Error, OSError) as error:
            self.problem = str(error)
            if is_corruption(error):
                with contextlib.suppress(OSError):
                    log.error("usage_corrupt", moved_to=str(set_aside(self._folder / usage.FILE, self._wall)))

    def _update(self) -> None:
        with contextlib.closing(UsageStore.for_writing(self._folder)) as store:
            store.use_small_cache()
            for identity, run in self.runs.items():
                store.put_followed(identity, run)
            if self.pages:
                store.add_pages(self.pages)
            was_changed = self.stamp != stamp_of_store(self._folder)
            store.commit()
            self.stamp = stamp_of_store(self._folder)
            if was_changed:
                self.shares = self.today.shares_in(store)
            if self._publishes:
                self._add_up_days(store, NEVER if was_changed else self._earliest_change())

    def _earliest_change(self) -> float:
        times = [entry.at for run in self.runs.values() for entry in run.entries]
        return midnight(min([self._wall, *times, *(page.at for page in self.pages)]))

    def _add_up_days(self, store: UsageStore, since: float) -> None:
        since = max(since, midnight(self._wall, 1 - PUBLISHED_DAYS))
        rows = Splitter(self.today.prices, CATALOG.project).rows(store.runs(since), since, midnight(self._wall, 1))
        for day, its_rows in groupby(grouped(rows, ("day", "project", "source", "model")), lambda row: row.day):
            self.days[day] = msgspec.json.encode(DayUsage(day=day, rows=list(its_rows)), order="deterministic")


def first_published_day(wall: float) -> str:
    return day_of(midnight(wall, 1 - PUBLISHED_DAYS))
