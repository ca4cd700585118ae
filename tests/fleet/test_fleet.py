"""Many hosts, one broker."""

import json
import re
import signal
import time

import jsonschema
import msgspec
import pytest
from jinja2 import Template

from crewwatch.core.alerting.messages import JobView, RunView, TaskView, notice
from crewwatch.core.units import iso
from crewwatch.fleet.news import outage
from crewwatch.fleet.subscriber_store import SubscriberReport
from tests.support.crew import started
from tests.support.programs import REPOSITORY, until

SOON_OFFLINE = "[rules.host_offline]\nafter = '0.5s'\n"


@pytest.fixture
def subscriber(subscribers, broker):
    return subscribers("", "--mqtt", broker.url)


def storm(daemon):
    run = started(daemon.root)
    run.start("build")
    run.api_error("build", 3)
    return run


def validate(kind, value):
    schema = json.loads((REPOSITORY / "docs/messages.schema.json").read_text())
    jsonschema.validate(value, {"$defs": schema["$defs"], "$ref": f"#/$defs/{kind}"})


def alert(number, host="devbox", severity="high"):
    return msgspec.json.encode(notice("test", severity, host, f"Alert {number} \x1b[2J[red]", "None.", 1.8e9 + number))


def test_three_daemons_and_one_is_killed(daemons, broker, subscribers, cli):
    client = broker.start().listen()
    subscriber = subscribers(f"{broker.setting}{SOON_OFFLINE}").start()
    hosts = {name: daemons(broker.setting, name).start() for name in ("one", "three", "two")}
    for name, daemon in hosts.items():
        storm(daemon)
        subscriber.alert("api_error_storm", host=name)
    until(lambda: len(broker.retained("+/+/runs/+")) == len(broker.retained("+/+/active/+")) == 3)
    hosts["two"].stop(signal.SIGKILL)
    assert subscriber.alert("host_offline", host="two")["severity"] == "high"
    until(lambda: broker.retained("+/@all/subscribers/+"))

    fleet = cli("status", "--fleet", "--mqtt", broker.url, "--json").json
    shown = [(host["host"], host["stale"], len(host["runs"]), len(host["alerts"])) for host in fleet["hosts"]]
    assert shown == [("one", False, 1, 1), ("three", False, 1, 1), ("two", True, 1, 2)]
    text = cli("top", "--fleet", "--mqtt", broker.url).out
    assert "3 hosts, 1 offline" in text
    assert re.search(r"two +offline, stale", text)

    hosts["two"].start()
    subscriber.alert("host_offline", state="resolved")
    assert len(subscriber.alerts(rule="api_error_storm")) == 3
    assert subscriber.stop() == 0

    validate("FleetStatus", fleet)
    validate("Status", hosts["one"].json("status"))
    for kind, topic in (("Message", "+/+/alerts/#"), ("Message", "+/+/active/+"), ("RunView", "+/+/runs/+")):
        validate(kind, json.loads(client.on(topic)[0].payload))
    validate("SubscriberReport", json.loads(client.on("+/@all/subscribers/+")[0].payload))
    with pytest.raises(jsonschema.ValidationError):
        validate("Message", subscriber.alerts()[0] | {"severity": "loud"})


def test_repeats_and_rubbish_are_dropped_and_the_topic_names_the_host(broker, subscriber):
    client = broker.start().listen("nothing")
    subscriber.argv += ["--min-severity", "medium"]
    subscriber.start()
    for payload in (alert(1), alert(1), b"{", b"[" * 9999, alert(2, severity="low"), alert(3, host="another")):
        client.publish("crewwatch/devbox/alerts/high/test", payload)
    until(lambda: len(subscriber.alerts()) > 1)
    assert [(item["summary"][:7], item["host"]) for item in subscriber.alerts()] == [
        ("Alert 1", "devbox"),
        ("Alert 3", "devbox"),
    ]
    subscriber.event("message_skipped")


def test_a_named_session_hears_what_came_while_it_was_away(broker, subscriber):
    client = broker.start().listen("nothing")
    subscriber.argv += ["--session", "pager"]
    subscriber.start().stop()
    client.publish("crewwatch/devbox/active/heard-before", alert(0), retain=True)
    client.publish("crewwatch/devbox/alerts/high/test", alert(1))
    subscriber.start()
    client.publish("crewwatch/devbox/alerts/high/test", alert(2))
    until(lambda: len(subscriber.alerts()) > 1)
    assert [item["summary"][:7] for item in subscriber.alerts()] == ["Alert 1", "Alert 2"]


def test_a_broker_that_restarts_is_one_page_about_the_broker(daemons, broker, subscriber, monkeypatch):
    monkeypatch.setenv("CREWWATCH_MQTT_TIMEOUT", "1s")
    daemons(broker.start().setting).start()
    subscriber.start()
    until(lambda: broker.retained())
    # A clean shutdown publishes every client's will.
    broker.process.terminate()
    broker.process.wait()
    assert subscriber.alert("broker_offline")["severity"] == "high"
    broker.start()
    subscriber.alert("broker_offline", state="resolved")
    assert subscriber.alerts(rule="host_offline") == []


def test_500_hosts_with_those_in_trouble_first(broker, cli):
    client = broker.start().listen("nothing")
    tasks = [TaskView(id=f"task{number}", status="running", queue="running", phase="model") for number in range(5)]
    for number in range(500):
        base = f"crewwatch/host{number:03}"
        client.publish(f"{base}/status", b"offline" if number == 321 else b"online", retain=True)
        for name in ("team_a", "team_b"):
            view = RunView(source="pi-crew", root="/srv", run=name, status="running", tasks=tasks)
            client.publish(f"{base}/runs/{name}", msgspec.json.encode(view), retain=True)
    client.publish("crewwatch/host456/active/1", alert(1), retain=True)
    screen = cli("status", "--fleet", "--mqtt", broker.url).out.splitlines()[:24]
    assert screen[0] == "500 hosts, 1 offline, 1,000 runs, 1 alert"
    assert "host456: Alert 1 [red]" in screen[2]
    assert [line.split()[0] for line in screen[5:8]] == ["host456", "host321", "host000"]


def test_a_finding_is_in_the_fleet_view_until_it_is_acknowledged(daemons, broker, cli):
    def listed(*words):
        return cli(*words, "--mqtt", broker.url)

    daemon = daemons(broker.start().setting).start()
    short_id = daemon.lose_a_worker()["id"][:6]
    until(lambda: broker.retained("+/+/findings/+"))
    assert re.search(rf"{short_id} .* high +worker_died: shop \(pi-crew\) on devbox", listed("status").out)
    assert short_id not in listed("status", "--since", "0s").out
    cli("ack", short_id, *daemon.options)
    until(lambda: not broker.retained("+/+/findings/+"))
    assert short_id not in listed("status").out
    everything = listed("status", "--all", "--since", "7d")
    assert re.search(rf"{short_id} .* acked ", everything.out)
    assert "no finished runs" in everything.err
    assert "only the last 24h" in everything.err


def test_host_offline_is_listed_acknowledged_and_silenced_like_any_alert(broker, subscribers, cli, tmp_path):
    def listed(*words):
        return {each["host"]: each for each in cli("alerts", "--json", *words).json}

    here = ["--state-dir", tmp_path / "state"]
    fleet = ["--mqtt", broker.url]
    client = broker.start().listen("+/@all/subscribers/+")
    subscriber = subscribers(f"{broker.setting}accept_control = true\n{SOON_OFFLINE}", *here).start()
    silence = cli("silence", "--host", "planned", "--for", "1h", "--json", *here).json
    for host in ("planned", "gone"):
        client.publish(f"crewwatch/{host}/status", b"offline", retain=True)
    page = subscriber.alert("host_offline", host="gone")
    until(lambda: client.received)
    assert [each["id"] for where in (here, fleet) for each in listed(*where).values()] == [page["id"]] * 2
    assert listed("--all", *here)["planned"]["muted_by"] == f"silence:{silence['id']}"
    assert "gone is offline" in cli("status", *here).out
    assert "gone is offline" in cli("show", page["id"][:6], *here).out

    assert "Acknowledged 1 alert" in cli("ack", page["id"][:6], *fleet).out
    assert listed(*fleet) == {}
    until(lambda: not listed(*here))

    cli("silence", "--remove", silence["id"], *here)
    subscriber.alert("host_offline", host="planned")
    assert list(listed(*here)) == ["planned"]
    subscriber.stop(signal.SIGKILL)
    subscriber.start()
    for host in ("planned", "gone"):
        client.publish(f"crewwatch/{host}/status", b"", retain=True)
    until(lambda: client.received[-1].payload.count(b'"resolved"') == 2)
    assert cli("status", "--all", "--json", *fleet).json["hosts"] == []
    assert [each["state"] for each in listed("--all", *here).values()] == ["resolved"] * 2


def test_the_view_takes_only_current_reports_and_none_from_a_hosts_own_topics(broker, cli):
    def report(topic, rule, host, age=0):
        alerts = [outage(rule, "high", host, "Trouble", "None.", time.time())]
        made = SubscriberReport(host="pager", at=iso(time.time() - age), alerts=alerts)
        client.publish(f"crewwatch/{topic}", msgspec.json.encode(made), retain=True)

    client = broker.start().listen("nothing")
    report("@all/subscribers/one", "host_offline", "forgotten")
    report("@all/subscribers/two", "output_failing", "pager")
    report("@all/subscribers/stopped", "host_offline", "stale", age=1000)
    report("web1/subscribers/posing", "host_offline", "web2")
    fleet = cli("status", "--mqtt", broker.url, "--json").json
    shown = [(host["host"], host["online"], host["alerts"][0]["rule"]) for host in fleet["hosts"]]
    assert shown == [("forgotten", False, "host_offline"), ("pager", True, "output_failing")]


def test_a_broker_that_hangs_up_on_a_subscribers_report_costs_it_one_connection(broker, subscribers):
    client = broker.start().listen("nothing")
    gate = broker.gate()
    gate.denies = lambda topic, _size: "/subscribers/" in topic
    subscriber = subscribers(gate.setting + SOON_OFFLINE).start()
    for host in ("one", "two"):
        client.publish(f"crewwatch/{host}/status", b"offline", retain=True)
        subscriber.alert("host_offline", host=host)
        until(lambda: len(subscriber.events("ready")) > 1)
    client.publish("crewwatch/devbox/alerts/high/test", alert(1))
    subscriber.alert("test")
    assert gate.hang_ups == 1


def retain_hosts(client, count):
    view = msgspec.json.encode(RunView(source="pi-crew", root="/srv", run="team", status="running"))
    for number in range(count):
        client.publish(f"crewwatch/host{number}/status", b"online", retain=True)
        client.publish(f"crewwatch/host{number}/runs/team", view, retain=True)


def test_a_low_condition_is_printed_only_with_all(broker, cli):
    client = broker.start().listen("nothing")
    retain_hosts(client, 1)
    alert = outage("proc_zombie", "low", "host0", "A process has ended", "None.", time.time())
    client.publish(f"crewwatch/host0/active/{alert.id}", msgspec.json.encode(alert), retain=True)
    assert "proc_zombie" not in cli("status", "--mqtt", broker.url).out
    assert "proc_zombie" in cli("status", "--all", "--mqtt", broker.url).out


def test_the_view_says_when_the_broker_replays_nothing_to_wildcards(broker, cli):
    retain_hosts(broker.start().listen("nothing"), 1)
    gate = broker.gate()
    gate.withholds = lambda topic, subscribe: topic.encode() not in subscribe
    screen = cli("status", "--fleet", "--mqtt", gate.url).out
    assert "This view may be incomplete: the broker sent no retained messages" in screen


def test_a_large_replay_that_is_cut_short_is_asked_for_again_and_the_view_says_so(broker, cli):
    retain_hosts(broker.start().listen("nothing"), 60)
    gate = broker.gate()
    gate.withholds = lambda topic, subscribe: b"crewwatch/+" in subscribe and re.search(r"host5\d/runs", topic)
    fleet = cli("status", "--fleet", "--mqtt", gate.url, "--json").json
    assert [len(host["runs"]) for host in fleet["hosts"]] == [1] * 60
    assert "left out 10 retained messages" in fleet["incomplete"]
    validate("FleetStatus", fleet)


def test_the_view_says_when_a_topic_is_missing_or_unreadable_or_the_replay_does_not_end(broker, cli, monkeypatch):
    def incomplete():
        return cli("status", "--fleet", "--mqtt", broker.url, "--json").json["incomplete"]

    client = broker.start().listen("nothing")
    retain_hosts(client, 1)
    assert incomplete() is None
    client.publish("crewwatch/host0/active/1", b"{", retain=True)
    assert incomplete() == "1 topic could not be read, such as crewwatch/host0/active/1"
    client.publish("crewwatch/host0/status", b"", retain=True)
    assert incomplete() == "the broker sent no status for 1 host"
    monkeypatch.setattr("crewwatch.fleet.mirror._LONGEST_GATHER", 0.1)
    assert "took too long" in incomplete()


def test_an_offline_hosts_jobs_are_listed_with_a_warning(broker, cli):
    client = broker.start().listen("nothing")
    client.publish("crewwatch/host0/status", b"offline", retain=True)
    client.publish("crewwatch/host0/jobs/1", msgspec.json.encode(JobView(job="nightly", runs=2)), retain=True)
    result = cli("jobs", "--mqtt", broker.url, "--json")
    assert [(job["host"], job["job"], job["runs"]) for job in result.json["jobs"]] == [("host0", "nightly", 2)]
    assert "the jobs of host0 are as last published" in result.err


def test_an_unreachable_broker_is_an_error_not_an_empty_fleet(broker, cli):
    for command in ("status", "usage", "jobs"):
        assert "The fleet cannot be read" in cli(command, "--fleet", "--mqtt", broker.url, expect=2).err
        assert "No broker is set" in cli(command, "--fleet", expect=2).err


def test_the_manuals_acl_lets_each_host_write_only_its_own_topics(daemons, broker):
    (acl,) = re.findall(r"```acl\n(.*?)```", (REPOSITORY / "docs/fleet.md").read_text(), re.DOTALL)
    broker.start(broker.logins(one="secret", oncall="secret") + broker.acl(acl))
    client = broker.listen(login=("oncall", "secret"))
    settings = f"{broker.setting}username = 'one'\npassword = 'secret'"
    honest = daemons(settings, "one").start()
    impostor = daemons(settings, "two").start()
    storm(impostor)
    impostor.alert("api_error_storm")
    impostor.event("output_down")
    storm(honest)
    assert [item["host"] for item in client.alerts(1)] == ["one"]
    assert "came back" in honest.command("doctor", "--send-test").stdout
    assert client.on("crewwatch/two/#") == []


def test_home_assistant_gets_one_device_for_the_host(daemons, broker):
    daemon = daemons(f"{broker.start().setting}home_assistant = true", "dev.box").start()
    storm(daemon).reply("docs", tokens=100_000)
    summary = {"live_runs": 1, "active_alerts": 1, "cost_today": 0.5}
    until(lambda: json.loads(broker.retained().get("crewwatch/dev.box/summary", "{}")) == summary, broker.retained)
    retained = broker.retained()
    states = {}
    for topic, payload in broker.retained("homeassistant/#").items():
        assert re.fullmatch(r"homeassistant/(binary_)?sensor/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config", topic)
        entity = json.loads(payload)
        assert entity["device"]["identifiers"] == ["crewwatch_dev_box"]
        state = retained[entity["state_topic"]].decode()
        if "value_template" in entity:
            assert retained[entity["availability_topic"]] == b"online"
            state = Template(entity["value_template"]).render(value_json=json.loads(state))
        states[entity["unique_id"].removeprefix("crewwatch_dev_box_")] = state
    assert states == {"online": "online", "live_runs": "1", "active_alerts": "1", "cost_today": "0.5"}
    validate("HostSummary", summary)
