"""A job that keeps failing is one alert."""

import signal

import pytest

from crewwatch.delivery.base import finding_ends
from tests.sources.conversations.test_exits import under_timeout
from tests.support.conversations import TALKS, ClaudeTalk, CodexTalk, watch


@pytest.fixture
def night(night):
    watch(night, '[rules.stalled]\nmodel = "12s"')
    return night


def begin(night, kind=ClaudeTalk, project="shop"):
    run = kind(night)
    run.folder = night.folder / project
    run.prompt()
    night.wait(2)
    return run


def killed(night, number=signal.SIGKILL, **where):
    run = begin(night, **where)
    run.kill(number)
    night.wait(2)
    return run


def refused(night, error, **where):
    run = begin(night, **where)
    run.fail(error)
    run.exit(1)
    night.wait(2)


def succeeds(night, **where):
    run = begin(night, **where)
    run.answer()
    run.exit()
    night.wait(2)


def heard(night):
    return [(message.state, message.severity) for _, message in night.heard if not message.is_note]


PAGE = ("firing", "high")
LOWERED = ("firing", "medium")
OVER = ("resolved", "high")


@pytest.mark.parametrize("kind", TALKS, ids=lambda talk: talk.source)
def test_repeats_are_counted_on_the_first_page_until_a_success(night, command, kind):
    runs = [killed(night, kind=kind) for _ in range(3)]
    (alert,) = command("alerts", "--json").json
    assert (alert["kind"], alert["job"], alert["run"], alert["revision"]) == ("finding", "shop", runs[0].name, 1)
    assert (alert["context"]["runs"], alert["context"]["last_run"]) == (3, runs[2].name)
    assert alert["summary"] == f"3 runs in a row. The first: {night.heard[0].message.summary}"
    succeeds(night, kind=kind)
    assert command("alerts", "--json").json == []
    killed(night, kind=kind)
    assert heard(night) == [PAGE, OVER, PAGE]


def test_runs_that_fail_side_by_side_are_one_page_and_a_note_for_each_other(night, command):
    runs = [begin(night) for _ in range(3)]
    for run in runs:
        run.kill()
    night.wait(2)
    killed(night)
    page, *notes = [message for _, message in night.heard]
    assert heard(night) == [PAGE]
    assert sorted(message.run for message in [page, *notes]) == sorted(run.name for run in runs)
    assert [(note.severity, note.context["related"]) for note in notes] == [("low", page.id)] * 2
    (incident,) = [alert for alert in command("alerts", "--json").json if alert["severity"] == "high"]
    assert incident["context"]["runs"] == 4


def test_an_incident_and_its_acknowledgement_outlast_a_restart(night, command):
    killed(night)
    assert len(command("ack", "--job", "shop", "--json").json) == 1
    night.wait(10)
    night.stop()
    night.wait(1)
    killed(night)
    assert command("alerts", "--json").json == []
    succeeds(night)
    night.stop()
    night.wait(1)
    killed(night)
    assert heard(night) == [PAGE, OVER, PAGE]


def test_another_kind_of_failure_or_another_job_is_news(night, command):
    killed(night)
    killed(night, signal.SIGSEGV)
    killed(night, project="blog")
    killed(night)
    succeeds(night, project="blog")
    assert heard(night) == [PAGE, PAGE, PAGE, OVER]
    assert command("alerts", "--job", "blog", "--json").json == []
    assert command("ack", "--rule", "stalled").out == "No active alerts match.\n"
    assert len(command("ack", "--project", "shop", "--rule", "worker_died", "--json").json) == 2


def test_the_retained_alert_has_the_count_and_is_not_renewed_for_alertmanager(night):
    outbox = night.monitor.outbox
    outbox.recent_severity = "low"
    for _ in range(3):
        killed(night)
    (first,) = [message for _, message in night.heard]
    (retained,) = outbox.recent()
    assert (retained.id, retained.revision, retained.context["runs"]) == (first.id, 1, 3)
    assert retained.at > first.at
    assert finding_ends(retained) == finding_ends(first)


def test_the_success_of_a_run_that_began_before_the_failure_ends_nothing(night):
    earlier = begin(night)
    killed(night)
    earlier.answer()
    earlier.exit()
    night.wait(10)
    killed(night)
    assert heard(night) == [PAGE]


@pytest.mark.parametrize("error", ["overloaded", "login"])
@pytest.mark.parametrize(("unwatched", "pages"), [("FFFF", 1), ("FFFFS", 1), ("SF", 2)])
def test_runs_that_are_read_late_and_in_any_order_page_as_they_would_have(night, command, error, unwatched, pages):
    refused(night, error)
    night.wait(8)
    command("ack", "--job", "shop")
    night.stop()
    night.pass_time(700)
    for letter in unwatched:
        run = ClaudeTalk(night).work()
        night.pass_time(5)
        run.answer() if letter == "S" else run.fail(error)
        run.exit(0 if letter == "S" else 1)
        night.pass_time(30)
    night.wait(14)
    assert len(night.pages()) == pages
    assert len(command("alerts", "--json").json) == (unwatched == "SF")


@pytest.mark.parametrize("pause", [0, 3])
def test_a_loop_that_resumes_one_conversation_recovers_and_fails_anew(night, pause):
    name = None
    for letter in "FFSF":
        run = ClaudeTalk(night, run=name).work()
        name = run.run
        night.wait(3)
        run.answer() if letter == "S" else run.fail("overloaded")
        run.exit(0 if letter == "S" else 1)
        night.wait(pause)
    night.wait(3)
    assert heard(night) == [PAGE, OVER, PAGE]


@pytest.mark.parametrize("is_status_seen", [True, False])
def test_a_job_with_no_transcript_pages_again_after_a_run_that_did_not_fail(night, is_status_seen):
    for code in (1, 0, 1):
        run = CodexTalk(night, flags=["--ephemeral"])
        night.wait(8)
        run.exit(code) if code or is_status_seen else run.vanish()
        night.wait(3)
        night.pass_time(0 if is_status_seen else 3600)
    assert heard(night).count(PAGE) == 2


def test_a_failure_after_a_long_rest_is_news(night):
    killed(night)
    night.pass_time(9 * 86400)
    killed(night)
    assert heard(night) == [PAGE, PAGE, OVER]


def test_the_stall_before_each_kill_is_announced_once(night):
    for _ in range(3):
        run = begin(night).work()
        night.wait(30)
        run.kill()
        night.wait(2)
    assert [told[:2] for told in night.told()] == [("medium", "stalled"), ("high", "stalled"), ("high", "worker_died")]


def test_a_stall_that_outlasts_those_before_the_kills_pages(night):
    run = begin(night).work()
    night.wait(30)
    run.kill()
    night.wait(2)
    hung = begin(night).work()
    night.wait(30)
    assert len(night.pages()) == 2
    night.pass_time(400)
    night.wait(3)
    assert night.of("stalled", severity="high", state="firing", run=hung.name)


def test_a_time_limit_is_another_kind_of_death_than_the_same_signal_from_elsewhere(night):
    killed(night, signal.SIGTERM)
    for ends in (lambda job: job.kill(signal.SIGTERM), ClaudeTalk.vanish):
        job = under_timeout(night, ClaudeTalk, "3")
        night.wait(3)
        ends(job)
        night.wait(2)
    assert heard(night) == [PAGE, PAGE]


@pytest.mark.parametrize("is_seen_first", [True, False])
def test_a_death_whose_signal_an_older_kernel_hides_is_no_new_kind(night, is_seen_first):
    for is_seen in (is_seen_first, not is_seen_first):
        run = begin(night)
        run.kill(signal.SIGTERM) if is_seen else run.vanish()
        night.wait(3)
    assert heard(night) == [PAGE]


def test_a_silenced_failure_stands_for_no_later_one(night, command):
    silence = command("silence", "--job", "shop", "--until", "07:00", "--json").json
    killed(night)
    killed(night, project="blog")
    command("silence", "--remove", silence["id"])
    killed(night)
    assert [message.job for _, message in night.heard] == ["blog", "shop"]


def test_one_login_is_one_page_until_a_reply_is_good(night):
    for project in ("shop", "blog", "shop", "blog"):
        refused(night, "login", project=project)
        night.pass_time(3600)
    assert heard(night) == [PAGE, LOWERED]
    succeeds(night, project="wiki")
    refused(night, "login")
    assert heard(night)[2:] == [OVER, ("resolved", "medium"), PAGE]


def test_a_job_with_its_own_bad_key_does_not_page_after_each_reply_to_another(night):
    for _ in range(4):
        refused(night, "login")
        succeeds(night, project="blog")
    assert heard(night) == [PAGE, OVER, PAGE]


def test_a_limit_after_the_reset_is_news(night):
    for _ in range(3):
        refused(night, "limit")
        night.pass_time(4000)
    assert heard(night) == [PAGE, PAGE, OVER]


@pytest.mark.parametrize(("settings", "pages"), [("", 2), ('[jobs.nightly]\nsource = "pi-crew"', 1)])
def test_crews_are_counted_together_only_in_a_declared_job(night, settings, pages):
    night.configure(settings)
    for _ in range(2):
        run = night.run()
        run.fail("build")
        run.end_failed()
        night.wait(10)
    assert len(night.pages()) == pages


def test_backtest_names_the_job_and_the_alert_that_stands_for_each_run(night, command):
    night.wall -= 3600
    for _ in range(3):
        run = ClaudeTalk(night).work()
        run.answer("")
        run.tidy()
        night.pass_time(60)
    result = command("backtest", "--json").json
    (alert,) = result["alerts"]
    assert [(each["job"], each["alert"]) for each in result["outcomes"]] == [("shop", alert["id"])] * 3
