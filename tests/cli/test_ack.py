"""`ack`, and the marks and filters of the lists."""

import pytest

from crewwatch.store.marks import ACKS


@pytest.fixture
def lost(night):
    """Two projects that have each lost a worker. Gives their alerts by project."""
    night.configure("", [night.folder / "blog/.crew"])
    for root in (night.root, night.folder / "blog/.crew"):
        run = night.run(root)
        run.start("build")
        run.complete_after_sigkill("build")
    night.wait(5)
    return {message.project: message for _, message in night.heard if message.rule == "worker_died"}


def projects(command, *words):
    return [alert["project"] for alert in command("alerts", "--json", *words).json]


def test_an_ack_needs_no_daemon_and_clears_the_active_lists(night, command, lost):
    night.stop()
    assert "Acknowledged 1 alert" in command("ack", lost["blog"].short_id).out
    assert projects(command) == [alert["project"] for alert in command("status", "--json").json["alerts"]] == ["shop"]
    (acked,) = command("alerts", "--all", "--project", "blog", "--rule", "worker_died", "--json").json
    assert f"{acked['short_id']} " in command("alerts", "--all").out
    assert " acked " in command("status", "--all").out
    command("ack", lost["blog"].id)
    assert command("alerts", "--all", "--run", lost["blog"].run, "--json").json[0]["acked_at"] == acked["acked_at"]
    assert [alert["project"] for alert in command("ack", "--all", "--json").json] == ["shop"]
    assert command("alerts").out == "No active alerts.\n"


def test_an_escalation_pages_again(night, command):
    night.configure("[rules.stalled]\nmodel = '10s'")
    night.run().begin("build")
    night.wait(12)
    assert [alert["severity"] for alert in command("ack", "--all", "--json").json] == ["medium"]
    assert command("alerts", "--json").json == []
    night.wait(14)
    assert [(alert["severity"], alert["acked_at"]) for alert in command("alerts", "--json").json] == [("high", None)]
    assert night.heard[-1].message.severity == "high"


def test_one_wrong_id_acknowledges_nothing(command, lost):
    assert "No alert on this host has the id zzz" in command("ack", lost["blog"].id, "zzz", expect=2).err
    assert len(projects(command)) == 2


def test_a_damaged_file_of_acks_hides_no_alert_and_is_not_overwritten(night, command, lost):
    ACKS.path(night.state).write_text("{")
    assert len(projects(command)) == 2
    assert "acks.json cannot be read" in command("ack", "--all", expect=2).err


def test_a_silence_for_a_project_marks_its_alerts_and_mutes_its_next(night, command, lost):
    made = command("silence", "--for", "1h", "--project", "blog", "--json").json
    status = command("status", "--json").json
    assert {alert["project"]: alert["silenced_by"] for alert in status["alerts"]} == {"shop": None, "blog": made["id"]}
    assert status["silences"] == [made]
    assert command("alerts").out.count("(silenced)") == 1
    for root in (night.root, night.folder / "blog/.crew"):
        night.run(root).fail("docs")
    night.wait(5)
    assert [message.project for _, message in night.heard if message.task == "docs"] == ["shop"]


def test_a_roots_labels_add_to_the_hosts(night):
    night.configure(f"[labels]\nteam = 'all'\nsite = 'ams'\n[roots.'{night.root.parent}'.labels]\nteam = 'shop'")
    night.run().fail("build")
    night.wait(5)
    assert night.heard[0].message.labels == {"team": "shop", "site": "ams"}


@pytest.mark.parametrize("label", ["severity = 'x'", "'a-b' = 'x'", "__name__ = 'x'", "team = 1", 'team = "a\\nb"'])
def test_a_label_that_would_break_an_output_is_refused(cli, tmp_path, label):
    (tmp_path / "labels.toml").write_text(f"[labels]\n{label}")
    assert "bad label labels." in cli("rules", "--config", tmp_path / "labels.toml", expect=2).err


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("ack", "either the ids"),
        ("ack abc --all", "either the ids"),
        ("alerts --rule stalld", "Did you mean stalled?"),
        ("silence --list --rule stalled", "goes with --for"),
        ("silence --remove abcd --comment why", "goes with --for"),
        ("silence --for 1h --host web9", "add --fleet"),
        ("silence --for 8d --mqtt mqtt://127.0.0.1:1", "a week at most"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(command, lost, words, error):
    assert error in command(*words.split(), expect=2).err


def test_a_common_flag_that_a_command_has_no_use_for_is_named(command):
    assert "--state-dir has no effect here" in command("rules").err
    assert "--state-dir has no effect here" in command("alerts", "--fleet", expect=2).err
