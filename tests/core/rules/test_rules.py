"""Each rule just past its limit, and just short of it. A case gets `over` to say which."""

import shutil

import pytest

from crewwatch.core import redaction
from crewwatch.core.text import flat
from crewwatch.delivery.withholding import without_excerpts
from crewwatch.sources.registry import CATALOG
from tests.support.conversations import TALKS, watch
from tests.support.rummy import Server, verdict, watched_task

CASES = {}


def case(severity, *words):
    """The case of the rule of the same name. `words` must be in its summary."""

    def register(play):
        CASES[play.__name__] = (play, severity, words)
        return play

    return register


def test_every_rule_has_a_case():
    assert CASES.keys() == CATALOG.rules.keys()


@pytest.mark.parametrize("rule", CATALOG.rules)
def test_fires(night, rule, monkeypatch):
    # Every excerpt ends in a mark, which shows where a rule has put it.
    monkeypatch.setattr(redaction, "flat", lambda line, limit: f"{flat(line, limit)}¶")
    play, severity, words = CASES[rule]
    play(night, True)
    message = night.first(rule).message
    assert (message.severity, message.kind, message.revision) == (severity, CATALOG.rules[rule].kind, 1)
    assert [word for word in words if word not in message.summary] == [], message.summary
    assert message.hint.endswith(".")
    assert "¶" not in repr([without_excerpts(alert.message) for alert in night.stored()])
    assert len(night.of(rule, state="firing")) == 1


@pytest.mark.parametrize("rule", CATALOG.rules)
def test_just_short(night, rule):
    CASES[rule][0](night, False)
    assert night.of(rule) == []
    assert rule not in {alert.message.rule for alert in night.stored()}


@case("high", "nightly did not run", "every 10s")
def job_missed(night, over):
    night.configure(f'[jobs.nightly]\nfolder = "{night.root.parent}"\nevery = "10s"\ngrace = "5s"')
    night.wait(14 + over)


# Is it alive?


@case("high", "leader (pid 101) is gone", "build will not finish")
def leader_died(night, over):
    run = night.run()
    run.begin("build")
    night.wait(1)
    night.proc.kill(run.leader)
    night.wait(3 + over)


@case("high", "build (pid 102) was killed by SIGKILL", "marked completed anyway")
def worker_died(night, over):
    run = night.run()
    worker = run.begin("build")
    if not over:
        run.event("worker.hard_kill", "build", pid=worker.pid)
    run.end_worker("build", None, "SIGKILL")
    run.finish("build")
    night.wait(5)


@case("medium", "build has received nothing from acme-large for 3m (limit 3m)")
def stalled(night, over):
    night.run().begin("build")
    night.wait(180 + over)


@case("medium", "2 still to do", "a → b → a")
def graph_deadlock(night, over):
    run = night.run()
    run.set_task("a", dependsOn=["b"])
    run.set_task("b", dependsOn=["a"])
    night.wait(117 + over)


@case("medium", "waiting for approval of its plan for 5m")
def waiting_for_human(night, over):
    run = night.run()
    run.set_status("blocked", planApproval={"status": "pending", "requestedAt": run.now()})
    night.wait(300 + over)


@case("high", "deleted while it was running", "2 processes still alive")
def run_vanished(night, over):
    run = night.run()
    run.begin("build")
    night.wait(1)
    shutil.rmtree(run.folder)
    night.wait(2 + over)


@case("medium", "1 process of build outlived the worker", "300MB", "server (pid 103)")
def orphan_process(night, over):
    run = night.run()
    run.begin("build")
    run.command("build", "server", rss=300e6)
    night.wait(1)
    run.succeed("build")
    night.wait(10 + over)


@case("low", "make (pid 103) of build")
def proc_zombie(night, over):
    run = night.run()
    run.begin("build")
    run.command("build", state="Z")
    night.wait(30 + over)


# Did it work?


@case("high", "build failed (exit 1, an error): Child Pi exited with 1")
def task_failed(night, over):
    run = night.run()
    run.begin("build")
    run.end_worker("build", 1)
    run.finish("build", "failed" if over else "cancelled", "Child Pi exited with 1")
    night.wait(5)


@case("high", "build was marked completed, but its last reply was an error: it", "(429): 429 usage limit exceeded")
def false_completion(night, over):
    run = night.run()
    run.begin("build")
    run.api_error("build")
    if not over:
        run.reply("build")
    run.end_worker("build")
    run.finish("build")
    night.wait(5)


@case("high", "build was marked completed with no output tokens in 1 reply")
def zero_output_completion(night, over):
    run = night.run()
    run.begin("build", calls=0)
    run.reply("build", usage={"input": 500, "output": 0 if over else 1})
    run.end_worker("build")
    run.finish("build")
    night.wait(5)


@case("high", "build", "did not pass its verification")
def verification_failed(night, over):
    run = night.run()
    run.begin("build")
    run.succeed("build", verification={"satisfied": not over})
    night.wait(5)


@case("high", "ended blocked: A hook blocked the run")
def run_not_completed(night, over):
    approval = {} if over else {"planApproval": {"status": "pending"}}
    night.run().set_status("blocked", summary="A hook blocked the run", **approval)
    night.wait(5)


@case("high", "2 of the 3 tasks that ended failed")
def high_failure_rate(night, over):
    night.configure("[rules.task_failed]\nenabled = false")
    run = night.run()
    run.fail("a")
    run.fail("b")
    for task in "c" if over else "cd":
        run.begin(task)
        run.succeed(task)
    run.set_status("failed")
    night.wait(5)


@case("high", "run.budget_abort: it spent its budget: Over budget")
def run_problem(night, over):
    night.run().event("run.budget_abort" if over else "task.budget_fair_share", message="Over budget")
    night.wait(7)


@case("medium", "build ran a worker that left no agent log and no transcript")
def missing_transcript(night, over):
    run = night.run()
    run.begin("build", calls=0)
    if not over:
        run.transcript("build.attempt-0.jsonl").write_text('{"type": "session"}\n')
    night.wait(2)
    run.end_worker("build")
    run.finish("build")
    night.wait(5)


# Is it wasting time or money?


@case("medium", "build got 3 errors in a row from acme-large: it reached a usage limit (429): 429 usage limit exceeded")
def api_error_storm(night, over):
    run = night.run()
    run.begin("build")
    run.api_error("build", 2)
    run.work("build")
    run.api_error("build", 2 + over)
    night.wait(3)


def attempts(failed, then=()):
    return [*({"model": f"m{n}", "success": False, "exitCode": 1} for n in range(failed)), *then]


@case("low", "build needed 2 model attempts: m0 → good")
def model_retry(night, over):
    run = night.run()
    run.begin("build")
    run.succeed("build", modelAttempts=attempts(over, [{"model": "good", "success": True}]))
    night.wait(5)


@case("high", "build is falling through its models, with 4 failed attempts")
def model_cascade(night, over):
    run = night.run()
    run.begin("build")
    run.set_task("build", modelAttempts=attempts(3 + over, [{"model": "in-flight", "success": False}]))
    night.wait(3)


@case("medium", "build has been started 4 times (limit 3)")
def worker_respawn_churn(night, over):
    run = night.run()
    run.begin("build")
    for _ in range(2 + over):
        run.respawn("build")
        night.wait(3)


@case("high", "31 workers in a minute (limit 30)")
def spawn_storm(night, over):
    run = night.run()
    for number in range(30 + over):
        run.begin(f"task{number}", calls=0)
        night.wait(1)


@case("medium", "build has repeated the calls edit, bash 5 times")
def tool_loop(night, over):
    run = night.run()
    run.begin("build")
    for _ in range(4 + over):
        run.call("build", "edit", "basket.py", "Edited.")
        run.call("build", "bash", "make test", "1 failed")
        night.wait(2)


@case("medium", "build has got the same error from its tools 20 times in a row")
def no_progress(night, over):
    run = night.run()
    run.begin("build")
    for number in range(19 + over):
        run.call("build", "bash", f"command {number}", "Permission denied")
    night.wait(2)


@case("medium", "build has made 301 tool calls (limit 300)")
def tool_churn(night, over):
    night.run().begin("build", calls=300 + over)
    night.wait(3)


@case("medium", "3 tasks failed within 10m with one error: Cannot open port 8082")
def repeated_error(night, over):
    for number, pause in enumerate((300, 290 if over else 305, 5)):
        night.run().fail("build", f"Cannot open port 808{number}")
        night.wait(pause)


@case("medium", "has cost $25.01 (limit $25.00); build used the most")
def spend(night, over):
    run = night.run()
    run.begin("build", calls=0)
    run.reply("build", usage={"input": 9, "output": 9, "cost": {"total": 25 + over / 100}})
    night.wait(3)


@case("medium", "Agents spent $33.40 in 10m, which is $200.40 an hour (limit $200.00)")
def spend_rate(night, over):
    for cost in (16.65, 16.65 + over / 10):
        run = night.run()
        run.begin("build", calls=0)
        run.reply("build", usage={"input": 9, "output": 9, "cost": {"total": cost}})
        night.wait(60)


@case("medium", "Agents have spent $4.00 today, which is 80% of the daily budget of $5.00")
def budget(night, over):
    night.configure("[rules.budget]\ndaily = 5")
    run = night.run()
    run.begin("build", calls=0)
    run.reply("build", usage={"input": 9, "output": 9, "cost": {"total": 4 if over else 3.99}})
    night.wait(3)


@case("low", "build logged no progress for 2m1s (limit 2m)")
def large_gap(night, over):
    run = night.run()
    run.begin("build")
    night.wait(120 + over)
    run.work("build")
    run.succeed("build")
    night.wait(3)


@case("low", "build took 30m1s (limit 30m)")
def slow_phase(night, over):
    run = night.run()
    run.begin("build")
    night.wall += 1800 + over
    run.succeed("build")
    night.wait(3)


@case("low", "build got its worker after 16s (limit 15s)")
def launch_delay(night, over):
    run = night.run()
    run.start("build")
    night.wait(15 + over)
    run.event("worker.spawned", "build", pid=run.spawn("build").pid)
    run.succeed("build")
    night.wait(3)


@case("low", "build lingered after its last record for 6s (limit 5s)")
def drain_stall(night, over):
    run = night.run()
    run.begin("build")
    run.reply("build")
    night.wait(5 + over)
    run.end_worker("build")
    run.finish("build")
    night.wait(3)


@case("low", "No worker ran for 1m1s of the run's 1m11s")
def run_idle(night, over):
    run = night.run()
    for task, pause in (("a", 58 + over), ("b", 0)):
        run.begin(task)
        night.wait(5)
        run.succeed(task)
        night.wait(pause)
    run.set_status("completed")
    night.wait(3)


def finish_with(night, *usages):
    run = night.run()
    run.begin("build", calls=0)
    for usage in usages:
        run.reply("build", usage=usage)
    run.end_worker("build")
    run.finish("build")
    run.set_status("completed")
    night.wait(3)


@case("low", "build read 81 tokens for each that it wrote (limit 80)")
def token_imbalance(night, over):
    finish_with(night, {"input": 80_000 + 1000 * over, "output": 1000})


@case("low", "build read none of its 6k input tokens from a cache")
def no_cache(night, over):
    finish_with(night, {"input": 3000, "output": 100}, {"input": 3000, "output": 100, "cacheRead": int(not over)})


@case("low", "no cost for 1.1k tokens")
def cost_unreported(night, over):
    finish_with(night, {"input": 1000, "output": 100, "cost": {"total": 0 if over else 0.0001}})


# Is it hurting the host?


@case("medium", "build holds 4GB (limit 4GB)", "linker (pid 103) at 3.8GB")
def rss_high(night, over):
    run = night.run()
    run.begin("build", rss=200e6)
    run.command("build", "linker", rss=3.81e9 if over else 3.79e9)
    night.wait(10)


@case("medium", "build has grown by", "(limit 500MB) and is still growing", "leaky (pid 103)")
def rss_growth(night, over):
    run = night.run()
    run.begin("build")
    run.command("build", "leaky", growth=1.75e6 if over else 1.6e6)
    night.skim(400)


@case("medium", "build has used over 150% CPU for 10m, now 155%", "spinner (pid 103)")
def sustained_cpu(night, over):
    run = night.run()
    run.begin("build")
    run.command("build", "spinner", cpu=155 if over else 145)
    night.skim(605)


def spike(night, **peak):
    run = night.run()
    worker = run.begin("build", cpu=10, rss=100e6)
    night.wait(30)
    vars(worker).update(peak)
    night.wait(1)
    vars(worker).update(cpu=10, rss=100e6)
    night.wait(2)
    run.succeed("build")
    night.wait(3)


@case("low", "build briefly used 125% CPU")
def transient_cpu_spike(night, over):
    spike(night, cpu=125 if over else 115)


@case("low", "build briefly held 305MB")
def transient_rss_spike(night, over):
    spike(night, rss=305e6 if over else 295e6)


@case("low", "build has no CPU or memory samples")
def sampler_gap(night, over):
    run = night.run()
    run.begin("build")
    night.wait(0 if over else 1)
    run.succeed("build")
    night.wait(3)


@case("high", "The host will run out of memory in about 2m", "build is growing fastest, with leaky (pid 104)")
def memory_exhaustion(night, over):
    night.memory_free = 5.1e9 if over else 5.3e9
    run = night.run()
    run.begin("steady", rss=10e6)
    run.begin("build", rss=10e6)
    run.command("build", "leaky", growth=20e6)
    night.wait(70)


@case("high", "The file system at /data has 199MB free (limit 200MB)")
def disk_exhaustion(night, over):
    night.disk_free = 199e6 if over else 201e6
    night.run().begin("build")
    night.wait(30)


@case("medium", "tasks.json: it is not valid JSON")
def monitor_blind(night, over):
    run = night.run()
    run.write("tasks.json", b"[{")
    night.wait(2 + over)


# rummy


def served(night):
    night.configure("", [night.folder / "sweep"])
    night.start()
    run = Server(night.folder / "sweep/tidy__a1/agent/rummy.db", lambda: night.wall).run()
    run.turn()
    return run


def ended(night, run, status=200, error=None):
    run.end(status, error)
    run.server.close()
    night.wait(6)


@case("high", "claimed success, but the verifier failed it")
def claim_success_verifier_fail(night, over):
    ended(night, served(night))
    verdict(night.folder / "sweep/tidy__a1", int(not over))
    night.wait(4)


@case("high", "The run crashed: the connection failed: fetch failed")
def dispatch_500(night, over):
    run = served(night)
    run.strike("fetch failed", 500)
    ended(night, run, 500 if over else 200)


@case("high", "Abandoned after 3 consecutive strikes")
def strike_abandon(night, over):
    run = served(night)
    # An action's error may quote a file that says the same.
    run.strike("Abandoned after 3 consecutive strikes.", **{} if over else {"sourcePath": "log://turn_1/set/notes"})
    ended(night, run, 499)


@case("high", "context is too large for the model: Context exceeded")
def context_overflow(night, over):
    run = served(night)
    run.strike("Context exceeded", 413)
    if not over:
        run.turn()
    ended(night, run, 499, "Loop detected")


@case("high", "stopped unfinished after 99 turns")
def max_loop_turns(night, over):
    run = served(night)
    for _ in range(97 + over):
        run.turn()
    ended(night, run, 499)


@case("medium", "reasoned for 8,000 characters in turn 2")
def reasoning_runaway(night, over):
    run = served(night)
    run.ask_model()
    run.answer("x" * (7999 + over))
    run.turn()
    ended(night, run)


@case("low", "Mismatched closing tag")
def parser_warning(night, over):
    run = served(night)
    run.log("error", "Mismatched closing tag" if over else "The file says: Mismatched closing tag", status=422)
    ended(night, run)


def judged_task(night, content, judged):
    task = watched_task(night, content)
    if judged:
        verdict(task, 0)
    night.wait(10)
    assert "high" not in [severity for severity, _, _ in night.told()]


@case("medium", "tidy__a1/agent/rummy.db: the file is empty")
def exfil_fail(night, over):
    judged_task(night, b"", over)


@case("medium", "tidy__a1/agent/rummy.db: file is not a database")
def digest_failed(night, over):
    judged_task(night, b"half a copy " * 100, over)


@case("high", "its login or key was refused")
def provider_refused(night, over):
    agent = TALKS[0]
    watch(night, "", [agent])
    job = agent(night).work()
    night.wait(4)
    job.fail("login" if over else "overloaded")
    job.exit(1)
    night.wait(3)
