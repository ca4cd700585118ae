"""Home Assistant's MQTT discovery: one device for each host."""

import re

import msgspec

from crewwatch import __version__

SUMMARY = "summary"
_SENSORS: dict[str, dict[str, object]] = {
    "live_runs": {"name": "Live runs", "state_class": "measurement", "icon": "mdi:robot"},
    "active_alerts": {"name": "Active alerts", "state_class": "measurement", "icon": "mdi:alert"},
    # The monetary class allows no state class that resets each day.
    "cost_today": {"name": "Cost today", "device_class": "monetary", "unit_of_measurement": "USD"},
}


def discovery(prefix: str, base: str, host: str) -> dict[str, bytes]:
    """The retained configuration of each entity, by topic."""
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
            "state_topic": f"{base}/{SUMMARY}",
            "value_template": f"{{{{ value_json.{key} }}}}",
            "availability_topic": f"{base}/status",
        }
    return {
        f"{prefix}/{platform}/{node}/{key}/config": msgspec.json.encode(
            {**entity, **shared, "unique_id": f"{node}_{key}"}
        )
        for (platform, key), entity in entities.items()
    }
