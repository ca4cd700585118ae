"""Work on other threads that may never end.

The standard thread pool waits for its threads when the program exits, so one hung call would stop SIGTERM.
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
    """Begin at once, on a new thread if none is idle. The caller bounds how many jobs it has running."""
    future: Future[T] = Future()
    if not _idle_threads.acquire(blocking=False):
        try:
            threading.Thread(target=_serve, name="job", daemon=True).start()
        except RuntimeError:
            future.set_exception(BlockingIOError(0, "no thread can be started to read it"))
            return future
    _waiting.put((work, future))
    return future


def run_here(work: Callable[[], T]) -> Future[T]:
    """For work that is known to be quick, where the caller expects a job."""
    future: Future[T] = Future()
    _run(work, future)
    return future


def finishes(job: Future[Any], seconds: float) -> bool:
    """Wait for a job, and say whether it has ended."""
    try:
        job.exception(seconds)
    except TimeoutError:
        return False
    return True


def _serve() -> None:
    while True:
        _run(*_waiting.get())
        _idle_threads.release()


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:  # noqa: BLE001 - it is raised again where the result is asked for
        future.set_exception(error)
