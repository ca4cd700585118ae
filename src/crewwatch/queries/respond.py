"""Acknowledging alerts and setting silences, on this host or through the broker."""

import secrets
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.alerting.marks import ack_of
from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.core.text import label
from crewwatch.core.units import iso
from crewwatch.store import marks
from crewwatch.store.reading import stored
from crewwatch.system.folders import SUBSCRIBERS

LONGEST_SILENCE = 3650 * 86400


class AlertFilter(NamedTuple):
    """What it does not name, it matches. Any part of a run's name is enough."""

    rule: str | None = None
    project: str | None = None
    job: str | None = None
    run: str | None = None

    def matches(self, message: Message) -> bool:
        if self.rule not in {None, message.rule} or self.job not in {None, message.job}:
            return False
        if self.project not in (None, message.project, message.context.get("folder")):
            return False
        return self.run is None or self.run in (message.run or "")


def by_prefix(alerts: Iterable[Message], prefix: str) -> Message | None:
    """The alert whose id begins so, if there is one. Raises UsageError if there are several."""
    found = {alert.key: alert for alert in alerts if alert.id.startswith(prefix)}
    if len(found) > 1:
        some = ", ".join(f"{alert.id} ({alert.rule})" for alert in list(found.values())[:5])
        raise UsageError(f"{len(found)} alerts have an id that begins with {prefix}: {some}. Give more of it.")
    return next(iter(found.values()), None)


def acknowledge(folder: Path, alerts: Sequence[Message]) -> list[Message]:
    """Works whether or not the daemon runs. Returns the alerts, marked. Raises UsageError or OSError."""
    wall = time.time()
    marks.add_acks(folder, [ack_of(alert, wall) for alert in alerts], wall)
    return [replace(alert, acked_at=alert.acked_at or iso(wall)) for alert in alerts]


def new_silence(
    seconds: float,
    *,
    rule: str | None = None,
    run: str | None = None,
    task: str | None = None,
    project: str | None = None,
    host: str | None = None,
    job: str | None = None,
    comment: str | None = None,
    user: str | None = None,
) -> Silence:
    def text(value: str | None) -> str | None:
        return label(value, 200).strip() or None

    return Silence(
        id=secrets.token_hex(4),
        until=time.time() + seconds,
        rule=text(rule),
        run=text(run),
        task=text(task),
        comment=text(comment),
        project=text(project),
        host=text(host),
        job=text(job),
        user=user,
    )


def set_silence(folder: Path, silence: Silence) -> None:
    """Works whether or not the daemon runs. Raises UsageError or OSError."""
    with marks.SILENCES.editing(folder, time.time()) as silences:
        silences.append(silence)


def end_silence(folder: Path, silence_id: str) -> Silence:
    """Raises UsageError or OSError."""
    with marks.SILENCES.editing(folder, time.time()) as silences:
        for silence in silences:
            if silence.id == silence_id:
                silences.remove(silence)
                return silence
        raise UsageError(f"No silence has the id {silence_id}. `crewwatch silence --list` shows them.")


def check_that_it_can_apply(silence: Silence, folder: Path) -> None:
    """Raises UsageError for another host's silence, unless a subscriber here can apply it."""
    if silence.host is None or (folder / SUBSCRIBERS).exists():
        return
    with stored(folder) as store:
        own_name = store.meta("host") if store else None
    if own_name not in {None, silence.host}:
        raise UsageError(f"This host is {own_name}, and has no subscriber. To reach {silence.host}, add --fleet.")
