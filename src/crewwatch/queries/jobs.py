"""The jobs of this host, with or without a daemon, and those of the fleet."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import JobView
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.model.jobs import Job
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.core.model.turn_endings import NO_ENDING
from crewwatch.daemon import control
from crewwatch.history import runs
from crewwatch.jobs import overview
from crewwatch.sources.base import Listed, Source
from crewwatch.sources.registry import identity_of
from crewwatch.store.marks import readable_marks
from crewwatch.store.reading import stored_if_readable
from crewwatch.usage.ledger import Ledger
from crewwatch.usage.totals import StoredUsage

# On files alone, a run with no ending is taken to go on for this long after its last record.
_MAY_GO_ON = 900.0
# After this long, only a change to its files can change its outcome.
_SETTLED_AFTER = 3600.0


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
    _read_outcomes(records, ledger, since, wall, are_named=bool(named))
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


def _read_outcomes(
    records: Iterable[overview.JobRecord], ledger: Ledger, since: float, wall: float, *, are_named: bool
) -> None:
    """The ledger knows a conversation's outcome only if a daemon or an earlier call saved it. Others are read whole."""
    unread: dict[str, RunUsage] = {}
    for record in records:
        in_state = record.names_in_state()
        newest_first = sorted(record.usage.values(), key=lambda kept: kept.usage.began_at, reverse=True)
        in_period = sum(overview.last_written_at(kept.usage) >= since for kept in newest_first)
        if in_period or are_named or record.state.key.is_declared or record.state.expected:
            shown = newest_first[: max(in_period, overview.SHOWN_RUNS)]
            unread |= {it.identity: it.usage for it in shown if not it.usage.outcome and it.usage.name not in in_state}
    if not unread:
        return
    settled = {}
    for source in runs.sources_on_disk(ledger.settings, ledger.state, only_given=ledger.only_given).values():
        for listed in ledger.progress(
            [it for it in source.listing() if identity_of(it.key) in unread and not it.problem]
        ):
            if usage := unread.pop(identity_of(listed.key), None):
                with contextlib.suppress(OSError):
                    _read_outcome(source, listed, usage, wall)
                if usage.outcome and wall - usage.ended_at > _SETTLED_AFTER:
                    settled[identity_of(listed.key)] = usage
    if settled:
        ledger.keep_outcomes(settled)


def _read_outcome(source: Source, listed: Listed, usage: RunUsage, wall: float) -> None:
    from crewwatch.history.reading import from_files

    read = from_files(source, listed.key, wall)
    ending = ending_of(read.run)
    if ending in {None, NO_ENDING} and (read.leader_alive or wall - read.run.written_at < _MAY_GO_ON):
        usage.outcome, usage.ended_at = overview.RUNNING, wall
    else:
        ending = ending or NO_ENDING
        usage.outcome, usage.reason, usage.ended_at = str(ending.outcome), str(ending.reason), read.run.written_at


async def in_fleet(settings: Settings) -> tuple[list[JobView], list[str]]:
    """Each host publishes its last 24 hours. Raises UsageError."""
    from crewwatch.fleet.view import fleet_jobs

    found, doubts = await fleet_jobs(settings.mqtt)
    return overview.in_order(overview.with_alerts(job, job.alerts) for job in found), doubts
