"""The one way to do work on another thread. The work may hang, so its caller decides how long to wait.

The standard thread pool waits for its threads when the program exits, so one hung call would stop SIGTERM.
It also has a fixed size, so a few hung calls would hold up all the others.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_waiting: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_idle_threads = threading.Semaphore(0)


def start(work: Callable[[], T]) -> Future[T]:
    """Begin at once, on a new thread if none is idle. The caller bounds how much work it has running."""
    future: Future[T] = Future()
    # A thread cannot be stopped, so the future must not look cancelled while its work goes on.
    future.set_running_or_notify_cancel()
    if not _idle_threads.acquire(blocking=False):
        try:
            start_loop("worker", _serve)
        except RuntimeError:
            future.set_exception(BlockingIOError(0, "no thread can be started"))
            return future
    _waiting.put((work, future))
    return future


def start_loop(name: str, loop: Callable[[], None]) -> None:
    """For work that lasts as long as the program, on a thread of its own. Raises RuntimeError."""
    threading.Thread(target=loop, name=name, daemon=True).start()


def run_here(work: Callable[[], T]) -> Future[T]:
    """For work that is known to be quick, where the caller expects a future."""
    future: Future[T] = Future()
    run_into(work, future)
    return future


def run_into(work: Callable[[], T], future: Future[T]) -> None:
    """Do the work on this thread, and put its result or its error in the future."""
    try:
        future.set_result(work())
    except Exception as error:  # noqa: BLE001 - it is raised again where the result is asked for
        future.set_exception(error)


def finishes(future: Future[Any], seconds: float | None) -> bool:
    """Wait for some work, and say whether it has ended. None waits for ever."""
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True


async def in_thread(work: Callable[[], T]) -> T:
    """`start`, for code on an event loop."""
    # Most commands have no event loop, and asyncio is slow to import.
    import asyncio

    return await asyncio.wrap_future(start(work))


def _serve() -> None:
    while True:
        run_into(*_waiting.get())
        _idle_threads.release()
