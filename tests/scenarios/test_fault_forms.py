"""Other forms of each fault: aborted siblings, cancels, outages and resumes. One incident is one page."""

import pytest

EMPTY = "Result artifact is empty or stderr-only (failureCause: empty-or-stderr-only-result)"
RETRYABLE = "Model returned only retryable errors and no output: 429: usage limit exceeded"
KILLED = {"exitCode": None, "cancelled": False, "timedOut": False, "killed": False, "crashClass": "signal_exit"}
ABORTED = {"exitCode": 143, "cancelled": True, "timedOut": False, "killed": False, "crashClass": "cancelled"}


def errors(night, run, *tasks, pauses=(2, 4, 8, 1)):
    """pi's own retries: four errors in one process."""
    for pause in pauses:
        for task in tasks:
            run.api_error(task)
        night.wait(pause)


def fail(night, run, task, error, code=0):
    run.crash(task, error, code)
    run.event("crew.task.retry_attempt", task, delayMs=1000)
    night.wait(1)


def abort(run, task):
    """What pi-crew writes for a worker that it aborts: the task ends `failed`, not `cancelled`."""
    run.end_worker(task, 143)
    run.event("worker.cancelled", task, "This operation was aborted")
    run.finish(task, "failed", "Child Pi exited with 143", exitCode=143, workerExitStatus=ABORTED)


def cancel(run, *tasks):
    """The runner dies first, so no worker.exit is written."""
    for task in tasks:
        run.proc.kill(run.workers.pop(task))
        run.set_task(task, status="cancelled", finishedAt=run.now())
    run.event("foreground.interrupt_requested")
    for task in tasks:
        run.event("task.cancelled", task)
    run.set_status("cancelled", summary="Run cancelled by user request. (caller_cancelled)")


@pytest.mark.parametrize("cause", ["task_failed", "worker_died"])
def test_sibling_aborted_by_one_failure(night, cause):
    run = night.run()
    run.begin("a", calls=0)
    run.begin("b")
    night.wait(3)
    if cause == "worker_died":
        run.end_worker("a", None, "SIGKILL")
    else:
        run.reply("a", tokens=0, content=[])
        run.end_worker("a")
    run.finish("a", "failed", EMPTY)
    run.event("crew.task.retry_attempt", "a", delayMs=1000)
    night.wait(1)
    abort(run, "b")
    run.end_failed()
    night.wait(10)
    assert night.told() == [("high", cause, "a")]


def test_three_aborted_siblings_are_no_repeated_error(night):
    run = night.run()
    for task in "abcd":
        run.begin(task)
    night.wait(3)
    fail(night, run, "a", "Child Pi crashed", 1)
    for task in "bcd":
        abort(run, task)
    run.end_failed()
    night.wait(10)
    assert night.told() == [("high", "task_failed", "a")]


def test_sibling_aborted_by_sigkill_escalation(night):
    """The abort's SIGKILL follows after 200 ms. A null code sets no error, so the task is `completed`."""
    run = night.run()
    run.begin("a")
    run.begin("b")
    night.wait(3)
    run.api_error("a")
    run.api_error("b")
    fail(night, run, "a", "Child Pi crashed", 1)
    run.end_worker("b", None, "SIGKILL")
    run.event("worker.cancelled", "b")
    run.finish("b", workerExitStatus=ABORTED | {"exitCode": None})
    run.end_failed()
    night.wait(10)
    assert night.pages() == [("task_failed", "a")]


def test_outage_that_outlasts_one_task(night):
    """The first task is marked completed on an error, and the 429s go on into the next."""
    run = night.run()
    run.begin("02_execute")
    errors(night, run, "02_execute")
    run.end_worker("02_execute")
    run.finish("02_execute")
    run.begin("03_verify", calls=0)
    night.wait(3)
    errors(night, run, "03_verify")
    fail(night, run, "03_verify", RETRYABLE)
    run.end_failed()
    night.wait(10)
    assert len(night.pages()) == 1, night.pages()


def test_outage_incident_1_with_later_tasks_carrying_on(night):
    run = night.run()
    for task in ("explore", "plan", "execute", "verify"):
        run.begin(task, calls=0)
        night.wait(3)
        errors(night, run, task)
        run.end_worker(task)
        run.finish(task)
    run.set_status("completed")
    night.wait(10)
    assert len(night.pages()) == 1, night.pages()


def test_outage_over_two_parallel_tasks(night):
    """One had a good turn and is marked completed; the other had none and falls back."""
    run = night.run()
    run.begin("a")
    run.begin("b", calls=0)
    errors(night, run, "a", "b", pauses=(1, 1, 2, 1))
    run.end_worker("a")
    run.finish("a")
    run.respawn("b", 0)
    night.wait(3)
    errors(night, run, "b", pauses=(1, 1, 2, 1))
    run.respawn("b", 0)
    night.wait(3)
    run.succeed("b")
    run.set_status("completed")
    night.wait(10)
    assert len(night.pages()) == 1, night.pages()


def test_outage_of_the_first_two_models_for_every_task(night):
    run = night.run()
    for task in ("explore", "execute", "verify"):
        run.begin(task, calls=0)
        for _ in range(2):
            night.wait(3)
            errors(night, run, task, pauses=(1, 1, 2, 1))
            run.respawn(task, 0)
        run.steady(task, 6, every=2)
        run.succeed(task)
    run.set_status("completed")
    night.wait(10)
    assert len(night.pages()) == 1, night.pages()


def test_hung_provider_across_a_timeout_and_fallback(night):
    run = night.run()
    run.begin("build", calls=0)
    for attempt in range(2):
        run.record("build", "turn_start")
        night.skim(600)
        if not attempt:
            run.event("worker.response_timeout", "build", pid=run.workers["build"].pid, error="No output")
            run.respawn("build", 143)
    run.time_out("build")
    run.end_failed()
    night.wait(10)
    assert len(night.pages()) == 1, night.pages()


def test_hung_provider_two_tasks_then_the_first_recovers(night):
    night.configure("[rules.stalled]\nmodel = '30s'")
    run = night.run()
    run.begin("a")
    night.wait(15)
    run.begin("b")
    night.wait(60)
    run.succeed("a")
    night.wait(15)
    run.succeed("b")
    night.wait(5)
    assert len(night.pages()) == 1, night.pages()


def test_cancel_after_resuming_a_killed_worker(night):
    """A resume keeps the old `workerExitStatus`."""
    run = night.run()
    run.begin("build", calls=0)
    night.wait(3)
    run.end_worker("build", None, "SIGKILL")
    run.finish("build", "failed", EMPTY, exitCode=None, workerExitStatus=KILLED)
    run.end_failed()
    night.wait(8)
    run.resume_under(run.leader, "build")
    run.begin("build")
    night.wait(10)
    cancel(run, "build")
    night.wait(10)
    assert night.pages() == [("worker_died", "build")]


def test_kill_while_down_is_told_even_if_the_run_is_then_cancelled(night):
    run = night.run()
    run.begin("build")
    night.wait(3)
    night.stop()
    run.end_worker("build", None, "SIGKILL")
    run.finish("build", exitCode=None, workerExitStatus=KILLED)
    run.begin("verify")
    night.pass_time(60)
    cancel(run, "verify")
    night.wait(15)
    assert night.pages() == [("worker_died", "build")]


@pytest.mark.parametrize("sign", [{"reason": "Error: boom"}, {"signal": "SIGINT"}], ids=["rejection", "sigint"])
def test_runner_that_aborts_itself_is_not_a_persons_cancel(night, sign):
    run = night.run()
    run.event("async.started", pid=run.leader.pid)
    run.begin("build")
    night.wait(3)
    run.event("async.failed", message="Unhandled rejection: boom", **sign)
    run.end_worker("build", 143)
    run.event("worker.cancelled", "build")
    run.finish("build", "cancelled", workerExitStatus=ABORTED)
    run.set_status("cancelled", summary="This operation was aborted (caller_cancelled)")
    night.proc.kill(run.leader)
    night.wait(15)
    assert night.pages() == [("run_not_completed", None)]
    assert "Unhandled rejection: boom" in night.first("run_not_completed").message.summary


def test_worker_and_leader_killed_together(night):
    run = night.run()
    run.begin("build")
    night.wait(3)
    run.end_worker("build", None, "SIGKILL")
    night.proc.kill(run.leader)
    night.wait(15)
    assert night.pages() == [("leader_died", None)]


def test_restart_between_a_high_storm_and_its_failure(night):
    run = night.run()
    run.begin("build", calls=0)
    run.api_error("build", 8)
    night.wait(2)
    fail(night, run, "build", RETRYABLE)
    night.stop()
    run.end_failed()
    night.pass_time(20)
    night.wait(15)
    assert night.pages() == [("api_error_storm", "build")]


def test_resumed_task_waits_for_a_slot(night):
    night.configure("[rules.stalled]\nmodel = '30s'")
    run = night.run()
    run.begin("build")
    night.wait(3)
    cancel(run, "build")
    night.wait(8)
    run.resume_under(run.leader, "build")
    run.start("build")
    night.wait(70)
    assert night.told() == []


def test_worker_left_by_a_dead_leader_after_a_quick_resume(night):
    run = night.run()
    run.begin("build")
    night.wait(3)
    night.proc.kill(run.leader)
    night.wait(7)
    run.resume_under(night.proc.spawn("pi"), "build")
    run.begin("build")
    run.steady("build", 120)
    assert ("medium", "orphan_process", "build") in night.told()


def test_orphan_is_not_resolved_by_a_new_worker(night):
    run = night.run()
    run.begin("build")
    run.command("build", "sleep")
    night.wait(3)
    run.end_worker("build", 143)
    run.finish("build", "failed", "Child Pi exited with 143")
    run.end_failed()
    night.wait(15)
    run.resume_under(run.leader, "build")
    run.begin("build")
    run.steady("build", 20)
    assert not night.of("orphan_process", state="resolved"), "resolved while the process lives"


def test_interrupted_loop_is_one_alert(night):
    run = night.run()
    run.begin("build")
    for _ in range(8):
        for _ in range(5):
            run.call("build", "bash", "make test", "1 failed")
            night.wait(1)
        run.call("build", "read", "Makefile", "test: ...")
        night.wait(1)
    assert night.told() == [("medium", "tool_loop", "build")]


def test_stopped_worker_in_a_tool(night):
    night.configure("[rules.stalled]\nmodel = '30s'")
    run = night.run()
    worker = run.begin("build")
    tool = run.command("build", "sleep")
    night.wait(2)
    worker.state = "T"
    tool.state = "Z"
    night.skim(590)
    assert "kill -CONT 102" in night.first("stalled").message.hint


def test_cancel_then_resume_with_an_aborted_task(night):
    """In one pi, the cancel aborts the worker, which logs task.failed. Then the user resumes."""
    run = night.run()
    run.begin("build")
    night.wait(3)
    run.event("foreground.interrupt_requested")
    abort(run, "build")
    run.set_status("cancelled", summary="Run cancelled by user request. (caller_cancelled)")
    night.wait(10)
    assert night.told() == []
    run.resume_under(run.leader, "build")
    run.begin("build")
    night.wait(10)
    assert night.told() == []


@pytest.mark.parametrize("tasks", ["ab", "abc"])
def test_cancel_of_parallel_workers(night, tasks):
    run = night.run()
    for task in tasks:
        run.begin(task)
    night.wait(3)
    run.event("foreground.interrupt_requested")
    for task in tasks:
        abort(run, task)
    run.set_status("cancelled", summary="Run cancelled by user request. (caller_cancelled)")
    night.wait(10)
    assert night.told() == []


def glimpse(night):
    """A read between two ticks, as a file event causes."""
    for reader in night.monitor.runs.readers.values():
        reader.inner._on_run_change("manifest.json")
        reader.inner._on_run_change("tasks.json")
    night.settle()


def test_status_flap_when_two_tasks_fail_together(night):
    """The second is aborted in its retry sleep, which writes `cancelled`; the merge writes `running` again."""
    run = night.run()
    run.begin("a")
    run.begin("b")
    night.wait(3)
    for task in "ab":
        run.crash(task)
        run.event("crew.task.retry_attempt", task, delayMs=1000)
    night.wait(1)
    run.event("task.cancelled", "b")
    run.set_status("cancelled", summary="This operation was aborted")
    glimpse(night)
    run.set_status("running", summary="Merged in-flight results during failed-task abort.")
    glimpse(night)
    run.end_failed()
    night.wait(10)
    assert night.pages() == [("task_failed", "a")]


def test_status_flap_in_a_cancel(night):
    run = night.run()
    run.begin("build")
    night.wait(3)
    run.event("foreground.interrupt_requested")
    abort(run, "build")
    run.set_status("cancelled", summary="This operation was aborted")
    glimpse(night)
    run.set_status("running", summary="Merged task updates from parallel batch.")
    glimpse(night)
    run.set_status("cancelled", summary="This operation was aborted (caller_cancelled)")
    night.wait(10)
    assert night.told() == []


def test_a_task_aborted_at_its_time_limit_is_the_cause(night):
    run = night.run()
    for task in "ab":
        run.begin(task)
    for task in "ab":
        night.wait(1)
        abort(run, task)
    run.end_failed()
    night.wait(10)
    assert night.told() == [("high", "task_failed", "a")]


def test_an_outage_that_comes_back_later_is_a_new_page(night):
    run = night.run()
    run.begin("build")
    for _ in range(2):
        run.api_error("build", 8)
        night.wait(1)
        run.steady("build", 620)
    assert night.pages() == [("api_error_storm", "build")] * 2
