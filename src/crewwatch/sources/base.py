"""What the daemon and the commands need from an agent framework's package."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.catalog import Judging, Overrides
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.evidence import Call, Command
from crewwatch.core.model.facts import Fact, Now, RunKey, Sample
from crewwatch.core.model.run import Run
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.procs.claims import Claim, ProcessTraits
from crewwatch.procs.view import ProcessView
from crewwatch.sources.prices import Price, PriceList

if TYPE_CHECKING:
    from crewwatch.reports.safe import Folder

T = TypeVar("T")

# Called with the name that changed in a watched folder, or "" if anything may have.
# Returns whether that needs a turn of the daemon.
OnChange = Callable[[str], bool]


class Watcher(Protocol):
    """File events. They are hints: a watch may miss things without a word."""

    def watch(self, folder: str, on_change: OnChange) -> bool:
        """False if the folder cannot be watched."""

    def unwatch(self, folder: str) -> None: ...


class NoWatcher:
    """For reading once, where nothing waits for changes."""

    def watch(self, folder: str, on_change: OnChange) -> bool:
        return False

    def unwatch(self, folder: str) -> None:
        pass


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


class Listed(NamedTuple):
    key: RunKey
    name: str
    written_at: float
    problem: str = ""  # set where this stands for a place that cannot be read


class Source(Protocol):
    """Finds one framework's runs."""

    name: str

    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        """`roots` are absolute paths or patterns, which need not exist yet."""

    def scan(self, now: Now) -> list[RunKey]:
        """The runs that need a reader now. Does a bounded amount of work."""

    @property
    def busy(self) -> bool:
        """Whether a scan has work waiting, and should come before the next tick."""

    def open(self, key: RunKey, cursor: bytes | None) -> Reader:
        """Raises ValueError if the cursor is damaged."""

    def since(self, key: RunKey) -> float:
        """When the place that holds this run was first watched."""

    def claim(self, process: ProcessView) -> Claim | None:
        """The run that a new process works for, if it is one of this framework's."""

    def adopt(self, key: RunKey) -> bool:
        """Whether to follow a run that a marked process names."""

    def problems(self) -> dict[str, str]:
        """The places that cannot be read, and why."""

    def listing(self) -> Iterator[Listed]:
        """Every run under the roots, live or not."""

    def samples(self, run: Run, path: str | None) -> Iterator[tuple[float, Sample]]:
        """What the framework's own sampler recorded, with wall times: from `path`, or its usual place."""

    def goal(self, key: RunKey) -> str | None:
        """What the run was asked to do. For local reports only: it is never a fact."""


class Origin(NamedTuple):
    """What lets the daemon know a run again when its project is copied, backed up or moved."""

    identity: str  # the same for a run and its copies
    progress: float  # grows as the run goes on
    is_unique: bool  # False if two separate runs could have this identity
    has_ended: bool = False  # needed only if it is not unique


@runtime_checkable
class HasOrigins(Protocol):
    """A source whose runs can be told from their copies. Its cursors must hold for a copy too."""

    def origin(self, key: RunKey) -> Origin | None:
        """None if the run's files are gone, or do not say yet."""


@runtime_checkable
class Priced(Protocol):
    """A source that estimates cost where its agent records none."""

    def set_prices(self, prices: Mapping[str, Price]) -> None:
        """The user's own, by model."""


class Counted(Protocol):
    """What has been counted of a source's other runs, whose files may be gone."""

    def has_run(self, run: str) -> bool: ...

    def claim(self, replies: Mapping[str, bool]) -> set[str]:
        """Of these ids, those that another run has. The value says whether this run holds only a copy."""


class Skimmed(NamedTuple):
    usage: RunUsage
    elsewhere: int  # the tokens in its files that are counted in other runs


@runtime_checkable
class Skims(Protocol):
    """A source that can read a listed run's usage faster than its readers can."""

    def files_stamp(self, key: RunKey) -> str:
        """Changes with any of the run's files."""

    def skim(self, key: RunKey, prices: PriceList, counted: Counted) -> Skimmed:
        """Raises OSError."""


class Check(NamedTuple):
    """One line of `crewwatch doctor`."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


class Judged(NamedTuple):
    """A run as its files describe it, and the alerts that the rules raise on it."""

    run: Run
    alerts: list[Alert]


class Progress(Protocol):
    """Goes through items while it shows a person how far it has come."""

    def __call__(self, items: Sequence[T], /) -> Iterable[T]: ...


@dataclass(frozen=True, kw_only=True)
class DigestRequest:
    """What `crewwatch digest` gives a framework."""

    path: str
    wanted: str | None  # the name of one run, if only that one is asked for
    source: Source  # the framework's own, with `path` as its only root
    alike: Sequence[Source] = ()  # those of the frameworks that have the same digest, which one index covers too
    policy: Policy
    out: "Folder"
    choose: Callable[[Sequence[Listed]], Listed]  # picks the wanted run, or raises UsageError
    judge: Callable[[RunKey], Judged]
    progress: Progress
    warn: Callable[[str], None]


class Digested(NamedTuple):
    runs: int
    errors: list[dict[str, Any]]  # as `reports.errors` groups them
    unreadable: dict[str, str]  # the reason for each


@dataclass(frozen=True, kw_only=True)
class EvidenceRequest:
    """What `crewwatch show` gives a framework."""

    source: Source  # the framework's own, with the run's root among its roots
    run: Run
    task: str  # whose calls and error are wanted; empty if the run has no task
    turn_at: float | None = None  # a time in the wanted turn, if that is not the latest; NEVER for the first
    workers: Mapping[str, int] = field(default_factory=dict)  # by task, the pids of those known to be alive
    processes: Iterable[ProcessView] = ()  # all of the host's


@dataclass(kw_only=True)
class Excerpts:
    """What a run's files say now. It quotes prompts and results, so it is never stored or sent."""

    goal: str = ""  # or the prompt
    error: str = ""  # whole, where facts have only an excerpt
    calls: list[Call] = field(default_factory=list)  # oldest first, from the end of the task's log
    files: list[str] = field(default_factory=list)  # the most telling last; empty if they are gone
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason for each path
    pid: int | None = None  # the process that does the task, if the framework can tell by itself
    commands: list[Command] = field(default_factory=list)  # to stop or resume it, quoted for a shell


@dataclass(frozen=True, kw_only=True)
class Framework:
    """Everything that the rest of crewwatch knows about one agent framework."""

    name: str  # the `source` of its runs' keys
    source: Callable[[Memory, Watcher], Source]
    judging: Judging  # its signals, and its own rules, causes, hints and default limits
    # What its roots are, for help and error messages, such as "a database or a folder of them".
    places: str = ""

    # For `crewwatch show`. It reads only the end of a large file, and reports what it cannot read without raising.
    evidence: Callable[[EvidenceRequest], Excerpts] = lambda request: Excerpts()
    # Writes index.csv and any pages of its own. Returns None if the path holds none of its runs.
    digest: Callable[[DigestRequest], Digested | None] | None = None
    # Whether a reader gives all of a run's facts in the order in which they happened, and not file by file.
    reads_in_order: bool = True
    # The run that a path on the command line names, if any.
    run_at: Callable[[str], RunKey | None] = lambda path: None
    # What tells a run from all others, and stays the same when it is copied or moved.
    identity: Callable[[RunKey], str] = lambda key: key.run
    # The roots that a configured path may stand for.
    roots_in: Callable[[str], list[str]] = lambda path: [path]
    # The roots that a project keeps in this folder. Commands look there without being told.
    project_roots: Callable[[str], list[str]] = lambda folder: []
    # What a person may call a run, apart from its listed name.
    other_names: Callable[[RunKey], list[str]] = lambda key: []
    # The name of the file that `Source.samples` reads, if the framework has a sampler of its own.
    samples_file: str = ""
    # If it has an analyzer of its own: that one's limits, for `report --profile upstream`, and its names for problems.
    upstream_limits: Overrides = field(default_factory=dict)
    upstream_names: Mapping[str, str] = field(default_factory=dict)

    # What the sampler may assume of its processes.
    processes: ProcessTraits = field(default_factory=ProcessTraits)

    # Its own lines for `doctor`. They are given the configured source.
    checks: Callable[[Source], Iterable[Check]] = lambda source: ()
    # `doctor` warns if it cannot look into processes with these names.
    process_names: tuple[str, ...] = ()
    # What `doctor` adds to its advice when permissions hide a run.
    permission_note: str = ""
