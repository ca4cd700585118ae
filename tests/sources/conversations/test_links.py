"""Folders below an agent's root that are symbolic links."""

import json
import os

import pytest

from crewwatch.sources.registry import sources_for
from tests.support.conversations import PRICES, TOKENS, ClaudeTalk, CodexTalk, PiTalk

REPLY = sum(TOKENS.values())
ALICE, BOB = 61001, 61002
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to other users")


class Rollouts(CodexTalk):
    """The kernel shows an open file by its real path."""

    def prompt(self):
        super().prompt()
        if self.process:
            self.descriptor.unlink()
            self.descriptor.symlink_to(self.path.resolve())


def talk(kind, night, **how):
    return (Rollouts if kind is CodexTalk else kind)(night, **how)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def top_folder(job, root=None):
    return (root or job.root) / job.path.relative_to(job.root).parts[0]


def give(folder, uid):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, uid, uid, follow_symlinks=False)


def total(command):
    found = command("usage", "--json", "--since", "all").json["total"]
    return sum(found["tokens"].values()), found["incomplete"]


@pytest.mark.parametrize("level", ["top", "project", "both"])
def test_a_job_behind_a_link_is_watched_and_counted(night, kind, command, level):
    job = talk(kind, night)
    if level != "project":
        link(top_folder(job), night.folder / "disk/history")
    if level != "top":
        link(job.path.parent, night.folder / "other-disk/one")
    job.work()
    night.wait(8)
    job.kill()
    night.wait(3)
    assert night.told() == [("high", "worker_died", "agent")]
    assert night.first("worker_died").message.run == job.run
    assert total(command) == (2 * REPLY, False)
    assert job.run in command("report", job.path).out


@pytest.mark.parametrize("held_by", ["neither", "the other"])
def test_profiles_that_share_a_history_page_and_count_once(night, kind, command, held_by):
    job = talk(kind, night, started=False)
    other = night.folder / "another" / kind.home_folder
    if held_by == "neither":
        link(top_folder(job, other), night.folder / "shared")
    link(top_folder(job), night.folder / "shared" if held_by == "neither" else top_folder(job, other))
    night.stop()
    for path in night.state.iterdir():
        path.unlink()
    night.configure(f"sources = ['{kind.source}']\n{PRICES}", [job.root, other])
    night.wait(2)
    job.start()
    job.work()
    night.wait(8)
    night.stop()
    night.wait(3)
    job.kill()
    night.wait(8)
    assert night.told() == [("high", "worker_died", "agent")]
    assert total(command) == (2 * REPLY, False)


def test_a_renamed_projects_link_to_its_old_folder_adds_nothing(night, command):
    job = ClaudeTalk(night)
    link(job.path.parent, job.root / "projects/-old-shop")
    job.work().fail("overloaded")
    job.exit(1)
    night.wait(8)
    assert [rule for _, rule, _ in night.told()] == ["task_failed"]
    assert total(command) == (2 * REPLY, False)


def test_claude_codes_state_files_are_read_behind_a_link(night):
    job = ClaudeTalk(night, attended=True)
    link(job.root / "sessions", night.folder / "states")
    job.work().call("rm")
    night.wait(8)
    job.say("waiting", "approve Bash")
    night.wait(16)
    assert [rule for _, rule, _ in night.told()] == ["waiting_for_human"]


def test_a_root_of_any_name_is_known_by_its_linked_transcripts(night, kind):
    job = talk(kind, night, started=False)
    job.root = night.folder / "profile"
    link(top_folder(job), night.folder / "disk")
    job.work()
    found = [listed.key for source in sources_for([str(job.root)]).values() for listed in source.listing()]
    assert found == [(kind.source, str(job.root), job.run)]


def test_a_history_on_a_missing_disk_is_a_blind_spot_until_it_is_back(night, kind, command):
    job = talk(kind, night, started=False)
    link(top_folder(job), night.folder / "disk")
    job.work()
    (night.folder / "disk").rename(night.folder / "away")
    night.wait(20)
    assert "target is missing" in night.first("monitor_blind").message.summary
    assert total(command) == (0, True)
    (night.folder / "away").rename(night.folder / "disk")
    night.wait(40)
    assert night.of("monitor_blind", state="resolved")
    assert total(command) == (2 * REPLY, False)


def test_the_published_day_is_incomplete_while_a_link_is_refused(night):
    def marks():
        night.wait(12)
        return [json.loads(day)["incomplete"] for day in night.monitor.usage_by_day().values()]

    job = PiTalk(night).work()
    night.configure("[mqtt]\nurl = 'mqtt://localhost'", [job.root])
    (job.root / "sessions/--up--").symlink_to("..")
    assert any(marks())
    (job.root / "sessions/--up--").unlink()
    assert not any(marks())


def test_a_link_in_a_circle_is_reported_and_hides_nothing_else(night, command):
    job = PiTalk(night).work()
    (job.root / "sessions/--up--").symlink_to("..")
    (job.root / "sessions/--itself--").symlink_to("--itself--")
    (job.root / "sessions/--deleted--").symlink_to("nowhere")
    night.wait(20)
    assert ["--up--" in heard.message.summary for heard in night.of("monitor_blind")] == [True]
    assert total(command) == (2 * REPLY, True)


@as_root
@pytest.mark.parametrize("bobs", ["target", "link", "folder inside", "file inside", "nothing"])
def test_a_link_leads_only_to_files_of_the_roots_owner(night, kind, command, bobs):
    job = talk(kind, night, started=False)
    path = link(top_folder(job), night.folder / "disk")
    job.work().fail("overloaded")
    give(job.home, ALICE)
    give(night.folder / "disk", ALICE)
    real = job.path.resolve()
    places = {"target": night.folder / "disk", "link": path, "folder inside": real.parent, "file inside": real}
    if bobs in places:
        os.chown(places[bobs], BOB, BOB, follow_symlinks=False)
    night.wait(20)
    if bobs in places:
        assert night.told(low=True) == [("medium", "monitor_blind", None)]
        assert "another user" in night.first("monitor_blind").message.summary
        assert night.monitor.run_views() == []
        assert total(command) == (0, True)
    else:
        assert not night.of("monitor_blind")
        assert total(command) == (2 * REPLY, False)


@as_root
def test_a_link_that_is_turned_to_another_users_folder_is_dropped(night, command):
    job = ClaudeTalk(night, started=False)
    path = link(top_folder(job), night.folder / "alice")
    give(job.home, ALICE)
    give(night.folder / "alice", ALICE)
    night.wait(8)
    path.unlink()
    link(path, night.folder / "bob")
    job.work().fail("overloaded")
    give(night.folder / "bob", BOB)
    night.wait(20)
    assert night.told(low=True) == [("medium", "monitor_blind", None)]
    assert total(command) == (0, True)


@as_root
def test_a_link_to_a_teams_notes_is_no_blind_spot(night, command):
    job = ClaudeTalk(night, started=False).work()
    link(job.path.parent / "memory", night.folder / "notes")
    give(night.folder / "notes", BOB)
    night.wait(20)
    assert not night.of("monitor_blind")
    assert total(command) == (2 * REPLY, False)
