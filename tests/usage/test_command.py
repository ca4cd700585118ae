"""`usage`: each token once, on the right day, with or without a daemon."""

import csv
import json
import shutil
import sqlite3
import time
from collections import Counter, defaultdict
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from crewwatch.core.model.usage import TokenSum
from crewwatch.history.reading import from_files
from crewwatch.reports.usage_view import table
from crewwatch.sources.conversations.usage import UsageReader
from crewwatch.sources.registry import sources_for
from crewwatch.usage.store import UsageStore
from crewwatch.usage.totals import Row, usage_of
from tests.sources.builders import BUILDERS
from tests.support.conversations import COST, SAMPLES, TALKS, TOKENS, ClaudeTalk, CodexTalk, PiTalk, watch
from tests.support.night import Night

DAY = 86400
REPLY = sum(TOKENS.values())


def tokens(usage, *words):
    return sum(usage("--json", "--since", "all", *words).json["total"]["tokens"].values())


def by_day(usage):
    return {row["day"]: sum(row["tokens"].values()) for row in usage("--json", "--since", "all").json["rows"]}


def reply_at(night, talk, moment):
    night.wall = datetime.fromisoformat(moment).timestamp()
    talk.work(1)


def assert_agrees_with_the_readers(cli, state, *roots):
    words = [word for root in roots for word in ("--root", root)]
    result = cli("usage", "--json", "--since", "all", "--by", "run", "--by", "model", "--state-dir", state, *words).json
    runs = [
        from_files(source, listed.key, time.time()).run
        for source in sources_for([str(root) for root in roots]).values()
        for listed in source.listing()
    ]
    read = defaultdict(Counter)
    for run in runs:
        for model, used in (each for task in run.tasks.values() for each in task.replies.by_model.items()):
            tokens = {kind: getattr(used, kind) for kind in TOKENS}
            read[run.name, model].update(tokens, cost=used.cost, estimated=used.estimated)
    for row in result["rows"]:
        figures = Counter(row["tokens"], cost=row["cost"] or 0, estimated=row["estimated_cost"])
        expected = read.pop((row["run"], row["model"] or ""), Counter())
        assert figures == pytest.approx({name: expected[name] for name in figures}, abs=1e-7), roots
    assert not any(map(Counter.total, read.values())), roots
    told = [usage_of(run) for run in runs]
    assert (result["total"]["runs"], result["total"]["failures"], result["total"]["incomplete"]) == (
        len(told),
        sum(len(each.failures) for each in told),
        any(each.incomplete for each in told),
    ), roots
    return result


@pytest.mark.parametrize("source", BUILDERS)
def test_every_source_counts_as_its_reader_does_and_a_copy_counts_once(source, tmp_path, cli):
    state = tmp_path / "state"
    original = tmp_path / "shop"
    original.mkdir()
    run = BUILDERS[source](original, time.time)
    run.begin()
    run.work()
    run.work()
    run.fail()
    run.close()
    total = assert_agrees_with_the_readers(cli, state, original)["total"]
    assert (total["runs"], total["failures"]) == (1, 1)
    assert total["tokens"]["output"] > 0
    copy = shutil.copytree(original, tmp_path / "backup")
    assert cli("usage", "--json", "--state-dir", state, "--root", original, "--root", copy).json["total"] == total


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_real_agents_wrote_counts_as_in_the_readers(sample, tmp_path, cli):
    assert_agrees_with_the_readers(cli, tmp_path, sample)


def test_the_first_screen(night, usage, zone):
    zone("UTC")
    night.wall -= 8 * DAY
    PiTalk(night, started=False).work(2)
    night.wall += 7 * DAY
    ClaudeTalk(night, started=False).work(2).fail("login")
    night.wall += DAY
    CodexTalk(night, started=False).work(1)
    lines = usage().out.splitlines()
    assert lines[0].split() == ["DAY", "RUNS", "FAILED", "PAGES", "INPUT", "OUTPUT", "CACHE", "TOKENS", "COST"]
    assert lines[1].split()[2:] == ["0", "0", "0", "0", "0", "0", "0", "$0.00"]
    assert lines[6].split()[2:] == ["1", "1", "0", "200", "80", "4.1k", "4.3k", "~$0.0032", "█" * 20]
    assert lines[7].split()[-2:] == ["~$0.0016", "█" * 10]
    assert lines[8].split()[:3] == ["Total", "2", "1"]
    assert lines[10] == "Against the week before: cost +50%, tokens +50%."


def test_long_names_give_way_on_a_narrow_screen():
    row = Row(day="2026-12-24", project="店" * 40, model="m" * 60, tokens=TokenSum(10**9), cost=1234.5)
    lines = table([row], row, ["day", "project", "model"], 80)
    assert {cell_len(line) for line in lines} == {80}
    assert lines[1].startswith("Thu 2026-12-24  店店")
    assert lines[1].endswith("1G  $1,234.50")


def test_days_are_local_also_when_the_clocks_change(night, usage, zone):
    talk = PiTalk(night, started=False)
    # In New York, 2 November 2025 had 25 hours.
    for moment in ("2025-11-02T03:59:59Z", "2025-11-02T04:00:00Z", "2025-11-03T04:59:59Z", "2025-11-03T05:00:00Z"):
        reply_at(night, talk, moment)
    zone("EST5EDT,M3.2.0,M11.1.0")
    assert by_day(usage) == {"2025-11-01": REPLY, "2025-11-02": 2 * REPLY, "2025-11-03": REPLY}
    reply_at(night, talk, "2025-11-03T18:15:00Z")
    assert tokens(usage) == 5 * REPLY
    talk.path.unlink()
    zone("NPT-5:45")
    assert by_day(usage) == {"2025-11-02": 2 * REPLY, "2025-11-03": 2 * REPLY, "2025-11-04": REPLY}


def test_a_bill_goes_to_the_days_of_the_replies_that_it_covers(night, usage, zone):
    zone("UTC")
    talk = ClaudeTalk(night, attended=True, started=False)
    for moment in ("2025-03-01T12:00Z", "2025-03-01T13:00Z", "2025-03-02T12:00Z"):
        reply_at(night, talk, moment)
    night.wall += DAY
    talk.write(type="cost-state", modelUsage={talk.model: {"costUSD": 3, "inputTokens": 3 * REPLY}})
    rows = usage("--json", "--since", "all").json["rows"]
    assert [(row["day"], row["cost"], row["cost_basis"]) for row in rows] == [
        ("2025-03-01", 2, "reported"),
        ("2025-03-02", 1, "reported"),
    ]


def test_an_unchanged_file_is_not_read_again_and_a_longer_one_is(night, usage, monkeypatch):
    still, growing = (ClaudeTalk(night, started=False).work(2) for _ in range(2))
    read = Counter()
    events_in = UsageReader._records
    monkeypatch.setattr(UsageReader, "_records", lambda *given: read.update([given[1]]) or events_in(*given))
    assert tokens(usage) == tokens(usage) == 4 * REPLY
    growing.work(1)
    assert tokens(usage) == 5 * REPLY
    assert read == {str(still.path): 1, str(growing.path): 2}


def test_totals_outlive_the_files_and_new_prices_apply_to_them(night, usage):
    talk = ClaudeTalk(night, started=False).work(2)
    helper = talk.delegate("a1").work(3)
    assert usage("--json").json["total"]["cost"] == pytest.approx(5 * COST)
    helper.path.unlink()
    assert tokens(usage) == 5 * REPLY
    shutil.rmtree(talk.home)
    night.configure('[prices."acme-large"]\ninput = 0\noutput = 1000', [talk.home])
    (row,) = usage("--json", "--by", "project", "--by", "run").json["rows"]
    assert (row["project"], row["run"], row["cost"]) == ("shop", talk.run, pytest.approx(5 * 40 / 1000))


@pytest.mark.parametrize("agent", ["claude-code", "pi"])
@pytest.mark.parametrize("first", ["both", "fork"])
def test_a_fork_and_its_parent_count_once_whichever_is_there(agent, first, night, usage, cli, tmp_path):
    sample = SAMPLES / agent / "forked"
    whole = cli("usage", "--json", "--since", "all", "--root", sample, "--state-dir", tmp_path / "other").json["total"]
    home = shutil.copytree(sample, night.folder / "dev")
    parent, fork = sorted(home.rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    if first == "fork":
        parent.rename(tmp_path / "away")
        tokens(usage)
        (tmp_path / "away").rename(parent)
    assert usage("--json", "--since", "all").json["total"] == whole
    parent.unlink()
    fork.touch()
    assert tokens(usage) == sum(whole["tokens"].values())


def test_a_resume_that_repeats_old_replies_in_a_new_file_counts_them_once(night, usage):
    old = ClaudeTalk(night, started=False).work(2)
    assert tokens(usage) == 2 * REPLY
    resumed = ClaudeTalk(night, started=False)
    old.path.rename(resumed.path)
    resumed.work(1)
    assert tokens(usage) == 3 * REPLY


def test_somebody_elses_folder_does_not_join_the_hosts_totals(night, usage):
    PiTalk(night, started=False).work(2)
    assert tokens(usage, "--root", SAMPLES / "codex/old-0.45") > 0
    assert tokens(usage, "--root", night.folder / "dev") == 2 * REPLY
    assert tokens(usage) == 2 * REPLY
    shutil.rmtree(night.folder / "dev")
    assert tokens(usage) == tokens(usage, "--root", night.folder / "dev") == 2 * REPLY


def test_what_is_not_known_is_marked_in_every_form(night, usage):
    priced = ClaudeTalk(night, started=False).work(1)
    priced.write(type="system", subtype="compact_boundary")
    unpriced = CodexTalk(night, started=False)
    unpriced.model = "=homemade"
    unpriced.work(1)
    result = usage("--json", "--by", "model").json
    marks = [(row["cost_basis"], row["unpriced_models"], row["incomplete"]) for row in result["rows"]]
    assert marks == [("estimated", [], True), ("unknown", ["=homemade"], False)]
    assert (result["rows"][1]["cost"], result["total"]["unpriced_models"]) == (None, ["=homemade"])
    rows = csv.DictReader(usage("--csv", "--by", "model").out.splitlines())
    assert [(row["model"], row["input_tokens"], row["cost"], row["cost_basis"], row["incomplete"]) for row in rows] == [
        ("acme-large", "100", "0.0016125", "estimated", "true"),
        ("'=homemade", "100", "", "unknown", "false"),
    ]
    text = usage("--by", "model").out
    assert [mark for mark in ("≥~$0.0016", " unknown", "No price is known for =homemade") if mark not in text] == []


@pytest.mark.parametrize("fault", ["corrupt", "no folder", "read-only"])
def test_it_answers_when_it_cannot_keep_totals(fault, night, usage, monkeypatch):
    gone = PiTalk(night, started=False).work(1)
    tokens(usage)
    gone.path.unlink()
    PiTalk(night, started=False).work(2)
    if fault == "corrupt":
        (night.state / "usage.db").write_bytes(b"junk" * 1000)
    elif fault == "no folder":
        shutil.rmtree(night.state)
        night.state.touch()
    else:
        # Permissions do not hold for root, who may be running the tests.
        read_only = f"{(night.state / 'usage.db').as_uri()}?mode=ro"
        monkeypatch.setattr(UsageStore, "for_writing", lambda _: UsageStore(sqlite3.connect(read_only, uri=True)))
    result = usage("--json")
    assert sum(result.json["total"]["tokens"].values()) == (3 if fault == "read-only" else 2) * REPLY
    assert "usage.db cannot be" in result.err
    if fault == "corrupt":
        assert usage().err == ""


def test_options_that_do_not_go_together(usage):
    assert "either --json or --csv" in usage("--json", "--csv", expect=2).err
    assert "not by root, job or run" in usage("--fleet", "--by", "run", expect=2).err
    assert "needs --fleet" in usage("--by", "host", expect=2).err
    assert "No usage was found" in usage().out


@pytest.mark.parametrize("kind", TALKS)
def test_the_daemon_and_the_command_count_a_run_once_between_them(kind, night, usage):
    watch(night)
    job = kind(night).work(2)
    night.wait(3)
    assert tokens(usage) == 2 * REPLY
    job.work(1)
    night.wait(3)
    job.kill()
    night.wait(3)
    night.stop()
    assert len(night.pages()) == 1
    total = usage("--json").json["total"]
    assert (total["tokens"], total["runs"], total["failures"], total["pages"]) == (job.tokens, 1, 1, 1)


def test_what_the_daemon_saw_outlives_the_files_and_the_store(night, usage):
    run = night.run()
    run.begin("build", calls=3)
    run.succeed("build")
    run.set_status("completed")
    night.wait(2)
    view = night.view(run)
    night.stop()
    shutil.rmtree(run.folder)
    (night.state / "crewwatch.db").unlink()
    (row,) = usage("--json", "--by", "run").json["rows"]
    assert (row["run"], row["tokens"]["input"], row["cost"]) == (run.name, view.tokens.input, view.cost)


def test_every_recording_counts_as_in_the_readers(corpus, tmp_path, cli):
    samples = [path.parent for path in (corpus / "data/agents").glob("*/*/served.json")]
    assert len(samples) > 80
    for sample in samples:
        if folders := [path.parent for name in ("projects", "sessions") for path in sample.rglob(name)]:
            assert_agrees_with_the_readers(cli, tmp_path, *folders)


def test_real_transcripts_of_many_versions_add_up_exactly(corpus, transcripts, cli):
    expected = json.loads((corpus / "data/transcripts/expected.json").read_text())["totals"]
    rows = cli("usage", "--json", "--since", "all", "--by", "source", "--root", transcripts).json["rows"]
    assert {row["source"].removesuffix("-code"): row["tokens"] for row in rows} == expected


def test_status_finds_runs_from_before_the_installation(night, cli):
    night.wall -= 3600
    old = night.run(watched=False)
    old.begin("build")
    night.pass_time(600)
    old.succeed("build")
    old.set_status("completed")
    night.pass_time(3000)
    live = night.run()
    night.stop()
    words = ("status", *night.options)
    assert [run["run"] for run in cli(*words, "--json").json["runs"]] == [live.name]
    runs = cli(*words, "--all", "--json").json["runs"]
    assert [(run["run"], run["duration_s"]) for run in runs] == [(live.name, 0), (old.name, 600)]
    assert ", ran 10m\n" in cli(*words, "--all").out
    assert len(cli(*words, "--all", "--since", "30m", "--json").json["runs"]) == 1


def test_digest_takes_a_folder_of_projects(night, cli):
    work = night.folder / "work [1]"
    for project in ("shop", "acme/billing"):
        night.run(work / project / ".crew", watched=False).set_status("completed")
    cli("digest", work, "--out", night.folder / "out")
    rows = csv.DictReader((night.folder / "out/index.csv").read_text().splitlines())
    assert sorted(row["project"] for row in rows) == ["billing", "shop"]


def test_several_cores_count_as_one_does(tmp_path, cli, cores):
    roots = [word for root in sorted(SAMPLES.glob("*/*/")) for word in ("--root", root)]
    results = []
    for count in (1, 3):
        cores(count)
        words = ["--json", "--since", "all", "--by", "run", "--by", "model", "--state-dir", tmp_path / f"{count}"]
        results.append(cli("usage", *words, *roots).json)
    assert results[0] == results[1]
    assert results[0]["total"]["runs"] > 10


def test_a_file_that_another_core_cannot_read_is_named(night, usage, cores):
    talks = [ClaudeTalk(night).work(1) for _ in range(3)]
    talks[1].path.rename(night.folder / "elsewhere")
    talks[1].path.symlink_to(night.folder / "elsewhere")
    cores(2)
    printed = usage("--json")
    assert talks[1].run in printed.err
    assert (sum(printed.json["total"]["tokens"].values()), printed.json["total"]["incomplete"]) == (2 * REPLY, True)


_MOVES = {
    "prompt": lambda talk: talk.prompt(),
    "call": lambda talk: (talk.call("make"), talk.result("done")),
    "remark": lambda talk: talk.reply(None, {"type": "text", "text": "Looking."}),
    "answer": lambda talk: talk.answer(),
    "failure": lambda talk: talk.fail("overloaded"),
    "escape": lambda talk: talk.interrupt(),
}


@given(st.booleans(), st.lists(st.tuples(st.sampled_from(sorted(_MOVES)), st.sampled_from([0.1, 5])), max_size=12))
def test_the_events_that_usage_leaves_out_change_no_count_of_failures(new_folder, attended, moves):
    with Night(new_folder()) as night:
        talk = ClaudeTalk(night, attended=attended).work(1)
        for move, pause in moves:
            night.wall += pause
            _MOVES[move](talk)
        source = sources_for([str(talk.root)])["claude-code"]
        (listed,) = source.listing()
        whole = usage_of(from_files(source, listed.key, night.wall).run)
        assert source.read_usage(listed.key, lambda _: None).usage.failures == whole.failures
