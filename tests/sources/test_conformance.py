"""What the daemon and the commands rely on, checked for every registered source."""

import builtins
import os
import shutil
import threading
import time
from contextlib import closing

import msgspec
import pytest

from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.views import run_view
from crewwatch.history.reading import fold_all
from crewwatch.sources.base import EvidenceRequest, Excerpts
from crewwatch.sources.registry import FRAMEWORKS, sources_for
from crewwatch.system.fs import mounts
from tests.sources.builders import BUILDERS, PROMPT
from tests.support.conversations import SAMPLES

ANY_SIZE = 2**24
ODD_NAME = os.fsdecode(b"caf\xe9") + " \u00a0 жизнь 項目 [1]\n#?%"


class Staged:
    """A run of one framework, and new sources that look at it."""

    def __init__(self, name, folder, clock=time.time):
        folder.mkdir(parents=True, exist_ok=True)
        self.name = name
        self.folder = folder
        self.run = BUILDERS[name](folder, clock)
        self.run.begin()
        self.run.work()

    def source(self):
        return sources_for([str(self.folder)])[self.name]

    def key(self):
        (listed,) = self.source().listing()
        return listed.key

    def reader(self, cursor=None):
        return closing(self.source().open(self.key(), cursor))


@pytest.fixture(params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture
def staged(name, tmp_path):
    staged = Staged(name, tmp_path / "work")
    yield staged
    staged.run.close()


def now(later=0):
    return Now(time.time() + later, time.time() + later)


def scan(source, seconds=10):
    found = []
    for second in range(seconds):
        found += source.scan(now(second))
        while source.busy:
            found += source.scan(now(second))
    return found


def read_all(reader, budget=ANY_SIZE):
    reader.sweep()
    facts = []
    while reader.dirty:
        facts += reader.read(now(), budget)
    return facts


def state(key, facts):
    """What users see of a run, and what its rules count."""
    wall = float(int(time.time() / 86400 + 2) * 86400)
    run = fold_all(key, [facts], wall)
    view = run_view(run, Now(wall, wall))
    return view.status, view.tokens, view.cost, [(task.id, task.status, task.tool_calls) for task in view.tasks]


def test_every_registered_source_has_a_builder_or_samples():
    assert BUILDERS.keys() | {folder.name for folder in SAMPLES.iterdir()} == FRAMEWORKS.keys()


def test_a_run_is_listed_and_found_by_its_own_source_alone(staged):
    (listed,) = staged.source().listing()
    assert (listed.key.source, listed.problem) == (staged.name, "")
    assert listed.name
    assert listed.written_at == pytest.approx(time.time(), abs=600)
    source = staged.source()
    assert set(scan(source)) == {listed.key}
    assert source.problems() == {}
    for other in sources_for([str(staged.folder)]).values():
        assert other.name == staged.name or list(other.listing()) == []


def test_a_root_that_does_not_exist_yet_is_no_problem_and_is_found_later(name, tmp_path):
    source = sources_for([str(tmp_path / "later")])[name]
    assert (scan(source, 2), source.problems()) == ([], {})
    staged = Staged(name, tmp_path / "later")
    assert staged.key() in scan(source)
    staged.run.close()


def test_a_root_behind_a_symbolic_link_is_followed(staged, tmp_path):
    (tmp_path / "link").symlink_to(staged.folder)
    assert set(scan(sources_for([str(tmp_path / "link")])[staged.name])) == {staged.key()}


def test_any_budget_and_any_number_of_restarts_give_the_same_state(staged):
    for _ in range(5):
        staged.run.work()
    staged.run.fail()
    with staged.reader() as reader:
        whole = state(staged.key(), read_all(reader))
    assert whole[1].output > 0
    for budget in (1, 300, 5000):
        with staged.reader() as reader:
            assert state(staged.key(), read_all(reader, budget)) == whole

    facts = []
    cursor = None
    behind = True
    while behind:
        with staged.reader(cursor) as reader:
            facts += reader.read(now(), 1500)
            cursor = reader.cursor()
            behind = reader.behind
    assert state(staged.key(), facts) == whole


def test_a_growing_run_read_across_restarts_gives_the_same_state(staged):
    facts = []
    cursor = None
    for step in (staged.run.work, staged.run.work, staged.run.fail):
        step()
        with staged.reader(cursor) as reader:
            facts += read_all(reader)
            cursor = reader.cursor()
    with staged.reader() as reader:
        assert state(staged.key(), facts) == state(staged.key(), read_all(reader))


@pytest.mark.parametrize("cursor", [b"\xc1 not a cursor", b"\x07", b"\x81"])
def test_a_damaged_cursor_is_refused(staged, cursor):
    with pytest.raises(ValueError):  # noqa: PT011 - the contract names only the type
        staged.reader(cursor)


def test_deleted_files_raise_nothing(staged):
    source = staged.source()
    scan(source, 1)
    with staged.reader() as reader:
        read_all(reader)
        for path in staged.run.files():
            path.unlink()
        assert not [fact for fact in read_all(reader) if isinstance(fact, f.Reply)]
        assert reader.cursor()
        reader.stamp()
    scan(source)
    source.problems()


def test_files_that_cannot_be_read_are_a_blind_spot(staged):
    """Opening a FIFO would block. Permissions would not stop a test that runs as root."""
    key = staged.key()
    source = staged.source()
    with closing(source.open(key, None)) as reader:
        read_all(reader)
        staged.run.close()
        for path in staged.run.files():
            path.unlink()
            os.mkfifo(path)
        assert [fact for fact in read_all(reader) if isinstance(fact, f.BlindSpot) and fact.reason]
    scan(source)


def test_no_fact_or_cursor_holds_a_prompt(staged):
    staged.run.fail()
    with staged.reader() as reader:
        stored = msgspec.msgpack.encode([read_all(reader), reader.cursor(), reader.stamp()])
    assert b"zebrafish" in PROMPT.encode()
    assert b"zebrafish" not in stored


def test_the_evidence_has_the_prompt_and_the_calls_until_the_files_are_gone(staged, cli):
    found = cli("show", "latest", "--root", staged.folder, "--json").json
    assert found["goal"]
    assert PROMPT in found["calls"][-1]["command"]
    assert found["calls"][-1]["result"] is not None
    assert (found["notes"], found["error"]) == ([], None)
    staged.run.fail()
    assert cli("show", "latest", "--root", staged.folder, "--json").json["error"]
    key = staged.key()
    staged.run.close()
    shutil.rmtree(staged.folder)
    request = EvidenceRequest(run=Run(key), task=found["task"])
    assert staged.source().evidence(request) == Excerpts()


def test_on_a_mount_that_can_hang_nothing_is_touched_from_the_loop(staged, monkeypatch):
    mount = mounts._Mount(str(staged.folder))
    key = staged.key()
    touched = []
    monkeypatch.setattr(mounts._table, "mounts", lambda: [mount])

    def noting(function):
        def call(path, *arguments, **options):
            if str(path).startswith(mount.path) and threading.current_thread() is threading.main_thread():
                touched.append((function.__name__, path))
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for function in (os.stat, os.lstat, os.open, os.scandir, os.listdir, os.readlink, os.statvfs, os.access):
            patch.setattr(os, function.__name__, noting(function))
        patch.setattr(builtins, "open", noting(open))
        source = staged.source()
        assert key in scan(source, 3)
        with closing(source.open(key, None)) as reader:
            assert state(key, read_all(reader))[1].output > 0
            reader.stamp()
        source.problems()
    assert touched == []


def test_any_folder_name_works_from_the_first_read_to_the_report(name, night, cli):
    night.configure("", [night.folder / "work/*"])
    night.start()
    staged = Staged(name, night.folder / "work" / ODD_NAME, lambda: night.wall)
    night.wait(6)
    staged.run.fail()
    night.wait(10)
    messages = [heard.message for heard in night.heard if heard.message.severity != "low"]
    assert messages
    assert all("caf\\xe9 \u00a0 жизнь 項目" in message.root for message in messages)
    msgspec.json.encode([messages, night.monitor.run_views()])
    told = night.told()
    night.stop()
    night.wait(5)
    night.stop()
    assert night.told() == told

    for command in (
        ["status", "--all"],
        ["alerts"],
        ["replay"],
        ["report", "latest", "--root", staged.folder, "--out", ODD_NAME],
        ["digest", staged.folder, "--out", ODD_NAME],
    ):
        assert cli(*command, *night.options).out
        assert cli(*command, *night.options, "--json").json
    staged.run.close()
