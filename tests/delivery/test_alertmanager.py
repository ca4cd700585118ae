"""Alerts to the real Alertmanager, and to servers that misbehave."""

import asyncio
import json
import signal
import subprocess
import time

import pytest

from crewwatch.core.units import epoch, iso
from crewwatch.delivery.base import OutputError
from crewwatch.delivery.outputs import alertmanager
from crewwatch.delivery.outputs.http import Endpoint, TimedRequests
from tests.support.crew import started
from tests.support.programs import free_port, listening, program, stop, until
from tests.support.receiver import alert, fetch


class Manager:
    """A real Alertmanager, not yet started."""

    def __init__(self, folder):
        self._port = free_port()
        self._process = None
        self.url = f"http://127.0.0.1:{self._port}"
        (folder / "am.yml").write_text("route: {receiver: none}\nreceivers: [{name: none}]\n")
        self._argv = [
            program("prometheus-alertmanager"),
            f"--config.file={folder}/am.yml",
            f"--storage.path={folder}/am{self._port}",
            f"--web.listen-address=127.0.0.1:{self._port}",
            "--cluster.listen-address=",
        ]

    def start(self):
        self._process = subprocess.Popen(self._argv, stderr=subprocess.DEVNULL)
        until(lambda: listening(self._port))
        return self

    def stop(self):
        if self._process:
            stop(self._process)

    def active(self):
        return json.loads(fetch(self._port, "/api/v2/alerts"))

    def grades(self):
        return [(item["labels"]["alertname"], item["labels"]["severity"]) for item in self.active()]


@pytest.fixture
def managers(tmp_path):
    made = []

    def make():
        made.append(Manager(tmp_path))
        return made[-1]

    yield make
    for manager in made:
        manager.stop()


def test_a_real_alertmanager(daemons, managers):
    manager = managers()
    daemon = daemons(f"[alertmanager]\nurl = '{manager.url}'\nrepeat = '2s'\n[labels]\nteam = 'payments'").start()
    (run := started(daemon.root)).api_error("build", 3)
    daemon.event("output_down", output="alertmanager")
    manager.start()
    until(lambda: manager.grades() == [("api_error_storm", "medium")])
    first = manager.active()[0]
    assert (first["labels"]["project"], first["labels"]["team"]) == ("shop", "payments")
    assert first["annotations"]["summary"].startswith("build got 3 errors")
    until(lambda: manager.active()[0]["endsAt"] > first["endsAt"], "a repeat")
    run.api_error("build", 5)
    until(lambda: manager.grades() == [("api_error_storm", "high")], manager.grades)
    run.reply("build")
    run.complete_after_sigkill("docs")
    until(lambda: manager.grades() == [("worker_died", "high")], manager.grades)


def test_a_restarted_alertmanager_gets_the_active_findings_again(daemons, managers):
    first, second = managers(), managers()
    daemon = daemons(f"[alertmanager]\nurls = ['{first.url}', '{second.url}']\nrepeat = '1s'").start()
    first.start()
    daemon.lose_a_worker("team_1")
    (before,) = until(first.active)
    daemon.stop(signal.SIGKILL)
    first.stop()
    daemon.start()
    for manager in (first, second):
        manager.start()
        assert [item["labels"] for item in until(manager.active)] == [before["labels"]]


def test_a_real_alertmanager_refuses_one_alert_and_keeps_its_batch(with_outputs, managers, monkeypatch):
    manager = managers().start()
    build = alertmanager._alert

    def spoil(message, *rest, **more):
        """No text that crewwatch sends is invalid there, so this makes one that is."""
        built = build(message, *rest, **more)
        return built | {"endsAt": "never"} if message.id == "2" else built

    monkeypatch.setattr(alertmanager, "_alert", spoil)

    async def story(outputs):
        odd = {"task": 'ü "\\\n', "started_at": "2999-01-01T00:00:00Z"}
        outputs.announce(*(alert(id=str(number), **odd) for number in range(5)))
        await outputs.drained()
        assert (outputs.view.sent, outputs.view.dropped, outputs.view.error) == (4, 1, None)

    with_outputs(f"[alertmanager]\nurl = '{manager.url}'", story)
    taken = [item["labels"] for item in manager.active() if item["labels"]["alertname"] != "message_set_aside"]
    assert sorted(labels["alert_id"] for labels in taken) == ["0", "1", "3", "4"]


@pytest.mark.parametrize("status", [302, 400, 401, 422, 503])
def test_a_server_that_refuses_everything_loses_nothing(with_outputs, receiver, status):
    async def story(outputs):
        receiver.status = status
        outputs.announce(alert(id="1"), alert(id="2"))
        assert f"answered HTTP {status}" in await outputs.until(lambda: outputs.view.error)
        receiver.status = 200
        await outputs.drained()
        assert (outputs.view.sent, outputs.view.dropped) == (2, 0)

    with_outputs(f"[alertmanager]\nurl = 'http://{receiver.address}'", story)
    assert [item["labels"]["alert_id"] for item in receiver.accepted[0]] == ["1", "2"]


def test_a_finding_is_repeated_for_an_hour_and_then_no_more(with_outputs, receiver):
    async def story(outputs):
        outputs.announce(alert(id="old", at=iso(time.time() - 3700)), alert(id="new", at=iso(time.time() - 3000)))
        await outputs.until(lambda: len(receiver.accepted) == 2)

    with_outputs(f"[alertmanager]\nurl = 'http://{receiver.address}'", story)
    lasts = [{item["labels"]["alert_id"]: epoch(item["endsAt"]) - time.time() for item in b} for b in receiver.accepted]
    assert lasts[0] == pytest.approx({"old": 3600, "new": 3600}, abs=100)
    assert lasts[1] == pytest.approx({"new": 600}, abs=100)


def test_answers_that_never_end_meet_the_deadline_and_take_few_threads(receiver):
    endpoint = Endpoint("Alertmanager", f"http://{receiver.address}")
    endpoint._requests = TimedRequests("Alertmanager", 0.05)

    async def story():
        receiver.open.clear()
        for _ in range(8):
            with pytest.raises(OutputError, match="did not answer"):
                await endpoint.request("POST", b"[]")

    asyncio.run(story())
    until(lambda: len(receiver.requests) >= 4)
    assert len(receiver.requests) == 4
