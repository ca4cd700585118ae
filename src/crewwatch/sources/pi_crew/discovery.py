"""Where pi-crew keeps its runs."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from crewwatch.core.model.facts import RunKey
from crewwatch.sources.io.files import read_whole
from crewwatch.sources.io.loose import items, table
from crewwatch.sources.pi_crew.documents import parse_any
from crewwatch.sources.pi_crew.paths import key_of
from crewwatch.system import fs
from crewwatch.system.watching import Urgency, Watcher

REGISTRY = "active-run-index.json"
_USER_ROOT = ".pi/agent/extensions/pi-crew"


def user_roots(homes: list[str]) -> Iterator[str]:
    for home in homes:
        root = fs.realpath(f"{home}/{_USER_ROOT}")
        yield root
        yield f"{root}/runs"


def pi_homes(homes: list[str]) -> list[str]:
    named = (os.environ.get(name, "") for name in ("PI_TEAMS_HOME", "PI_CREW_HOME"))
    return [*(home for home in named if home.startswith("/")), *homes]


def registered_runs(user_root: str) -> list[RunKey]:
    """The runs that a user's registry names. Dead ones stay listed there, so it only tells where to look."""
    try:
        entries = items(parse_any(read_whole(f"{user_root}/state/runs/{REGISTRY}", 2**20)))
    except OSError:
        return []
    keys = (key_of(table(entry).get("stateRoot")) for entry in entries[:256])
    return [key for key in keys if key]


class RegistryWatch:
    """Tells at once when a folder on the way to a user's registry is made.

    A user's first run makes those folders. If it fails, it can leave the registry within a second,
    which is sooner than the next regular look.
    """

    def __init__(self, watcher: Watcher, on_change: Callable[[], None]) -> None:
        self._watcher = watcher
        self._on_change = on_change
        self._awaited: dict[str, str] = {}  # for each watched folder, the name that it lacks

    def update(self, homes: list[str]) -> None:
        """Call it before reading the registries, so that nothing is made unseen between the two."""
        while (awaited := dict(filter(None, map(_first_missing, homes)))) != self._awaited:
            for folder in self._awaited.keys() - awaited.keys():
                self._watcher.unwatch(folder)
            for folder in awaited.keys() - self._awaited.keys():
                self._watcher.watch(folder, partial(self._on_event, folder))
            self._awaited = awaited

    def _on_event(self, folder: str, name: str) -> Urgency:
        if name not in {self._awaited.get(folder), ""}:
            return Urgency.NONE
        self._on_change()
        return Urgency.URGENT


def _first_missing(home: str) -> tuple[str, str] | None:
    """The deepest folder that exists on the way to a home's registry, and the next name. None if all exist."""
    folder = home
    for name in f"{_USER_ROOT}/state/runs".split("/"):
        if not fs.isdir(f"{folder}/{name}"):
            return fs.realpath(folder), name
        folder = f"{folder}/{name}"
    return None
