"""Expected runs: when a job is due, and what is said when it does not come."""

from datetime import datetime

import pytest

from crewwatch.core.errors import UsageError
from crewwatch.core.jobs.schedules import guess, next_after
from crewwatch.core.model.facts import InUnit, Schedule
from crewwatch.core.units import iso
from crewwatch.jobs import expectations, timers
from crewwatch.procs.view import ProcessView
from crewwatch.system import threads
from tests.support.conversations import TALKS, ClaudeTalk, watch


def declare(night, text, agent=ClaudeTalk):
    watch(night, f'[jobs.nightly]\nfolder = "{night.folder}/shop"\n{text}', [agent])


def run_once(night, agent=ClaudeTalk, seconds=1):
    job = agent(night).work()
    night.wait(seconds)
    job.answer()
    job.exit()
    night.wait(1)
    return job


def missed(night):
    return [(message.state, message.severity) for _, message in night.of("job_missed")]


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("schedule", "after", "due"),
    [
        (Schedule(cron="0 3 * * *"), "2027-03-27T03:00+01:00", "2027-03-28T03:00+02:00"),
        # cron makes up for the hour that is skipped, and systemd does not.
        (Schedule(cron="30 2 * * *"), "2027-03-27T02:30+01:00", "2027-03-28T03:00+02:00"),
        (Schedule(on_calendar="02:30"), "2027-03-27T02:30+01:00", "2027-03-29T02:30+02:00"),
        (Schedule(cron="30 2 * * *"), "2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"),
        (Schedule(cron="0 * * * *"), "2027-10-31T02:00+02:00", "2027-10-31T02:00+01:00"),
        (Schedule(on_calendar="*:0/20"), "2027-10-31T02:10+01:00", "2027-10-31T03:00+01:00"),
        (Schedule(on_calendar="Mon..Fri 03:00 UTC"), "2027-01-01T12:00+01:00", "2027-01-04T03:00+00:00"),
        (Schedule(cron="@daily"), "2027-01-01T12:00+01:00", "2027-01-02T00:00+01:00"),
    ],
)
def test_schedules_follow_local_time(zone, schedule, after, due):
    zone("Europe/Berlin")
    assert iso(next_after(schedule, at(after))) == iso(at(due))


def test_even_starts_suggest_a_schedule(zone):
    zone("UTC")
    assert guess([0, 3603, 7199, 10805]) == Schedule(every=3600)
    assert guess([day * 86400 + 3 * 3600 + 9 for day in range(6)]) == Schedule(cron="0 3 * * *")
    assert guess([0, 100, 4000, 4500, 9000]) is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('cron = "61 3 * * *"', ["jobs.nightly.cron", "bad minute", '"0 3 * * *"']),
        ('on_calendar = "at dawn"', ["jobs.nightly.on_calendar", '"Mon..Fri 03:00"']),
        ('on_calendar = "2020-01-01"', ["never due"]),
        ("every = 24", ["jobs.nightly.every", '"24h"']),
        ('every = "1h"\ncron = "0 * * * *"', ["every and cron"]),
        ('evry = "1h"', ["jobs.nightly.evry", "every"]),
        ('grace = "1h"', ["needs a schedule"]),
    ],
)
def test_bad_settings_are_refused(night, text, words):
    with pytest.raises(UsageError) as refusal:
        declare(night, text)
    assert [word for word in [str(night.settings_file), *words] if word not in str(refusal.value)] == []


@pytest.mark.parametrize("agent", TALKS)
def test_a_job_that_stops_pages_once_and_the_next_run_resolves_it(night, agent):
    declare(night, 'every = "10s"\ngrace = "10s"', agent)
    run_once(night, agent)
    night.wait(14)
    run_once(night, agent)
    night.wait(15)
    assert missed(night) == []
    night.wait(30)
    assert missed(night) == [("firing", "high")]
    run_once(night, agent)
    assert missed(night) == [("firing", "high"), ("resolved", "high")]


def test_a_long_run_is_no_missed_start(night):
    declare(night, 'every = "5s"\ngrace = "3s"')
    run_once(night, seconds=20)
    night.wait(3)
    assert missed(night) == []


@pytest.mark.parametrize("ran", [False, True])
def test_a_start_that_was_due_while_the_daemon_was_down(night, ran):
    declare(night, 'every = "1h"\ngrace = "5m"')
    run_once(night)
    night.stop()
    night.pass_time(3600)
    if ran:
        job = ClaudeTalk(night).work()
        job.answer()
        job.exit()
    night.pass_time(600)
    night.wait(8)
    night.stop()
    night.wait(8)
    assert missed(night) == ([] if ran else [("firing", "high")])


def test_after_a_suspend_a_job_gets_its_grace_again(night):
    declare(night, 'every = "1h"\ngrace = "20s"')
    run_once(night)
    night.wall += 7200
    night.wait(19)
    assert missed(night) == []
    night.wait(3)
    assert missed(night) == [("firing", "high")]


def test_taking_a_job_out_of_the_settings_ends_its_alert(night):
    declare(night, 'every = "5s"\ngrace = "1s"')
    night.wait(8)
    watch(night)
    assert missed(night) == [("firing", "high"), ("resolved", "high")]


class TimerUnits:
    """Answers as `systemctl show` does, for a service with a timer."""

    def __init__(self, night):
        self.night = night
        self.service = {"LoadState": "loaded", "ActiveState": "inactive", "TriggeredBy": "sweep.timer"}
        self.timer = {"ActiveState": "active", "TimersMonotonic": "{ OnUnitActiveUSec=20s ; next_elapse=0 }"}

    def show(self, unit, *_):
        return self.timer if unit.name.endswith(".timer") else self.service

    def start(self, **ending):
        started = iso(self.night.wall)[:19].replace("T", " ")
        self.service |= {"InactiveExitTimestamp": f"Fri {started} UTC", "ActiveState": "inactive", **ending}


@pytest.fixture
def units(night, monkeypatch):
    """An undeclared job whose timer has started one run."""
    units = TimerUnits(night)
    monkeypatch.setattr(timers, "properties", units.show)
    monkeypatch.setattr(expectations.threads, "start", threads.run_here)
    monkeypatch.setattr(ProcessView, "unit", InUnit("sweep.service"))
    watch(night, kinds=[ClaudeTalk])
    units.start()
    run_once(night)
    night.wait(17)
    return units


def test_a_failed_service_pages_at_once_with_its_result(night, units):
    for _ in range(3):
        units.start(ActiveState="failed", Result="exit-code", ExecMainStatus="203")
        night.wait(10)
        assert missed(night) == [("firing", "high")]
        units.start(ActiveState="activating")
        night.wait(10)
    assert (
        "sweep.service failed before an agent began: its program is missing"
        in night.first("job_missed").message.summary
    )


def test_a_stopped_timer_is_medium_once(night, units):
    units.timer["ActiveState"] = "inactive"
    night.skim(200)
    assert missed(night) == [("firing", "medium")]
    assert "sweep.timer was stopped" in night.first("job_missed").message.summary


def test_a_service_that_finds_no_work_for_its_agent_is_healthy(night, units):
    for _ in range(6):
        units.start()
        night.wait(20)
    assert missed(night) == []
