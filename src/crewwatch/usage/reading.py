"""Bringing the usage store up to date from the agents' files. Files that have not changed are not read again.

The daemon runs this module as a program, to learn what was used while it was not watching.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec

from crewwatch import __version__
from crewwatch.config.model import Settings, Watch
from crewwatch.core.model.facts import RunKey
from crewwatch.history import runs
from crewwatch.sources import list_prices
from crewwatch.sources.base import Listed, Source
from crewwatch.sources.prices import Price
from crewwatch.sources.registry import identity_of
from crewwatch.usage.catch_up import CatchUpRequest
from crewwatch.usage.posting import Posting
from crewwatch.usage.run_parts import Progress, RunPart, SomeItems, read_runs
from crewwatch.usage.store import UsageStore, place_of, with_usage_store

# Others wait for the store while it is being written, so files are read first and their usage is written in batches.
_WRITE_EVERY = 1.0
_MOST_ITEMS = 10_000
# A run's status file, which gives its time in a listing, may be this much older than its last reply.
_LONGEST_SPELL = 86400.0


class RunsOnDisk(NamedTuple):
    identities: set[str]  # of the runs that are on disk
    unreadable: dict[str, str]  # the reason for each


def refresh(
    store: UsageStore,
    sources: Mapping[str, Source],
    given_prices: Mapping[str, Price],
    since: float,
    progress: Progress = lambda runs: runs,
    *,
    as_guests: bool = False,
) -> RunsOnDisk:
    """Read the runs that were written since then. Guests do not become part of the host's totals."""
    listing, unreadable = runs.readable_runs(sources)
    reading = _FileReading(store, sources, given_prices, as_guests=as_guests)
    recent = [listed for listed in listing if listed.written_at >= since - _LONGEST_SPELL]
    if changed := reading.changed(recent):
        reading.read(changed, progress)
    identities = {identity_of(listed.key) for listed in listing}
    if not as_guests:
        store.adopt(identities & store.guests())
    store.commit()
    return RunsOnDisk(identities, unreadable | reading.unreadable)


class _FileReading:
    def __init__(
        self, store: UsageStore, sources: Mapping[str, Source], given_prices: Mapping[str, Price], *, as_guests: bool
    ) -> None:
        self.unreadable: dict[str, str] = {}
        self._store = store
        self._sources = sources
        self._as_guests = as_guests
        # Estimates are made as a run is read, so with other prices it is read again.
        self._terms = crc32(msgspec.json.encode([__version__, list_prices.version(), given_prices], order="sorted"))
        self._stamps: dict[RunKey, str] = {}
        self._posting: Posting | None = None  # of the run that is being read
        self._writes: list[Callable[[], None]] = []
        self._items = 0
        self._written_t = time.monotonic()

    def changed(self, listing: list[Listed]) -> list[Listed]:
        """A stamp is taken before its run is read, so that what is written meanwhile is seen next time."""
        for listed in listing:
            key = listed.key
            self._stamps[key] = f"{self._terms} {self._sources[key.source].files_stamp(listed)}"
        kept = self._store.stamps()
        return [listed for listed in listing if self._stamps[listed.key] != kept.get(place_of(listed.key))]

    def read(self, changed: Sequence[Listed], progress: Progress) -> None:
        read_runs(self._sources, changed, self._take, progress)
        self._write()

    def _take(self, listed: Listed, part: RunPart) -> None:
        key = listed.key
        posting = self._posting or Posting(self._store, key, as_guest=self._as_guests)
        if isinstance(part, SomeItems):
            self._posting = posting
            self._writes.append(partial(posting.add, [*part.charges, *part.bills]))
            self._items += len(part.charges)
        else:
            self._posting = None
            self.unreadable |= part.unreadable
            if part.usage:
                self._writes.append(partial(posting.finish, part.usage, is_whole_reading=True))
            if part.is_settled:
                self._writes.append(partial(self._store.set_stamp, identity_of(key), key, self._stamps[key]))
        if self._items >= _MOST_ITEMS or time.monotonic() - self._written_t > _WRITE_EVERY:
            self._write()

    def _write(self) -> None:
        for write in self._writes:
            write()
        self._store.commit()
        self._writes = []
        self._items = 0
        self._written_t = time.monotonic()


def catch_up(settings: Settings, folder: Path, since: float) -> bool:
    """Save what the host's files hold. Returns whether the store could be written."""
    sources = runs.sources_on_disk(settings, folder, only_given=False)
    return with_usage_store(folder, lambda store: refresh(store, sources, settings.prices, since)).is_kept


def _main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=CatchUpRequest)
    watch = Watch(tuple(map(os.fsdecode, request.roots)), request.discover, request.sources)
    settings = Settings(watch=watch, prices=request.prices)
    sys.exit(0 if catch_up(settings, Path(os.fsdecode(request.folder)), request.since) else 1)


if __name__ == "__main__":
    _main()
