"""The process that answers one user. The daemon starts it at that user's first request, and it ends when idle.

It can read every user's files, so all that it sends has passed the `Viewer`, and no other error's text is sent.
"""

import contextlib
import math
import pickle
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import assert_never

import msgspec
from msgspec.structs import replace

from crewwatch.access import requests as r
from crewwatch.access.viewer import Viewer, viewer_of
from crewwatch.config import Settings
from crewwatch.core.alerting.marks import firing_revision
from crewwatch.core.alerting.messages import Message, Status
from crewwatch.core.encoding import encode
from crewwatch.core.engine import refold
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.daemon import control
from crewwatch.queries import jobs, respond
from crewwatch.queries.host import LocalHost
from crewwatch.store import snapshots
from crewwatch.store.marks import SILENCES
from crewwatch.store.reading import stored
from crewwatch.store.records import StoredRun
from crewwatch.usage.ledger import KeptRuns, Ledger
from crewwatch.usage.totals import period_of

MAX_SILENCES = 50
_IDLE = 15.0
_SEND_AND_RECEIVE = 5.0
_FAILED = "The system's daemon could not answer. Root can see why with `journalctl -u crewwatch`."


class RefusedRequestError(Exception):
    """Its text goes to the user, so it holds nothing but what the user sent."""


@dataclass(frozen=True, kw_only=True)
class _ViewersLedger(Ledger):
    viewer: Viewer

    def runs(self, since: float) -> KeptRuns:
        return self.viewer.usage(super().runs(since))


def _recent_status(folder: Path) -> Status | None:
    """The daemon makes its status on its loop, so however often a user asks, it is asked once a second."""
    return deepcopy(_status_in_second(folder, int(time.monotonic())))


@lru_cache(maxsize=1)
def _status_in_second(folder: Path, _second: int) -> Status | None:
    return control.ask(folder)


class Answers:
    def __init__(self, viewer: Viewer, folder: Path, settings: Settings) -> None:
        self._viewer = viewer
        self._folder = folder
        self._host = LocalHost(folder, _recent_status)
        self._ledger = _ViewersLedger(
            settings=settings, state=folder, only_given=False, progress=iter, warn=lambda _: None, viewer=viewer
        )

    def reply(self, data: bytes) -> bytes:
        try:
            value = self._answer(_decoded(data))
            reply = r.UserReply(msgspec.Raw(encode(msgspec.msgpack.encode, value)))
        except RefusedRequestError as error:
            reply = r.UserReply(problem=str(error))
        except Exception:  # noqa: BLE001 - its text may name anybody's files
            traceback.print_exc()
            reply = r.UserReply(problem=_FAILED)
        return msgspec.msgpack.encode(reply)

    def _answer(self, request: r.UserRequest) -> object:
        viewer = self._viewer
        match request:
            case r.AskStatus(seconds, finished, acknowledged):
                return viewer.status(self._host.status(seconds, finished=finished, acknowledged=acknowledged))
            case r.AskAlerts(seconds):
                return viewer.alerts(self._host.alerts(seconds))
            case r.AskSilences():
                return viewer.silences(self._host.silences())
            case r.AskUsage(seconds, by):
                return self._ledger.totals(period_of(seconds, time.time()), list(dict.fromkeys(by)))
            case r.AskJobs(seconds, name):
                with stored(self._folder) as store:
                    return jobs.on_host(self._ledger, seconds, name, lambda found: viewer.jobs(found, store))
            case r.AskRuns():
                return self._runs()
            case r.AskRun(number):
                return self._run(number)
            case r.Acknowledge(revisions):
                return self._acknowledge(revisions)
            case r.SetSilence(silence):
                return self._set_silence(silence)
            case r.EndSilence(silence_id):
                return self._end_silence(silence_id)
            case _:
                assert_never(request)

    def _runs(self) -> list[StoredRun]:
        """A command only asks whether a run has a cursor, and a real one may be large."""
        with stored(self._folder) as store:
            runs = self._viewer.stored_runs(store, store.runs()) if store else []
        return [run._replace(cursor=run.cursor and b".") for run in runs]

    def _run(self, number: int) -> r.RunRecord:
        with stored(self._folder) as store:
            if store:
                for run in self._viewer.stored_runs(store, [run for run in store.runs() if run.id == number]):
                    alerts = [alert.message.id for alert in self._viewer.alerts(store.alerts_of(run.id))]
                    state = refold(*store.latest_state(run, run.key))
                    return r.RunRecord(snapshots.pack(state), alerts, store.meta("t", 0.0))
        raise RefusedRequestError("The store has no such run of yours.")

    def _acknowledge(self, revisions: dict[str, int]) -> list[Message]:
        """An alert that has got worse since the user saw it is left alone, as are those that are not the user's."""
        known = [alert.message for alert in self._host.alerts(math.inf) if alert.told]
        known += self._host.status(acknowledged=True).alerts
        chosen = {
            message.id: message
            for message in known
            if self._viewer.owns(message.user) and revisions.get(message.id) == firing_revision(message)
        }
        return self._host.acknowledge(list(chosen.values())) if chosen else []

    def _set_silence(self, wanted: Silence) -> Silence:
        wall = time.time()
        if not 0 < wanted.until - wall <= respond.LONGEST_SILENCE:
            raise RefusedRequestError("A silence must end in the future, and within ten years.")
        if wanted.host not in {None, self._ledger.settings.watch.host}:
            raise RefusedRequestError(f"This host is not {wanted.host}. To reach that one, add --fleet.")
        user = self._viewer.silences_for
        if not self._viewer.may_silence(wanted.rule):
            raise RefusedRequestError(f"{wanted.rule} is about the whole host, so only root can silence it.")
        scope = {name: getattr(wanted, name) for name in ("rule", "run", "task", "project", "host", "job", "comment")}
        silence = respond.new_silence(wanted.until - wall, user=user, **scope)
        with SILENCES.editing(self._folder, wall) as silences:
            if user and sum(other.user == user for other in silences) >= MAX_SILENCES:
                raise RefusedRequestError(f"You have {MAX_SILENCES} silences, which is the most. Remove one first.")
            # `top` has shown the id that it chose.
            if re.fullmatch(r"[0-9a-f]{8}", wanted.id) and all(other.id != wanted.id for other in silences):
                silence = replace(silence, id=wanted.id)
            silences.append(silence)
        return silence

    def _end_silence(self, silence_id: str) -> Silence:
        if any(each.id == silence_id and self._viewer.owns(each.user) for each in self._host.silences()):
            with contextlib.suppress(UsageError):
                return self._host.end_silence(silence_id)
        raise RefusedRequestError(f"You have no silence {silence_id}. `crewwatch silence --list` shows them.")


def _decoded(data: bytes) -> r.UserRequest:
    if len(data) > r.MAX_REQUEST:
        raise RefusedRequestError(f"A request may have at most {r.MAX_REQUEST:,} bytes.")
    try:
        request: r.UserRequest = msgspec.msgpack.decode(data, type=r.UserRequest)
    except (ValueError, RecursionError):
        raise RefusedRequestError("The system's daemon does not know this request. Use its own crewwatch.") from None
    if not getattr(request, "seconds", 0) >= 0:
        raise RefusedRequestError("A period cannot be negative.")
    return request


def _connections(channel: socket.socket) -> Iterator[socket.socket]:
    """Until the daemon ends or reloads, or none has come for a while."""
    channel.settimeout(_IDLE)
    while True:
        try:
            _, handles, _, _ = socket.recv_fds(channel, 1, 1)
        except TimeoutError:
            # The daemon can send no more after this, and what it has just sent is still read.
            channel.shutdown(socket.SHUT_RD)
            continue
        if not handles:
            return
        yield socket.socket(fileno=handles[0])


def _main() -> None:
    uid, folder, settings = pickle.load(sys.stdin.buffer)
    # The unit shields the daemon from the OOM killer, which should take this process first.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    for link in _connections(socket.socket(fileno=int(sys.argv[1]))):
        # The signal ends this process, wherever it is stuck.
        signal.alarm(r.DEADLINE)
        with link, contextlib.suppress(OSError):
            link.settimeout(_SEND_AND_RECEIVE)
            with link.makefile("rb") as incoming:
                data = incoming.read(r.MAX_REQUEST + 1)
            link.sendall(Answers(viewer_of(uid, settings.access.group), folder, settings).reply(data))
        signal.alarm(0)


if __name__ == "__main__":
    _main()
