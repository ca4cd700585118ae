"""Reading a database without holding up the daemon's loop."""

import time
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Generic, TypeVar

from crewwatch.sources.rummy import connection
from crewwatch.sources.rummy.connection import UnreadableError
from crewwatch.system import fs, threads

T = TypeVar("T")

# Up to this size, reading all of a database takes a few hundredths of a second.
_SMALL = 2 * 2**20
# Most reads want only the newest rows, and are over within this time however large the database is.
_SHORT_WAIT = 0.01
_OVERDUE_AFTER = 60.0


class Read(Generic[T]):
    """One `connection.read`. A small local database is read at once, and any other on a thread of its own.

    `work` may run on that thread, so it must not change anything.
    """

    def __init__(self, path: str, work: Callable[[Connection], T]) -> None:
        size = sum(stamp.size for stamp in connection.stamps(path) if stamp)
        # On a mount that is known to be stuck, the read fails at once.
        is_quick = fs.is_stuck(path) or (size <= _SMALL and not fs.can_hang(path))
        begin = threads.run_here if is_quick else threads.start
        self._path = path
        self._job = begin(partial(connection.read, path, work))
        self._began = time.monotonic()

    @property
    def overdue(self) -> bool:
        """Whether it has taken so long that it is no longer worth waiting for."""
        return time.monotonic() - self._began > _OVERDUE_AFTER or fs.is_stuck(self._path)

    def is_ready(self) -> bool:
        """Whether `result` has something to say. This waits a moment."""
        return self.overdue or threads.finishes(self._job, _SHORT_WAIT)

    def result(self) -> T:
        """Raises UnreadableError, also if the read is overdue."""
        try:
            return self._job.result(0)
        except OSError:  # a timeout, or no thread could be started
            raise UnreadableError("reading it does not finish") from None
