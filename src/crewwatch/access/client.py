"""A command's end of the users' socket."""

import math
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from crewwatch.access import requests as r
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.marks import firing_revision
from crewwatch.core.alerting.messages import JobView, Message, Status
from crewwatch.core.encoding import encode
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey, Silence, Step
from crewwatch.core.model.run import Run
from crewwatch.queries.present import DAY
from crewwatch.store import snapshots
from crewwatch.store.records import StoredRoot, StoredRun

if TYPE_CHECKING:
    from crewwatch.config import Settings
    from crewwatch.queries.evidence import Inquiry
    from crewwatch.usage.totals import Totals

T = TypeVar("T")
_NO_ANSWER = "The system's daemon did not answer. It may be restarting, or busy with your other commands: try again."
_OTHER_VERSION = "The system's daemon is another version. Use the crewwatch that `systemctl cat crewwatch` names."


class SystemDaemon:
    """A `HostRecords` that holds what this user may see. Every method may raise UsageError."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._path = path

    def warn_if_down(self, warn: Callable[[str], None], effect: str) -> None:
        """It has answered, so it is running."""

    def status(self, seconds: float = DAY, *, finished: bool = False, acknowledged: bool = False) -> Status:
        return self.ask(r.AskStatus(seconds, finished, acknowledged), Status)

    def alerts(self, seconds: float) -> list[Alert]:
        return self.ask(r.AskAlerts(seconds), list[Alert])

    def acknowledge(self, alerts: Sequence[Message]) -> list[Message]:
        return self.ask(r.Acknowledge({alert.id: firing_revision(alert) for alert in alerts}), list[Message])

    def silences(self) -> list[Silence]:
        return self.ask(r.AskSilences(), list[Silence])

    def set_silence(self, silence: Silence) -> Silence:
        return self.ask(r.SetSilence(silence), Silence)

    def end_silence(self, silence_id: str) -> Silence:
        return self.ask(r.EndSilence(silence_id), Silence)

    def jobs(self, seconds: float, name: str | None) -> tuple[list[JobView], list[str]]:
        return self.ask(r.AskJobs(seconds, name), tuple[list[JobView], list[str]])

    def usage(self, seconds: float, by: list[Any]) -> "Totals":
        from crewwatch.usage.totals import Totals

        return self.ask(r.AskUsage(seconds, by), Totals)

    def inquiry(self, settings: "Settings", warn: Callable[[str], None]) -> AbstractContextManager["Inquiry"]:
        """The agents' files and processes are read here, with the user's own rights."""
        from crewwatch.procs.kernel import Kernel
        from crewwatch.queries.evidence import Inquiry

        try:
            alerts = self.alerts(math.inf)
            store = _OwnRuns(self, alerts)
        except UsageError as error:
            warn(f"going on without the store: {error}")
            return nullcontext(Inquiry(settings, None, [], Kernel(), has_daemon=False))
        return nullcontext(Inquiry(settings, store, alerts, Kernel(), has_daemon=True))

    def ask(self, request: r.UserRequest, kind: type[T]) -> T:
        try:
            data = self._exchange(encode(msgspec.msgpack.encode, request))
        except OSError:
            data = b""
        try:
            reply = msgspec.msgpack.decode(data, type=r.UserReply)
            if reply.problem:
                raise UsageError(reply.problem)
            return msgspec.msgpack.decode(reply.value, type=kind)
        except msgspec.ValidationError:
            raise UsageError(_OTHER_VERSION) from None
        except msgspec.DecodeError:
            raise UsageError(_NO_ANSWER) from None

    def _exchange(self, data: bytes) -> bytes:
        with socket.socket(socket.AF_UNIX) as link:
            # With a timeout, connecting would fail at once while others wait to be accepted.
            link.connect(str(self._path))
            link.settimeout(r.DEADLINE)
            link.sendall(data)
            link.shutdown(socket.SHUT_WR)
            with link.makefile("rb") as answer:
                return answer.read()


class _OwnRuns:
    """A `RunArchive` of the stored runs that this user may see."""

    def __init__(self, daemon: SystemDaemon, alerts: list[Alert]) -> None:
        self._daemon = daemon
        self._alerts = alerts
        self._runs = daemon.ask(r.AskRuns(), list[StoredRun])
        self._records: dict[int, r.RunRecord] = {}
        self._meta: dict[str, Any] = {}

    def runs(self) -> list[StoredRun]:
        return self._runs

    def roots(self) -> dict[str, StoredRoot]:
        return {run.key.root: StoredRoot(0.0, run.key.source) for run in self._runs}

    def run(self, key: RunKey) -> StoredRun | None:
        return next((run for run in self._runs if run.key == key), None)

    def meta(self, key: str, default: Any = None) -> Any:
        return self._meta.get(key, default)

    def alerts_of(self, run: int) -> list[Alert]:
        ids = set(self._record(run).alerts)
        return [alert for alert in self._alerts if alert.message.id in ids]

    def latest_state(self, stored: StoredRun, key: RunKey) -> tuple[Run, Iterator[Step]]:
        run = snapshots.unpack(self._record(stored.id).snapshot, key)
        if run is None:
            raise UsageError(_OTHER_VERSION)
        return run, iter(())

    def _record(self, run: int) -> r.RunRecord:
        if run not in self._records:
            self._records[run] = self._daemon.ask(r.AskRun(run), r.RunRecord)
            self._meta["t"] = self._records[run].t
        return self._records[run]
