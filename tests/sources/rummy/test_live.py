"""Watching rummy's databases while they are written."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from crewwatch.core.alerting.messages import Tokens
from crewwatch.procs.namespaces import pids_of
from tests.support.namespaces import among_the_pids_of, children_of, own_pids
from tests.support.programs import REPOSITORY, until
from tests.support.rummy import Server, verdict, watched_task


def clean(run):
    run.turn("long but fruitful " * 1000)
    run.log("error", "No such file", outcome="not_found", sourcePath="log://turn_1/get/entry1")
    run.turn(finish=True)
    run.end()


def runaway(run):
    run.ask_model()
    run.answer("x" * 9000)
    run.strike("Missing update")
    run.turn(finish=True)
    run.end()


def repaired(run):
    run.turn()
    run.log("error", "Unclosed <set>", status=422)
    run.turn(finish=True)
    run.end()


def struck(run, body, status, closing_words):
    for _ in range(3):
        run.ask_model()
        run.strike(body, status)
    run.end(499, closing_words)


def capped(run):
    for _ in range(99):
        run.turn()
    run.end(499)


PLAYS = {
    "clean": (clean, None),
    "aborted": (lambda run: (run.turn(), run.end(499)), "run_not_completed"),
    "runaway": (runaway, "reasoning_runaway"),
    "repaired": (repaired, "parser_warning"),
    "abandoned": (
        lambda run: struck(run, "Bad reply", 422, "Abandoned after 3 consecutive strikes."),
        "strike_abandon",
    ),
    "overflow": (lambda run: struck(run, "Context exceeded", 413, "Loop detected"), "context_overflow"),
    "looped": (lambda run: struck(run, "Model timed out", 504, "Loop detected"), "tool_loop"),
    "crashed": (lambda run: (run.ask_model(), run.end(500, "fetch failed")), "dispatch_500"),
    "capped": (capped, "max_loop_turns"),
}
OUTCOMES = {
    "aborted": ("cancelled", "interrupted"),
    "abandoned": ("failed", "gave_up"),
    "overflow": ("failed", "too_long"),
    "looped": ("failed", "loop"),
    "crashed": ("failed", "network"),
    "capped": ("failed", "turn_limit"),
}


@pytest.mark.parametrize("name", PLAYS)
def test_a_look_after_every_statement_raises_each_marker_once_and_promptly(night, rummy, name):
    play, rule = PLAYS[name]
    run = rummy.run()
    night.wait(2)
    rummy.pause = lambda: night.wait(1)
    play(run)
    ended = night.second
    night.wait(3)
    (view,) = night.monitor.run_views()
    assert (view.outcome, view.reason) == OUTCOMES.get(name, ("done", "completed"))
    night.wait(17)
    assert [told for _, told, _ in night.told(low=True)] == ([rule] if rule else [])
    assert all(heard.second <= ended + 2 for heard in night.heard)


WRITER = f"""
import pathlib, sys, time
sys.path.insert(0, {str(REPOSITORY)!r})
from tests.support.rummy import Server
from tests.sources.rummy.test_live import PLAYS
server = Server(pathlib.Path(sys.argv[1]), pause=lambda: time.sleep(0.002))
waiting = server.run("waiting")
for line in sys.stdin:
    PLAYS[line.strip()][0](server.run(line.strip()))
    print(flush=True)
waiting.end()
server.close()
"""


def test_a_real_writer_and_the_real_daemon(daemons, python, home, tmp_path):
    daemon = daemons()
    database = home / ".rummy/rummy.db"
    daemon.configure("", discover=True)
    daemon.start(wrapper=own_pids())
    inside = among_the_pids_of(daemon.process)
    writer = python(WRITER, database, wrapper=inside)
    for name in PLAYS:
        writer.stdin.write(f"{name}\n")
        writer.stdout.readline()
    expected = sorted((name, rule) for name, (_, rule) in PLAYS.items() if rule)

    def heard():
        return sorted((alert["run"], alert["rule"]) for alert in daemon.alerts(source="rummy"))

    until(lambda: len(heard()) >= len(expected), heard)
    task = until(
        lambda: next((r.tasks[0] for r in daemon.status().runs if r.run == "waiting" and r.tasks[0].pid), None)
    )
    (outer_pid,) = children_of(writer.pid)
    assert task.pid == pids_of("/proc", outer_pid)[-1]
    assert until(lambda: daemon.task("agent").rss_bytes) > 1e6

    # A reader that is in the middle of a look would keep the writer from folding in its WAL.
    writer.stdin.close()
    assert writer.wait() == 0
    until(lambda: not [run for run in daemon.status().runs if run.source == "rummy"])
    assert heard() == expected
    assert [path.name for path in database.parent.iterdir()] == ["rummy.db"]
    with closing(sqlite3.connect(shutil.copy(database, tmp_path / "copy.db"))) as copy:
        assert copy.execute("SELECT count(*) FROM runs WHERE status != 102").fetchone() == (len(PLAYS) + 1,)
    assert daemon.json("report", "capped", wrapper=inside)["summary"]["totalCost"] == pytest.approx(0.99)


def test_the_writers_death_is_noticed(daemon, python):
    writer = python(WRITER, daemon.root.parent / "rummy.db")
    until(lambda: (task := daemon.task("agent")) and task.processes)
    writer.kill()
    assert f"(pid {writer.pid}) is gone" in daemon.alert("leader_died", run="waiting")["summary"]


def test_totals_and_unknown_resources_across_a_restart(night, rummy):
    run = rummy.run()
    run.turn()
    run.ask_model()
    night.wait(3)
    night.stop()
    run.answer()
    run.turn()
    night.wait(3)
    task = night.task(run, "agent")
    assert (task.tokens, task.cost) == (Tokens(1800, 300, 1200, 0), 0.03)
    assert (task.pid, task.cpu_pct, task.rss_bytes) == (None, None, None)


def test_the_general_rules_apply(night, rummy):
    stalled, waiting, looping, costly = (rummy.run(name) for name in ("stalled", "waiting", "looping", "costly"))
    stalled.ask_model()
    waiting.turn()
    waiting.log("set", state="proposed", path="basket.py")
    for _ in range(6):
        looping.turn(path="same.py")
    costly.turn(cost=26)
    for number in range(3):
        rummy.run(f"crashed{number}").end(500, f"Cannot open port 80{number}1")
    night.wait(305)
    heard = {(message.rule, message.run) for _, message in night.heard}
    assert heard >= {("stalled", "stalled"), ("waiting_for_human", "waiting"), ("tool_loop", "looping")}
    assert heard >= {("spend", "costly"), ("repeated_error", None)}
    assert ("stalled", "waiting") not in heard


def test_a_verdict_with_no_database_is_announced_in_three_seconds_though_looks_are_uneven(night):
    task = watched_task(night, b"")
    night.wait(1)
    verdict(task, 0)
    for pause, announced in ((1.125, False), (0.875, False), (1, True)):
        night.pass_time(pause)
        night.settle()
        assert bool(night.of("exfil_fail")) == announced


def test_a_new_prompt_reopens_a_run(night, rummy):
    run = rummy.run()
    for _ in range(2):
        night.wait(3)
        run.end(500, "fetch failed")
        night.wait(30)
        run.prompt("Try again")
    assert night.told() == [("high", "dispatch_500", None)] * 2


def test_a_task_that_is_copied_in_finished_is_judged_and_an_old_one_is_not(night, tmp_path, cli):
    made = Server(tmp_path / "made/agent/rummy.db")
    clean(made.run())
    made.close()
    verdict(tmp_path / "made", 0)
    shutil.copytree(tmp_path / "made", tmp_path / "sweep/job/old__a1")
    night.pass_time(3600)
    night.configure("", [tmp_path / "sweep"])
    night.wait(10)
    assert night.told() == []
    shutil.copytree(tmp_path / "made", tmp_path / "sweep/job/new__a1")
    night.wait(3)
    assert night.told() == [("high", "claim_success_verifier_fail", None)]
    assert night.heard[0].message.summary.startswith("new: ")
    assert "new__a1" in cli("report", "new", "--root", "sweep", "--json").json["source"]["root"]


@pytest.mark.parametrize("damage", ["corrupt", "half-copied", "locked", "empty"])
def test_a_bad_database_is_reported_by_name_and_stops_nothing(night, rummy, cli, damage):
    bad = Server(rummy.path.with_name("rummy_bad.db"))
    clean(bad.run())
    if damage == "locked":
        bad.db.executescript("PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE")
    else:
        bad.close()
        data = bad.path.read_bytes()
        bad.path.write_bytes({"corrupt": data[::-1], "half-copied": data[:9000], "empty": b""}[damage])
    rummy.run().end(500, "fetch failed")
    night.wait(6)
    assert sorted(night.told()) == [("high", "dispatch_500", None), ("medium", "monitor_blind", None)]
    assert "rummy_bad.db" in night.first("monitor_blind").message.summary
    done = cli("digest", rummy.path.parent, "--out", "out", "--json")
    assert (list(done.json["unreadable"]), done.json["runs"]) == ([str(bad.path)], 2)
    assert json.loads((night.folder / "out/rummy/digest.json").read_text())["markers"] == ["dispatch_500"]
    bad.close()


def test_an_unchanged_database_is_not_opened(night, rummy, monkeypatch):
    rummy.run().turn()
    night.wait(3)
    opened = []
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *words, **how: opened.append(words) or connect(*words, **how))
    night.wait(60)
    assert [path for path, *_ in opened if not str(path).endswith("usage.db")] == []
