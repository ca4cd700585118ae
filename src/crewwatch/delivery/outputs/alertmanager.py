"""Pushing alerts to Alertmanager's v2 API."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from crewwatch.config.model import Alertmanager
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.redaction import excerpt
from crewwatch.core.units import epoch, iso
from crewwatch.delivery.base import FINDING_LASTS, OutputError, finding_ends
from crewwatch.delivery.outputs.http import PERHAPS_THE_MESSAGE, Endpoint
from crewwatch.delivery.sending import BatchOutput, BatchRefusedError

_API = "/api/v2/alerts"
_REPEATS_UNTIL_EXPIRY = 4


class AlertmanagerOutput(BatchOutput):
    """One server. Each member of a cluster is sent every alert, as Alertmanager requires."""

    needs_recent = True
    leaves_host = True
    batch_size = 100
    settings: Alertmanager

    def __init__(self, name: str, url: str, settings: Alertmanager) -> None:
        self.name = name
        self.settings = settings
        self.min_severity = settings.min_severity
        # Alertmanager keeps alerts only in memory.
        self.repeat = settings.repeat
        self._endpoint = Endpoint("Alertmanager", url.removesuffix(_API) + _API)

    async def send(self, batch: Sequence[Message]) -> None:
        wall = time.time()
        # Only the newest message of each alert: Alertmanager may merge those of one request in any order.
        newest = {message.key: message for message in batch}
        alerts = [alert for message in newest.values() for alert in self._alerts(message, wall)]
        answer = await self._endpoint.request("POST", msgspec.json.encode(alerts))
        if answer.accepted:
            return
        problem = f"{self._endpoint.description} answered HTTP {answer.status}"
        if answer.status in PERHAPS_THE_MESSAGE:
            raise BatchRefusedError(f"{problem}: {excerpt(answer.body)}" if answer.body else problem)
        # The body is a proxy's page, which says nothing more.
        raise OutputError(problem)

    def stand_ins(self, refused: Sequence[Message]) -> list[Message]:
        return []

    def _alerts(self, message: Message, wall: float) -> Iterator[dict[str, Any]]:
        if message.state == "resolved":
            ends = wall
        elif message.kind == "condition":
            ends = wall + _REPEATS_UNTIL_EXPIRY * self.settings.repeat
        elif message.reminder:
            ends = max(finding_ends(message), wall + self.settings.repeat)
        else:
            # From now, so that a finding which waited out a long outage still pages.
            ends = wall + FINDING_LASTS
        yield _alert(message, message.severity, wall, ends)
        if message.revision > 1:
            # Labels are an alert's identity there, so an escalation must end the alert of the lower severity.
            for severity, rank in RANK.items():
                if RANK[self.settings.min_severity] <= rank < RANK[message.severity]:
                    yield _alert(message, severity, wall, ends=wall)


def _alert(message: Message, severity: Severity, wall: float, ends: float) -> dict[str, Any]:
    labels = {
        **message.labels,
        "alertname": message.rule,
        "severity": severity,
        "host": message.host,
        "alert_id": message.id,
        "service": "crewwatch",
        "source": message.source,
        "project": message.project,
        "agent_job": message.job,
        "run": message.run,
        "task": message.task,
    }
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {"summary": message.summary, "description": message.hint},
        # Another host's clock may be ahead, and Alertmanager refuses an alert that ends before it starts.
        "startsAt": iso(min(epoch(message.started_at) or wall, wall)),
        "endsAt": iso(ends),
    }
