"""Rules about all runs together, on the engine alone."""

import pytest

from crewwatch.core.alerting.policy import Policy
from crewwatch.core.model import facts as f
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.sources.registry import CATALOG
from tests.core.alerting.rig import Rig


def history(rig, rule):
    return [(message.state, message.severity) for message in rig.messages() if message.rule == rule]


def spend(rates, **settings):
    """Ten minutes at each rate, in dollars an hour."""
    rig = Rig(Policy(CATALOG, {"spend_rate": settings}))
    key = rig.open(f.RunKey("pi", "/ann/.pi", "sweep"), f.TaskStatus("main", "running"))
    for rate in rates:
        for _ in range(20):
            rig.step(key, f.Reply("main", rig.now.wall, cost=f.Cost(total=rate / 120)))
            rig.tick(30)
    return history(rig, "spend_rate")


@pytest.mark.parametrize(
    ("rate", "settings", "grades"),
    [
        (150, {}, []),
        (350, {}, ["medium"]),
        (600, {}, ["medium", "high"]),
        (60, {"per_hour": 50}, ["high"]),
        (250, {"per_hour": 200}, ["high"]),
        (600, {"per_hour": 1000, "warn": 1000}, []),
    ],
)
def test_a_sweep_is_no_page_unless_it_passes_the_users_own_limit(rate, settings, grades):
    assert spend([rate], **settings) == [("firing", grade) for grade in grades]


def test_spending_that_hovers_about_the_limit_is_one_alert():
    assert spend([120, 85, 120, 85, 120, 20], per_hour=100) == [("firing", "high"), ("resolved", "high")]


def temporary_disk(rig, free=10**10, inodes=None):
    inodes = None if inodes is None else f.Pool("/tmp", inodes, 10**6)
    temp = f.Pool("/tmp", free, 10**10, needed_by=("/shop/.crew",), inodes=inodes)
    rig.step(None, f.HostSample(disks=(f.Pool("/", 10**11, 10**12, ("/shop/.crew",)), temp)))


@pytest.mark.parametrize(
    ("left", "words"),
    [
        ([5000] * 15, None),
        ([999], "at /tmp has inodes for 999 more files (limit 1,000)"),
        (range(50_000, 35_000, -1000), "at /tmp will run out of inodes in about"),
    ],
)
def test_a_shortage_of_inodes_is_named(left, words):
    rig = Rig(Policy(CATALOG))
    for inodes in left:
        temporary_disk(rig, inodes=inodes)
        rig.tick(2)
    assert [words in message.summary for message in rig.messages()] == ([True] if words else [])


def test_a_task_that_fails_on_a_full_temporary_folder_is_one_page_that_names_it():
    rig = Rig(Policy(CATALOG))
    key = rig.open(f.RunKey("pi-crew", "/shop/.crew", "run"), f.TaskStarted("build", rig.now.wall))
    temporary_disk(rig, free=0)
    rig.step(key, f.TaskEnded("build", rig.now.wall, "failed", "ENOSPC", ErrorKind.DISK))
    for _ in range(3):
        temporary_disk(rig, free=0)
        rig.tick(2)
    assert [message.summary for message in rig.messages()] == ["The file system at /tmp has 0B free (limit 200MB)"]
    assert rig.latest("task_failed").muted_by == rig.latest("disk_exhaustion").message.id


def start_agent(rig, name, parent=None):
    started_by = [f.StartedBy(parent, rig.now.wall)] if parent else []
    key = rig.open(f.RunKey("pi", "/ann/.pi", name), *started_by)
    rig.step(None, f.HostSample())
    return key


def test_agents_that_each_start_the_next_and_exit_are_one_page():
    rig = Rig(Policy(CATALOG))
    last = start_agent(rig, "first")
    for number in range(30):
        rig.tick(60)
        started = start_agent(rig, f"run{number}", last)
        rig.engine.release(last)
        last = started
    assert [(message.rule, message.run) for message in rig.messages()] == [("spawn_storm", "first")]


@pytest.mark.parametrize(("each_starts_one", "told"), [(False, []), (True, [("firing", "high")])])
def test_a_batch_is_no_storm_until_its_agents_start_agents_too(each_starts_one, told):
    rig = Rig(Policy(CATALOG))
    first = start_agent(rig, "first")
    for number in range(31):
        job = start_agent(rig, f"job{number}", first)
        if each_starts_one:
            start_agent(rig, f"helper{number}", job)
        rig.tick()
    assert history(rig, "spawn_storm") == told
