"""The delivery loop: batches, pauses, and finding the one message that a service refuses.

A refusal may be the message's fault or the service's, and a wrong URL looks like either. So a message is set aside only
if the service has just accepted something else, and then refuses that message again. Until then everything waits.
"""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from crewwatch.core.alerting.messages import Message
from crewwatch.delivery.base import Output, OutputError, Present, active_findings
from crewwatch.delivery.outbox import OutputQueue

_HANGS_AFTER = 10.0
_SUSPECT_EVERY = 5

# Messages by their number in the queue.
Numbered = dict[int, Message]


class BatchRefusedError(OutputError):
    """The service answered no, and the fault may be in a message.

    If that is `unlikely`, the messages are suspected only at every fifth refusal in a row.
    """

    def __init__(self, reason: str, *, unlikely: bool = False) -> None:
        super().__init__(reason)
        self.unlikely = unlikely


class BatchOutput(Output):
    batch_size: int | None = None  # None for all that are waiting
    gather = 0.0  # how long a message waits for others to join it
    interval = 0.0  # the least time between two rounds of sending
    # For a service that forgets: how often it is sent the active alerts again. Those have `reminder` set.
    repeat: float | None = None
    # For a local write, which has no deadline since a second try would write twice: what to report while it hangs.
    problem_if_slow: str | None = None
    _refusals_in_a_row = 0

    async def send(self, batch: Sequence[Message]) -> None:
        """Returning means sent. Raises BatchRefusedError if it was refused, and OutputError if the output is down."""
        raise NotImplementedError

    def stand_ins(self, refused: Sequence[Message]) -> list[Message] | None:
        """A batch that a working service is sure to accept, if there is one. It may be empty.

        An output without one must have a `batch_size` of 1, so that the next alert can show whether it works.
        """
        return None

    async def serve(self, queue: OutputQueue, present: Present, /) -> None:
        repeat_t = 0.0
        while True:
            if queue.waiting:
                await asyncio.sleep(self.gather)
                await self._send_waiting(queue)
                await asyncio.sleep(self.interval)
            elif self.repeat is None:
                await queue.wait()
            elif time.monotonic() < repeat_t:
                await queue.wait(repeat_t - time.monotonic())
            else:
                await self._send_active(queue, present)
                repeat_t = time.monotonic() + self.repeat

    async def _send_waiting(self, queue: OutputQueue) -> None:
        """A lone message that is refused is passed over, since the next one shows whose fault that was."""
        passed_over: dict[tuple[str, str], Numbered] = {}
        problem = ""
        for numbers in self._batches(list(queue.waiting)):
            # An alert's end must not overtake its start.
            batch = {
                number: message
                for number in numbers
                if (message := queue.waiting.get(number)) and message.key not in passed_over
            }
            if not batch:
                continue
            try:
                await self._deliver(queue, batch)
            except BatchRefusedError as refusal:
                if self.batch_size != 1:
                    raise
                passed_over[batch[numbers[0]].key] = batch
                problem = str(refusal)
                queue.report(problem)
                continue
            queue.report(None)
            for earlier in passed_over.values():
                await self._last_try(queue, earlier, ", though it works for other alerts")
            if passed_over:
                return
        if passed_over:
            raise OutputError(problem)

    async def _send_active(self, queue: OutputQueue, present: Present) -> None:
        """With none active, the empty batch still tests the connection."""
        active = [*present.firing(), *active_findings(present.recent())]
        # Numbers below zero are in no queue, so these are never counted or set aside.
        repeats = {-place: replace(message, reminder=1) for place, message in enumerate(active, 1)}
        for numbers in self._batches(list(repeats)) or [[]]:
            await self._deliver(queue, {number: repeats[number] for number in numbers})
        queue.report(None)

    def _batches(self, numbers: list[int]) -> list[list[int]]:
        size = self.batch_size or max(len(numbers), 1)
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]

    async def _deliver(self, queue: OutputQueue, batch: Numbered) -> None:
        """Returns once each message has been sent or set aside."""
        if refusal := await self._offer(queue, batch):
            self._refusals_in_a_row += 1
            if refusal.unlikely and self._refusals_in_a_row % _SUSPECT_EVERY:
                raise OutputError(str(refusal))
            await self._narrow_down(queue, batch, refusal)
        self._refusals_in_a_row = 0

    async def _narrow_down(self, queue: OutputQueue, batch: Numbered, refusal: BatchRefusedError) -> None:
        """Halve a refused batch until the alert at fault is alone. Raises the refusal if nothing is accepted."""
        halves = _halves(batch)
        refused = [half for half in halves if await self._offer(queue, half)]
        if len(refused) == len(halves):
            stand_ins = self.stand_ins(list(batch.values()))
            if stand_ins is None:
                raise refusal
            await self.send(stand_ins)
            if stand_ins or not halves:
                await self._last_try(queue, batch, ", so it was sent without its details" if stand_ins else "")
                return
        for half in refused:
            await self._narrow_down(queue, half, refusal)

    async def _last_try(self, queue: OutputQueue, batch: Numbered, remark: str) -> None:
        """The service has just accepted something else, but it may have recovered only that moment."""
        if refusal := await self._offer(queue, batch):
            for number in batch:
                queue.drop(number, f"{refusal}{remark}")

    async def _offer(self, queue: OutputQueue, batch: Numbered) -> BatchRefusedError | None:
        timer = None
        if self.problem_if_slow:
            timer = asyncio.get_running_loop().call_later(_HANGS_AFTER, queue.report, self.problem_if_slow)
        try:
            await self.send(list(batch.values()))
        except BatchRefusedError as refusal:
            return refusal
        finally:
            if timer:
                timer.cancel()
        for number in batch:
            queue.sent(number)
        return None


def _halves(batch: Numbered) -> list[Numbered]:
    """Empty for a single alert. An alert's messages stay together, so that its end cannot overtake its start."""
    alerts = list(dict.fromkeys(message.key for message in batch.values()))
    if len(alerts) < 2:
        return []
    older = set(alerts[: len(alerts) // 2])
    first = {number: message for number, message in batch.items() if message.key in older}
    return [first, {number: message for number, message in batch.items() if number not in first}]
