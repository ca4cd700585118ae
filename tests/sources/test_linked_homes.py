"""People keep ~/.pi and ~/.claude on another disk, or in a folder of dotfiles. No process is looked at here."""

import pytest

from crewwatch.sources.registry import FRAMEWORKS, ReadOnlyMemory
from crewwatch.system.watching import NoWatcher
from tests.sources.builders import ConversationRun
from tests.sources.test_conformance import now, read_all, scan, state
from tests.support.conversations import TALKS
from tests.support.crew import started


def found(name, roots, *, discover):
    """The root of each run, and whether its replies could be read."""
    source = FRAMEWORKS[name].source(ReadOnlyMemory({}), NoWatcher())
    source.configure(roots, discover=discover)
    runs = []
    for key in set(scan(source)):
        reader = source.open(key, None)
        runs.append((key.root, state(key, read_all(reader))[1].output > 0))
        reader.close()
    return runs


def test_runs_under_a_linked_pi_folder(home, tmp_path):
    run = started(tmp_path / "dotfiles/agent/extensions/pi-crew")
    run.start("build")
    run.reply("build")
    (home / ".pi").symlink_to(tmp_path / "dotfiles")
    assert found("pi-crew", [], discover=True) == [(str(run.root), True)]


@pytest.mark.parametrize("kind", TALKS)
@pytest.mark.parametrize("discover", [True, False], ids=["own home", "home given as a root"])
def test_conversations_under_a_linked_folder(home, tmp_path, kind, discover):
    run = ConversationRun(kind, tmp_path / "dotfiles", lambda: now().wall)
    run.begin()
    run.work()
    link = home / kind.home_folder
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "dotfiles")
    roots = [] if discover else [str(home)]
    assert found(kind.source, roots, discover=discover) == [(str(tmp_path / "dotfiles"), True)]
