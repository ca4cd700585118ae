"""The acknowledgements and silences of a state folder, read again whenever their files change."""

import contextlib
import os
import time
from pathlib import Path
from typing import Generic

import structlog

from crewwatch.core.alerting.marks import Marks
from crewwatch.core.errors import UsageError
from crewwatch.sources.io.files import Stamp, stamp_of
from crewwatch.store.marks import ACKS, SILENCES, ListFile, T

log = structlog.get_logger()


class FollowedFile(Generic[T]):
    def __init__(self, file: ListFile[T], folder: Path, event: str = "file_unreadable") -> None:
        """`event` is logged if the file cannot be read."""
        self._event = event
        self.entries: list[T] = []
        self._file = file
        self._folder = folder
        self._path = str(file.path(folder))
        self._stamp: Stamp | None = None

    def refresh(self, wall: float) -> bool:
        """Returns whether it was read again. If it cannot be read, its earlier entries stay."""
        stamp = None
        # The file is usually absent, and an exception in every pass would cost more than this question.
        if os.access(self._path, os.F_OK, effective_ids=True):
            with contextlib.suppress(OSError):
                stamp = stamp_of(os.stat(self._path))
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.entries = self._file.read(self._folder, wall)
        except UsageError as error:
            log.warning(self._event, reason=str(error))
            return False
        return True


class MarkFiles:
    def __init__(self, folder: Path) -> None:
        self._acks = FollowedFile(ACKS, folder)
        self._silences = FollowedFile(SILENCES, folder)
        self._marks = Marks()

    def current(self) -> Marks:
        """The same object for as long as nothing changes."""
        wall = time.time()
        changed = [self._acks.refresh(wall), self._silences.refresh(wall)]
        if any(changed):
            self._marks = Marks(self._acks.entries, self._silences.entries)
        return self._marks
