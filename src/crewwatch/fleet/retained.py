"""What one host's retained topics should hold now."""

import hashlib
import re
import time

import msgspec

from crewwatch import __version__
from crewwatch.config.model import Mqtt
from crewwatch.core.alerting.marks import Marks, silence_view
from crewwatch.core.alerting.messages import HostSummary, Message, RunView
from crewwatch.core.model.facts import RANK
from crewwatch.delivery.base import Present
from crewwatch.fleet.control import for_broker
from crewwatch.fleet.topics import TopicKind, retained_kind

_RUNS_EVERY = 5.0
_SUMMARY = "summary"
_SENSORS: dict[str, dict[str, object]] = {
    "live_runs": {"name": "Live runs", "state_class": "measurement", "icon": "mdi:robot"},
    "active_alerts": {"name": "Active alerts", "state_class": "measurement", "icon": "mdi:alert"},
    # The monetary class allows no state class that resets each day.
    "cost_today": {"name": "Cost today", "device_class": "monetary", "unit_of_measurement": "USD"},
}


class RetainedState:
    def __init__(self, settings: Mqtt, host: str) -> None:
        self._host = host
        self._base = f"{settings.prefix}/{host}"
        self._min_rank = RANK[settings.min_severity]
        self._discovery: dict[str, bytes] = {}
        if settings.home_assistant:
            self._discovery = _home_assistant_discovery(settings.home_assistant_prefix, self._base, host)
        self._runs: dict[str, bytes] = {}
        self._runs_due_t = 0.0
        self._alerts: list[Message] = []
        self._alert_payloads: dict[str, bytes] = {}

    def refresh(self) -> None:
        """Look at the runs next time, however lately that was done."""
        self._runs_due_t = 0.0

    def wanted(self, live: Present, recent: list[Message]) -> dict[str, bytes]:
        """Payloads by topic. Alerts come first, since a subscriber may be waiting for them."""
        marks = live.marks()
        wall = time.time()
        firing = [marks.mark(alert, wall) for alert in self._loud_enough(live.firing())]
        # Only an alert's last message counts: a finding may have escalated since it was acknowledged.
        newest = {alert.id: alert for alert in recent}
        self._update_alerts(firing + [marks.mark(alert, wall) for alert in newest.values()])
        if time.monotonic() >= self._runs_due_t:
            self._update_runs(live.run_views())
        wanted = self._alert_payloads | self.silences(marks) | self._runs
        wanted |= {f"{self._base}/{TopicKind.USAGE}/{day}": payload for day, payload in live.usage_by_day().items()}
        wanted |= {f"{self._base}/{TopicKind.JOBS}/{level}": payload for level, payload in live.job_views().items()}
        if self._discovery:
            summary = HostSummary(
                live_runs=len(self._runs),
                active_alerts=sum(alert.needs_attention for alert in firing),
                cost_today=round(live.cost_today(), 2),
            )
            wanted |= self._discovery
            wanted[f"{self._base}/{_SUMMARY}"] = msgspec.json.encode(summary)
        return wanted

    def silences(self, marks: Marks) -> dict[str, bytes]:
        """Payloads by topic. The file may have been edited by hand, so an id may be unsafe in a topic."""
        return {
            f"{self._base}/{TopicKind.SILENCES}/{silence.id}": msgspec.json.encode(for_broker(silence_view(silence)))
            for silence in marks.in_force(time.time())
            if silence.host in {None, self._host} and re.fullmatch(r"[\w-]{4,64}", silence.id, re.ASCII)
        }

    def _loud_enough(self, alerts: list[Message]) -> list[Message]:
        return [alert for alert in alerts if RANK[alert.severity] >= self._min_rank]

    def _update_alerts(self, alerts: list[Message]) -> None:
        # This runs each second, and comparing costs far less than encoding.
        if alerts != self._alerts:
            self._alerts = alerts
            self._alert_payloads = {
                f"{self._base}/{retained_kind(alert)}/{alert.id}": msgspec.json.encode(alert) for alert in alerts
            }

    def _update_runs(self, runs: list[RunView]) -> None:
        # While there is nothing to publish, keep looking, so that the first run shows at once.
        if runs or self._runs:
            self._runs_due_t = time.monotonic() + _RUNS_EVERY
        self._runs = {}
        for run in runs:
            self._runs[self._run_topic(run)] = msgspec.json.encode(run)

    def _run_topic(self, run: RunView) -> str:
        """Ends with the run's name. A name that is unsafe in a topic, or taken, also gets a hash."""
        safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", run.run)[:128]
        topic = f"{self._base}/{TopicKind.RUNS}/{safe_name}"
        if safe_name == run.run and topic not in self._runs:
            return topic
        digest = hashlib.sha256(f"{run.root} {run.run}".encode()).hexdigest()
        return f"{topic}-{digest[:8]}"


def _home_assistant_discovery(prefix: str, base: str, host: str) -> dict[str, bytes]:
    """One device for the host: the retained configuration of each of its entities, by topic."""
    node = "crewwatch_" + re.sub(r"[^A-Za-z0-9_-]", "_", host)
    shared = {
        "device": {
            "identifiers": [node],
            "name": f"crewwatch {host}",
            "model": "crewwatch",
            "sw_version": __version__,
        },
        "origin": {"name": "crewwatch", "sw_version": __version__},
    }
    online: dict[str, object] = {
        "name": "Online",
        "device_class": "connectivity",
        "state_topic": f"{base}/status",
        "payload_on": "online",
        "payload_off": "offline",
    }
    entities: dict[tuple[str, str], dict[str, object]] = {("binary_sensor", "online"): online}
    for key, sensor in _SENSORS.items():
        entities["sensor", key] = sensor | {
            "state_topic": f"{base}/{_SUMMARY}",
            "value_template": f"{{{{ value_json.{key} }}}}",
            "availability_topic": f"{base}/status",
        }
    return {
        f"{prefix}/{platform}/{node}/{key}/config": msgspec.json.encode(
            {**entity, **shared, "unique_id": f"{node}_{key}"}
        )
        for (platform, key), entity in entities.items()
    }
