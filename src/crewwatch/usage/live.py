"""The daemon's ledger. It saves what runs use, and takes today's figures from what is saved.

So a budget, a fleet and `crewwatch usage` cannot disagree. Saving is done on a thread, since a disk or a command may
keep it waiting.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from crewwatch.config import Settings
from crewwatch.core.days import midnight
from crewwatch.core.model import facts as f
from crewwatch.core.model.charges import Item
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.run import Run
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.sources.io.files import Stamp, stamp_of
from crewwatch.sources.registry import identity_of, itemizes
from crewwatch.system import threads
from crewwatch.usage.budgets import budgets_in, once_a_day
from crewwatch.usage.catch_up import CatchUp
from crewwatch.usage.days import DaySums, DayTerms
from crewwatch.usage.posting import Posting
from crewwatch.usage.store import FILE, Page, UsageStore, with_usage_store
from crewwatch.usage.totals import usage_of

# Seconds between two saves. What a crash loses is read again from the agents' files.
_SAVE_FOR_A_BUDGET = 0.9
_SAVE_ENDINGS = 2.0
_SAVE_OPEN_RUNS = 25.0  # a fleet is promised figures that are at most 30 s old
_SAVE_AFTER_A_FAILURE = 10.0
_LOOK_FOR_COMMANDS = 2.0
_LOOK_AT_THE_ZONE = 10.0
_PATIENCE = 3.0
# A backlog is saved at once when it has so many items. While saving fails, the oldest are left to a later reading.
_MANY_ITEMS = 2000
_MOST_ITEMS_KEPT = 50_000
log = structlog.get_logger()


@dataclass
class _Unsaved:
    runs: dict[RunKey, RunUsage] = field(default_factory=dict)
    items: list[tuple[RunKey, Item]] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.runs or self.pages)

    def extend(self, later: "_Unsaved") -> None:
        self.runs |= later.runs
        self.items = (self.items + later.items)[-_MOST_ITEMS_KEPT:]
        self.pages += later.pages


class _Figures(NamedTuple):
    """The sums after a save, in a form that the thread no longer changes."""

    terms: DayTerms
    cost: float
    spent: f.Spent
    days: dict[str, bytes]


class _Saved(NamedTuple):
    figures: _Figures
    problem: str
    stamp: Stamp | None  # of the store's file before the save
    cpu_seconds: float


class LiveLedger:
    def __init__(self, folder: Path, settings: Settings, saved_spent: bytes, now: Now) -> None:
        """`saved_spent` is the last result of `tick`, as JSON."""
        self.catch_up: CatchUp | None = None
        self._folder = folder
        self._changed: dict[RunKey, Run] = {}  # open runs that have had facts since the last save
        self._unsaved = _Unsaved()
        self._has_endings = False
        self._saving: tuple[Future[_Saved], _Unsaved] | None = None
        self._saved_t = self._looked_t = NEVER
        self._stamp: Stamp | None = None
        self._problem = ""
        self._cpu_seconds = 0.0  # that the last save took
        self._spent = _decode_spent(saved_spent)
        self._told: f.Spent | None = None
        self.configure(settings, now)
        self._sums = DaySums(self._terms)
        self._figures: _Figures | None = None

    def configure(self, settings: Settings, now: Now) -> None:
        self._settings = settings
        self.budgets = budgets_in(settings.policy())
        self._begin_day(now)

    def record(self, run: Run, items: Iterable[Item] = (), *, is_leaving: bool = False) -> None:
        """Note that a run has had facts or items. It `is_leaving` when the daemon stops following it."""
        self._changed[run.key] = run
        self._unsaved.items += [(run.key, item) for item in items]
        if is_leaving:
            self._take(run.key)
            self._has_endings = True

    def record_page(self, key: RunKey | None, alert_id: str, now: Now) -> None:
        self._unsaved.pages.append(Page(alert_id, identity_of(key) if key else "", now.wall))
        self._has_endings = True

    @property
    def cost_today(self) -> float:
        figures = self._figures
        return figures.cost if figures and figures.terms.began_at == self._terms.began_at else 0.0

    @property
    def published_days(self) -> dict[str, bytes]:
        return self._figures.days if self._figures else {}

    def tick(self, now: Now) -> f.Spent | None:
        """Returns what the budget rule is to judge, if that has changed."""
        is_the_same_day = self._terms.began_at <= now.wall < self._terms.ends_at
        if not is_the_same_day or now.t >= self._zone_due_t:
            self._begin_day(now)
        self.wait(0.0)
        if self.catch_up and (reason := self.catch_up.tick(self._settings, now, has_budget=bool(self.budgets))):
            log.warning("usage_not_caught_up", reason=reason, action="it is tried again")
        if self._saving is None and self._is_save_due(now):
            self._begin_save(now)
        return self._news_for_budgets()

    def wait(self, seconds: float = _PATIENCE) -> None:
        """Take the result of the save that is under way, if it comes in time."""
        if self._saving is None or not threads.finishes(self._saving[0], seconds):
            return
        future, batch = self._saving
        self._saving = None
        try:
            self._figures, problem, self._stamp, self._cpu_seconds = future.result()
        except Exception as error:  # noqa: BLE001 - a bug here must not stop the alerts
            problem = f"an internal {type(error).__name__}: {error}"
            self._sums = DaySums(self._terms)
        if problem:
            batch.extend(self._unsaved)
            self._unsaved = batch
            if not self._problem:
                log.error("usage_not_saved", reason=problem, effect="totals are kept in memory until it works")
        self._problem = problem

    def save(self, now: Now) -> None:
        """Save everything now, and wait a few seconds at most."""
        self.wait()
        if self._saving is None:
            self._begin_save(now)
            self.wait()

    def close(self, now: Now) -> None:
        if self.catch_up:
            self.catch_up.stop()
        self.wait()
        if self._saving is None and (self._changed or self._unsaved):
            self.save(now)

    def _begin_day(self, now: Now) -> None:
        # The C library keeps the zone that it read first, until it is told to look again.
        time.tzset()
        self._zone_due_t = now.t + _LOOK_AT_THE_ZONE
        publishes = self._settings.mqtt.url is not None
        bounds = (midnight(now.wall), midnight(now.wall, 1))
        self._terms = DayTerms(*bounds, self._settings.prices, self.budgets, publishes)

    def _take(self, key: RunKey) -> None:
        usage = usage_of(self._changed.pop(key))
        if usage.entries or usage.failures or itemizes(key.source):
            self._unsaved.runs[key] = usage

    def _news_for_budgets(self) -> f.Spent | None:
        figures = self._figures
        if not self.budgets or figures is None or figures.terms != self._terms:
            return None
        self._spent = once_a_day(self._spent, figures.spent, self._terms.began_at, self._terms.prices)
        if self._spent == self._told:
            return None
        self._told = self._spent
        return self._spent

    def _is_save_due(self, now: Now) -> bool:
        waited = now.t - self._saved_t
        is_followed = bool(self.budgets) or self._terms.publishes
        if self._problem:
            # Each attempt may copy the store into memory, so even a budget waits longer for a large one.
            if self.budgets and (self._changed or self._has_endings):
                return waited >= max(_SAVE_FOR_A_BUDGET, 20 * self._cpu_seconds)
            return waited >= _SAVE_AFTER_A_FAILURE and bool(is_followed or self._changed or self._unsaved)
        if is_followed and (self._figures is None or self._figures.terms != self._terms):
            return True
        if self._changed or self._unsaved:
            return waited >= self._pause() or len(self._unsaved.items) >= _MANY_ITEMS
        if not is_followed or self._is_catching_up or now.t - self._looked_t < _LOOK_FOR_COMMANDS:
            return False
        self._looked_t = now.t
        return _stamp_of(self._folder) != self._stamp

    def _pause(self) -> float:
        if self.budgets:
            return _SAVE_FOR_A_BUDGET
        return _SAVE_ENDINGS if self._has_endings else _SAVE_OPEN_RUNS

    @property
    def _is_catching_up(self) -> bool:
        return self.catch_up is not None and self.catch_up.is_running

    def _begin_save(self, now: Now) -> None:
        # A run that is still being read has only part of its past, which matters unless its replies have ids.
        for key in [key for key, run in self._changed.items() if itemizes(key.source) or not run.reading.behind]:
            self._take(key)
        if self._sums.terms != self._terms:
            self._sums = DaySums(self._terms)
        batch = self._unsaved
        self._unsaved = _Unsaved()
        self._has_endings = False
        self._saved_t = now.t
        work = partial(_save, self._folder, batch, self._sums, with_past=not self._is_catching_up)
        self._saving = (threads.start(work), batch)


def _save(folder: Path, batch: _Unsaved, sums: DaySums, *, with_past: bool) -> _Saved:
    stamp = _stamp_of(folder)
    began = time.thread_time()
    figures, problem, is_kept = with_usage_store(folder, partial(_write, batch, sums, with_past))
    if problem and is_kept:
        log.error("usage_corrupt", reason=problem)
        problem = ""
    # Without a stamp the store is looked at again, and the past is added up then.
    return _Saved(figures, problem, stamp if with_past else None, time.thread_time() - began)


def _write(batch: _Unsaved, sums: DaySums, with_past: bool, store: UsageStore) -> _Figures:
    known_revision = sums.revision
    sums.revision = None
    store.use_small_cache()
    was_changed_by_another = store.begin() != known_revision
    items = defaultdict(list)
    for key, item in batch.items:
        items[key].append(item)
    for key, usage in batch.runs.items():
        posting = Posting(store, key)
        posting.add(items[key])
        posting.finish(usage, is_whole_reading=False)
    store.add_pages(batch.pages)
    changes = [] if was_changed_by_another else store.changes()
    revision = store.commit()
    if was_changed_by_another:
        sums.start_over(store)
    for before, after in changes:
        sums.replace(before, after)
    if with_past:
        sums.add_up_past(store)
    sums.revision = revision
    return _Figures(sums.terms, sums.cost, sums.spent.fact(sums.terms.began_at, sums.terms.ends_at), sums.published())


def _stamp_of(folder: Path) -> Stamp | None:
    try:
        return stamp_of(os.stat(folder / FILE))
    except OSError:
        return None


def _decode_spent(saved: bytes) -> f.Spent | None:
    try:
        return msgspec.json.decode(saved, type=f.Spent)
    except (msgspec.DecodeError, TypeError):
        return None
