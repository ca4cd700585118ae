"""What a user of file events needs of them. `inotify.py` provides them, and is slow to import."""

from collections.abc import Callable
from enum import IntEnum
from typing import Protocol


class Urgency(IntEnum):
    """How soon a file event needs a pass of the daemon."""

    NONE = 0
    ROUTINE = 1  # work goes on, so the next tick is soon enough
    URGENT = 2  # work may be starting, and its process may be gone by the next tick


# Called with the name that changed in a watched folder, or "" if anything may have.
OnChange = Callable[[str], Urgency]


class Watcher(Protocol):
    """File events. They are hints: a watch may miss things without a word."""

    def watch(self, folder: str, on_change: OnChange) -> bool:
        """False if the folder cannot be watched."""

    def unwatch(self, folder: str) -> None: ...


class NoWatcher:
    """For reading once, where nothing waits for changes."""

    def watch(self, folder: str, on_change: OnChange) -> bool:
        return False

    def unwatch(self, folder: str) -> None:
        pass
