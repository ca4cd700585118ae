"""Gemini CLI: two processes that name no conversation, and replies that are written three times."""

import json

import msgspec
import pytest

from crewwatch.core.units import iso
from tests.sources.conversations.test_usage import read_all, tokens_of
from tests.support.gemini import GeminiTalk


@pytest.fixture
def kind():
    return GeminiTalk


def test_their_prompts_tell_twins_apart(night, start):
    victim, other = start(text="Mend the basket"), start(text="Mend the till")
    other.work()
    victim.work()
    night.wait(4)
    victim.kill()
    night.wait(3)
    page = night.first("worker_died").message
    assert (page.run, page.context["pid"]) == (victim.run, victim.process.pid)
    assert (len(night.told()), night.task(other, "agent").pid) == (1, other.process.pid)


def test_bytes_that_the_child_receives_are_no_stall(night, start):
    job = start().work()
    job.child.streaming = 500
    night.wait(25)
    assert night.told() == []
    job.child.streaming = 0
    night.wait(18)
    assert night.told() == [("medium", "stalled", "agent")]


def test_a_start_with_no_prompt_is_no_run(night, start):
    start(attended=True).open()
    night.wait(10)
    assert night.monitor.run_views() == []


def test_text_before_a_call_is_no_answer(night, start):
    job = start().work()
    job.call("make", text="I will build it.")
    night.wait(6)
    assert (night.task(job, "agent").phase, night.task(job, "agent").tool_calls) == ("tool", 3)


def test_a_command_with_no_process_waits_for_approval(night, start):
    start(attended=True).work().call("rm -r build")
    night.wait(18)
    assert night.told() == [("medium", "waiting_for_human", "agent")]


def test_the_error_report_names_the_cause_where_the_kernel_gives_no_exit_code(night, start):
    job = start().work()
    night.wait(4)
    job.fail("login")
    job.vanish()
    night.wait(3)
    assert night.pages() == [("provider_refused", "agent")]


def test_an_earlier_jobs_error_report_explains_no_death(night, start):
    job = start().work()
    job.fail("login")
    night.wait(11)
    job.exit(1)
    night.wait(3)
    assert night.pages() == [("worker_died", "agent")]


def test_the_turn_limit_is_named(night, start):
    job = start().work()
    night.wait(4)
    job.exit(53)
    night.wait(3)
    assert "limit of turns" in night.first("task_failed").message.summary


@pytest.mark.parametrize(("goes_on", "pages"), [(False, [("task_failed", "agent")]), (True, [])])
def test_its_loop_detector_fails_a_job_unless_that_goes_on(night, start, goes_on, pages):
    job = start().work()
    job.message("user", [{"text": "System: Potential loop detected. Take a step back."}])
    night.wait(4)
    if goes_on:
        job.answer()
    job.exit()
    night.wait(3)
    assert (night.pages(), night.view(job).lower_bounds) == (pages, True)


@pytest.mark.parametrize(("has_answered", "status"), [(True, "idle"), (False, "running")])
def test_the_turns_that_a_compression_repeats_are_no_new_work(night, start, has_answered, status):
    talk = start(attended=True).work()
    if has_answered:
        talk.answer()
    night.wait(4)
    talk.message("user", [{"text": "A summary"}])
    talk.message("gemini", [{"text": "Got it. Thanks for the additional context!"}], tokens=None)
    talk.message("user", [{"text": "A prompt that is kept"}])
    talk.message("gemini", [{"text": "Its answer"}], tokens=None)
    talk.write(**{"$patch": {"removeIds": []}})
    night.wait(4)
    view = night.view(talk)
    assert (view.status, view.lower_bounds, msgspec.to_builtins(view.tokens)) == (status, True, talk.tokens)


def test_a_document_that_is_rewritten_and_then_copied_into_lines_counts_once(night, start):
    talk = start(attended=True)
    document = talk.path.with_suffix(".json")
    header = {"sessionId": talk.run, "startTime": iso(night.wall)}
    messages = {}

    def rewrite(**row):
        messages[row.get("id")] = row
        document.parent.mkdir(parents=True, exist_ok=True)
        document.write_text("")
        night.wait(1)
        document.write_text(json.dumps(header | {"messages": [it for it in messages.values() if "id" in it]}, indent=2))

    talk.write = rewrite
    talk.work().answer()
    night.wait(5)
    assert (msgspec.to_builtins(night.view(talk).tokens), night.task(talk, "agent").tool_calls) == (talk.tokens, 2)
    del talk.write
    for row in messages.values():
        talk.write(**row)
    talk.work(1).answer()
    night.wait(6)
    assert (msgspec.to_builtins(night.view(talk).tokens), night.task(talk, "agent").tool_calls) == (talk.tokens, 3)
    assert (tokens_of(read_all(talk.root)), night.told()) == (talk.tokens, [])
