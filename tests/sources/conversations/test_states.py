"""What every agent must get right: which state it is in, and which ends are worth a page."""

import signal

import msgspec
import pytest

from tests.support.conversations import SECRET, TALKS, ClaudeTalk, watch
from tests.support.gemini import GeminiTalk
from tests.support.opencode import OpencodeTalk


@pytest.fixture(params=[*TALKS, OpencodeTalk, GeminiTalk], ids=lambda talk: talk.source)
def kind(request):
    return request.param


def test_a_healthy_job_is_followed_through_its_phases_and_raises_nothing(night, start):
    job = start().work()
    night.wait(4)
    task = night.task(job, "agent")
    assert (task.phase, task.pid, night.view(job).source) == ("model", job.process.pid, job.source)
    tool = job.command(rss=50e6)
    night.wait(4)
    assert (night.task(job, "agent").phase, night.task(job, "agent").processes) == ("tool", job.own_processes + 1)
    night.proc.kill(tool)
    job.result("built")
    job.answer()
    job.exit()
    night.wait(3)
    view = night.view(job)
    assert (view.status, msgspec.to_builtins(view.tokens)) == ("completed", job.tokens)
    assert (view.cost, view.cost_basis) == (pytest.approx(job.replies * job.reply_cost), "estimated")
    night.wait(15)
    assert night.told(low=True) == []
    assert night.monitor.run_views() == []


def test_a_person_who_idles_interrupts_and_quits_raises_nothing(night, start):
    talk = start(attended=True).work()
    talk.answer()
    night.wait(22)
    assert (night.view(talk).status, night.task(talk, "agent").pid) == ("idle", talk.process.pid)
    talk.work()
    night.wait(5)
    assert night.view(talk).status == "running"
    talk.interrupt()
    night.wait(22)
    talk.exit()
    night.wait(22)
    assert night.told(low=True) == []
    assert night.monitor.run_views() == []


def test_closing_the_terminal_in_mid_turn_raises_nothing(night, start):
    talk = start(attended=True).work()
    night.wait(4)
    talk.kill(signal.SIGHUP)
    night.wait(3)
    assert (night.view(talk).status, night.told(low=True)) == ("cancelled", [])


@pytest.mark.parametrize("attended", [False, True])
def test_a_kill_in_mid_turn_is_one_page_with_the_pid(night, start, attended):
    talk = start(attended=attended).work()
    night.wait(4)
    talk.kill()
    night.wait(2)
    page = night.first("worker_died").message
    assert (page.context["pid"], page.context["signal"]) == (talk.process.pid, "SIGKILL")
    assert talk.run in page.hint
    night.wait(22)
    assert night.told(low=True) == [("high", "worker_died", "agent")]


def test_a_death_is_a_page_where_the_kernel_does_not_say_how(night, start):
    job = start().work()
    night.wait(4)
    job.vanish()
    night.wait(3)
    assert night.pages() == [("worker_died", "agent")]


def test_a_job_that_is_timed_out_is_one_page(night, start):
    job = start().work()
    night.wait(4)
    job.terminate()
    night.wait(3)
    assert night.told() == [("high", "worker_died", "agent")]


def test_a_job_that_ends_with_an_empty_answer_is_one_page(night, start):
    job = start().work()
    night.wait(4)
    job.answer(" ")
    job.exit()
    night.wait(3)
    assert night.told() == [("high", "false_completion", "agent")]


@pytest.mark.parametrize(
    ("error", "rule", "reason"),
    [
        ("overloaded", "task_failed", None),
        ("login", "provider_refused", "login"),
        ("limit", "provider_refused", "usage_limit"),
        ("credit", "provider_refused", "credit"),
    ],
)
def test_a_job_that_ends_on_an_error_is_one_page(night, start, error, rule, reason):
    job = start().work()
    night.wait(4)
    job.fail(error)
    job.exit(1)
    night.wait(3)
    assert night.told() == [("high", rule, "agent")]
    assert (night.first(rule).message.context.get("reason"), night.view(job).status) == (reason, "failed")


def test_at_a_terminal_each_turn_that_ends_on_an_error_is_medium(night, start):
    talk = start(attended=True)
    for _ in range(2):
        talk.work()
        talk.fail("overloaded")
        night.wait(14)
    assert night.told() == [("medium", "task_failed", "agent")] * 2


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_one_expired_login_is_one_page_for_all_of_its_jobs(night, start):
    for project in ("shop", "blog", "wiki"):
        job = start()
        job.folder = night.folder / project
        job.work()
        night.wait(4)
        job.fail("login")
        job.exit(1)
        night.wait(3)
    assert [severity for severity, _, _ in night.told()] == ["high", "medium", "medium"]


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_a_silent_model_is_a_stall_until_it_answers(night, start):
    job = start().work()
    night.wait(10)
    assert night.told() == []
    night.wait(8)
    assert night.told() == [("medium", "stalled", "agent")]
    job.answer()
    job.exit()
    night.wait(3)
    assert night.of("stalled", state="resolved")


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_a_turn_with_no_known_process_never_pages(night, start):
    job = start(started=False).work()
    night.wait(30)
    assert night.told() == [("medium", "stalled", "agent")]
    assert night.task(job, "agent").pid is None


def test_a_loop_is_seen_through_the_agents_own_wrapping(night, start):
    job = start().work(0)
    for _ in range(12):
        job.call("make test")
        job.result("1 failed")
        night.wait(1)
    assert night.told() == [("medium", "tool_loop", "agent")]


def test_a_background_process_is_an_orphan_only_once_its_agent_is_gone(night, start):
    talk = start(attended=True).work()
    server = talk.command("server")
    night.wait(3)
    talk.result("started")
    talk.answer()
    night.wait(30)
    assert night.told() == []
    talk.exit()
    night.wait(15)
    assert night.told() == [("medium", "orphan_process", "agent")]
    assert night.first("orphan_process").message.context["pid"] == server.pid


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_an_idle_conversation_is_still_judged_for_memory(night, start):
    talk = start(attended=True).work()
    talk.answer()
    night.wait(15)
    talk.process.rss = 12e9
    night.wait(25)
    assert "rss_high" in [rule for _, rule, _ in night.told()]


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_spend_counts_for_each_turn(night, start):
    watch(night, "[rules.spend]\ntokens = 10000")
    talk = start(attended=True)
    for _ in range(3):
        talk.work(2).answer()
        night.wait(5)
    assert night.told() == []
    talk.work(4).answer()
    night.wait(5)
    assert [rule for _, rule, _ in night.told()] == ["spend"]


@pytest.mark.parametrize("kind", [ClaudeTalk])
def test_an_idle_conversation_stores_nothing(night, start):
    start(attended=True).work().answer()
    night.wait(40)
    recorder = night.monitor.recorder
    recorder.flush()
    night.wait(70)
    assert (recorder.batch.runs, recorder.due_t) == ({}, float("inf"))


def test_no_words_of_a_conversation_reach_the_store_or_an_alert(night, start):
    job = start().work()
    job.command()
    night.wait(5)
    job.kill()
    night.wait(3)
    night.stop()
    assert night.heard
    assert SECRET not in repr(night.heard)
    assert not [path for path in night.state.iterdir() if path.is_file() and SECRET.encode() in path.read_bytes()]
