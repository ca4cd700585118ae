"""The commands as users run them: help, `top`, `doctor`, the demo, and installing."""

import fcntl
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess
import sys
import termios
import threading

import pytest
from packaging.version import Version

from crewwatch import __version__
from crewwatch.cli import COMMANDS
from tests.support.crew import started
from tests.support.namespaces import unshare
from tests.support.programs import CREWWATCH, REPOSITORY, program, stop, until


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses(cli, name):
    example = shlex.split(cli(name, "--help").out.splitlines()[-1])
    assert example[:2] == ["crewwatch", name]
    assert "unrecognized arguments: --nonsense\n" in cli(*example[1:], "--nonsense", expect=2).err


def test_version(cli):
    assert cli("--version").out == f"crewwatch {__version__}\n"


class Terminal:
    """A command on a pseudo-terminal of 80 by 24."""

    def __init__(self, *words, **env):
        self.handle, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = os.environ | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | env
        self.process = subprocess.Popen([*CREWWATCH, *map(str, words)], env=env, **streams)
        self.raw = b""
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while True:
                self.raw += os.read(self.handle, 65536)
        except OSError:
            os.close(self.handle)

    def text(self):
        """All that it has written, without escape sequences."""
        return re.sub(r"\x1b\[[0-9;?]*\w", "", self.raw.decode(errors="replace"))

    def finish(self):
        assert self.process.wait(60) == 0, self.raw
        self._reader.join()
        return self.raw


def test_top_on_a_real_terminal_follows_the_daemon_and_quits_on_q(daemon, python):
    run = started(daemon.root)
    run.start("02_execute", python("input()").pid)
    run.call("02_execute", "bash", "make")
    run.complete_after_sigkill("01_explore")
    top = Terminal("top", "--interval", "0.2s", *daemon.options, NO_COLOR="1")
    try:
        until(lambda: re.search(r"02_execute +tool bash +\S+s +\d+% +[\d.]+MB +5.1k +\$0.0[01]", top.text()), top.text)
        until(lambda: re.search(r"Data is \S+ old.*shop worker_died", top.text(), re.DOTALL), top.text)
        daemon.stop()
        until(lambda: "The daemon is NOT RUNNING. This is its last record" in top.text(), top.text)
        os.write(top.handle, b"q")
        assert not re.search(rb"\x1b\[(\d+;)*[349][0-8](;\d+)*m", top.finish())
    finally:
        stop(top.process)


def test_a_mistake_in_the_usual_settings_hides_no_alert(daemon, cli, home):
    (home / ".config/crewwatch/config.toml").write_text("[rules.staled]")
    daemon.lose_a_worker()
    for command in ("status", "top", "alerts"):
        assert "worker_died" in cli(command, "--state-dir", daemon.state).out
    assert cli("silence", "--for", "1h", "--state-dir", daemon.state).err == ""
    assert "no daemon is running" in cli("silence", "--for", "1h", "--state-dir", "typo").err
    assert "--run is empty" in cli("silence", "--for", "1h", "--run", "", expect=2).err
    cli("silence", "--remove", "", expect=2)


def test_doctor_names_each_root_without_runs_and_a_port_that_is_taken(cli, broker, monkeypatch, tmp_path):
    started(tmp_path / "work/shop/.crew")
    monkeypatch.setenv("CREWWATCH_METRICS_LISTEN", f"127.0.0.1:{broker.start().port}")
    (tmp_path / "other/shop").mkdir(parents=True)
    printed = cli("doctor", "--root", "work/shop", "--root", "other", "--root", "typo", expect=1).out
    assert re.search(
        r"ok +root: \S+/.crew.*other holds no run.*other/\*.*typo does not exist.*FAIL metrics", printed, re.DOTALL
    )


def test_colour_and_progress_only_on_a_terminal(cli, tmp_path):
    started(tmp_path / ".crew").set_status("completed")
    digest = ("digest", ".crew", "--out", "out")
    colour = re.compile(rb"\x1b\[[0-9;]*3[1-7]m")
    assert b"Reading runs" in Terminal(*digest).finish()
    assert cli(*digest).err == ""
    assert colour.search(Terminal("rules").finish())
    assert not colour.search(Terminal("rules", NO_COLOR="1").finish())
    assert "\x1b" not in cli("rules").out


def test_doctor_misses_a_broker_only_if_no_phone_is_set(cli, monkeypatch):
    assert "WARN broker: none is set" in cli("doctor", "--root", "shop").out
    monkeypatch.setenv("CREWWATCH_NOTIFY_URLS", "json://127.0.0.1:9/page")
    assert re.search("ok +broker: none is set", cli("doctor", "--root", "shop").out)


def test_doctor_on_a_healthy_host(daemons, broker):
    daemon = daemons(broker.start().setting).start()
    started(daemon.root)
    checks = {check["name"]: check["status"] for check in daemon.json("doctor")}
    assert checks.items() >= dict.fromkeys(("settings", "daemon", "store", "root", "broker"), "ok").items()
    assert checks.keys() >= {"/proc", "inotify", "journal"}


def test_doctor_says_how_to_fix_permissions_and_an_absent_broker(daemons, broker):
    daemon = daemons(broker.setting)
    os.chmod(started(daemon.root).folder / "manifest.json", 0)
    argv = [*unshare(""), "setpriv", "--bounding-set=-all", *CREWWATCH, "doctor", *daemon.options]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"FAIL root: .*manifest.json: permission denied\n +→ Run files have mode 0600", done.stdout)
    assert re.search(r"FAIL broker: .*refused\n +→ Check that it runs", done.stdout)
    assert "WARN daemon: not running" in done.stdout


def test_installed_outside_the_checkout_and_upgraded(tmp_path, daemons):
    """The libraries come from this environment, so no package index is needed."""
    source = tmp_path / "source"
    venv = tmp_path / "venv"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__", "_version.py"))

    def run(*argv):
        done = subprocess.run(argv, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(os.path.dirname(pytest.__path__[0]))
    python = venv / "bin/python"
    installed = [python, "-m", "crewwatch"]

    def install(wanted):
        """Returns the version, and the files apart from the one that holds it."""
        run(
            python,
            "-m",
            "pip",
            "--disable-pip-version-check",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            wanted,
        )
        files = [path for path in packages.glob("crewwatch/**/*") if path.is_file() and "__pycache__" not in path.parts]
        contents = {path: path.read_bytes() for path in files if path.name != "_version.py"}
        return Version(run(*installed, "--version").split()[1]), contents

    def commit():
        for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run(program("git"), "-C", source, *words.split())

    # An archive of the source has no git to ask.
    from_archive, archive_files = install(source)
    commit()
    first, files = install(f"git+{source.as_uri()}")
    assert files == archive_files
    (source / "src/crewwatch/news.py").touch()
    commit()
    second, files = install(f"git+{source.as_uri()}")
    assert Version("0.1.0") < from_archive < first < second
    assert packages / "crewwatch/news.py" in files
    shutil.rmtree(source)
    assert run(python, "-c", "import crewwatch; print(crewwatch.__file__)").startswith(str(venv))

    assert "Type=notify" in run(*installed, "install", "--print")
    daemon = daemons(command=installed).start()
    daemon.lose_a_worker()
    printed = run(*installed, "demo", "--out", tmp_path / "report")
    alerts = re.findall(r"(?m)^\d\d:\d\d:\d\d (HIGH|MEDIUM) (\w+): (\w+)", printed)
    assert sorted(alerts) == [
        ("HIGH", "false_completion", "shop"),
        ("HIGH", "job_missed", "api"),
        ("HIGH", "worker_died", "website"),
        ("MEDIUM", "no_progress", "parser"),
    ]
    assert "✓ triage: done, 3 of 3 runs done" in printed.partition("daily_summary: 4 of 5 jobs need you")[2]
    assert len(list(tmp_path.glob("report/*.html"))) == 1
