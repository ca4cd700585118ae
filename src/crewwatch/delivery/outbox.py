"""The outbox: a bounded queue for each output, in memory and mirrored in the store."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import structlog

from crewwatch.core.alerting.messages import Message, OutputView, one_line
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.units import iso
from crewwatch.delivery.base import RECENT_FOR

# Told of each change to a queue: the output's name, the number, and the message or None once it has left.
Mirror = Callable[[str, int, Message | None], None]
_MOST_RECENT = 1000
log = structlog.get_logger()


class Queue:
    """One output's `Feed`. When it is full, the oldest of the least severe messages goes."""

    def __init__(self, name: str, limit: int, stored: dict[int, Message], mirror: Mirror) -> None:
        self.name = name
        self.limit = limit
        self.waiting = stored
        self.failing_since: float | None = None  # on the monotonic clock
        self.has_worked = False  # since this process started
        # `Delivery` sets these once an output serves the queue.
        self.min_severity: Severity | None = "low"
        self.pages_people = False  # only then does it take reminders, and leave out what is acknowledged
        self.on_drop: Callable[[Message, str], None] = lambda _message, _reason: None
        self.kept: Queue | None = None  # holds the messages for `recent`; nothing is sent from it
        self._edit: Callable[[Message], Message] | None = None
        self._mirror = mirror
        self._staged: dict[int, Message] = {}
        self._number = max(stored, default=0)
        self._arrived = asyncio.Event()
        self._view = OutputView()
        self._warned_of_overflow = False

    def stage(self, message: Message) -> None:
        """Queue a message. The output sees it only after `release`, so that it can be stored first."""
        if self.min_severity is None or RANK[message.severity] < RANK[self.min_severity]:
            return
        if message.reminder and (not self.pages_people or self._holds(message)):
            return
        if message.acked_at and message.state == "firing" and self.pages_people:
            return
        if self._edit:
            message = self._edit(message)
        self._number += 1
        self._staged[self._number] = message
        self._mirror(self.name, self._number, message)
        if self.kept and (message.kind == "finding" or message.state == "resolved"):
            self.kept.stage(message)

    def _holds(self, message: Message) -> bool:
        """Reminders must not pile up behind an output that is down."""
        return any(other.key == message.key for other in self.waiting.values())

    def edit_with(self, edit: Callable[[Message], Message] | None) -> None:
        """Change every message before the output sees it, those that are queued already included."""
        self._edit = edit
        if self.kept:
            self.kept.edit_with(edit)
        if edit:
            for messages in (self.waiting, self._staged):
                messages.update({number: edit(message) for number, message in messages.items()})

    def release(self) -> None:
        if not self._staged:
            return
        self.waiting.update(self._staged)
        self._staged = {}
        self._arrived.set()
        if self.kept:
            self.kept.release()
        excess = len(self.waiting) - self.limit
        if excess <= 0:
            return
        least_severe_first = sorted(self.waiting, key=lambda number: RANK[self.waiting[number].severity])
        for number in least_severe_first[:excess]:
            self.remove(number)
        self._view.dropped += excess
        if not self._warned_of_overflow:
            self._warned_of_overflow = True
            log.warning("outbox_full", output=self.name, limit=self.limit, effect="dropping low alerts first")

    def hand_over(self, successors: "list[Queue]") -> None:
        """Move the waiting messages to the queues of the outputs that replace this one."""
        for number, message in list(self.waiting.items()):
            self.remove(number)
            for successor in successors:
                successor.stage(message)
        for successor in successors:
            successor.release()

    def recent(self) -> list[Message]:
        """Also forgets those that are too old, and the least severe of too many."""
        if self.kept is None:
            return []
        kept = self.kept.waiting
        too_old = iso(time.time() - RECENT_FOR)
        for number in [number for number, message in kept.items() if message.at < too_old]:
            self.kept.remove(number)
        if len(kept) > _MOST_RECENT:
            for number in sorted(kept, key=lambda number: RANK[kept[number].severity])[:-_MOST_RECENT]:
                self.kept.remove(number)
        return list(kept.values())

    def view(self) -> OutputView:
        self._view.waiting = len(self.waiting)
        return self._view

    async def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrived.wait()
        self._arrived.clear()

    def wake(self) -> None:
        self._arrived.set()

    def sent(self, number: int) -> None:
        if self.remove(number):
            self._view.sent += 1
        if not self.waiting:
            self._warned_of_overflow = False

    def drop(self, number: int, reason: str) -> None:
        message = self.remove(number)
        if message is None:
            return
        self._view.dropped += 1
        log.error(
            "message_dropped",
            output=self.name,
            alert_id=message.id,
            rule=message.rule,
            reason=reason,
            text=one_line(message),
        )
        self.on_drop(message, reason)

    def report(self, problem: str | None) -> None:
        if not problem:
            self.failing_since = None
            self.has_worked = True
        elif self.failing_since is None:
            self.failing_since = time.monotonic()
        if problem == self._view.error:
            return
        self._view.error = problem
        if problem:
            log.warning("output_down", output=self.name, reason=problem, waiting=len(self.waiting))
        else:
            log.info("output_up", output=self.name)

    def remove(self, number: int) -> Message | None:
        """Take a message out without counting it. Returns None if it had already left."""
        message = self.waiting.pop(number, None)
        if message is not None:
            self._mirror(self.name, number, None)
        return message
