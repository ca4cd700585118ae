"""Finding, locking and opening a subscriber's store, and carrying on from memory when it cannot be used."""

import fcntl
import os
import sqlite3
import time
from pathlib import Path
from urllib.parse import quote

import structlog

from crewwatch.config.loader import SUBSCRIBERS
from crewwatch.core.errors import UsageError
from crewwatch.fleet.subscriber_store import SubscriberStore
from crewwatch.store.sqlite import is_corruption, set_aside

_EFFECT = "working from memory, so a restart may lose alerts"
log = structlog.get_logger()


class SubscriberState:
    """Each session name has a store of its own, and so has the subscriber with no name."""

    def __init__(self, folder: Path, session: str | None) -> None:
        """Raises UsageError if the session is in use, or its store is from a newer version."""
        name = "default" if session is None else "session-" + quote(os.fsencode(session), safe="")
        self._path = folder / SUBSCRIBERS / f"{name}.db"
        self.folder = folder
        self.own_folder = folder / SUBSCRIBERS / name  # for what it is asked through the broker
        self._problem: str | None = None
        self.durable = False
        try:
            self._lock(folder)
            self.store = self._open()
            self.durable = True
        except BlockingIOError:
            if session is not None:
                raise UsageError(
                    f"Another subscriber is using the session {session} in {folder}. Stop it, or give another name."
                ) from None
            self._fall_back("another subscriber is using it; give this one a --session name")
        except (OSError, sqlite3.Error) as error:
            self._fall_back(str(error))

    def commit(self) -> None:
        """Changes that cannot be written now are written with a later commit."""
        try:
            self.store.commit()
        except sqlite3.Error as error:
            if self._problem is None:
                log.error("store_unwritable", path=str(self._path), reason=str(error), effect=_EFFECT)
            self._problem = str(error)
        else:
            if self._problem is not None:
                log.info("store_writable", path=str(self._path))
            self._problem = None

    def close(self) -> None:
        self.commit()
        self.store.close()

    def _lock(self, folder: Path) -> None:
        """The descriptor stays open, and so holds the lock, until the process ends."""
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._path.parent.mkdir(exist_ok=True, mode=0o700)
        handle = os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_RDONLY, 0o600)
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _open(self) -> SubscriberStore:
        try:
            return SubscriberStore(self._path)
        except sqlite3.Error as error:
            if not is_corruption(error):
                raise
            aside = set_aside(self._path, time.time())
            log.error("store_corrupt", reason=str(error), moved_to=str(aside), effect="its waiting messages are lost")
        return SubscriberStore(self._path)

    def _fall_back(self, reason: str) -> None:
        log.warning("store_unusable", path=str(self._path), reason=reason, effect=_EFFECT)
        self.store = SubscriberStore(None)
