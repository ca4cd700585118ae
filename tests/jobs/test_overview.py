"""`crewwatch jobs`, and the daily summary."""

import random
import time
import tomllib
from datetime import datetime

import pytest

from crewwatch.config import Settings
from crewwatch.core.model.facts import TokenCount
from crewwatch.core.model.timesheet import RunUsage, TimesheetEntry
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.outputs.notify.text import compose
from crewwatch.fleet.incoming import Incoming, read_job
from crewwatch.fleet.topics import TopicKind
from crewwatch.jobs import overview
from crewwatch.jobs.reporting import summary_of
from crewwatch.system import threads
from crewwatch.usage.reading import catch_up
from crewwatch.usage.totals import Splitter, StoredUsage
from tests.jobs.test_schedules import run_once
from tests.support.conversations import SECRET, TALKS, ClaudeTalk, watch


def fail_once(night, agent=ClaudeTalk):
    job = agent(night).work()
    job.fail("overloaded")
    job.exit(1)


@pytest.mark.parametrize("agent", TALKS)
def test_files_alone_tell_how_a_job_did_and_suggest_its_schedule(night, command, agent):
    night.configure("", [night.folder / "dev" / agent.home_folder])
    night.wall -= 7 * 3600
    for _ in range(5):
        job = agent(night).work()
        job.answer()
        job.exit()
        night.wall += 3600
    fail_once(night, agent)
    agent(night, attended=True).work()
    (job,) = command("jobs", "--json").json["jobs"]
    assert (job["job"], job["source"], job["done"]) == ("shop", agent.source, 5)
    assert job["recent"][5]["outcome"] == "failed"
    declared = tomllib.loads(job["suggested_settings"])["jobs"]["shop"]
    assert declared == {"folder": str(night.folder / "shop"), "source": agent.source, "every": "1h"}
    assert "✓✓✓✓✓✗" in command("jobs").out
    assert command("jobs", "shop").out.count(" done ") == 5
    assert "Did you mean shop?" in command("jobs", "shpo", expect=2).err


def test_an_outcome_from_files_is_kept_until_they_change(night, command, monkeypatch):
    night.configure("", [night.folder / "dev" / ClaudeTalk.home_folder])
    night.wall -= 7 * 3600
    job = ClaudeTalk(night).work()
    job.fail("overloaded")
    first = command("jobs", "--json").json["jobs"]
    assert first[0]["last_outcome"] == "failed"
    with monkeypatch.context() as patch:
        patch.delattr("crewwatch.history.reading.from_files")
        assert command("jobs", "--json").json["jobs"] == first
    night.wall += 3600
    job.work().answer()
    job.exit()
    assert command("jobs", "--json").json["jobs"][0]["last_outcome"] == "done"


def test_a_job_that_needs_you_comes_first_with_its_alert_and_the_ledgers_cost(night, command):
    night.wall -= 60
    watch(night, f'[jobs.audit]\nfolder = "{night.folder}/other"\nevery = "1d"', [ClaudeTalk])
    run_once(night)
    fail_once(night)
    night.wait(6)
    shop, audit = command("jobs", "--json").json["jobs"]
    assert (shop["runs"], shop["done"], shop["failed"], shop["needs_you"]) == (2, 1, 1, True)
    assert [alert["severity"] for alert in shop["alerts"]] == ["high"]
    assert shop["cost"] == pytest.approx(command("usage", "--json").json["total"]["cost"])
    assert (audit["job"], audit["runs"], audit["needs_you"], audit["schedule"]) == ("audit", 0, False, "every 1d")
    command("ack", shop["alerts"][0]["id"])
    assert "none needs you" in command("jobs").out


@pytest.mark.parametrize("is_down", [False, True])
def test_the_summary_comes_once_a_day_and_after_downtime(night, monkeypatch, is_down):
    monkeypatch.setattr(threads, "start", threads.run_here)
    sent = []

    def wait(seconds):
        night.start()
        night.monitor.reporter.announce = lambda messages, _wall: sent.extend(messages)
        night.wait(seconds)

    watch(night, f'[summary]\nat = "{datetime.fromtimestamp(time.time() + 3600).astimezone():%H:%M}"', [ClaudeTalk])
    run_once(night)
    fail_once(night)
    wait(8)
    assert sent == []
    if is_down:
        night.stop()
    night.pass_time(3 * 86400 if is_down else 3600)
    wait(8)
    night.stop()
    wait(8)
    (summary,) = sent
    title, body, _ = compose([summary], lambda _: True)
    assert title == "devbox: 1 of 1 job needs you"
    assert "2 runs (1 done, 1 failed)" in body
    assert "✗ shop: failed" in body
    assert SECRET not in repr(summary)


def test_the_first_summary_knows_how_runs_from_before_the_first_start_ended(night, monkeypatch):
    monkeypatch.setattr(threads, "start", threads.run_here)
    at = f'[summary]\nat = "{datetime.fromtimestamp(time.time() + 3600).astimezone():%H:%M}"'
    night.configure(at, [night.folder / "dev" / ClaudeTalk.home_folder])
    night.wall -= 3 * 3600
    job = ClaudeTalk(night).work()
    job.answer()
    job.exit()
    fail_once(night)
    night.wall += 3 * 3600
    catch_up(night.settings, night.state, 0.0)
    night.start()
    sent = []
    night.monitor.reporter.announce = lambda messages, _wall: sent.extend(messages)
    night.wait(2)
    night.pass_time(3600)
    night.wait(8)
    assert "2 runs (1 done, 1 failed)" in sent[0].summary


def test_a_published_job_reads_back_and_the_summary_passes_a_phones_min_severity(night, monkeypatch):
    monkeypatch.setattr(threads, "start", threads.run_here)
    watch(night, '[mqtt]\nurl = "mqtt://127.0.0.1:1"', [ClaudeTalk])
    run_once(night)
    night.wait(4)
    ((level, payload),) = night.monitor.reporter.published.items()
    job = read_job(Incoming("devbox", TopicKind.JOBS, level, payload))
    assert (job.host, job.job, job.done) == ("devbox", "shop", 1)
    queue = OutputQueue("phone", 10, {}, lambda *_: None)
    queue.output.min_severity = "high"
    for queue.output.takes_summary in (False, True):
        queue.stage(summary_of([job], [], night.settings, night.wall - 86400, night.wall))
    queue.release()
    assert [message.context["runs"] for message in queue.waiting.values()] == [1]


@pytest.mark.parametrize("seed", range(20))
def test_adding_up_older_runs_holds_few_and_changes_no_figure(seed):
    choose = random.Random(seed).choice
    since, wall = 1_700_003_000.0, 1_700_009_000.0
    kept = []
    for number in range(choose([5, 30, 90])):
        at = 1_700_000_000.0 + 100 * choose(range(80))
        estimate = choose([0.0] * 20 + [0.125, None])
        entry = TimesheetEntry(at, "m", reported=choose([0.0, 0.37]), unreported=TokenCount(5), estimate=estimate)
        job = choose(["shop", "blog"])
        usage = RunUsage("codex", "/root", f"run{number}", f"/{job}", [entry], [], began_at=at, job=job)
        usage.ended_at, usage.outcome = at + choose([5, 900]), choose(["done", "failed", "failed", "unfinished", ""])
        kept.append(StoredUsage(usage.name, usage))
    added_up = overview.gather([], iter(kept), [], [], add_up=overview.TallyTerms(Splitter({}), since, wall))
    assert max(len(record.usage) for record in added_up) <= overview.SHOWN_RUNS
    whole = overview.views(overview.gather([], kept, [], []), Settings(), since, wall)
    assert overview.views(added_up, Settings(), since, wall) == whole
    assert sum(job.runs for job in whole) == sum(each.usage.ended_at >= since for each in kept)
