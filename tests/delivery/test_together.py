"""Several outputs at once."""

import json
import signal
import threading

import pytest

from crewwatch.delivery.outputs.jsonl import AlertFileOutput
from tests.support.programs import CREWWATCH, free_port, until
from tests.support.receiver import alert


def test_outputs_that_hang_or_fail_delay_no_other_and_lose_nothing(daemons, receiver, broker, tmp_path):
    client = broker.start().listen()
    path = tmp_path / "alerts.jsonl"
    others = f"{broker.setting}[alert_file]\npath = '{path}'\n[alertmanager]\nurl = 'http://127.0.0.1:{free_port()}'"
    daemon = daemons(f"{receiver.setting}group_wait = 0\ninterval = '1s'\n{others}").start()
    receiver.open.clear()
    receiver.status = 503
    for name in ("team_1", "team_2"):
        daemon.lose_a_worker(name)
    until(lambda: len(client.alerts()) == len(path.read_text().splitlines()) == 2)
    receiver.open.set()
    daemon.event("output_down", reason="URL number 1 (json://…) answered HTTP 503")
    assert daemon.output("alertmanager").waiting == 2
    daemon.stop(signal.SIGKILL)
    receiver.status = 200
    daemon.start()
    assert until(lambda: receiver.accepted)[0]["title"] == "devbox: worker_died in shop and 1 more"
    assert "hunter2" not in str(daemon.lines) + daemon.command("status").stdout


def test_doctor_sends_a_test_through_every_output(daemons, receiver, broker, tmp_path):
    client = broker.start().listen()
    path = tmp_path / "alerts.jsonl"
    daemon = daemons(f"{broker.setting}{receiver.setting}[alert_file]\npath = '{path}'")
    daemon.command("doctor", "--send-test")
    assert (client.alerts(1)[0]["rule"], json.loads(path.read_text())["rule"]) == ("test", "test")
    assert receiver.accepted[0]["title"] == "devbox: test"
    receiver.status = 403
    assert "FAIL notify-json" in daemon.command("doctor", "--send-test", expect=1).stdout


@pytest.mark.parametrize("command", ["watch", "subscribe"])
def test_an_output_that_keeps_failing_pages_on_the_others(daemons, broker, receiver, tmp_path, command):
    path = tmp_path / "alerts.jsonl"
    outputs = f"[alertmanager]\nurl = 'http://{receiver.address}'\n[alert_file]\npath = '{path}'\n"
    daemon = daemons(f"{broker.start().setting}{outputs}[outputs]\nfailing_after = '1s'")
    if command == "subscribe":
        daemon.argv = [*CREWWATCH, "subscribe", "--json", *daemon.options]
    receiver.status = 401
    daemon.start()
    firing = daemon.alert("output_failing", state="firing")
    assert (firing["severity"], "answered HTTP 401" in firing["summary"]) == ("high", True)
    until(path.read_text)
    daemon.stop()
    if command == "watch":
        (listed,) = json.loads(daemon.command("alerts", "--rule", "output_failing", "--json").stdout)
        assert listed["id"] == firing["id"]
        assert "answered HTTP 401" in daemon.command("show", listed["short_id"]).stdout
    receiver.status = 200
    daemon.start()
    resolved = daemon.alert("output_failing", state="resolved", id=firing["id"])
    daemon.stop()
    assert [json.loads(line) for line in path.read_text().splitlines()] == [firing, resolved]
    assert not any(receiver.accepted)


def test_a_write_that_hangs_is_reported_and_not_repeated(with_outputs, tmp_path, monkeypatch):
    monkeypatch.setattr("crewwatch.delivery.sending._HANGS_AFTER", 0.05)
    path = tmp_path / "alerts.jsonl"
    answers = threading.Event()
    write = AlertFileOutput._append
    monkeypatch.setattr(AlertFileOutput, "_append", lambda output, data: answers.wait() and write(output, data))

    async def story(outputs):
        outputs.announce(alert())
        assert "hangs" in await outputs.until(lambda: outputs.view.error)
        answers.set()
        await outputs.drained()
        assert outputs.view.error is None

    with_outputs(f"[alert_file]\npath = '{path}'", story)
    assert len(path.read_text().splitlines()) == 1


def test_alerts_about_outputs_are_listed_and_acknowledged_like_any_other(daemons, broker, receiver):
    alertmanager = f"[alertmanager]\nurl = 'http://{receiver.address}'\n[outputs]\nfailing_after = '1s'"
    daemon = daemons(f"{broker.start().setting}{alertmanager}")
    receiver.judge = lambda alerts: 400 if alerts else 200
    daemon.start().lose_a_worker()
    set_aside = daemon.alert("message_set_aside")
    receiver.judge = lambda _alerts: 503
    daemon.lose_a_worker("team_later")
    failing = daemon.alert("output_failing")
    ours = {set_aside["id"], failing["id"]}

    def listed(*options):
        return {item["id"] for item in json.loads(daemon.command("alerts", "--json", *options).stdout)}

    until(lambda: ours <= listed())
    until(lambda: ours <= listed("--fleet"))
    daemon.command("ack", *ours)
    assert not ours & listed()
    daemon.stop()
    assert ours <= listed("--all")
    assert json.loads(daemon.command("replay", "--json").stdout)["removed"] == []
