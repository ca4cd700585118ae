"""Pushing alerts to Alertmanager's v2 API."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from crewwatch.config.model import Alertmanager as Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.redaction import excerpt
from crewwatch.core.units import epoch, iso
from crewwatch.delivery.base import FINDING_LASTS, Feed, Live, SinkError, active_findings, finding_ends
from crewwatch.delivery.outputs.http import Endpoint, HttpAnswer

_API = "/api/v2/alerts"
_BATCH = 100
_REPEATS_UNTIL_EXPIRY = 4
# These may blame an alert, but a wrong URL gets them too: a TLS port answers 400 to plain HTTP.
_PERHAPS_A_BAD_ALERT = {400, 413, 422}


class Alertmanager:
    """One server. Each member of a cluster is sent every alert, as Alertmanager requires."""

    def __init__(self, name: str, url: str, settings: Settings) -> None:
        self.name = name
        self.min_severity = settings.min_severity
        self._endpoint = Endpoint("Alertmanager", url.removesuffix(_API) + _API)
        self._repeat = settings.repeat

    async def serve(self, feed: Feed, live: Live) -> None:
        repeat_t = 0.0
        while True:
            if feed.waiting:
                await self._send_waiting(feed)
                feed.report(None)
            elif time.monotonic() >= repeat_t:
                await self._send_active(feed, live)
                feed.report(None)
                repeat_t = time.monotonic() + self._repeat
            else:
                await feed.wait(repeat_t - time.monotonic())

    async def _send_waiting(self, feed: Feed) -> None:
        batch = dict(islice(feed.waiting.items(), _BATCH))
        # Only the newest message of each alert: Alertmanager may merge those of one request in any order.
        newest = {message.key: message for message in batch.values()}
        refused = await self._push(list(newest.values()), repeat=False)
        for number, message in batch.items():
            if reason := refused.get(message.key):
                feed.drop(number, reason)
            else:
                feed.sent(number)

    async def _send_active(self, feed: Feed, live: Live) -> None:
        """Alertmanager keeps alerts only in memory. With none active, the empty list still tests the connection."""
        active = [
            message
            for message in (*live.firing(), *active_findings(feed))
            if RANK[message.severity] >= RANK[self.min_severity]
        ]
        for start in range(0, max(len(active), 1), _BATCH):
            await self._push(active[start : start + _BATCH], repeat=True)

    async def _push(self, messages: list[Message], *, repeat: bool) -> dict[tuple[str, str], str]:
        """Returns why alerts can never be accepted, by host and id. Raises SinkError if the fault may not be theirs."""
        answer = await self._post(messages, repeat=repeat)
        if answer.accepted:
            return {}
        if answer.status not in _PERHAPS_A_BAD_ALERT or not (await self._post([], repeat=repeat)).accepted:
            raise SinkError(self._refusal(answer))
        if len(messages) > 1:
            middle = len(messages) // 2
            first_half = await self._push(messages[:middle], repeat=repeat)
            return first_half | await self._push(messages[middle:], repeat=repeat)
        # Once more, since the server may have been repaired just before it took the empty list.
        answer = await self._post(messages, repeat=repeat)
        if answer.accepted:
            return {}
        if answer.status not in _PERHAPS_A_BAD_ALERT:
            raise SinkError(self._refusal(answer))
        return {message.key: self._refusal(answer) for message in messages}

    async def _post(self, messages: list[Message], *, repeat: bool) -> HttpAnswer:
        wall = time.time()
        alerts = [alert for message in messages for alert in self._alerts(message, wall, repeat=repeat)]
        return await self._endpoint.request("POST", msgspec.json.encode(alerts))

    def _refusal(self, answer: HttpAnswer) -> str:
        refusal = f"{self._endpoint.description} answered HTTP {answer.status}"
        # For other statuses the body is a proxy's page, which says nothing more.
        if answer.body and answer.status in _PERHAPS_A_BAD_ALERT:
            return f"{refusal}: {excerpt(answer.body)}"
        return refusal

    def _alerts(self, message: Message, wall: float, *, repeat: bool) -> Iterator[dict[str, Any]]:
        if message.state == "resolved":
            ends = wall
        elif message.kind == "condition":
            ends = wall + _REPEATS_UNTIL_EXPIRY * self._repeat
        elif repeat:
            ends = max(finding_ends(message), wall + self._repeat)
        else:
            # From now, so that a finding which waited out a long outage still pages.
            ends = wall + FINDING_LASTS
        yield _alert(message, message.severity, wall, ends)
        if message.revision > 1:
            # Labels are an alert's identity there, so an escalation must end the alert of the lower severity.
            for severity, rank in RANK.items():
                if RANK[self.min_severity] <= rank < RANK[message.severity]:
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
