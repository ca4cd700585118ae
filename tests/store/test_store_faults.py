"""A store that is damaged, or on a disk that is full or stuck."""

import os
import resource
import sqlite3
from contextlib import closing

import pytest

from crewwatch.store.database import Store
from tests.support.faults import flip_in_schema, limited


def attach(night, name="mqtt"):
    night.monitor.outbox.use(["test", name])
    queue = night.monitor.outbox.queues[name]
    queue.output.min_severity = "high"
    return queue


def fail_while_down(night):
    run = night.run()
    night.stop()
    night.pass_time(60)
    run.fail("a")
    run.end_failed()
    night.pass_time(60)


def test_one_bad_bit_in_the_schema(night):
    night.wait(3)
    night.stop()
    flip_in_schema(night.state / "crewwatch.db", b"TABLE steps")
    night.wait(5)
    assert list(night.state.glob("*.corrupt-*"))


def test_a_damaged_cursor(night, rummy):
    rummy.run().turn()
    night.wait(3)
    night.stop()
    with closing(sqlite3.connect(night.state / "crewwatch.db")) as db, db:
        db.execute("UPDATE runs SET cursor = substr(cursor, 1, 9)")
    night.wait(5)
    assert [task.tokens.output for view in night.monitor.run_views() for task in view.tasks] == [100]


def test_a_damaged_column_name(night):
    night.run()
    night.stop()
    path = night.state / "crewwatch.db"
    path.write_bytes(path.read_bytes().replace(b"open INTEGER", b"opan INTEGER"))
    night.wait(30)
    assert list(night.state.glob("*.corrupt-*"))


def damage_a_message(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("INSERT INTO outbox VALUES ('mqtt', 0, x'00')")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_in_schema(path, b"TABLE steps"),
        lambda path: path.write_bytes(path.read_bytes().replace(b"open INTEGER", b"opan INTEGER")),
        damage_a_message,
        lambda path: os.truncate(path, path.stat().st_size - 4096),
    ],
    ids=["schema", "column", "message", "end"],
)
def test_a_page_that_waits_in_a_corrupt_store_is_still_sent(night, damage):
    night.start()
    queue = attach(night)
    run = night.run()
    run.complete_after_sigkill("a")
    night.wait(10)
    (page,) = queue.waiting.values()
    night.stop()
    run.folder.rename(night.folder / "gone")
    damage(night.state / "crewwatch.db")
    night.wait(5)
    assert list(night.state.glob("*.corrupt-*"))
    assert page in attach(night).waiting.values()


def test_a_start_on_a_full_disk_keeps_the_outbox(night):
    night.start()
    queue = attach(night)
    first, second = night.run(), night.run()
    first.complete_after_sigkill("a")
    night.wait(10)
    waiting = {message.id for message in queue.waiting.values()}
    assert waiting
    night.stop()
    first.folder.rename(night.folder / "gone")
    with limited(night, resource.RLIMIT_FSIZE, 0):
        night.start(settle=False)
        queue = attach(night)
        night.wait(10)
    night.wait(10)
    assert not night.monitor.recorder.problem
    second.complete_after_sigkill("b")
    night.wait(10)
    in_memory = {message.id for message in queue.waiting.values()}
    night.stop()
    with closing(Store.for_reading(night.state)) as store:
        stored = {message.id for message in store.outbox("mqtt").values()}
    assert waiting <= in_memory
    assert waiting <= stored


def test_a_start_on_a_full_disk_finds_what_failed_meanwhile(night):
    fail_while_down(night)
    with limited(night, resource.RLIMIT_FSIZE, 0):
        night.wait(10)
    night.wait(30)
    assert night.of("task_failed")


def test_a_checkpoint_is_reported_once_it_has_hung_for_half_a_minute(night):
    run = night.run()
    run.begin("a")
    with night.disk.stuck():
        while night.disk.done():
            run.steady("a", 1, every=1)
        run.steady("a", 25, every=1)
        assert night.told() == []
        run.steady("a", 20, every=1)
        assert "disk does not answer" in night.first("monitor_blind").message.summary
    run.steady("a", 60, every=1)
    assert [heard.message.state for heard in night.of("monitor_blind")] == ["firing", "resolved"]


def test_a_corrupt_store_hides_nothing_that_failed_meanwhile(night):
    fail_while_down(night)
    (night.state / "crewwatch.db").write_bytes(b"x" * 8192)
    night.wait(30)
    assert night.of("task_failed")
