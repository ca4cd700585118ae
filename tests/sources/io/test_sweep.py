"""The sweeper finds every change, and does little while nothing changes."""

import os
import shutil
import time
from collections import Counter

import pytest

from crewwatch.core.model.facts import Now
from crewwatch.sources.io import sweep
from crewwatch.sources.io.schedule import Pace
from crewwatch.sources.io.sweep import Inside, Layout, Sweeper, look_at_file, walk
from crewwatch.system.inotify import Inotify
from crewwatch.system.watching import NoWatcher, Urgency


def logs(folder, depth, entries):
    folders = [f"{folder}/{entry.name}" for entry in entries if entry.is_folder]
    return Inside(folders, [f"{folder}/{entry.name}" for entry in entries if entry.name.endswith(".jsonl")])


class Tree:
    """A swept folder, with counts of the work done."""

    def __init__(self, root, watcher=None):
        self.root = root
        self.second = 0
        self.work = Counter()
        pace = Pace(every=1.0, newest=10)
        layout = Layout(inside=self._inside, look=self._look, folder_pace=pace, file_pace=pace)
        self.sweeper = Sweeper(layout, watcher or NoWatcher())
        self.sweeper.set_roots([str(root)])

    def write(self, name, age=0):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("{}\n")
        os.utime(path, (time.time() - age,) * 2)
        return str(path)

    def wait(self, seconds):
        changes = []
        for _ in range(seconds):
            self.second += 1
            changes += self.settle()
        return changes

    def settle(self):
        changes = self.sweeper.scan(Now(self.second, time.time()))
        while self.sweeper.busy:
            changes += self.sweeper.scan(Now(self.second, time.time()))
        return changes

    def _inside(self, *arguments):
        self.work["listings"] += 1
        return logs(*arguments)

    def _look(self, path):
        self.work["looks"] += 1
        return look_at_file(path)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "sessions")


def test_new_changed_and_deleted_files_are_each_reported_once(tree):
    old = tree.write("2026/01/01/a.jsonl")
    assert [(change.path, change.appeared) for change in tree.wait(2)] == [(old, False)]
    new = tree.write("2026/02/01/b.jsonl")
    assert [(change.path, change.appeared) for change in tree.wait(2)] == [(new, True)]
    tree.write("2026/01/01/a.jsonl")
    assert [change.path for change in tree.wait(2)] == [old]
    shutil.rmtree(tree.root / "2026/02")
    assert [change.path for change in tree.wait(2) if change.gone] == [new]
    assert list(walk(str(tree.root), logs, {})) == [old]


def test_old_files_cost_little_and_a_change_to_any_is_still_found(tree, monkeypatch):
    monkeypatch.setattr(sweep, "_TIME_GRAIN", 0.0)
    paths = [tree.write(f"2026/{day % 12}/{day}/{n}.jsonl", 9e6 - day) for day in range(60) for n in range(10)]
    assert len(tree.sweeper.scan(Now(0, time.time()))) <= 150
    tree.wait(2)
    tree.work.clear()
    assert tree.wait(10) == []
    assert tree.work["listings"] == 0
    assert tree.work["looks"] <= 10 * 30

    tree.write(paths[-1])
    assert [change.path for change in tree.wait(1)] == [paths[-1]]
    tree.write(paths[0])
    assert [change.path for change in tree.wait(120)] == [paths[0]]


def test_file_events_bring_a_look_forward(tmp_path):
    inotify = Inotify()
    tree = Tree(tmp_path / "sessions", inotify)
    old = tree.write("2026/01/a.jsonl")
    tree.wait(1)
    tree.write(old)
    new = tree.write("2026/02/b.jsonl")
    assert inotify.drain()
    assert {change.path for change in tree.settle()} == {old, new}
    inotify.close()


def test_only_an_event_that_may_start_work_is_urgent(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "_TIME_GRAIN", -1)
    inotify = Inotify()
    tree = Tree(tmp_path / "sessions", inotify)
    in_use, still, debugging = map(tree.write, ("a.jsonl", "b.jsonl", "debug.log"))
    os.utime(in_use)
    os.utime(still, (1e9, 1e9))
    tree.wait(1)
    for path, urgency in ((debugging, Urgency.NONE), (in_use, Urgency.ROUTINE), (still, Urgency.URGENT)):
        tree.write(path)
        assert inotify.drain() is urgency
    tree.write(in_use)
    tree.write("new.jsonl")
    assert inotify.drain() is Urgency.URGENT
    inotify.close()


def test_a_folder_that_cannot_be_listed_keeps_its_files(tree, monkeypatch):
    tree.write("a.jsonl")
    tree.wait(1)

    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        (tree.root / "other").touch()
        assert tree.wait(2) == []
        assert tree.sweeper.problems() == {str(tree.root): "permission denied"}
    assert tree.wait(2) == []
    assert tree.sweeper.problems() == {}


def test_a_root_inside_another_is_swept_once_and_outlives_it(tree):
    path = tree.write("inner/a.jsonl")
    tree.sweeper.set_roots([str(tree.root), str(tree.root / "inner")])
    assert [change.path for change in tree.wait(2)] == [path]
    tree.sweeper.set_roots([str(tree.root / "inner")])
    tree.write(path)
    assert [(change.path, change.gone) for change in tree.wait(2)] == [(path, False)]
