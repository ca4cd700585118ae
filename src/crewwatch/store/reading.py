"""Opening the daemon's store for a command."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey, Step
from crewwatch.core.model.run import Run
from crewwatch.store.database import Store
from crewwatch.store.records import StoredRoot, StoredRun


class RunArchive(Protocol):
    """What finding and showing a run needs of a `Store`. The system daemon gives each user one of their own runs."""

    def runs(self) -> list[StoredRun]: ...

    def roots(self) -> dict[str, StoredRoot]: ...

    def run(self, key: RunKey) -> StoredRun | None: ...

    def meta(self, key: str, default: Any = None) -> Any: ...

    def alerts_of(self, run: int) -> list[Alert]: ...

    def latest_state(self, stored: StoredRun, key: RunKey) -> tuple[Run, Iterator[Step]]: ...


@contextlib.contextmanager
def stored(folder: Path) -> Iterator[Store | None]:
    """The store, read-only; None if there is none."""
    try:
        store = Store.for_reading(folder)
    except PermissionError:
        raise UsageError(f"No permission to read {folder}. Run this as the daemon's user, or with sudo.") from None
    try:
        yield store
    finally:
        if store:
            store.close()


@contextlib.contextmanager
def stored_if_readable(folder: Path, warn: Callable[[str], None]) -> Iterator[Store | None]:
    """For commands that can work from a run's files alone."""
    with contextlib.ExitStack() as stack:
        try:
            store = stack.enter_context(stored(folder))
        except (sqlite3.Error, OSError, UsageError) as error:
            store = None
            warn(f"going on without the store: {error}")
        yield store
