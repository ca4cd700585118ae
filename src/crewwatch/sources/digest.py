"""The digest of many runs, as data. A source or a query makes one, and `reports/digest.py` writes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from crewwatch.core.alerting.policy import Policy

if TYPE_CHECKING:
    from crewwatch.sources.base import Listed

T = TypeVar("T")
Json = dict[str, Any]

# Stands for a value that is missing, also in an error's signature.
NONE = "—"
# Stands where a task's id would, for what concerns the whole run.
RUN = "(run)"


class ShowProgress(Protocol):
    """Goes through items while it shows a person how far it has come."""

    def __call__(self, items: Sequence[T], /) -> Iterable[T]: ...


class DigestRequest(NamedTuple):
    path: str
    wanted: str | None  # the name of one run, if only that one is asked for
    policy: Policy
    choose: Callable[[Sequence["Listed"]], "Listed"]  # picks the wanted run, or raises UsageError
    progress: ShowProgress
    warn: Callable[[str], None]


class RunPages(NamedTuple):
    """One run, turn by turn. `data` is digest.json. The rest is by turn number, for the Markdown pages."""

    data: Json
    reasoning: dict[int, str]
    packets: dict[int, dict[str, str]]
    details: dict[int, list[Json]]  # of each emission


class DigestedRun(NamedTuple):
    row: Json  # of the index, by column
    errors: Sequence[Json] = ()  # as `reports.errors` groups them
    unreadable: tuple[str, str] | None = None  # what cannot be read, and why
    pages: RunPages | None = None
    folder: Sequence[str] = ()  # for its pages: names below the output folder, which the writer makes safe


class Digest(NamedTuple):
    columns: Sequence[str]
    runs: Iterator[DigestedRun]  # each is read when its turn comes, since a run's pages can be large
    sorted_by: str = ""  # a column of names; without one, the index keeps the order of the runs
