"""opencode: one database for every conversation, and a log for what the database does not say."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

from crewwatch.sources.io import sqlite
from crewwatch.sources.registry import sources_for
from tests.sources.conversations.test_usage import read_all, tokens_of
from tests.support.conversations import SAMPLES
from tests.support.opencode import OpencodeTalk


@pytest.fixture
def kind():
    return OpencodeTalk


def test_the_log_tells_twins_apart(night, start):
    victim, other = start(), start()
    other.work()
    victim.work()
    night.wait(4)
    victim.kill()
    night.wait(3)
    page = night.first("worker_died").message
    assert (page.run, page.context["pid"]) == (victim.run, victim.process.pid)
    assert (len(night.told()), night.task(other, "agent").pid) == (1, other.process.pid)


def test_one_process_may_serve_many_conversations(night, start):
    first = start(attended=True).work()
    night.wait(4)
    second = start(attended=True, process=first.process).work()
    night.wait(4)
    assert {night.task(talk, "agent").pid for talk in (first, second)} == {first.process.pid}


def test_retries_in_the_log_are_a_storm_and_a_titles_are_not(night, start):
    job = start().work()
    for _ in range(6):
        job.log(f'"stream error" session.id={job.run} small=true error.error="Overloaded"')
        night.wait(1)
    assert night.told() == []
    night.wait(6, job.retry)
    assert night.told() == [("medium", "api_error_storm", "agent")]


def test_a_call_waits_for_a_person_only_if_the_log_asks_and_until_its_command_starts(night, start):
    talk = start(attended=True).work()
    talk.call("https://example.com", "webfetch")
    night.wait(16)
    assert night.told() == []
    talk.result("a page")
    talk.call("make")
    talk.log('asking id=per_1 permission=bash patterns="[]"')
    night.wait(16)
    assert night.told() == [("medium", "waiting_for_human", "agent")]
    night.proc.spawn("make", talk.process, {"HOME": talk.home, talk.marker: talk.process.pid})
    night.wait(4)
    assert night.of("waiting_for_human", state="resolved")


def test_a_prompt_that_is_typed_during_a_call_does_not_end_the_call(night, start):
    talk = start(attended=True).work()
    talk.command()
    night.wait(2)
    talk.part(talk.message("user"), type="text", text="And then this")
    night.wait(3)
    assert night.task(talk, "agent").phase == "tool"


def test_a_reply_that_is_killed_in_its_tool_leaves_a_lower_bound(night, start):
    job = start().work()
    job.command()
    night.wait(4)
    assert not night.view(job).lower_bounds
    job.kill()
    night.wait(2)
    assert (night.view(job).lower_bounds, msgspec.to_builtins(night.view(job).tokens)) == (True, job.tokens)


def test_a_job_that_is_slow_to_start_is_one_run(night, start):
    job = start()
    night.wait(12)
    job.work()
    night.wait(3)
    assert [view.run for view in night.monitor.run_views()] == [job.run]


def test_a_conversation_is_found_after_the_newest_rows_were_deleted(night, start):
    gone = start(started=False).work(40)
    gone.answer()
    night.wait(6)
    gone.execute("DELETE FROM message WHERE rowid > 1")
    job = start().work()
    night.wait(6)
    assert msgspec.to_builtins(night.view(job).tokens) == job.tokens


@pytest.mark.parametrize(
    "changes",
    [
        ["ALTER TABLE message RENAME COLUMN time_created TO began"],
        ["CREATE TABLE session_message (session_id, type)", "INSERT INTO session_message VALUES ('new', 'assistant')"],
    ],
    ids=["column", "second-format"],
)
def test_an_unknown_schema_is_a_blind_spot_and_makes_totals_incomplete(night, start, cli, changes):
    job = start(started=False).work()
    for statement in changes:
        job.execute(statement)
    night.wait(20)
    assert "opencode.db" in night.first("monitor_blind").message.summary
    assert cli("usage", "--root", job.root, "--json").json["total"]["incomplete"]


def test_no_other_table_can_be_read_even_through_a_view(night, start):
    job = start(started=False).work()
    job.execute("CREATE VIEW message_view AS SELECT value FROM credential")
    with pytest.raises(sqlite.UnreadableError):
        sqlite.read_tables(str(job.path), {"message_view"}, lambda db: db.execute("SELECT * FROM message_view"))


def test_a_row_that_is_damaged_or_huge_costs_no_other(night, start, monkeypatch):
    monkeypatch.setattr("crewwatch.sources.conversations.dialects.opencode._MAX_ROW", 2000)
    job = start(started=False).work(3)
    job.execute("UPDATE message SET data = json_set(data, '$.summary', ?) WHERE rowid = 1", "diff" * 1000)
    job.execute("UPDATE part SET data = '{cut' WHERE rowid = 3")
    assert tokens_of(read_all(job.path)) == job.tokens


def test_the_work_of_finding_and_reading_changes_does_not_grow_with_the_database(night, start, monkeypatch):
    steps = []
    read = sqlite.read

    def counting(path, work):
        return read(path, lambda db: db.set_progress_handler(lambda: steps.append(1), 1) or work(db))

    def steps_of_one_call():
        night.wait(5)
        steps.clear()
        job.call("ls")
        job.result("a file")
        night.wait(5)
        return len(steps)

    monkeypatch.setattr(sqlite, "read", counting)
    job = start().work(20)
    small = steps_of_one_call()
    numbers = "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 5000)"
    job.execute(f"{numbers} INSERT INTO session SELECT 'old' || i, NULL, '/', NULL, 1e12 FROM n")
    job.execute(f"{numbers} INSERT INTO message (rowid, id, session_id) SELECT -i - 99, i, 'old' || i FROM n")
    assert 0 < steps_of_one_call() < 2 * small


def test_rows_in_the_wal_of_a_live_writer_are_read_and_nothing_is_left_beside_it(night, start):
    job = start(started=False).work(0)
    holding = (
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('SELECT * FROM part'); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", holding, job.path], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        job.call("ls")
        job.result("a file")
        assert os.path.getsize(f"{job.path}-wal")
        assert tokens_of(read_all(job.path)) == job.tokens
        writer.communicate(b"\n")
    assert tokens_of(read_all(job.root)) == job.tokens
    assert sorted(os.listdir(job.root)) == ["log", "opencode.db"]


def test_a_conversation_in_both_layouts_counts_once(tmp_path, cli):
    sample = SAMPLES / "opencode/old-1.1.53"
    root = shutil.copytree(sample / OpencodeTalk.home_folder, tmp_path / "opencode")
    shutil.copy(SAMPLES / "opencode/blip" / OpencodeTalk.home_folder / "opencode.db", root)
    session, *messages = (
        json.loads(path.read_text()) for kind in ("session", "message") for path in root.glob(f"storage/{kind}/*/*")
    )
    with closing(sqlite3.connect(root / "opencode.db", isolation_level=None)) as db:
        db.execute("DELETE FROM message")
        db.execute("UPDATE session SET id = ?, time_created = ?", [session["id"], session["time"]["created"]])
        for message in messages:
            at = message["time"]["created"]
            row = [message["id"], session["id"], at, at, json.dumps(message)]
            db.execute("INSERT INTO message VALUES (?, ?, ?, ?, ?)", row)
    (run,) = read_all(root)
    assert run.tasks["agent"].replies.errors == 1
    served = json.loads((sample / "served.json").read_text())["served"]
    assert (
        cli("usage", "--since", "all", "--root", root, "--json").json["total"]["tokens"] == tokens_of([run]) == served
    )


def test_another_programs_database_is_not_taken_for_opencodes(night, start):
    job = start(started=False).work()
    folder = night.folder / "data"
    folder.mkdir()
    shutil.copy(job.path, folder / "shop.db")
    assert [run for run in read_all(folder) if run.key.source == "opencode"] == []


def test_the_database_itself_may_be_the_root(night, start, cli):
    job = start().work()
    night.configure("", [job.path])
    night.wait(6)
    job.call("ls")
    job.result("a file")
    night.wait(5)
    assert (msgspec.to_builtins(night.view(job).tokens), night.task(job, "agent").pid) == (job.tokens, job.process.pid)
    usage = cli("usage", "--root", job.path, "--json")
    assert (usage.err, usage.json["total"]["incomplete"]) == ("", False)


def test_a_database_that_only_a_container_has_is_copied_up_to_a_limit(night, start, monkeypatch):
    job = start(started=False).work()
    source = sources_for([f"/proc/{os.getpid()}/root{job.root}"])["opencode"]
    assert [listed.name for listed in source.listing()] == [job.run]
    monkeypatch.setattr(sqlite, "_MAX_CONTAINED_COPY", 1000)
    source.scan(night.now)
    assert ["too large to copy" in reason for reason in source.problems().values()] == [True]


def test_a_copy_has_no_name_while_it_is_read_and_includes_the_wal(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(sqlite.tempfile, "tempdir", str(temporary))
    writer = sqlite3.connect(tmp_path / "live.db", isolation_level=None)
    writer.executescript("PRAGMA journal_mode=WAL; CREATE TABLE session(id); INSERT INTO session VALUES (7)")
    for suffix in ("", "-wal"):
        shutil.copy(tmp_path / f"live.db{suffix}", tmp_path / f"opencode.db{suffix}")
    writer.close()

    def work(db):
        return list(temporary.glob("*/*")), db.execute("SELECT id FROM session").fetchall()

    assert sqlite.read_tables(str(tmp_path / "opencode.db"), ["session"], work) == ([], [(7,)])
    assert list(temporary.iterdir()) == []
