"""A usage store of the release opens whole, and damage costs only what is damaged."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from tests.support.conversations import COST, SAMPLES, TOKENS, ClaudeTalk
from tests.support.programs import REPOSITORY

REPLY = sum(TOKENS.values())
# The release wrote the fixture from these samples, with one page, and gave these tokens, costs, runs and pages.
IN_FIXTURE = ("claude-code/forked", "pi/forked", "codex/old-0.45")
RELEASED = {
    "claude-code": (13196, 0.0117848, 2, 0),
    "pi": (13196, 0.0106452, 2, 1),
    "codex": (2403, 0.00277663, 1, 0),
}


def by_source(usage):
    rows = usage("--json", "--since", "all", "--by", "source").json["rows"]
    return {row["source"]: (sum(row["tokens"].values()), row["cost"], row["runs"], row["pages"]) for row in rows}


def total(usage):
    found = usage("--json", "--since", "all").json["total"]
    return sum(found["tokens"].values()) // REPLY, found["incomplete"]


@pytest.mark.parametrize("left", ["no files", "all files", "only the forks"])
def test_format_1_opens_whole_and_its_runs_are_not_counted_again(left, night, usage):
    shutil.copy(REPOSITORY / "tests/fixtures/usage-v1.db", night.state / "usage.db")
    for sample in IN_FIXTURE if left != "no files" else ():
        shutil.copytree(SAMPLES / sample, night.folder / "dev", dirs_exist_ok=True)
    for agent in (".claude", ".pi") if left == "only the forks" else ():
        min((night.folder / "dev" / agent).rglob("*.jsonl"), key=lambda path: path.stat().st_size).unlink()
    found = by_source(usage)
    assert found == by_source(usage)
    assert {source: (tokens, runs, pages) for source, (tokens, _, runs, pages) in found.items()} == {
        source: (tokens, runs, pages) for source, (tokens, _, runs, pages) in RELEASED.items()
    }
    assert [found[source][1] for source in RELEASED] == [figures[1] for figures in RELEASED.values()]


def test_sums_of_format_1_keep_what_the_files_have_lost_and_take_what_is_new(night, usage):
    talk = ClaudeTalk(night, started=False).work(1)
    helper = talk.delegate("a1").work(4)
    total(usage)
    with closing(sqlite3.connect(night.state / "usage.db")) as db, db:
        db.execute("DELETE FROM charges")
        (data,) = db.execute("SELECT data FROM runs").fetchone()
        db.execute("UPDATE runs SET data = ?", (msgspec.msgpack.encode(msgspec.msgpack.decode(data)[:7]),))
    helper.path.unlink()
    night.wall += 3600
    talk.work(2)
    assert total(usage) == (7, False)
    talk.write(type="cost-state", modelUsage={talk.model: {"costUSD": 7, "inputTokens": 7 * REPLY}})
    assert by_source(usage) == {"claude-code": (7 * REPLY, 7, 1, 0)}


@pytest.mark.parametrize("files", ["kept", "gone"])
def test_a_damaged_record_costs_no_other_and_is_marked_until_its_files_are_read(files, night, usage):
    talks = [ClaudeTalk(night, started=False).work(1) for _ in range(3)]
    total(usage)
    for talk in talks if files == "gone" else ():
        talk.path.unlink()
    with closing(sqlite3.connect(night.state / "usage.db")) as db, db:
        db.execute("UPDATE runs SET data = x'c1' WHERE id = 2")
    assert "1 record" in usage().err
    assert total(usage) == (3, files == "gone")
    assert by_source(usage)["claude-code"][1] == pytest.approx(3 * COST)


@pytest.mark.parametrize("table", ["runs", "charges"])
def test_a_damaged_page_costs_only_its_rows(table, night, usage):
    talks = [ClaudeTalk(night, started=False).work(1) for _ in range(100)]
    total(usage)
    for talk in talks[1:]:
        talk.path.unlink()
    path = night.state / "usage.db"
    data = bytearray(path.read_bytes())
    # A leaf's first byte is 13 in a table with row ids, and 10 in one without.
    kind, text = {"runs": (13, b"\xaaacme-large"), "charges": (10, b"acme-large")}[table]
    leaves = [at for at in range(0, len(data), 4096) if data[at] == kind and text in data[at : at + 4096]]
    for at in leaves[1:4:2] if table == "runs" else leaves:
        data[at : at + 4096] = b"\xff" * 4096
    path.write_bytes(data)
    talks[0].work(1)
    assert "all that could be read" in usage().err
    replies, is_marked = total(usage)
    assert (replies, is_marked) == (101, False) if table == "charges" else is_marked and 65 < replies < 101
