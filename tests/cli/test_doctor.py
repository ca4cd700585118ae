"""`doctor` answers "will I be paged?"."""

import os

import pytest

from crewwatch.queries import paging_checks
from crewwatch.system.folders import SUBSCRIBERS
from crewwatch.system.users import user_name
from tests.support.conversations import ClaudeTalk


def warnings(night):
    checks = paging_checks.paging_checks(night.settings, night.state)
    return {check.name: check.detail for check in checks if check.status != "ok"}


@pytest.fixture(autouse=True)
def no_system_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(paging_checks, "SYSTEM_UNIT", tmp_path / "crewwatch.service")


@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ("", {"pages", "host"}),
        ("[alert_file]\npath = 'alerts.jsonl'", {"pages", "host"}),
        ("[notify]\nurls = ['json://127.0.0.1:9']", {"host"}),
        ("[heartbeat]\nurl = 'http://127.0.0.1:9'", {"pages"}),
        ("[mqtt]\nurl = 'mqtt://localhost'", {"host"}),
        ("[mqtt]\nurl = 'mqtt://broker.example'", set()),
    ],
)
def test_it_says_when_nobody_would_hear_of_an_alert_or_of_the_hosts_death(night, settings, warned):
    night.configure(settings)
    assert warnings(night).keys() == warned


def test_it_says_when_everything_is_silenced(night, command):
    night.configure("[hook]\ncommand = ['true']")
    command("silence", "--rule", "stalled", "--for", "1h")
    assert "pages" not in warnings(night)
    command("silence", "--for", "1h")
    assert "every alert is silenced" in warnings(night)["pages"]


def test_it_says_when_the_user_unit_would_stop_at_logout(night, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paging_checks, "LINGERING", tmp_path)
    assert "lingering" not in warnings(night)
    cli("install")
    assert "stops when you log out" in warnings(night)["lingering"]
    (tmp_path / user_name(os.getuid())).touch()
    assert "lingering" not in warnings(night)


def test_it_says_when_the_system_unit_has_no_real_user(night, monkeypatch):
    monkeypatch.setattr(paging_checks.pwd, "getpwnam", {}.__getitem__)
    paging_checks.SYSTEM_UNIT.touch()
    assert "no user crewwatch" in warnings(night)["system unit"]


def test_it_names_a_declared_job_that_matches_no_run(night, command):
    jobs = f"[jobs.nightly]\nfolder = '{night.folder}/shop'\n[jobs.typo]\nfolder = '{night.folder}/shpo'"
    night.configure(jobs, [night.folder / "dev" / ClaudeTalk.home_folder])
    ClaudeTalk(night).work().answer()
    printed = command("doctor").out
    assert "ok   job: nightly last ran" in printed
    assert "WARN job: typo matches no run" in printed


def test_a_folder_with_only_a_subscriber_is_not_said_to_lack_a_daemon(night, command):
    assert "no daemon is running" in command("alerts").err
    (night.state / SUBSCRIBERS).mkdir()
    assert command("alerts").err == ""
