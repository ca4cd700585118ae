"""The kinds and formats of pi-crew runs."""

import json
import os

import pytest

from crewwatch.core.alerting.messages import Tokens


def test_the_graph_and_the_phases(night):
    run = night.run()
    run.set_task("01_explore", stepId="explore")
    run.set_task("02_build", stepId="build", dependsOn=["explore"])
    run.set_task("03_verify", dependsOn=["02_build"])

    def state():
        night.wait(1)
        return [(task.queue, task.phase, task.tool) for task in night.view(run).tasks]

    blocked = ("blocked", "queued", None)
    assert state() == [("ready", "queued", None), blocked, blocked]
    run.begin("01_explore", calls=0)
    assert state()[0] == ("running", "startup", None)
    run.call("01_explore", "grep", "total")
    assert state()[0] == ("running", "tool", "grep")
    run.result("01_explore", "grep", "3 matches")
    assert state()[0] == ("running", "model", None)
    run.succeed("01_explore")
    assert state() == [("done", "done", None), ("ready", "queued", None), blocked]
    assert (night.view(run).tokens, night.view(run).cost) == (Tokens(2000, 200, 8000, 0), 0.01)
    run.begin("02_build")
    run.crash("02_build")
    assert [queue for queue, _, _ in state()] == ["done", "failed", "blocked"]


def test_a_deadlock_names_the_unmet_dependency(night):
    run = night.run()
    run.set_task("verify", dependsOn=["biuld"])
    night.wait(125)
    assert "verify needs biuld, which does not exist" in night.first("graph_deadlock").message.summary


def test_an_adaptive_plan_adds_tasks(night):
    run = night.run()
    run.begin("01_assess")
    run.succeed("01_assess")
    run.event("adaptive.plan_injected", "01_assess")
    run.set_task("adaptive-01-executor", dependsOn=["01_assess"])
    run.begin("adaptive-01-executor")
    night.wait(185)
    assert night.told() == [("medium", "stalled", "adaptive-01-executor")]


def test_a_missing_adaptive_plan_is_one_page(night):
    run = night.run()
    run.begin("01_assess")
    run.succeed("01_assess")
    run.event("adaptive.plan_repair_failed", "01_assess")
    run.event("adaptive.plan_missing", "01_assess")
    run.set_status("blocked", summary="Adaptive planner did not produce a valid subagent plan.")
    night.wait(10)
    assert night.pages() == [("run_problem", "01_assess")]


def test_a_delegate_is_charged_and_its_parent_is_not_stalled(night):
    run = night.run()
    run.begin("build")
    run.call("build", "delegate", "review")
    run.set_task("gc-1", agent="delegate")
    run.event("delegate.admitted", "build", subId="gc-1", role="reviewer")
    delegate = night.proc.spawn("pi", run.leader, run.markers("gc-1", run.leader.pid, DEPTH=2), cpu=10)
    night.skim(1000)
    task = night.task(run, "gc-1")
    assert (task.status, task.cpu_pct) == ("running", 10)
    night.proc.kill(delegate)
    run.event("delegate.completed", "build", subId="gc-1", ok=True)
    run.set_task("gc-1", status="completed", completedAt=run.now())
    night.wait(5)
    run.succeed("build")
    run.set_status("completed")
    night.wait(20)
    assert night.told() == []


@pytest.mark.parametrize("name", ["pi", "node-22"])
def test_workers_nested_too_deep(night, name):
    run = night.run()
    worker = run.begin("build")
    night.wait(1)
    night.proc.spawn(name, worker, run.markers("build", worker.pid, DEPTH=3))
    night.wait(2)
    assert "nested 3 deep (limit 2)" in night.first("spawn_storm").message.summary


@pytest.mark.parametrize("receiving", [0, 1000])
def test_a_coalesced_group_shares_one_worker(night, receiving):
    run = night.run()
    for task in "ab":
        run.set_task(task, status="running", startedAt=run.now())
    run.event("task.coalesced_dispatch_start", taskIds=["a", "b"])
    worker = night.proc.spawn("pi", run.leader, run.markers("", run.leader.pid), receiving=receiving)
    night.skim(600)
    assert night.task(run, "a").processes == 1
    night.proc.kill(worker)
    run.event("task.coalesced_dispatch_end", taskIds=["a", "b"], success=True)
    for task in "ab":
        run.set_task(task, status="completed", finishedAt=run.now())
    run.set_status("completed")
    night.wait(20)
    assert night.told() == ([] if receiving else [("medium", "stalled", "a"), ("high", "stalled", "a")])


@pytest.mark.parametrize(
    ("state", "status", "told"),
    [
        ("achieved", "completed", []),
        ("max_turns", "completed", [("high", "run_problem", None)]),
        ("budget_exceeded", "completed", [("high", "run_problem", None)]),
        ("stuck", "queued", [("medium", "waiting_for_human", None)]),
    ],
)
def test_a_goal_loop(night, state, status, told):
    run = night.run(runKind="goal-loop")
    goal = f"../../goals/{run.name}.json"
    run.replace(goal, {"state": "running"})
    run.set_status("queued")
    night.skim(700)
    assert (night.view(run).status, night.told()) == ("running", [])
    run.replace(goal, {"state": state})
    run.set_status(status)
    night.skim(310)
    assert night.told() == told


def test_a_dynamic_workflow_has_no_graph_to_deadlock(night):
    run = night.run(runKind="dynamic-workflow")
    run.event("dwf.started")
    run.set_task("later")
    night.skim(700)
    assert night.told() == []
    run.event("dwf.failed", error="The script threw")
    run.set_status("failed", summary="The script threw")
    night.wait(10)
    assert night.told() == [("high", "run_not_completed", None)]


def test_a_pane_worker_is_no_child_of_the_leader(night):
    run = night.run()
    worker = night.proc.spawn("pi", night.proc.spawn("tmux"), receiving=500)
    run.start("build")
    run.event("worker.surface_spawned", "build", surfaceKind="tmux")
    run.set_status("running", surface={"workerPids": {"build": worker.pid}})
    night.proc.spawn("make", worker, cpu=80)
    night.skim(1000)
    assert (night.task(run, "build").processes, night.task(run, "build").cpu_pct) == (2, 80)
    for process in list(night.proc.processes.values())[-2:]:
        night.proc.kill(process)
    run.event("worker.completed", "build")
    run.finish("build")
    night.wait(20)
    assert night.told() == []


def test_a_live_session_task_has_no_pid(night):
    run = night.run()
    run.start("build", runtime="live-session")
    run.reply("build", "bash")
    night.wait(300, lambda: run.record("build", "message_update", message={"role": "assistant", "usage": {"input": 9}}))
    task = night.task(run, "build")
    assert (task.pid, task.rss_bytes, task.tokens.input, night.told()) == (None, None, 1000, [])
    night.wait(181)
    assert night.told() == [("medium", "stalled", "build")]


@pytest.mark.parametrize(
    "record",
    [
        {"usage": {"input": 7, "output": 3, "cacheRead": 2}},
        {"usage": {"inputTokens": 7, "outputTokens": 3, "cacheReadTokens": 2}},
        {"tokenUsage": {"input_tokens": 7, "output_tokens": 3, "cache_read": 2}},
        {"usage": {"input": "7", "output": "3.0", "cacheRead": 2, "cacheWrite": "***"}},
        {"stats": {"tokens": {"input": 7, "output": 3, "cacheRead": 2}}},
        {"message": {"role": "assistant", "usage": {"input": 7.0, "output": 3, "cacheRead": 2, "cacheWrite": None}}},
    ],
)
@pytest.mark.parametrize("place", ["agent log", "progress event"])
def test_usage_in_old_spellings_and_places(night, record, place):
    run = night.run()
    run.begin("build", calls=0)
    if place == "agent log":
        run.record("build", "message_end", **record)
    else:
        run.event("task.progress", "build", event={"type": "message_end", **record})
    night.wait(1)
    assert night.task(run, "build").tokens == Tokens(7, 3, 2, 0)


def test_old_public_runs_raise_nothing_but_their_tasks_that_need_attention(cli, corpus):
    root = corpus / "data/public-runs/test-runs"
    names = sorted(path.name for path in (root / "state/runs").iterdir())
    assert len(names) == 5
    for name in names:
        report = cli("report", name, "--root", root, "--json").json
        tasks = json.loads((root / "state/runs" / name / "tasks.json").read_text())
        assert {task["taskId"]: task["status"] for task in report["subagents"]} == {t["id"]: t["status"] for t in tasks}
        loud = {item["event"] for item in report["anomalies"] if item["severity"] != "LOW" and not item["mutedBy"]}
        assert loud <= {"task.needs_attention"}, report["anomalies"]


@pytest.mark.parametrize(
    ("edited", "told"),
    [
        (["fix", "test"], []),
        (["fix"], []),
        ([], [("high", "false_completion", None)]),
    ],
)
def test_a_clean_main_tree_counts_only_if_no_task_edited_a_file(night, edited, told):
    run = night.run()
    for task in ("fix", "test"):
        run.begin(task)
        if task not in edited:
            run.event("task.attention", task, reason="completion_guard")
        run.succeed(task)
    run.set_status("completed", goalAchieved=False)
    night.wait(10)
    assert night.told() == told


def test_a_slow_start_is_no_deadlock_until_it_has_lasted(night):
    night.configure("[rules.graph_deadlock]\nafter = '15s'\nclosing = '40s'")
    run = night.run(watched=False)
    run.set_task("build")
    run.set_status("queued")
    night.wait(35)
    assert night.told() == []
    night.wait(10)
    assert "has not started" in night.first("graph_deadlock").message.summary


@pytest.mark.parametrize(
    ("age", "stop_event", "resumed", "limit"),
    [
        (3601, None, False, "1h"),
        (1202, None, False, "20m"),
        (1202, None, True, "20m"),
        (1230, None, False, None),
        (3601, "foreground.interrupt_requested", False, None),
    ],
)
def test_the_foreground_deadline_is_not_a_persons_cancel(night, age, stop_event, resumed, limit):
    run = night.run(watched=False)
    if resumed:
        night.pass_time(30)
        run.resume()
    night.pass_time(age - 2)
    run.begin("build")
    night.wait(2)
    if stop_event:
        run.event(stop_event)
    run.event("worker.cancelled", "build")
    run.end_worker("build", 143)
    run.finish("build", "cancelled", workerExitStatus={"cancelled": True})
    run.set_status("cancelled", summary="This operation was aborted (caller_cancelled)")
    night.wait(10)
    summary = night.first("run_not_completed").message.summary
    if limit:
        assert night.told() == [("high", "run_not_completed", None)]
        assert summary.endswith(f"time limit for foreground runs, after {limit}")
    else:
        assert (night.told(), summary) == ([], "The run was cancelled on request")


@pytest.mark.parametrize("status", ["completed", "failed"])
@pytest.mark.parametrize("warned", ["this worker", "an earlier worker", "nobody"])
def test_a_worker_ended_at_its_turn_limit_is_not_blamed_on_an_outsider(night, status, warned):
    run = night.run()
    run.begin("build")
    night.wait(5)
    steering = run.root / "artifacts" / run.name / "steering/build.jsonl"
    steering.parent.mkdir(parents=True)
    words = "Use tabs." if warned == "nobody" else "You have reached your turn limit. Wrap up."
    steering.write_text(json.dumps({"type": "steer", "message": words}) + "\n")
    written_at = night.wall - 60 if warned == "an earlier worker" else night.wall
    os.utime(steering, (written_at, written_at))
    run.end_worker("build", 143)
    run.finish("build", status, exitCode=143)
    night.wait(10)
    message = night.first("worker_died").message
    assert night.told() == [("high", "worker_died", "build")]
    assert ("ended by pi-crew at its turn limit" in message.summary) == (warned == "this worker")
    assert "outside" not in message.hint


@pytest.mark.parametrize(("delegates", "told"), [(20, []), (40, [("high", "spawn_storm", None)])])
def test_delegates_count_as_spawns(night, delegates, told):
    run = night.run()
    run.begin("build")
    for number in range(delegates):
        run.event("delegate.admitted", "build", subId=f"gc-{number}")
        run.event("delegate.completed", "build", subId=f"gc-{number}", ok=True)
    night.wait(2)
    assert night.told() == told
