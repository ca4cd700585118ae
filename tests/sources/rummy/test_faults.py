"""rummy databases that are copied, moved, made anew, damaged or left behind."""

import os
import resource
import shutil

import pytest

from crewwatch.sources.io import sqlite
from crewwatch.sources.rummy import reader
from tests.support.faults import flip_in_schema, limited
from tests.support.programs import until
from tests.support.rummy import Server, verdict


def loud(night):
    return [(m.severity, m.rule, m.run) for _, m in night.heard if m.state == "firing" and m.severity != "low"]


def crashed_task(folder, clock, age=0):
    server = Server(folder / "agent/rummy.db", lambda: clock - age)
    run = server.run()
    run.turn()
    run.end(500, "fetch failed")
    server.close()
    os.utime(server.path, (clock - age, clock - age))
    return server.path


def old_history(night, runs=3):
    night.configure("", [night.folder / "rummy"])
    server = Server(night.folder / "rummy/rummy.db", lambda: night.wall - 30 * 86400)
    old = [server.run(f"old{n}") for n in range(runs)]
    for run in old:
        run.turn(cost=1)
        run.end(500, f"failure {'abc'[run.id - 1]}")
    server.clock = lambda: night.wall
    night.wait(5)
    server.run("today").end()
    os.utime(f"{server.path}-wal", (night.wall, night.wall))
    night.wait(20)
    assert loud(night) == []
    return server, old


def test_a_database_made_anew_reuses_its_ids(night):
    night.configure("", [night.folder / "rummy"])
    night.start()
    server = Server(night.folder / "rummy/rummy.db", lambda: night.wall)
    run = server.run("first")
    run.turn(finish=True)
    run.end()
    server.close()
    night.wait(30)
    server.path.unlink()
    night.wait(30)
    server = Server(server.path, lambda: night.wall)
    run = server.run("second")
    run.turn()
    night.wait(5)
    run.turn()
    run.end(500, "fetch failed")
    night.wait(30)
    assert loud(night) == [("high", "dispatch_500", "second")]


@pytest.mark.parametrize("age", [10, 120])
def test_a_task_copied_in_with_its_mtime(night, tmp_path, age):
    (tmp_path / "sweep").mkdir()
    night.configure("", [tmp_path / "sweep"])
    night.wait(5)
    night.pass_time(3600)
    night.wait(5)
    crashed_task(tmp_path / "made", night.wall, age)
    shutil.copytree(tmp_path / "made", tmp_path / "sweep/job/new__a1")
    night.wait(20)
    assert loud(night) == [("high", "dispatch_500", "demo")]


def test_a_crash_between_two_walks_of_a_large_tree(night, tmp_path):
    for n in range(3000):
        (tmp_path / f"code/p{n}").mkdir(parents=True)
    night.configure("", [tmp_path / "code"])
    night.wait(10)
    crashed_task(tmp_path / "code/job/new__a1", night.wall)
    night.wait(200)
    assert loud(night) == [("high", "dispatch_500", "demo")]


def test_a_failed_walk_makes_no_history_news(night):
    old_history(night)
    with limited(night, resource.RLIMIT_NOFILE, 3):
        night.wait(2)
    night.wait(20)
    assert [told for told in loud(night) if told[1] != "monitor_blind"] == []


def test_a_backup_makes_no_history_news(night):
    server, _ = old_history(night)
    server.close()
    shutil.copy(server.path, server.path.with_name("backup.db"))
    os.utime(server.path.with_name("backup.db"), (night.wall, night.wall))
    night.wait(20)
    assert (loud(night), night.cost_today()) == ([], 0)


def test_a_renamed_sweep_is_not_judged_again(night, tmp_path):
    (tmp_path / "results").mkdir()
    night.configure("", [tmp_path / "results"])
    night.wait(5)
    task = tmp_path / "results/sweep/t__a1"
    server = Server(task / "agent/rummy.db", lambda: night.wall)
    server.run().end()
    server.close()
    verdict(task, 0)
    night.wait(20)
    night.pass_time(86400)
    (tmp_path / "results/sweep").rename(tmp_path / "results/baseline")
    night.wait(20)
    assert len(loud(night)) == 1, loud(night)


def test_a_new_prompt_makes_no_old_crash_news(night):
    server, old = old_history(night)
    server.pause = lambda: (os.utime(f"{server.path}-wal", (night.wall, night.wall)), night.wait(1))
    old[0].prompt("Try again")
    night.wait(10)
    assert loud(night) == []


def test_a_killed_task_ends_with_its_verdict(night, tmp_path):
    (tmp_path / "sweep").mkdir()
    night.configure("", [tmp_path / "sweep"])
    night.wait(3)
    server = Server(tmp_path / "made/agent/rummy.db", lambda: night.wall)
    run = server.run()
    run.turn()
    run.ask_model()
    server.close()
    verdict(tmp_path / "made", 0)
    shutil.copytree(tmp_path / "made", tmp_path / "sweep/job/slow__a1")
    night.wait(20)
    assert (loud(night), night.monitor.run_views()) == ([("high", "leader_died", "demo")], [])


def test_a_server_killed_and_restarted_at_once(night, rummy, monkeypatch):
    process = night.proc.spawn("node")
    monkeypatch.setattr(reader, "holder", lambda _: process.pid)
    run = rummy.run()
    run.turn()
    run.ask_model()
    night.wait(10)
    assert night.task(run, "agent").pid == process.pid
    night.proc.kill(process)
    night.wait(1)
    process = night.proc.spawn("node")
    rummy.execute("UPDATE runs SET status = 499 WHERE status IN (100, 102)")
    night.wait(60)
    assert night.of("leader_died")


def test_a_proposal_of_an_earlier_loop_hides_no_stall(night, rummy):
    run = rummy.run()
    run.turn()
    run.log("set", state="proposed", path="a.py")
    night.wait(5)
    rummy.execute("UPDATE runs SET status = 499")
    night.wait(20)
    run.prompt("Again")
    run.ask_model()
    night.skim(900)
    assert {rule for _, rule, _ in loud(night)} == {"stalled"}


def test_a_verdict_a_second_before_its_database(night, tmp_path):
    task = tmp_path / "sweep/job/t__a1"
    (task / "agent").mkdir(parents=True)
    night.configure("", [tmp_path / "sweep"])
    night.wait(3)
    (task / "agent/rummy.txt").write_text("trace")
    night.wait(30)
    verdict(task, 1)
    night.wait(1)
    server = Server(task / "agent/rummy.db", lambda: night.wall)
    server.run().end()
    server.close()
    night.wait(20)
    assert night.told(low=True) == []


def test_a_database_that_is_still_being_copied(night, tmp_path):
    server = Server(tmp_path / "made.db", lambda: night.wall)
    server.run().end()
    server.close()
    data = server.path.read_bytes()
    task = tmp_path / "sweep/job/t__a1"
    (task / "agent").mkdir(parents=True)
    night.configure("", [tmp_path / "sweep"])
    night.wait(3)
    verdict(task, 1)
    for start in range(0, len(data), 4096):
        with open(task / "agent/rummy.db", "ab") as file:
            file.write(data[start : start + 4096])
        night.wait(1)
    night.wait(20)
    assert night.told(low=True) == []


def test_an_unchanged_bad_database_is_seldom_tried(night, tmp_path, monkeypatch):
    (tmp_path / "rummy").mkdir()
    for name in ("rummy.db", "rummy.db-wal"):
        (tmp_path / "rummy" / name).write_bytes(b"x" * 100_000)
    night.configure("", [tmp_path / "rummy"])
    night.wait(5)
    night.pass_time(7 * 86400)
    copies = []
    copy = sqlite._private_copy
    monkeypatch.setattr(sqlite, "_private_copy", lambda path: copies.append(path) or copy(path))
    night.wait(60)
    assert len(copies) < 5


def test_one_bad_bit_in_a_schema(daemons):
    daemon = daemons()
    server = Server(daemon.root.parent / "rummy.db")
    server.run().end()
    server.close()
    flip_in_schema(server.path, b"TABLE loops")
    daemon.start()
    assert "rummy.db: its schema is damaged" in daemon.alert("monitor_blind")["summary"]


def test_long_reasoning_stays_out_of_memory(daemons):
    daemon = daemons()
    server = Server(daemon.root.parent / "rummy.db")
    run = server.run()
    for _ in range(1500):
        run.turn("think → " * 8000, cost=0)
    daemon.start()
    until(lambda: daemon.task("agent"))
    peak = daemon.peak_memory()
    server.close()
    server.path.unlink()
    assert peak < 200e6


def test_a_slow_start_finds_what_failed_meanwhile(night, tmp_path):
    (tmp_path / "sweep").mkdir()
    night.configure("", [tmp_path / "sweep"])
    night.wait(5)
    night.stop()
    night.pass_time(600)
    for n in range(150):
        (tmp_path / f"sweep/a{n}").mkdir()
    crashed_task(tmp_path / "sweep/job/t__a1", night.wall)
    night.pass_time(600)
    night.start(settle=False)
    night.pass_time(6)  # a cold disk at boot
    night.wait(20)
    assert loud(night) == [("high", "dispatch_500", "demo")]


def test_a_verdict_judges_one_run(night, tmp_path):
    task = tmp_path / "sweep/t__a1"
    night.configure("", [tmp_path / "sweep"])
    night.wait(2)
    server = Server(task / "agent/rummy.db", lambda: night.wall)
    for name in ("one", "two"):
        server.run(name).end()
    night.wait(10)
    verdict(task, 0)
    night.wait(10)
    assert [run for *_, run in loud(night)] == ["two"]
