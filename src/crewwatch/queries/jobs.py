"""The jobs of this host, with or without a daemon, and those of the fleet."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import JobView
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.jobs.state import Job
from crewwatch.daemon import control
from crewwatch.history import runs
from crewwatch.jobs import overview, unwatched
from crewwatch.store.marks import readable_marks
from crewwatch.store.reading import stored_if_readable
from crewwatch.usage.ledger import Ledger
from crewwatch.usage.totals import StoredUsage


class JobSources(NamedTuple):
    """All that the overview is made from."""

    states: list[Job]
    usage: list[StoredUsage]
    alerts: list[Alert]
    declared: Sequence[DeclaredJob]


def on_host(
    ledger: Ledger,
    seconds: float,
    name: str | None = None,
    visible: Callable[[JobSources], JobSources] = lambda found: found,
) -> tuple[list[JobView], list[str]]:
    """The jobs, and why something may be missing. Those with the `name` list every run of the period."""
    wall = time.time()
    since = max(0.0, wall - seconds)
    settings = ledger.settings
    kept = ledger.runs(max(0.0, min(since, wall - overview.LOOK_BACK)))
    states, alerts = _stored(ledger, since, wall)
    records = overview.gather(*visible(JobSources(states, kept.runs, alerts, settings.jobs)))
    if ledger.only_given:
        records = [record for record in records if record.usage or record.state.place.root]
    named = [record for record in records if record.state.name == name]
    records = named or records
    if lacking := unwatched.lacking_outcomes(records, since, are_named=bool(named)):
        sources = runs.sources_on_disk(settings, ledger.state, only_given=ledger.only_given)
        if settled := unwatched.fill_in_outcomes(lacking, sources, wall, ledger.progress):
            ledger.keep_outcomes(settled)
    return overview.views(records, settings, since, wall, is_named=bool(named)), kept.doubts


def _stored(ledger: Ledger, since: float, wall: float) -> tuple[list[Job], list[Alert]]:
    with stored_if_readable(ledger.state, ledger.warn) as store:
        if store is None:
            return [], []
        states = store.jobs()
        alerts = overview.stored_alerts(store, readable_marks(ledger.state, wall), since, wall)
    if ledger.only_given:
        roots = runs.roots_under(ledger.settings.watch.roots, (job.place.root for job in states))
        states = [job for job in states if job.place.root in roots]
    if not control.is_running(ledger.state):
        states = [replace(job, running={}) for job in states]
    return states, alerts


async def in_fleet(settings: Settings) -> tuple[list[JobView], list[str]]:
    """Each host publishes its last 24 hours. Raises UsageError."""
    from crewwatch.fleet.view import fleet_jobs

    found, doubts = await fleet_jobs(settings.mqtt)
    return overview.in_order(overview.with_alerts(job, job.alerts) for job in found), doubts
