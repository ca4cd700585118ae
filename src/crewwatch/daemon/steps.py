"""Taking facts through the engine, the store and the outputs' queues, in that order."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import structlog
from msgspec.structs import replace

from crewwatch.core.alerting.alert import AlertChange
from crewwatch.core.alerting.messages import Message
from crewwatch.core.engine import Engine
from crewwatch.core.model.facts import Fact, Now, RunKey
from crewwatch.daemon.recorder import SOON, Recorder
from crewwatch.delivery.outbox import Outbox
from crewwatch.usage.live import LiveLedger

log = structlog.get_logger()


class Steps:
    def __init__(self, engine: Engine, recorder: Recorder, ledger: LiveLedger) -> None:
        self.ledger = ledger
        self.outbox = Outbox(recorder.limits.outbox, recorder.outboxes(), self._store_message)
        self.announced: Counter[tuple[str, str]] = Counter()  # by rule and severity
        self._engine = engine
        self._recorder = recorder
        self.on_job_news: Callable[[Sequence[Fact], Now], None] = lambda _news, _now: None

    def take(self, key: RunKey | None, facts: Sequence[Fact], now: Now, store_within: float) -> None:
        """Judge facts about a run, or about the host. Messages wait in the queues until the outbox's `release`."""
        changes = self._engine.step(key, facts, now)
        self._recorder.note(key, facts, changes, store_within)
        for alert, announce in changes:
            if announce:
                self._count(alert.message)
                self.outbox.stage(alert.message)
                if alert.message.state == "firing" and alert.message.severity == "high":
                    self.ledger.record_page(key, alert.message.id, now)
            elif alert.incident and alert.told:
                self.outbox.update_recent(alert.message)
        while self._engine.faults:
            log.error("internal_error", run=key.run if key else None, exc_info=self._engine.faults.pop())
        if key is None:
            self._recorder.note_jobs(self._engine.host.jobs)
        elif news := self._engine.job_news(key, facts, now):
            self.take(None, news, now, SOON)
            self.on_job_news(news, now)

    def record(self, change: AlertChange) -> None:
        """Keep an alert about delivery among the host's own."""
        self._recorder.part(None).alerts[change.alert.message.id] = change.alert
        self._recorder.within(0.0)
        if change.announce:
            self._count(change.alert.message)

    def store_again(self, open_runs: Iterable[RunKey]) -> None:
        """Fill a new store with the alerts and messages in memory, after a corrupt one was set aside."""
        self._recorder.start_over(open_runs)
        incidents = {alert.message.id: alert for alert in self._engine.lifecycle.incidents.all()}
        for key, alert_set in self._engine.lifecycle.alert_sets.items():
            part = self._recorder.part(key if isinstance(key, RunKey) else None)
            # A run's own copy of an incident may be out of date.
            current = (
                incidents.pop(alert.message.id, replace(alert, incident=None)) for alert in alert_set.alerts.values()
            )
            part.alerts.update((alert.message.id, alert) for alert in current)
        self._recorder.part(None).alerts.update(incidents)
        self._recorder.batch.jobs.update(self._engine.host.jobs.by_key)
        self.outbox.store_again()

    def _count(self, message: Message) -> None:
        if message.state == "firing":
            self.announced[message.rule, message.severity] += 1

    def _store_message(self, output: str, number: int, message: Message | None) -> None:
        self._recorder.batch.outbox.note(output, number, message)
        self._recorder.within(0.0)
