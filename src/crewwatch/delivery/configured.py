"""The outputs that the settings turn on. Only those are imported."""

import hashlib

from crewwatch.config import Settings
from crewwatch.core.errors import UsageError
from crewwatch.delivery.base import Output

_OLDEST_APPRISE = (2, 4)


def relays(settings: Settings) -> list[Output]:
    """All but the log and MQTT, which a daemon and a subscriber each set up in their own way. Raises UsageError."""
    outputs = []
    if settings.notify.urls:
        outputs += _notifiers(settings)
    if settings.alertmanager.url or settings.alertmanager.urls:
        outputs += _alertmanagers(settings)
    if settings.alert_file.path:
        from crewwatch.delivery.outputs.jsonl import AlertFileOutput

        outputs.append(AlertFileOutput(settings.alert_file.path, settings.alert_file.min_severity))
    if settings.hook.command:
        from crewwatch.delivery.outputs.hook import HookOutput

        outputs.append(HookOutput(settings.hook))
    if settings.heartbeat.url:
        from crewwatch.delivery.outputs.heartbeat import HeartbeatOutput

        outputs.append(HeartbeatOutput(settings.heartbeat.url, settings.heartbeat))
    return outputs


def _notifiers(settings: Settings) -> list[Output]:
    missing = UsageError(
        "notify.urls needs Apprise 2.4 or later. In your clone of crewwatch, run: pip install '.[notify]'"
    )
    try:
        from crewwatch.delivery.outputs.notify.output import NotifyOutput
        from crewwatch.delivery.outputs.notify.targets import targets
    except ImportError:
        raise missing from None
    from importlib import metadata

    # An upgrade without the extra leaves the old Apprise in place.
    if tuple(map(int, metadata.version("apprise").split(".")[:2])) < _OLDEST_APPRISE:
        raise missing
    return [NotifyOutput(target, settings.notify) for target in targets(settings.notify.urls)]


def _alertmanagers(settings: Settings) -> list[Output]:
    from crewwatch.delivery.outputs.alertmanager import AlertmanagerOutput

    section = settings.alertmanager
    # A URL may hold a password, so its queue is known by a hash.
    names = {url: f"alertmanager-{hashlib.sha256(url.encode()).hexdigest()[:6]}" for url in section.urls}
    if section.url:
        names[section.url] = "alertmanager"
    return [AlertmanagerOutput(name, url, section) for url, name in names.items()]
