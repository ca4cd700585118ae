"""A task's milestones, for frameworks that log them."""

from typing import NamedTuple

from crewwatch.core.model.mutable import Mutable


class Durations(NamedTuple):
    """Seconds between a task's milestones. Each is None where one of its two ends is unknown."""

    launch: float | None  # from the task's start to its first worker
    respawn: float | None  # from its first worker to its last
    startup: float | None  # from its first worker to its first progress
    work: float | None  # from its first progress to its last
    drain: float | None  # from its last progress to its worker's exit
    finalize: float | None  # from that exit to the task's end
    total: float | None  # from its latest start to its end
    worker: float | None  # from its first worker to its last exit


class Timeline(Mutable):
    first_started_at: float | None = None
    started_at: float | None = None
    first_spawn_at: float | None = None
    last_spawn_at: float | None = None
    first_progress_at: float | None = None
    last_progress_at: float | None = None
    exit_at: float | None = None
    ended_at: float | None = None
    progress: int = 0
    spawns: int = 0
    max_gap: float = 0.0
    max_gap_at: float | None = None
    gap_from: float | None = None  # the last progress, unless a restart or a question has come since

    def note_progress(self, at: float) -> None:
        self.progress += 1
        self.first_progress_at = self.first_progress_at or at
        if self.gap_from is not None and at - self.gap_from > self.max_gap:
            self.max_gap = at - self.gap_from
            self.max_gap_at = at
        self.last_progress_at = at
        self.gap_from = at

    def note_spawn(self, at: float) -> None:
        self.spawns += 1
        self.first_spawn_at = self.first_spawn_at or at
        self.last_spawn_at = at
        self.gap_from = None

    def note_start(self, at: float) -> None:
        self.first_started_at = self.first_started_at or at
        self.started_at = at
        self.ended_at = None
        self.gap_from = None

    def durations(self, started_at: float | None, ended_at: float | None) -> Durations:
        """The task gives its start and end, because its status file may know them when the log does not."""
        return Durations(
            launch=_between(self.first_started_at, self.first_spawn_at),
            respawn=_between(self.first_spawn_at, self.last_spawn_at),
            startup=_between(self.first_spawn_at, self.first_progress_at),
            work=_between(self.first_progress_at, self.last_progress_at),
            drain=_between(self.last_progress_at, self.exit_at),
            finalize=_between(self.exit_at, ended_at),
            total=_between(started_at, ended_at),
            worker=_between(self.first_spawn_at, self.exit_at),
        )


def _between(start: float | None, end: float | None) -> float | None:
    if start is None or end is None:
        return None
    return max(0.0, end - start)
