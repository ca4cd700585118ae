"""Running the outputs, each on its own, so that none can delay another."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import AlertChange
from crewwatch.core.alerting.marks import key_of
from crewwatch.core.alerting.messages import Message, resolved
from crewwatch.core.alerting.notices import MESSAGE_SET_ASIDE, OUTPUT_FAILING
from crewwatch.core.model.facts import RANK
from crewwatch.delivery import reminders
from crewwatch.delivery.alerts import SilenceCheck, SilenceFor, as_alert, message_set_aside, output_failing
from crewwatch.delivery.base import Output, OutputError, Present
from crewwatch.delivery.outbox import Outbox, OutputQueue, is_loud_enough
from crewwatch.delivery.withholding import without_excerpts

# An output that worked for this long before it failed is tried again after its shortest pause.
_STEADY = 15.0
_DRAIN_POLL = 0.02
_REMINDERS = "reminders"
log = structlog.get_logger()


class DeliveryStore(NamedTuple):
    """Where `Delivery` keeps things across restarts, besides the outbox."""

    saved: str = ""  # the last text that was given to `save`
    save: Callable[[str], None] = lambda _text: None
    record: Callable[[AlertChange], None] = lambda _change: None  # told of each alert that passes `announce`
    commit: Callable[[], None] = lambda: None  # called before an output sees an announcement


class _SavedState(msgspec.Struct):
    outputs: list[str] = []  # the names that were last configured
    failing: dict[str, Message] = {}  # the `output_failing` alerts, by output
    told: dict[str, reminders.Told] = {}
    held: dict[str, bool] = {}  # see `SilenceCheck`
    # The outbox's `last_recent` when each output was added. Older findings would be news to it, and page.
    added_after: dict[str, int] = {}


class _RunningOutput(NamedTuple):
    settings: object
    task: asyncio.Task[None]


class Delivery:
    """Also sends reminders, and raises the alerts about outputs."""

    def __init__(
        self,
        outbox: Outbox,
        present: Present,
        store: DeliveryStore | None = None,
        silence_for: SilenceFor | None = None,
    ) -> None:
        """`present.firing` includes the conditions that `announce` holds back. By default, every silence applies."""
        self.outbox = outbox
        self._present = present
        self._store = store or DeliveryStore()
        try:
            self._state = msgspec.json.decode(self._store.saved, type=_SavedState)
        except msgspec.DecodeError:
            self._state = _SavedState()
        self.silences = SilenceCheck(
            self._state.held,
            self._save,
            silence_for or (lambda message, wall: present.marks().silence_for(message, wall)),
        )
        self._settings = Settings()
        self._running: dict[str, _RunningOutput] = {}
        self._ticking: asyncio.Task[None] | None = None
        self._reminders_begin_t = 0.0
        # Earlier releases did not store these among the alerts.
        for message in self.silences.announced(list(self._state.failing.values())):
            self._store.record(AlertChange(as_alert(message), announce=False))

    def apply(self, outputs: list[Output], settings: Settings) -> None:
        """Start, restart and stop outputs to match. One that is restarted keeps its queue."""
        if settings.notify.repeat and settings.notify != self._settings.notify:
            self._reminders_begin_t = time.monotonic() + reminders.settling_time(settings.notify.repeat)
        self._settings = settings
        names = [output.name for output in outputs]
        known = {*self._state.outputs, *self.outbox.queues}
        for name in self._running.keys() - names:
            self._running.pop(name).task.cancel()
        self.outbox.use(names)
        self.outbox.edit_with(None if settings.outputs.excerpts else without_excerpts)
        for output in outputs:
            self._start(output)
        severities = [output.min_severity for output in outputs if output.needs_recent and output.min_severity]
        if settings.notify.repeat:
            severities.append(reminders.least_severity(settings.notify))
            names.append(_REMINDERS)
        self.outbox.recent_severity = min(severities, key=RANK.__getitem__, default=None)
        self.outbox.hand_over([output.name for output in outputs if output.name not in known])
        self._remember_outputs(names, known)
        if self._ticking is None:
            self._ticking = asyncio.create_task(self._keep_ticking())

    def announce(self, messages: Iterable[Message], wall: float, about: str | None = None) -> None:
        """Pass alerts from outside the engine through the silences. The output that they are `about` gets none."""
        for message in messages:
            change = self.silences.judge(message, wall)
            if not message.reminder:
                self._store.record(change)
            if change.announce:
                self.outbox.stage(message, skip=about or self._failing_output(message))
        self._store.commit()
        self.outbox.release()

    def firing(self) -> list[Message]:
        """Every condition that was announced and has not resolved."""
        return self.silences.announced(self._conditions())

    def healthy(self) -> bool:
        """False also once every output that could page is failing, since then only the heartbeat can tell."""
        paging = {name for name, queue in self.outbox.queues.items() if queue.output.leaves_host}
        return self._present.healthy() and (not paging or bool(paging - self._state.failing.keys()))

    def present_for(self, name: str) -> Present:
        """The present with only the alerts that one output may show."""
        return dataclasses.replace(
            self._present,
            firing=partial(self._firing_for, name),
            recent=partial(self._recent_for, name),
            healthy=self.healthy,
        )

    def tick(self, t: float, wall: float) -> None:
        """`t` is on the monotonic clock."""
        self._check_outputs(t, wall)
        if self.silences.held:
            self.announce(self.silences.no_longer_silenced(self._conditions(), wall), wall)
        if self._settings.notify.repeat and t >= self._reminders_begin_t:
            self._remind(self._settings.notify.repeat, wall)

    async def stop(self, patience: float) -> None:
        """Give working outputs a moment to empty their queues. The rest stays stored."""
        if self._ticking:
            self._ticking.cancel()
        for _ in range(int(patience / _DRAIN_POLL)):
            if not any(queue.waiting and not queue.view().error for queue in self.outbox.queues.values()):
                break
            await asyncio.sleep(_DRAIN_POLL)
        tasks = [running.task for running in self._running.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1.5)

    # Running outputs

    def _start(self, output: Output) -> None:
        queue = self.outbox.queues[output.name]
        queue.output = output
        queue.on_drop = partial(self._announce_set_aside, output.name)
        before = self._running.get(output.name)
        if before is None or before.settings != output.settings:
            task = asyncio.create_task(self._keep_serving(output, queue, before.task if before else None))
            self._running[output.name] = _RunningOutput(output.settings, task)

    async def _keep_serving(self, output: Output, queue: OutputQueue, predecessor: asyncio.Task[None] | None) -> None:
        if predecessor:
            predecessor.cancel()
            await asyncio.wait([predecessor])
        present = self.present_for(output.name)
        pause = output.first_pause
        while True:
            began = time.monotonic()
            problem = None
            try:
                await output.serve(queue, present)
            except OutputError as error:
                problem = str(error)
            except Exception as error:  # noqa: BLE001 - a bug in one output must not stop the others
                # Only the type: a library's message may quote a URL with its token.
                problem = f"unexpected {type(error).__name__}"
            if queue.failing_since is None and time.monotonic() - began > _STEADY:
                pause = output.first_pause
            queue.report(problem)
            await asyncio.sleep(output.first_pause)
            await queue.wait(pause - output.first_pause)
            pause = min(2 * pause, output.longest_pause)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(self._present.until_next_look())
            self.tick(time.monotonic(), time.time())

    def _remember_outputs(self, names: list[str], known: set[str]) -> None:
        last = self.outbox.last_recent
        # After a restart, numbers go on from the highest that is still stored.
        added_after = {
            name: min(self._state.added_after.get(name, 0 if name in known else last), last) for name in names
        }
        if (names, added_after) != (self._state.outputs, self._state.added_after):
            self._state.outputs = names
            self._state.added_after = added_after
            self._save()

    def _save(self) -> None:
        self._store.save(msgspec.json.encode(self._state).decode())

    # The present

    def _conditions(self) -> list[Message]:
        return [*self._present.firing(), *self._state.failing.values()]

    def _firing_for(self, name: str) -> list[Message]:
        firing = self._shown_to(name, self.firing())
        return firing if self._settings.outputs.excerpts else [without_excerpts(message) for message in firing]

    def _recent_for(self, name: str) -> list[Message]:
        return self._shown_to(name, self._recent_since_adding(name))

    def _recent_since_adding(self, name: str) -> list[Message]:
        return self.outbox.recent(after=self._state.added_after.get(name, 0))

    def _shown_to(self, name: str, messages: list[Message]) -> list[Message]:
        """An output is never told of its own failure. One that has just been removed is told nothing."""
        queue = self.outbox.queues.get(name)
        least = queue.output.min_severity if queue else None
        own_failure = (self._settings.watch.host, {"output": name})
        return [
            message
            for message in messages
            if is_loud_enough(message, least)
            and not (message.rule == OUTPUT_FAILING.name and (message.host, message.context) == own_failure)
        ]

    # Alerts about outputs

    def _check_outputs(self, t: float, wall: float) -> None:
        failing = self._state.failing
        for name, alert in list(failing.items()):
            queue = self.outbox.queues.get(name)
            # After a restart an output has not failed yet, but that alone is no recovery.
            if queue is None or (queue.has_worked and queue.failing_since is None):
                del failing[name]
                self._save()
                self.announce([resolved(alert, wall)], wall, about=name)
        for name, queue in self.outbox.queues.items():
            if name in failing or queue.failing_since is None:
                continue
            seconds = t - queue.failing_since
            if seconds >= self._settings.outputs.failing_after:
                alert = output_failing(name, queue.view().error or "", seconds, self._settings.watch.host, wall)
                failing[name] = replace(alert, labels=self._settings.labels)
                self._save()
                self.announce([failing[name]], wall)

    def _failing_output(self, message: Message) -> str | None:
        return next((name for name, alert in self._state.failing.items() if alert.key == message.key), None)

    def _announce_set_aside(self, name: str, message: Message, reason: str) -> None:
        # Otherwise two outputs that refuse such notices would keep each other busy for ever.
        if message.rule != MESSAGE_SET_ASIDE.name:
            wall = time.time()
            alert = message_set_aside(name, message, reason, self._settings.watch.host, wall)
            self.announce([replace(alert, labels=self._settings.labels)], wall, about=name)

    # Reminders

    def _remind(self, every: float, wall: float) -> None:
        findings = [message for message in self._recent_since_adding(_REMINDERS) if message.kind == "finding"]
        newest = {message.key: message for message in (*findings, *self.firing())}
        least = reminders.least_severity(self._settings.notify)
        marks = self._present.marks()
        pages = [marks.mark(message, wall) for message in newest.values() if is_loud_enough(message, least)]
        told, due = reminders.next_round(self._state.told, pages, every, wall)
        if told == self._state.told:
            return
        # A reminder may still be waiting when its alert is acknowledged.
        for queue in self.outbox.queues.values():
            for number, message in list(queue.waiting.items()):
                if message.reminder and key_of(message) not in told:
                    queue.remove(number)
        self._state.told = told
        self._save()
        for reminder in due:
            log.info("reminder", host=reminder.host, alert_id=reminder.id, number=reminder.reminder)
        self.announce(due, wall)
