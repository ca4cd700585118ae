"""Stored history judged again under other settings, beside what was announced at the time."""

from pathlib import Path
from typing import NamedTuple

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.notices import NOTICES
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.errors import UsageError
from crewwatch.core.units import epoch, iso
from crewwatch.history.player import Player
from crewwatch.store.reading import stored

# The host's rules look back in time, so replay starts this long before its period. The daemon stores its
# silences and blind spots more often than this, so they are known too.
_LEAD_IN = 3600.0


class Difference(NamedTuple):
    before: Message
    after: Message


class Comparison(NamedTuple):
    alerts: list[Message]  # all that the replay announced
    added: list[Message]
    removed: list[Message]
    changed: list[Difference]
    unchanged: int

    @property
    def originally(self) -> int:
        return len(self.removed) + len(self.changed) + self.unchanged


def compare(folder: Path, policy: Policy, since: float) -> Comparison:
    with stored(folder) as store:
        if store is None:
            raise UsageError(f"There is no store in {folder}. Run `crewwatch watch` first, or give --state-dir.")
        # No facts lie behind an alert about delivery, so it cannot be replayed.
        stored_alerts = [alert for alert in store.alerts(since) if alert.message.rule not in NOTICES]
        history = store.history(_start_of(stored_alerts, since) - _LEAD_IN)
        changes = Player(policy, store.meta("host", "")).replay(history)
        replayed = _announced([change.alert for change in changes], since)
    original = _announced(stored_alerts, since)
    both = [Difference(original[name], message) for name, message in replayed.items() if name in original]
    changed = [pair for pair in both if _judgement(pair.before) != _judgement(pair.after)]
    return Comparison(
        alerts=list(replayed.values()),
        added=[message for name, message in replayed.items() if name not in original],
        removed=[message for name, message in original.items() if name not in replayed],
        changed=changed,
        unchanged=len(both) - len(changed),
    )


def _judgement(message: Message) -> tuple[object, ...]:
    """What settings can change. The wording may differ too, but only because crewwatch was upgraded."""
    when = (message.started_at, message.at, message.late)
    return (message.state, message.revision, message.severity, message.value, message.limit, *when)


def _start_of(alerts: list[Alert], since: float) -> float:
    """An alert about the host that lasted into the period gets the same id only if it is replayed from its start."""
    starts = (epoch(alert.message.started_at) for alert in alerts if alert.message.run is None)
    return min([since, *filter(None, starts)])


def _announced(alerts: list[Alert], since: float) -> dict[str, Message]:
    """The last message of each alert that was announced, and is firing or changed after a time."""
    latest = {alert.message.id: alert for alert in alerts}
    return {
        name: alert.message
        for name, alert in latest.items()
        if alert.told and (alert.firing or alert.message.at >= iso(max(0.0, since)))
    }
