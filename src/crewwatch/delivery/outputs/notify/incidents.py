"""Services that keep an incident open until they are told that it has ended.

Apprise finds an incident by its title, which changes, or by ids that a restart forgets. Here the alert's id names it.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import requests
from apprise.plugins import jira, opsgenie

from crewwatch.core.alerting.messages import Message

# Given Apprise's service, the message, and a function that sends its text. Returns whether the service accepted it.
IncidentUpdate = Callable[[Any, Message, Callable[[], bool]], bool]


def incident_update(service: Any, options: dict[str, str]) -> IncidentUpdate | None:
    """None for any other service, and for a URL whose own `options` say how incidents are matched."""
    if options.get("dedup") or options.get("alias") or options.get("action", "map") != "map":
        return None
    updates = {"NotifyPagerDuty": _update_pagerduty, "NotifyOpsgenie": _update_opsgenie, "NotifyJira": _update_opsgenie}
    return updates.get(type(service).__name__)


def _incident_key(message: Message) -> str:
    return f"crewwatch-{message.host}-{message.id}"


def _update_pagerduty(service: Any, message: Message, send_text: Callable[[], bool]) -> bool:
    service.dedup = _incident_key(message)
    service.action = "resolve" if message.state == "resolved" else "trigger"
    return send_text()


def _update_opsgenie(service: Any, message: Message, send_text: Callable[[], bool]) -> bool:
    """Jira Service Management has the same API."""
    service.alias = _incident_key(message)
    if message.state == "resolved":
        return _change_by_alias(service, requests.post, "close", {"source": "crewwatch"})
    service.action = "new"
    # All responders go in one request: a second one with the same alias only raises the incident's count.
    service.batch_size = service.default_batch_size
    accepted = send_text()
    # Apprise would keep an entry in memory for each incident.
    service.store.clear()
    if accepted and message.revision > 1:
        # An open incident keeps its first priority. If this is refused, the page has still arrived.
        _change_by_alias(service, requests.put, "priority", {"priority": f"P{service.priority}"})
    return accepted


def _change_by_alias(service: Any, method: Callable[..., object], change: str, fields: dict[str, str]) -> bool:
    regions = jira.JIRA_API_LOOKUP if isinstance(service, jira.NotifyJira) else opsgenie.OPSGENIE_API_LOOKUP
    url = f"{regions[service.region_name]}/{quote(service.alias, safe='')}/{change}"
    accepted, _ = service._fetch(method, url, fields, {"identifierType": "alias"})
    return bool(accepted)
