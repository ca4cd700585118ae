"""Things that a worker does again and again.

Finished streaks are kept, so one that came and went between two reads is still judged.
"""

from typing import Generic, TypeVar

from msgspec import field

from crewwatch.core.model.diagnosis import UNDIAGNOSED, Diagnosis
from crewwatch.core.model.mutable import Mutable

_KEPT = 16


class Streak(Mutable):
    number: int  # the place of its first item among the task's replies or calls, which identifies it
    started_at: float
    last_at: float
    count: int = 0
    over: bool = False

    @property
    def lasted(self) -> float:
        return self.last_at - self.started_at

    def add(self, at: float) -> None:
        self.count += 1
        self.last_at = at


S = TypeVar("S", bound=Streak)


class Streaks(Mutable, Generic[S]):
    """The current streak of one kind, and the longest earlier ones. Oldest first."""

    found: list[S] = field(default_factory=list)

    @property
    def current(self) -> S | None:
        if self.found and not self.found[-1].over:
            return self.found[-1]
        return None

    def begin(self, streak: S) -> S:
        self.end()
        if len(self.found) >= _KEPT:
            self.found.remove(min(self.found, key=lambda earlier: earlier.count))
        self.found.append(streak)
        return streak

    def end(self) -> None:
        if self.found:
            self.found[-1].over = True


class Storm(Streak):
    """Model replies in a row that were errors."""

    model: str = ""
    error: str = ""
    diagnosis: Diagnosis = UNDIAGNOSED
