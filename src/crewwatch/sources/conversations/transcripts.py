"""Following the transcripts of one conversation, and merging their events in the order of time."""

import heapq
import math
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model import facts as f
from crewwatch.core.text import label
from crewwatch.sources.conversations.copies import lead_of
from crewwatch.sources.conversations.dialect import Dialect, Parser
from crewwatch.sources.conversations.events import Event, Noted
from crewwatch.sources.conversations.storage import RecordFeed
from crewwatch.sources.io.files import why
from crewwatch.system import fs

# Real transcripts have at most 10 unknown rows between two that matter.
STRANGE_ROWS = 20
_LEAST_BUDGET = 4096
_SLICE = 2**16


class ReadingPlace(Struct, array_like=True):
    """How far one file has been read. It is saved with the cursor, under the file's name."""

    path: bytes
    task: str
    position: Raw  # its storage's cursor
    parser: Raw
    last_at: float = 0.0
    read_until: float = 0.0  # after a rewrite, events up to this time have been seen before
    strange: int = 0  # unknown rows since the last one that mattered


class TaskEvent(NamedTuple):
    task: str
    event: Event


class _FollowedTranscript:
    def __init__(self, place: ReadingPlace, parser: Parser, feed: RecordFeed) -> None:
        self.task = place.task
        self.place = place
        self.parser = parser
        self.feed = feed
        self.problem = ""
        self.waiting: list[TaskEvent] = []


class Transcripts:
    def __init__(self, dialect: Dialect, places: dict[str, ReadingPlace]) -> None:
        """Raises ValueError if a place is damaged."""
        self._dialect = dialect
        self._files: dict[str, _FollowedTranscript] = {}
        for name, place in places.items():
            path = os.fsdecode(place.path)
            parser = msgspec.json.decode(place.parser, type=dialect.parser)
            self._files[name] = _FollowedTranscript(place, parser, dialect.storage(path).open(path, place.position))
        self._unread = set(self._files)
        self.grew = False  # in the latest read

    def __bool__(self) -> bool:
        return bool(self._files)

    @property
    def unread(self) -> bool:
        return bool(self._unread)

    @property
    def has_problems(self) -> bool:
        return any(file.problem for file in self._files.values())

    def follow(self, path: str, task: str) -> None:
        """Add a file, or say that it has changed. A file that moves keeps its name, and its place.

        Of a file and its copies, only the one that goes furthest is read.
        """
        name = label(os.path.basename(path), 255)
        if name not in self._files or self._files[name].feed.path != path:
            others = {known: file.feed.path for known, file in self._files.items() if file.task == task}
            if any(lead_of(other, over=path) is not None for other in others.values()):
                return
            name = next((known for known, other in others.items() if lead_of(path, over=other)), name)
        file = self._files.get(name)
        storage = self._dialect.storage(path)
        if file is None:
            if storage.is_older_layout and self._in_layout(task, is_older=False):
                return
            feed = storage.open(path)
            place = ReadingPlace(os.fsencode(path), task, feed.cursor(), Raw(b"{}"))
            if not storage.is_older_layout:
                self._replace_older_layout(place)
            self._files[name] = _FollowedTranscript(place, self._dialect.parser(), feed)
        elif file.feed.path != path:
            file.feed.close()
            file.feed = storage.open(path, file.feed.cursor())
            file.place.path = os.fsencode(path)
        self._unread.add(name)

    def _in_layout(self, task: str, *, is_older: bool) -> list[str]:
        files = ((name, file.feed.path) for name, file in self._files.items() if file.task == task)
        return [name for name, path in files if self._dialect.storage(path).is_older_layout == is_older]

    def _replace_older_layout(self, place: ReadingPlace) -> None:
        """An upgraded agent has copied the transcript into its new layout, so what was read is there again."""
        for name in self._in_layout(place.task, is_older=True):
            place.read_until = max(place.read_until, self._files.pop(name).place.last_at)
            self._unread.discard(name)

    def look_at(self, tasks: Iterable[str]) -> None:
        """Look at these tasks' files in the next read, and let go of the others' descriptors."""
        wanted = set(tasks)
        for name, file in self._files.items():
            if file.task in wanted or file.problem:
                self._unread.add(name)
            elif name not in self._unread:
                file.feed.close()

    def read(self, budget: int, facts: list[f.Fact]) -> Iterator[TaskEvent]:
        """New events. Facts about the reading itself are added to `facts`."""
        batches = []
        self.grew = False
        for name in self._in_order():
            if budget <= 0:
                break
            file = self._files[name]
            lines, size, more = self._lines(name, file, max(budget, _LEAST_BUDGET), facts)
            budget -= size
            self.grew = self.grew or size > 0
            if not more:
                self._unread.remove(name)
            batches.append(self._parse(name, file, lines, facts))
        if len(batches) == 1:
            return iter(batches[0])
        return heapq.merge(*batches, key=lambda each: each.event.at)

    def read_in_time_order(self, budget: int, facts: list[f.Fact]) -> Iterator[TaskEvent]:
        """For a look at the past: an event waits until every file has been read as far. No cursor holds meanwhile."""
        if len(self._files) == 1:
            return self.read(budget, facts)
        while self._unread and budget > 0:
            name = min(self._unread, key=lambda name: (self._files[name].place.last_at, name))
            file = self._files[name]
            lines, size, more = self._lines(name, file, _SLICE, facts)
            budget -= size
            if not more:
                self._unread.remove(name)
                file.feed.close()
            file.waiting += self._parse(name, file, lines, facts)
        reached = min((self._files[name].place.last_at for name in self._unread), default=math.inf)
        batches = []
        for name in sorted(self._files):
            file = self._files[name]
            batches.append(list(takewhile(lambda each: each.event.at <= reached, file.waiting)))
            del file.waiting[: len(batches[-1])]
        return heapq.merge(*batches, key=lambda each: each.event.at)

    def _in_order(self) -> list[str]:
        """The task that is furthest behind comes first. Where a file continues another, its name is later."""
        reached: dict[str, float] = {}
        for name in self._unread:
            file = self._files[name]
            reached[file.task] = max(reached.get(file.task, 0.0), file.place.last_at)
        return sorted(self._unread, key=lambda name: (reached[self._files[name].task], name))

    def places(self) -> dict[str, ReadingPlace]:
        for file in self._files.values():
            file.place.position = file.feed.cursor()
            file.place.parser = Raw(msgspec.json.encode(file.parser))
        return {name: file.place for name, file in self._files.items()}

    def clear_blind_spots(self, facts: list[f.Fact]) -> None:
        """Resolve `monitor_blind` for files that stopped growing long ago."""
        for name, file in self._files.items():
            file.place.strange = 0
            self._report(name, file, "", facts)

    def close(self) -> None:
        for file in self._files.values():
            file.feed.close()

    def _lines(
        self, name: str, file: _FollowedTranscript, budget: int, facts: list[f.Fact]
    ) -> tuple[list[bytes], int, bool]:
        try:
            chunk = file.feed.read(budget)
        except OSError as error:
            # A container's private files go with it, and that is the process's story to tell.
            if not fs.is_through_root(file.feed.path):
                self._report(name, file, why(error), facts)
            return [], 0, False
        if file.place.strange < STRANGE_ROWS:
            self._report(name, file, "", facts)
        if chunk.restart:
            file.parser = self._dialect.parser()
            file.place.read_until = file.place.last_at
        if chunk.too_long:
            facts += [f.Skipped(chunk.too_long), f.Gap()]
        return chunk.lines, chunk.size, chunk.more

    def _parse(self, name: str, file: _FollowedTranscript, lines: list[bytes], facts: list[f.Fact]) -> list[TaskEvent]:
        place = file.place
        task_events = []
        malformed = 0
        for line in lines:
            events = file.parser.parse(line)
            if events:
                if meaningful := [TaskEvent(file.task, each) for each in events if type(each) is not Noted]:
                    place.strange = 0
                    task_events += meaningful
            elif line.strip():
                place.strange += 1
                if events is None:
                    malformed += 1
        task_events = [each for each in task_events if each.event.at > place.read_until]
        place.last_at = max([place.last_at, *(each.event.at for each in task_events)])
        if malformed:
            facts.append(f.Skipped(malformed))
        if place.strange >= STRANGE_ROWS:
            problem = f"it keeps growing with rows that crewwatch does not know; {self._dialect.title} may have changed"
            self._report(name, file, problem, facts)
        elif lines:
            self._report(name, file, "", facts)
        return task_events

    @staticmethod
    def _report(name: str, file: _FollowedTranscript, problem: str, facts: list[f.Fact]) -> None:
        if problem != file.problem:
            file.problem = problem
            facts.append(f.BlindSpot(name, problem, file.task))
