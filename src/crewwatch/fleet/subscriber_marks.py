"""The acknowledgements and silences that a subscriber knows of.

They come from three places: commands on its own machine, requests that it has obeyed, and what hosts publish of theirs.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from crewwatch.core.alerting.marks import Ack, Marks, ack_of, key_of, silence_from
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.notices import BROKER_OFFLINE, NOTICES
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.base import RECENT_FOR
from crewwatch.fleet.control import read_silence
from crewwatch.fleet.incoming import Incoming
from crewwatch.fleet.mirror import RetainedHost
from crewwatch.fleet.subscriber_store import SubscriberStore
from crewwatch.store import schema
from crewwatch.store.mark_files import MarkFiles

# Of each kind below, the newest this many are kept.
_MOST = 5000


class _SavedMarks(msgspec.Struct):
    """Each table's keys are a host and an id."""

    acks: dict[str, Ack] = {}
    silences: dict[str, Silence] = {}


class SubscriberMarks:
    def __init__(self, store: SubscriberStore, folder: Path, own_folder: Path) -> None:
        """`folder` is the state folder, and `own_folder` holds what it has obeyed."""
        self._store = store
        self._daemon_store = folder / schema.FILE
        self._local = MarkFiles(folder)
        self._obeyed = MarkFiles(own_folder)
        _hand_over_held(store)
        self._saved = msgspec.json.decode(store.meta("marks") or "{}", type=_SavedMarks)
        self._built_from: tuple[Marks, Marks, bool] | None = None
        self._own = Marks()
        self._all = Marks()

    def current(self) -> Marks:
        local = self._local.current()
        obeyed = self._obeyed.current()
        beside_daemon = self._daemon_store.exists()
        if (local, obeyed, beside_daemon) != self._built_from:
            self._built_from = (local, obeyed, beside_daemon)
            # Beside a daemon, a silence that names no host is that daemon's, and must not quieten the whole fleet.
            ours = [silence for silence in local.silences if silence.host or not beside_daemon]
            self._own = Marks(silences=[*ours, *obeyed.silences])
            acks = [*local.acks.values(), *obeyed.acks.values(), *self._saved.acks.values()]
            self._all = Marks(acks, [*self._own.silences, *self._saved.silences.values()])
        return self._all

    def hear_ack(self, message: Message, wall: float) -> None:
        known = self._saved.acks.get(key_of(message))
        if message.acked_at and not (known and known.covers(message)):
            ack = ack_of(message, wall)
            if message.kind == "finding":
                ack = replace(ack, until=wall + 2 * RECENT_FOR)
            self._saved.acks[key_of(message)] = ack
            self._save(wall)

    def hear_silence(self, received: Incoming, wall: float) -> None:
        """Raises BadMessageError."""
        key = f"{received.host} {received.item}"
        silence = silence_from(read_silence(received)) if received.payload else None
        if silence == self._saved.silences.get(key):
            return
        if silence:
            self._saved.silences[key] = silence
        else:
            del self._saved.silences[key]
        self._save(wall)

    def forget_removed(self, hosts: Mapping[str, RetainedHost], wall: float) -> None:
        """A silence may have been removed while we were away. Only a host that is online can tell us."""
        for key, silence in list(self._saved.silences.items()):
            host = hosts.get(silence.host or "")
            if host and host.online and silence.id not in host.silences:
                self._saved.silences.pop(key, None)
                self._save(wall)

    def silence_for(self, message: Message, wall: float) -> Silence | None:
        """A host has applied its silences to its runs' alerts already, and it cannot silence the loss of the broker."""
        everything = self.current()
        if message.rule in NOTICES and message.rule != BROKER_OFFLINE.name:
            return everything.silence_for(message, wall)
        return self._own.silence_for(message, wall)

    def _save(self, wall: float) -> None:
        saved = self._saved
        saved.acks = {key: ack for key, ack in saved.acks.items() if ack.until > wall}
        saved.silences = {key: silence for key, silence in saved.silences.items() if silence.until > wall}
        for table in (saved.acks, saved.silences):
            for key in list(table)[:-_MOST]:
                del table[key]
        self._built_from = None
        self._store.set_meta("marks", msgspec.json.encode(saved))


def _hand_over_held(store: SubscriberStore) -> None:
    """Earlier releases stored the conditions that a silence holds back with the marks. Delivery now keeps them."""
    marks = msgspec.json.decode(store.meta("marks") or "{}")
    if held := marks.pop("held", None):
        delivery = msgspec.json.decode(store.meta("delivery") or "{}")
        store.set_meta("delivery", msgspec.json.encode(delivery | {"held": held}).decode())
        store.set_meta("marks", msgspec.json.encode(marks))
