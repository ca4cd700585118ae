"""Statistics in bounded memory."""

import math
from collections import deque
from typing import NamedTuple

from msgspec import field

from crewwatch.core.model.mutable import Mutable


class Stats(Mutable):
    """Exact peak and mean; percentiles to within 1%."""

    count: int = 0
    total: float = 0.0
    peak: float = 0.0
    _buckets: dict[int, int] = field(default_factory=dict)

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        if value > self.peak:
            self.peak = value
        bucket = math.ceil(math.log1p(value) * 100) if value > 0 else 0
        self._buckets[bucket] = self._buckets.get(bucket, 0) + 1

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    @property
    def p95(self) -> float:
        """Nearest rank."""
        left = math.ceil(0.95 * self.count)
        for bucket in sorted(self._buckets):
            left -= self._buckets[bucket]
            if left <= 0:
                return min(math.expm1(bucket / 100), self.peak)
        return 0.0


class TrailLevel(NamedTuple):
    t: float
    value: float


class Trail(Mutable):
    """A level over time, as a step function of its latest changes."""

    points: deque[TrailLevel] = field(default_factory=lambda: deque(maxlen=900))

    def add(self, t: float, value: float, ignore: float = 0.0) -> None:
        """Note the level, unless it moved by no more than `ignore`."""
        if not self.points or abs(value - self.points[-1].value) > ignore:
            self.points.append(TrailLevel(t, value))

    def since(self, start: float) -> list[TrailLevel]:
        """The points from `start` on, beginning with the level at that time if it is known."""
        found = []
        for t, value in reversed(self.points):
            found.append(TrailLevel(max(t, start), value))
            if t <= start:
                break
        return found[::-1]

    def floor(self, start: float, end: float) -> float:
        """The lowest level between two times."""
        return min((value for t, value in self.since(start) if t <= end), default=math.inf)

    def at(self, moment: float) -> float | None:
        return next((value for t, value in reversed(self.points) if t <= moment), None)
