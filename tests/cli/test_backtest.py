"""`backtest`: the files alone, on their own clock."""

import json
from collections import Counter

import pytest

from crewwatch.core.units import epoch
from tests.support.conversations import TALKS, ClaudeTalk


@pytest.fixture
def backtest(night, cli):
    """The night's clock is set back two days, and no monitor ever runs."""
    night.wall -= 2 * 86400

    def run(*words):
        return cli("backtest", "--config", night.settings_file, *words)

    return run


def told(result):
    return [(alert["severity"], alert["rule"]) for alert in result.json["alerts"] if alert["severity"] != "low"]


def stall(night, minutes):
    run = night.run(watched=False)
    run.begin("build")
    night.pass_time(60 * minutes)
    run.succeed("build")
    run.set_status("completed")
    return run


def test_a_stall_is_announced_when_it_would_have_been(night, backtest):
    began = night.wall
    run = stall(night, 7)
    result = backtest("--json")
    assert told(result) == [("medium", "stalled"), ("high", "stalled")]
    medium, high = (alert for alert in result.json["alerts"] if alert["rule"] == "stalled")
    assert (high["run"], high["task"], high["host"], high["late"]) == (run.name, "build", "devbox", False)
    assert 180 <= epoch(medium["at"]) - began < 200
    assert 360 <= epoch(high["at"]) - began < 400
    assert result.json["agent_hours"] == pytest.approx(7 / 60, abs=0.001)
    assert {"rule": "stalled", "high": 1, "medium": 0, "low": 0} in result.json["rules"]
    assert "1 run with 0.1 agent-hours would have raised 1 page and 0 medium alerts." in backtest().out


def test_other_settings_and_another_period(night, backtest):
    stall(night, 7)
    assert "No run was found" in backtest("--since", "1d").out
    night.configure("[rules.stalled]\nmodel = '8m'")
    assert told(backtest("--json", "--since", "all")) == []


def test_a_run_that_simply_stops_is_unknown(night, backtest):
    run = night.run(watched=False)
    run.begin("build")
    assert (told(result := backtest("--json")), result.json["runs"]) == ([], 1)


def test_a_failure_is_one_page_and_an_outage_across_runs_is_too(night, backtest):
    runs = [night.run(watched=False) for _ in range(3)]
    for run in runs:
        run.begin("build")
        run.api_error("build", 9)
    night.pass_time(60)
    for run in runs:
        run.succeed("build")
    night.pass_time(3600)
    failed = night.run(watched=False)
    failed.fail("build")
    failed.end_failed()
    pages = [rule for severity, rule in told(backtest("--json")) if severity == "high"]
    assert pages == ["api_error_storm", "task_failed"]


@pytest.mark.parametrize("kind", TALKS, ids=lambda talk: talk.source)
def test_a_turn_that_failed_is_announced_and_the_wait_for_the_next_prompt_is_not(night, backtest, kind):
    talk = kind(night, attended=True).work()
    talk.fail("login")
    night.pass_time(7200)
    talk.work().answer()
    result = backtest("--json", "--root", talk.root)
    assert told(result) == [("medium", "provider_refused")]
    assert result.json["agent_hours"] < 0.01


def test_a_subagent_that_has_answered_is_not_stalled_while_its_parent_goes_on(night, backtest):
    talk = ClaudeTalk(night).work()
    talk.delegate("survey").work().answer()
    for _ in range(20):
        night.pass_time(60)
        talk.call(f"make part{night.second}")
        talk.result("ok")
    talk.answer()
    assert told(backtest("--json", "--root", talk.root)) == []


def test_an_unreadable_file_is_named_and_raises_nothing(night, backtest):
    stall(night, 0).write("tasks.json", b"{", "wb")
    result = backtest("--json")
    assert told(result) == []
    assert "tasks.json cannot be read" in result.err


def test_the_real_transcripts_cost_few_pages_and_every_failed_turn_is_announced(corpus, transcripts, cli):
    files = json.loads((corpus / "data/transcripts/expected.json").read_text())["conversations"]
    alerts = cli("backtest", "--since", "all", "--root", transcripts, "--json").json["alerts"]

    def real(run):
        own = (file for file in files if run and run in file["file"])
        return Counter(item["kind"] for file in own for item in file["incidents"] if item["label"] == "real")

    assert len({alert["id"] for alert in alerts if alert["severity"] == "high" and not real(alert["run"])}) <= 2
    endings = Counter(alert["run"] for alert in alerts if alert["rule"] in {"task_failed", "provider_refused"})
    assert sum(min(count, real(run)["turn_ended_on_api_error"]) for run, count in endings.items()) == 7
    assert [alert["summary"] for alert in alerts if alert["rule"] in {"tool_loop", "no_progress"}] == []


def test_reading_in_small_pieces_changes_nothing(night, backtest, monkeypatch):
    talk = ClaudeTalk(night, started=False).work(5)
    for name in ("b", "a"):
        night.pass_time(400)
        helper = talk.delegate(name).work(5)
        night.pass_time(700)
        helper.answer()
        talk.work(5)
    talk.fail("login")
    words = ("--json", "--root", talk.root)
    whole = backtest(*words).json
    monkeypatch.setattr("crewwatch.history.backtest._PIECE", 1000)
    monkeypatch.setattr("crewwatch.sources.conversations.transcripts._SLICE", 1000)
    assert backtest(*words).json == whole
    monkeypatch.setattr("crewwatch.history.recording._FACTS_IN_A_BLOCK", 7)
    assert backtest(*words).json == whole
    assert len(whole["alerts"]) > 1


@pytest.mark.parametrize("agent", TALKS)
def test_a_transcript_as_the_root_is_not_taken_for_a_database(night, backtest, agent):
    job = agent(night).work()
    job.answer()
    printed = backtest("--root", job.path, "--since", "7d", "--json")
    assert (printed.err, printed.json["runs"]) == ("", 1)
