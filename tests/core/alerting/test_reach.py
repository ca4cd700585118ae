"""How far a cause reaches in a real night: not into another task, run or life, and not for ever."""

import pytest


def kill_and_fail(run, task):
    run.begin(task)
    run.end_worker(task, None, "SIGKILL")
    run.finish(task, "failed", "Killed")


def test_a_dead_worker_explains_only_its_own_tasks_failure(night):
    run = night.run()
    kill_and_fail(run, "build")
    run.fail("docs")
    night.wait(5)
    assert night.pages() == [("worker_died", "build"), ("task_failed", "docs")]
    assert night.muted() == {("task_failed", "worker_died")}


def test_a_dead_worker_does_not_explain_a_task_of_the_same_name_in_another_run(night):
    first, second = night.run(), night.run()
    kill_and_fail(first, "build")
    night.wait(3)
    second.fail("build")
    night.wait(5)
    assert [(m.rule, m.run) for _, m in night.heard if m.severity == "high"] == [
        ("worker_died", first.name),
        ("task_failed", second.name),
    ]


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
def test_a_dead_worker_does_not_explain_a_failure_after_a_resume(night, restart):
    run = night.run()
    kill_and_fail(run, "build")
    run.end_failed()
    night.wait(3)
    if restart:
        night.stop()
    run.resume("build")
    run.begin("build")
    night.wait(1)
    run.crash("build")
    night.wait(5)
    assert night.pages() == [("worker_died", "build"), ("task_failed", "build")]


def test_a_failure_does_not_explain_how_the_run_ends_after_a_resume(night):
    run = night.run()
    run.fail("build")
    run.end_failed()
    night.wait(3)
    run.resume("build")
    night.wait(1)
    run.set_status("failed", summary="The workflow file is gone")
    night.wait(10)
    assert night.pages() == [("task_failed", "build"), ("run_not_completed", None)]


def test_a_dead_leader_explains_stalls_only_in_its_own_run_and_until_a_resume(night):
    night.configure("[rules]\nstalled.model = '10s'\norphan_process.enabled = false")
    lost, other = night.run(), night.run()
    lost.begin("lost")
    other.begin("other")
    night.wait(1)
    night.proc.kill(lost.leader)
    night.wait(12)
    assert night.told() == [("high", "leader_died", None), ("medium", "stalled", "other")]
    assert night.muted() == {("stalled", "leader_died")}

    night.proc.kill(lost.workers.pop("lost"))
    lost.resume_under(night.proc.spawn("pi"), "lost")
    lost.begin("lost")
    night.wait(12)
    assert ("medium", "stalled", "lost") in night.told()


def test_a_stall_that_outlasts_the_full_disk_is_announced(night):
    night.configure("[rules.stalled]\nmodel = '5s'")
    night.run().begin("build")
    night.disk_free = 0
    night.wait(12)
    night.disk_free = 100e9
    night.wait(25)
    assert night.pages() == [("disk_exhaustion", None)]
    assert night.of("disk_exhaustion", state="resolved")
    night.wait(10)
    assert night.pages() == [("disk_exhaustion", None), ("stalled", "build")]


@pytest.mark.parametrize(("later", "severity"), [(1, None), (15, "high")])
def test_a_provider_that_has_recovered_soon_stops_explaining_failures(night, later, severity):
    run = night.run()
    run.begin("build")
    run.api_error("build", 9)
    night.wait(2)
    run.work("build")
    night.wait(later)
    run.crash("build")
    night.wait(4)
    assert [message.severity for _, message in night.of("task_failed")] == ([severity] if severity else [])


def test_an_outage_that_has_ended_does_not_lower_the_next_one(night):
    first, second = night.run(), night.run()
    first.begin("build")
    first.api_error("build", 9)
    night.wait(2)
    first.succeed("build")
    night.wait(1)
    night.pass_time(700)
    for run in (first, second):
        run.begin("docs")
        run.api_error("docs", 9)
    night.wait(2)
    storms = [severity for severity, rule, _ in night.told() if rule == "api_error_storm"]
    assert storms == ["high", "high", "medium"]


def test_failures_are_one_page_only_if_they_are_alike_and_close_together(night):
    run = night.run()
    run.fail("first", "No such model")
    run.fail("same", "No such model")
    run.fail("unlike", "Out of credit")
    night.wait(15)
    run.fail("later", "Out of credit")
    night.wait(4)
    assert night.told() == [
        ("high", "task_failed", "first"),
        ("medium", "task_failed", "same"),
        ("high", "task_failed", "unlike"),
        ("high", "task_failed", "later"),
    ]


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("severity = 'high'", [("high", "task_failed", "build")]),
        ("severity = 'medium'", [("medium", "task_failed", "build"), ("high", "run_not_completed", None)]),
        ("severity = 'low'", [("high", "run_not_completed", None)]),
        ("enabled = false", [("high", "run_not_completed", None)]),
    ],
)
def test_a_rule_that_is_graded_down_does_not_hide_the_page_behind_it(night, setting, told):
    night.configure(f"[rules.task_failed]\n{setting}")
    run = night.run()
    run.fail("build")
    run.end_failed()
    night.wait(10)
    assert night.told() == told


def test_a_full_disk_mutes_only_the_runs_on_that_disk(night):
    beside = night.folder / "beside/.crew"
    elsewhere = night.folder / "elsewhere/.crew"
    night.configure("[rules.stalled]\nmodel = '10s'", [beside, elsewhere])
    night.on_another_disk.add(str(elsewhere))
    for root, task in [(night.root, "here"), (beside, "beside"), (elsewhere, "elsewhere")]:
        night.run(root).begin(task)
    night.disk_free = 0
    night.wait(25)
    assert night.pages() == [("disk_exhaustion", None), ("stalled", "elsewhere")]
    assert night.muted() == {("stalled", "disk_exhaustion")}
