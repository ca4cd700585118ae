"""A night on call: two real daemons, a subscriber, mosquitto with the manual's ACL, and a phone."""

import json
import re
import signal
import time

from tests.support.programs import REPOSITORY, until

RUNBOOK = "https://wiki.example/agents"


def pages(phone, words):
    return [page for page in list(phone.accepted) if words in page["title"] + page["message"]]


def test_a_page_a_reminder_an_ack_from_afar_and_a_planned_reboot(tmp_path, daemons, subscribers, broker, receiver, cli):
    (acl,) = re.findall(r"```acl\n(.*?)```", (REPOSITORY / "docs/fleet.md").read_text(), re.DOTALL)
    broker.start(broker.logins(web1="secret", web2="secret", oncall="secret", subscriber="secret") + broker.acl(acl))

    def login(user):
        return f"{broker.setting}username = '{user}'\npassword = 'secret'\naccept_control = true\n"

    def on_call(*words, expect=0):
        return cli(*words, "--fleet", "--config", tmp_path / "oncall.toml", expect=expect)

    (tmp_path / "oncall.toml").write_text(login("oncall"))
    subscriber = subscribers(
        f"{login('subscriber')}{receiver.setting}group_wait = 0\ninterval = 0\n[rules.host_offline]\nafter = '1s'\n"
    ).start()
    web1 = daemons(f"{login('web1')}[notify]\nrepeat = '1s'\n[labels]\nrunbook = '{RUNBOOK}'\n", "web1").start()
    web2 = daemons(f"{login('web2')}[notify]\nrepeat = '1s'\n", "web2").start()

    # The page stands alone.
    alert = web1.lose_a_worker()
    short_id = alert["id"][:6]
    page = until(lambda: pages(receiver, short_id))[0]
    assert page["title"].startswith("web1: worker_died in shop")
    for part in ("shop (pi-crew)", "SIGKILL", "→ ", f"`crewwatch show {short_id}`", f"runbook: {RUNBOOK}"):
        assert part in page["message"]

    # A reminder reaches the phone, and is no new alert.
    until(lambda: pages(receiver, "(reminder "))
    assert len(web1.alerts(rule="worker_died")) == len(subscriber.alerts(rule="worker_died")) == 1
    assert [(each["host"], each["id"]) for each in on_call("alerts", "--json").json] == [("web1", alert["id"])]
    assert "team_after" in cli("show", short_id, *web1.options).out

    # Acknowledged from another machine, it leaves every list, also after a restart.
    assert "Acknowledged 1 alert" in on_call("ack", short_id).out
    assert on_call("alerts", "--json").json == []
    assert on_call("alerts", "--all", "--rule", "worker_died", "--json").json[0]["acked_at"]
    assert cli("alerts", "--json", *web1.options).json == []

    # The planned reboot pages nobody, though the subscriber restarts in the middle of it.
    said = on_call("silence", "--host", "web1", "--rule", "host_offline", "--for", "10m").out
    assert "Done by web1" in said
    reminders_so_far = len(pages(receiver, short_id))
    assert web1.stop() == 0
    subscriber.stop()
    subscriber.start()
    subscriber.event("alert_silenced", host="web1")
    web1.start()

    # By the time that the other host has paged and reminded twice, web1 would have done so too.
    other_id = web2.lose_a_worker()["id"][:6]
    until(lambda: len(pages(receiver, other_id)) >= 3)
    assert len(pages(receiver, short_id)) == reminders_so_far
    assert cli("alerts", "--json", *web1.options).json == []
    assert pages(receiver, "host_offline") == []

    # The ACL keeps one host from speaking to another.
    intruder = broker.listen("crewwatch/web2/none", login=("web2", "secret"))
    watcher = broker.listen("crewwatch/+/control", login=("subscriber", "secret"))
    for host in ("web1", "@all", "web2"):
        intruder.publish(f"crewwatch/{host}/control", json.dumps({"at": time.time()}))
    assert [message.topic for message in until(lambda: watcher.received)] == ["crewwatch/web2/control"]

    # A host that goes away unplanned still pages, and that page can be acknowledged too.
    web2.stop(signal.SIGKILL)
    offline = subscriber.alert("host_offline", host="web2")
    until(lambda: pages(receiver, "web2 is offline"))
    assert on_call("ack", offline["id"][:6], "--json").json[0]["rule"] == "host_offline"
