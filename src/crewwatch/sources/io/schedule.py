"""When to look at each of many places: the recently written ones often, and the rest in rotation."""

import heapq
from collections import deque
from itertools import chain

from msgspec import Struct

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now

# Ticks come a little early or late. Without this, a round that is due every tick would skip some.
_TICK_SLACK = 0.1
# A late round makes up for the cold places that it has missed, for this many seconds at most.
_LONGEST_ROUND = 10.0


class Pace(Struct, frozen=True, kw_only=True):
    every: float  # seconds between rounds. Each round looks at all the hot places and a share of the cold ones.
    newest: int  # so many of the most recently written places are hot
    hot_for: float = 0.0  # and so is any place that was written within this many seconds
    cold_every: float = 120.0  # each cold place is looked at this often, or sooner
    least_cold: int = 20  # each round takes so many cold places, so that a small set is covered quickly


class SweepSchedule:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._places: dict[str, None] = {}
        self._hot: dict[str, float] = {}  # with when each was written
        self._rotation: deque[str] = deque()
        self._round_t = NEVER

    def note(self, path: str, written_at: float) -> None:
        """Add a place, or say that it has changed. It is hot until a round finds enough newer ones."""
        self._places[path] = None
        self._hot[path] = written_at

    def written_at(self, path: str) -> float:
        """0 for a cold place."""
        return self._hot.get(path, 0.0)

    def remove(self, path: str) -> None:
        self._places.pop(path, None)
        self._hot.pop(path, None)

    def is_due(self, now: Now) -> bool:
        return now.t - self._round_t >= self._pace.every - _TICK_SLACK

    def next_round(self, now: Now) -> list[str]:
        """The places to look at now."""
        seconds = min(max(now.t - self._round_t, self._pace.every), _LONGEST_ROUND)
        self._round_t = now.t
        places = list(self._hot) if len(self._hot) <= self._pace.newest else self._cool(now)
        cold = len(self._places) - len(self._hot)
        share = max(self._pace.least_cold, 1 + int(cold * seconds / self._pace.cold_every))
        if cold and not self._rotation:
            self._rotation.extend(path for path in self._places if path not in self._hot)
        places += (self._rotation.popleft() for _ in range(min(share, len(self._rotation))))
        return places

    def _cool(self, now: Now) -> list[str]:
        """Keep the places that are still hot, and return them."""
        newest = heapq.nlargest(self._pace.newest, self._hot, key=lambda path: (self._hot[path], path))
        recent = (path for path, written_at in self._hot.items() if abs(now.wall - written_at) < self._pace.hot_for)
        self._hot = {path: self._hot[path] for path in chain(newest, recent)}
        return list(self._hot)
