"""Telling a run from its copies, when a project is copied, backed up or moved.

Of the runs that share an identity and its details, one is the *original*, and only that one is followed. Another takes
its place only if it has come further, or if the original is gone and it has come as far. It then goes on from the
original's cursor and alerts, so nothing is announced or counted twice.
"""

import enum
from collections.abc import Container, Mapping
from typing import NamedTuple

from crewwatch.core.model.facts import RunKey
from crewwatch.daemon.guard import GuardedSource
from crewwatch.daemon.recorder import Recorder
from crewwatch.sources.base import RunOrigin
from crewwatch.store.records import Original


class RelationKind(enum.Enum):
    UNKNOWN = enum.auto()  # its source cannot say, or not yet
    OWN = enum.auto()
    COPY = enum.auto()
    SUCCESSOR = enum.auto()  # the original has moved here, or its work goes on here


class Relation(NamedTuple):
    kind: RelationKind
    original: RunKey | None = None


class Copies:
    def __init__(self, sources: Mapping[str, GuardedSource], recorder: Recorder) -> None:
        self._sources = sources
        self._recorder = recorder
        self._original_of: dict[RunKey, RunKey] = {}

    def relate(self, key: RunKey) -> Relation:
        """What a run is to those that were followed before. A run that is nobody's copy becomes an original."""
        self._original_of.pop(key, None)
        origin = self._sources[key.source].origin(key)
        if origin is None:
            return Relation(RelationKind.UNKNOWN)
        known = self._recorder.original(key.source, self._stored_name(key, origin))
        if known is None or known.key == key:
            self._remember(key, origin, known)
            return Relation(RelationKind.OWN)
        # The original is looked at second, so a backup that keeps up with it never seems to be ahead.
        original = self._sources[key.source].origin(known.key)
        if original and original.details == origin.details:
            self._remember(known.key, original, known)
            kind = _beside_original(origin, original)
        else:
            kind = RelationKind.SUCCESSOR if origin.progress >= known.progress else RelationKind.COPY
        if kind is RelationKind.COPY:
            self._original_of[key] = known.key
        return Relation(kind, known.key)

    def no_longer_copies(self, live: Container[RunKey]) -> list[RunKey]:
        """Look again at the copies of live runs, since a move to another disk begins as a copy.

        Other copies are forgotten. Their source offers them again if they change.
        """
        self._original_of = {copy: original for copy, original in self._original_of.items() if original in live}
        return [
            key
            for key in list(self._original_of)
            if self.relate(key).kind in {RelationKind.OWN, RelationKind.SUCCESSOR}
        ]

    def succeed(self, key: RunKey) -> None:
        """Make a successor the original."""
        if origin := self._sources[key.source].origin(key):
            self._remember(key, origin, None)

    def note_progress(self, key: RunKey) -> None:
        """Store how far a run has come, so that an older backup does not succeed it once it is deleted."""
        if origin := self._sources[key.source].origin(key):
            known = self._recorder.original(key.source, self._stored_name(key, origin))
            if known and known.key == key:
                self._remember(key, origin, known)

    def _remember(self, key: RunKey, origin: RunOrigin, known: Original | None) -> None:
        if (original := Original(key, origin.progress)) != known:
            self._recorder.set_original(self._stored_name(key, origin), original)

    def _stored_name(self, key: RunKey, origin: RunOrigin) -> str:
        return self._sources[key.source].identity(key) + origin.details


def _beside_original(origin: RunOrigin, original: RunOrigin) -> RelationKind:
    is_ahead = origin.progress > original.progress
    if origin.is_unique:
        return RelationKind.SUCCESSOR if is_ahead else RelationKind.COPY
    # It may be another run that only began alike, and then its ending must be judged.
    return RelationKind.OWN if is_ahead or origin.has_ended else RelationKind.COPY
