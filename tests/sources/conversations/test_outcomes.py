"""Did the job get done? What a transcript's end, and its process's, come to."""

import json
import signal

import pytest

from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.units import iso
from crewwatch.history import backtest
from crewwatch.history.reading import from_files
from crewwatch.sources.registry import Choices, sources_for
from tests.support.conversations import ClaudeTalk, CodexTalk, PiTalk, watch


def ended(night, job):
    """Its outcome and reason, and each alert above low."""
    night.wait(3)
    view = night.view(job)
    return view.outcome, view.reason, [(rule, severity) for severity, rule, _ in night.told()]


def use(job, tool, arguments=None, *, text="ok", failed=False, **row):
    """One call of Claude Code's, and its result."""
    call = job.new_call()
    job.reply("tool_use", {"type": "tool_use", "id": call, "name": tool, "input": arguments or {"n": call}})
    result = {"type": "tool_result", "tool_use_id": job.calls.pop(), "content": text, "is_error": failed}
    job.message("user", [result], **row)


def deny(job, tool, arguments=None):
    use(job, tool, arguments, text="No.", failed=True, toolDenialKind="permission-rule")


def quit_unseen(job):
    """An orderly exit, on a kernel that gives no exit status."""
    job.tidy()
    job.vanish()


def running(job):
    job.work()
    job.night.wait(3)
    return job


def read_back(job):
    """With no daemon."""
    source = sources_for([str(job.root)], Choices([job.source]))[job.source]
    (listed,) = source.listing()
    ending = ending_of(from_files(source, listed.key, job.night.wall).run)
    return ending and (ending.outcome, ending.reason)


PAGE = [("false_completion", "high")]
DOUBT = [("false_completion", "medium")]
DONE = ("done", "answered", [])


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("All 12 tests pass.", DONE),
        ("", ("unfinished", "empty_answer", PAGE)),
        ("The list is written. Now let me run the tests.", ("unfinished", "stopped_early", DOUBT)),
        ("Testy są gotowe, uruchamiam je:", ("unfinished", "stopped_early", DOUBT)),
        (
            '<invoke name="Bash">\n<parameter name="command">ls</parameter>\n</invoke>',
            ("unfinished", "call_as_text", DOUBT),
        ),
    ],
)
def test_a_job_is_judged_by_its_last_answer(night, start, answer, expected):
    job = running(start())
    assert night.view(job).outcome is None
    job.answer(answer)
    job.exit()
    assert ended(night, job) == expected
    assert read_back(job) == expected[:2]


def test_a_conversation_with_a_person_has_no_outcome(night, start):
    talk = running(start(attended=True))
    talk.answer("Now let me run the tests.")
    talk.exit()
    assert ended(night, talk) == (None, None, [])


def test_exit_0_after_a_result_is_no_success(night, start):
    job = running(start())
    job.exit()
    assert ended(night, job) == ("unfinished", "no_answer", PAGE)


def test_a_job_that_ends_on_a_change_with_no_answer_is_not_announced(night, start):
    job = running(start())
    job.call("make && git commit -m ")
    job.result("1 file changed")
    job.exit()
    assert ended(night, job) == ("unknown", "ended_on_change", [])


def test_an_empty_answer_right_after_a_change_is_no_page(night, start):
    job = running(start())
    job.call("make && git commit -m ")
    job.result("1 file changed")
    job.answer("")
    job.exit()
    assert ended(night, job) == ("unfinished", "empty_answer", DOUBT)


def test_a_kill_is_a_failure_only_before_the_answer(night, start):
    early = running(start())
    early.kill(signal.SIGTERM)
    assert ended(night, early) == ("failed", "killed", [("worker_died", "high")])
    late = running(start())
    late.answer()
    late.kill(signal.SIGTERM)
    assert ended(night, late) == ("done", "answered", [("worker_died", "high")])


def test_an_error_is_the_reason_of_a_failure(night, start):
    job = running(start())
    job.fail("credit")
    job.exit(1)
    assert ended(night, job) == ("failed", "credit", [("provider_refused", "high")])


def test_a_claim_to_have_saved_a_file_needs_a_call(night, start):
    job = start()
    job.prompt()
    night.wait(3)
    job.answer("I have saved the report to reports/today.md.")
    job.exit()
    assert ended(night, job) == ("unfinished", "false_claim", DOUBT)


def test_files_that_stop_are_judged_only_once_they_are_old(night, start, monkeypatch):
    job = start(started=False).work()
    monkeypatch.setattr("time.time", lambda: night.wall + 60)
    assert read_back(job) is None
    monkeypatch.setattr("time.time", lambda: night.wall + 3600)
    assert read_back(job) == ("unfinished", "no_answer")
    job.call("make")
    assert read_back(job) == ("unknown", "no_ending")


def test_backtest_names_the_alert_that_stands_for_an_outcome(night, start, monkeypatch):
    job = start(started=False).work()
    job.answer("")
    monkeypatch.setattr("time.time", lambda: night.wall + 60)
    result = backtest.run(sources_for([str(job.root)], Choices([job.source])), night.settings, 0.0, iter)
    (alert,) = result.alerts
    assert result.outcomes == [(job.run, "shop", "unfinished", "empty_answer", alert.id)]
    # Nothing in pi's files says that nobody was there.
    assert alert.severity == ("medium" if job.source == "pi" else "high")


# Claude Code


@pytest.fixture
def claude(night):
    job = ClaudeTalk(night)
    job.prompt()
    night.wait(3)
    return job


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("-Write -Write -Write", ("unfinished", "denied", PAGE)),
        ("Read -Edit Read", ("unfinished", "denied", PAGE)),
        ("-Edit Bash -Write Bash", ("unfinished", "denied", PAGE)),
        ("TodoWrite -Bash", ("unfinished", "denied", PAGE)),
        ("Read -Bash Read -Bash", ("unfinished", "denied", DOUBT)),
        ("-Write Bash", DONE),
        ("-Write -Write tee", DONE),
        ("Edit -Bash -Bash", DONE),
        ("Read -Bash Read Grep", DONE),
        ("Read -ExitPlanMode", DONE),
    ],
)
def test_denials_count_only_if_the_job_found_no_other_way(night, claude, steps, expected):
    for step in steps.split():
        if step == "tee":
            use(claude, "Bash", {"command": "echo notes | tee plan.md"})
        else:
            (deny if step.startswith("-") else use)(claude, step.removeprefix("-"))
    claude.answer()
    quit_unseen(claude)
    assert ended(night, claude) == expected


@pytest.mark.parametrize(("begun", "expected"), [(1, ("unfinished", "plan_open", DOUBT)), (2, DONE)])
@pytest.mark.parametrize("tool", ["TodoWrite", "TaskCreate"])
def test_a_plan_with_several_items_never_begun_is_doubtful(night, claude, tool, begun, expected):
    statuses = ["completed"] * begun + ["pending"] * (3 - begun)
    if tool == "TodoWrite":
        use(claude, tool, {"todos": [{"content": "x", "status": status} for status in statuses]})
    else:
        for number, status in enumerate(statuses, 1):
            use(claude, tool)
            use(claude, "TaskUpdate", {"taskId": str(number), "status": status})
    claude.answer()
    claude.exit()
    assert ended(night, claude) == expected


def test_a_stream_that_broke_in_the_last_answer_is_cut_off(night, claude):
    use(claude, "Read")
    claude.reply(None, {"type": "text", "text": "The first three are"})
    claude.exit()
    assert ended(night, claude) == ("unfinished", "cut_off", PAGE)


def test_a_result_that_is_handed_in_needs_no_answer(night, claude):
    use(claude, "StructuredOutput", toolEndsTurn=True)
    quit_unseen(claude)
    assert ended(night, claude) == ("done", "handed_in", [])


def test_a_hook_may_end_a_job(night, claude):
    use(claude, "Bash")
    claude.write(type="attachment", attachment={"type": "hook_stopped_continuation"})
    quit_unseen(claude)
    assert ended(night, claude) == ("done", "hook_ended", [])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"subtype": "informational", "preventContinuation": True}, ("unfinished", "prompt_blocked", PAGE)),
        ({"subtype": "local_command", "content": "<local-command-stderr>x"}, ("unfinished", "prompt_blocked", PAGE)),
        ({"subtype": "local_command", "content": "<local-command-stdout>x"}, ("done", "command_ran", [])),
    ],
)
def test_a_prompt_that_the_model_never_sees(night, row, expected):
    job = ClaudeTalk(night)
    job.say("busy")
    job.write(type="system", entrypoint="sdk-cli", **row)
    night.wait(1)
    quit_unseen(job)
    assert ended(night, job) == expected


def test_a_forked_skill_ends_as_its_subagent_does(night, claude):
    child = claude.delegate("a1")
    child.prompt()
    night.wait(2)
    child.fail("limit")
    claude.write(type="system", subtype="local_command", content="<local-command-stdout>You have hit your limit")
    claude.exit()
    assert ended(night, claude) == ("failed", "usage_limit", [("provider_refused", "high")])


@pytest.mark.parametrize("resumed", [False, True])
def test_a_deferred_call_is_announced_unless_the_job_is_soon_resumed(night, claude, resumed):
    claude.call("release")
    claude.write(type="attachment", attachment={"type": "hook_deferred_tool"})
    claude.exit()
    assert ended(night, claude) == ("unfinished", "deferred", [])
    if resumed:
        claude.start()
        running(claude).answer()
        claude.exit()
    night.wait(20)
    assert [(rule, severity) for severity, rule, _ in night.told()] == ([] if resumed else DOUBT)


@pytest.mark.parametrize(("fate", "expected"), [("interrupt", PAGE), ("work", PAGE), ("answer", [])])
def test_a_job_that_leaves_an_awaited_subagent_at_work_is_unfinished(night, claude, fate, expected):
    use(claude, "Agent", toolUseResult={"status": "async_launched", "agentId": "a1"})
    child = claude.delegate("a1").work()
    claude.answer("The review is under way.")
    night.wait(5)
    getattr(child, fate)()
    quit_unseen(claude)
    assert ended(night, claude)[1:] == ("subagent_cut_off" if expected else "answered", expected)


def test_an_error_is_held_while_background_work_may_wake_the_job(night, claude):
    use(claude, "Bash", toolUseResult={"backgroundTaskId": "b1"})
    claude.fail("overloaded")
    night.wait(8)
    claude.message("user", "<task-notification>\n<task-id>b1</task-id>")
    claude.answer()
    claude.exit()
    assert ended(night, claude) == DONE


def test_the_agents_own_spending_cap_is_named(night, claude):
    claude.write(type="attachment", attachment={"type": "budget_usd", "used": 1.9, "total": 2})
    claude.call("make")
    claude.write(type="cost-state", totalCostUSD=2.1)
    claude.vanish()
    assert ended(night, claude) == ("failed", "budget", [("task_failed", "high")])


@pytest.mark.parametrize("name", ["claude-code-github-action", "some-new-runner"])
def test_an_agent_with_no_sign_of_a_person_is_headless(night, name):
    class Runner(ClaudeTalk):
        entrypoint = name

        def words(self):
            return []

    job = running(Runner(night))
    quit_unseen(job)
    assert ended(night, job) == ("failed", "died", [("worker_died", "high")])


# Codex


@pytest.mark.parametrize(
    ("verdict", "expected"), [({"findings": []}, DONE), (None, ("unfinished", "empty_answer", PAGE))]
)
def test_a_review_answers_with_its_verdict(night, verdict, expected):
    job = running(CodexTalk(night))
    job.row("event_msg", type="item_completed", item={"type": "ExitedReviewMode", "review_output": verdict})
    job.row("event_msg", type="task_complete", last_agent_message=None)
    job.exit()
    assert ended(night, job) == expected


@pytest.mark.parametrize(
    ("client", "severity"), [("codex_python_sdk", "high"), ("some_orchestrator", "high"), ("codex_vscode", "medium")]
)
def test_a_client_of_the_app_server_is_attended_only_if_it_is_known_to_be(night, client, severity):
    class Served(CodexTalk):
        def words(self):
            return ["app-server"]

    job = Served(night)
    job.row("session_meta", id=job.run, cwd=str(job.folder), source="vscode", originator=client)
    running(job).fail("limit")
    assert ended(night, job)[2] == [("provider_refused", severity)]


@pytest.mark.parametrize(
    ("command", "output", "reason"),
    [
        ("ls", "Process exited with code 1\nOutput:\nbwrap: loopback: Failed RTM_NEWADDR", "denied"),
        ("*** Begin Patch", "patch rejected: writing is blocked by read-only sandbox", "denied"),
        ("touch a", "Process exited with code 1\nOutput:\ntouch: Read-only file system", "denied"),
        ("pytest", "Process exited with code 1\nOutput:\ncache: Read-only file system", "answered"),
        ("cat log", "Process exited with code 0\nOutput:\nbwrap: loopback: Failed", "answered"),
    ],
)
def test_a_sandbox_that_refuses_the_work_leaves_it_unfinished(night, command, output, reason):
    job = CodexTalk(night)
    job.prompt()
    night.wait(3)
    job.reply(type="function_call", name="exec_command", call_id="c", arguments=json.dumps({"cmd": command}))
    job.row("response_item", type="function_call_output", call_id="c", output=output)
    job.answer()
    job.exit()
    assert ended(night, job)[1] == reason


# pi


@pytest.mark.parametrize("error", ["529 Overloaded", "Dieses Modell kann so viel nicht lesen"])
def test_a_slow_retry_or_compaction_is_no_failure(night, error):
    watch(night)
    job = running(PiTalk(night))
    job.message("assistant", content=[], stopReason="error", errorMessage=error)
    job.write(type="context_edit")
    night.wait(11)
    job.answer()
    job.exit()
    assert ended(night, job) == DONE


def test_a_reply_that_follows_an_error_shows_that_an_old_pi_was_retrying(night, monkeypatch):
    watch(night)
    job = PiTalk(night, started=False).work()
    job.fail("overloaded")
    answer = {"role": "assistant", "stopReason": "stop", "content": [{"type": "text", "text": "Done."}]}
    job.write(type="message", message=answer, timestamp=iso(night.wall + 70))
    monkeypatch.setattr("time.time", lambda: night.wall + 100)
    result = backtest.run(sources_for([str(job.root)], Choices([job.source])), night.settings, 0.0, iter)
    assert (result.alerts, result.outcomes[0].outcome) == ([], "done")
