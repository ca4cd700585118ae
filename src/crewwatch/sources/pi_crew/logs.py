"""A run's three kinds of log, each with its own way of telling repeats from news."""

import bisect
from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import ProblemKind
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.sources.io.digests import ResultDigests
from crewwatch.sources.io.files import decode
from crewwatch.sources.io.tail import MAX_LINE, Position, Restart, Tail
from crewwatch.sources.pi_crew import events, records

# pi-crew keeps only this much of a transcript when it replaces it.
_TRANSCRIPT_CUT = 5 * 2**20
_LARGE_LOG = 40_000_000
_MAX_RANGES = 128
_ALL_LINES = 2**62


class LogPlace(Struct, array_like=True):
    """How far a log has been read. Below `repeat_until`, a replaced file may hold what was read before."""

    position: Position
    repeat_until: int = 0
    repeats: int = 0  # in a transcript, lines to pass over; in an agent log, the last number read
    last_at: float = 0.0
    seen: list[int] = []  # numbers read, as the sorted starts and ends of ranges


class CrewLog:
    def __init__(self, path: str, place: LogPlace | None) -> None:
        self.place = place or LogPlace(Position())
        self.tail = Tail(path, self.place.position)

    def read(self, wall: float, budget: int) -> tuple[list[f.Fact], int, bool]:
        """Facts, the bytes read, and whether there is more. Raises OSError."""
        tail = self.tail
        place = self.place
        # Stop at the end of the repeats, so that no chunk holds both repeats and news.
        if place.repeat_until and place.repeat_until > tail.end:
            budget = min(budget, place.repeat_until - tail.end)
        chunk = tail.read(budget)
        place.position = tail.position
        facts: list[f.Fact] = []
        if chunk.restart:
            place.repeat_until = chunk.restart.size
            facts += self._restarted(chunk.restart)
        lines = chunk.lines
        unfinished = tail.unfinished()
        if unfinished and not chunk.more and self._is_whole(unfinished):
            # An editor may leave the last line without its newline.
            lines = [*lines, unfinished]
            tail.accept_unfinished()
        bad = chunk.too_long
        if lines:
            found, malformed = self._facts(lines, wall)
            facts += found
            bad += malformed
        if place.repeat_until and tail.end >= place.repeat_until:
            place.repeat_until = 0
        if bad:
            facts.append(f.Skipped(bad))
        if chunk.too_long:
            facts.append(
                f.Problem(
                    wall,
                    "line_too_long",
                    ProblemKind.NOTE,
                    "",
                    f"a line of over {MAX_LINE // 2**20} MiB was skipped",
                    own_words=True,
                )
            )
        return facts, chunk.size, chunk.more

    @staticmethod
    def _is_whole(line: bytes) -> bool:
        return line.rstrip().endswith(b"}") and decode(records.RECORD, line) is not None

    def _restarted(self, restart: Restart) -> list[f.Fact]:
        raise NotImplementedError

    def _facts(self, lines: list[bytes], wall: float) -> tuple[list[f.Fact], int]:
        raise NotImplementedError


class Transcript(CrewLog):
    """Its lines have no numbers or times. At the task's end pi-crew replaces it with a copy, cut if it is large."""

    def __init__(self, path: str, place: LogPlace | None, task: str, date: Callable[[float], float]) -> None:
        super().__init__(path, place)
        self._task = task
        self._digests = ResultDigests()
        self._date = date

    def _restarted(self, restart: Restart) -> list[f.Fact]:
        cut = restart.before.offset > _TRANSCRIPT_CUT or restart.size > _TRANSCRIPT_CUT - 2**16
        if restart.in_place:
            self.place.repeats = 0
        elif cut:
            self.place.repeats = _ALL_LINES
        else:
            self.place.repeats = restart.before.lines
        return [f.Gap()] if cut and not restart.drained else []

    def _facts(self, lines: list[bytes], wall: float) -> tuple[list[f.Fact], int]:
        place = self.place
        if place.repeat_until:
            repeated = min(place.repeats, len(lines))
            lines = lines[repeated:]
            place.repeats -= repeated
        return records.transcript_facts(self._task, lines, self._date(wall), self._digests)


class AgentLog(CrewLog):
    """Numbered in order, and only ever appended to by pi-crew."""

    def __init__(self, path: str, place: LogPlace | None, task: str) -> None:
        super().__init__(path, place)
        self._task = task
        self._digests = ResultDigests()

    def _restarted(self, restart: Restart) -> list[f.Fact]:
        return [] if restart.drained else [f.Gap()]

    def _facts(self, lines: list[bytes], wall: float) -> tuple[list[f.Fact], int]:
        place = self.place
        after = place.repeats if place.repeat_until else 0
        facts, bad, last = records.agent_log_facts(self._task, lines, wall, after, self._digests)
        place.repeats = max(after, last) or place.repeats
        return facts, bad


class EventLog(CrewLog):
    """Compacted to its last events, or rotated. Its numbers may be out of order, and repeat in old versions."""

    def __init__(self, path: str, place: LogPlace | None, run: str, takes_records: Callable[[str], bool]) -> None:
        super().__init__(path, place)
        self._run = run
        self._takes_records = takes_records
        self._check_start = not self.place.position.offset
        self._warned = False
        self._digests: defaultdict[str, ResultDigests] = defaultdict(ResultDigests)  # by task

    def _restarted(self, restart: Restart) -> list[f.Fact]:
        self._check_start = True
        return []

    def _facts(self, lines: list[bytes], wall: float) -> tuple[list[f.Fact], int]:
        facts: list[f.Fact] = []
        bad = 0
        place = self.place
        for line in lines:
            event = decode(events.EVENT, line)
            if event is None:
                if line.strip() and not place.repeat_until:
                    bad += 1
                continue
            at = epoch(event.time) or wall
            seq = event.seq
            if self._check_start and seq is not None:
                self._check_start = False
                if seq > (place.seen[-1] if place.seen else 1):
                    facts.append(f.Gap())
            known = seq is None or self._note(seq)
            if place.repeat_until and known and at <= place.last_at:
                continue
            place.last_at = max(place.last_at, at)
            if event.run_id not in (None, self._run):
                continue
            task = label(event.task_id)
            if event.type == "task.progress" and task:
                logged, record = events.progress(event, task, at)
                facts.append(logged)
                if record and self._takes_records(task):
                    facts += records.record_facts(task, record, at, self._digests[task])
            else:
                facts += events.event_facts(event, task, at)
        if self.tail.size > _LARGE_LOG and not self._warned:
            self._warned = True
            facts.append(
                f.Problem(
                    wall,
                    "event_log_too_large",
                    ProblemKind.LOG,
                    "",
                    "events.jsonl is over 40MB and is not being compacted",
                    own_words=True,
                )
            )
        return facts, bad

    def _note(self, seq: int) -> bool:
        """Add a number to those seen. Returns whether it was among them."""
        seen = self.place.seen
        index = bisect.bisect_right(seen, seq)
        if index % 2:
            return True
        seen[index:index] = [seq, seq + 1]
        # Join the new range to the one after it, and to the one before it, where they touch.
        if index + 2 < len(seen) and seen[index + 2] == seq + 1:
            del seen[index + 1 : index + 3]
        if index > 0 and seen[index - 1] == seq:
            del seen[index - 1 : index + 1]
        if len(seen) > 2 * _MAX_RANGES:
            # Close the oldest gap.
            del seen[1:3]
        return False
