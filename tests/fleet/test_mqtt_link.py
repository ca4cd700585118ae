"""The MQTT output in this process, against mosquitto and a gate that refuses as other brokers do."""

import asyncio
import contextlib
import inspect
import json
import socket
import ssl
import struct
import time

import aiomqtt
import pytest
import structlog
import uvloop
from msgspec.structs import replace

from crewwatch.config import values
from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.messages import RunView, notice
from crewwatch.core.units import iso
from crewwatch.delivery.base import OutputError, Present
from crewwatch.delivery.outbox import Outbox
from crewwatch.fleet import output
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.link import Link, LostError, Publication
from crewwatch.fleet.output import MqttOutput
from tests.support.broker import certificate
from tests.support.programs import free_port, listening, until


class Host:
    """What a daemon gives its MQTT output."""

    def __init__(self, url, **settings):
        self.output = MqttOutput(Mqtt(url=values.broker(url), **settings), "devbox", "test")
        self.outbox = Outbox(100, {}, lambda *_: None)
        self.outbox.use(["mqtt"])
        self.outbox.recent_severity = "low"
        self.queue = self.outbox.queues["mqtt"]
        self.runs = []
        self.present = Present(recent=self.outbox.recent, run_views=lambda: self.runs)

    def announce(self, rule, summary, **changes):
        message = replace(notice(rule, "high", "devbox", summary, "None.", time.time()), **changes)
        self.outbox.stage(message)
        self.outbox.release()
        return message

    def add_runs(self, count):
        self.runs = [RunView(source="pi-crew", root="/srv", run=f"r{n}", status="running") for n in range(count)]

    def play(self, story):
        """Serve while the story runs on a thread. An error of the output fails the test."""

        async def main():
            serving = asyncio.create_task(self.output.serve(self.queue, self.present))
            try:
                await asyncio.to_thread(story)
            finally:
                serving.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await serving

        uvloop.run(main())


def summaries(client, count):
    return [alert["summary"] for alert in client.alerts(count)]


@pytest.mark.parametrize("explains", [False, True], ids=["silently", "as HiveMQ does"])
def test_a_broker_that_hangs_up_on_a_denied_topic_loses_no_page_and_blocks_no_other(broker, explains):
    client = broker.start().listen()
    gate = broker.gate()
    gate.explains = explains
    gate.denies = lambda topic, _size: topic.endswith("/denied")
    host = Host(gate.url)
    host.add_runs(1)
    for rule, summary in (("denied", "a"), ("denied", "b"), ("allowed", "c")):
        host.announce(rule, summary)

    def story():
        assert summaries(client, 1) == ["c"]
        until(lambda: gate.hang_ups > 4 and client.on("+/+/runs/+"))
        view = host.queue.view()
        assert (view.waiting, view.dropped) == (2, 0)
        assert "Check its ACL" in view.error
        gate.denies = lambda _topic, _size: False
        assert summaries(client, 3) == ["c", "a", "b"]
        until(lambda: host.queue.view().error is None)

    host.play(story)


def test_many_denied_topics_do_not_starve_one_that_is_allowed(broker):
    """Retrying them all takes longer than their pause, so there is always one to retry."""
    client = broker.start().listen()
    gate = broker.gate()
    gate.denies = lambda topic, _size: "/alerts/medium/" in topic
    host = Host(gate.url)
    for number in range(5):
        last = host.announce(f"rule{number}", "denied", severity="medium")
    host.announce(last.rule, "its escalation", id=last.id, revision=2)
    host.add_runs(1)
    host.play(lambda: until(lambda: client.on("+/+/runs/+")))
    assert summaries(client, 1) == ["its escalation"]


def test_a_denied_kind_of_retained_topic_costs_few_connections_and_blocks_no_other(broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.denies = lambda topic, _size: "/findings/" in topic
    host = Host(gate.url)
    host.add_runs(30)
    for number in range(30):
        host.announce("test", f"{number:02}")

    def story():
        until(lambda: len({message.topic for message in client.on("+/+/runs/+")}) == 30)
        assert gate.hang_ups < 15
        assert len(client.alerts()) == 30
        gate.denies = lambda _topic, _size: False
        until(lambda: len(broker.retained("+/+/findings/+")) == 30)

    host.play(story)


def test_a_message_that_a_silent_broker_finds_too_large_is_set_aside_once_a_smaller_one_passes(broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.refuses_version_5 = True
    gate.denies = lambda topic, size: size > 1000 and "/alerts/" in topic
    host = Host(gate.url)
    host.announce("test", "x" * 1000)
    host.announce("test", "small")

    def story():
        assert summaries(client, 1) == ["small"]
        until(lambda: host.queue.view().dropped == 1 and host.queue.view().error is None)
        assert host.queue.view().waiting == 0

    host.play(story)


def test_a_broker_that_hangs_up_on_our_subscription_still_gets_pages(broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.hangs_up_on_subscribe = True
    host = Host(gate.url)

    def story():
        until(lambda: gate.hang_ups and len(client.on("+/+/status")) == 3)
        assert (gate.hang_ups, client.on("+/+/status")[-1].payload) == (1, b"online")
        assert summaries(client, 1) == ["a"]

    host.announce("test", "a")
    host.play(story)


def test_retained_state_is_published_many_at_a_time_and_within_the_brokers_limit(broker, monkeypatch):
    broker.start("allow_anonymous true\nmax_inflight_messages 7")
    host = Host(broker.url)
    host.add_runs(400)
    in_flight = []
    answered = Link._on_publish

    def count(link, *details):
        in_flight.append(len(link._answers))
        answered(link, *details)

    monkeypatch.setattr(Link, "_on_publish", count)
    host.play(lambda: until(lambda: len(in_flight) > 400))
    assert max(in_flight) == 7
    assert len(broker.retained("+/+/runs/+")) == 400


def test_findings_are_retained_for_a_day_and_online_is_repeated(broker, monkeypatch):
    monkeypatch.setattr(output, "REPEAT_ONLINE", 1)
    client = broker.start().listen()
    host = Host(broker.url)
    fresh = host.announce("test", "fresh")
    host.announce("test", "about to age out", at=iso(time.time() - 86400 + 1))

    def story():
        until(lambda: len(client.on("+/+/status")) > 1)
        until(lambda: list(broker.retained("+/+/findings/+")) == [f"crewwatch/devbox/findings/{fresh.id}"])

    host.play(story)
    assert host.outbox.recent() == [fresh]


@pytest.mark.parametrize("lack", ["retain_available false", "max_qos 0", "retain_available false\nmax_qos 0"])
def test_a_broker_with_no_retained_messages_or_no_qos_1_gets_pages_and_the_will(broker, lack):
    client = broker.start(f"allow_anonymous true\n{lack}").listen()
    host = Host(broker.url)
    host.announce("test", "a")
    host.play(lambda: until(lambda: host.queue.view().sent and client.on("+/+/findings/+")))
    assert (summaries(client, 1), host.queue.view().error) == (["a"], None)
    assert bool(broker.retained()) == ("retain" not in lack)

    connect(broker.url, login=output.daemon_login(Mqtt(), "crashes", "test"))
    assert until(lambda: client.on("+/crashes/status"))[0].payload == b"offline"


def test_an_old_broker_that_hangs_up_on_a_retained_will_gets_pages(broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.refuses_version_5 = True
    gate.hangs_up_on_login = lambda retains_will: retains_will
    host = Host(gate.url)
    host.announce("test", "a")
    host.play(lambda: client.alerts(1))
    assert not broker.retained()

    gate.hangs_up_on_login = lambda _: True
    with pytest.raises(OutputError, match="allows a will on crewwatch/devbox/status"):
        connect(gate.url, login=output.daemon_login(Mqtt(), "devbox", "test"))


def test_one_hang_up_does_not_cost_an_old_broker_its_retained_topics(broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.refuses_version_5 = True
    gate.hangs_up_on_login = lambda _: len(gate.connects) == 2
    Host(gate.url).play(lambda: until(lambda: client.on("+/+/status")))
    assert broker.retained()


def test_a_second_daemon_with_the_hosts_name_is_warned_of(broker, monkeypatch):
    monkeypatch.setattr(output, "REPEAT_ONLINE", 0)
    client = broker.start().listen()
    online = Publication("crewwatch/devbox/status", b"online", user_properties=(("daemon", "other"),))

    async def say_online():
        async with Connector(Mqtt(url=values.broker(broker.url))).connect(Login("other")) as link:
            await link.send(online)

    def story():
        until(lambda: len(client.on("+/+/status")) > 1)
        assert logged == []
        asyncio.run(say_online())
        until(lambda: logged)

    with structlog.testing.capture_logs() as logged:
        Host(broker.url).play(story)
    assert [entry["event"] for entry in logged] == ["host_name_in_use"]


def test_at_qos_0_a_page_waits_until_the_broker_is_known_to_have_it(broker):
    client = broker.start("allow_anonymous true\nmax_qos 0").listen()
    gate = broker.gate()
    gate.denies = lambda topic, _size: "/alerts/" in topic and not gate.hang_ups
    host = Host(gate.url)
    host.announce("test", "a")
    host.play(lambda: client.alerts(1))
    assert gate.hang_ups == 1


def test_with_nothing_retained_firing_conditions_are_repeated(broker, monkeypatch):
    monkeypatch.setattr(output, "REPEAT_ONLINE", 0)
    client = broker.start("allow_anonymous true\nretain_available false").listen()
    host = Host(broker.url)
    firing = host.announce("test", "lasts", kind="condition")
    host.present = Present(firing=lambda: [firing], recent=host.outbox.recent)
    host.announce("test", "happened")
    host.play(lambda: until(lambda: len(client.on("+/+/active/+")) > 1))
    assert len(client.on("+/+/findings/+")) == 1


WELCOME = b"\x20\x03\x00\x00\x00"


def with_scripted_broker(answer, action):
    """Connect to a server that sends `answer`. The action gets the link, and the server's end of the connection."""

    async def main():
        loop = asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as server:

            def accept():
                end, _ = server.accept()
                end.recv(1000)
                if answer:
                    end.sendall(answer)
                else:
                    end.close()
                return end

            accepted = loop.run_in_executor(None, accept)
            url = values.broker(f"mqtt://127.0.0.1:{server.getsockname()[1]}")
            try:
                async with asyncio.timeout(20), Connector(Mqtt(url=url, timeout=100)).connect(Login("test")) as link:
                    await action(link, await accepted)
            finally:
                (await accepted).close()

    uvloop.run(main())


@pytest.mark.parametrize("publishing", [False, True])
def test_a_reset_in_mid_burst_is_noticed_at_once_and_the_burst_is_read(publishing):
    received = []

    async def reset_behind_a_burst(link, end):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.sendall(b"\x30\x05\x00\x01t\x00x" * 50)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        end.close()
        if publishing:
            await link.send(Publication("t", b"x"))
        async for message in link.messages:
            received.append(message.payload)  # noqa: PERF401 - the loop ends with an error

    with pytest.raises(LostError):
        with_scripted_broker(WELCOME, reset_behind_a_burst)
    assert received == ([] if publishing else [b"x"] * 50)


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"", "cannot connect to .*: it hung up"),
        (b"\x20\x03\x00\x89\x00", "refused the connection: server busy"),
        (b"\x20\x03\x00\x9a\x00", "refused the connection: retain not supported"),
        (b"\x20\x03\x00\x86\x00", "refused the login: bad user name or password"),
    ],
)
def test_a_refused_connection_names_its_cause_at_once(answer, error):
    with pytest.raises(OutputError, match=error):
        with_scripted_broker(answer, None)


def tls_listener(folder, ca):
    cert, key = certificate(folder, "server", ca)
    return f"cafile {ca[0]}\ncertfile {cert}\nkeyfile {key}\n"


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_websockets(broker, tmp_path, scheme):
    port = free_port()
    listener = f"listener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\n"
    settings = {}
    if scheme == "wss":
        ca = certificate(tmp_path, "ca")
        listener += tls_listener(tmp_path, ca)
        settings["ca_file"] = str(ca[0])
    client = broker.start(f"allow_anonymous true\n{listener}").listen()
    until(lambda: listening(port))
    host = Host(f"{scheme}://127.0.0.1:{port}/mqtt", **settings)
    host.add_runs(50)
    host.announce("test", "x" * 70_000)
    host.play(lambda: until(lambda: len(client.on("+/+/runs/+")) == 50))
    assert len(json.loads(client.on("+/+/alerts/#")[0].payload)["summary"]) == 70_000
    until(lambda: client.on("+/+/status")[-1].payload == b"offline")


@pytest.mark.parametrize(
    ("url", "shown", "path"),
    [
        ("ws://broker.example", "ws://broker.example:80/mqtt", "/mqtt"),
        ("wss://me:pw@broker.example/ws?token=abc", "wss://broker.example:443/ws", "/ws?token=abc"),
        ("mqtts://broker.example", "mqtts://broker.example:8883", None),
    ],
)
def test_broker_urls_are_shown_without_their_secrets(url, shown, path):
    parsed = values.broker(url)
    assert (str(parsed), parsed.websocket_path) == (shown, path)


def connect(url, action=lambda link: asyncio.sleep(0), login=None, **settings):
    async def main():
        async with Connector(Mqtt(url=values.broker(url), **settings)).connect(login or Login("test")) as link:
            return await action(link)

    return uvloop.run(main())


def test_a_ca_that_strict_checking_rejects_gets_an_error_that_says_how_to_fix_it(broker, tmp_path, monkeypatch):
    create = ssl.create_default_context

    def as_from_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    url = broker.url.replace("mqtt://", "mqtts://")
    careless = certificate(tmp_path, "careless", key_usage=False)
    broker.start("allow_anonymous true\n" + tls_listener(tmp_path, careless))
    with pytest.raises(OutputError, match=r"key usage.*Python 3\.13.*-addext keyUsage=critical,keyCertSign"):
        connect(url, ca_file=str(careless[0]))
    mended = certificate(tmp_path, "mended")
    with pytest.raises(OutputError, match="certificate verify failed") as unknown_ca:
        connect(url, ca_file=str(mended[0]))
    assert "3.13" not in str(unknown_ca.value)
    broker.stop()
    broker.start("allow_anonymous true\n" + tls_listener(tmp_path, mended))
    connect(url, ca_file=str(mended[0]))


def test_the_brokers_shorter_keep_alive_is_obeyed(broker):
    broker.start("allow_anonymous true\nmax_keepalive 10")

    async def keepalive(link):
        return link._client.keepalive

    assert connect(broker.url, keepalive) == 10


def test_the_brokers_packet_limit_is_kept_to_the_byte(broker):
    broker.start("allow_anonymous true\nmax_packet_size 300")

    async def try_sizes(link):
        return [await link.send(Publication("t", b"x" * size)) for size in (292, 291)]

    refused, accepted = connect(broker.url, try_sizes)
    assert (refused.too_large, accepted) == (True, None)


def test_a_cancellation_that_comes_with_the_brokers_answer_is_not_swallowed(broker):
    async def cancel_on_answer(link):
        subscribing = asyncio.create_task(link.listen("topic"))
        answered = link._client.on_subscribe

        def answer_and_cancel(*details):
            answered(*details)
            subscribing.cancel()

        link._client.on_subscribe = answer_and_cancel
        await asyncio.wait([subscribing])
        return subscribing.cancelled()

    assert connect(broker.start().url, cancel_on_answer)


def test_the_private_names_of_aiomqtt_and_paho_that_we_use(broker):
    for name in (
        "_on_connect",
        "_on_disconnect",
        "_on_message",
        "_on_publish",
        "_on_socket_register_write",
        "_wait_for",
    ):
        ours = inspect.signature(getattr(Link, name))
        theirs = inspect.signature(getattr(aiomqtt.Client, name))
        assert list(ours.parameters) == list(theirs.parameters)

    async def inspect_link(link):
        assert (link._client.on_connect, link._client.on_publish) == (link._on_connect, link._on_publish)
        assert isinstance(link._disconnected, asyncio.Future)
        own_socket = link._client.socket()
        link._client._sock_close()
        return own_socket.fileno()

    assert connect(broker.start().url, inspect_link) == -1
