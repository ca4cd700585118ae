"""Opening the daemon's store for a command."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from crewwatch.core.errors import UsageError
from crewwatch.store.database import Store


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
