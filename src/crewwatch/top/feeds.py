"""Where `top` gets what it shows, and where its acknowledgements and silences go: this host, or the broker."""

import asyncio
import contextlib
import shlex
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rich.text import Text

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import FleetStatus, HostView, Message, RunView
from crewwatch.core.errors import UsageError
from crewwatch.core.evidence import Evidence, Related
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.base import OutputError
from crewwatch.queries.host import HostRecords, LocalHost, acknowledge_every
from crewwatch.reports import status_view
from crewwatch.reports.terminal import plain
from crewwatch.system.threads import in_thread

if TYPE_CHECKING:
    from crewwatch.fleet.remote import FleetAnswers

_RECONNECT_AFTER = 2.0
# What a feed may raise when it is asked for something.
FAILURES = (UsageError, OSError, sqlite3.Error)


class Picture(NamedTuple):
    """One refresh. This host alone is a fleet of one, with no name."""

    hosts: list[HostView]
    health: list[Text]  # whether the picture can be trusted


class Subject(NamedTuple):
    """What a row is about."""

    host: HostView
    alert: Message | None = None
    run: RunView | None = None
    task: str | None = None


class PictureFeed(Protocol):
    is_fleet: bool

    def pictures(self, interval: float) -> AsyncIterator[Picture]:
        """It never ends. Trouble is told in a picture's `health`."""

    async def evidence(self, subject: Subject) -> Evidence: ...

    async def acknowledge(self, alerts: Sequence[Message]) -> None: ...

    async def silence(self, silence: Silence) -> None: ...


class HostFeed:
    is_fleet = False

    def __init__(self, host: HostRecords, settings: Callable[[], Settings]) -> None:
        """The settings are read only for the evidence, so that a mistake in them hides no alert."""
        self._host = host
        self._settings = settings
        self._changed = asyncio.Event()

    async def pictures(self, interval: float) -> AsyncIterator[Picture]:
        while True:
            self._changed.clear()
            try:
                picture = await in_thread(self._picture)
            except FAILURES as error:
                picture = Picture([], [plain(f"The store cannot be read: {error}", "bold red")])
            yield picture
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), interval)

    def _picture(self) -> Picture:
        status = self._host.status(acknowledged=True)
        is_live = status.daemon.pid is not None
        host = HostView(host="", online=is_live, stale=not is_live, alerts=status.alerts, runs=status.runs)
        return Picture([host], list(status_view.health(status.daemon, self._host.folder)))

    async def evidence(self, subject: Subject) -> Evidence:
        return await in_thread(lambda: self.local_evidence(subject)) or _as_published(subject, "")

    def local_evidence(self, subject: Subject) -> Evidence | None:
        """None if this host's store does not know the subject."""
        with self._host.inquiry(self._settings(), warn=lambda _: None) as asking:
            if subject.alert and (alert := asking.stored_alert(subject.alert.id)):
                return asking.about_alert(alert)
            run = subject.run
            if run and (stored := asking.stored_run(run.source, run.root, run.run)):
                return asking.about_stored(stored, subject.task)
        return None

    async def acknowledge(self, alerts: Sequence[Message]) -> None:
        await in_thread(lambda: acknowledge_every(self._host, alerts))
        self._changed.set()

    async def silence(self, silence: Silence) -> None:
        await in_thread(lambda: self._host.set_silence(silence))
        self._changed.set()


class FleetFeed:
    is_fleet = True

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings = settings
        self._here = HostFeed(LocalHost(folder), lambda: settings)

    async def pictures(self, interval: float) -> AsyncIterator[Picture]:
        from crewwatch.fleet import view

        while True:
            try:
                async with view.followed(self._settings.mqtt) as (mirror, following):
                    while not following.done():
                        yield fleet_picture(view.status(mirror, everything=True))
                        await asyncio.wait([following], timeout=interval)
                    following.result()
            except OutputError as error:
                yield Picture([], [plain(f"{view.unreachable(error)} Trying again.", "bold red")])
                await asyncio.sleep(_RECONNECT_AFTER)

    async def evidence(self, subject: Subject) -> Evidence:
        """An agent's files are on its own host, and nothing of them is ever published."""
        if subject.host.host == self._settings.watch.host:
            found = await in_thread(lambda: self._here.local_evidence(subject))
            if found:
                return found
        if subject.alert:
            name = subject.alert.short_id
        elif subject.run:
            name = shlex.quote(subject.run.run)
        else:
            return _as_published(subject, f"{subject.host.host} has no live runs.")
        where = f"For its calls and processes, run this on {subject.host.host}: crewwatch show {name}"
        return _as_published(subject, where)

    async def acknowledge(self, alerts: Sequence[Message]) -> None:
        from crewwatch.fleet import remote

        answers = await remote.acknowledge(self._settings, alerts)
        _check(answers, is_done=len(answers.acked) >= len(alerts))

    async def silence(self, silence: Silence) -> None:
        from crewwatch.fleet import remote

        answers = await remote.set_silence(self._settings, silence)
        _check(answers, is_done=answers.obeyed)


def fleet_picture(fleet: FleetStatus) -> Picture:
    health = [plain(f"This view may be incomplete: {fleet.incomplete}.", "yellow")] if fleet.incomplete else []
    return Picture(fleet.hosts, health)


def _check(answers: "FleetAnswers", *, is_done: bool) -> None:
    if not is_done:
        raise UsageError(" ".join(answers.problems) or "No answer. The host is down, or lacks mqtt.accept_control.")


def _as_published(subject: Subject, note: str) -> Evidence:
    """What the picture itself says of the subject."""
    alert = subject.alert
    run = subject.run
    if alert:
        run = next((each for each in subject.host.runs if (each.root, each.run) == (alert.root, alert.run)), None)
    related = [
        Related(other)
        for other in subject.host.alerts
        if other is not alert and run and (other.root, other.run) == (run.root, run.run)
    ]
    task = alert.task if alert else subject.task
    return Evidence(alert=alert, run=run, task=task, related=related, notes=[note] if note else [])
