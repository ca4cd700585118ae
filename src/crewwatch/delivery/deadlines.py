"""Noticing an output that hangs."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from crewwatch.delivery.base import Feed, SinkError
from crewwatch.system import threads

T = TypeVar("T")

_MAX_THREADS = 3
_SLOW_WRITE = 10.0


class Requests:
    """Runs one output's blocking requests, each with a total deadline.

    A socket's timeout is not enough: it starts again at every byte, so a server that answers slowly never meets it.
    A thread cannot be stopped, so one that is given up runs on, and only a few of those are allowed.
    """

    def __init__(self, service: str, deadline: float) -> None:
        self._service = service
        self._deadline = deadline
        self._started: list[Future[Any]] = []

    async def run(self, request: Callable[[], T]) -> T:
        """Raises SinkError at the deadline, and whatever the request raises."""
        too_slow = SinkError(f"{self._service} did not answer within {self._deadline:g} s")
        self._started = [earlier for earlier in self._started if not earlier.done()]
        if len(self._started) > _MAX_THREADS:
            raise too_slow
        future = threads.start(request)
        self._started.append(future)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self._deadline)
        except TimeoutError:
            raise too_slow from None


async def report_if_slow(write: Awaitable[T], feed: Feed, problem: str) -> T:
    """For local writes. They are waited for, however long it takes, since a second try would write twice."""
    timer = asyncio.get_running_loop().call_later(_SLOW_WRITE, feed.report, problem)
    try:
        return await write
    finally:
        timer.cancel()
