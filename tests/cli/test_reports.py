"""`report`, and `digest` of pi-crew runs, on runs built here."""

import csv
import html.parser
import json
import os
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from crewwatch.history import reading
from crewwatch.queries import task_digest
from tests.support.conversations import SECRET, CodexTalk, watch
from tests.support.crew import started
from tests.support.programs import program, until

NASTY = "=cmd|x <script>document.title='owned'</script> <img src=x> ``` | \x1b[31m [a](b) **b**"


@pytest.fixture
def run(night):
    """explore, then build and docs side by side. build's worker is killed."""
    run = night.run(goal="Fix the basket")
    for task in ("build", "docs"):
        run.set_task(task, dependsOn=["explore"])
    run.begin("explore", cpu=50)
    run.steady("explore", 10, every=5)
    run.succeed("explore")
    run.begin("build", rss=400e6)
    run.begin("docs")
    night.wait(5)
    run.succeed("docs", resultArtifact={"sizeBytes": 0})
    night.wait(15)
    run.end_worker("build", None, "SIGKILL")
    run.finish("build")
    run.set_status("completed")
    night.wait(10)
    return run


@pytest.fixture
def report(night, cli):
    def make(name="latest", *words, store=True, **how):
        state = night.state if store else night.folder / "no-store"
        return cli("report", name, "--crew-root", night.root, "--state-dir", state, "--out", "out", *words, **how)

    return make


def test_what_a_report_holds(run, report):
    data = report("latest", "--json", "--events", "--agents").json
    assert data == json.loads(Path(f"out/{run.name}.json").read_text())
    assert (data["source"]["facts"], data["source"]["samples"], data["summary"]["wallMs"]) == ("files", "store", 32_000)
    assert (data["graph"]["criticalPath"], data["graph"]["criticalPathMs"]) == (["explore", "build"], 30_000)
    assert data["emptyOutputs"] == ["docs"]
    assert [alert["rule"] for alert in data["alerts"] if alert["severity"] == "high"] == [
        "false_completion",
        "worker_died",
    ]
    assert "SIGKILL, a kill or the OOM killer" in data["problems"][0]["message"]
    explore, build, _ = data["resources"]["perSubagent"]
    assert (explore["peakCpuPct"], round(build["p95RssBytes"], -7)) == (50, 400e6)
    assert data["eventTimeline"]["topGaps"][0]["deltaMs"] == 15_000
    with open(f"out/{run.name}.events-timeline.csv") as file:
        assert len(list(csv.DictReader(file))) == data["summary"]["eventCount"]
    assert "worker_died" in Path(f"out/{run.name}.agents/build.md").read_text()


def test_it_is_titled_with_project_goal_and_date_and_leads_with_the_verdict(run, report):
    verdict = report("latest", "--json").json["verdict"]
    assert verdict["level"] == "bad"
    assert {problem["rule"] for problem in verdict["problems"]} == {"worker_died", "false_completion"}
    assert verdict["text"] == "Check its work: 2 serious problems, although it is marked completed"
    page = Path(f"out/{run.name}.html").read_text()
    assert f"<title>shop: Fix the basket · {run.manifest['createdAt'][:10]} " in page
    for text in (page.partition("<body>")[2], Path(f"out/{run.name}.md").read_text(), report().out):
        assert text.index("Check its work") < text.index("completed")


def test_the_verdict_on_a_healthy_run_and_on_one_whose_alert_was_silenced(night, cli, report):
    run = night.run()
    run.begin("build")
    run.succeed("build")
    run.set_status("completed")
    night.wait(5)
    good = {"level": "good", "text": "Completed, and no problem was found", "problems": []}
    good |= {"outcome": "done", "reason": "completed", "evidence": "it was marked completed"}
    assert report(run.name, "--json").json["verdict"] == good
    cli("silence", "--for", "1h", "--state-dir", night.state)
    run = night.run()
    run.complete_after_sigkill("build")
    run.set_status("completed")
    night.wait(5)
    assert not night.pages()
    assert report(run.name, "--json").json["verdict"]["level"] == "bad"


def test_a_conversation_is_shown_by_turns_and_its_death_comes_from_the_store(night, cli):
    watch(night)
    talk = CodexTalk(night).work(2)
    night.wait(3)
    talk.answer()
    night.wait(60)
    talk.work(1)
    night.wait(3)
    talk.kill()
    night.wait(40)
    words = ["report", talk.run, "--out", "out", "--json", *night.options]
    data = cli(*words).json
    turns = [(turn["outcome"], turn["replies"], turn["tools"], turn["usage"]["output"]) for turn in data["turns"]]
    assert turns == [("finished", 3, {"exec_command": 2}, 120), ("died", 1, {"exec_command": 1}, 40)]
    assert data["turns"][0]["durationMs"] == 3000
    assert (data["verdict"]["text"], data["verdict"]["problems"][0]["rule"]) == ("Failed", "worker_died")
    page = Path(f"out/{talk.run}.html").read_text()
    assert "<h1>shop: codex conversation</h1>" in page
    assert 'id="turns"' in page
    assert cli(*words, "--prompt").json["summary"]["goal"] == SECRET


def test_recommendations_name_no_pid_since_another_process_may_have_it_by_now(night, report):
    run = night.run()
    run.begin("build")
    run.command("build", rss=5e9)
    night.wait(10)
    run.succeed("build")
    night.wait(15)
    assert all("`kill " in night.first(rule).message.hint for rule in ("rss_high", "orphan_process"))
    night.stop()
    data = report("latest", "--json").json
    advice = [*data["recommendations"], *(problem["advice"] for problem in data["verdict"]["problems"])]
    assert {problem["rule"] for problem in data["verdict"]["problems"]} >= {"rss_high", "orphan_process"}
    assert "`kill " not in " ".join(advice)


def test_recommendations_do_not_send_the_reader_to_the_report(night, report):
    run = night.run()
    run.begin("build")
    run.crash("build")
    run.end_failed()
    night.wait(10)
    data = report("latest", "--json").json
    assert any("crewwatch report" in item["hint"] for item in data["anomalies"])
    assert "task_failed: Fix the cause. Then resume the run." in data["recommendations"]
    assert "crewwatch report" not in " ".join(data["recommendations"])


def test_from_files_alone_and_from_the_store_after_compaction_and_deletion(run, report):
    def essentials(data):
        tasks = [(task["taskId"], task["usage"], task["timeline"]) for task in data["subagents"]]
        return tasks, data["summary"]["wallMs"], {item["category"] for item in data["anomalies"]}

    alone = report("latest", "--json", store=False).json
    assert (alone["source"]["facts"], alone["resources"]) == ("files", None)
    run.compact(3)
    assert "Part of its log is lost" in report(store=False).out
    for _ in range(2):
        stored = report(run.name, "--json").json
        assert (stored["source"]["facts"], essentials(stored)) == ("store", essentials(alone))
        shutil.rmtree(run.folder, ignore_errors=True)
    assert "Made from crewwatch's store" in report().out


def test_a_run_that_is_still_going(night, report):
    run = night.run()
    run.begin("build")
    run.beat(os.getpid())
    printed = report(store=False).out
    assert "The run has not ended" in printed
    assert "HIGH" not in printed


def test_a_live_run_that_the_daemon_has_sampled_has_a_living_leader(daemon, cli):
    run = started(daemon.root)
    run.start("build", os.getpid())
    until(lambda: (task := daemon.task("build")) and task.processes)
    daemon.stop()
    report = cli("report", run.name, *daemon.options, "--json").json
    assert "leader_died" not in json.dumps(report)


def test_a_run_that_ends_while_it_is_read_has_not_lost_its_leader(night, report, monkeypatch):
    run = night.run()
    look = reading._look_at_processes
    run.beat(4_000_000)
    assert "leader_died" in report(store=False).out

    def end_and_look(*arguments):
        run.set_status("completed")
        return look(*arguments)

    monkeypatch.setattr(reading, "_look_at_processes", end_and_look)
    assert "leader_died" not in report(store=False).out


@pytest.mark.parametrize("usable", [1, 2])
def test_a_long_run_is_counted_once_however_its_logs_are_shared_out(night, report, cores, monkeypatch, usable):
    run = night.run(watched=False)
    calls = {f"part{number}": 20 + number for number in range(6)}
    for task, count in calls.items():
        run.start(task, 4_000_001)
        for number in range(count):
            run.call(task, "read", f"file-{number}", "x" * 20_000)
    run.write("agents/part5/events.jsonl", b"not JSON\n", "ab")
    run.beat(4_000_000)  # its leader is dead, so its files get a second look
    monkeypatch.setattr(reading, "_SHORT_RUN", 2**16)
    cores(usable)
    data = report("latest", "--json", store=False).json
    assert {task["taskId"]: task["tools"] for task in data["subagents"]} == calls
    assert data["source"]["skippedLines"] == 1


@pytest.mark.parametrize("store", [False, True], ids=["files alone", "with the store"])
def test_a_status_file_that_cannot_be_understood_is_named_on_standard_error(run, report, store):
    assert report(store=store).err == ""
    for name, content in (("tasks.json", b"[{"), ("manifest.json", b'{"status": "dreaming"}')):
        before = (run.folder / name).read_bytes()
        run.write(name, content, "wb")
        assert f"{name} of {run.name}: it" in report(run.name, store=store).err
        run.write(name, before, "wb")


def test_pi_crews_own_samples_are_picked_up(run, report, tmp_path):
    start = run.clock() - 39
    rows = [{"ts": (start + n) * 1000, "pid": 102, "ppid": 101, "rssBytes": n * 10**8, "cpuPct": 9} for n in range(5)]
    path = run.transcript("x").parents[1] / "resources.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\r\n" for row in rows))
    assert report("latest", "--json", store=False).json["resources"]["peakRssBytes"] == 4 * 10**8
    path.rename(tmp_path / "moved")
    assert report("latest", "--json", "--resources", "moved").json["resources"]["sampleCount"] == 5


def test_naming_a_run(night, run, report):
    later = night.run()
    for name, meant in (("latest", later), (run.name[:-2], run), (run.folder, run), (run.folder / "tasks.json", run)):
        assert report(name, "--json").json["runId"] == meant.name
    assert "2 runs match" in report("team_", expect=2).err
    assert run.name in report(run.name.replace("team", "teem"), expect=2).err


def test_latest_is_the_projects_own_and_a_pattern_finds_a_deleted_run(night, run, cli, monkeypatch):
    night.configure("", [other := night.folder / "other/.crew"])
    later = night.run(other)
    options = ["--state-dir", night.state, "--out", night.folder / "out", "--json"]
    assert cli("report", "latest", *options).json["runId"] == later.name
    (night.root.parent / "src").mkdir()
    monkeypatch.chdir(night.root.parent / "src")
    assert cli("report", "latest", *options).json["runId"] == run.name
    shutil.rmtree(night.root)
    assert cli("report", "latest", "--root", night.folder / "sh*", *options).json["runId"] == run.name


@pytest.fixture
def nasty(night):
    run = night.run(goal=NASTY, workflow=NASTY)
    for task in ("../../escaped", NASTY):
        run.start(task, runtime="live-session")
        run.finish(task, "failed", NASTY)
    run.begin("plain", calls=0)
    run.reply("plain", model=NASTY)
    run.event(NASTY, NASTY)
    run.set_status("failed", summary=NASTY)
    night.wait(5)
    return run


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.found += [tag, *(name for name, _ in attrs)]


def test_text_from_runs_stays_text(night, nasty, report, cli, tmp_path):
    before = set(tmp_path.iterdir())
    printed = report("latest", "--events", "--agents").out + cli("digest", night.root, "--out", "out/digest").out
    printed += "".join(cli(*words, "--state-dir", night.state).out for words in (["status", "--all"], ["alerts"]))
    assert "<script>" in printed
    assert "\x1b" not in printed
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    assert len(list(Path(f"out/{nasty.name}.agents").iterdir())) == 3

    markdown = MarkdownIt("commonmark").enable("table")
    pages = [markdown.render(path.read_text()) for path in Path("out").rglob("*.md")]
    for page in [*pages, Path(f"out/{nasty.name}.html").read_text()]:
        assert not {"script", "img", "a", "strong", "link", "src", "href"} & set(Tags(page).found)
        assert "\x1b" not in page
    cells = [cell for path in Path("out").rglob("*.csv") for row in csv.reader(path.open()) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_a_link_in_the_output_folder_is_not_written_through(run, report, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / f"out/{run.name}.md").symlink_to(tmp_path / "precious")
    assert "leads outside" in report(expect=2).err
    assert not (tmp_path / "precious").exists()


PROBE = """<script>
const box = (selector) => [...document.querySelectorAll(selector)].map((node) => node.getBoundingClientRect().width);
document.querySelectorAll("details").forEach((node) => node.open = true);
parent.document.getElementById("found").textContent = "FOUND" + JSON.stringify({
  page: getComputedStyle(document.body).backgroundColor, ink: getComputedStyle(document.body).color,
  bars: box("#waterfall rect.work"), marks: box("#waterfall path.high"), cpu: box("#cpu polyline"),
  memory: box("#memory polyline"), cost: box("#cost rect"),
  overflow: [...document.querySelectorAll("html, .table")].some((node) => node.scrollWidth > node.clientWidth),
}) + "FOUND";
</script>"""


@pytest.mark.parametrize(("dark", "width"), [(False, 1200), (True, 400)], ids=["light and wide", "dark and narrow"])
def test_the_html_in_chromium(run, report, tmp_path, dark, width):
    report()
    page = Path(f"out/{run.name}.html").read_text()
    assert "default-src 'none'" in page
    # Chromium's window is never as narrow as a phone, but a frame can be.
    probed = html.escape(page.replace("default-src 'none'; ", "") + PROBE)
    framed = f'<p id="found"></p><iframe width="{width}" srcdoc="{probed}"></iframe>'
    (tmp_path / "probed.html").write_text(framed)
    argv = [program("chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    argv += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}/profile"]
    argv.append(f"--blink-settings=preferredColorScheme={0 if dark else 1}")
    if os.geteuid() == 0:
        argv.append("--no-sandbox")
    argv += ["--window-size=1300,900", "--dump-dom", (tmp_path / "probed.html").as_uri()]
    found = json.loads(subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout.split("FOUND")[1])
    light = {name: sum(map(int, found[name][4:-1].split(","))) > 384 for name in ("page", "ink")}
    assert light == {"page": not dark, "ink": dark}
    drawn = {name: sum(width > 5 for width in found[name]) for name in ("bars", "marks", "cpu", "memory", "cost")}
    assert drawn == {"bars": 1, "marks": 2, "cpu": 4, "memory": 4, "cost": 3}
    assert not found["overflow"]


def test_memory_does_not_grow_with_the_logs(night, report):
    run = night.run()
    peaks = []
    run.begin("build", calls=0)
    run.call("build", "read", "basket.py", "x" * 2000)
    calls = (run.folder / "agents/build/events.jsonl").read_bytes() * 1000
    for copies in (0, 1, 9):
        run.write("agents/build/events.jsonl", calls * copies)
        tracemalloc.start()
        report(store=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_a_digest_puts_the_most_common_failure_on_top_and_survives_a_broken_run(night, cli):
    runs = [night.run() for _ in range(5)]
    for run, error in zip(runs, ("Model not found", "No port 81", "No port 82", "No port 83"), strict=False):
        run.fail("build", error)
        run.end_failed()
    runs[-1].write("manifest.json", b"{", "wb")
    done = cli("digest", night.root.parent, "--out", "out")
    assert runs[-1].name in done.err
    top = json.loads(Path("out/errors.json").read_text())["summary"]["topSignatures"]
    assert [(group["count"], group["tasks"], group["exemplar"]["body"]) for group in top] == [
        (3, ["build"], "No port 81"),
        (1, ["build"], "Model not found"),
    ]
    with open("out/index.csv") as file:
        assert [row["markers"] for row in csv.DictReader(file)] == [*["task_failed"] * 4, "digest_failed"]
    assert cli("digest", night.root, runs[1].name, "--out", "one", "--json").json["runs"] == 1


@pytest.mark.parametrize(
    ("summary", "task", "grouped"),
    [
        ("The agent ended in the middle of a turn", "agent", "A task ended in the middle of a turn"),
        ("build died while the build ran rebuild", "build", "a task died while a task ran rebuild"),
    ],
)
def test_a_digest_groups_failures_without_their_tasks_names(summary, task, grouped):
    assert task_digest._without_name(summary, task) == grouped
