"""A request from the broker can acknowledge, or set a silence that expires. It does so once."""

import asyncio
import json
import re
import secrets
import signal
import time

import pytest
from msgspec.structs import replace

from crewwatch.core.model.facts import Silence
from crewwatch.core.units import iso
from crewwatch.fleet.control import read_request
from crewwatch.fleet.incoming import BadMessageError, Incoming
from crewwatch.fleet.requests import RequestHandler
from crewwatch.fleet.topics import TopicKind
from crewwatch.queries import respond
from crewwatch.store import marks
from tests.support.crew import started
from tests.support.programs import until
from tests.support.receiver import alert

DAY = 86400


def request(age=0, **fields):
    return json.dumps({"id": secrets.token_hex(8), "sent_at": iso(time.time() - age)} | fields).encode()


def silence(seconds=600, **fields):
    return {"id": "quiet", "until": iso(time.time() + seconds)} | fields


def read(payload, *, retained=False):
    return read_request(Incoming("devbox", TopicKind.CONTROL, "", payload, retained), time.time())


@pytest.fixture
def handle(tmp_path):
    """Each call is a new start, so only the files remember."""

    def run(payload, alerts=(), host="devbox"):
        return asyncio.run(RequestHandler(tmp_path, "devbox", "daemon").handle(read(payload), host, list(alerts)))

    return run


@pytest.fixture
def stored(tmp_path):
    return lambda: marks.read(tmp_path, time.time())


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["reboot"]},
        {"id": "../x"},
        {"sent_at": "soon"},
        {"age": 8 * DAY},
        {"age": -DAY},
        {"ack": [{"id": ""}]},
        {"ack": [{"id": "abcdef", "revision": 0}]},
        {"ack": [{"id": "abcdef"}] * 501},
        {"silence": {"id": "quiet"}},
        {"silence": silence(until="never")},
        {"silence": silence(id="a/#")},
        {"silence": silence(id="quiet\n")},
        {"silence": silence(run="")},
        {"silence": silence(comment="\x1b[2J")},
        {"silence": silence(comment="x" * 300)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_request_is_not_read(fields):
    with pytest.raises(BadMessageError):
        read(request(**fields))


def test_a_retained_request_is_not_read():
    with pytest.raises(BadMessageError, match="retained"):
        read(request(ack_all=True), retained=True)


def test_a_silence_that_was_removed_is_not_set_again_by_a_replay(handle, stored, tmp_path):
    payload = request(silence=silence())
    assert handle(payload).silence.host == "devbox"
    respond.end_silence(tmp_path, "quiet")
    assert handle(payload) is None
    assert handle(request(silence=silence())).silence is None
    assert stored().silences == []


def test_a_silence_can_be_ended_but_not_prolonged_or_widened(handle, stored):
    handle(request(silence=silence(rule="stalled")))
    before = stored().silences
    handle(request(silence=silence(DAY)))
    assert stored().silences == before
    handle(request(silence=silence(-1)))
    assert stored().silences == []


def test_silences_are_bounded(handle, stored, monkeypatch):
    monkeypatch.setattr("crewwatch.fleet.requests._MOST_SILENCES", 2)
    assert "a week at most" in handle(request(silence=silence(8 * DAY))).problem
    problems = [handle(request(silence=silence(id=f"quiet{number}"))).problem for number in range(3)]
    assert problems == [None, None, "it already has 2 silences from the broker"]
    assert len(stored().silences) == 2


def test_a_request_does_not_touch_a_local_silence_or_another_host(handle, stored, tmp_path):
    own = Silence("quiet", time.time() + 600)
    respond.set_silence(tmp_path, own)
    assert "remove it there" in handle(request(silence=silence(-1))).problem
    assert handle(request(silence=silence(id="other", host="web2"))).silence is None
    assert handle(request(ack_all=True), [alert(host="web2", at=iso(time.time() - 9))]).acked == []
    assert (stored().silences, stored().acks) == ([own], {})


def test_an_ack_covers_only_what_its_sender_could_have_seen(handle, stored):
    page = alert(at=iso(time.time() - 1000))
    escalated = replace(page, revision=2, at=iso(time.time()))
    assert handle(request(ack=[{"id": page.id, "revision": 99}]), [page]).acked == []
    assert handle(request(ack=[{"id": page.id, "revision": 1}]), [page, escalated]).acked == []
    assert handle(request(age=60, ack_all=True, ack=[{"id": page.id[:6]}]), [escalated]).acked == []
    assert handle(request(age=900, ack_all=True), [page]).acked == []
    assert stored().acks == {}
    assert [each.id for each in handle(request(ack=[{"id": page.id[:6]}]), [page]).acked] == [page.id]
    assert stored().mark(page, time.time()).acked_at
    assert not stored().mark(escalated, time.time()).acked_at


def test_a_daemon_obeys_only_when_told_to_and_never_a_retained_request(daemons, broker, cli, monkeypatch):
    monkeypatch.setattr("crewwatch.fleet.remote._PATIENCE", 0.5)
    client = broker.start().listen("nothing")
    client.publish("crewwatch/devbox/control", request(silence=silence()), retain=True)
    daemon = daemons(broker.setting).start()
    short_id = daemon.lose_a_worker()["id"][:6]
    until(lambda: broker.retained("+/+/findings/+"))
    assert "mqtt.accept_control" in cli("ack", short_id, "--mqtt", broker.url, expect=1).err
    assert "nobody took the silence" in cli("silence", "--for", "1h", "--mqtt", broker.url, expect=1).err

    daemon.configure(f"{broker.setting}accept_control = true")
    cli("reload", *daemon.options)
    assert "retained" in daemon.event("message_skipped")["reason"]
    assert cli("silence", "--list", *daemon.options).out == "No silences.\n"
    assert len(cli("alerts", "--json", *daemon.options).json) == 1

    monkeypatch.setattr("crewwatch.fleet.remote._PATIENCE", 15)
    fleet = ["--host", "devbox", "--mqtt", broker.url]
    made = cli("silence", "--for", "1h", "--project", "shop", "--json", *fleet).json
    assert cli("silence", "--list", "--json", *fleet).json == [made]
    assert "(silenced)" in cli("alerts", "--mqtt", broker.url).out
    cli("silence", "--remove", made["id"], *fleet)
    assert broker.retained("+/+/silences/+") == {}


def test_a_host_that_was_offline_gets_the_acks_and_silences_that_it_missed(daemons, broker, cli, monkeypatch):
    monkeypatch.setattr("crewwatch.fleet.remote._PATIENCE", 0.2)
    fleet = ["--mqtt", broker.url]
    daemon = daemons(f"{broker.start().setting}accept_control = true").start()
    finding = daemon.lose_a_worker()
    run = started(daemon.root)
    run.start("build")
    run.api_error("build", 3)
    condition = daemon.alert("api_error_storm")
    until(lambda: broker.retained("+/+/findings/+") and broker.retained("+/+/active/+"))
    daemon.stop(signal.SIGKILL)

    assert "when it is back" in cli("ack", finding["id"], condition["id"], *fleet, expect=1).err
    cli("silence", "--for", "1h", "--project", "other", *fleet, expect=1)
    withdrawn = cli("silence", "--for", "1h", "--host", "devbox", *fleet, expect=1).err
    cli("silence", "--remove", re.search(r"silence (\w+) yet", withdrawn)[1], *fleet, expect=1)
    # This takes the daemon's client id, and must leave its requests with the broker.
    assert "came back" in cli("doctor", "--send-test", *daemon.options).out

    daemon.start()
    until(lambda: len(daemon.events("request_obeyed")) == 4, lambda: daemon.lines)
    assert cli("alerts", "--json", *daemon.options).json == []
    assert [each["project"] for each in cli("silence", "--list", "--json", *daemon.options).json] == ["other"]
