"""Each real agent, where it is installed, found by a daemon that was told nothing about it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.namespaces import own_pids
from tests.support.programs import REPOSITORY, program
from tests.support.real_agents import PROMPT, TOKENS


@pytest.mark.parametrize(("name", "source"), [("claude", "claude-code"), ("codex", "codex"), ("pi", "pi")])
def test_a_real_agent_is_found_counted_and_missed_when_it_is_killed(tmp_path, home, name, source):
    program(name)
    private = own_pids("", "--net")
    variables = {"HOME": str(home), "TMPDIR": str(tmp_path), "PATH": os.environ["PATH"]}
    argv = [*private, sys.executable, "-m", "tests.support.real_agents", name, str(tmp_path / "host")]
    done = subprocess.run(argv, cwd=REPOSITORY, env=variables, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    (page,) = [line["alert"] for line in seen["log"] if line["event"] == "alert" and line["alert"]["severity"] != "low"]
    assert (page["rule"], page["source"], page["context"]["pid"]) == ("worker_died", source, seen["pid"])
    assert [run["tokens"] for run in seen["runs"] if run["run"] == page["run"]] == [TOKENS]
    assert PROMPT not in done.stdout
