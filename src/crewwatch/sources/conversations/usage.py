"""What a conversation used, read without its calls and results. The same code counts it as in a reader."""

import heapq
import os
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from crewwatch.core.model import facts as f
from crewwatch.core.model.timesheet import FAILED_TURNS, Entry, RunUsage, Timesheet, quarter_of
from crewwatch.core.text import encodable
from crewwatch.sources.base import Counted, Skimmed
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.catalog import Catalog
from crewwatch.sources.conversations.conversation import Conversation, State
from crewwatch.sources.conversations.counted import CountedReplies
from crewwatch.sources.conversations.dialect import MAIN, Dialect
from crewwatch.sources.conversations.spending import Spending
from crewwatch.sources.io.tail import Tail
from crewwatch.sources.prices import PriceList

TaskEvent = tuple[str, e.Event]

_CHUNK = 2**16


class UsageReader:
    """Reads one conversation. Its methods raise OSError."""

    def __init__(self, dialect: Dialect, catalog: Catalog, key: f.RunKey, prices: PriceList) -> None:
        self._dialect = dialect
        self._catalog = catalog
        self._key = key
        self._prices = prices
        self._lost_lines = False

    def read(self, counted: Counted) -> Skimmed:
        key = self._key
        events = self._events(key.run)
        replies = [event for _, event in events if isinstance(event, e.Used)]
        parents = {reply.copied_from for reply in replies if reply.copied_from}
        paying = {parent for parent in parents if self._catalog.exists(key.root, parent) or counted.has_run(parent)}
        # Some gateways use the same ids again. A copy has the time of the original too.
        names = {reply.id: f"{reply.id} {reply.at}" for reply in reversed(replies) if reply.id}
        own = (reply for reply in replies if reply.id and reply.copied_from not in paying)
        taken = counted.claim({names[reply.id]: bool(reply.copied_from) for reply in own})
        for reply in replies:
            if names.get(reply.id) in taken:
                reply.copied_from = reply.copied_from or "another run"
                paying.add(reply.copied_from)
        counted_replies = CountedReplies()
        if any(isinstance(event, e.Bill) for _, event in events):
            # A fork's bill includes its parent's, which must be known to be taken off.
            for parent in parents & paying:
                self._timesheet(parent, self._events(parent), counted_replies, set())
        sheet = self._timesheet(key.run, events, counted_replies, paying)
        usage = RunUsage(
            key.source,
            encodable(key.root),
            encodable(key.run),
            folder=_folder(events),
            entries=list(sheet.entries.values()) or [Entry(quarter_of(event.at), "") for _, event in events[:1]],
            failures=sheet.failed_turns,
            incomplete=self._lost_lines or any(isinstance(it, e.Compacted) and it.unmetered for _, it in events),
        )
        elsewhere = {reply.id: reply.tokens.total for reply in replies if reply.copied_from in paying}
        return Skimmed(usage, sum(elsewhere.values()))

    def _timesheet(
        self, run: str, events: list[TaskEvent], counted_replies: CountedReplies, paying: set[str]
    ) -> Timesheet:
        """`paying` are the other conversations that replies may be counted in."""
        state = State()
        conversation = Conversation(
            state, Spending(run, state.spent, counted_replies, self._prices, paying.__contains__)
        )
        for task, event in events:
            if not isinstance(event, e.Copied):
                conversation.apply(task, event)
            elif event.parent not in paying:
                conversation.apply_copied(task, event)
        conversation.finish()
        sheet = Timesheet()
        for fact in conversation.take_facts():
            if isinstance(fact, f.Reply):
                sheet.add(fact, fact.model)
            elif isinstance(fact, f.Billed):
                sheet.correct(fact)
            elif isinstance(fact, f.TurnEnded) and fact.task == MAIN and fact.outcome in FAILED_TURNS:
                sheet.note_failure(fact.at)
        return sheet

    def _events(self, run: str) -> list[TaskEvent]:
        """In the order of time. Of files with one name, the latest counts: the others are where it was before."""
        files = self._catalog.files_of(self._key.root, run)
        paths = {os.path.basename(path): path for path in files}
        batches = [self._events_in(paths[name], files[paths[name]].task) for name in sorted(paths)]
        return list(heapq.merge(*batches, key=lambda each: each[1].at))

    def _events_in(self, path: str, task: str) -> list[TaskEvent]:
        parse = self._dialect.parser(skips_calls=True).parse
        found: list[e.Event] = []
        with closing(Tail(path)) as tail:
            while (chunk := tail.read(_CHUNK)).size:
                self._lost_lines = self._lost_lines or bool(chunk.too_long)
                found += chain.from_iterable(filter(None, map(parse, chunk.lines)))
        return [(task, event) for event in _without_repeats(found)]


def _without_repeats(events: list[e.Event]) -> Iterator[e.Event]:
    """Without calls, an answer that follows one like it changes nothing, and most answers do."""
    outcome = None
    for event in events:
        if type(event) is e.Used:
            yield event
        elif type(event) is e.Answer:
            if event.outcome is not outcome:
                outcome = event.outcome
                yield event
        elif type(event) is not e.Noted:
            outcome = None
            yield event


def _folder(events: list[TaskEvent]) -> str:
    folders = (event.folder for task, event in events if task == MAIN and isinstance(event, e.Setting))
    return next(filter(None, folders), "")
