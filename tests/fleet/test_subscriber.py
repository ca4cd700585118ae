"""The real subscriber, through restarts of itself and of the broker."""

import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from crewwatch.core.alerting.messages import notice
from crewwatch.core.errors import UsageError
from crewwatch.fleet.subscriber_store import SubscriberState, SubscriberStore
from crewwatch.system import folders
from tests.support.crew import started
from tests.support.faults import flip_in_schema
from tests.support.programs import REPOSITORY, SCRIPT, program, until
from tests.support.systemd import booted

SOON_OFFLINE = "[rules.host_offline]\nafter = '0.5s'\n"
UNIT = "crewwatch-subscriber.service"


def page(summary, **changes):
    return msgspec.json.encode(replace(notice("test", "high", "devbox", summary, "None.", time.time()), **changes))


def summaries(subscriber):
    return [alert["summary"] for alert in subscriber.alerts(rule="test")]


def test_a_page_that_waits_for_an_output_survives_a_kill_and_goes_out_once(broker, subscribers, tmp_path):
    client = broker.start().listen("nothing")
    output = tmp_path / "alerts.jsonl"
    subscriber = subscribers(f"{broker.setting}[alert_file]\npath = '{output}'").start()
    output.unlink(missing_ok=True)
    output.mkdir()
    client.publish("crewwatch/devbox/alerts/high/test", page("waiting"))
    subscriber.event("output_down")
    subscriber.stop(signal.SIGKILL)
    client.publish("crewwatch/devbox/alerts/high/test", page("while away"))
    output.rmdir()
    subscriber.start().alert("test", summary="while away")
    assert subscriber.stop() == 0
    lines = output.read_text().splitlines()
    assert [msgspec.json.decode(line)["summary"] for line in lines] == ["waiting", "while away"]


def test_a_broker_that_forgets_loses_nothing_when_the_host_reconnects_first(daemons, broker, subscribers):
    client = broker.start().listen("nothing")
    daemon = daemons(broker.setting).start()
    settings = broker.setting.replace("2s", "1s") + SOON_OFFLINE
    subscriber = subscribers(settings, "--session", "on/call", "--state-dir", daemon.state).start()
    client.publish("crewwatch/doomed/status", b"online", retain=True)
    daemon.lose_a_worker("team_heard")
    subscriber.alert("worker_died")
    subscriber.stop()
    broker.stop()

    daemon.lose_a_worker("team_missed")
    run = started(daemon.root)
    for task in ("ends", "lasts"):
        run.start(task)
        run.api_error(task, 3)
        daemon.alert("api_error_storm", task=task)
    run.reply("ends")
    daemon.alert("api_error_storm", state="resolved")
    broker.start()
    until(lambda: daemon.output("mqtt").waiting == 0)
    subscriber.start()

    assert subscriber.alert("host_offline", host="doomed")["severity"] == "high"
    heard = [(alert["id"], alert["revision"], alert["state"]) for alert in subscriber.alerts(host="devbox")]
    assert sorted(heard) == sorted((alert["id"], alert["revision"], alert["state"]) for alert in daemon.alerts())


def test_a_broker_that_replays_nothing_to_wildcards_is_asked_for_each_host_by_name(broker, subscribers):
    client = broker.start().listen("nothing")
    gate = broker.gate()
    gate.withholds = lambda topic, subscribe: topic.encode() not in subscribe
    client.publish("crewwatch/devbox/status", b"offline", retain=True)
    subscriber = subscribers(gate.setting.replace("2s", "100s") + SOON_OFFLINE, "--session", "oncall").start()
    client.publish("crewwatch/devbox/status", b"online", retain=True)
    client.publish("crewwatch/devbox/alerts/high/test", page("behind the status"))
    subscriber.alert("test")
    subscriber.stop()
    client.publish("crewwatch/devbox/status", b"offline", retain=True)
    # An unheard host would take five minutes, with this timeout.
    assert subscriber.start().alert("host_offline")["severity"] == "high"


def test_retained_findings_are_asked_for_host_by_host_since_a_broker_cuts_a_large_replay(broker, subscribers):
    client = broker.start().listen("nothing")
    gate = broker.gate()
    offered = []
    gate.withholds = lambda topic, subscribe: offered.append((topic, b"/+/" in subscribe))
    subscriber = subscribers(gate.setting).start()
    subscriber.stop()
    for host in ("one", "two"):
        client.publish(f"crewwatch/{host}/status", b"online", retain=True)
        client.publish(f"crewwatch/{host}/findings/1", page(host, id="1"), retain=True)
    subscriber.start()
    until(lambda: sorted(summaries(subscriber)) == ["one", "two"])
    assert [to_wildcard for topic, to_wildcard in offered if "/findings/" in topic] == [False, False]


def test_malformed_and_huge_messages_harm_nothing_else(broker, subscribers):
    client = broker.start().listen("nothing")
    subscriber = subscribers(broker.setting).start()
    # More of each than the broker keeps in flight, in case one of them is never acknowledged.
    for payload in (b"\xff{", b"", page("huge", hint="x" * 1_100_000)):
        for _ in range(21):
            client.publish("crewwatch/other/alerts/high/test", payload)
    for topic in ("crewwatch//status", "crewwatch/other/alerts", "crewwatch/other/status"):
        client.publish(topic, b"[]")
    client.publish("crewwatch/devbox/alerts/high/test", page("good"))
    subscriber.alert("test")
    assert summaries(subscriber) == ["good"]
    assert [len(subscriber.events(name)) for name in ("message_skipped", "broker_down")] == [1, 0]


def test_without_a_session_name_it_prints_what_is_firing_but_relays_it_once(broker, subscribers, tmp_path):
    client = broker.start().listen("nothing")
    client.publish("crewwatch/devbox/status", b"online", retain=True)
    client.publish("crewwatch/devbox/active/1", page("firing", id="1", kind="condition"), retain=True)
    subscriber = subscribers(f"{broker.setting}[alert_file]\npath = 'alerts.jsonl'")
    for starts in (1, 2):
        subscriber.start()
        until(lambda: len(summaries(subscriber)) == starts)
        subscriber.stop()
    assert len((tmp_path / "alerts.jsonl").read_text().splitlines()) == 1


def test_sighup_applies_new_outputs_and_a_new_broker_and_bad_settings_change_nothing(
    broker, subscribers, tmp_path, cli
):
    def reload(settings, event):
        before = len(subscriber.events(event))
        (tmp_path / "subscriber0.toml").write_text(settings)
        subscriber.process.send_signal(signal.SIGHUP)
        until(lambda: len(subscriber.events(event)) > before, lambda: subscriber.lines)

    client = broker.start().listen("nothing")
    subscriber = subscribers(broker.setting).start()
    reload("[mqtt]\n", "reload_failed")
    assert "No broker is set" in cli("subscribe", "--check", "--config", tmp_path / "subscriber0.toml", expect=2).err
    output = tmp_path / "alerts.jsonl"
    reload(f"{broker.setting}[alert_file]\npath = '{output}'", "reloaded")
    client.publish("crewwatch/devbox/alerts/high/test", page("first"))
    until(lambda: output.exists() and "first" in output.read_text())
    assert len(subscriber.events("ready")) == 1

    reload(f"{broker.setting}prefix = 'other'", "ready")
    client.publish("other/devbox/alerts/high/test", page("second"))
    subscriber.alert("test", summary="second")
    assert "second" not in output.read_text()


def test_a_session_has_one_subscriber_and_a_second_with_no_name_works_from_memory(tmp_path):
    assert [SubscriberState(tmp_path, name).durable for name in (None, "default", None)] == [True, True, False]
    with pytest.raises(UsageError, match="Another subscriber is using the session default"):
        SubscriberState(tmp_path, "default")


def test_a_store_that_is_corrupt_is_moved_aside_and_one_that_is_newer_is_left(tmp_path):
    folder = tmp_path / "subscribers"
    folder.mkdir()
    (folder / "default.db").write_bytes(b"rubbish" * 1000)
    assert SubscriberState(tmp_path, None).durable
    assert [path.read_bytes() for path in folder.glob("default.db.corrupt-*")] == [b"rubbish" * 1000]
    sqlite3.connect(folder / "session-new.db").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(UsageError, match="from a newer crewwatch"):
        SubscriberState(tmp_path, "new")


def test_messages_that_wait_in_a_corrupt_store_are_kept(tmp_path):
    path = tmp_path / "subscribers/default.db"
    path.parent.mkdir()
    message = notice("output_failing", "high", "devbox", "It fails.", "Look.", 1.7e9)
    with closing(SubscriberStore(path)) as store:
        store.mirror("notify", 1, message)
        store.commit()
    flip_in_schema(path, b"TABLE hosts")
    assert SubscriberState(tmp_path, None).store.outbox("notify") == {1: message}
    assert list(path.parent.glob("default.db.corrupt-*"))


def test_changes_that_cannot_be_written_are_written_later(tmp_path):
    state = SubscriberState(tmp_path, None)
    other = sqlite3.connect(tmp_path / "subscribers/default.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    state.store.remember_host("devbox", None)
    state.commit()
    assert state.store.hosts() == {}
    other.close()
    state.commit()
    assert state.store.hosts() == {"devbox": None}


def test_a_subscribers_store_does_not_hide_the_system_daemon_from_commands(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SYSTEM_STATE", tmp_path)
    SubscriberState(folders.state_dir(), None).close()
    assert folders.state_dir(reading=True) == tmp_path


@pytest.mark.parametrize(("kind", "flags"), [("user", []), ("system", ["--system"])])
def test_install_writes_the_subscribers_unit(cli, tmp_path, kind, flags):
    printed = cli("install", "--subscriber", "--unit-dir", tmp_path, *flags).out
    assert "enable --now crewwatch-subscriber" in printed
    assert [path.name for path in tmp_path.glob("*.service")] == [UNIT]
    assert f"\nExecStart={SCRIPT} subscribe --session " in (tmp_path / UNIT).read_text()
    for folder in (tmp_path, REPOSITORY / "systemd" / kind):
        subprocess.run([program("systemd-analyze"), "verify", "--recursive-errors=no", folder / UNIT], check=True)


def test_the_system_unit_under_a_real_systemd(tmp_path):
    with booted(tmp_path / "machine") as machine:
        machine.run(SCRIPT, "install", "--system", "--subscriber")
        # The machine has no network, so the broker is out of reach.
        settings = "[mqtt]\nurl = 'mqtt://127.0.0.1'\ntimeout = '1s'\n"
        machine.run("sh", "-c", 'echo "$0" > /etc/crewwatch/config.toml', settings)
        # The unit hides /tmp, where this checkout may be.
        show_tmp = "mkdir $0; printf '[Service]\\nBindReadOnlyPaths=/tmp\\n' > $0/test.conf"
        machine.run("sh", "-c", show_tmp, f"/etc/systemd/system/{UNIT}.d")
        machine.run("systemctl", "daemon-reload")
        machine.run("systemctl", "start", UNIT)
        until(lambda: machine.run("journalctl", "-q", "CREWWATCH_RULE=broker_offline"))
        machine.run("systemctl", "reload", UNIT)
        until(lambda: machine.run("journalctl", "-q", "CREWWATCH_EVENT=reloaded"))
        machine.run("systemctl", "stop", UNIT)
        assert machine.run("systemctl", "show", "--value", "-p", "Result", UNIT) == "success"
        assert ".db" in machine.run("ls", "/var/lib/crewwatch-subscriber/subscribers")
        assert "store_unusable" not in machine.run("journalctl")


def test_the_subscriber_reminds_for_a_host_until_that_host_says_it_is_acknowledged(broker, subscribers, receiver):
    def reminders(summary):
        return [sent for sent in list(receiver.accepted) if re.search(rf"reminder \d+\): {summary}", sent["message"])]

    client = broker.start().listen("nothing")
    settings = f"{broker.setting}{receiver.setting}group_wait = 0\ninterval = 0\nrepeat = '1s'\n"
    subscriber = subscribers(settings).start()
    client.publish("crewwatch/devbox/alerts/high/test", page("first", id="first"))
    until(lambda: reminders("first"))
    client.publish("crewwatch/devbox/acked/first", page("first", id="first", acked_at="2026-01-01T00:00:00.000Z"))
    client.publish("crewwatch/devbox/alerts/high/test", page("second", id="second"))
    until(lambda: reminders("second"))
    so_far = len(reminders("first"))
    subscriber.stop(signal.SIGKILL)
    subscriber.start()
    until(lambda: len(reminders("second")) > 2)
    assert len(reminders("first")) == so_far
