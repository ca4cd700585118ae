"""Running the outputs, each on its own, so that none can delay another."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from crewwatch.config import Settings
from crewwatch.daemon.outbox import Queue
from crewwatch.sinks.base import Live, Sink, SinkError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_POLL = 0.02
log = structlog.get_logger()


class Output(NamedTuple):
    sink: Sink
    settings: object  # a reload restarts the sink only if these changed


def notifiers(settings: Settings) -> list[Output]:
    from crewwatch.sinks.notify import Notifier

    return [Output(Notifier(url, settings.notify), settings.notify) for url in dict.fromkeys(settings.notify.urls)]


def relays(settings: Settings) -> list[Output]:
    """The outputs that a central subscriber can feed as well as a daemon. Raises UsageError."""
    outputs = notifiers(settings)
    if settings.alertmanager.url:
        from crewwatch.sinks.alertmanager import Alertmanager

        outputs.append(Output(Alertmanager(settings.alertmanager), settings.alertmanager))
    if settings.alert_file.path:
        from crewwatch.sinks.jsonl import JsonLines

        outputs.append(
            Output(JsonLines(settings.alert_file.path, settings.alert_file.min_severity), settings.alert_file)
        )
    return outputs


def configured(settings: Settings, instance: str) -> list[Output]:
    """Every output that the settings turn on. Only those are imported. Raises UsageError."""
    outputs = relays(settings)
    if settings.mqtt.url:
        from crewwatch.sinks.mqtt.sink import MqttSink

        host = settings.watch.host
        outputs.append(Output(MqttSink(settings.mqtt, host, instance), (settings.mqtt, host)))
    return outputs


class Delivery:
    def __init__(self, live: Live, new_queue: Callable[[str], Queue], queues: dict[str, Queue]) -> None:
        self._live, self._new_queue, self.queues = live, new_queue, queues
        self._running: dict[str, tuple[object, asyncio.Task[None]]] = {}

    def apply(self, outputs: list[Output]) -> None:
        """Start, restart and stop sinks to match. Queues outlive restarts."""
        before, self._running = self._running, {}
        added = [sink.name for sink, _ in outputs if sink.name not in self.queues]
        for sink, settings in outputs:
            running = before.pop(sink.name, None)
            if running is None or running[0] != settings:
                if sink.name not in self.queues:
                    self.queues[sink.name] = self._new_queue(sink.name)
                queue = self.queues[sink.name]
                queue.min_severity = sink.min_severity
                running = (
                    settings,
                    asyncio.create_task(self._keep_serving(sink, queue, running and running[1])),
                )
            self._running[sink.name] = running
        for _, task in before.values():
            task.cancel()
        for name in self.queues.keys() - self._running.keys():
            # A notifier is known by its URL, so one whose URL was mended comes back under another name.
            heirs = [self.queues[heir] for heir in added if heir.partition("-")[0] == name.partition("-")[0]]
            self.queues.pop(name).hand_over(heirs)

    async def stop(self, patience: float) -> None:
        """Give working outputs a moment to empty their queues. The rest stays stored."""
        for _ in range(int(patience / _POLL)):
            if not any(queue.waiting and not queue.view().error for queue in self.queues.values()):
                break
            await asyncio.sleep(_POLL)
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1.5)

    async def _keep_serving(self, sink: Sink, queue: Queue, predecessor: asyncio.Task[None] | None) -> None:
        if predecessor:
            predecessor.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await predecessor
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                await sink.serve(queue, self._live)
            except SinkError as error:
                queue.report(str(error))
            except Exception as error:  # noqa: BLE001 - a bug in one output must not stop the others
                # Only the type: a library's message may quote a URL with its token.
                queue.report(f"unexpected {type(error).__name__}")
            pause = _FIRST_PAUSE if time.monotonic() - began > 3 * _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
