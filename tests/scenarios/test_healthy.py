"""Healthy work, however odd it looks, raises nothing above low."""

import json

import pytest


@pytest.fixture
def run(night):
    """A run with a task at work."""
    run = night.run()
    run.begin("build")
    night.wait(2)
    return run


def assert_silent(night, run):
    """The night must stay silent, and the run must leave memory once it has ended."""
    for task in list(run.workers):
        run.succeed(task)
    if run.manifest["status"] == "running":
        run.set_status("completed")
    night.skim(400)
    assert night.told() == []
    assert night.monitor.run_views() == []


def test_a_cancel(night, run):
    run.set_task("verify", status="cancelled")
    run.event("foreground.interrupt_requested")
    run.event("worker.cancelled", "build")
    run.end_worker("build", None, "SIGTERM")
    run.finish("build", "cancelled")
    run.set_status("cancelled", summary="Run cancelled by user request")
    assert_silent(night, run)
    assert night.told(low=True) == [("low", "run_not_completed", None)]


def test_a_resume_under_another_leader(night, run):
    run.replace("async.pid", {"pid": run.leader.pid, "startedAt": run.now()})
    night.wait(2)
    night.proc.kill(run.workers.pop("build"))
    night.proc.kill(run.leader)
    run.finish("build", "cancelled")
    run.set_status("cancelled")
    night.wait(60)
    run.resume_under(night.proc.spawn("pi"), "build")
    run.begin("build")
    run.steady("build", 30)
    assert night.view(run).leader_pid == run.leader.pid
    assert_silent(night, run)


def test_waiting_for_plan_approval_gets_one_reminder(night, run):
    run.succeed("build")
    run.set_task("apply", dependsOn=["build"])
    run.set_status("blocked", planApproval={"status": "pending", "requestedAt": run.now()})
    night.proc.kill(run.leader)
    night.skim(1500)
    run.manifest["planApproval"] = {"status": "approved"}
    run.resume_under(night.proc.spawn("pi"))
    run.begin("apply")
    night.wait(5)
    assert night.told() == [("medium", "waiting_for_human", None)]
    assert night.of("waiting_for_human", state="resolved")


@pytest.mark.parametrize("shown_in", ["tasks", "manifest", "events"])
def test_waiting_for_an_answer_gets_one_reminder(night, run, shown_in):
    run.call("build", "ask", "Which one?")
    night.wait(1)
    if shown_in == "tasks":
        run.set_task("build", status="waiting")
    elif shown_in == "manifest":
        run.set_status("running", waitState={"taskId": "build", "askedAt": run.now()})
    else:
        run.event("ask.requested", "build")
    night.skim(2000)
    run.event("ask.answered", "build")
    run.set_task("build", status="running")
    run.set_status("running", waitState=None)
    night.wait(5)
    assert night.told() == [("medium", "waiting_for_human", "build")]
    assert night.of("waiting_for_human", state="resolved")


@pytest.mark.parametrize("sign", ["event", "diagnostic"])
def test_final_drain_exit_143(night, run, sign):
    run.reply("build")
    if sign == "event":
        run.event("worker.final_drain", "build", pid=run.workers["build"].pid)
    run.end_worker("build", 143, diagnostic={"forcedFinalDrain": sign == "diagnostic"})
    run.finish("build", exitCode=0, workerExitStatus={"crashClass": "signal_exit"})
    assert_silent(night, run)


def test_waiting_for_a_worker_slot(night, run):
    run.start("docs")
    run.steady("build", 1000)
    assert night.task(run, "docs").phase == "slot"
    run.event("worker.spawned", "docs", pid=run.spawn("docs").pid)
    night.wait(5)
    assert_silent(night, run)


@pytest.mark.parametrize("jobs", [1, 8])
def test_a_busy_build_of_twenty_minutes(night, run, jobs):
    make = run.command("build")
    compilers = []
    for _ in range(40):
        compilers = [night.proc.spawn("cc1", make, cpu=100, rss=50e6, growth=8e6) for _ in range(jobs)]
        night.wait(30)
        for compiler in compilers:
            night.proc.kill(compiler)
    night.proc.kill(make)
    assert_silent(night, run)


def test_a_model_streams_one_answer_for_six_minutes(night, run):
    run.workers["build"].receiving = 1100
    night.wait(360)
    assert_silent(night, run)


def test_slow_polling(night, run):
    for _ in range(20):
        run.call("build", "bash", "sleep 45; ci status", "pending")
        night.wait(45)
    assert_silent(night, run)


def test_the_same_command_with_changing_results(night, run):
    for failures in range(20, 0, -1):
        run.call("build", "bash", "make test", f"{failures} failed")
        night.wait(2)
    assert_silent(night, run)


@pytest.mark.parametrize("jump", [8 * 3600, -3600], ids=["suspend", "clock set back"])
def test_the_wall_clock_jumps(night, run, jump):
    night.wall += jump
    night.proc.uptime += max(jump, 0)
    night.wait(20)
    run.begin("docs")
    run.steady("build", 30)
    assert night.task(run, "docs").processes == 1
    assert_silent(night, run)


def test_a_real_stall_is_still_timed_across_a_clock_step(night, run):
    night.wall -= 3600
    night.wait(179)
    assert night.told() == [("medium", "stalled", "build")]


def test_a_first_start_over_months_of_old_runs(night):
    today = night.wall
    for days in range(120, 0, -1):
        night.wall = today - days * 86400
        old = night.run(watched=False)
        old.begin("build")
        old.api_error("build", 9)
        old.end_worker("build", None, "SIGKILL")
        if days % 10:
            old.finish("build", "failed", "No luck")
            old.set_status(["failed", "cancelled", "blocked"][days % 3])
        night.proc.kill(old.leader)
    night.wall = today
    night.skim(320)
    assert night.told() == []
    assert night.monitor.run_views() == []


def test_pi_crew_prunes_a_finished_run(night, run):
    run.succeed("build")
    run.set_status("completed")
    night.wait(1)
    run.folder.rename(night.folder / "trash")
    assert_silent(night, run)


def test_a_failure_that_is_retried_at_once(night, run):
    run.crash("build")
    run.event("crew.task.retry_attempt", "build", attempt=1, delayMs=2000)
    night.wait(2)
    run.begin("build")
    night.wait(5)
    assert_silent(night, run)


@pytest.mark.parametrize(
    ("name", "seconds", "replies", "calls"),
    [
        ("*be2f606fa07d1a1d", 264, 10, 18),
        ("*dd84a9c38bf7a21a", 1655, 109, 114),
        ("*634dc0758d279549", 417, 28, 52),
        ("*346fcffadce322e2", 270, 27, 137),
    ],
)
@pytest.mark.parametrize("log", ["transcript", "agent log"])
def test_real_transcripts_over_their_real_durations(night, corpus, name, seconds, replies, calls, log):
    (path,) = (corpus / "data/public-runs/llm-transcripts/artifacts").glob(f"{name}/transcripts/*.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    run = night.run()
    run.begin("build", calls=0)
    began = night.second
    answered = 0
    for line in lines:
        # The time goes into waiting for replies.
        if b'"message_end"' in line[:30] and b'"assistant"' in line[:70]:
            answered += 1
            night.wait(began + answered * seconds // replies - night.second)
        if log == "transcript":
            with run.transcript("build.jsonl").open("ab") as file:
                file.write(line)
        else:
            entry = b'{"time": %s, "event": %s}\n' % (json.dumps(run.now()).encode(), line.rstrip())
            run.write("agents/build/events.jsonl", entry)
    night.wait(2)
    assert (night.second - began, night.task(run, "build").tool_calls) == (seconds + 2, calls)
    run.end_worker("build")
    run.finish("build")
    assert_silent(night, run)
