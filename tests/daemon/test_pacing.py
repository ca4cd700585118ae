"""The daemon wakes seldom, and still in time for all that may start or fail."""

import pytest

from crewwatch.daemon.pacing import Pacing
from crewwatch.system.watching import Urgency
from tests.support.night import Night


class Writer:
    """Writes without a pause, as seen by a loop that looks as often as the pacing says."""

    def __init__(self):
        self.pacing = Pacing()
        self.t = 0.0

    def passes_in(self, seconds):
        passes = 0
        end = self.t + seconds
        while self.t < end:
            passes += self.pacing.wants_pass(Urgency.ROUTINE, self.t)
            self.t += self.pacing.gather_for
        return passes


def test_steady_writes_wait_for_the_tick_after_their_first_second():
    writer = Writer()
    assert writer.passes_in(1) > 10
    assert writer.passes_in(60) == 0
    writer.t += 1
    assert writer.passes_in(1) > 10


def test_a_start_or_an_exit_among_steady_writes_is_followed_closely():
    writer = Writer()
    writer.passes_in(5)
    assert writer.pacing.wants_pass(Urgency.URGENT, writer.t)
    assert writer.passes_in(5) > 10
    writer.pacing.hurry()
    assert not writer.pacing.wants_pass(Urgency.NONE, writer.t)
    assert writer.passes_in(5) > 10


def ticks_in(night, seconds):
    """The seconds, from 1, in which the daemon's loop would take a pass."""
    taken = []
    for second in range(1, seconds + 1):
        night.pass_time(1)
        if not night.monitor.skip_tick_at_rest(night.now):
            night.settle()
            taken.append(second)
    return taken


@pytest.fixture
def resting(night):
    night.proc.spawn("init", rss=1e6)
    night.wait(65)
    return night


def test_a_host_at_rest_ticks_every_five_seconds_and_is_not_late(resting):
    assert ticks_in(resting, 20) == [5, 10, 15, 20]
    assert resting.monitor.lag() == 0


def test_a_new_process_brings_every_tick_while_it_may_yet_become_an_agent(resting):
    assert not ticks_in(resting, 2)
    resting.proc.spawn("node", rss=1e6)
    taken = ticks_in(resting, 30)
    assert taken[:15] == list(range(1, 16))
    assert len(taken) < 22


def test_a_silent_run_keeps_every_tick(resting):
    resting.run().begin("build")
    assert ticks_in(resting, 60) == list(range(1, 61))


def test_a_missed_start_is_paged_in_the_same_second_at_rest(tmp_path):
    seconds = []
    for name, wait in (("awake", Night.wait), ("resting", ticks_in)):
        (tmp_path / name).mkdir()
        with Night(tmp_path / name) as night:
            night.proc.spawn("init", rss=1e6)
            night.configure(f"[jobs.sync]\nfolder = '{night.folder}'\nevery = '61s'\ngrace = '11s'\n")
            night.start()
            wait(night, 90)
            seconds.append(night.first("job_missed").second)
    assert seconds[0] == seconds[1]
