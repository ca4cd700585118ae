"""When a run used its tokens and money.

Time is kept in quarters of an hour, because a day begins on a quarter in every time zone. So the same record
gives the right days for any zone.
"""

from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import astuple

from crewwatch.core.model import facts as f
from crewwatch.core.model.charges import RunningBill

QUARTER = 900
# A damaged file may name any number of models and times. Past this, usage goes into the latest entry.
_MAX_ENTRIES = 50_000
_MAX_FAILURES = 1000


class TimesheetEntry(Struct, array_like=True, gc=False):
    """One model's use in one quarter of an hour. It is stored, so add fields last."""

    at: float  # when the quarter began
    model: str
    tokens: f.TokenCount = f.NO_TOKENS
    reported: float = 0.0  # dollars, by the agent's own account
    unreported: f.TokenCount = f.NO_TOKENS  # the tokens that `reported` does not cover
    estimate: float | None = None  # dollars for those, if their price was known
    fees: float = 0.0  # the part of the estimate that is not for tokens
    is_lower_bound: bool = False  # the estimate leaves out something that has no price

    @property
    def cost(self) -> float:
        return self.reported + (self.estimate or 0.0)

    def add(self, other: "TimesheetEntry") -> None:
        self.tokens += other.tokens
        self.reported += other.reported
        self.unreported += other.unreported
        if other.estimate is not None:
            self.estimate = (self.estimate or 0.0) + other.estimate
        self.fees += other.fees
        self.is_lower_bound = self.is_lower_bound or other.is_lower_bound

    def bill(self, cost: float) -> None:
        """The agent's own figure takes the place of the estimate."""
        self.reported = cost
        self.unreported = f.NO_TOKENS
        self.estimate = None
        self.fees = 0.0
        self.is_lower_bound = False

    def without(self, tokens: f.TokenCount) -> "TimesheetEntry":
        """What is left if so many tokens are taken off, with their share of the cost."""
        left = _combine(self.tokens, tokens, lambda had, taken: max(0, had - taken))
        share = left.total / self.tokens.total if self.tokens.total else 0.0
        unreported = left if self.unreported == self.tokens else _combine(self.unreported, left, min)
        estimate = None if self.estimate is None else self.estimate * share
        reported = self.reported * share
        return TimesheetEntry(
            self.at, self.model, left, reported, unreported, estimate, self.fees * share, self.is_lower_bound
        )


class Timesheet(Struct):
    entries: dict[tuple[int, str], TimesheetEntry] = field(default_factory=dict)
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

    def note_failure(self, at: float) -> None:
        if len(self.failed_turns) < _MAX_FAILURES:
            self.failed_turns.append(at)

    def _entry(self, at: float, model: str) -> TimesheetEntry:
        key = (quarter_of(at), model)
        entry = self.entries.get(key)
        if entry is None and len(self.entries) >= _MAX_ENTRIES:
            entry = next(reversed(self.entries.values()))
        elif entry is None:
            entry = self.entries[key] = TimesheetEntry(*key)
        return entry


class CopiedReplies(Struct, array_like=True):
    """A run's files begin with replies that are counted in another."""

    run: str  # its identity
    until: float  # the time of the last of them


class RunUsage(Struct, array_like=True):
    """All that is kept of a run once its files are gone. It is stored, so add fields last."""

    source: str
    root: str
    name: str
    folder: str
    entries: list[TimesheetEntry]
    failures: list[float]  # when the run failed, or a turn of it did
    incomplete: bool = False  # it made model calls whose usage is in no file, or was not read
    began_at: float = 0.0
    ended_at: float = 0.0
    # These are empty where they are not known, as in records of format 1.
    user: str = ""
    unit: str = ""
    job: str = ""  # its name if no job is declared for it
    repository: str = ""  # the folder of the repository that `folder` belongs to
    outcome: str = ""
    reason: str = ""
    # The rest is for a run whose entries are worked out from its replies.
    bills: list[RunningBill] = field(default_factory=list)
    copied: CopiedReplies | None = None
    carried: list[TimesheetEntry] | None = None  # its entries from before that was so; None until then
    attended: bool = False  # a person had it open, so it has no job
    is_judged_from_files: bool = False  # `jobs` worked out its outcome, which holds until the run is read again

    @property
    def tokens(self) -> int:
        return sum(entry.tokens.total for entry in self.entries)


def quarter_of(at: float) -> int:
    return int(at) // QUARTER * QUARTER


def _combine(first: f.TokenCount, second: f.TokenCount, how: Callable[[int, int], int]) -> f.TokenCount:
    return f.TokenCount(*map(how, astuple(first), astuple(second)))
