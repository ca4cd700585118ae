"""Taking facts through the engine, the store and the outputs' queues, in that order."""

from collections import Counter
from collections.abc import Iterable, Sequence

import structlog

from crewwatch.core.alerting.messages import Message
from crewwatch.core.engine import Engine
from crewwatch.core.model.facts import Fact, Now, RunKey
from crewwatch.daemon.recorder import Recorder
from crewwatch.delivery.outbox import Queue
from crewwatch.usage.live import LiveLedger

log = structlog.get_logger()


class Steps:
    def __init__(self, engine: Engine, recorder: Recorder, ledger: LiveLedger) -> None:
        self.ledger = ledger
        self.queues: dict[str, Queue] = {}
        self.announced: Counter[tuple[str, str]] = Counter()  # by rule and severity
        self._engine = engine
        self._recorder = recorder

    def new_queue(self, name: str, limit: int) -> Queue:
        """An output's queue, with the messages that were stored for it."""
        return Queue(name, limit, self._recorder.outbox(name), self._store_message)

    def take(self, key: RunKey | None, facts: Sequence[Fact], now: Now, store_within: float) -> None:
        """Judge facts about a run, or about the host. Messages wait in the queues until `release`."""
        changes = self._engine.step(key, facts, now)
        self._recorder.note(key, facts, changes, store_within)
        for alert, announce in changes:
            if announce:
                self._announce(alert.message)
                if alert.message.state == "firing" and alert.message.severity == "high":
                    self.ledger.record_page(key, alert.message.id, now)
        while self._engine.faults:
            log.error("internal_error", run=key.run if key else None, exc_info=self._engine.faults.pop())

    def release(self) -> None:
        for queue in self.queues.values():
            queue.release()

    def store_again(self, open_runs: Iterable[RunKey]) -> None:
        """Fill a new store with the alerts and messages in memory, after a corrupt one was set aside."""
        self._recorder.start_over(open_runs)
        for key, alert_set in self._engine.lifecycle.alert_sets.items():
            self._recorder.part(key).alerts.update((alert.message.id, alert) for alert in alert_set.alerts.values())
        for queue in self.queues.values():
            for number, message in queue.waiting.items():
                self._store_message(queue.name, number, message)

    def _announce(self, message: Message) -> None:
        if message.state == "firing":
            self.announced[message.rule, message.severity] += 1
        for queue in self.queues.values():
            queue.stage(message)

    def _store_message(self, sink: str, number: int, message: Message | None) -> None:
        self._recorder.batch.outbox.note(sink, number, message)
        self._recorder.within(0.0)
