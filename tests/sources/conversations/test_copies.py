"""A copy of a transcript is no run of its own."""

import os
import shutil

import pytest

from tests.support.conversations import TALKS, watch

pytestmark = pytest.mark.parametrize("kind", TALKS, ids=lambda talk: talk.source)
PLACES = pytest.mark.parametrize("place", ["beside it", "in another folder", "in a backup"])


@pytest.fixture
def night(night, kind):
    watch(night, kinds=[kind])
    homes = [night.folder / home / kind.home_folder for home in ("dev", "backup")]
    night.configure(f"sources = ['{kind.source}']\n[rules.stalled]\nmodel = '12s'", homes)
    homes[1].mkdir(parents=True)
    night.wait(6)
    return night


def copy(job, place):
    target = {
        "beside it": job.path.with_stem(f"{job.path.stem}.sync-conflict-1"),
        "in another folder": job.path.parent.with_name("02") / job.path.name,
        "in a backup": job.night.folder / "backup" / job.path.relative_to(job.home),
    }[place]
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(job.path, target)
    os.utime(target, (job.night.wall, job.night.wall))
    return target


def outcomes(night):
    return [run.outcome for job in night.monitor.engine.host.jobs.by_key.values() for run in job.recent]


@PLACES
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_copy_that_stops_in_mid_turn_is_silent(night, kind, place, is_watched):
    if not is_watched:
        night.stop()
    go_on = night.wait if is_watched else night.pass_time
    job = kind(night).work()
    go_on(2)
    frozen = copy(job, place)
    go_on(6)
    job.answer()
    job.exit()
    go_on(2)
    os.utime(frozen, (night.wall, night.wall))
    night.pass_time(2)
    night.wait(25)
    assert night.told() == []
    assert outcomes(night) == ["done"]


@PLACES
def test_a_death_with_a_whole_copy_is_one_page(night, kind, place):
    night.stop()
    job = kind(night).work()
    copy(job, place)
    night.pass_time(2)
    night.wait(8)
    assert night.told() == []
    job.kill()
    night.wait(10)
    assert night.told() == [("high", "worker_died", "agent")]
    assert outcomes(night) == ["failed"]


@PLACES
def test_a_failure_that_is_copied_later_is_not_counted_again(night, kind, place):
    job = kind(night).work()
    night.wait(2)
    job.fail("login")
    job.exit(1)
    night.wait(20)
    copy(job, place)
    night.wait(10)
    assert len(night.told()) == 1
    assert outcomes(night) == ["failed"]
