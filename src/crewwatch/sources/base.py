"""What the daemon and the commands need from an agent framework's package."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from crewwatch.core.alerting.catalog import Overrides
from crewwatch.core.evidence import Command, QuotedCall
from crewwatch.core.model.charges import Item
from crewwatch.core.model.facts import Fact, Now, RunKey, Sample
from crewwatch.core.model.run import Run
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.procs.claims import Claim, ProcessTraits
from crewwatch.procs.view import ProcessView
from crewwatch.sources.digest import Digest, DigestRequest
from crewwatch.sources.prices import Price

# How much a command reads at once. From 128 KiB on, the memory of each piece is mapped anew.
PIECE = 120_000


class Memory(Protocol):
    """What the store remembers for a source."""

    def since(self, root: str) -> float:
        """When this root was first watched. Runs that were over by then are history."""

    def roots(self, source: str) -> list[str]:
        """The roots that were discovered before."""

    def remember(self, source: str, root: str) -> None: ...

    def stamp(self, key: RunKey) -> str | None:
        """The reader's stamp when the run was last closed."""


class Reader(Protocol):
    """Follows one run."""

    @property
    def dirty(self) -> bool:
        """Whether there may be something to read."""

    @property
    def behind(self) -> bool:
        """Whether the last read ran out of budget."""

    def sweep(self) -> None:
        """Look at every file in the next read, whatever the hints said."""

    def read(self, now: Now, budget: int) -> list[Fact]:
        """New facts, from about `budget` bytes at most."""

    def cursor(self) -> bytes:
        """Where to go on from, after the facts returned so far."""

    def stamp(self) -> str:
        """Changes when a finished run needs reading again."""

    def close(self) -> None: ...


def pieces(reader: Reader, size: int = PIECE, most_bytes: float = math.inf, later: float = 0.0) -> Iterator[list[Fact]]:
    """A run's facts to its end, or until about `most_bytes` have been read. The reader is then still dirty."""
    while reader.dirty and most_bytes > 0:
        wall = time.time()
        yield reader.read(Now(wall + later, wall), size)
        most_bytes -= size


class Listed(NamedTuple):
    key: RunKey
    name: str
    written_at: float
    problem: str = ""  # set where this stands for a place that cannot be read


class RunOrigin(NamedTuple):
    """What lets the daemon know a run again when its project is copied, backed up or moved."""

    # What the run's files add to its identity, to tell it from a namesake. The two are stored joined.
    details: str
    progress: float  # grows as the run goes on
    is_unique: bool  # False if two separate runs could have the same identity and details
    has_ended: bool = False  # needed only if it is not unique


class UsageRead(NamedTuple):
    usage: RunUsage  # without entries
    unreadable: dict[str, str]  # the reason for each file


class Check(NamedTuple):
    """One line of `crewwatch doctor`."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


class EvidenceRequest(Struct, frozen=True, kw_only=True):
    """What `crewwatch show` gives the source that has the run among its roots."""

    run: Run
    task: str  # whose calls and error are wanted; empty if the run has no task
    turn_at: float | None = None  # a time in the wanted turn, if that is not the latest; NEVER for the first
    workers: Mapping[str, int] = field(default_factory=dict)  # by task, the pids of those known to be alive
    processes: Iterable[ProcessView] = ()  # all of the host's


class Excerpts(Struct, kw_only=True):
    """What a run's files say now. It quotes prompts and results, so it is never stored or sent."""

    goal: str = ""  # or the prompt
    error: str = ""  # whole, where facts have only an excerpt
    answer: str = ""  # the task's last
    changed: list[str] = field(default_factory=list)  # the files that the run's editing tools changed
    calls: list[QuotedCall] = field(default_factory=list)  # oldest first, from the end of the task's log
    files: list[str] = field(default_factory=list)  # the most telling last; empty if they are gone
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason for each path
    pid: int | None = None  # the process that does the task, if the framework can tell by itself
    commands: list[Command] = field(default_factory=list)  # to stop or resume it, quoted for a shell


class Source(ABC):
    """Finds and reads one framework's runs. The registry makes it with a `Memory` and a `Watcher`.

    Only the abstract methods are needed. Making one must be cheap, and must touch no file.
    """

    name: str  # the `source` of its runs' keys

    # Finding and reading runs

    @abstractmethod
    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        """`roots` are absolute paths or patterns, which need not exist yet."""

    @abstractmethod
    def scan(self, now: Now) -> list[RunKey]:
        """The runs that need a reader now. Does a bounded amount of work."""

    @property
    def busy(self) -> bool:
        """Whether a scan has work waiting, and should come before the next tick."""
        return False

    @abstractmethod
    def listing(self) -> Iterator[Listed]:
        """Every run under the roots, live or not."""

    @abstractmethod
    def open(self, key: RunKey, cursor: bytes | None) -> Reader:
        """Raises ValueError if the cursor is damaged."""

    @abstractmethod
    def since(self, key: RunKey) -> float:
        """When the place that holds this run was first watched."""

    @abstractmethod
    def problems(self) -> dict[str, str]:
        """The places that cannot be read, and why."""

    # Whether a reader gives all of a run's facts in the order in which they happened, and not file by file.
    reads_in_order = True

    def share_out(self, reader: Reader, count: int) -> list[Iterator[list[Fact]]]:
        """For a command: the backlog in up to `count` shares that can be read apart, or none if it cannot be split now.

        Each gives its facts in pieces. The reader leaves those files alone from then on.
        """
        return []

    # Names and paths. All but `origin` are also asked of a source that has no roots.

    def identity(self, key: RunKey) -> str:
        """What a run has in common with its copies, wherever they lie. Usage and copy detection both store it."""
        return key.run

    def origin(self, key: RunKey) -> RunOrigin | None:
        """None if the run's files are gone, or do not say. If it answers, the run's cursor must hold for a copy."""
        return None

    def other_names(self, key: RunKey) -> list[str]:
        """What a person may call a run, apart from its listed name."""
        return []

    def run_at(self, path: str) -> RunKey | None:
        """The run that a path on the command line names."""
        return None

    def roots_in(self, path: str) -> list[str]:
        """The roots that a configured path may stand for."""
        return [path]

    def project_roots(self, folder: str) -> list[str]:
        """The roots that a project keeps in this folder. Commands look there without being told."""
        return []

    # Processes

    processes = ProcessTraits()  # what the sampler may assume of them

    def claim(self, process: ProcessView) -> Claim | None:
        """The run that a new process works for, if it is one of this framework's."""
        return None

    def adopt(self, key: RunKey) -> bool:
        """Whether to follow a run that a claimed process names."""
        return False

    # Usage

    def set_prices(self, prices: Mapping[str, Price]) -> None:
        """The user's own, by model, for a source that estimates cost where its agent records none."""
        return

    def files_stamp(self, listed: Listed) -> str:
        """Changes when a listed run's usage must be read again."""
        return str(listed.written_at)

    # Whether its replies have ids. The ledger then counts them one by one, as these two methods give them.
    itemizes = False

    def take_items(self, key: RunKey) -> list[Item]:
        """The replies and bills that the daemon's reader of a run has met since the last call."""
        return []

    def read_usage(self, key: RunKey, take: Callable[[list[Item]], None]) -> UsageRead:
        """Give all of a listed run's replies and bills to `take`, some at a time."""
        raise NotImplementedError

    # `show`, `report` and `digest`

    samples_file = ""  # the name of the file that `samples` reads
    # If it has an analyzer of its own: that one's limits, for `report --profile upstream`, and its names for problems.
    upstream_limits: Overrides = MappingProxyType({})
    upstream_names: Mapping[str, str] = MappingProxyType({})
    status_file = ""  # the file that a digest reports as missing when a run has no status

    def evidence(self, request: EvidenceRequest) -> Excerpts:
        """Reads only the end of a large file, and reports what it cannot read without raising."""
        return Excerpts()

    def goal(self, key: RunKey) -> str | None:
        """What the run was asked to do. For local reports only: it is never a fact."""
        return None

    def samples(self, run: Run, path: str | None) -> Iterator[tuple[float, Sample]]:
        """What the framework's own sampler recorded, with wall times: from `path`, or its usual place."""
        return iter(())

    def digest(self, request: DigestRequest) -> Digest | None:
        """A digest of its own kind. Without one, its listed runs get the usual digest of their tasks."""
        return None

    # `doctor`

    process_names: tuple[str, ...] = ()  # it warns if it cannot look into these processes
    permission_note = ""  # what it adds to its advice when permissions hide a run

    def checks(self) -> Iterable[Check]:
        return ()
