"""Which rules apply to a run, and whose settings win."""

import pytest

from crewwatch.core.alerting.catalog import Judging, RuleCatalog
from crewwatch.core.alerting.causes import repeats_of
from crewwatch.core.alerting.policy import Policy, parse_severity
from crewwatch.core.model.facts import RunKey, RunStatus
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RunState
from crewwatch.core.rules.base import Rule, Signal, duration_limit


def nothing(*_):
    return None


def rule(name="slow", **checks):
    return Rule(name, "condition", "medium", "Made up.", {"after": duration_limit("1s", "how long")}, **checks)


def catalog(*rules, **fields):
    return RuleCatalog({"toy": Judging(signals=frozenset({Signal.LEADER}), rules=rules, **fields)})


def after(seconds):
    return {"slow": {"after": f"{seconds}s"}}


def limit(policy, root="/work/shop/.crew", source="toy", **status):
    run = Run(RunKey(source, root, "run"), RunStatus(RunState.RUNNING, 0, **status))
    return policy.for_run(run).all["slow"].limits["after"]


def test_each_layer_of_settings_overrides_the_one_before():
    slow = rule(run=nothing)
    assert limit(Policy(catalog(slow))) == 1
    with_defaults = catalog(slow, defaults=after(2), attended_defaults=after(3))
    policy = Policy(with_defaults)
    assert [limit(policy, attended=attended) for attended in (None, True, False)] == [2, 3, 2]
    assert policy.rules(source="toy").all["slow"].limits == {"after": 2}
    policy = Policy(with_defaults, after(4), {"/*/shop": after(6), "/wor?": after(5), "/work/shop/x": after(7)})
    assert [limit(policy, root, attended=True) for root in ("/home", "/work", "/work/shop/.crew")] == [4, 5, 6]


@pytest.mark.parametrize(
    ("pattern", "path", "applies"),
    [
        ("/work/shop", "/work/shop", True),
        ("/work/shop", "/work/shop/a/b", True),
        ("/work/shop", "/work/shopping", False),
        ("/work/shop", "/work", False),
        ("/work/*/api", "/work/shop/api/.crew", True),
        ("/work/[old]", "/work/[old]/.crew", True),
        ("*", "", False),
    ],
)
def test_a_roots_settings_apply_at_and_below_it_to_a_runs_root_or_its_working_folder(pattern, path, applies):
    policy = Policy(catalog(rule(run=nothing)), roots={pattern: after(2)})
    assert limit(policy, root=path) == limit(policy, root="", folder=path) == (2 if applies else 1)
    assert policy.rules().all["slow"].limits["after"] == 1


@pytest.mark.parametrize(("checks", "seconds"), [(["host"], 1), (["host", "run"], 2), (["task"], 2)])
def test_a_rule_about_the_whole_host_takes_no_settings_from_a_root(checks, seconds):
    assert limit(Policy(catalog(rule(**dict.fromkeys(checks, nothing))), roots={"/work": after(2)})) == seconds


@pytest.mark.parametrize("subject", ["host", "run", "task", "ended", "tree"])
def test_only_enabled_rules_are_checked(subject):
    rules = catalog(rule(**{subject: nothing}))

    def checks(policy):
        listed = getattr(policy.rules("/work", "toy"), subject)
        return [function for configured, function in listed if configured.rule.name == "slow"]

    enabled = Policy(rules, {"slow": {"enabled": True}})
    assert checks(Policy(rules)) == [nothing]
    assert checks(Policy(rules, {"slow": {"enabled": False}})) == []
    assert checks(enabled.without(["slow"]).without(["stalled"])) == []


def test_leaving_rules_out_keeps_the_other_settings():
    policy = Policy(catalog(rule(run=nothing)), after(2), {"/work": after(3)}).without(["stalled"])
    assert (limit(policy, "/home"), limit(policy, "/work")) == (2, 3)


def test_a_framework_gets_its_own_rules_and_the_shared_ones_that_it_has_signals_for():
    own_stalled = rule("stalled")
    rules = catalog(rule(), own_stalled)
    toy, unknown, every = (rules.rules_for(source) for source in ("toy", "unknown", ""))
    assert toy["stalled"] is own_stalled
    assert {name: configured.rule for name, configured in Policy(rules).rules(source="toy").all.items()} == toy
    assert unknown["stalled"] is every["stalled"] is not own_stalled
    names = {"slow", "leader_died", "graph_deadlock"}
    assert [names - found.keys() for found in (toy, unknown, every)] == [{"graph_deadlock"}, {"slow"}, set()]


def test_frameworks_may_bring_the_same_row():
    judging = Judging(signals=frozenset(), rules=(rule(),), causes=(repeats_of("slow", "Why."),))
    rows = RuleCatalog({"one": judging, "two": judging}).causes.rows
    assert [(row.name, row.reason) for row in rows if "slow" in row.causes] == [("slow_burst", "Why.")]


@pytest.mark.parametrize(
    "mistake",
    [
        {"hints": {"slow:odd": "Look."}},
        {"defaults": {"slowly": {}}},
        {"defaults": {"slow": {"before": "1s"}}},
        {"attended_defaults": {"slow": {"before": "1s"}}},
    ],
    ids=str,
)
def test_a_framework_that_names_what_does_not_exist_is_refused(mistake):
    catalog(rule(), defaults={"slow": {"enabled": False, "severity": "low", "after": "2s"}})
    with pytest.raises(ValueError, match="slow"):
        catalog(rule(), **mistake)


def test_a_severity_may_be_written_in_any_case():
    assert [parse_severity(word) for word in ("low", "Medium", "HIGH")] == ["low", "medium", "high"]
    with pytest.raises(ValueError, match=r'^write "low", "medium" or "high"$'):
        parse_severity("urgent")
