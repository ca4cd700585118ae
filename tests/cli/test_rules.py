"""`rules`."""

from crewwatch.core.alerting.notices import NOTICES
from crewwatch.sources.registry import CATALOG


def test_every_rule_is_listed_once_under_a_subject(cli):
    printed = cli("rules").out
    names = [line.split()[0] for line in printed.splitlines() if line.startswith("  ") and line[2] != " "]
    assert sorted(names) == sorted([*CATALOG.rules, *NOTICES])
    assert printed.index("\nLoops\n") < printed.index("  tool_loop") < printed.index("\nResults\n")
    assert printed.index("\nOnly for rummy\n") < printed.index("  dispatch_500")


def test_an_alert_about_delivery_is_explained_with_its_settings(cli, tmp_path):
    settings = tmp_path / "settings.toml"
    settings.write_text("[rules.host_offline]\nafter = '2m'\nseverity = 'medium'")
    printed = cli("rules", "host_offline", "--config", settings).out
    assert printed.startswith("host_offline: a condition, medium")
    assert "after = 2m" in printed
    assert cli("rules", "output_failing", "--json").json[0]["subject"] == "Delivery and the fleet"


def test_a_source_has_its_own_rules_and_limits(cli):
    limits = {rule["name"]: rule["limits"] for rule in cli("rules", "--source", "codex", "--json").json}
    assert (limits["stalled"]["model"], "provider_refused" in limits, "model_cascade" in limits) == (600, True, False)


def test_one_rule_is_explained_with_the_defaults_that_differ(cli):
    printed = cli("rules", "api_error_storm").out
    assert "errors = 3: errors in a row" in printed
    assert "codex: 5, or 4 while a person has it open" in printed
    assert [rule["name"] for rule in cli("rules", "stalled", "--json").json] == ["stalled"]
    assert "Did you mean stalled?" in cli("rules", "staled", expect=2).err
    assert "It is for rummy" in cli("rules", "dispatch_500", "--source", "pi", expect=2).err
