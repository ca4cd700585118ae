"""Running the benchmarks apart from the host's own agents and processes."""

import os
import subprocess
import sys
import tempfile

from tests.support.programs import program

_MARK = "CREWWATCH_BENCH_APART"
# These would lead discovery to the folders of real agents.
_LEADS = ("CLAUDE_", "CODEX_", "GEMINI_", "OPENCODE_", "PI_", "RUMMY_", "XDG_", "CREWWATCH_")
# The shell is the namespace's first process, so it reaps the orphans.
_INIT = ["sh", "-c", '"$@"; exit', "sh"]


def is_apart():
    return _MARK in os.environ


def run_apart(arguments, output=None):
    """Run `python -m benchmarks` with a pid namespace and a home of its own. Returns its exit status."""
    unshare = [program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid():
        unshare.append("--map-current-user")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_LEADS)}
    # One peer is installed with npm, which still needs the user's settings.
    environment.setdefault("NPM_CONFIG_USERCONFIG", os.path.expanduser("~/.npmrc"))
    with tempfile.TemporaryDirectory(prefix="crewwatch-bench-") as folder:
        environment.update({"HOME": os.path.realpath(folder), _MARK: "1"})
        argv = [*unshare, *_INIT, sys.executable, "-m", "benchmarks", *arguments]
        return subprocess.run(argv, env=environment, stdout=output).returncode
