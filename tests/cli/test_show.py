"""`crewwatch show`."""

import errno
import json
import os
import shlex
import shutil
import time
import tracemalloc
from functools import partial

import pytest

from crewwatch.core.evidence import QuotedCall
from crewwatch.queries import evidence, present
from crewwatch.queries.evidence import Inquiry, ShowRequest, last_calls
from crewwatch.reports import evidence_view
from crewwatch.sources.io import files
from crewwatch.store.reading import stored
from tests.support.conversations import SECRET, TALKS, ClaudeTalk, CodexTalk, PiTalk, watch

NASTY = "[bold red]x[/] \x1b[2J\x1b]0;title\x07 \x9b1m :smile: \r\u202e"


@pytest.fixture
def show(command):
    return partial(command, "show")


def inquire(night, name, *, has_daemon=True):
    """With the night's /proc in place of the real one."""
    with stored(night.state) as store:
        alerts = present.alerts(night.state, 86400)
        asking = Inquiry(night.settings, store, alerts, night.proc.kernel, has_daemon=has_daemon)
        return asking.about(ShowRequest(name=name))


@pytest.fixture
def looping(night):
    run = night.run(goal="Fix the basket")
    run.begin("docs")
    run.begin("build")
    for number in range(6):
        run.call("build", "bash", "make test", f"1 failed in 0.{number}s")
        run.call("build", "read", "basket.py", "def total(): ...")
    night.wait(3)
    return run


def test_an_alert_shows_the_goal_the_cycle_and_how_to_stop_it(night, looping, show):
    alert = night.first("tool_loop").message
    night.stop()
    before = {path: path.read_bytes() for path in night.state.glob("*.db")}
    found = show(alert.short_id, "--json").json
    assert (found["alert"]["id"], found["run"]["project"], found["task"]) == (alert.id, "shop", "build")
    calls = [(call["command"], call["repeats"], call["failed"]) for call in found["calls"][1:]]
    assert calls == [("make test", 6, True), ("basket.py", 6, False)]
    assert found["files"] == [str(looping.folder), str(looping.folder / "agents/build/events.jsonl")]
    text = show(alert.short_id).out
    for part in ("tool_loop in shop on devbox", "Fix the basket", "↻ 6x bash make test", "/team-cancel team_"):
        assert part in text
    assert before == {path: path.read_bytes() for path in before}


def test_a_run_that_no_daemon_saw_shows_the_problem_in_its_files(night, cli):
    run = night.run()
    for task in ("build", "test"):
        run.begin(task)
    run.end_worker("build", None, "SIGKILL")
    run.finish("build")
    run.succeed("test")
    run.set_status("completed")
    shown = cli(
        "show", run.folder, "--state-dir", night.folder / "none", "--config", night.settings_file, "--json"
    ).json
    assert shown["task"] == "build"
    assert shown["notes"][0].startswith("Its files show worker_died: The worker for build")


def test_a_run_shows_its_task_in_trouble_unless_another_is_named(looping, show):
    assert show(looping.name[:-2], "--json").json["task"] == "build"
    assert len(show("latest", "--task", "docs", "--json").json["calls"]) == 1
    assert "has no task typo. It has: " in show("latest", "--task", "typo", expect=2).err
    assert "No alert on this host has the id 00ff00. No run matches" in show("00ff00", expect=2).err


def test_the_live_tree_and_no_pid_that_has_gone_to_another_process(night, looping):
    tool = looping.command("build", "make", rss=50e6)
    worker = looping.workers["build"]
    night.wait(2)
    found = inquire(night, looping.name)
    tree = [(process.pid, process.depth, process.task) for process in found.processes]
    docs = looping.workers["docs"].pid
    assert tree == [(looping.leader.pid, 0, None), (docs, 1, "docs"), (worker.pid, 1, "build"), (tool.pid, 2, "build")]
    assert round(found.processes[-1].rss_bytes, -6) == 50e6
    assert f"kill {worker.pid}" in [command.text for command in found.commands]

    worker.start += 1
    night.proc.advance(1)
    found = inquire(night, looping.name)
    assert worker.pid not in [process.pid for process in found.processes]
    assert not [command for command in found.commands if "kill" in command.text]


def test_it_fits_one_screen_and_keeps_the_cycle_and_the_commands(night, looping):
    looping.set_status("running", goal="A long goal. " * 200)
    looping.set_task("build", error="Traceback\n" + "  a frame\n" * 50)
    for number in range(12):
        looping.begin(f"more{number}")
    night.wait(2)
    found = inquire(night, night.first("tool_loop").message.short_id)
    lines = [line.plain for line in evidence_view.lines(found, time.time(), 80, 23)]
    assert sum(1 + (len(line) - 1) // 80 for line in lines) <= 23
    assert sum("↻ 6x" in line for line in lines) == 2
    assert any("/team-cancel" in line for line in lines)
    assert "--full" in lines[-1]
    assert sum("a frame" in line.plain for line in evidence_view.lines(found, time.time(), 80)) == 50


def test_the_whole_error_then_what_the_store_has_when_the_files_are_gone(night, show):
    run = night.run()
    run.begin("build")
    error = "It broke\n" + "and here is why\n" * 40
    run.crash("build", error)
    run.end_failed()
    night.wait(10)
    alert = night.first("task_failed").message
    found = show(alert.id, "--json").json
    assert (found["error"], found["commands"][0]["text"]) == (error, f"/team-resume {run.name}")
    assert alert.id in [related["muted_by"] for related in found["related"]]
    assert "(muted by task_failed)" in show(alert.id).out

    shutil.rmtree(night.root)
    for name in (alert.id, run.name):
        found = show(name, "--json").json
        assert (found["run"]["status"], found["error"], found["calls"]) == ("failed", "It broke", [])
        assert "Its files are gone" in found["notes"][0]


def test_files_that_are_not_the_callers_to_read(night, looping, show, monkeypatch):
    """Permissions do not bind root, whom tests may run as."""

    def refuse(path):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    monkeypatch.setattr(files, "open_regular", refuse)
    found = show(night.first("tool_loop").message.id, "--json").json
    assert f"{looping.folder}/manifest.json cannot be read: permission denied." in found["notes"]
    assert "Run this as the agent's user, or with sudo." in found["notes"]
    assert (found["run"]["status"], found["goal"]) == ("running", None)


def test_text_from_runs_stays_text(night, show):
    run = night.run(goal=NASTY)
    run.begin("build", calls=0)
    run.call("build", NASTY, NASTY, NASTY)
    run.crash("build", NASTY)
    night.wait(10)
    text = show("latest").out
    assert text.count("[bold red]x[/]") >= 5
    assert ":smile:" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("kind", TALKS)
def test_a_conversation_shows_the_turn_of_its_alert_and_a_quoted_command(night, show, kind):
    watch(night)
    talk = kind(night, started=False)
    talk.folder = night.folder / "it's  a $(shop)"
    talk.work(1).fail("login")
    night.wait(15)
    talk.work(3)
    night.wait(1)
    found = show(night.first("provider_refused").message.short_id, "--json").json
    assert (found["goal"], len(found["calls"]), found["files"]) == (SECRET, 1, [str(talk.path)])
    assert "invalid x-api-key" in found["error"]
    latest = show(talk.run)
    command = shlex.split(latest.out.partition("Resume it: ")[2])
    assert (command[:4], command[-1]) == (["cd", str(talk.folder), "&&", kind.program], talk.run)
    assert "x-api-key" not in (show(talk.run, "--json").json["error"] or "")


@pytest.mark.parametrize("kind", [ClaudeTalk, CodexTalk])
def test_with_no_daemon_an_agent_that_names_its_conversation_is_found(night, kind):
    night.configure("", [night.folder / "dev"])
    other = kind(night).work()
    talk = kind(night).work()
    tool = talk.command("make")
    found = inquire(night, talk.run, has_daemon=False)
    assert [process.pid for process in found.processes] == [talk.process.pid, tool.pid]
    assert found.commands[0].text == f"kill {talk.process.pid}" != f"kill {other.process.pid}"
    assert found.calls[-1].result is None


def test_a_shared_process_comes_with_a_warning_and_a_killed_one_is_not_running(night):
    watch(night)
    talk = CodexTalk(night, attended=True).work()
    CodexTalk(night, attended=True, process=talk.process).work()
    night.wait(5)
    assert "other conversations too" in inquire(night, talk.run).commands[0].purpose
    talk.kill()
    night.wait(10)
    found = inquire(night, talk.run, has_daemon=False)
    assert (found.run.status, [command.purpose for command in found.commands]) == ("failed", ["Resume it"])


@pytest.mark.parametrize("kind", TALKS)
def test_any_field_of_a_transcript_may_hold_anything(night, show, kind):
    talk = kind(night, started=False).work(1)
    talk.fail("login")

    def spoilt(value):
        yield from (None, 7, [[]], {"": {}}, "\ud83d")
        if isinstance(value, dict):
            yield from (value | {key: odd} for key in value for odd in spoilt(value[key]))
        elif isinstance(value, list):
            yield from ([odd] for item in value for odd in spoilt(item))

    rows = [odd for line in talk.path.read_text().splitlines() for odd in spoilt(json.loads(line))]
    with talk.path.open("a") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    talk.call("the last call")
    assert "the last call" in show(talk.path).out


def test_of_a_large_transcript_only_the_ends_are_read(night, show, monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_READ", 2**20)
    talk = PiTalk(night, started=False).work(1)
    with talk.path.open("ab") as file:
        file.truncate(2**30)
        file.write(b"\n")
    talk.call("make")
    tracemalloc.start()
    found = show(talk.path, "--json").json
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["goal"], [call["command"] for call in found["calls"]]) == (SECRET, [f"make{SECRET}"])
    assert "too large to add up" in found["notes"][0]
    assert peak < 64 * 2**20


@pytest.mark.parametrize(
    ("commands", "expected"),
    [("abab", "a1 b1 a1 b1"), ("xaaay", "x1 a3 y1"), ("abababa", "b3 a3"), ("aaaxbcbcbc", "a3 x1 b3 c3")],
)
def test_a_cycle_is_listed_once(commands, expected):
    calls = last_calls([QuotedCall(tool="bash", command=command, result="") for command in commands])
    assert " ".join(f"{call.command}{call.repeats}" for call in calls) == expected
