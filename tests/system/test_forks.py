"""Work that copies of a command's process do for it."""

import errno
import os
import signal
from contextlib import closing
from itertools import count

import psutil
import pytest

from crewwatch.core.errors import UsageError
from crewwatch.system import forks


def pids(how_many):
    for _ in range(how_many):
        yield os.getpid()


@pytest.mark.parametrize("usable", [1, 2])
def test_values_come_in_turn_on_any_number_of_cores(cores, usable):
    cores(usable)
    long = "x" * 3_000_000  # more than a pipe holds
    shares = [iter(["a1", long, "a3"]), iter([]), iter(["", "c2"])]
    assert list(forks.interleaved(shares, str)) == ["a1", "", long, "c2", "a3"]


def test_each_share_has_a_process_of_its_own(cores):
    cores(2)
    assert len(set(forks.interleaved([pids(2), pids(1)], int)) - {os.getpid()}) == 2


def test_the_work_is_done_here_if_no_process_can_be_started(cores, monkeypatch):
    def refuse():
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    cores(2)
    monkeypatch.setattr(os, "fork", refuse)
    assert list(forks.interleaved([pids(2), pids(1)], int)) == [os.getpid()] * 3


@pytest.mark.parametrize("end", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0], ids=["kill", "bug"])
def test_a_copy_that_ends_too_soon_is_an_error_and_not_a_short_answer(cores, end):
    def share():
        yield from range(100_000)
        end()

    cores(2)
    with pytest.raises(UsageError, match="ended too soon"):
        list(forks.interleaved([share()], int))


def test_no_copy_outlives_a_reading_that_is_given_up(cores):
    cores(2)
    with closing(forks.interleaved([(os.getpid() for _ in count()) for _ in range(2)], int)) as values:
        copies = [next(values), next(values)]
    assert not any(map(psutil.pid_exists, copies))


@pytest.mark.parametrize(
    ("before", "may_copy"),
    [
        ("forks.allow()", True),
        ("pass", False),
        ("forks.allow(); threading.Thread(target=input, daemon=True).start()", False),
    ],
)
def test_only_a_command_that_has_no_threads_is_copied(python, before, may_copy):
    setup = "import os, threading; from crewwatch.system import forks; os.sched_getaffinity = lambda _: {0, 1}"
    process = python(f"{setup}; {before}; print(forks.usable_cores(), flush=True)")
    assert (int(process.stdout.readline()) > 1) == may_copy
