"""Noticing an output that hangs."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from crewwatch.delivery.base import Feed, SinkError, settle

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
        self._threads: list[threading.Thread] = []

    async def run(self, request: Callable[[], T]) -> T:
        """Raises SinkError at the deadline, and whatever the request raises."""
        too_slow = SinkError(f"{self._service} did not answer within {self._deadline:g} s")
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) > _MAX_THREADS:
            raise too_slow
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        thread = threading.Thread(target=settle, args=(future, request), daemon=True)
        thread.start()
        self._threads.append(thread)
        try:
            async with asyncio.timeout(self._deadline):
                result = await future
        except TimeoutError:
            raise too_slow from None
        self._threads.remove(thread)
        return result


async def report_if_slow(write: Awaitable[T], feed: Feed, problem: str) -> T:
    """For local writes. They are waited for, however long it takes, since a second try would write twice."""
    timer = asyncio.get_running_loop().call_later(_SLOW_WRITE, feed.report, problem)
    try:
        return await write
    finally:
        timer.cancel()
