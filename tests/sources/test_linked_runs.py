"""Linked folders below a root of rummy or pi-crew are watched, or said not to be."""

import os

import pytest

from tests.support.rummy import Server


def total(command):
    found = command("usage", "--json", "--since", "all").json["total"]
    return found["runs"], found["incomplete"]


@pytest.fixture
def sweep(night):
    (sweep := night.folder / "sweep").mkdir()
    (night.folder / "disk").mkdir()
    night.configure("", [sweep])
    night.wait(2)
    return sweep


def crash(night, folder):
    run = Server(folder / "rummy.db", lambda: night.wall).run()
    run.turn()
    run.ask_model()
    run.end(500, "fetch failed")


def test_rummys_database_behind_two_links_pages_and_counts_once(night, sweep, command):
    for name in ("results", "latest"):
        (sweep / name).symlink_to(night.folder / "disk")
    night.wait(2)
    crash(night, night.folder / "disk/one")
    night.wait(5)
    assert [rule for _, rule, _ in night.told()] == ["dispatch_500"]
    assert total(command) == (1, False)


def test_a_projects_other_links_are_nothing_to_rummy(night, sweep, command):
    crash(night, night.folder / "neighbour")
    (sweep / "notes").touch()
    for name, target in {"up": "..", "gone": "nowhere", "file": "notes", "loop": "loop"}.items():
        (sweep / name).symlink_to(target)
    night.wait(40)
    assert (night.told(), total(command)) == ([], (0, False))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to other users")
@pytest.mark.parametrize("theirs", ["disk", "disk/rummy.db"])
def test_another_users_database_behind_a_link_is_refused_aloud(night, sweep, command, theirs):
    crash(night, night.folder / "disk")
    os.chown(night.folder / theirs, 61001, 61001)
    (sweep / "results").symlink_to(night.folder / "disk")
    night.wait(40)
    assert [rule for _, rule, _ in night.told()] == ["monitor_blind"]
    assert total(command) == (0, True)


@pytest.mark.parametrize("levels_up", [0, 1, 2], ids=["run", "runs", "state"])
def test_a_linked_folder_of_pi_crew_is_refused_aloud(night, command, levels_up):
    run = night.run(watched=False)
    run.begin("build")
    folder = night.root / "state/runs" / run.name
    folder = [folder, *folder.parents][levels_up]
    folder.symlink_to(folder.rename(night.folder / "elsewhere"))
    night.wait(40)
    assert "symbolic link" in night.first("monitor_blind").message.summary
    assert total(command)[1]


def test_another_name_for_a_run_of_pi_crew_is_no_fault(night):
    run = night.run()
    run.begin("build")
    (night.root / "state/runs/latest").symlink_to(run.name)
    night.wait(40)
    assert night.of("monitor_blind") == []
