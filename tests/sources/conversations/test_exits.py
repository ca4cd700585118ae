"""Jobs whose process ends unseen, at once or never, and what ended them."""

import json
import signal
from concurrent.futures import Future

import pytest

from crewwatch.core.alerting.messages import one_line
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.statuses import StopCause
from crewwatch.procs import stops
from crewwatch.procs.kernel import Kernel
from crewwatch.system import services
from tests.support.conversations import ClaudeTalk, CodexTalk, PiTalk

THREE = pytest.mark.parametrize("kind", [ClaudeTalk, CodexTalk, PiTalk])


def reason(night):
    (run,) = night.monitor.engine.runs.values()
    return ending_of(run).reason


def under_timeout(night, kind, *words):
    timer = night.proc.spawn("timeout", rss=1e6)
    (night.proc.path / f"{timer.pid}/cmdline").write_text("\0".join(["timeout", *words, "agent", "-k", "1"]))
    job = kind(night)
    job.process.ppid = timer.pid
    night.proc.advance(0)
    return job.work()


def reboot(night):
    night.stop()
    night.pass_time(60)
    night.proc.uptime = 20.0
    night.proc.reboot("second")
    night.proc.spawn("init", rss=1e6)


# While no daemon runs


@THREE
def test_a_job_that_starts_and_is_killed_unwatched_pages_late(night, start):
    night.stop()
    night.pass_time(30)
    start().work().kill()
    night.pass_time(60)
    night.wait(8)
    assert night.pages() == [("worker_died", "agent")]
    assert night.first("worker_died").message.late


@THREE
def test_a_job_that_starts_unwatched_and_lives_or_finishes_is_no_death(night, start):
    night.stop()
    night.pass_time(3)
    finished = start().work()
    finished.answer()
    finished.exit()
    night.pass_time(3)
    start().work().command(cpu=50)
    night.wait(9)
    assert night.told() == []


def test_a_script_that_may_embed_the_agent_keeps_its_turn_open(night):
    night.stop()
    night.pass_time(3)
    script = night.proc.spawn("node")
    job = PiTalk(night, started=False).work()
    (night.proc.path / f"{script.pid}/cwd").symlink_to(job.folder)
    night.pass_time(1)
    night.wait(9)
    assert night.told() == []


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_reboot_is_named(night, was_seen):
    if not was_seen:
        night.stop()
        night.pass_time(3)
    CodexTalk(night).work()
    if was_seen:
        night.wait(3)
    reboot(night)
    night.wait(1 if was_seen else 7)
    assert "probably stopped by a reboot" in night.first("worker_died").message.summary
    assert reason(night) == "reboot"


# `timeout` and memory limits


@THREE
@pytest.mark.parametrize("kernel", ["new", "old"])
def test_timeout_is_named_with_its_limit(night, kind, kernel):
    job = under_timeout(night, kind, "-k", "5", "--signal=KILL", "0.1m")
    night.wait(6)
    job.kill() if kernel == "new" else job.vanish()
    night.wait(2)
    page = night.first("worker_died").message
    assert page.summary.endswith("stopped by `timeout` at its limit of 6s")
    assert (page.context["stopped_by"], reason(night)) == ("timeout_command", "timeout")


def test_timeout_is_not_blamed_before_its_time(night):
    job = under_timeout(night, ClaudeTalk, "1h")
    night.wait(4)
    job.kill(signal.SIGTERM)
    night.wait(2)
    assert night.first("worker_died").message.summary.endswith("killed by SIGTERM")


def test_timeout_is_suspected_if_its_time_ran_out_while_no_daemon_ran(night):
    job = under_timeout(night, ClaudeTalk, "30")
    night.wait(4)
    night.stop()
    night.pass_time(90)
    job.vanish()
    night.wait(3)
    assert "probably stopped by `timeout`" in night.first("worker_died").message.summary


def test_the_memory_limit_of_a_cgroup_is_named(night):
    def count(kills):
        (night.proc.path / "vmstat").write_text(f"oom_kill {kills}\n")
        (group / "memory.events").write_text(f"oom_kill {kills}\n")

    (group := night.proc.path / "cgroups/jobs.slice/nightly.service").mkdir(parents=True)
    (group.parent / "memory.max").write_text("2000000000\n")
    count(0)
    job = ClaudeTalk(night)
    (job.proc_folder / "cgroup").write_text("0::/jobs.slice/nightly.service\n")
    job.work()
    night.wait(4)
    count(1)
    job.vanish()
    night.wait(2)
    summary = night.first("worker_died").message.summary
    assert "in nightly.service" in summary
    assert summary.endswith("OOM killer, in a cgroup whose memory is limited to 2GB")
    assert reason(night) == "memory"


def test_any_page_names_its_unit_once(night):
    for ends in (lambda job: job.fail("login"), ClaudeTalk.kill):
        job = ClaudeTalk(night)
        (job.proc_folder / "cgroup").write_text("0::/system.slice/nightly.service\n")
        job.work()
        night.wait(3)
        ends(job)
        night.wait(5)
    pages = [night.first(rule).message for rule in ("provider_refused", "worker_died")]
    assert [one_line(page).count("nightly.service") for page in pages] == [1, 1]


# Never


@THREE
def test_a_job_that_has_answered_and_never_exits_stalls_as_an_idle_tool_does(night, start):
    job = start().work()
    night.wait(3)
    job.answer()
    night.wait(18)
    assert night.told() == []
    night.wait(24)
    assert night.told() == [("medium", "stalled", "agent"), ("high", "stalled", "agent")]
    assert "has given its last answer and has not exited" in night.first("stalled").message.summary
    job.kill()
    night.wait(2)
    assert (night.pages(), reason(night)) == ([("stalled", "agent")], "answered")


def test_a_persons_agent_may_stay_busy_after_its_answer(night):
    ClaudeTalk(night, attended=True).work().answer(busy=True)
    night.wait(25)
    assert night.told() == []


# At once


@pytest.mark.parametrize(
    ("flags", "code", "severities"),
    [
        (["--ephemeral"], 1, ["high"]),
        (["--ephemeral"], 0, []),
        (["--ephemeral"], None, []),
        ([], 1, ["high"]),
        ([], None, ["medium"]),
        (["--help"], None, []),
    ],
)
def test_a_job_that_ends_at_once_with_no_transcript(night, flags, code, severities):
    job = CodexTalk(night, flags=flags)
    night.wait(2)
    job.vanish() if code is None else job.exit(code)
    night.wait(6)
    assert night.told() == [(severity, "worker_died", "agent") for severity in severities]


@THREE
def test_a_job_that_writes_its_failure_between_two_looks_is_one_page(night, start):
    job = start()
    night.wait(2)
    job.work().fail("login")
    night.proc.end(job.process, 1 << 8)
    night.wait(8)
    assert night.told() == [("high", "provider_refused", "agent")]


def test_a_job_with_no_transcript_that_leaves_its_state_behind_pages_with_no_exit_status(night):
    job = ClaudeTalk(night, flags=["--no-session-persistence"])
    job.say("busy")
    night.wait(8)
    job.vanish()
    night.wait(3)
    assert night.pages() == [("worker_died", "agent")]


def test_a_job_with_no_transcript_and_no_exit_status_pages_at_its_timeout(night, monkeypatch):
    monkeypatch.setattr(CodexTalk, "words", lambda _: ["exec", "--ephemeral", "mend it"])
    monkeypatch.setattr(CodexTalk, "work", lambda job: job)
    job = under_timeout(night, CodexTalk, "8")
    night.wait(8)
    job.vanish()
    night.wait(3)
    assert "stopped by `timeout`" in night.first("worker_died", severity="high").message.summary


@pytest.mark.parametrize(("result", "pages"), [("exit-code", 1), ("success", 0)])
def test_a_job_with_no_transcript_and_no_exit_status_ends_as_its_service_does(night, monkeypatch, result, pages):
    monkeypatch.setattr(stops, "_PAUSES", (0.0,))
    monkeypatch.setattr(services, "journal", lambda *_: [])
    monkeypatch.setattr(services, "properties", lambda _, *names: {"Result": result} if names == ("Result",) else {})
    last_pid = night.proc.last_pid
    night.proc.spawn("systemd", pid=1).ppid = 0
    night.proc.last_pid = last_pid
    job = CodexTalk(night, flags=["--ephemeral"])
    (job.proc_folder / "cgroup").write_text("0::/system.slice/nightly.service\n")
    night.wait(8)
    job.vanish()
    night.wait(3)
    assert night.told() == [("high", "worker_died", "agent")] * pages


def test_systemds_answer_asks_for_a_pass_that_tells_the_death_before_the_next_tick(night, monkeypatch):
    answer = Future()
    wakes = []
    monkeypatch.setattr(Kernel, "in_background", lambda *_: answer)
    monkeypatch.setattr(stops, "answer_listeners", [lambda: wakes.append(night.now)])
    last_pid = night.proc.last_pid
    night.proc.spawn("systemd", pid=1).ppid = 0
    night.proc.last_pid = last_pid
    job = ClaudeTalk(night).work()
    night.wait(8)
    job.vanish()
    night.wait(2)
    assert (night.pages(), wakes) == ([], [])
    answer.set_result(stops._SystemdAnswer(StopCause.UNIT_TIME_LIMIT))
    assert wakes[0].t < night.monitor.tick_t
    night.settle()
    assert night.pages() == [("worker_died", "agent")]


def test_a_pi_whose_process_was_never_seen_had_no_person(night):
    job = PiTalk(night, started=False).work()
    night.wait(7)
    job.answer("")
    night.wait(5)
    assert night.pages() == [("false_completion", "agent")]


# What was started


@pytest.mark.parametrize(
    ("words", "is_job"),
    [
        (["--add-dir", "review"], False),
        (["-p", "e", "mend it"], False),
        (["resume", "review"], False),
        (["--", "exec"], False),
        (["--profile", "review", "exec", "mend it"], True),
        (["--model=acme", "review"], True),
        (["--search", "e", "mend it"], True),
    ],
)
def test_only_a_subcommand_makes_codex_a_job(night, monkeypatch, words, is_job):
    monkeypatch.setattr(CodexTalk, "words", lambda _: words)
    CodexTalk(night, attended=True)
    night.wait(7)
    assert len(night.monitor.run_views()) == is_job


@pytest.mark.parametrize("whose", ["user", "project"])
def test_pis_setting_for_its_sessions_is_followed(night, monkeypatch, whose):
    moved = night.folder / "dev/history"
    moved.mkdir(parents=True)
    night.configure('sources = ["pi"]\n', [moved, night.folder / "dev/.pi/agent"])
    monkeypatch.setattr(PiTalk, "path", moved / "2026-01-01T00-00-00-000Z_job.jsonl")
    job = PiTalk(night)
    settings = job.root if whose == "user" else job.folder / ".pi"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "settings.json").write_text("\ufeff" + json.dumps({"sessionDir": "~/history"}))
    job.prompt()
    night.wait(4)
    job.kill()
    night.wait(2)
    assert night.first("worker_died").message.run == job.run


def test_the_resume_command_in_a_hint_is_quoted(night):
    night.configure("", [night.folder / "dev" / ClaudeTalk.home_folder])
    night.start()
    job = ClaudeTalk(night, run="a b;rm x").work()
    job.fail("overloaded")
    job.exit(1)
    night.wait(6)
    assert "`claude --resume 'a b;rm x'`" in night.first("task_failed").message.hint
