"""Pinging a URL while all is well, so that a service outside can page when the pings stop."""

import asyncio
import re

from crewwatch.config.model import Heartbeat as Settings
from crewwatch.delivery.base import Feed, Present, SinkError
from crewwatch.delivery.outputs.http import Endpoint

_RETRY = 15.0
_CHECK_HEALTH_EVERY = 1.0
# Healthchecks answers 200 to a ping that it ignores, and gives the reason in brackets: `OK (not found)`.
_IGNORED = re.compile(r"OK \(([\w ]+)\)")


class Heartbeat:
    name = "heartbeat"
    min_severity = None

    def __init__(self, url: str, settings: Settings) -> None:
        self._endpoint = Endpoint("the heartbeat service", url)
        self._interval = settings.interval

    async def serve(self, feed: Feed, present: Present) -> None:
        while True:
            if not present.healthy():
                await asyncio.sleep(_CHECK_HEALTH_EVERY)
                continue
            problem = await self._ping()
            feed.report(problem)
            await asyncio.sleep(min(self._interval, _RETRY) if problem else self._interval)

    async def _ping(self) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            answer = await self._endpoint.request("GET")
        except SinkError as error:
            return str(error)
        if not answer.accepted:
            return f"{self._endpoint.description} answered HTTP {answer.status}"
        if ignored := _IGNORED.fullmatch(answer.body):
            return f"{self._endpoint.description} ignored the ping: {ignored[1]}"
        return None
