"""Reading only what a conversation used, several times faster than a reader. It is counted by the same code."""

import heapq
import os
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.statuses import TurnOutcome
from crewwatch.core.model.timesheet import FAILED_TURNS, Entry, RunUsage, Timesheet, quarter_of
from crewwatch.core.text import encodable
from crewwatch.sources.base import Counted, Skimmed
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.catalog import Catalog
from crewwatch.sources.conversations.counted import CountedReplies
from crewwatch.sources.conversations.dialect import MAIN, Dialect
from crewwatch.sources.conversations.spending import Spending, Spent
from crewwatch.sources.conversations.transcripts import TaskEvent
from crewwatch.sources.io.tail import Tail
from crewwatch.sources.prices import PriceList

_CHUNK = 2**18
_WANTED = frozenset({e.Used, e.Bill, e.Setting, e.Ended, e.Left, e.Compacted})


class Skimmer:
    """Reads one conversation. Its methods raise OSError."""

    def __init__(self, dialect: Dialect, catalog: Catalog, key: RunKey, prices: PriceList) -> None:
        self._dialect = dialect
        self._catalog = catalog
        self._key = key
        self._prices = prices
        self._lost_lines = False

    def skim(self, counted: Counted) -> Skimmed:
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
            failures=list(_failures(events)),
            incomplete=self._lost_lines or any(isinstance(it, e.Compacted) and it.unmetered for _, it in events),
        )
        elsewhere = {reply.id: reply.tokens.total for reply in replies if reply.copied_from in paying}
        return Skimmed(usage, sum(elsewhere.values()))

    def _timesheet(
        self, run: str, events: list[TaskEvent], counted_replies: CountedReplies, paying: set[str]
    ) -> Timesheet:
        """`paying` are the other conversations that replies may be counted in."""
        spending = Spending(run, Spent(), counted_replies, self._prices, paying.__contains__)
        sheet = Timesheet()
        for task, event in events:
            if isinstance(event, e.Used):
                for reply in spending.used(task, event):
                    sheet.add(reply, reply.model)
            elif isinstance(event, e.Bill):
                for bill in spending.billed(event):
                    sheet.correct(bill)
        return sheet

    def _events(self, run: str) -> list[TaskEvent]:
        """In the order of time. Of files with one name, the latest counts: the others are where it was before."""
        files = self._catalog.files_of(self._key.root, run)
        paths = {os.path.basename(path): path for path in files}
        batches = [self._events_in(paths[name], files[paths[name]].task) for name in sorted(paths)]
        return list(heapq.merge(*batches, key=lambda each: each.event.at))

    def _events_in(self, path: str, task: str) -> list[TaskEvent]:
        skim = self._dialect.parser().skim
        found = []
        with closing(Tail(path)) as tail:
            while (chunk := tail.read(_CHUNK)).size:
                self._lost_lines = self._lost_lines or bool(chunk.too_long)
                found += [
                    TaskEvent(task, event)
                    for line in chunk.lines
                    for event in skim(line) or ()
                    if type(event) in _WANTED
                ]
        return found


def _folder(events: list[TaskEvent]) -> str:
    folders = (event.folder for task, event in events if task == MAIN and isinstance(event, e.Setting))
    return next(filter(None, folders), "")


def _failures(events: list[TaskEvent]) -> Iterator[float]:
    """When turns ended in failure. An end that the agent follows with another try is none."""
    own = [event for task, event in events if task == MAIN and not isinstance(event, e.Bill | e.Compacted)]
    is_job = any(isinstance(event, e.Setting) and event.attended is False for event in own)
    for event, following in pairwise([*own, None]):
        if isinstance(event, e.Ended):
            is_final = not isinstance(following, e.Used | e.Ended) or following.at > event.at + event.unless_within
            # Nobody is there to interrupt a job, so something stopped it.
            was_stopped = is_job and event.outcome is TurnOutcome.INTERRUPTED
            if is_final and (was_stopped or event.outcome in FAILED_TURNS):
                yield event.at
        elif is_job and isinstance(following, e.Left) and not isinstance(event, e.Left):
            yield following.at
