"""When a run used its tokens and money.

Time is kept in quarters of an hour, because a day begins on a quarter in every time zone. So the same record
gives the right days for any zone.
"""

from typing import NamedTuple

from msgspec import Struct, field

from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import TurnOutcome

QUARTER = 900
FAILED_TURNS = (TurnOutcome.FAILED, TurnOutcome.DIED, TurnOutcome.STOPPED)
# A damaged file may name any number of models and times. Past this, usage goes into the latest entry.
_MAX_ENTRIES = 50_000
_MAX_FAILURES = 1000


class Entry(Struct, array_like=True, gc=False):
    """One model's use in one quarter of an hour. It is stored, so add fields last."""

    at: int  # when the quarter began
    model: str
    tokens: f.TokenCount = f.NO_TOKENS
    reported: float = 0.0  # dollars, by the agent's own account
    unreported: f.TokenCount = f.NO_TOKENS  # the tokens that `reported` does not cover
    estimate: float | None = None  # dollars for those, if their price was known


class _Covered(NamedTuple):
    """The part of an entry that a bill covers."""

    entry: Entry
    tokens: int
    estimate: float


class Timesheet(Struct):
    entries: dict[tuple[int, str], Entry] = field(default_factory=dict)
    failed_turns: list[float] = field(default_factory=list)

    def add(self, reply: f.Reply, model: str) -> None:
        cost = reply.cost.total
        if not cost and reply.tokens == f.NO_TOKENS:
            return
        entry = self._entry(reply.at, model)
        entry.tokens += reply.tokens
        if cost and not reply.estimated:
            entry.reported += cost
            return
        entry.unreported += reply.tokens
        if reply.estimated:
            entry.estimate = (entry.estimate or 0.0) + cost

    def correct(self, bill: f.Billed) -> None:
        """Spread a bill over the replies that it covers, which may be of earlier days."""
        covered = self._take_unreported(bill.model, bill.tokens)
        if not covered:
            self._entry(bill.at, bill.model).reported += bill.cost - bill.replaces
            return
        all_tokens = sum(part.tokens for part in covered)
        all_estimates = sum(part.estimate for part in covered)
        for entry, tokens, estimate in covered:
            share = estimate / all_estimates if all_estimates else tokens / all_tokens
            entry.reported += estimate + share * (bill.cost - bill.replaces)

    def note_failure(self, at: float) -> None:
        if len(self.failed_turns) < _MAX_FAILURES:
            self.failed_turns.append(at)

    def _take_unreported(self, model: str, count: int) -> list[_Covered]:
        """Remove so many of the latest unreported tokens, and return what each entry lost."""
        taken = []
        for key in sorted(self.entries, reverse=True):
            entry = self.entries[key]
            had = entry.unreported.total
            if count <= 0 or entry.model != model or not had:
                continue
            entry.unreported = _part_of(entry.unreported, max(0.0, 1 - count / had))
            tokens = had - entry.unreported.total
            estimate = (entry.estimate or 0.0) * tokens / had
            if entry.estimate:
                entry.estimate -= estimate
            taken.append(_Covered(entry, tokens, estimate))
            count -= tokens
        return taken

    def _entry(self, at: float, model: str) -> Entry:
        key = (quarter_of(at), model)
        entry = self.entries.get(key)
        if entry is None and len(self.entries) >= _MAX_ENTRIES:
            entry = next(reversed(self.entries.values()))
        elif entry is None:
            entry = self.entries[key] = Entry(*key)
        return entry


class RunUsage(Struct, array_like=True):
    """All that is kept of a run once its files are gone. It is stored, so add fields last."""

    source: str
    root: str
    name: str
    folder: str
    entries: list[Entry]
    failures: list[float]  # when the run failed, or a turn of it did
    incomplete: bool = False  # it made model calls whose usage is in no file

    @property
    def tokens(self) -> int:
        return sum(entry.tokens.total for entry in self.entries)


def quarter_of(at: float) -> int:
    return int(at) // QUARTER * QUARTER


def _part_of(tokens: f.TokenCount, share: float) -> f.TokenCount:
    kinds = (tokens.input, tokens.output, tokens.cache_read, tokens.cache_write)
    return f.TokenCount(*(int(count * share) for count in kinds))
