"""What was used in a period, by the agents' files and by what the usage store has kept of those that are gone."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.days import midnight
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.core.units import iso, plural
from crewwatch.history import runs
from crewwatch.usage.reading import refresh
from crewwatch.usage.run_parts import Progress
from crewwatch.usage.store import FILE, UsageStore, with_usage_store
from crewwatch.usage.totals import Period, Splitter, StoredUsage, Totals, totals_of


class KeptRuns(NamedTuple):
    runs: list[StoredUsage]
    doubts: list[str]  # why something may be missing
    lost_at: float | None  # when damage to the store last cost it some runs


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """For commands. Each question first brings the store up to date from the files."""

    settings: Settings
    state: Path
    only_given: bool  # just the runs that are under the settings' roots, or once were
    progress: Progress
    warn: Callable[[str], None]

    def runs(self, since: float) -> KeptRuns:
        """Those with usage, a failure or a page since then."""
        answer = with_usage_store(self.state, lambda store: self._runs_in(store, since))
        if answer.problem:
            self.warn(answer.problem)
        return answer.value

    def keep_outcomes(self, judged: Mapping[str, RunUsage]) -> None:
        """Save outcomes that were worked out from files, by each run's identity. A daemon's own come first."""

        def save(store: UsageStore) -> None:
            store.begin()
            for identity, told in judged.items():
                if (usage := store.get(identity)) and not usage.outcome and identity not in store.damaged:
                    usage.outcome, usage.reason, usage.ended_at = told.outcome, told.reason, told.ended_at
                    usage.is_judged_from_files = True
                    store.put(identity, usage)
            store.commit()

        with_usage_store(self.state, save)

    def totals(self, period: Period, by: Sequence[str]) -> Totals:
        kept = self.runs(period.earlier)
        splitter = Splitter(self.settings.prices, self.settings.jobs if "job" in by else None)
        before = splitter.rows(kept.runs, period.earlier, period.start)
        totals = totals_of(splitter.rows(kept.runs, period.start), before, by, kept.doubts)
        if kept.lost_at is not None and kept.lost_at > period.start:
            totals.total.incomplete = True
        return totals

    def budget_alerts(self, since: float) -> list[Message]:
        """What the budgets would have announced since then."""
        # The engine is slow to import, and `usage` does not need it.
        from crewwatch.usage.budgets import past_alerts

        policy = self.settings.policy()
        if not policy.budgets():
            return []
        splitter = Splitter(self.settings.prices)
        alerts = past_alerts(self.runs(midnight(since)).runs, splitter, policy, self.settings.watch.host, time.time())
        return [alert for alert in alerts if alert.at >= iso(since)]

    def _runs_in(self, store: UsageStore, since: float) -> KeptRuns:
        settings = self.settings
        sources = runs.sources_on_disk(settings, self.state, only_given=self.only_given)
        found = refresh(store, sources, settings.prices, since, self.progress, as_guests=self.only_given)
        kept = list(store.runs(since, guests=self.only_given))
        if store.damaged:
            self.warn(f"{plural(len(store.damaged), 'record')} in {self.state / FILE} had to be repaired.")
            store.repair()
            found = refresh(store, sources, settings.prices, since, self.progress, as_guests=self.only_given)
            kept = list(store.runs(since, guests=self.only_given))
        kept = [run for run in kept if not run.usage.source or run.usage.source in settings.watch.sources]
        if self.only_given:
            roots = runs.roots_under(settings.watch.roots, (run.usage.root for run in kept if run.usage.root))
            kept = [run for run in kept if run.identity in found.identities or run.usage.root in roots]
        doubts = [f"{where} cannot be read: {reason}" for where, reason in found.unreadable.items()]
        return KeptRuns(kept, doubts, store.lost_at())
