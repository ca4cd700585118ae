"""Sending one target its notifications."""

import asyncio
from collections.abc import Iterable
from functools import partial
from itertools import islice

from crewwatch.config.model import Notify as Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.delivery.base import Feed, Live
from crewwatch.delivery.deadlines import Requests
from crewwatch.delivery.outputs.notify.targets import Refusal, Target
from crewwatch.delivery.outputs.notify.text import without_details

_DEADLINE = 30.0
# These may blame the text, though a wrong URL can get them too.
_PERHAPS_THE_TEXT = {400, 413, 422}
_RATE_LIMITED = 429
# Whatever the refusal, the text is suspected after this many in a row: a mail server gives no HTTP status.
_SUSPECT_EVERY = 5

# Waiting messages, by their number in the queue.
Batch = dict[int, Message]


class Notifier:
    """A burst becomes one notification, and `notify.interval` passes before the next."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.name = target.name
        self.min_severity = settings.min_severity
        self._target = target
        self._settings = settings
        self._requests = Requests(target.description, _DEADLINE)

    async def serve(self, feed: Feed, _: Live) -> None:
        refusals = 0
        while True:
            while not feed.waiting:
                await feed.wait()
            if self._target.keeps_incidents:
                batch = dict(islice(feed.waiting.items(), 1))
            else:
                await asyncio.sleep(self._settings.group_wait)
                batch = dict(feed.waiting)
            refusal = await self._deliver(feed, batch) if batch else None
            if refusal:
                refusals += 1
                if _suspects_the_text(refusal, refusals):
                    await self._deliver_in_parts(feed, batch)
            if refusal and batch.keys() & feed.waiting.keys():
                feed.report(self._problem(refusal))
                # Retries count against a service's rate limit too.
                await asyncio.sleep(max(self._settings.interval, 1.0))
            else:
                refusals = 0
                feed.report(None)
                await asyncio.sleep(0 if self._target.keeps_incidents else self._settings.interval)

    async def _deliver(self, feed: Feed, batch: Batch) -> Refusal | None:
        refusal = await self._send(batch.values())
        if refusal is None:
            for number in batch:
                feed.sent(number)
        return refusal

    async def _deliver_in_parts(self, feed: Feed, batch: Batch) -> None:
        """Narrow a refused batch down to the alert at fault, and page for that one without its text."""
        if halves := _halves(batch):
            refused = [half for half in halves if await self._deliver(feed, half)]
            if len(refused) < len(halves):
                for half in refused:
                    await self._deliver_in_parts(feed, half)
                return
        if await self._send(map(without_details, batch.values())):
            return  # it refuses any text, so everything stays queued
        # Once more, since the service may have recovered just now.
        if refusal := await self._deliver(feed, batch):
            for number in batch:
                feed.drop(number, f"{self._problem(refusal)}, so it was sent without its details")

    async def _send(self, messages: Iterable[Message]) -> Refusal | None:
        """Raises SinkError if the service does not answer in time."""
        # A service that keeps incidents reminds people itself. Our reminder would reopen one that somebody has closed.
        news = [message for message in messages if not (message.reminder and self._target.keeps_incidents)]
        return await self._requests.run(partial(self._target.send, news)) if news else None

    def _problem(self, refusal: Refusal) -> str:
        if refusal.network_fault:
            return f"cannot reach {self._target.description}: {refusal.network_fault}"
        if refusal.status is None:
            return "the service did not accept the notification"
        return f"{self._target.description} answered HTTP {refusal.status}"


def _suspects_the_text(refusal: Refusal, refusals: int) -> bool:
    if refusals == 1:
        return refusal.status in _PERHAPS_THE_TEXT
    return refusals % _SUSPECT_EVERY == 0 and refusal.status != _RATE_LIMITED


def _halves(batch: Batch) -> list[Batch]:
    """Empty for a single alert. An alert's messages stay together, so that its end cannot overtake its start."""
    alerts = list(dict.fromkeys(message.key for message in batch.values()))
    if len(alerts) < 2:
        return []
    older = set(alerts[: len(alerts) // 2])
    first = {number: message for number, message in batch.items() if message.key in older}
    return [first, {number: message for number, message in batch.items() if number not in first}]
