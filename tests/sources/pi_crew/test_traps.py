"""Twenty ways in which a straight port of pi-crew's analyzer would misjudge a run."""

import json
import shutil

import pytest

from tests.support.crew import Crew
from tests.support.namespaces import own_pids
from tests.support.programs import crewwatch


@pytest.fixture
def run(night):
    run = night.run()
    run.begin("build")
    night.wait(1)
    return run


@pytest.fixture
def report(night, cli):
    return lambda *words: (
        cli("report", "latest", "--root", night.root, "--state-dir", night.state, "--json", *words).json
    )


def test_01_a_status_other_than_completed_is_no_failure(night, run):
    for status in ("queued", "waiting", "cancelled", "skipped", "needs_attention"):
        run.set_task(status, status=status)
    night.wait(10)
    assert night.told(low=True) == []


def test_02_tasks_in_an_envelope_are_read(night, run):
    run.replace("tasks.json", {"schemaVersion": 1, "tasks": [{"id": "build", "status": "failed", "error": "No luck"}]})
    night.wait(3)
    assert "No luck" in night.first("task_failed").message.summary


def test_03_the_last_ending_counts(night, run, report):
    run.succeed("build")
    run.set_status("blocked", planApproval={"status": "pending"})
    night.wait(20)
    run.resume()
    run.set_status("running", planApproval={"status": "approved"})
    run.set_status("completed")
    night.wait(10)
    assert night.told() == []
    assert (report()["summary"]["status"], report()["summary"]["wallMs"]) == ("completed", 23_000)

    run.resume("build")
    run.begin("build")
    run.crash("build")
    run.end_failed()
    night.wait(10)
    assert night.told() == [("high", "task_failed", "build")]


def test_04_a_drain_is_no_failure_and_a_signal_is_one(night, run):
    run.begin("docs")
    run.end_worker("docs", 143, diagnostic={"forcedFinalDrain": True})
    run.end_worker("build", None, "SIGSEGV")
    for task in ("docs", "build"):
        run.finish(task, exitCode=0)
    night.wait(5)
    assert night.told() == [("high", "worker_died", "build")]


def test_05_every_attempt_is_charged(night, run):
    run.workers["build"].cpu = 100
    night.wait(10)
    run.respawn("build")
    run.workers["build"].cpu = 50
    night.wait(10)
    assert night.task(run, "build").cpu_seconds == 15


@pytest.mark.parametrize(
    ("event", "loud"),
    [
        ("agent.group_join.ack_timeout", None),
        ("ask.timedout", "run_problem"),
        ("delegate.timed_out", "run_problem"),
        ("async.watchdog_fired", "run_problem"),
        ("crew.task.heartbeat_dead", "run_problem"),
        ("async.died", "leader_died"),
        ("worker.spawn_error", "worker_died"),
    ],
)
def test_06_events_are_known_by_name_not_by_a_word_in_it(night, run, event, loud):
    run.event(event, "build")
    night.wait(10)
    assert [(severity, rule) for severity, rule, _ in night.told()] == ([("high", loud)] if loud else [])


def test_07_one_failure_is_one_alert(night, run):
    run.crash("build", verification={"satisfied": False})
    run.event("recovery.attempted", "build")
    run.set_task("verify", status="skipped", error="Blocked by failed task")
    run.end_failed()
    night.wait(10)
    assert night.told(low=True) == [("high", "task_failed", "build")]


def test_08_a_storm_after_much_good_work_is_seen(night, run):
    run.work("build", 100)
    run.api_error("build", 3)
    night.wait(1)
    assert night.told() == [("medium", "api_error_storm", "build")]


def test_09_silence_is_measured_while_it_lasts_and_gaps_skip_retries(night, run):
    run.end_worker("build", 1)
    night.wait(170)
    run.event("worker.spawned", "build", pid=run.spawn("build").pid)
    run.work("build")
    night.wait(42)
    assert night.task(run, "build").silent_s == 41
    run.succeed("build")
    night.wait(3)
    assert night.told(low=True) == []


def test_10_phases_of_a_failed_and_respawned_task(night, report):
    run = night.run()
    run.begin("build", calls=0)
    night.wait(3)
    run.work("build")
    run.respawn("build")
    night.wait(4)
    run.crash("build")
    phases = report()["subagents"][0]["timeline"]["phases"]
    assert (phases["startup"], phases["total"]) == (3000, 7000)


def test_11_the_attempt_in_flight_has_not_failed(night, run, report):
    run.set_task("build", modelAttempts=[{"model": "acme-large", "success": False}])
    night.wait(5)
    assert night.told(low=True) == []
    assert report()["subagents"][0]["modelAttempts"][0]["success"] is None


def test_12_a_long_real_task_is_not_slow(night, run):
    run.steady("build", 1655, every=13)
    run.succeed("build")
    night.wait(5)
    assert night.told(low=True) == []


def test_13_scaffold_and_new_tasks_lack_no_transcript_and_mock_usage_counts(night, run):
    run.start("scaffold", runtime="scaffold")
    run.finish("scaffold")
    run.begin("new", calls=0)
    run.begin("mock", calls=0)
    run.record("mock", "message_end", usage={"input": 10, "output": 5, "cost": 0.001})
    night.wait(10)
    assert night.told() == []
    assert (night.task(run, "mock").tokens.output, night.task(run, "mock").cost) == (5, 0.001)


def test_14_a_late_reader_finds_the_worker_after_compaction(night):
    run = night.run(watched=False)
    worker = run.begin("build", calls=5)
    run.set_task("build", checkpoint={"childPid": worker.pid})
    run.compact(2)
    night.proc.kill(worker)
    night.proc.spawn("pi", run.leader, pid=worker.pid, rss=1e9)
    night.wait(2)
    task = night.task(run, "build")
    assert (task.pid, task.phase, round(task.rss_bytes, -6)) == (worker.pid, "model", 1e9)


def test_15_usage_comes_from_the_agent_log_alone(night, run):
    reply = {"type": "message_end", "message": {"role": "assistant", "usage": {"input": 777, "output": 777}}}
    run.transcript("build.attempt-0.jsonl").write_text(json.dumps(reply) + "\n")
    run.set_task("build", usage={"input": 1, "output": 1})
    run.work("build")
    night.wait(5)
    assert night.task(run, "build").tokens.input == 2000


def test_16_a_tree_is_summed_before_it_is_judged(night, run):
    make = run.command("build")
    for _ in range(10):
        night.proc.spawn("node", make, rss=450e6, cpu=40)
    night.wait(605)
    assert night.told() == [("medium", "rss_high", "build"), ("high", "sustained_cpu", "build")]


@pytest.mark.parametrize("interval", ["1s", "5s"])
def test_17_a_leak_in_steps_is_seen_at_any_interval(night, run, interval):
    night.configure(f"[sampler]\ninterval = '{interval}'")
    leaky = run.command("build")
    for _ in range(8):
        leaky.rss += 100e6
        night.wait(40)
    assert night.told() == [("medium", "rss_growth", "build")]


def test_18_the_users_own_pi_and_a_passing_zombie_are_not_the_runs(night, run):
    night.proc.spawn("editor", run.leader, rss=8e9)
    zombie = run.command("build", state="Z")
    night.wait(5)
    night.proc.kill(zombie)
    run.succeed("build")
    run.set_status("completed")
    night.wait(60)
    assert night.told(low=True) == []


def test_19_the_user_root_is_found_and_a_run_id_leads_nowhere(home):
    (home / ".config/crewwatch/config.toml").write_text("")
    Crew(home / ".crew", "team_wrong").set_status("completed")
    Crew(home / ".pi/agent/extensions/pi-crew", "team_right").set_status("completed")
    found = crewwatch("report", "latest", "--json", wrapper=own_pids())
    assert json.loads(found.stdout)["runId"] == "team_right"
    refused = crewwatch("report", "../../../../../../.crew/state/runs/team_wrong", expect=2, wrapper=own_pids())
    assert "No run matches" in refused.stderr


def test_20_pids_and_heartbeats_of_an_ended_run_mean_nothing(night, run):
    run.set_task("build", checkpoint={"childPid": run.workers["build"].pid})
    worker = run.workers["build"]
    run.succeed("build")
    run.set_status("completed")
    night.proc.kill(run.leader)
    night.wait(1)
    night.proc.spawn("database", pid=worker.pid, rss=9e9)
    shutil.copytree(run.folder, run.folder.with_name("team_copy"))
    night.skim(400)
    assert night.told() == []
