"""Fifteen real pi-crew incidents: what is announced, when, and what is muted. docs/pi-crew.md lists them."""

import shutil

import pytest


def since(night, start, rule, **fields):
    return night.first(rule, **fields).second - start


def test_01_rate_limited_worker_is_marked_completed(night):
    run = night.run()
    run.begin("explore", calls=0)
    for pause in (2, 4, 8, 1):
        run.api_error("explore")
        night.wait(pause)
    run.end_worker("explore")
    run.finish("explore", resultArtifact={"sizeBytes": 0})
    ended = night.second
    run.set_status("completed")
    night.wait(10)

    assert night.told() == [("medium", "api_error_storm", "explore"), ("high", "zero_output_completion", "explore")]
    assert since(night, ended, "zero_output_completion") == 2
    assert "429" in night.first("zero_output_completion").message.summary
    assert night.muted() == {("false_completion", "zero_output_completion")}


def test_02_runner_dies_and_the_run_stays_running(night):
    run = night.run()
    run.event("async.started", pid=run.leader.pid)
    run.set_task("verify", dependsOn=["build"])
    run.begin("build")
    night.wait(2)
    night.proc.kill(run.leader)
    died = night.second
    night.skim(400)

    assert night.told() == [("high", "leader_died", None), ("medium", "orphan_process", "build")]
    assert since(night, died, "leader_died") == 4
    assert since(night, died, "orphan_process") == 11
    assert night.muted() == {("stalled", "leader_died")}


def test_03_worker_is_mute_from_birth(night):
    run = night.run()
    run.begin("build", calls=0)
    born = night.second
    night.wait(300)
    run.event("crew.task.heartbeat_dead", "build")
    run.time_out("build")
    run.end_failed()
    night.wait(10)

    assert night.told() == [
        ("medium", "stalled", "build"),
        ("high", "stalled", "build"),
        ("medium", "task_failed", "build"),
    ]
    assert (since(night, born, "stalled"), since(night, born, "stalled", severity="high")) == (91, 181)
    assert "has written nothing since its worker started" in night.first("stalled").message.summary
    assert {rule for rule, _ in night.muted()} == {"run_problem", "run_not_completed", "missing_transcript"}


def test_04_worker_goes_silent_while_another_runs_a_long_suite(night):
    run = night.run()
    run.begin("waits")
    run.begin("tests")
    run.command("tests", "pytest", cpu=90)
    silent = night.second
    night.wait(200)
    night.skim(800)

    assert night.told() == [("medium", "stalled", "waits"), ("high", "stalled", "waits")]
    assert since(night, silent, "stalled") == 181
    assert night.first("stalled").message.context["phase"] == "model"


def test_05_endless_redispatch(night):
    run = night.run()
    began = night.second
    for _ in range(40):
        run.start("build", runtime="live-session")
        run.event("task.needs_attention", "build", reason="no_yield")
        run.event("task.needs_attention", "build")
        night.wait(1)

    assert night.pages() == [("worker_respawn_churn", "build")]
    assert since(night, began, "worker_respawn_churn") == 5
    assert since(night, began, "worker_respawn_churn", severity="high") == 11
    assert len(night.of("run_problem")) == 1


def test_06_model_fallback_storm(night):
    run = night.run()
    run.begin("build", calls=0)
    began = night.second
    failed = []
    for number in range(45):
        failed.append({"model": f"m{number}", "success": False, "exitCode": 1, "error": "Model not found"})
        run.respawn("build")
        run.set_task("build", modelAttempts=[*failed, {"model": "next", "success": False}])
        night.wait(1 + number % 2)
    run.crash("build", "All 45 model candidates exhausted")
    run.end_failed()
    night.wait(10)

    assert night.told() == [("high", "model_cascade", "build")]
    assert since(night, began, "model_cascade") == 5
    assert "Model not found" in night.first("model_cascade").message.summary
    assert {("spawn_storm", "model_cascade"), ("task_failed", "model_cascade")} <= night.muted()


def test_07_full_disk_is_one_page_not_five_timeouts(night):
    run = night.run()
    tasks = [f"task{number}" for number in range(5)]
    for task in tasks:
        run.begin(task)
    night.wait(5)
    night.disk_free = 0
    filled = night.second
    night.skim(600)
    for task in tasks:
        run.time_out(task)
    run.end_failed()
    night.wait(10)

    assert night.told() == [("high", "disk_exhaustion", None)]
    assert since(night, filled, "disk_exhaustion") <= 2
    assert {("stalled", "disk_exhaustion"), ("task_failed", "disk_exhaustion")} <= night.muted()

    night.disk_free = 50e9
    night.wait(30)
    assert night.of("disk_exhaustion", state="resolved")


def test_07_full_quota_shows_only_in_a_task(night):
    run = night.run()
    run.begin("build")
    run.crash("build", "ENOSPC: no space left on device, write", failureCause="enospc")
    run.end_failed()
    night.wait(10)

    assert night.told() == [("high", "disk_exhaustion", "build")]
    assert ("task_failed", "disk_exhaustion") in night.muted()


def test_08_run_state_is_deleted_under_live_processes(night):
    run = night.run()
    run.begin("build")
    night.wait(2)
    shutil.rmtree(run.folder)
    deleted = night.second
    night.skim(400)

    assert night.told() == [("high", "run_vanished", None), ("medium", "orphan_process", "build")]
    assert since(night, deleted, "run_vanished") == 3


@pytest.mark.parametrize(
    ("sign", "task", "words"),
    [
        ("goal", None, "goal was not achieved"),
        ("noise", "fix", "result is empty"),
        ("queued", None, "1 task never ran"),
    ],
)
def test_09_green_run_did_no_work(night, sign, task, words):
    run = night.run()
    run.begin("fix")
    run.event("task.attention", "fix", reason="completion_guard")
    if sign == "noise":
        run.event("task.output_validation", "fix", valid=False, failureCause="empty-or-stderr-only-result")
    if sign == "queued":
        run.set_task("verify")
    run.succeed("fix")
    run.set_status("completed", goalAchieved=sign != "goal")
    ended = night.second
    night.wait(10)

    assert night.told() == [("high", "false_completion", task)]
    assert words in night.first("false_completion").message.summary
    assert since(night, ended, "false_completion") == 2


def test_10_runaway_agent(night):
    run = night.run()
    run.begin("build", calls=0)
    began = night.second
    for _ in range(666):
        run.work("build")
        night.wait(2)

    assert night.told() == [("medium", "tool_churn", "build")]
    assert since(night, began, "tool_churn") == 2 * 300 + 1


def test_11_runner_and_guest_never_exit(night):
    run = night.run()
    run.event("async.started", pid=run.leader.pid)
    worker = run.begin("build")
    night.wait(1)
    run.succeed("build")
    # Reparented before it was ever sampled, so only its markers tell whose it is.
    night.proc.spawn("guest", env=run.markers("build", worker.pid, GUEST=1))
    run.set_status("completed")
    ended = night.second
    night.wait(60)

    assert sorted(night.told(), key=str) == [("medium", "orphan_process", "build"), ("medium", "orphan_process", None)]
    assert {heard.second - ended for heard in night.of("orphan_process")} == {11}


def test_11_runner_hangs_with_a_fresh_heartbeat(night):
    run = night.run()
    run.set_task("build")

    def beat_when_due():
        if night.second % 15 == 0:
            run.beat(run.leader.pid)

    night.wait(200, beat_when_due)

    assert night.told() == [("medium", "graph_deadlock", None)]
    assert night.first("graph_deadlock").second == 120


def test_12_phantom_runs_are_notes(night):
    night.wall -= 725 * 60
    for _ in range(8):
        phantom = night.run(watched=False)
        phantom.start("build")
        night.proc.kill(phantom.leader)
    (phantom.folder / "heartbeat.json").unlink()
    night.wall += 725 * 60
    live = night.run()
    live.begin("build")
    live.steady("build", 330)

    assert night.told() == []
    assert [heard.second <= 4 for heard in night.of("leader_died", severity="low")] == [True] * 8
    assert [view.run for view in night.monitor.run_views()] == [live.name]


def test_13_leader_spins_with_no_work(night):
    run = night.run()
    run.begin("build", receiving=1000)
    run.leader.cpu = 71
    began = night.second
    night.skim(610)

    assert night.told() == [("medium", "sustained_cpu", None)]
    assert since(night, began, "sustained_cpu") == 601


def test_13_leader_grows(night):
    run = night.run()
    run.begin("build")
    run.leader.rss = 258e6
    run.steady("build", 400)
    run.leader.growth = (840e6 - 258e6) / 120
    began = night.second
    run.steady("build", 120)

    assert night.told() == [("medium", "rss_growth", None)]
    assert 100 <= since(night, began, "rss_growth") <= 110


def test_14_event_log_stops_compacting(night):
    run = night.run()
    worker = run.begin("build")
    for _ in range(41):
        run.event("dwf.log", padding="x" * 1_000_000)
    night.wait(1)
    assert night.told() == [("medium", "run_problem", None)]
    assert "over 40MB" in night.first("run_problem").message.summary

    # From 50MB on no event is logged, so the task list alone shows what happens.
    night.proc.kill(worker)
    run.set_task("build", status="completed", finishedAt=run.now(), workerExitStatus={"crashClass": "signal_exit"})
    night.wait(2)
    assert night.told()[1:] == [("high", "worker_died", "build")]


def test_15_pi_cannot_be_found(night):
    run = night.run()
    for task in "abc":
        run.start(task)
        run.event("worker.spawn_error", task, error="spawn pi ENOENT")
        run.finish(task, "failed", "spawn pi ENOENT")
    run.end_failed()
    began = night.second
    night.wait(10)

    assert night.pages() == [("worker_died", "a")]
    summary = night.first("worker_died").message.summary
    assert "could not be started: a file or program is missing (ENOENT): spawn pi ENOENT" in summary
    assert since(night, began, "worker_died") == 1
    assert {rule for rule, _ in night.muted()} == {"task_failed", "high_failure_rate", "run_not_completed"}


def test_15_workers_crash_together_with_one_error(night):
    run = night.run()
    for task in "abc":
        run.begin(task)
        run.crash(task, "TypeError: Cannot read properties of undefined (reading 'default')")
    run.end_failed()
    began = night.second
    night.wait(10)

    assert night.pages() == [("task_failed", "a")]
    assert since(night, began, "repeated_error") <= 2
    assert {rule for rule, _ in night.muted()} == {"high_failure_rate", "run_not_completed"}
