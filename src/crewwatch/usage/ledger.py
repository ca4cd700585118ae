"""What was used in a period, by the agents' files and by what the usage store has kept of those that are gone."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from crewwatch.config import Settings
from crewwatch.core.units import plural
from crewwatch.history import runs
from crewwatch.sources.base import Listed
from crewwatch.sources.registry import CATALOG
from crewwatch.usage.reading import refresh
from crewwatch.usage.store import FILE, UsageStore, with_usage_store
from crewwatch.usage.totals import Period, Splitter, Totals, totals_of


def totals(
    settings: Settings,
    state: Path,
    period: Period,
    by: Sequence[str],
    *,
    only_given: bool,
    progress: Callable[[Sequence[Listed]], Iterable[Listed]],
    warn: Callable[[str], None],
) -> Totals:
    """With `only_given`, just the runs that are under the settings' roots, or once were."""
    sources = runs.sources_on_disk(settings, state, only_given=only_given)

    def add_up(store: UsageStore) -> Totals:
        found = refresh(store, sources, settings.prices, period.earlier, progress, as_guests=only_given)
        kept = list(store.runs(period.earlier, guests=only_given))
        if store.damaged:
            warn(f"{plural(len(store.damaged), 'record')} in {state / FILE} had to be repaired, and may be incomplete.")
            store.repair()
            found = refresh(store, sources, settings.prices, period.earlier, progress, as_guests=only_given)
            kept = list(store.runs(period.earlier, guests=only_given))
        kept = [run for run in kept if not run.usage.source or run.usage.source in settings.watch.sources]
        if only_given:
            roots = runs.roots_under(settings.watch.roots, (run.usage.root for run in kept if run.usage.root))
            kept = [run for run in kept if run.identity in found.identities or run.usage.root in roots]
        splitter = Splitter(settings.prices, CATALOG.project)
        doubts = [f"{where} cannot be read: {reason}" for where, reason in found.unreadable.items()]
        before = splitter.rows(kept, period.earlier, period.start)
        result = totals_of(splitter.rows(kept, period.start), before, by, doubts)
        lost_at = store.lost_at()
        if lost_at is not None and lost_at > period.start:
            result.total.incomplete = True
        return result

    answer = with_usage_store(state, add_up)
    if answer.problem:
        warn(answer.problem)
    return answer.value
