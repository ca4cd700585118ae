"""`digest` of rummy databases: built here, and against what rummy's own digest wrote."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.rummy import Server, verdict

PAGES = {"digest.md", "digest.json", "reasoning.md", "packets.md", "errors.md", "errors.json", "index.csv"}


def read(path):
    return json.loads(Path(path).read_text())


def index(path):
    with open(path) as file:
        return {row["task"]: row for row in csv.DictReader(file)}


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("left", ["-wal -shm", "-wal", ""])
def test_turns_only_in_the_wal_count_and_the_input_is_untouched(cli, tmp_path, left):
    seconds = iter(range(1_800_000_000, 1_900_000_000))
    server = Server(tmp_path / "live/rummy.db", lambda: next(seconds))
    run = server.run()
    run.turn("Quote ```this``` \x1b[2J")
    run.turn()
    if not left:
        server.close()
    (tmp_path / "in").mkdir()
    for suffix in ("", *left.split()):
        shutil.copy(f"{server.path}{suffix}", tmp_path / f"in/copied.db{suffix}")
    server.close()
    before = snapshot(tmp_path / "in")
    cli("digest", "in/copied.db", "--out", "out")
    assert snapshot(tmp_path / "in") == before
    assert {path.name for path in Path("out").iterdir()} == PAGES
    data = read("out/digest.json")
    assert (data["task"], data["turns"], data["cost"], data["wallSeconds"]) == ("copied", 2, 0.02, 17)
    fences = [
        token.content for token in MarkdownIt().parse(Path("out/reasoning.md").read_text()) if token.type == "fence"
    ]
    assert fences == ["Quote ```this``` \n", "Thinking.\n"]
    assert "T2: 102" in Path("out/digest.md").read_text()


def test_a_sweep_keeps_tasks_without_a_database_and_aliases_stay_inside(cli, tmp_path):
    verdict(tmp_path / "sweep/job/=lost__a1", 0)
    server = Server(tmp_path / "sweep/job/shared__b2/agent/rummy.db")
    for alias in ("../../../../escaped", "demo", "demo_fork"):
        server.run(alias).end()
    server.close()
    cli("digest", "sweep", "--out", "out")
    assert index("out/index.csv")["'=lost"]["markers"] == "exfil_fail"
    assert len(list(tmp_path.rglob("digest.json"))) == len(list(Path("out/job/shared__b2").glob("*/digest.json"))) == 3
    assert cli("digest", server.path, "demo", "--out", "one", "--json").json["runs"] == 1
    assert "2 runs match" in cli("digest", server.path, "dem", "--out", "one", expect=2).err
    assert "holds no pi-crew run and no rummy run" in cli("digest", "home", "--out", "none", expect=2).err


# Where rummy's own digest is at fault.
ADDED = {
    "acme__jsonfmt.1a2b3c4": {"parser_warning"},
    "shared-server/spinner": {"loop_detected"},
    "solve-puzzle": {"reasoning_runaway_t2"},
}


def test_the_results_equal_rummys_own_but_for_its_faults(cli, corpus, tmp_path):
    expected = corpus / "data/rummy/expected"
    shutil.copytree(corpus / "data/rummy/sweep", tmp_path / "sweep")
    before = snapshot(tmp_path / "sweep")
    cli("digest", "sweep", "--out", "out")
    assert snapshot(tmp_path / "sweep") == before

    added = {}
    for path in expected.rglob("digest.json"):
        theirs, ours = read(path), read(Path("out", path.relative_to(expected)))
        assert ours["cost"] > 0
        assert ours["wallSeconds"] > 0
        assert theirs["cost"] in {0, ours["cost"]}
        assert [marker for marker in ours["markers"] if marker in theirs["markers"]] == theirs["markers"]
        if more := set(ours["markers"]) - set(theirs["markers"]):
            added[ours["task"]] = more
        if theirs["task"].endswith("_fork"):
            theirs["errors"] = [
                error for error in theirs["errors"] if error["turn"] in {e["turn"] for e in ours["errors"]}
            ]
        for data in (theirs, ours):
            del data["cost"], data["wallSeconds"], data["markers"]
            for error in data["errors"]:
                del error["bodySig"]
        assert ours == theirs
    assert added == ADDED

    theirs, ours = index(expected / "index.csv"), index("out/index.csv")
    assert [task.lstrip("'") for task in ours if task != "empty-stub"] == list(theirs)
    for task, row in ours.items():
        columns = ("status", "turns", "prompt_tokens", "completion_tokens", "cached_tokens")
        assert task == "empty-stub" or [row[name] for name in columns] == [
            theirs[task.lstrip("'")][name] for name in columns
        ]
    assert (ours["empty-stub"]["markers"], ours["corrupt-db"]["markers"]) == ("exfil_fail", "digest_failed")
    theirs, ours = (read(folder / "errors.json")["summary"] for folder in (expected, Path("out")))
    assert ours.keys() == theirs.keys()
    assert ours["topSignatures"][0] == theirs["topSignatures"][0]


@pytest.mark.parametrize("name", ["real-0.5.0", "real-0.6.0", "later-scripted"])
def test_other_schemas(cli, corpus, tmp_path, name):
    database = shutil.copy(corpus / f"data/rummy/schemas/{name}.db", tmp_path)
    done = cli("digest", database, "--out", "out")
    runs = [read(path) for path in Path("out").rglob("digest.json")]
    assert len(runs) == (3 if name.startswith("real") else 1)
    assert all(run["status"] and run["turns"] for run in runs)
    assert any(run["tokens"]["prompt"] and run["cost"] for run in runs)
    if name.startswith("real"):
        assert "are missing" in done.err
        assert all("are missing" in run["note"] for run in runs)
    else:
        assert [row["turn"] for row in runs[0]["turnRows"]] == list(range(1, runs[0]["turns"] + 1))
        assert any(row["emissions"] for row in runs[0]["turnRows"])
        assert runs[0]["markers"] == ["strike_abandon", "reasoning_runaway_t4"]
    assert ("are missing" in cli("report", database, "--json").out) == name.startswith("real")


@pytest.mark.parametrize(
    ("last_words", "markers"),
    [
        ("Abandoned after 3 consecutive strikes.", "context_overflow;strike_abandon"),
        ("Loop detected", "context_overflow"),
    ],
)
@pytest.mark.parametrize("summary", ["", '__RUMMY_RUN_SUMMARY__ {"status": 413}\n'])
def test_an_overflow_does_not_hide_that_the_run_was_abandoned(cli, tmp_path, last_words, markers, summary):
    server = Server(tmp_path / "sweep/tidy/agent/rummy.db")
    run = server.run()
    run.turn()
    run.ask_model()
    run.strike("Context exceeded", 413)
    run.end(499, last_words)
    server.close()
    (tmp_path / "sweep/tidy/agent/rummy.txt").write_text(summary)
    cli("digest", tmp_path / "sweep", "--out", tmp_path / "out")
    assert index(tmp_path / "out/index.csv")["tidy"]["markers"] == markers
