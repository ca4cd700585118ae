"""The outbox: a bounded queue for each output, and the recent alerts. It is in memory, and mirrored in the store."""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

import structlog

from crewwatch.core.alerting.messages import Message, OutputView, one_line
from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.units import iso
from crewwatch.delivery.base import RECENT_FOR, Output

# Told of each change to a list: its name, the number, and the message or None once it has left.
Mirror = Callable[[str, int, Message | None], None]
_RECENT = "recent"
_MOST_RECENT = 1000
log = structlog.get_logger()


def is_loud_enough(message: Message, min_severity: Severity | None) -> bool:
    return min_severity is not None and RANK[message.severity] >= RANK[min_severity]


class StoredMessages:
    """Numbered messages that outlast a restart. Of too many, the oldest of the least severe go."""

    def __init__(self, name: str, limit: int, stored: dict[int, Message], mirror: Mirror) -> None:
        self.name = name
        self.limit = limit
        self.waiting: dict[int, Message] = {}  # oldest first; take a copy before awaiting anything
        self.last_number = max(stored, default=0)
        self._mirror = mirror
        self._staged: dict[int, Message] = {}
        self._by_severity: dict[Severity, OrderedDict[int, None]] = {
            severity: OrderedDict() for severity in sorted(RANK, key=RANK.__getitem__)
        }
        self._per_alert: Counter[tuple[str, str]] = Counter()
        self._take_in(stored)

    def stage(self, message: Message) -> None:
        """It shows in `waiting` only after `release`, so that it can be stored first."""
        self.last_number += 1
        self._staged[self.last_number] = message
        self._mirror(self.name, self.last_number, message)

    def release(self) -> None:
        if self._staged:
            self._take_in(self._staged)
            self._staged = {}
            self._after_release()

    def remove(self, number: int) -> Message | None:
        """Returns None if it had already left."""
        message = self.waiting.pop(number, None)
        if message is None:
            return None
        del self._by_severity[message.severity][number]
        self._per_alert[message.key] -= 1
        if not self._per_alert[message.key]:
            del self._per_alert[message.key]
        self._mirror(self.name, number, None)
        return message

    def remove_alert(self, key: tuple[str, str]) -> None:
        if key in self._per_alert:
            for number in [number for number, message in self.waiting.items() if message.key == key]:
                self.remove(number)

    def take_all(self) -> list[Message]:
        self.release()
        messages = list(self.waiting.values())
        for number in list(self.waiting):
            self.remove(number)
        return messages

    def edit_all(self, edit: Callable[[Message], Message]) -> None:
        for messages in (self.waiting, self._staged):
            messages.update({number: edit(message) for number, message in messages.items()})

    def store_again(self) -> None:
        for number, message in (self.waiting | self._staged).items():
            self._mirror(self.name, number, message)

    def _take_in(self, messages: dict[int, Message]) -> None:
        self.waiting.update(messages)
        for number, message in messages.items():
            self._by_severity[message.severity][number] = None
            self._per_alert[message.key] += 1

    def _after_release(self) -> None:
        for numbers in self._by_severity.values():
            while numbers and len(self.waiting) > self.limit:
                self.remove(next(iter(numbers)))


class OutputQueue(StoredMessages):
    """One output's messages, and how it is doing. A message stays until the output has taken it."""

    def __init__(self, name: str, limit: int, stored: dict[int, Message], mirror: Mirror) -> None:
        super().__init__(name, limit, stored, mirror)
        self.failing_since: float | None = None  # on the monotonic clock
        self.has_worked = False  # since this process started
        # `Delivery` sets these once an output serves the queue.
        self.output = Output()
        self.on_drop: Callable[[Message, str], None] = lambda _message, _reason: None
        self._arrived = asyncio.Event()
        self._view = OutputView()
        self._warned_of_overflow = False

    def stage(self, message: Message) -> None:
        """Leaves out what the output does not take."""
        is_wanted_summary = message.rule == DAILY_SUMMARY.name and self.output.takes_summary
        if not (is_wanted_summary or is_loud_enough(message, self.output.min_severity)):
            return
        # Reminders must not pile up behind an output that is down.
        if message.reminder and (not self.output.takes_reminders or message.key in self._per_alert):
            return
        if message.acked_at and message.state == "firing" and self.output.pages_people:
            return
        super().stage(message)

    def view(self) -> OutputView:
        self._view.waiting = len(self.waiting)
        return self._view

    async def wait(self, seconds: float | None = None) -> None:
        """Until something has been queued since the last call, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrived.wait()
        self._arrived.clear()

    def wake(self) -> None:
        """End the `wait` now, since the output has other work."""
        self._arrived.set()

    def sent(self, number: int) -> None:
        if self.remove(number):
            self._view.sent += 1
        if not self.waiting:
            self._warned_of_overflow = False

    def drop(self, number: int, reason: str) -> None:
        """Set aside a message that can never be accepted. It is counted, logged and announced on the other outputs.

        If the output might take it later, or after a change of settings, leave it waiting and `report` the problem.
        """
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
        """Say what is wrong with the output, or that it has just worked. A problem that lasts raises an alert."""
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

    def _after_release(self) -> None:
        self.wake()
        excess = len(self.waiting) - self.limit
        if excess <= 0:
            return
        super()._after_release()
        self._view.dropped += excess
        if not self._warned_of_overflow:
            self._warned_of_overflow = True
            log.warning("outbox_full", output=self.name, limit=self.limit, effect="dropping low alerts first")


class Outbox:
    def __init__(self, limit: int, stored: dict[str, dict[int, Message]], mirror: Mirror) -> None:
        """`stored` has the messages that the mirror was told of before a restart, by name."""
        self.queues = {name: OutputQueue(name, limit, stored[name], mirror) for name in stored if name != _RECENT}
        self.recent_severity: Severity | None = None  # the least that is kept in `recent`; None keeps nothing
        self._limit = limit
        self._mirror = mirror
        self._unused: dict[str, OutputQueue] = {}  # of outputs that were removed; their messages stay stored
        self._recent = StoredMessages(_RECENT, _MOST_RECENT, stored.get(_RECENT, {}), mirror)
        self._edit: Callable[[Message], Message] | None = None

    def stage(self, message: Message, skip: str | None = None) -> None:
        """Queue a message for every output but `skip`. They see it after `release`."""
        if self._edit:
            message = self._edit(message)
        for name, queue in self.queues.items():
            if name != skip:
                queue.stage(message)
        is_past = message.kind == "finding" or message.state == "resolved"
        if is_past and not message.reminder and is_loud_enough(message, self.recent_severity):
            self._recent.stage(message)

    def update_recent(self, message: Message) -> None:
        """Bring a finding up to date where it is retained or reminded of, without announcing it."""
        if is_loud_enough(message, self.recent_severity):
            self._recent.remove_alert(message.key)
            self._recent.stage(self._edit(message) if self._edit else message)

    def release(self) -> None:
        self._recent.release()
        for queue in self.queues.values():
            queue.release()

    def recent(self, after: int = 0) -> list[Message]:
        """The last day's findings and resolves, or those that came `after` an earlier `last_recent`."""
        too_old = iso(time.time() - RECENT_FOR)
        for number in [number for number, message in self._recent.waiting.items() if message.at < too_old]:
            self._recent.remove(number)
        return [message for number, message in self._recent.waiting.items() if number > after]

    @property
    def last_recent(self) -> int:
        return self._recent.last_number

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        for queue in (*self.queues.values(), *self._unused.values()):
            queue.limit = limit

    def edit_with(self, edit: Callable[[Message], Message] | None) -> None:
        """Change every message before an output sees it, those that are queued already included."""
        self._edit = edit
        if edit:
            for messages in self._lists():
                messages.edit_all(edit)

    def store_again(self) -> None:
        """For a store that has been replaced by an empty one."""
        for messages in self._lists():
            messages.store_again()

    def use(self, names: Iterable[str]) -> None:
        """From now on, `queues` holds just these."""
        self._unused.update(self.queues)
        self.queues.clear()
        for name in names:
            queue = self._unused.pop(name, None)
            self.queues[name] = queue or OutputQueue(name, self._limit, {}, self._mirror)
        self._merge_old_recent_lists()

    def hand_over(self, added: list[str]) -> None:
        """A queue's name depends on its URL, so an output whose URL was corrected comes back under a new name.

        Only the outputs just `added` take over a backlog. The others have had the same messages already.
        """
        for name in list(self._unused):
            successors = [self.queues[new] for new in added if _kind(new) == _kind(name)]
            if successors:
                for message in self._unused.pop(name).take_all():
                    for successor in successors:
                        successor.stage(message)
        self.release()

    def _merge_old_recent_lists(self) -> None:
        """Earlier releases stored a list of recent alerts for each output, and a queue for reminders."""
        merged: dict[object, Message] = {}
        for name in [name for name in self._unused if name.startswith("recent:")]:
            merged |= {(message.key, message.revision): message for message in self._unused.pop(name).take_all()}
        if reminders := self._unused.pop("reminders", None):
            reminders.take_all()
        for message in sorted(merged.values(), key=lambda message: (message.at, message.revision)):
            self._recent.stage(message)
        self._recent.release()

    def _lists(self) -> list[StoredMessages]:
        return [self._recent, *self.queues.values(), *self._unused.values()]


def _kind(name: str) -> str:
    """`notify` for `notify-json-1a2b3c`."""
    return name.partition("-")[0]
