"""The guarded calls agree with the plain ones, and give up on a mount that hangs or crawls."""

import glob
import os
import threading
import time

import pytest

from crewwatch.system import fs
from crewwatch.system.fs import mounts
from tests.support.programs import until


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """The test's folder counts as a mount that can hang, with a daemon's deadline."""
    mount = mounts._Mount(str(tmp_path))
    monkeypatch.setattr(mounts._table, "mounts", lambda: [mount])
    monkeypatch.setattr(mounts._table, "in_a_hurry", True)
    monkeypatch.setattr(mounts, "_DAEMON_DEADLINE", 60.0)
    monkeypatch.setattr(mounts, "_SLOW_TOTAL", 600.0)
    return mount


def test_links_and_patterns_resolve_as_they_do_in_the_standard_library(tmp_path, mount):
    (tmp_path / "a/b/.hidden").mkdir(parents=True)
    (tmp_path / "a/b/file").touch()
    for name, target in {"relative": "a/b", "absolute": tmp_path / "a", "a/up": "..", "broken": "gone/x"}.items():
        (tmp_path / name).symlink_to(target)
    for name in ("relative/file", "relative/../b", "absolute/up/a/./b/", "broken/y", "missing/../a"):
        assert fs.realpath(f"{tmp_path}/{name}") == os.path.realpath(f"{tmp_path}/{name}")
    for pattern in ("*", "*/b", "relative/*", "a/b/.*", "[ab]*/?/file", "missing/*"):
        assert fs.glob(f"{tmp_path}/{pattern}") == sorted(glob.glob(f"{tmp_path}/{pattern}"))
    (tmp_path / "loop").symlink_to("loop")
    assert not fs.exists(f"{tmp_path}/loop")


def test_a_mount_that_hangs_is_left_alone_until_it_answers(tmp_path, mount, monkeypatch):
    answer = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(mounts, "_DAEMON_DEADLINE", 0.01)
        with pytest.raises(fs.StuckError):
            fs.call(str(tmp_path), answer.wait)
    assert fs.stuck_mounts() == {str(tmp_path): "its file system does not answer"}
    assert not fs.isdir(str(tmp_path))
    assert fs.isdir(str(tmp_path.parent))
    answer.set()
    until(lambda: fs.isdir(str(tmp_path)))
    assert fs.stuck_mounts() == {}


def test_a_mount_that_crawls_is_left_alone_for_a_while(tmp_path, mount, monkeypatch):
    monkeypatch.setattr(mounts, "_SLOW_TOTAL", 0.05)
    monkeypatch.setattr(mounts, "_SLOW_WINDOW", 600.0)
    fs.call(str(tmp_path), time.sleep, 0.06)
    assert fs.stuck_mounts() == {str(tmp_path): "its file system answers too slowly"}
    monkeypatch.setattr(mounts, "_SLOW_WINDOW", 0.0)
    assert fs.isdir(str(tmp_path))
