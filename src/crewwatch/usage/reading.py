"""Bringing the usage store up to date from the agents' files. Files that have not changed are not read again.

The daemon runs this module as a program, to learn what was used while it was not watching.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec

from crewwatch import __version__
from crewwatch.config.model import Settings, Watch
from crewwatch.core.model.facts import RunKey
from crewwatch.history import runs
from crewwatch.history.reading import from_files
from crewwatch.sources import list_prices
from crewwatch.sources.base import Listed, Skimmed, Source
from crewwatch.sources.io.files import why
from crewwatch.sources.prices import Price, PriceList
from crewwatch.sources.registry import identity_of
from crewwatch.usage.catch_up import CatchUpRequest
from crewwatch.usage.store import UsageStore
from crewwatch.usage.totals import usage_of

# Others wait for the store while it is being written.
_COMMIT_EVERY = 0.5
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
    progress: Callable[[Sequence[Listed]], Iterable[Listed]] = lambda runs: runs,
    *,
    as_guests: bool = False,
) -> RunsOnDisk:
    """Read the runs that were written since then. Guests do not become part of the host's totals."""
    listing = [listed for source in sources.values() for listed in source.listing()]
    unreadable = {listed.name: listed.problem for listed in listing if listed.problem}
    listing = [listed for listed in listing if not listed.problem]
    reading = _FileReading(store, sources, given_prices)
    recent = [listed for listed in listing if listed.written_at >= since - _LONGEST_SPELL]
    if changed := reading.changed(recent):
        reading.read(progress(changed))
        # A fork may just have lost replies to the conversation that it copied them from.
        reading.read(reading.changed(recent))
    identities = {identity_of(listed.key) for listed in listing}
    if not as_guests:
        store.adopt(identities & store.guests())
    store.commit()
    return RunsOnDisk(identities, unreadable | reading.unreadable)


class _FileReading:
    def __init__(self, store: UsageStore, sources: Mapping[str, Source], given_prices: Mapping[str, Price]) -> None:
        self.unreadable: dict[str, str] = {}
        self._unsettled: set[RunKey] = set()  # those that get no stamp, and are read again next time
        self._store = store
        self._sources = sources
        # Estimates are made as a run is read, so with other prices it is read again.
        self._terms = crc32(msgspec.json.encode([__version__, list_prices.version(), given_prices], order="sorted"))
        self._prices = PriceList(given_prices)
        self._stamps: dict[RunKey, str] = {}

    def changed(self, listing: list[Listed]) -> list[Listed]:
        """A stamp is taken before its run is read, so that what is written meanwhile is seen next time."""
        for listed in listing:
            key = listed.key
            self._stamps[key] = f"{self._terms} {self._sources[key.source].files_stamp(listed)}"
        kept = self._store.stamps()
        listing = [listed for listed in listing if listed.key not in self._unsettled]
        return [it for it in listing if self._stamps[it.key] != kept.get((identity_of(it.key), it.key.root))]

    def read(self, changed: Iterable[Listed]) -> None:
        committed_t = time.monotonic()
        for listed in changed:
            try:
                self._read_run(listed)
            except OSError as error:
                self.unreadable[listed.name] = why(error)
                self._unsettled.add(listed.key)
            if time.monotonic() - committed_t > _COMMIT_EVERY:
                self._store.commit()
                committed_t = time.monotonic()

    def _read_run(self, listed: Listed) -> None:
        key = listed.key
        identity = identity_of(key)
        read = self._sources[key.source].skim(key, self._prices, _CountedElsewhere(self._store, key))
        if read is None:
            run = from_files(self._sources[key.source], key, time.time()).run
            read = Skimmed(usage_of(run), 0)
            self.unreadable |= {f"{listed.name}: {where}": reason for where, reason in run.reading.blind.items()}
            # A listing's time need not change while the run goes on.
            if run.reading.blind or not run.over:
                self._unsettled.add(key)
        self._store.put_read(identity, read.usage, read.elsewhere)
        if key not in self._unsettled:
            self._store.set_stamp(identity, key, self._stamps[key])


class _CountedElsewhere(NamedTuple):
    store: UsageStore
    key: RunKey

    def has_run(self, run: str) -> bool:
        return self.store.get(identity_of(self.key._replace(run=run))) is not None

    def claim(self, replies: Mapping[str, bool]) -> set[str]:
        return self.store.claim(identity_of(self.key), replies)


def _catch_up(request: CatchUpRequest) -> None:
    folder = Path(os.fsdecode(request.folder))
    watch = Watch(tuple(map(os.fsdecode, request.roots)), request.discover, request.sources)
    sources = runs.sources_on_disk(Settings(watch=watch, prices=request.prices), folder, only_given=False)
    with contextlib.closing(UsageStore.for_writing(folder)) as store:
        refresh(store, sources, request.prices, request.since)


if __name__ == "__main__":
    _catch_up(msgspec.json.decode(sys.stdin.buffer.read(), type=CatchUpRequest))
