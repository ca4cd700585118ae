"""The outputs that the settings turn on. Only those are imported."""

import hashlib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from crewwatch.config import Settings
from crewwatch.core.errors import UsageError
from crewwatch.delivery.base import Sink

_OLDEST_APPRISE = (2, 4)


class Output(NamedTuple):
    sink: Sink
    settings: object  # a reload restarts the sink only if these changed
    keeps_recent: bool = False  # see `Feed.recent`
    leaves_host: bool = False  # whether it takes alerts to a person who is elsewhere
    pages_people: bool = False  # whether it takes reminders


def configured(settings: Settings, folder: str) -> list[Output]:
    """The daemon's outputs, but for its log. `folder` is its state folder. Raises UsageError."""
    outputs = relays(settings)
    if settings.mqtt.url:
        from crewwatch.fleet.output import MqttOutput
        from crewwatch.fleet.requests import RequestHandler

        host = settings.watch.host
        handler = RequestHandler(Path(folder), host, "daemon") if settings.mqtt.accept_control else None
        sink = MqttOutput(settings.mqtt, host, folder, handler)
        outputs.append(Output(sink, (settings.mqtt, host), keeps_recent=True, leaves_host=True, pages_people=True))
    return outputs


def relays(settings: Settings) -> list[Output]:
    """The outputs that a central subscriber can feed as well as a daemon. Raises UsageError."""
    outputs = []
    if settings.notify.urls:
        outputs += _notifiers(settings)
    if settings.alertmanager.url or settings.alertmanager.urls:
        outputs += _alertmanagers(settings)
    if settings.alert_file.path:
        from crewwatch.delivery.outputs.jsonl import JsonLines

        file = JsonLines(settings.alert_file.path, settings.alert_file.min_severity)
        outputs.append(Output(file, settings.alert_file))
    if settings.hook.command:
        from crewwatch.delivery.outputs.hook import Hook

        outputs.append(Output(Hook(settings.hook), settings.hook))
    if settings.heartbeat.url:
        from crewwatch.delivery.outputs.heartbeat import Heartbeat

        outputs.append(Output(Heartbeat(settings.heartbeat.url, settings.heartbeat), settings.heartbeat))
    return outputs


def _notifiers(settings: Settings) -> list[Output]:
    missing = UsageError(
        "notify.urls needs Apprise 2.4 or later. In your clone of crewwatch, run: pip install '.[notify]'"
    )
    try:
        from crewwatch.delivery.outputs.notify.sink import Notifier
        from crewwatch.delivery.outputs.notify.targets import targets
    except ImportError:
        raise missing from None
    # An upgrade without the extra leaves the old Apprise in place.
    if tuple(map(int, metadata.version("apprise").split(".")[:2])) < _OLDEST_APPRISE:
        raise missing
    notify = settings.notify
    return [
        Output(Notifier(target, notify), notify, leaves_host=True, pages_people=True) for target in targets(notify.urls)
    ]


def _alertmanagers(settings: Settings) -> list[Output]:
    from crewwatch.delivery.outputs.alertmanager import Alertmanager

    section = settings.alertmanager
    # A URL may hold a password, so its queue is known by a hash.
    names = {url: f"alertmanager-{hashlib.sha256(url.encode()).hexdigest()[:6]}" for url in section.urls}
    if section.url:
        names[section.url] = "alertmanager"
    return [
        Output(Alertmanager(name, url, section), section, keeps_recent=True, leaves_host=True)
        for url, name in names.items()
    ]
