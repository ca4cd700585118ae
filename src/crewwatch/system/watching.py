"""What a user of file events needs of them. `inotify.py` provides them, and is slow to import."""

from collections.abc import Callable
from typing import Protocol

# Called with the name that changed in a watched folder, or "" if anything may have.
# Returns whether that needs a pass of the daemon.
OnChange = Callable[[str], bool]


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
