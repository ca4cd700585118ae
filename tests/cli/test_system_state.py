"""Which state folder commands use on a host where the system unit has run."""

import os
import subprocess
import sys

import pytest

from crewwatch.system import folders

# Runs each command in one process, and prints its exit status. Root gives up the capabilities that open every folder.
COMMANDS = """
import pathlib, sys
from crewwatch.cli import main
from crewwatch.system import folders
folders.SYSTEM_STATE = pathlib.Path(sys.argv[1])
for words in sys.argv[2:]:
    print("exit", main(words.split()), words, file=sys.stderr)
"""
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.fixture
def system_state(tmp_path, monkeypatch):
    """As systemd lays it out for a dynamic user."""
    (tmp_path / "private/crewwatch").mkdir(parents=True)
    link = tmp_path / "crewwatch"
    link.symlink_to("private/crewwatch")
    monkeypatch.setattr(folders, "SYSTEM_STATE", link)
    yield link
    (tmp_path / "private").chmod(0o700)


def test_a_readable_system_state_is_used_until_the_user_has_had_a_daemon(system_state, home):
    assert folders.state_dir(reading=True) == system_state
    own = folders.state_dir()
    (own / "crewwatch.db").touch()
    assert folders.state_dir(reading=True) == own


def test_a_closed_system_state_breaks_no_command_and_is_pointed_out(system_state, night, tmp_path):
    run = night.run(watched=False)
    run.fail("build")
    run.end_failed()
    (tmp_path / "private").chmod(0)
    of_a_daemon = ["status --all", "top", "alerts", "ack --all", "silence --list", "silence --rule stalled --for 1h"]
    of_files = ["usage", "backtest", "rules", f"show {run.name}", f"report {run.name} --out {tmp_path}/out"]
    commands = [*of_files, *of_a_daemon]
    result = subprocess.run(
        [*UNPRIVILEGED, sys.executable, "-c", COMMANDS, system_state, *commands],
        env=os.environ | {"CREWWATCH_CONFIG": str(night.settings_file)},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = result.stderr.splitlines()
    assert [line for line in lines if line.startswith("exit")] == [f"exit 0 {words}" for words in commands]
    assert result.stderr.count("run this with sudo") == len(of_a_daemon)
