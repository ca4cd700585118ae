"""The JSON Lines file of alerts."""

import json
import subprocess

import pytest

from tests.support.crew import started
from tests.support.programs import program, until


@pytest.mark.parametrize("mode", ["create", "copytruncate"])
def test_the_alert_file_under_logrotate_and_at_exit(daemons, tmp_path, mode):
    path = tmp_path / "alerts.jsonl"
    rules = tmp_path / "rotate.conf"
    daemon = daemons(f"[alert_file]\npath = '{path}'\nmin_severity = 'high'").start()
    started(daemon.root, "team_0").api_error("only-medium", 3)
    first = daemon.lose_a_worker("team_1")
    until(path.read_text)
    rules.write_text(f"{path} {{\n rotate 1\n {mode}\n}}\n")
    rules.chmod(0o644)
    subprocess.run([program("logrotate"), "--force", "--state", tmp_path / "rotated", rules], check=True)
    second = daemon.lose_a_worker("team_2")
    assert daemon.stop() == 0
    assert [json.loads(file.read_text()) for file in (tmp_path / "alerts.jsonl.1", path)] == [first, second]
