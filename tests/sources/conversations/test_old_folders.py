"""Work in a folder that was still for days is seen at once, among more folders than are worth watching."""

import os
from functools import partial

import pytest

from crewwatch.sources.io import sweep
from crewwatch.sources.io.schedule import Pace
from crewwatch.system.inotify import Inotify
from tests.support import night as nights
from tests.support.conversations import ClaudeTalk, CodexTalk, PiTalk, watch

DAY = 86400


@pytest.fixture
def night(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "_MAX_OLD_WATCHES", 3)
    monkeypatch.setattr("crewwatch.sources.conversations.scanner.Pace", partial(Pace, least_cold=0))
    with nights.Night(tmp_path) as night:
        yield night


@pytest.fixture
def inotify(night, monkeypatch):
    inotify = Inotify()
    monkeypatch.setattr(nights, "NoWatcher", lambda: inotify)
    yield inotify
    night.stop()
    inotify.close()


def bury(night, old):
    """Make a finished conversation the oldest of many, in the oldest of many folders, and begin to watch."""
    for number in range(40):
        other = type(old)(night, started=False).work(0)
        folder = old.path.parent.with_name(f"{number}-newer")
        folder.mkdir()
        other.path.rename(folder / other.path.name)
    for path in old.root.rglob("*"):
        os.utime(path, (night.wall - (3 if "-newer" in str(path) else 9) * DAY,) * 2)
    watch(night, kinds=[type(old)])
    night.wait(8)


def finished(kind, night):
    night.wall -= 9 * DAY
    old = kind(night, started=False).work()
    old.answer()
    night.wall += 9 * DAY
    return old


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
def test_file_events_show_a_failure_whose_process_was_never_seen(night, inotify, kind, resumed):
    old = finished(kind, night)
    bury(night, old)
    job = old if resumed else kind(night, started=False)
    job.work().fail("login")
    night.wait(6, inotify.drain)
    assert night.told() == [("high", "provider_refused", "agent")]
    assert night.first("provider_refused").message.run == job.run


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
def test_with_no_file_events_a_new_process_leads_to_its_transcript(night, kind, resumed):
    old = finished(kind, night)
    bury(night, old)
    job = kind(night, run=old.run if resumed else None)
    night.wait(2)
    job.work()
    night.wait(5)
    assert night.view(job).tokens.output == (5 if resumed else 2) * 40
    job.kill()
    night.wait(3)
    assert night.pages() == [("worker_died", "agent")]


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize(
    ("kind", "lock"),
    [(ClaudeTalk, "sessions/7.json"), (CodexTalk, "thread-writer-locks/7.lock"), (PiTalk, "auth.json.lock")],
)
def test_with_no_watch_and_no_process_the_agents_own_folder_shows_a_start(night, kind, lock, resumed):
    old = finished(kind, night)
    (old.root / lock).parent.mkdir(exist_ok=True)
    bury(night, old)
    night.wait(8)
    (old.root / lock).touch()
    (old.root / lock).unlink()
    night.wait(3)
    job = old if resumed else kind(night, started=False)
    job.work().fail("login")
    night.wait(8)
    assert night.pages() == [("provider_refused", "agent")]


def test_a_resumed_conversations_old_folder_of_subagents_is_watched_again(night, inotify):
    old = finished(ClaudeTalk, night)
    (old.path.with_suffix("") / "subagents").mkdir(parents=True)
    bury(night, old)
    job = ClaudeTalk(night, run=old.run).work()
    night.wait(2, inotify.drain)
    job.delegate("helper").work()
    night.wait(2, inotify.drain)
    assert {task.id for task in night.view(job).tasks} == {"agent", "helper"}
