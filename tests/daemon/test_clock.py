"""The monitor's clock across sleeps, restarts and reboots."""

import time

import pytest

from crewwatch.daemon.recorder import Recorder
from crewwatch.daemon.service import Clock

HOUR = 3600


class Laptop:
    def __init__(self, night, monkeypatch):
        self.night = night
        self.wall = 1e9
        self.awake = 100.0
        self.asleep = 0.0
        self.boot = "first"
        monkeypatch.setattr(time, "time", lambda: self.wall)
        monkeypatch.setattr(time, "monotonic", lambda: self.awake)
        monkeypatch.setattr(time, "clock_gettime", lambda _: self.awake + self.asleep)

    def pass_time(self, awake=0, asleep=0):
        self.awake += awake
        self.asleep += asleep
        self.wall += awake + asleep

    def run_daemon(self, **meanwhile):
        """Returns its clock, and what that read at its start and at its end."""
        recorder = Recorder(self.night.state, self.night.settings.store, self.wall)
        clock = Clock(recorder, self.boot)
        began = clock.now().t
        self.pass_time(**meanwhile)
        recorder.advance(clock.now())
        recorder.flush(last_chance=True)
        recorder.close()
        return clock, began, clock.now().t


@pytest.fixture
def laptop(night, monkeypatch):
    return Laptop(night, monkeypatch)


@pytest.mark.parametrize("asleep_between", [0, 2 * HOUR])
def test_only_the_time_awake_passes_between_two_daemons(laptop, asleep_between):
    _, _, stopped = laptop.run_daemon(awake=10, asleep=8 * HOUR)
    laptop.pass_time(awake=5, asleep=asleep_between)
    clock, began, _ = laptop.run_daemon()
    assert (began - stopped, clock.slept) == (5, asleep_between)


def test_it_never_goes_back_after_a_reboot(laptop):
    _, _, stopped = laptop.run_daemon(awake=10)
    laptop.boot = "second"
    laptop.awake = 20.0
    laptop.asleep = 60.0
    laptop.wall -= HOUR
    clock, began, _ = laptop.run_daemon()
    assert (began, clock.slept) == (stopped, 60)
