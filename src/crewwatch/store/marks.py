"""Silences and acknowledgements live in files beside the store, so that commands can add them while no daemon runs."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec

from crewwatch.core.alerting.marks import Ack, Marks
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence


class _Expiring(Protocol):
    @property
    def until(self) -> float: ...


T = TypeVar("T", bound=_Expiring)


class ListFile(Generic[T]):
    """A JSON list in a state folder. Entries that have expired are left out."""

    def __init__(self, name: str, kind: type[list[T]]) -> None:
        self._name = name
        self._kind = kind

    def path(self, folder: Path) -> Path:
        return folder / f"{self._name}.json"

    def read(self, folder: Path, wall: float) -> list[T]:
        """Raises UsageError."""
        try:
            entries = msgspec.json.decode(self.path(folder).read_text("utf-8-sig"), type=self._kind)
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.path(folder)} cannot be read: {error}. Fix or delete it.") from None
        return [entry for entry in entries if entry.until > wall]

    @contextmanager
    def editing(self, folder: Path, wall: float) -> Iterator[list[T]]:
        """The list to change in place. It is saved whole, one editor at a time. Raises UsageError or OSError."""
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = os.open(folder / f"{self._name}.lock", os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
        try:
            give_to_owner_of(folder, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries = self.read(folder, wall)
            yield entries
            self._save(folder, entries)
        finally:
            os.close(lock)

    def _save(self, folder: Path, entries: list[T]) -> None:
        handle, draft = tempfile.mkstemp(dir=folder, prefix=f"{self._name}.")
        try:
            with open(handle, "wb") as file:
                give_to_owner_of(folder, handle)
                file.write(msgspec.json.format(msgspec.json.encode(entries)))
            os.replace(draft, self.path(folder))
        except OSError:
            os.unlink(draft)
            raise


def give_to_owner_of(folder: Path, handle: int) -> None:
    """After `sudo crewwatch ack`, the daemon's own user must still be able to read and edit the file."""
    if os.geteuid() == 0:
        owner = folder.stat()
        os.fchown(handle, owner.st_uid, owner.st_gid)


SILENCES = ListFile("silences", list[Silence])
ACKS = ListFile("acks", list[Ack])


def read(folder: Path, wall: float) -> Marks:
    """Raises UsageError."""
    return Marks(ACKS.read(folder, wall), SILENCES.read(folder, wall))


def add_acks(folder: Path, new: list[Ack], wall: float) -> None:
    """An alert that is acknowledged again at the same revision keeps its first time."""
    with ACKS.editing(folder, wall) as acks:
        acks[:] = Marks([*new, *acks]).acks.values()


def readable_marks(folder: Path, wall: float) -> Marks:
    """A damaged file must not hide alerts. The daemon logs it, and `ack` and `silence` refuse it."""
    acks: list[Ack] = []
    silences: list[Silence] = []
    with suppress(UsageError):
        acks = ACKS.read(folder, wall)
    with suppress(UsageError):
        silences = SILENCES.read(folder, wall)
    return Marks(acks, silences)
