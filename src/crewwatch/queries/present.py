"""The present state of this host or of the fleet, for `status`, `top` and `alerts`."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.marks import silence_view
from crewwatch.core.alerting.messages import DaemonView, FleetStatus, Message, RunView, Status
from crewwatch.core.model.facts import Now
from crewwatch.core.text import encodable
from crewwatch.core.units import iso
from crewwatch.daemon import control
from crewwatch.delivery.base import OutputError
from crewwatch.store.database import Store
from crewwatch.store.marks import readable_marks
from crewwatch.store.reading import stored
from crewwatch.store.records import StoredRun
from crewwatch.system.folders import SUBSCRIBERS

if TYPE_CHECKING:
    from crewwatch.config import Settings

DAY = 86400.0


def alerts(folder: Path, seconds: float) -> list[Alert]:
    """The alerts that are firing, or have changed within so many seconds, with their marks."""
    wall = time.time()
    with stored(folder) as store:
        found = store.alerts(wall - seconds) if store else []
    found += subscribers_alerts(folder, wall, seconds)
    current = readable_marks(folder, wall)
    return [replace(alert, message=current.mark(_with_project(alert.message), wall)) for alert in found]


def host_status(
    folder: Path,
    since: float = DAY,
    *,
    finished: bool = False,
    acknowledged: bool = False,
    ask: Callable[[Path], Status | None] = control.ask,
) -> Status:
    """From the daemon if it answers, and else from what it last stored."""
    wall = time.time()
    status = ask(folder)
    with stored(folder) as store:
        if status is None:
            written = store.meta("written_at") if store else None
            daemon = DaemonView(running=control.is_running(folder), age_s=written and round(wall - written, 2))
            runs = [_stored_view(store, run) for run in store.runs(only_open=True)] if store else []
            status = Status(daemon=daemon, alerts=[], runs=runs)
        stored_alerts = store.alerts(wall - since) if store else []
        if store and finished:
            status.runs += _finished_runs(store, status.runs, wall - since)
    stored_alerts += subscribers_alerts(folder, wall, since)
    newest = {alert.message.id: alert.message for alert in stored_alerts if alert.is_active}
    newest.update((message.id, message) for message in status.alerts if message.needs_attention)
    current = readable_marks(folder, wall)
    marked = [current.mark(_with_project(message), wall) for message in newest.values()]
    status.alerts = [message for message in marked if acknowledged or not message.acked_at]
    status.silences = [silence_view(silence) for silence in current.in_force(wall)]
    return status


def subscribers_alerts(folder: Path, wall: float, seconds: float) -> list[Alert]:
    """Those that a subscriber on this state folder has raised itself, such as `host_offline`."""
    if not os.path.isdir(folder / SUBSCRIBERS):
        return []
    from crewwatch.fleet.subscriber_store import reported_alerts

    since = iso(max(0.0, wall - seconds))
    return [alert for alert in reported_alerts(folder, wall) if alert.firing or alert.message.at >= since]


def _with_project(message: Message) -> Message:
    """The first release stored none."""
    if message.project or not (message.source and message.root):
        return message
    from crewwatch.sources.registry import CATALOG

    return replace(message, project=CATALOG.project(message.source, message.root))


def _finished_runs(store: Store, live: list[RunView], since: float) -> list[RunView]:
    shown = {(run.root, run.run) for run in live}
    closed = [run for run in store.runs(since) if run.cursor and (encodable(run.key.root), run.name) not in shown]
    return [_stored_view(store, run) for run in closed]


def _stored_view(store: Store, stored_run: StoredRun) -> RunView:
    # These are slow to import, and are not needed while the daemon answers.
    from crewwatch.core.alerting.policy import Policy
    from crewwatch.core.engine import refold
    from crewwatch.core.jobs.naming import DeclaredJob
    from crewwatch.core.model.views import run_view
    from crewwatch.sources.registry import CATALOG

    run = refold(*store.latest_state(stored_run, stored_run.key))
    # The daemon's settings count, and this user may have others.
    declared = [DeclaredJob(*selectors) for selectors in msgspec.json.decode(store.meta("declared_jobs", b"[]"))]
    return run_view(run, Now(store.meta("t", 0.0), stored_run.updated), Policy(CATALOG, jobs=declared).origin_of(run))


async def fleet_status(settings: "Settings", since: float = DAY, *, everything: bool = False) -> FleetStatus:
    """One look at the fleet. `everything` adds acknowledged, resolved and low alerts. Raises UsageError."""
    from crewwatch.fleet import view

    try:
        async with view.followed(settings.mqtt) as (mirror, _):
            return view.status(mirror, since, everything=everything)
    except OutputError as error:
        raise view.unreachable(error) from None


def warn_if_incomplete(fleet: FleetStatus, warn: Callable[[str], None]) -> None:
    if fleet.incomplete:
        warn(f"the fleet's alerts may be incomplete: {fleet.incomplete}.")
