"""The user's own program as an output."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tests.support.programs import REPOSITORY, until
from tests.support.receiver import alert


@pytest.fixture
def hook(tmp_path):
    """The settings for a shell script, which runs in the test's folder."""

    def make(script, *words, timeout="30s"):
        path = tmp_path / "on-alert"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return f"[hook]\ncommand = {json.dumps(['./on-alert', *words])}\ntimeout = '{timeout}'\n"

    return make


def summaries():
    return [json.loads(line)["summary"] for line in Path("heard").read_text().splitlines()]


def test_it_gets_the_message_and_its_arguments_as_they_are_and_none_of_our_secrets(hook, with_outputs, monkeypatch):
    monkeypatch.setenv("CREWWATCH_MQTT_PASSWORD", "hunter2")
    monkeypatch.setenv("NOTIFY_SOCKET", "/run/hunter2")
    monkeypatch.setenv("TEAM", "payments")

    async def story(outputs):
        outputs.announce(alert("$(touch made)"), alert("only medium", severity="medium"))
        await outputs.drained()

    with_outputs(hook('cat >> heard; echo "$1" > argument; env > environment', "a b; touch made"), story)
    assert summaries() == ["$(touch made)"]
    assert Path("argument").read_text() == "a b; touch made\n"
    assert not Path("made").exists()
    assert "hunter2" not in Path("environment").read_text()
    assert "TEAM=payments" in Path("environment").read_text()


def test_a_timeout_ends_its_children_too_and_the_message_waits(hook, with_outputs):
    async def story(outputs):
        outputs.announce(alert())
        assert "still running after 1s" in await outputs.until(lambda: outputs.view.error)
        assert outputs.view.waiting == 1

    def has_ended(pid):
        return subprocess.run(["grep", "-qs", "State:.[^Z]", f"/proc/{pid}/status"]).returncode != 0

    with_outputs(hook("trap '' TERM; sleep 100 & echo $! >> children; wait", timeout="1s"), story)
    until(lambda: all(map(has_ended, Path("children").read_text().split())))


def test_a_broken_program_loses_nothing(hook, with_outputs):
    repair = Path("repaired").touch

    async def story(outputs):
        outputs.announce(alert("first", id="1"), alert("second", id="2"))
        assert await outputs.until(lambda: outputs.view.error) == "the program exited with 3"
        repair()
        await outputs.drained()
        assert (outputs.view.sent, outputs.view.dropped, outputs.view.error) == (2, 0, None)

    with_outputs(hook("[ -e repaired ] || exit 3; cat >> heard"), story)
    assert sorted(summaries()) == ["first", "second"]


def test_a_message_that_it_always_fails_on_is_set_aside(hook, with_outputs):
    async def story(outputs):
        outputs.announce(alert("poison", id="1"), alert("second", id="2"), alert("third", id="3"))
        await outputs.drained()
        assert (outputs.view.dropped, outputs.view.error) == (1, None)

    with_outputs(hook("grep -v poison >> heard"), story)
    assert summaries() == ["second", "third"]


def test_a_program_that_is_not_there_is_an_error_at_the_start(cli):
    Path("settings.toml").write_text("[watch]\ndiscover = false\n[hook]\ncommand = '/nowhere/on-alert --now'\n")
    assert (
        "hook.command: /nowhere/on-alert --now is not"
        in cli("subscribe", "--mqtt", "mqtt://127.0.0.1:1", "--config", "settings.toml", expect=2).err
    )


def test_the_manuals_recipe_stops_a_looping_worker_and_nothing_else(python):
    (recipe,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/outputs.md").read_text(), re.DOTALL)
    worker = python("input()")

    def call(**fields):
        message = alert(**{"rule": "tool_loop", "context": {"pid": worker.pid}} | fields)
        subprocess.run([sys.executable, "-c", recipe], input=msgspec.json.encode(message), check=True)

    for harmless in ({"rule": "test"}, {"state": "resolved"}, {"at": "2020-01-01T00:00:00.000Z"}, {"context": {}}):
        call(**harmless)
    assert worker.poll() is None
    call()
    assert worker.wait(10) == -signal.SIGTERM
    call()
