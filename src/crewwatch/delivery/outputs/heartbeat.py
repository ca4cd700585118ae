"""Pinging a URL while all is well, so that a service outside can page when the pings stop."""

import asyncio
import re

from crewwatch.config.model import Heartbeat
from crewwatch.delivery.base import Output, OutputError, Present
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.outputs.http import Endpoint

_RETRY = 15.0
_CHECK_HEALTH_EVERY = 1.0
# Healthchecks answers 200 to a ping that it ignores, and gives the reason in brackets: `OK (not found)`.
_IGNORED = re.compile(r"OK \(([\w ]+)\)")


class HeartbeatOutput(Output):
    name = "heartbeat"
    min_severity = None

    def __init__(self, url: str, settings: Heartbeat) -> None:
        self.settings = settings
        self.first_pause = self.longest_pause = min(settings.interval, _RETRY)
        self._endpoint = Endpoint("the heartbeat service", url)
        self._interval = settings.interval

    async def serve(self, queue: OutputQueue, present: Present, /) -> None:
        while True:
            if present.healthy():
                await self._ping()
                queue.report(None)
                await asyncio.sleep(self._interval)
            else:
                await asyncio.sleep(_CHECK_HEALTH_EVERY)

    async def _ping(self) -> None:
        answer = await self._endpoint.request("GET")
        if not answer.accepted:
            raise OutputError(f"{self._endpoint.description} answered HTTP {answer.status}")
        if ignored := _IGNORED.fullmatch(answer.body):
            raise OutputError(f"{self._endpoint.description} ignored the ping: {ignored[1]}")
