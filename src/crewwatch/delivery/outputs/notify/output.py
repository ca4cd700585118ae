"""Sending one target its notifications."""

from collections.abc import Sequence
from functools import partial

from crewwatch.config.model import Notify
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.delivery.base import OutputError
from crewwatch.delivery.outputs.http import PERHAPS_THE_MESSAGE, TimedRequests
from crewwatch.delivery.outputs.notify.targets import Target
from crewwatch.delivery.outputs.notify.text import without_details
from crewwatch.delivery.sending import BatchOutput, BatchRefusedError

_DEADLINE = 30.0
_RATE_LIMITED = 429


class NotifyOutput(BatchOutput):
    leaves_host = True
    pages_people = True

    def __init__(self, target: Target, settings: Notify) -> None:
        self.name = target.name
        self.settings = settings
        self.min_severity = settings.min_severity
        # Retries count against a service's rate limit too.
        self.first_pause = self.longest_pause = max(settings.interval, 1.0)
        if target.keeps_incidents:
            # Such a service reminds people itself. Our reminder would reopen an incident that somebody has closed.
            self.batch_size = 1
        else:
            self.gather = settings.group_wait
            self.interval = settings.interval
            self.takes_reminders = True
            self.takes_summary = True
        self._target = target
        self._requests = TimedRequests(target.description, _DEADLINE)

    async def send(self, batch: Sequence[Message]) -> None:
        """A daily summary is a notification of its own, after the alerts."""
        if alerts := [message for message in batch if message.rule != DAILY_SUMMARY.name]:
            await self._notify(alerts)
        for message in batch:
            if message.rule == DAILY_SUMMARY.name:
                await self._notify([message])

    async def _notify(self, batch: Sequence[Message]) -> None:
        failure = await self._requests.run(partial(self._target.send, batch))
        if failure is None:
            return
        if failure.network_fault:
            raise OutputError(f"cannot reach {self._target.description}: {failure.network_fault}")
        if failure.status is None:
            # A mail server that refuses a text gives no HTTP status.
            raise BatchRefusedError("the service did not accept the notification", unlikely=True)
        problem = f"{self._target.description} answered HTTP {failure.status}"
        if failure.status == _RATE_LIMITED:
            raise OutputError(problem)
        raise BatchRefusedError(problem, unlikely=failure.status not in PERHAPS_THE_MESSAGE)

    def stand_ins(self, refused: Sequence[Message]) -> list[Message]:
        return [without_details(message) for message in refused]
