"""Running the outputs, each on its own, so that none can delay another."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.marks import Marks, key_of
from crewwatch.core.alerting.messages import Message, RunView, resolved
from crewwatch.core.alerting.notices import MESSAGE_SET_ASIDE
from crewwatch.delivery import alerts as output_alerts
from crewwatch.delivery.base import Live, Sink, SinkError
from crewwatch.delivery.configured import Output
from crewwatch.delivery.outbox import Queue
from crewwatch.delivery.reminders import Reminders, next_round
from crewwatch.delivery.state import DeliveryState, Told
from crewwatch.delivery.withholding import without_excerpts

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
# An output that served for this long before it failed is tried again after the shortest pause.
_STEADY = 15.0
_HEALTH_EVERY = 1.0
_DRAIN_POLL = 0.02
log = structlog.get_logger()


class Memory(NamedTuple):
    """Where `Delivery` keeps a short text across restarts: the last one saved, and how to save the next."""

    saved: str = ""
    save: Callable[[str], None] = lambda _text: None


class _Running(NamedTuple):
    settings: object
    task: asyncio.Task[None]


class Delivery:
    """Also announces, on the other outputs, an output that keeps failing and a message that is set aside.

    With `notify.repeat` it sends reminders too.
    """

    def __init__(
        self,
        live: Live,
        new_queue: Callable[[str], Queue],
        queues: dict[str, Queue],
        memory: Memory | None = None,
        *,
        is_watching: Callable[[], bool] = lambda: True,
        marks: Callable[[], Marks] = Marks,
    ) -> None:
        """`queues` starts with every queue that has stored messages. From `apply` on, it holds those in use.

        The heartbeat stops while `is_watching` is false.
        """
        self._is_watching = is_watching
        self.marks = marks
        self._leaving_host: list[str] = []
        self._silenced_failures: set[str] = set()  # outputs whose `output_failing` a silence holds back
        self.queues = queues
        self._live = live
        self._new_queue = new_queue
        self._memory = memory or Memory()
        self._remembered = DeliveryState.parse(self._memory.saved)
        self._settings = Settings()
        self._running: dict[str, _Running] = {}
        self._unused: dict[str, Queue] = {}  # of outputs that were removed; their messages stay stored
        self._health_check: asyncio.Task[None] | None = None

    def apply(self, outputs: list[Output], settings: Settings) -> None:
        """Start, restart and stop sinks to match. A sink that is restarted keeps its queue."""
        self._settings = settings
        if every := settings.notify.repeat:
            reminders = Reminders(every, settings.notify.min_severity, partial(self._remind, every))
            outputs = [*outputs, Output(reminders, settings.notify, keeps_recent=True)]
        names = [output.sink.name for output in outputs]
        known = {*self._remembered.outputs, *self.queues}
        for name in self._running.keys() - names:
            self._running.pop(name).task.cancel()
        for name in self.queues.keys() - names:
            self._unused[name] = self.queues.pop(name)
        for output in outputs:
            self._start(output)
        for queue in self.queues.values():
            queue.edit_with(None if settings.outputs.excerpts else without_excerpts)
        self._leaving_host = [output.sink.name for output in outputs if output.leaves_host]
        self._hand_over([name for name in names if name not in known])
        if names != self._remembered.outputs:
            self._remembered.outputs = names
            self._save()
        if self._health_check is None:
            self._health_check = asyncio.create_task(self._keep_checking_health())

    def firing(self, *, except_about: str | None = None) -> list[Message]:
        """The `output_failing` alerts that have not resolved."""
        return [alert for name, alert in self._remembered.failing.items() if name != except_about]

    def healthy(self) -> bool:
        """False also once every output that could page is failing, since then only the heartbeat can tell."""
        if not self._is_watching():
            return False
        failing = self._remembered.failing.keys() | self._silenced_failures
        return not self._leaving_host or any(name not in failing for name in self._leaving_host)

    def firing_for(self, output: str) -> list[Message]:
        """Every firing condition, as one output may show it."""
        firing = [*self._live.firing(), *self.firing(except_about=output)]
        return firing if self._settings.outputs.excerpts else [without_excerpts(message) for message in firing]

    def recent_findings(self) -> list[Message]:
        """Those that some output still keeps."""
        recent = [message for queue in self.queues.values() for message in queue.recent()]
        return [message for message in recent if message.kind == "finding"]

    def _remind(self, every: float, pages: list[Message]) -> None:
        told, due = next_round(self._remembered.told, pages, every, time.time())
        if told != self._remembered.told:
            self._withdraw_reminders(keep=told)
            self._remembered.told = told
            self._save()
        for reminder in due:
            log.info("reminder", host=reminder.host, alert_id=reminder.id, number=reminder.reminder)
            is_about_our_output = reminder.id in {alert.id for alert in self.firing()}
            self._announce(reminder, about=str(reminder.context["output"]) if is_about_our_output else None)

    def _withdraw_reminders(self, keep: dict[str, Told]) -> None:
        """A reminder may still be waiting when its alert is acknowledged."""
        for queue in self.queues.values():
            for number, message in list(queue.waiting.items()):
                if message.reminder and key_of(message) not in keep:
                    queue.remove(number)

    def check_health(self, t: float, wall: float) -> None:
        """Announce the outputs that keep failing, and those that recover. `t` is on the monotonic clock."""
        failing = self._remembered.failing
        self._silenced_failures.clear()
        for name, alert in list(failing.items()):
            queue = self.queues.get(name)
            # After a restart an output has not failed yet, but that alone is no recovery.
            if queue is None or (queue.has_worked and queue.failing_since is None):
                del failing[name]
                self._save()
                self._announce(resolved(alert, wall), about=name)
        for name, queue in self.queues.items():
            if name in failing or queue.failing_since is None:
                continue
            seconds = t - queue.failing_since
            if seconds >= self._settings.outputs.failing_after:
                problem = queue.view().error or ""
                alert = output_alerts.failing(name, problem, seconds, self._settings.watch.host, wall)
                if self.marks().silence_for(alert, wall):
                    self._silenced_failures.add(name)
                    continue
                failing[name] = replace(alert, labels=self._settings.labels)
                self._save()
                self._announce(failing[name], about=name)

    async def stop(self, patience: float) -> None:
        """Give working outputs a moment to empty their queues. The rest stays stored."""
        if self._health_check:
            self._health_check.cancel()
        for _ in range(int(patience / _DRAIN_POLL)):
            if not any(queue.waiting and not queue.view().error for queue in self.queues.values()):
                break
            await asyncio.sleep(_DRAIN_POLL)
        tasks = [running.task for running in self._running.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1.5)

    def _start(self, output: Output) -> None:
        name = output.sink.name
        before = self._running.get(name)
        if before and before.settings == output.settings:
            return
        if name in self._unused:
            self.queues[name] = self._unused.pop(name)
        elif name not in self.queues:
            self.queues[name] = self._new_queue(name)
        queue = self.queues[name]
        queue.min_severity = output.sink.min_severity
        queue.pages_people = output.pages_people
        queue.on_drop = partial(self._announce_set_aside, name)
        if output.keeps_recent and queue.kept is None:
            kept = f"recent:{name}"
            queue.kept = self._unused.pop(kept, None) or self._new_queue(kept)
        task = asyncio.create_task(self._keep_serving(output.sink, queue, before.task if before else None))
        self._running[name] = _Running(output.settings, task)

    def _hand_over(self, added: list[str]) -> None:
        """A queue's name depends on its URL, so an output whose URL was corrected comes back under a new name.

        Only new outputs take over a backlog. The others have had the same messages already.
        """
        for name in list(self._unused):
            successors = [self.queues[new] for new in added if _kind(new) == _kind(name)]
            if successors:
                self._unused.pop(name).hand_over(successors)

    def _save(self) -> None:
        self._memory.save(msgspec.json.encode(self._remembered).decode())

    def _announce(self, message: Message, about: str | None) -> None:
        for name, queue in self.queues.items():
            if name != about:
                queue.stage(message)
                queue.release()

    def _announce_set_aside(self, output: str, message: Message, reason: str) -> None:
        # Otherwise two outputs that refuse such notices would keep each other busy for ever.
        if message.rule == MESSAGE_SET_ASIDE.name:
            return
        wall = time.time()
        alert = output_alerts.set_aside(output, message, reason, self._settings.watch.host, wall)
        if not self.marks().silence_for(alert, wall):
            self._announce(replace(alert, labels=self._settings.labels), about=output)

    async def _keep_checking_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_EVERY)
            self.check_health(time.monotonic(), time.time())

    async def _keep_serving(self, sink: Sink, queue: Queue, predecessor: asyncio.Task[None] | None) -> None:
        if predecessor:
            predecessor.cancel()
            await asyncio.wait([predecessor])
        present = _PresentForOutput(self._live, self, sink.name)
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                await sink.serve(queue, present)
            except SinkError as error:
                queue.report(str(error))
            except Exception as error:  # noqa: BLE001 - a bug in one output must not stop the others
                # Only the type: a library's message may quote a URL with its token.
                queue.report(f"unexpected {type(error).__name__}")
            pause = _FIRST_PAUSE if time.monotonic() - began > _STEADY else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)


class _PresentForOutput:
    """The present as one output sees it, which includes the alerts about other outputs."""

    def __init__(self, live: Live, delivery: Delivery, output: str) -> None:
        self._live = live
        self._delivery = delivery
        self._output = output

    def firing(self) -> list[Message]:
        return self._delivery.firing_for(self._output)

    def healthy(self) -> bool:
        return self._delivery.healthy()

    def marks(self) -> Marks:
        return self._delivery.marks()

    def run_views(self) -> list[RunView]:
        return self._live.run_views()

    def cost_today(self) -> float:
        return self._live.cost_today()

    def usage_by_day(self) -> Mapping[str, bytes]:
        return self._live.usage_by_day()


def _kind(name: str) -> str:
    """`notify` for `notify-json-1a2b3c`."""
    return name.partition("-")[0]
