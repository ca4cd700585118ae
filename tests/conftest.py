import compileall
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
import structlog
from hypothesis.configuration import set_hypothesis_home_dir

import crewwatch
from crewwatch.cli import main
from crewwatch.config import loader
from crewwatch.system import folders, forks
from crewwatch.usage import run_parts
from tests.support.broker import Broker
from tests.support.daemon import Daemon, Logged
from tests.support.night import Night
from tests.support.programs import CREWWATCH, stop
from tests.support.receiver import Receiver
from tests.support.rummy import Server

_CORPUS = os.environ.get("CREWWATCH_CORPUS")
_OF_THE_HOST = (
    "CREWWATCH_",
    "XDG_",
    "PI_",
    "RUMMY_",
    "CLAUDE_",
    "CODEX_",
    "GEMINI_",
    "OPENCODE_",
    "NOTIFY_SOCKET",
    "STATE_DIRECTORY",
    "FORCE_COLOR",
    "COLUMNS",
)

# The same examples on every run, and no limit on time, which a busy machine would break.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
# Hypothesis caches files even without a database. This folder is removed at exit.
_HYPOTHESIS_HOME = tempfile.TemporaryDirectory(prefix="hypothesis-")
set_hypothesis_home_dir(_HYPOTHESIS_HOME.name)


def pytest_sessionstart(session):
    """Where PYTHONDONTWRITEBYTECODE is set, every daemon and command would otherwise compile the source anew."""
    is_xdist_worker = hasattr(session.config, "workerinput")
    if not is_xdist_worker:
        compileall.compile_dir(Path(crewwatch.__file__).parent, quiet=2)


@pytest.fixture(autouse=True)
def home(tmp_path):
    """No test sees the user's own settings, state or runs."""
    home = tmp_path / "home"
    (home / ".local/state/crewwatch").mkdir(parents=True)
    (home / ".config/crewwatch").mkdir(parents=True)
    (home / ".config/crewwatch/config.toml").write_text("[watch]\ndiscover = false\n")
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    # Not the `monkeypatch` fixture, since a test's `undo` would then bring the real home back.
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_OF_THE_HOST):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setattr(loader, "SYSTEM_CONFIG", tmp_path / "etc/config.toml")
        patch.setattr(folders, "USERS_SOCKET", tmp_path / "users.sock")
        patch.chdir(tmp_path)
        yield home


@pytest.fixture
def night(tmp_path):
    with Night(tmp_path) as night:
        yield night


@pytest.fixture(scope="session")
def new_folder(tmp_path_factory):
    """Makes an empty folder. Each example of a property test needs its own, and `tmp_path` is one for them all."""
    return lambda: tmp_path_factory.mktemp("example")


@pytest.fixture
def rummy(night):
    """A rummy server's database, which the night watches."""
    night.configure("", [night.folder / "rummy"])
    server = Server(night.folder / "rummy/rummy.db", lambda: night.wall)
    night.start()
    yield server
    server.close()


@pytest.fixture
def daemons(tmp_path):
    """Makes daemons, not yet started."""
    made = []

    def make(settings="", host="devbox", **options):
        made.append(Daemon(tmp_path / host, settings, host, **options))
        return made[-1]

    yield make
    for daemon in made:
        daemon.stop(signal.SIGKILL)
    for daemon in made:
        for bug in ("internal_error", "run_quarantined", "source_quarantined"):
            assert daemon.events(bug) == []


@pytest.fixture
def daemon(daemons):
    return daemons().start()


@pytest.fixture
def subscribers(tmp_path):
    """Makes subscribers, not yet started."""
    made = []

    def make(settings, *words, command=CREWWATCH):
        path = tmp_path / f"subscriber{len(made)}.toml"
        path.write_text(settings)
        made.append(Logged([*command, "subscribe", "--json", "--config", path, *words]))
        return made[-1]

    yield make
    for subscriber in made:
        subscriber.stop(signal.SIGKILL)


@pytest.fixture
def broker(tmp_path):
    """Not yet started."""
    broker = Broker(tmp_path / "broker")
    yield broker
    broker.stop()


@pytest.fixture
def receiver():
    """A web service on loopback."""
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def python():
    """Starts Python code in a process group, which ends with the test."""
    processes = []

    def start(code, *words, env=None, wrapper=()):
        argv = [*wrapper, sys.executable, "-c", code, *map(str, words)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes.append(subprocess.Popen(argv, env=os.environ | (env or {}), start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        stop(process)


class Printed(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs a command in this process."""

    def run(*words, expect=0):
        capfd.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
        printed = Printed(*capfd.readouterr())
        assert status == expect, printed
        return printed

    return run


@pytest.fixture
def cores(monkeypatch):
    """Sets how many cores a command may use, however little it has to read."""

    def set_cores(count):
        monkeypatch.setattr(forks, "usable_cores", lambda: count)
        monkeypatch.setattr(run_parts, "_ALONE_FOR", 0)

    return set_cores


@pytest.fixture
def command(night, cli):
    """Runs a command on the night's settings and store."""
    return lambda *words, **how: cli(*words, *night.options, **how)


@pytest.fixture(scope="session")
def corpus():
    if not _CORPUS:
        pytest.skip("CREWWATCH_CORPUS does not name a folder of recorded runs")
    return Path(_CORPUS)


@pytest.fixture(scope="session")
def transcripts(corpus, new_folder):
    """A home folder with the corpus's real transcripts. Tests only read it."""
    folder = new_folder()
    with tarfile.open(corpus / "data/transcripts/home.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def zone(monkeypatch):
    """Sets the local time zone."""

    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()
