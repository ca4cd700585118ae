"""What a conversation used, read without its calls and results, and a little at a time."""

import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

from crewwatch.core.model import facts as f
from crewwatch.core.model.charges import Item
from crewwatch.core.model.statuses import TurnOutcome
from crewwatch.core.model.timesheet import RunUsage, Timesheet
from crewwatch.core.model.turn_endings import has_failed
from crewwatch.core.text import encodable, label
from crewwatch.sources.base import PIECE, UsageRead
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.catalog import Filed
from crewwatch.sources.conversations.charging import Charging, LastReply
from crewwatch.sources.conversations.conversation import Conversation, State
from crewwatch.sources.conversations.counted import CountedReplies
from crewwatch.sources.conversations.dialect import MAIN, Dialect
from crewwatch.sources.conversations.spending import Spending
from crewwatch.sources.conversations.transcripts import STRANGE_ROWS
from crewwatch.sources.io.files import why
from crewwatch.sources.io.tail import Tail
from crewwatch.sources.prices import PriceList
from crewwatch.system.users import owner_of

_ITEMS_AT_ONCE = 5000
_EVENTS_AT_ONCE = 100
_REMEMBERED_REPLIES = 2000
# With more files than this, each is closed between two reads.
_MOST_OPEN_FILES = 64
_OF_NO_CONSEQUENCE = frozenset({e.Noted, e.Alive, e.PromptText, e.Copied})
_OF_OTHERS_WORK = frozenset({e.Backgrounded, e.ReportedBack})


class UsageReader:
    """Reads one conversation. Its replies and bills go to `take`, and its turns through the same code as a reader's."""

    def __init__(self, dialect: Dialect, key: f.RunKey, prices: PriceList, take: Callable[[list[Item]], None]) -> None:
        self._dialect = dialect
        self._key = key
        self._take = take
        self._charging = Charging(key.run, LastReply(), prices, remembered=_REMEMBERED_REPLIES)
        self._state = State()
        spending = Spending(key.run, self._state.spent, CountedReplies(), prices, lambda _: False)
        self._conversation = Conversation(self._state, spending)
        self._sheet = Timesheet()
        self._is_incomplete = False
        self._unreadable: dict[str, str] = {}

    def read(self, files: Mapping[str, Filed]) -> UsageRead:
        """Of files with one name, the last counts: the others are where it was before."""
        self._state.folder = next((filed.folder for filed in files.values() if filed.folder), "")
        paths = {os.path.basename(path): path for path in files}
        stays_open = len(paths) <= _MOST_OPEN_FILES
        streams = [self._turn_events(paths[name], files[paths[name]].task, stays_open) for name in sorted(paths)]
        for count, (task, event) in enumerate(heapq.merge(*streams, key=lambda each: each[1].at)):
            self._conversation.apply(task, event)
            if not count % _EVENTS_AT_ONCE:
                self._note_failures()
        self._conversation.finish()
        self._note_failures()
        self._take(self._charging.take())
        key = self._key
        usage = RunUsage(
            key.source,
            encodable(key.root),
            encodable(key.run),
            self._state.folder,
            entries=[],
            failures=self._sheet.failed_turns,
            incomplete=self._is_incomplete,
            began_at=self._state.created_at or 0.0,
            user=owner_of(key.root),
            attended=bool(self._state.attended),
        )
        return UsageRead(usage, self._unreadable)

    def _note_failures(self) -> None:
        for fact in self._conversation.take_facts():
            if type(fact) is f.TurnEnded and fact.task == MAIN and has_failed(fact):
                self._sheet.note_failure(fact.at)

    def _turn_events(self, path: str, task: str, stays_open: bool) -> Iterator[tuple[str, e.Event]]:
        """The events of one file that may decide whether a turn fails. Its usage is charged on the way.

        Most are left out: an answer that follows one like it, and a good ending after which the answers just go on.
        """
        charging = self._charging
        awaited: set[str] = set()  # replies whose tokens have yet to be recorded
        last_answer = None
        good_ending = None
        for events in self._batches(path, stays_open):
            for event in events:
                if type(event) is e.Answer and event.outcome is last_answer:
                    good_ending = None
                elif type(event) is e.Used:
                    charging.used(task, event)
                    awaited.discard(event.id)
                elif type(event) in _OF_NO_CONSEQUENCE:
                    continue
                elif type(event) is e.Ended and event.outcome is TurnOutcome.FINISHED and last_answer:
                    good_ending = event
                elif type(event) is e.Bill:
                    charging.billed(event)
                elif type(event) is e.Unmetered:
                    awaited.add(event.id)
                elif type(event) is e.ContextCompacted:
                    self._is_incomplete = self._is_incomplete or event.unmetered
                elif type(event) in _OF_OTHERS_WORK and not good_ending:
                    yield task, event
                else:
                    if good_ending:
                        yield task, good_ending
                    good_ending = None
                    last_answer = event.outcome if type(event) is e.Answer else None
                    yield task, event
            if len(charging) >= _ITEMS_AT_ONCE:
                self._take(charging.take())
        if good_ending:
            yield task, good_ending
        if awaited:
            self._is_incomplete = True

    def _batches(self, path: str, stays_open: bool) -> Iterator[list[e.Event]]:
        parse = self._dialect.parser(skips_calls=True).parse
        strange = 0
        try:
            for records in self._records(path, stays_open):
                events: list[e.Event] = []
                for record in records:
                    if parsed := parse(record):
                        events += parsed
                        strange = 0
                    elif parsed is not None:
                        strange += 1
                    elif record.strip():
                        self._is_incomplete = True
                yield events
        except OSError as error:
            self._unreadable[label(os.path.basename(path), 255)] = why(error)
        if strange >= STRANGE_ROWS:
            self._is_incomplete = True

    def _records(self, path: str, stays_open: bool) -> Iterator[list[bytes]]:
        with closing(self._dialect.storage(path).open(path)) as feed:
            more = True
            while more:
                chunk = feed.read(PIECE)
                more = chunk.more
                if not stays_open:
                    feed.close()
                if chunk.too_long:
                    self._is_incomplete = True
                yield chunk.lines
            # A last line with no newline is either whole, or cut and so malformed.
            if isinstance(feed, Tail) and feed.unfinished():
                yield [feed.unfinished()]
