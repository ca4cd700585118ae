"""The daemon's running sums equal a fresh count, and a change costs the same however full the day is."""

import random
from contextlib import closing

import msgspec
import pytest

from crewwatch.core.days import midnight
from crewwatch.core.model.facts import TokenCount
from crewwatch.core.model.timesheet import QUARTER, RunUsage, TimesheetEntry
from crewwatch.usage.days import DaySums, DayTerms
from crewwatch.usage.store import Page, UsageStore
from crewwatch.usage.totals import Splitter

TODAY = int(midnight(1.8e9))
TERMS = DayTerms(TODAY, midnight(1.8e9, 1), {}, ["", "/work/shop"], publishes=True)


@pytest.fixture
def store():
    with closing(UsageStore.in_memory()) as store:
        yield store


def counted_afresh(store):
    sums = DaySums(TERMS)
    sums.start_over(store)
    sums.add_up_past(store)
    return sums


def save(store, sums, name, entries, folder="/work/shop", pages=()):
    store.begin()
    store.enter(name, as_guest=False)
    store.put(name, RunUsage("pi", "/home/.pi", name, folder, list(entries), []))
    store.add_pages(pages)
    for before, after in store.changes():
        sums.replace(before, after)
    store.commit()
    sums.add_up_past(store)


def test_running_sums_equal_a_fresh_count(store):
    chance = random.Random(1)
    sums = counted_afresh(store)
    runs = {name: {} for name in "abcdef"}
    for step in range(80):
        name = chance.choice("abcdef")
        key = (TODAY + QUARTER * chance.randrange(-3, 5), chance.choice(["big", "small"]))
        tokens = TokenCount(step + 1)
        runs[name][key] = chance.choice(
            [TimesheetEntry(*key, tokens, reported=step / 4), TimesheetEntry(*key, tokens, 0, tokens)]
        )
        pages = [Page(str(step), chance.choice([name, ""]), TODAY + step)] * (step % 7 == 0)
        save(store, sums, name, runs[name].values(), "/work/shop" if name < "c" else "/work/blog", pages)
        afresh = counted_afresh(store)
        assert (sums.cost, sums.published()) == (afresh.cost, afresh.published())
        assert sums.spent.fact(TODAY, 0) == afresh.spent.fact(TODAY, 0)
    assert len(msgspec.json.decode(max(sums.published().values()))["rows"]) > 2


def test_one_more_run_does_not_add_up_the_others_again(store, monkeypatch):
    sums = counted_afresh(store)
    entries = [TimesheetEntry(TODAY, "big", TokenCount(1), reported=1)]
    for number in range(100):
        save(store, sums, str(number), entries)
    looked_at = set()
    rows = Splitter.rows

    def noting(splitter, runs, *period):
        runs = list(runs)
        looked_at.update(run.identity for run in runs)
        return rows(splitter, runs, *period)

    monkeypatch.setattr(Splitter, "rows", noting)
    save(store, sums, "last", entries)
    assert (looked_at, sums.cost) == ({"last"}, 101)
