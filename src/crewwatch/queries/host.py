"""What commands read and change of this host's daemon: in its state folder, or through the system daemon's socket."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message, Status
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.daemon import control
from crewwatch.queries import present, respond
from crewwatch.store import schema
from crewwatch.store.marks import SILENCES
from crewwatch.system.folders import SUBSCRIBERS

if TYPE_CHECKING:
    from crewwatch.config import Settings
    from crewwatch.queries.evidence import Inquiry


class HostRecords(Protocol):
    folder: Path

    def warn_if_down(self, warn: Callable[[str], None], effect: str) -> None: ...

    def status(self, seconds: float = present.DAY, *, finished: bool = False, acknowledged: bool = False) -> Status: ...

    def alerts(self, seconds: float) -> list[Alert]: ...

    def acknowledge(self, alerts: Sequence[Message]) -> list[Message]:
        """Returns those that this user may acknowledge, marked."""

    def silences(self) -> list[Silence]: ...

    def set_silence(self, silence: Silence) -> Silence:
        """Returns it as it was kept."""

    def end_silence(self, silence_id: str) -> Silence: ...

    def inquiry(self, settings: "Settings", warn: Callable[[str], None]) -> AbstractContextManager["Inquiry"]: ...


class LocalHost:
    """For whoever can read the state folder. It works whether or not the daemon runs."""

    def __init__(self, folder: Path, ask: Callable[[Path], Status | None] = control.ask) -> None:
        self.folder = folder
        self._ask = ask

    def warn_if_down(self, warn: Callable[[str], None], effect: str) -> None:
        is_only_subscribers = (self.folder / SUBSCRIBERS).exists() and not (self.folder / schema.FILE).exists()
        if not (is_only_subscribers or control.is_running(self.folder)):
            warn(f"no daemon is running on {self.folder}, so {effect}.")

    def status(self, seconds: float = present.DAY, *, finished: bool = False, acknowledged: bool = False) -> Status:
        return present.host_status(self.folder, seconds, finished=finished, acknowledged=acknowledged, ask=self._ask)

    def alerts(self, seconds: float) -> list[Alert]:
        return present.alerts(self.folder, seconds)

    def acknowledge(self, alerts: Sequence[Message]) -> list[Message]:
        return respond.acknowledge(self.folder, alerts)

    def silences(self) -> list[Silence]:
        return SILENCES.read(self.folder, time.time())

    def set_silence(self, silence: Silence) -> Silence:
        respond.check_that_it_can_apply(silence, self.folder)
        respond.set_silence(self.folder, silence)
        return silence

    def end_silence(self, silence_id: str) -> Silence:
        return respond.end_silence(self.folder, silence_id)

    def inquiry(self, settings: "Settings", warn: Callable[[str], None]) -> AbstractContextManager["Inquiry"]:
        from crewwatch.queries.evidence import inquiry

        return inquiry(settings, self.folder, warn)


def acknowledge_every(host: HostRecords, alerts: Sequence[Message]) -> list[Message]:
    """For alerts that a person has picked. Raises UsageError if one of them is left."""
    acked = host.acknowledge(alerts)
    if problem := why_left(alerts, acked):
        raise UsageError(f"{problem} The others are acknowledged." if acked else problem)
    return acked


def why_left(wanted: Sequence[Message], acked: Sequence[Message]) -> str:
    done = {alert.id for alert in acked}
    reasons = [
        f"{alert.short_id} has just changed, so look at it again."
        if alert.user
        else f"{alert.short_id} is about the whole host, so only root can acknowledge it."
        for alert in wanted
        if alert.id not in done
    ]
    return " ".join(reasons)
