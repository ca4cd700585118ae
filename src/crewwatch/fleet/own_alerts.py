"""The alerts that a subscriber raises itself, such as `host_offline`. No host has them, so the subscriber reports them.

Its store holds the report for commands on its own machine, and a retained topic holds it for the fleet view.
"""

import asyncio
import time

import msgspec
import structlog
from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import Message
from crewwatch.core.units import iso
from crewwatch.delivery.base import RECENT_FOR
from crewwatch.fleet.link import Link, Publication
from crewwatch.fleet.subscriber_store import REPORT_LASTS, SubscriberReport, SubscriberStore

_RENEW_AFTER = REPORT_LASTS / 5
_MOST_PAST = 200
log = structlog.get_logger()


class OwnAlerts:
    def __init__(self, store: SubscriberStore, host: str) -> None:
        """`host` is the subscriber's own."""
        self._store = store
        self._host = host
        self._report = store.report() or SubscriberReport(host=host, at=iso(0))
        self._alerts = {alert.id: alert for alert in self._report.alerts}
        self._muted_by = dict(self._report.muted_by)
        self.has_changed = False
        self._renewed = asyncio.Event()
        self._may_publish_t = 0.0
        self._refusal: str | None = None

    def record(self, alert: Alert) -> None:
        message = alert.message
        self._alerts[message.id] = message
        if alert.muted_by:
            self._muted_by[message.id] = alert.muted_by
        else:
            self._muted_by.pop(message.id, None)
        self.has_changed = True

    def announced(self) -> list[Message]:
        return [alert for alert in self._report.alerts if alert.id not in self._report.muted_by]

    def refresh(self, marks: Marks, wall: float) -> None:
        """Write a new report if an alert or its marks have changed, or the last one is getting old."""
        self.has_changed = False
        self._forget_old(wall)
        alerts = [marks.mark(replace(alert, silenced_by=None), wall) for alert in self._alerts.values()]
        is_same = (alerts, self._muted_by) == (self._report.alerts, self._report.muted_by)
        if is_same and (not alerts or iso(wall - _RENEW_AFTER) < self._report.at <= iso(wall)):
            return
        self._report = SubscriberReport(host=self._host, at=iso(wall), alerts=alerts, muted_by=dict(self._muted_by))
        self._store.save_report(self._report)
        self._renewed.set()

    async def keep_publishing(self, link: Link, topic: str) -> None:
        while True:
            self._renewed.clear()
            await self.publish(link, topic)
            await self._renewed.wait()

    async def publish(self, link: Link, topic: str) -> None:
        """Raises MqttError."""
        if not self._report.alerts or time.monotonic() < self._may_publish_t:
            return
        payload = msgspec.json.encode(replace(self._report, alerts=self.announced(), muted_by={}))
        # Some brokers hang up on a message that they deny. The links that follow must carry pages, not repeat it.
        pause_until_t = time.monotonic() + _RENEW_AFTER / 2
        try:
            refusal = await link.send(Publication(topic, payload, retain=True, expires_in=int(REPORT_LASTS)))
        except BaseException:
            self._may_publish_t = pause_until_t
            raise
        if refusal:
            self._may_publish_t = pause_until_t
            if refusal.reason != self._refusal:
                effect = "the fleet view lacks this subscriber's alerts"
                log.warning("report_refused", reason=refusal.reason, effect=effect, fix=f"allow writing {topic}")
        self._refusal = refusal.reason if refusal else None

    def _forget_old(self, wall: float) -> None:
        past = [alert for alert in self._alerts.values() if alert.kind == "finding" or alert.state == "resolved"]
        too_old = iso(wall - RECENT_FOR)
        for rank, alert in enumerate(sorted(past, key=lambda alert: alert.at, reverse=True)):
            if rank >= _MOST_PAST or alert.at < too_old:
                del self._alerts[alert.id]
                self._muted_by.pop(alert.id, None)
