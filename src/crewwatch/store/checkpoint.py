"""Checkpoints, on a thread of their own.

They are the store's only syncs, and on a disk that agents keep busy one sync can take seconds.
"""

import contextlib
import os
import sqlite3
from concurrent.futures import Future
from pathlib import Path

from crewwatch.store import schema
from crewwatch.system import threads

_WAL_BYTES = 300_000


class Checkpointer:
    def __init__(self, folder: Path) -> None:
        self._path = folder / schema.FILE
        self._running: Future[None] | None = None

    def start_if_due(self) -> None:
        with contextlib.suppress(OSError):
            if self.done() and os.stat(f"{self._path}-wal").st_size > _WAL_BYTES:
                self._running = threads.start(self._checkpoint)

    def done(self, patience: float | None = 0.0) -> bool:
        """Whether none is under way. Until then the store can be read, and not written."""
        return self._running is None or threads.finishes(self._running, patience)

    def _checkpoint(self) -> None:
        # Whatever stops this will stop the next write too, which reports it.
        with contextlib.suppress(sqlite3.Error), contextlib.closing(schema.connect_again(self._path)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            # The first write to an empty WAL syncs its header, so that one is made here too.
            db.execute("UPDATE meta SET value = value + 1 WHERE key = 'batch'")
