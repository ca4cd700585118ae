"""How a real process ended, on this kernel and on ones that tell less."""

import errno
import fcntl
import os
import select
import signal

import pytest

from crewwatch.procs.endings import OomCounters
from crewwatch.procs.exits import Ending, Exits, ExitWatch
from crewwatch.procs.stat import read_stat

KERNEL = tuple(int(part) for part in os.uname().release.split("-")[0].split(".")[:2])
ENDINGS = [Ending(code=0), Ending(code=7), Ending(signal="SIGKILL"), Ending(signal="SIGTERM")]


def refuse(*_):
    raise OSError(errno.ENOSYS, "not in this kernel")


@pytest.fixture
def process(python):
    return python("import os; os._exit(int(input()))")


def watch(process):
    return ExitWatch(process.pid, read_stat("/proc", process.pid).start)


def make_zombie(process, ending):
    if ending.signal:
        os.kill(process.pid, signal.Signals[ending.signal])
    else:
        print(ending.code, file=process.stdin)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_zombie_tells_how_it_ended_even_without_pidfds(process, monkeypatch, ending):
    monkeypatch.setattr(os, "pidfd_open", refuse)
    watched = watch(process)
    assert watched.poll() is None
    make_zombie(process, ending)
    assert watched.poll() == ending


@pytest.mark.skipif(KERNEL < (6, 15), reason="pidfds tell the exit status since Linux 6.15")
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_pidfd_wakes_us_and_tells_after_the_parent_has_collected_it(process, ending):
    exits = Exits("/proc")
    exits.watch(process.pid, read_stat("/proc", process.pid).start)
    assert select.select([exits], [], [], 0)[0] == []
    make_zombie(process, ending)
    process.wait()
    assert select.select([exits], [], [], 0)[0] == [exits]
    assert (exits.ended(), exits.take(process.pid), exits.ended()) == ([process.pid], ending, [])


def test_an_older_kernel_leaves_a_collected_exit_unknown(process, monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", refuse)
    watched = watch(process)
    process.kill()
    process.wait()
    assert watched.poll() == Ending()
    watched.close()


def test_a_process_with_another_start_time_is_not_watched(process):
    watched = ExitWatch(process.pid, start=1)
    assert (watched.handle, watched.poll()) == (None, Ending())


@pytest.mark.parametrize(
    ("on_host", "in_group", "seconds_before", "verdict"),
    [
        (1, 1, 0, True),
        (1, None, 5, True),  # its cgroup went with it
        (1, 0, 0, False),  # the victim was in another cgroup
        (1, 1, 20, False),  # the victim was an earlier process
        (0, 0, 0, False),
        (None, None, 0, None),  # a kernel without the counters
    ],
)
def test_an_oom_kill_needs_a_counter_that_rose_just_now(tmp_path, on_host, in_group, seconds_before, verdict):
    def count(path, kills):
        path.write_text("oom 9\n" if kills is None else f"oom 9\noom_kill {kills}\n")

    for folder in ("7", "groups/job"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "7/cgroup").write_text("0::/job\n")
    count(tmp_path / "vmstat", 0)
    count(tmp_path / "groups/job/memory.events", 0)
    counters = OomCounters(str(tmp_path), str(tmp_path / "groups"))
    before = counters.group_count(7)
    counters.read(0)
    count(tmp_path / "vmstat", on_host)
    count(tmp_path / "groups/job/memory.events", in_group)
    for second in range(seconds_before):
        counters.read(second)
    assert counters.explain_kill(before, seconds_before) is verdict
