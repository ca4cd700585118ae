"""Silences that are no stall: a person's approval, subagents and work in the background."""

import pytest

from tests.support.conversations import ClaudeTalk, CodexTalk, PiTalk, watch


def test_claude_code_says_when_it_waits_for_a_person(night):
    talk = ClaudeTalk(night, attended=True).work()
    talk.call("rm -r build")
    talk.say("waiting", "permission prompt")
    night.wait(30)
    assert night.told() == [("medium", "waiting_for_human", "agent")]
    talk.say("busy")
    night.wait(5)
    assert night.of("waiting_for_human", state="resolved")


def test_a_dialog_after_the_answer_is_only_an_offer(night):
    talk = ClaudeTalk(night, attended=True).work()
    talk.answer()
    talk.say("waiting", "dialog open")
    night.wait(30)
    assert (night.view(talk).status, night.told()) == ("idle", [])


def test_escape_before_the_first_token_leaves_no_row_and_no_stall(night):
    talk = ClaudeTalk(night, attended=True).work(0)
    night.wait(4)
    talk.say("idle")
    night.wait(30)
    assert (night.view(talk).status, night.told()) == ("idle", [])


def test_a_codex_call_with_no_process_waits_for_approval_and_one_with_a_process_can_stall(night):
    talk = CodexTalk(night, attended=True).work()
    talk.call("touch /etc/motd")
    night.wait(30)
    assert night.told() == [("medium", "waiting_for_human", "agent")]
    talk.result("done")
    talk.command()
    night.wait(26)
    assert night.told()[1:] == [("medium", "stalled", "agent")]


def test_a_script_with_no_command_is_an_approval_only_past_its_hand_back(night):
    watch(night, '[rules.waiting_for_human]\nafter = "5s"', [CodexTalk])
    talk = CodexTalk(night, attended=True).work()
    talk.call('// @exec: {"yield_time_ms": 15000}\nawait tools.mcp__docs__search()', tool="exec")
    night.wait(17)
    assert night.told() == []
    night.wait(8)
    assert night.told() == [("medium", "waiting_for_human", "agent")]


def test_a_long_call_of_an_unseen_agent_may_be_an_approval(night):
    ClaudeTalk(night, attended=True, started=False).work().call("make")
    night.wait(30)
    assert night.told() == []


def test_a_deliberate_pause_is_no_stall(night):
    CodexTalk(night).work().call("3600", tool="sleep")
    night.wait(30)
    assert night.told() == []


def test_a_job_that_has_answered_may_stay_for_its_background_work(night):
    job = ClaudeTalk(night).work()
    job.call("make")
    result = {"type": "tool_result", "tool_use_id": job.calls.pop(), "content": "It runs in the background."}
    job.message("user", [result], toolUseResult={"backgroundTaskId": "b1"})
    job.answer(busy=True)
    build = night.proc.spawn("make", job.process, cpu=80, rss=5e6)
    night.wait(30)
    assert (night.view(job).status, night.told()) == ("running", [])
    night.proc.kill(build)
    job.kill()
    night.wait(2)
    assert night.pages() == [("worker_died", "agent")]


@pytest.mark.parametrize("kind", [ClaudeTalk, CodexTalk])
def test_a_subagent_is_a_task_and_its_stall_is_not_its_parents(night, kind):
    parent = kind(night).work()
    parent.call("delegate")
    child = parent.delegate("helper").work()
    night.wait(20)
    (name,) = {task.id for task in night.view(parent).tasks} - {"agent"}
    assert night.told() == [("medium", "stalled", name)]
    child.answer()
    night.wait(6)
    assert (night.task(parent, name).status, night.task(parent, name).tokens.output) == ("completed", 120)
    assert len(night.monitor.run_views()) == 1


def test_a_request_that_is_sent_again_has_failed(night):
    talk = ClaudeTalk(night, attended=True).work()
    for _ in range(5):
        assert night.told() == []
        talk.write(type="api-request", querySource="repl_main_thread", requestDigest="same")
        night.wait(2)
    night.wait(2)
    assert night.told() == [("medium", "api_error_storm", "agent")]


def test_an_error_that_pi_retries_does_not_end_the_turn(night):
    watch(night, "[rules.stalled]\nmodel = '18s'")
    talk = PiTalk(night, attended=True).work()
    for backoff in (2, 4, 8):
        talk.fail("overloaded")
        night.wait(backoff)
    talk.answer()
    night.wait(20)
    assert night.told(low=True) == []


@pytest.mark.parametrize(("tool", "rules"), [("BashOutput", []), ("TaskOutput", []), ("Grep", ["tool_loop"])])
def test_asking_again_and_again_for_a_background_commands_output_is_no_loop(night, tool, rules):
    job = ClaudeTalk(night).work(0)
    for _ in range(12):
        job.call("build", tool)
        job.result("still running")
        night.wait(1)
    assert [rule for _, rule, _ in night.told()] == rules
