"""The real daemon and a real mosquitto, in good times and bad."""

import json
import signal

import psutil
import pytest

from tests.support.broker import certificate
from tests.support.crew import started
from tests.support.programs import CREWWATCH, until

STATUS = "crewwatch/devbox/status"


def storm(run, task="build"):
    run.start(task)
    run.api_error(task, 3)


def present(broker):
    """What is retained, but for jobs and the days of usage, which outlast every run."""
    retained = broker.retained()
    return {topic: retained[topic] for topic in retained if "/usage/" not in topic and "/jobs/" not in topic}


def kill_workers(daemon, run, tasks):
    for task in tasks:
        run.complete_after_sigkill(task)
        daemon.alert("worker_died", task=task)


def test_an_append_reaches_a_subscriber_and_retained_state_follows(daemons, broker):
    client = broker.start().listen()
    daemon = daemons()
    daemon.argv += ["--mqtt", broker.url]
    storm(run := started(daemon.start().root))

    (alert,) = client.alerts(1)
    assert alert == daemon.alert("api_error_storm")
    assert [(m.topic, m.qos) for m in client.on("+/+/alerts/#")] == [
        ("crewwatch/devbox/alerts/medium/api_error_storm", 1)
    ]
    active = f"crewwatch/devbox/active/{alert['id']}"
    summary = f"crewwatch/devbox/runs/{run.name}"
    until(lambda: present(broker).keys() == {STATUS, active, summary}, broker.retained)
    retained = broker.retained()
    assert (retained[STATUS], json.loads(retained[active])) == (b"online", alert)
    assert json.loads(retained[summary])["status"] == "running"

    run.api_error("build", 5)
    client.alerts(2)
    run.reply("build")
    assert [(a["id"], a["revision"], a["state"]) for a in client.alerts(3)] == [
        (alert["id"], 1, "firing"),
        (alert["id"], 2, "firing"),
        (alert["id"], 3, "resolved"),
    ]
    assert client.on("+/+/alerts/#")[-1].topic == "crewwatch/devbox/alerts/high/api_error_storm"
    run.finish("build")
    run.set_status("completed")
    resolved = {f"crewwatch/devbox/resolved/{alert['id']}": client.on("+/+/alerts/#")[-1].payload}
    until(lambda: present(broker) == {STATUS: b"online", **resolved}, broker.retained)
    assert daemon.stop() == 0
    assert present(broker) == {STATUS: b"offline", **resolved}
    assert broker.retained("+/+/usage/+")


def test_the_will_and_nothing_stale_after_a_crash(daemons, broker):
    daemon = daemons(broker.start().setting).start()
    storm(run := started(daemon.root))
    until(lambda: broker.retained("+/+/active/+"))
    alert = daemon.alert("api_error_storm")
    daemon.stop(signal.SIGKILL)
    until(lambda: broker.retained()[STATUS] == b"offline")
    for topic in ("active/0123456789abcdef", "findings/0123456789abcdef", "runs/team_gone"):
        broker.listen().publish(f"crewwatch/devbox/{topic}", b"{}", retain=True)
    run.reply("build")
    daemon.start()
    left = {STATUS, f"crewwatch/devbox/runs/{run.name}", f"crewwatch/devbox/resolved/{alert['id']}"}
    until(lambda: present(broker).keys() == left, broker.retained)


def test_absent_at_start_then_the_outbox_drains_in_order_after_a_restart(daemons, broker):
    daemon = daemons(broker.setting).start()
    kill_workers(daemon, started(daemon.root), "cab")
    assert "refused" in daemon.event("output_down", output="mqtt")["reason"]
    assert (daemon.output("mqtt").waiting, daemon.output("mqtt").sent) == (3, 0)
    daemon.stop(signal.SIGKILL)
    client = broker.start().listen()
    daemon.start()
    assert [alert["task"] for alert in client.alerts(3)] == list("cab")
    until(lambda: daemon.output("mqtt").waiting == 0)


def test_killed_and_restarted_without_its_retained_messages(daemons, broker):
    daemon = daemons(broker.start().setting).start()
    run = started(daemon.root)
    storm(run, "goes-on")
    storm(run, "ends")
    until(lambda: len(broker.retained("+/+/active/+")) == 2)
    broker.stop()
    run.reply("ends")
    daemon.alert("api_error_storm", state="resolved")
    broker.start()
    until(lambda: daemon.output("mqtt").waiting == 0 and len(present(broker)) == 4, broker.retained)
    assert [json.loads(alert)["task"] for alert in broker.retained("+/+/resolved/+").values()] == ["ends"]
    assert [json.loads(alert)["task"] for alert in broker.retained("+/+/active/+").values()] == ["goes-on"]


def test_frozen_it_delays_no_log_and_leaks_no_socket(daemons, broker):
    client = broker.start().listen()
    daemon = daemons(broker.setting.replace("2s", "1s")).start()
    until(lambda: client.on(STATUS))
    broker.process.send_signal(signal.SIGSTOP)
    kill_workers(daemon, started(daemon.root), "abc")
    ports = set()

    def attempts():
        links = psutil.Process(daemon.process.pid).net_connections("tcp")
        assert len(links) <= 1
        ports.update(link.laddr.port for link in links)
        return len(ports) > 3

    until(attempts)
    assert daemon.output("mqtt").sent == 0
    broker.process.send_signal(signal.SIGCONT)
    until(lambda: list(dict.fromkeys(alert["task"] for alert in client.alerts())) == list("abc"))
    until(lambda: broker.retained()[STATUS] == b"online")


def test_a_wrong_password_is_logged_with_its_cause_and_never_itself(daemons, broker, tmp_path):
    client = broker.start(broker.logins(agents="right-horse")).listen(login=("agents", "right-horse"))
    (secret := tmp_path / "password").write_text("wrong-horse\n")
    daemon = daemons(f"{broker.setting}username = 'agents'\npassword_file = '{secret}'").start()
    kill_workers(daemon, started(daemon.root), "a")
    assert "refused the login: not authorized" in daemon.event("output_down")["reason"]
    doctor = daemon.command("doctor", expect=1)
    assert "refused the login" in doctor.stdout
    assert daemon.output("mqtt").sent == 0

    secret.write_bytes(b"\xef\xbb\xbfright-horse\r\n")
    assert client.alerts(1)[0]["task"] == "a"
    assert "horse" not in str(daemon.lines) + doctor.stdout + daemon.command("status").stdout


def test_a_publish_denied_by_acl_is_not_counted_as_sent(daemons, broker):
    broker.start("allow_anonymous true\n" + broker.acl("topic read #\n"))
    client = broker.listen()
    # The two alerts have different topics, each with its own pause. Short pauses would let them change places.
    daemon = daemons(broker.setting, command=CREWWATCH).start()
    kill_workers(daemon, started(daemon.root), "ab")
    assert "not authorized. Check its ACL" in daemon.event("output_down")["reason"]
    assert "refused the test" in daemon.command("doctor", "--send-test", expect=1).stdout
    assert (daemon.output("mqtt").sent, daemon.output("mqtt").waiting) == (0, 2)
    broker.acl("topic readwrite #\n")
    broker.process.send_signal(signal.SIGHUP)
    assert [alert["task"] for alert in client.alerts(2)] == ["a", "b"]


@pytest.mark.parametrize("limit", ["message_size_limit 950", "max_packet_size 1000"])
def test_an_oversized_message_is_dropped_and_blocks_nothing(daemons, broker, limit):
    client = broker.start(f"allow_anonymous true\n{limit}").listen()
    daemon = daemons(broker.setting).start()
    kill_workers(daemon, started(daemon.root, "team_" + "x" * 120), ["y" * 120])
    kill_workers(daemon, started(daemon.root), "a")
    assert "bytes" in daemon.event("message_dropped", rule="worker_died")["reason"]
    assert [alert["task"] for alert in client.alerts(1)] == ["a"]
    until(lambda: (daemon.output("mqtt").sent, daemon.output("mqtt").dropped) == (1, 1))


def test_a_full_outbox_drops_low_alerts_first(daemons, broker):
    daemon = daemons(f"{broker.setting}[store]\noutbox = 2").start()
    run = started(daemon.root)
    kill_workers(daemon, run, "a")
    for task in "xy":
        run.event("task.model_dropped", task)
        daemon.alert("run_problem", task=task)
    kill_workers(daemon, run, "b")
    daemon.event("outbox_full", output="mqtt")
    assert daemon.output("mqtt").dropped == 2
    daemon.stop()
    client = broker.start().listen()
    daemon.start()
    assert [alert["task"] for alert in client.alerts(2)] == ["a", "b"]


def test_tls_with_a_client_certificate(daemons, broker, tmp_path):
    ca, stranger = certificate(tmp_path, "ca"), certificate(tmp_path, "stranger")
    server, mine = certificate(tmp_path, "server", ca), certificate(tmp_path, "devbox", ca)
    tls = f"cafile {ca[0]}\ncertfile {server[0]}\nkeyfile {server[1]}\n"
    client = broker.start(f"{tls}require_certificate true\nuse_identity_as_username true").listen(tls=(ca[0], *mine))
    base = broker.setting.replace("mqtt://", "mqtts://")
    daemon = daemons(f"{base}ca_file = '{stranger[0]}'").start()
    kill_workers(daemon, started(daemon.root), "a")
    assert "certificate verify failed" in daemon.event("output_down")["reason"]

    daemon.configure(f"{base}ca_file = '{ca[0]}'")
    daemon.command("doctor", expect=1)
    daemon.configure(f"{base}ca_file = '{ca[0]}'\ncert_file = '{mine[0]}'\nkey_file = '{mine[1]}'")
    daemon.process.send_signal(signal.SIGHUP)
    assert client.alerts(1)[0]["task"] == "a"


def test_it_falls_back_to_mqtt_3_1_1(daemons, broker):
    client = broker.start().listen()
    gate = broker.gate()
    gate.refuses_version_5 = True
    daemon = daemons(gate.setting).start()
    kill_workers(daemon, started(daemon.root), "a")
    assert client.alerts(1)[0]["task"] == "a"
    assert b"MQTT\x04" in gate.connects[-1]


def test_findings_are_retained_again_after_both_the_daemon_and_the_broker_restart(daemons, broker):
    daemon = daemons(broker.start().setting).start()
    finding = daemon.lose_a_worker()
    topic = f"crewwatch/devbox/findings/{finding['id']}"
    until(lambda: topic in broker.retained())
    daemon.stop()
    broker.stop()
    broker.start()
    daemon.start()
    assert json.loads(until(lambda: broker.retained().get(topic))) == finding


def test_doctor_connects_as_the_daemon_does_and_leaves_its_status_alone(daemons, broker, cli):
    client = broker.start().listen(STATUS)
    gate = broker.gate()
    daemon = daemons(gate.setting)
    assert "accepts the connection" in cli("doctor", *daemon.options).out
    daemon.start()
    until(lambda: client.received)
    by_doctor, by_daemon = gate.connects
    assert by_doctor == by_daemon
    assert STATUS.encode() in by_doctor

    gate.denies = lambda topic, _size: "/alerts/" in topic
    assert "the test was not accepted" in cli("doctor", "--send-test", *daemon.options, expect=1).out
    client.synchronise()
    assert [message.payload for message in client.received] == [b"online"]
    assert gate.connects.count(by_daemon) == 2


@pytest.mark.parametrize(
    ("lack", "said"), [("retain_available false", "keeps no retained messages"), ("max_qos 0", "offers only QoS 0")]
)
def test_doctor_gets_a_test_through_a_limited_broker_and_names_the_limit(daemons, broker, cli, lack, said):
    broker.start(f"allow_anonymous true\n{lack}")
    printed = " ".join(cli("doctor", "--send-test", *daemons(broker.setting).options).out.split())
    assert "came back" in printed
    assert said in printed


def test_doctor_finds_a_broker_that_refuses_the_will(daemons, broker, cli):
    gate = broker.start().gate()
    gate.refuses_wills = True
    printed = cli("doctor", *daemons(gate.setting).options, expect=1).out
    assert "refused the login: not authorized" in printed
    assert f"allows a will on {STATUS}" in printed
