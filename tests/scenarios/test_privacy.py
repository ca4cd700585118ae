"""Secrets and prompts stay on the host, and out of the store."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest

from crewwatch.core.alerting.messages import notice
from crewwatch.delivery.withholding import without_excerpts
from crewwatch.store.records import unpack_steps
from tests.support.crew import started
from tests.support.programs import until
from tests.support.receiver import alert


def everything_stored(folder):
    """Facts are deflated, so a search of the file alone would prove little."""
    with closing(sqlite3.connect(folder / "crewwatch.db")) as db:
        facts = repr([unpack_steps(data) for (data,) in db.execute("SELECT data FROM steps")]).encode()
    return facts + b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())


def test_canaries_reach_neither_the_broker_nor_the_log_nor_the_store(daemons, broker, python):
    client = broker.start().listen()
    daemon = daemons(f"{broker.setting}[rules.rss_high]\nlimit = '1MB'\nafter = '0s'").start()
    run = started(daemon.root)
    prose = "please rename the canary module"
    run.set_status("running", goal=prose)
    secrets = {"OPENAI_API_KEY": "canary", "PI_CREW_BROKER_TOKEN": "canary"}
    worker = python("input()", prose, env=run.markers("build", os.getpid()) | secrets)
    run.start("build", worker.pid)
    run.set_task("build", title=prose, taskPacket={"objective": prose}, agentProgress={"currentToolArgs": prose})
    run.reply("build", content=[{"type": "text", "text": prose}])
    run.write("agents/build/events.jsonl", prose.encode() + b"\n")
    for _ in range(5):
        run.call("build", "bash", "export KEY=canary", prose)
    for kind in ("ask.timedout", "plan.item.dropped", "supervisor.contact"):
        run.event(kind, "build", prose, reason=prose)
    run.api_error("build", 3, "401 Incorrect API key provided: sk-canary1234567890abcdef")
    daemon.alert("rss_high", task="build")
    error = f"git push https://me:canary@example.org failed, Authorization: Bearer canary, password=canary\n{prose}"
    run.exit("build", worker.pid, 1, stderrExcerpt=prose)
    run.finish("build", "failed", error, modelAttempts=[{"model": "m", "success": False, "error": error}])
    run.set_status("failed", summary=error)
    for rule in ("tool_loop", "api_error_storm", "run_problem", "task_failed"):
        daemon.alert(rule)
    until(lambda: client.on("+/+/runs/+") and client.on("+/+/alerts/+/task_failed"))
    daemon.stop()

    outputs = [everything_stored(daemon.state), json.dumps(daemon.lines).encode(), repr(client.received).encode()]
    assert [(b"git push" in output, b"canary" in output) for output in outputs] == [(True, False)] * 3
    assert {path.stat().st_mode & 0o777 for path in daemon.state.iterdir()} == {0o600}


@pytest.mark.parametrize(
    "link", ["tasks.json", "events.jsonl", "agents/build/events.jsonl", "agents/build", "agents", ""]
)
def test_a_symlink_leads_to_no_other_file(night, link):
    private = night.run(night.folder / "private", watched=False)
    private.start("build")
    private.api_error("build", 3, "canary")
    private.finish("build", "failed", "canary")
    private.write("events.jsonl", b'{"type": "run.budget_abort", "message": "canary"}\n')
    folder = night.root / "state/runs/team_trap"
    (folder / link).parent.mkdir(parents=True, exist_ok=True)
    (folder / link).symlink_to(private.folder / link)
    if link:
        (folder / "manifest.json").write_text('{"status": "running"}')
    night.wait(10)
    night.stop()
    assert night.told() == ([("medium", "monitor_blind", None)] if link else [])
    assert b"canary" not in everything_stored(night.state)


def test_with_excerpts_off_no_output_gets_one_and_the_host_still_shows_it(daemons, broker, receiver, tmp_path):
    """The first alerts are raised with excerpts on, and wait for outputs that are down."""
    path = tmp_path / "alerts.jsonl"
    outputs = f"{broker.setting}[alertmanager]\nurl = 'http://{receiver.address}'\nrepeat = '1s'\n"
    receiver.status = 503
    daemon = daemons(outputs).start()
    run = started(daemon.root)
    run.api_error("build", 3, "the canary is unwell")
    run.finish("early", "failed", "a canary broke it")
    assert all("canary" in daemon.alert(rule)["summary"] for rule in ("api_error_storm", "task_failed"))
    daemon.configure(f"{outputs}[alert_file]\npath = '{path}'\n[outputs]\nexcerpts = false")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.event("reloaded")
    daemon.lines.clear()
    receiver.status = 200
    client = broker.start().listen()
    run.finish("late", "failed", "another canary: it broke")
    later = daemon.alert("task_failed", task="late")
    assert later["summary"] == "late: `crewwatch alerts` on devbox has the details"
    until(lambda: client.on("+/+/active/+") and '"early"' in str(client.received) and "late" in path.read_text())
    until(lambda: json.dumps(receiver.accepted).count('"task": "early"') > 1, "a repeat")
    assert "canary" not in f"{client.received}{receiver.accepted}{daemon.lines}{path.read_text()}"
    assert "another canary: it broke" in daemon.command("alerts").stdout


@pytest.mark.parametrize("rule", ["task_failed", "dispatch_500", "a_rule_of_a_newer_host"])
def test_an_excerpt_is_withheld_whatever_the_rule(rule):
    context = {"error": "canary", "signal": "SIGKILL", "pid": 7}
    withheld = without_excerpts(alert("canary", rule=rule, task="build", value=3.0, unit="errors", context=context))
    assert withheld.summary.startswith("build (3 errors, SIGKILL): ")
    assert (withheld.context, without_excerpts(withheld)) == ({"signal": "SIGKILL", "pid": 7}, withheld)


def test_a_budget_keeps_its_summary_without_excerpts():
    page = notice("budget", "high", "devbox", "Agents in /work/shop have spent $11.00 today", "Look.", 1e9)
    assert without_excerpts(page) == page
