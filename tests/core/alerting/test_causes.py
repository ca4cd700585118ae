"""Every row of the table of causes hides what its case says, and nothing else."""

from functools import cache
from itertools import product

import pytest

from crewwatch.core.alerting.inhibition import CauseTable
from crewwatch.core.alerting.lifecycle import Lifecycle
from crewwatch.core.alerting.policy import ConfiguredRule
from crewwatch.core.alerting.wording import FoundBreach
from crewwatch.core.model.facts import Now, Silence
from crewwatch.core.model.host import Host
from crewwatch.core.rules.breach import Breach, Identity, Label
from crewwatch.sources.registry import CATALOG
from tests.core.alerting.cause_cases import CASES, FOR_EVER, JOINS, Needs

ROWS = {row.name: row for row in CATALOG.causes.rows}
RULES = [*CATALOG.rules.values(), *(rule for judging in CATALOG.frameworks.values() for rule in judging.rules)]
EVERY_ALERT = sorted(map(str, CATALOG.causes.expand(CATALOG.rules)))
A_WEEK = 7 * 86400
each_row = pytest.mark.parametrize("name", CASES)


def row_of(name):
    return JOINS.get(name, name)


@cache
def table_of(name):
    """The row by itself, because rows overlap, and another could do its work."""
    return CauseTable([ROWS[row_of(name)]], RULES)


def found(alert, key, severity="high", differing=()):
    """A breach that has every label, with the usual value unless the label is among `differing`."""
    rule, _, variety = alert.partition(":")
    labels = {label: "other" if label in differing else "usual" for label in Label}
    breach = Breach("Trouble", "Look.", severity=severity, variety=variety, labels=labels, identity=Identity(key))
    return FoundBreach(ConfiguredRule(CATALOG.rules[rule], True, None, {}, {}), None, "", breach)


def verdict(cause, effect):
    if effect.muted_by:
        assert effect.muted_by == cause.message.id
        return "muted"
    if "related" in effect.message.context:
        assert (effect.message.context["related"], effect.told) == (cause.message.id, "medium")
        return "lowered"
    assert effect.told == effect.natural
    return "announced"


def fate(table, cause, effect, *, grades=("high", "high"), differing=(), silenced=False, later=None, ends=True):
    """What becomes of the effect. With `later`, it comes so many seconds after the cause, which `ends` if it can."""
    host = Host()
    lifecycle = Lifecycle(host, table)

    def step(t, *breaches, resolve=False):
        return lifecycle.apply(None, list(breaches), lambda *_: resolve, Now(t, t))

    if silenced:
        host.silences = (Silence("quiet", until=0.5),)
    (first,) = step(0, found(cause, "cause", grades[0]))
    if later is not None:
        step(0, resolve=ends)
    (second,) = step(1 if later is None else later, found(effect, "effect", grades[1], differing))
    return verdict(first.alert, second.alert)


def pairs(name):
    case = CASES[name]
    return list(product(case.cause.split(), (case.mutes or case.lowers).split()))


def hidden(name):
    return "muted" if CASES[name].mutes else "lowered"


def test_every_row_has_a_case():
    assert ROWS.keys() == set(map(row_of, CASES)), "each row of the table of causes needs one line in cause_cases.py"
    assert all(pairs(name) for name in CASES)


@each_row
def test_each_cause_hides_each_effect_where_only_the_named_labels_are_equal(name):
    others = set(Label) - set(CASES[name].same.split())
    for cause, effect in pairs(name):
        assert fate(table_of(name), cause, effect, differing=others) == hidden(name), (cause, effect)
        for label in CASES[name].same.split():
            assert fate(table_of(name), cause, effect, differing=[label]) == "announced", (cause, effect, label)


@pytest.mark.parametrize("name", ROWS)
def test_no_other_alert_is_a_cause_or_an_effect(name):
    causes, effects = zip(*(pair for case in CASES if row_of(case) == name for pair in pairs(case)), strict=True)
    for alert in EVERY_ALERT:
        names = {alert, alert.partition(":")[0]}
        if names.isdisjoint(causes):
            assert fate(table_of(name), alert, effects[0]) == "announced", alert
        if names.isdisjoint(effects):
            assert fate(table_of(name), causes[0], alert) == "announced", alert


@each_row
def test_a_cause_hides_only_what_it_has_had_enough_notice_for(name):
    case = CASES[name]
    table = table_of(name)
    cause, effect = pairs(name)[0]
    for grades in [("medium", "high"), ("low", "high"), ("low", "medium")]:
        assert fate(table, cause, effect, grades=grades) == "announced", grades
    muted_without_a_page = case.mutes and case.needs is Needs.NOTHING_MORE
    for grades in [("medium", "medium"), ("low", "low")]:
        assert fate(table, cause, effect, grades=grades) == ("muted" if muted_without_a_page else "announced"), grades
    after_a_silence = "announced" if case.needs is Needs.A_SENT_PAGE else hidden(name)
    assert fate(table, cause, effect, silenced=True) == after_a_silence


@each_row
def test_a_cause_counts_for_its_time_and_no_longer(name):
    case = CASES[name]
    table = table_of(name)
    effect = pairs(name)[0][1]
    for cause in case.cause.split():
        is_finding = CATALOG.rules[cause.partition(":")[0]].kind == "finding"
        lasts = case.finding_lasts if is_finding else case.after_resolving
        assert fate(table, cause, effect, later=min(lasts, A_WEEK)) == (hidden(name) if lasts else "announced"), cause
        if lasts != FOR_EVER:
            assert fate(table, cause, effect, later=lasts + 0.5) == "announced", cause


@each_row
def test_a_cause_that_goes_on_firing_explains_only_what_begins_in_its_time(name):
    within = CASES[name].begins_within
    for cause, effect in pairs(name):
        if CATALOG.rules[cause.partition(":")[0]].kind == "condition":
            assert fate(table_of(name), cause, effect, later=min(within, A_WEEK), ends=False) == hidden(name)
            if within != FOR_EVER:
                assert fate(table_of(name), cause, effect, later=within + 1, ends=False) == "announced"


@each_row
def test_with_the_whole_table_a_cause_and_its_effect_that_are_found_together_are_one_page(name):
    for cause, effect in pairs(name):
        together = [found(effect, "effect"), found(cause, "cause")]
        changes = Lifecycle(Host(), CATALOG.causes).apply(None, together, lambda *_: False, Now(0, 0))
        pages = [alert.slot.key for alert, _ in changes if alert.told == "high"]
        # Where each can explain the other, either may be the page.
        either_way = any((effect, cause) in pairs(other) for other in CASES)
        assert pages == ["cause"] or (either_way and pages == ["effect"]), (cause, effect)
