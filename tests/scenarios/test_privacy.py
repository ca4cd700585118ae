"""Secrets and prompts stay on the host, and out of the store."""

import json
import os
import random
import signal
import sqlite3
import string
from contextlib import closing
from datetime import datetime
from unittest import mock
from zoneinfo import ZoneInfo

import pytest

from crewwatch.core.units import iso
from crewwatch.delivery.withholding import without_excerpts
from crewwatch.store.records import unpack_steps
from tests.sources.builders import BUILDERS
from tests.support.conversations import ERRORS, TALKS, watch
from tests.support.crew import started
from tests.support.gemini import GeminiTalk
from tests.support.opencode import OpencodeTalk
from tests.support.programs import until
from tests.support.receiver import alert
from tests.support.rummy import Server

EXCERPTS = "[outputs]\nexcerpts = true\n"


def everything_stored(folder):
    """Facts are deflated, so a search of the file alone would prove little."""
    with closing(sqlite3.connect(folder / "crewwatch.db")) as db:
        facts = repr([unpack_steps(data) for (data,) in db.execute("SELECT data FROM steps")]).encode()
    return facts + b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())


def test_canaries_reach_neither_the_broker_nor_the_log_nor_the_store(daemons, broker, python):
    client = broker.start().listen()
    daemon = daemons(f"{broker.setting}{EXCERPTS}[rules.rss_high]\nlimit = '1MB'\nafter = '0s'").start()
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
    assert night.told() == [("medium", "monitor_blind", None)]
    assert b"canary" not in everything_stored(night.state)


def test_by_default_no_output_gets_an_excerpt_and_the_host_still_shows_it(daemons, broker, receiver, tmp_path):
    """The first alerts are raised with excerpts on, and wait for outputs that are down."""
    path = tmp_path / "alerts.jsonl"
    outputs = f"{broker.setting}[alertmanager]\nurl = 'http://{receiver.address}'\nrepeat = '1s'\n"
    receiver.status = 503
    daemon = daemons(outputs + EXCERPTS).start()
    run = started(daemon.root)
    run.api_error("build", 3, "the canary is unwell")
    run.finish("early", "failed", "a canary broke it")
    assert all("canary" in daemon.alert(rule)["summary"] for rule in ("api_error_storm", "task_failed"))
    daemon.configure(f"{outputs}[alert_file]\npath = '{path}'")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.event("reloaded")
    daemon.lines.clear()
    receiver.status = 200
    client = broker.start().listen()
    run.finish("late", "failed", "400 another canary: it broke")
    later = daemon.alert("task_failed", task="late")
    assert later["summary"] == "late failed: the request was rejected as invalid (400)"
    until(lambda: client.on("+/+/active/+") and '"early"' in str(client.received) and "late" in path.read_text())
    until(lambda: json.dumps(receiver.accepted).count('"task": "early"') > 1, "a repeat")
    assert "canary" not in f"{client.received}{receiver.accepted}{daemon.lines}{path.read_text()}"
    assert "another canary: it broke" in daemon.command("alerts").stdout


ERROR_FORMS = [
    "{0}: {0}; the last error was {0}",
    "400 prompt is too long: {0}",
    '429 {{"error": {{"type": "{0}", "code": "{0}", "message": "usage limit of {0}, resets 3pm ({0})"}}}}',
    "ENOSPC: {0}",
    "Command failed: psql {0}\n{0}",
]


def private_text(pick):
    """Words that masking lets through, and that are in no text of crewwatch's own."""
    starts = pick.choices(["zq", "Zq", "жж"], k=pick.randint(2, 5))
    return " ".join(start + "".join(pick.choices(string.ascii_lowercase, k=4)) for start in starts)


def fail_in_every_way(night, error, name):
    """Each source gets the error wherever it reads one, and `name` wherever a model or provider chooses a name."""
    run = night.run()
    run.begin("build")
    for _ in range(5):
        run.call("build", name, name, error)
    run.reply("build", model=name)
    run.api_error("build", 3, error)
    run.event("worker.spawn_error", "late", error=error)
    run.event("run.budget_abort", message=error)
    run.set_task("odd", status=name[:30], role=name)
    talks = [kind(night) for kind in (*TALKS, OpencodeTalk, GeminiTalk)]
    for talk in talks:
        talk.model = name
        talk.work()
    server = Server(night.folder / "rummy.db", lambda: night.wall)
    night.configure("", [server.path, *(talk.root for talk in talks)])
    loop = server.run()
    loop.turn()
    night.wait(3)
    views = night.monitor.run_views()
    attempts = [{"model": f"{name} {number}", "success": False, "error": error} for number in range(6)]
    run.crash("build", error, modelAttempts=attempts, failureCause=error)
    for task in ("second", "third"):
        run.finish(task, "failed", error)
    run.set_status("failed", summary=error)
    with mock.patch.dict(ERRORS, private=("", error)):
        for talk in talks:
            talk.fail("private")
            talk.exit(1)
    loop.end(500, error)
    night.wait(8)
    server.close()
    return views


@pytest.mark.parametrize("form", ERROR_FORMS)
def test_no_text_of_a_run_is_in_anything_that_outputs_are_given(night, form):
    pick = random.Random(form)
    words = private_text(pick)
    name = private_text(pick)
    views = fail_in_every_way(night, form.format(words), name)
    on_the_host = [alert.message for alert in night.stored()]
    given_to_outputs = repr([*map(without_excerpts, on_the_host), *views, *night.monitor.engine.host.usage_by])
    quoting = {message.source for message in on_the_host if words.split()[0] in message.summary}
    assert quoting - {None} == set(BUILDERS)
    assert [word for word in f"{words} {name}".split() if word in given_to_outputs] == []


@pytest.mark.parametrize("kind", TALKS)
def test_a_page_names_the_limit_and_when_it_resets_in_local_time(night, kind, zone):
    zone("Asia/Tokyo")
    watch(night)
    talk = kind(night).work()
    night.wait(2)
    resets_at = night.wall + 7200
    with mock.patch.dict(ERRORS, limit=(429, f"5-hour usage limit reached, resets at {iso(resets_at)}")):
        talk.fail("limit")
    talk.exit(1)
    night.wait(3)
    page = without_excerpts(night.first("provider_refused").message)
    assert page.summary.startswith("agent stopped: it reached a usage limit (429, 5-hour), which resets in 1h59m, ")
    assert page.summary.endswith(f"at {datetime.fromtimestamp(resets_at, ZoneInfo('Asia/Tokyo')):%H:%M} JST")
    assert (page.context["error_kind"], page.context["resets_at"]) == ("usage_limit", iso(resets_at))


@pytest.mark.parametrize(
    ("rule", "stored", "sent"),
    [
        ("task_failed", "a failed (exit 1, an error): canary: canary", "a failed (exit 1, an error)"),
        ("task_failed", "a failed: 529 canary", "a failed: the provider is overloaded (529)"),
        ("zero_output_completion", "a had no output; the last error was canary", "a had no output"),
        ("monitor_blind", "crewwatch has a blind spot at /srv: permission denied", None),
        ("budget", "Agents in /work/shop have spent $11.00 today", None),
    ],
)
def test_a_message_of_the_release_loses_its_unmarked_excerpt(rule, stored, sent):
    withheld = without_excerpts(alert(stored, rule=rule, excerpt=None))
    assert (withheld.summary, without_excerpts(withheld)) == (sent or stored, withheld)


def test_a_summary_that_was_shortened_inside_its_excerpt_still_loses_it():
    assert without_excerpts(alert("a failed: canary and…", excerpt="canary and more")).summary == "a failed"
