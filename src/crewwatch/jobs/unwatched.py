"""The outcomes of runs that no daemon saw. The ledger knows only what they used, so their files are read whole."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.core.model.turn_endings import NO_ENDING
from crewwatch.jobs import overview
from crewwatch.sources.base import Listed, Source
from crewwatch.sources.registry import identity_of

# On files alone, a run with no ending is taken to go on for this long after its last record.
_MAY_GO_ON = 900.0
# After this long, only a change to its files can change its outcome.
_SETTLED_AFTER = 3600.0


def lacking_outcomes(
    records: Iterable[overview.JobRecord], since: float, *, are_named: bool = False
) -> dict[str, RunUsage]:
    """The runs that would be shown or counted with no outcome, by identity."""
    lacking: dict[str, RunUsage] = {}
    for record in records:
        in_state = record.names_in_state()
        newest_first = sorted(record.usage.values(), key=lambda kept: kept.usage.began_at, reverse=True)
        in_period = sum(overview.last_written_at(kept.usage) >= since for kept in newest_first)
        if in_period or are_named or record.state.key.is_declared or record.state.expected:
            shown = newest_first[: max(in_period, overview.SHOWN_RUNS)]
            lacking |= {it.identity: it.usage for it in shown if not it.usage.outcome and it.usage.name not in in_state}
    return lacking


def fill_in_outcomes(
    lacking: Mapping[str, RunUsage],
    sources: Mapping[str, Source],
    wall: float,
    progress: Callable[[Sequence[Listed]], Iterable[Listed]] = iter,
) -> dict[str, RunUsage]:
    """Returns the runs whose outcome is now final, and so worth saving."""
    unread = dict(lacking)
    settled = {}
    for source in sources.values():
        for listed in progress([it for it in source.listing() if identity_of(it.key) in unread and not it.problem]):
            if usage := unread.pop(identity_of(listed.key), None):
                with contextlib.suppress(OSError):
                    _read_outcome(source, listed, usage, wall)
                if usage.outcome and wall - usage.ended_at > _SETTLED_AFTER:
                    settled[identity_of(listed.key)] = usage
    return settled


def _read_outcome(source: Source, listed: Listed, usage: RunUsage, wall: float) -> None:
    from crewwatch.history.reading import from_files

    read = from_files(source, listed.key, wall)
    ending = ending_of(read.run)
    if ending in {None, NO_ENDING} and (read.leader_alive or wall - read.run.written_at < _MAY_GO_ON):
        usage.outcome, usage.ended_at = overview.RUNNING, wall
    else:
        ending = ending or NO_ENDING
        usage.outcome, usage.reason, usage.ended_at = str(ending.outcome), str(ending.reason), read.run.written_at
