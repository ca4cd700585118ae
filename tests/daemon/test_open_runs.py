"""Which runs hold the live slots, and since when a root counts as watched."""

import json
from functools import partial

import pytest

from crewwatch.daemon import open_runs


def finished_with_a_blind_spot(night):
    run = night.run(schemaVersion=2)
    run.set_status("completed")
    return run


def never_understood(night):
    run = night.run(watched=False)
    run.write("manifest.json", b"{", "wb")
    night.proc.kill(run.leader)
    return run


@pytest.mark.parametrize("dead_weight", [finished_with_a_blind_spot, never_understood])
def test_runs_that_are_not_live_give_way_to_one_that_is(night, monkeypatch, dead_weight):
    monkeypatch.setattr(open_runs, "MAX_OPEN_RUNS", 3)
    healthy = night.run()
    for _ in range(2):
        dead_weight(night)
    night.wait(15)
    assert len(night.of("monitor_blind", state="firing")) == 2
    night.run().complete_after_sigkill("build")
    night.wait(2)
    assert night.pages() == [("worker_died", "build")]
    assert night.view(healthy).status == "running"
    assert not night.of("monitor_blind", run=None)


def test_live_runs_past_the_limit_wait_and_are_reported(night, monkeypatch):
    monkeypatch.setattr(open_runs, "MAX_OPEN_RUNS", 1)
    first, second = night.run(), night.run()
    second.complete_after_sigkill("build")
    night.wait(15)
    assert night.told() == [("medium", "monitor_blind", None)]
    first.set_status("completed")
    night.wait(10)
    assert night.pages() == [("worker_died", "build")]


def test_a_finished_run_is_not_followed_for_ever_for_its_blind_spot(night):
    finished_with_a_blind_spot(night)
    night.wait(10)
    assert len(night.monitor.run_views()) == 1
    night.pass_time(600)
    night.wait(1)
    assert night.monitor.run_views() == []


@pytest.mark.parametrize("when", ["before the run", "during the run", "while the daemon is down"])
def test_a_clock_that_was_ahead_at_first_start_mutes_no_later_failure(night, when):
    night.wall += 3600
    night.wait(2)
    run = night.run() if when == "during the run" else None
    if when == "while the daemon is down":
        night.stop()
    night.wall -= 3600
    night.wait(2)
    run = run or night.run()
    run.fail("build")
    run.end_failed()
    night.wait(10)
    assert [rule for _, rule, _ in night.told()] == ["task_failed"]


def test_a_clock_that_starts_in_1970_does_not_make_news_of_old_failures(night):
    night.wall -= 86400
    old = night.run(watched=False)
    old.fail("build")
    old.end_failed()
    night.wall += 86400
    night.wait(2)
    night.stop()
    true_time = night.wall
    night.wall = 100.0
    night.wait(5)
    night.wall = true_time
    night.wait(5)
    assert night.told() == []


def reply_with_its_event(night, run, task):
    """The night has no file events of its own."""
    run.reply(task)
    (reader,) = night.monitor.runs.readers.values()
    reader.inner._on_task_change(task, "events.jsonl")


def test_a_write_that_no_event_tells_of_is_found_while_other_events_keep_coming(night):
    run = night.run()
    for task in ("build", "docs"):
        run.begin(task)
    night.wait(2)
    run.api_error("build", 3)
    night.wait(3, partial(reply_with_its_event, night, run, "docs"))
    assert night.told() == [("medium", "api_error_storm", "build")]


def test_a_new_transcript_does_not_wait_for_a_sweep_while_other_events_keep_coming(night, monkeypatch):
    monkeypatch.setattr(open_runs, "_TICKS_PER_BUSY_SWEEP", 1000)
    run = night.run()
    run.begin("docs")
    run.start("build", run.spawn("build").pid)
    night.wait(2)
    error = {"type": "message_end", "message": {"role": "assistant", "stopReason": "error", "errorMessage": "429"}}
    run.transcript("build.attempt-0.jsonl").write_text(3 * (json.dumps(error) + "\n"))
    night.wait(2, partial(reply_with_its_event, night, run, "docs"))
    assert night.told() == [("medium", "api_error_storm", "build")]
