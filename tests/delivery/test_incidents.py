"""PagerDuty, Opsgenie and Jira through the real Apprise, with their addresses pointed at a server of ours."""

import apprise
import pytest
from apprise.plugins import jira, opsgenie, pagerduty
from msgspec.structs import replace

from crewwatch.core.alerting.messages import resolved
from tests.support.receiver import alert

STALL = alert(id="a", kind="condition", rule="stalled", severity="medium")
WORSE = replace(STALL, severity="high", revision=2)
NOTE = alert(id="b", severity="low")


@pytest.fixture
def tell(with_outputs, receiver, monkeypatch):
    """Each call is a new start of the outputs."""
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *_, **__: None)
    for regions in (pagerduty.PAGERDUTY_API_LOOKUP, opsgenie.OPSGENIE_API_LOOKUP, jira.JIRA_API_LOOKUP):
        monkeypatch.setitem(regions, "us", f"http://{receiver.address}/alerts")
    receiver.answer = '{"requestId": "1"}'

    def run(url, *messages):
        async def story(outputs):
            outputs.announce(*messages)
            await outputs.drained()

        with_outputs(f"[notify]\ngroup_wait = 0\nmin_severity = 'low'\nurls = ['{url}']", story)

    return run


@pytest.mark.parametrize("url", ["pagerduty://key@token", "pagerduty://key@token?action=map"])
def test_pagerduty_gets_one_incident_for_each_alert_and_its_end(tell, receiver, url):
    tell(url, STALL, NOTE, WORSE)
    tell(url, replace(WORSE, reminder=1), resolved(WORSE, 0))
    assert [(event["event_action"], event["dedup_key"]) for event in receiver.accepted] == [
        ("trigger", "crewwatch-devbox-a"),
        ("trigger", "crewwatch-devbox-b"),
        ("trigger", "crewwatch-devbox-a"),
        ("resolve", "crewwatch-devbox-a"),
    ]
    assert [event["payload"]["severity"] for event in receiver.accepted[:3]] == ["warning", "info", "critical"]


@pytest.mark.parametrize("url", ["opsgenie://key/#ops/#dev", "jira://key/#ops/#dev"])
def test_opsgenie_gets_one_incident_for_each_alert_and_its_end(tell, receiver, url):
    tell(url, STALL, NOTE, WORSE)
    tell(url, replace(WORSE, reminder=1), resolved(WORSE, 0))
    sent = zip(receiver.requests, receiver.accepted, strict=True)
    assert [(request.command, request.path, body.get("alias"), body.get("priority")) for request, body in sent] == [
        ("POST", "/alerts", "crewwatch-devbox-a", "P3"),
        ("POST", "/alerts", "crewwatch-devbox-b", "P5"),
        ("POST", "/alerts", "crewwatch-devbox-a", "P2"),
        ("PUT", "/alerts/crewwatch-devbox-a/priority?identifierType=alias", None, "P2"),
        ("POST", "/alerts/crewwatch-devbox-a/close?identifierType=alias", None, None),
    ]
    assert {responder["name"] for responder in receiver.accepted[0]["responders"]} == {"ops", "dev"}


def test_a_url_with_a_key_of_its_own_keeps_it(tell, receiver):
    tell("pagerduty://key@token?dedup=agents", STALL, NOTE)
    assert [event["dedup_key"] for event in receiver.accepted] == ["agents"]
