"""What sources tell the engine.

Facts are the store's lasting format: they are kept as arrays, tagged with their number.
Never renumber or reorder; add fields last, with a default. They carry counts, ids, hashes and
redacted excerpts, never prompts or tool output. `at` is the source's own time, in epoch seconds.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.statuses import Closing, Outcome, ProblemKind, RunState, StopCause, TurnOutcome
from crewwatch.core.patterns import diagnose

Severity = Literal["low", "medium", "high"]
RANK: dict[Severity, int] = {"low": 0, "medium": 1, "high": 2}
Role = Literal["leader", "worker", "child"]


class RunKey(NamedTuple):
    source: str
    root: str
    run: str


class Now(NamedTuple):
    t: float  # the monitor's own clock, which measures silence: it never steps, and it stands still in a suspend
    wall: float  # epoch seconds


class StoredRecord(Struct, frozen=True, array_like=True, gc=False):
    pass


# The monitor's own


class Opened(StoredRecord, frozen=True, tag=1):
    """Reading begins, or goes on after a restart."""

    since: float  # what was over by then is history, and is not announced
    unwatched_until: float = 0.0  # what happened before then is announced as late
    slept: float = 0.0  # for how long the host slept while no daemon was watching
    user: str = ""  # who owns the run's root


class Behind(StoredRecord, frozen=True, tag=2):
    """Whether unread bytes remain. A run that is behind is folded, not judged."""

    behind: bool


class Closed(StoredRecord, frozen=True, tag=3):
    """The run leaves memory."""


class Tick(StoredRecord, frozen=True, tag=4):
    """Time passed."""


class BlindSpot(StoredRecord, frozen=True, tag=5):
    """Something cannot be read or written. An empty reason says that it can again."""

    where: str
    reason: str
    task: str = ""  # set if it holds that task's records, so that the task's silence means nothing


class Skipped(StoredRecord, frozen=True, tag=6):
    lines: int


class Gap(StoredRecord, frozen=True, tag=7):
    """Records were lost, so totals are lower bounds."""


# Runs


class RunStatus(StoredRecord, frozen=True, tag=10):
    status: RunState
    at: float
    detail: str = ""
    name: str = ""
    created_at: float | None = None
    workflow: str = ""
    model: str = ""
    runtime: str = ""  # the framework's own word for how it runs tasks; nothing depends on it
    has_graph: bool = True
    goal_met: bool | None = None
    awaits: str = ""  # what the whole run needs from a person
    asker: str = ""  # the task with an open question
    asked_at: float | None = None
    automatic: bool = False  # a cancel came from a limit or a watchdog, not from a person
    folder: str = ""  # where the agent works, if that is not under the run's root
    attended: bool | None = None  # whether a person has it open in a terminal
    group: str = ""  # where several runs do one job, the id of the run that drives it; that run has it too
    unmetered: bool = False  # it makes model calls whose usage is in no file
    cause: ErrorKind = ErrorKind.UNKNOWN  # of `detail`


class InRepository(StoredRecord, frozen=True, tag=83):
    """The repository that holds the run's working folder. For a worktree, that is the one that it was added to."""

    path: str
    commit: str = ""  # what the working folder had checked out just now, if the run is being watched live


class Resumed(StoredRecord, frozen=True, tag=11):
    at: float


class TurnBegan(StoredRecord, frozen=True, tag=39):
    """A conversation got a prompt."""

    at: float
    automatic: bool = False  # the agent gave itself the prompt
    brings_news: bool = False  # it did so because work in the background had something to tell


class StopRequested(StoredRecord, frozen=True, tag=12):
    by_person: bool


class Leader(StoredRecord, frozen=True, tag=13):
    """A `shared` leader does the run's work itself, and may serve other runs before and after."""

    pid: int
    at: float
    background: bool = False
    shared: bool = False


class LeaderLost(StoredRecord, frozen=True, tag=14):
    """The framework itself reports that the leader died."""

    at: float


class Vanished(StoredRecord, frozen=True, tag=15):
    gone: bool


class Logged(StoredRecord, frozen=True, tag=16):
    """One line of the run's event log. `progress` marks a sign of life from the task."""

    at: float
    event: str
    task: str = ""
    seq: int | None = None
    progress: bool = False
    tool: str = ""
    ends_run: bool = False


class Problem(StoredRecord, frozen=True, tag=17):
    """Trouble that the framework logged. `kind` selects the severity."""

    at: float
    event: str
    kind: ProblemKind
    task: str = ""
    detail: str = ""
    explains_cancel: bool = False  # if the run ends cancelled, `detail` is the real reason
    no_edits: bool = False  # the task was meant to change files, and changed none
    own_words: bool = False  # `detail` is written by crewwatch, and quotes nothing from the run


class Mark(StoredRecord, frozen=True, tag=18):
    """Evidence for the rule of the same name, which only the source can recognise."""

    at: float
    rule: str
    detail: str = ""
    value: float | None = None
    outcome: str = ""  # a RunOutcome, if the mark says how the run ended
    reason: str = ""  # for that outcome; if empty, the kind of error that `detail` is


# Tasks


class Attempt(StoredRecord, frozen=True):
    model: str
    success: bool | None  # None while in flight
    exit_code: int | None = None
    error: str = ""


class TaskStatus(StoredRecord, frozen=True, tag=20):
    task: str
    status: str  # a TaskState, or another word of the framework's
    role: str = ""
    step: str = ""
    needs: tuple[str, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None
    error: str = ""
    cause: ErrorKind = ErrorKind.UNKNOWN
    exit_code: int | None = None
    pid: int | None = None
    pid_at: float | None = None
    attempts: tuple[Attempt, ...] = ()
    tries: int = 0
    routing: str = ""
    verified: bool | None = None
    result_bytes: int | None = None
    stopped: bool = False  # the framework ended the last worker
    signalled: bool = False  # the last worker ended by a signal
    opaque: bool = False  # keeps no log of its own
    aborted: bool = False  # the framework broke off its work


class Unlisted(StoredRecord, frozen=True, tag=21):
    """The task list cannot be read: statuses follow the event log until it can."""


class TaskStarted(StoredRecord, frozen=True, tag=22):
    task: str
    at: float
    role: str = ""
    runtime: str = ""  # the framework's own word for how it runs the task; nothing depends on it
    opaque: bool = False
    parent: str = ""
    in_process: bool = False  # it runs inside the leader, with no worker of its own


class TaskEnded(StoredRecord, frozen=True, tag=23):
    task: str
    at: float
    status: str
    error: str = ""
    cause: ErrorKind = ErrorKind.UNKNOWN


class EmptyResult(StoredRecord, frozen=True, tag=19):
    """The task's result holds nothing but noise."""

    task: str


class RetryPlanned(StoredRecord, frozen=True, tag=24):
    task: str
    delay: float


class Spawned(StoredRecord, frozen=True, tag=25):
    task: str
    at: float
    pid: int
    opaque: bool = False


class WorkerFound(StoredRecord, frozen=True, tag=70):
    """A worker that no file names was seen among the processes. Its task lasts as long as it does."""

    task: str
    at: float
    pid: int
    role: str = ""


class OverLimit(StoredRecord, frozen=True, tag=71):
    """The framework warned a worker that it had reached a limit, so a signal that follows is the framework's own."""

    task: str
    at: float
    pid: int | None
    limit: str  # its name, such as "turn limit"


class Exited(StoredRecord, frozen=True, tag=26):
    task: str
    at: float
    pid: int | None
    code: int | None = None
    signal: str = ""
    stopped: bool = False


class Stopping(StoredRecord, frozen=True, tag=27):
    """The framework is ending a worker itself."""

    task: str
    at: float
    pid: int | None = None
    aborted: bool = False  # before its work was done, and through no fault of its own


class SpawnFailed(StoredRecord, frozen=True, tag=28):
    task: str
    at: float
    error: str


class Asked(StoredRecord, frozen=True, tag=29):
    """A question to a person was opened or closed."""

    task: str
    at: float
    open: bool


class TurnWork(StoredRecord, frozen=True):
    """What an agent and its subagents did since they were last given a prompt. It is evidence for the outcome."""

    calls: int = 0  # that returned, apart from those that only keep notes or ask
    worked: int = 0  # those that did not fail
    edits: int = 0  # those of a tool that edits files, if they worked
    denied: int = 0  # those that a permission, a hook or a sandbox refused
    denied_changes: int = 0  # denied calls that would have changed something, since a change last worked
    denied_in_a_row: int = 0  # denied commands and changes, since one last worked
    failed_edits: int = 0  # since a command or a change last worked
    ends_on_change: bool = False  # the agent's last call changed something
    planned: int = 0  # the items of the agent's own plan that it has not begun
    cut_off: int = 0  # the subagents that the agent was still waiting for when its process ended
    closing: Closing = Closing.PLAIN  # of the last answer
    # These tell one run of a job from the next.
    prompt: int = 0  # a digest; 0 if it is not known
    changes: int = 0  # the edits, and the commands that write files or commit, if they worked
    results: int = 0  # a digest of all results, in any order
    failure: int = 0  # the digest of the last command that failed, unless it only looked for something
    ends_on_failure: bool = False  # no command has worked since


NO_WORK = TurnWork()


class TurnEnded(StoredRecord, frozen=True, tag=60):
    """One agent of a conversation has stopped working. The process is given if it ended too."""

    task: str
    at: float
    outcome: TurnOutcome
    attended: bool | None = None
    error: str = ""
    cause: ErrorKind | None = None
    resets_at: float | None = None  # when a usage limit does
    pid: int | None = None
    code: int | None = None
    signal: str = ""
    http_status: int | None = None
    work: TurnWork = NO_WORK

    @property
    def diagnosis(self) -> Diagnosis:
        found = diagnose(self.error, self.cause or ErrorKind.UNKNOWN, self.http_status)
        return Diagnosis(found.kind, found.http_status, found.code, self.resets_at)


class FilesEnded(StoredRecord, frozen=True, tag=63):
    """A conversation has been read with no process to ask, so the last turn of this task is taken for its end."""

    task: str
    at: float


class Excused(StoredRecord, frozen=True, tag=61):
    """While this holds, the task's silence is no stall: it waits on purpose, or may be waiting for a person."""

    task: str
    at: float
    excused: bool


class Lingering(StoredRecord, frozen=True, tag=64):
    """While this holds, a headless agent has given its last answer, and its process has yet to exit."""

    task: str
    at: float
    lingering: bool


# What a worker does


class SignOfLife(StoredRecord, frozen=True, tag=30):
    """A record of no other interest."""

    task: str
    at: float
    no_tool_open: bool = False


class TokenCount(StoredRecord, frozen=True):
    input: int = 0  # without the cached ones
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: "TokenCount") -> "TokenCount":
        return TokenCount(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
        )


NO_TOKENS = TokenCount()


class Cost(StoredRecord, frozen=True):
    """Dollars. A provider may give the total without its parts."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0
    total: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.total + other.total,
        )


class Reply(StoredRecord, frozen=True, tag=31):
    """One model reply."""

    task: str
    at: float
    model: str = ""
    tokens: TokenCount = TokenCount()
    cost: Cost = Cost()
    tool_calls: int = 0
    outcome: Outcome = Outcome.OK
    error: str = ""
    part: bool = False  # it only adds tokens, cost or calls, and is not another reply
    estimated: bool = False  # the cost is from list prices
    provider: str = ""  # who serves the model, if the agent records that
    diagnosis: Diagnosis | None = None  # of `error`
    unmetered: bool = False  # what it used is in no file


class Billed(StoredRecord, frozen=True, tag=62):
    """The agent's own figure for earlier replies. It corrects the totals, and is not new spending."""

    task: str
    at: float
    model: str
    cost: float
    replaces: float = 0.0  # what those replies were estimated to cost
    tokens: int = 0  # how many they used


class ToolStarted(StoredRecord, frozen=True, tag=32):
    task: str
    at: float
    name: str
    digest: int  # equal for calls with the same arguments
    hands_in: bool = False  # the call hands in the task's result, so no answer need follow it
    polls: bool = False  # it waits on purpose: it sleeps, or asks a running command for more output
    call: int = 0  # a hash of the call's id, where the format has one


class ToolEnded(StoredRecord, frozen=True, tag=33):
    task: str
    at: float


class ToolResult(StoredRecord, frozen=True, tag=34):
    task: str
    at: float
    digest: int  # equal for results that say the same
    failed: bool = False
    call: int = 0  # as in ToolStarted
    error: int = 0  # for a short failure: equal for one error, whichever file it names


class Compacted(StoredRecord, frozen=True, tag=35):
    """The task's context was replaced by a summary."""

    task: str
    at: float
    unmetered: bool = False  # the usage of the model call that wrote the summary is in no file


# Processes


class Proc(StoredRecord, frozen=True):
    """`own` and `reaped` are CPU seconds so far: the process's, and its waited-for children's."""

    pid: int
    ppid: int
    start: int
    name: str
    task: str  # or LEADER
    role: Role
    rss: int
    own: float
    reaped: float = 0.0
    zombie: bool = False
    old: bool = False  # first seen long after it began, so its CPU time is no rate
    suspended: bool = False
    borrowed: bool = False  # it also serves another run, which is charged for it


class Sample(StoredRecord, frozen=True, tag=40):
    """What changed among the run's processes."""

    changed: tuple[Proc, ...] = ()
    gone: tuple[int, ...] = ()
    receiving: tuple[str, ...] = ()  # the tasks whose worker received bytes
    leader_alive: bool | None = None


class Nested(StoredRecord, frozen=True, tag=41):
    task: str
    depth: int
    limit: int


class StartedBy(StoredRecord, frozen=True, tag=46):
    """One of the run's workers was started by a command or hook of another run."""

    parent: RunKey
    at: float


class Booted(StoredRecord, frozen=True, tag=42):
    """The boot that the run's pids belong to."""

    boot: str


class Located(StoredRecord, frozen=True, tag=43):
    """Which process the run means by a pid. It is recorded for processes in containers."""

    named: int  # as the run gives it
    pid: int  # as the daemon sees it
    contained: bool
    container: str = ""  # its name, where its cgroup tells


class ProcessEnded(StoredRecord, frozen=True, tag=44):
    """The kernel's word on the end of a worker or leader. Neither `code` nor `signal` is set if it did not tell."""

    pid: int  # as the daemon sees it
    owner: str  # a task, or LEADER
    at: float
    code: int | None = None
    signal: str = ""
    oom: bool | None = None  # whether an OOM counter rose just then; None if that is unknown or does not matter


class InUnit(StoredRecord, frozen=True, tag=47):
    """The systemd service whose cgroup holds the run's leader or worker."""

    name: str  # such as nightly.service
    manager_uid: int | None = None  # the user whose own systemd runs it; None for the system's
    # Whether the process has the service's environment. One that cron or sshd started for somebody does not.
    is_own: bool = True


class StopExplained(StoredRecord, frozen=True, tag=48):
    """What ended the run's leader, or the agent of a conversation."""

    pid: int  # as the daemon sees it; 0 if the process was never seen
    cause: StopCause
    limit: float | None = None  # in seconds, or for memory in bytes
    is_certain: bool = True


class SharedMemory(StoredRecord, frozen=True):
    pid: int
    size: int  # its resident memory less its proportional share (PSS)


class MemoryMeasured(StoredRecord, frozen=True, tag=45):
    """How much of a tree's resident memory is shared. Processes that could not be measured are left out."""

    owner: str
    shared: tuple[SharedMemory, ...]
    rss: int = 0  # of the whole tree, at the moment of measuring


# The host


class Started(StoredRecord, frozen=True, tag=50):
    host: str


class Writer(StoredRecord, frozen=True):
    """A process of a run that has lately written much to a file system."""

    run: str
    owner: str
    pid: int
    process: str


_NO_ROOM = 10_000_000  # bytes


class Pool(StoredRecord, frozen=True):
    """Memory or a file system. `roots` are the watched roots that it holds."""

    name: str
    free: int
    total: int
    roots: tuple[str, ...] = ()
    writer: Writer | None = None
    needed_by: tuple[str, ...] = ()  # the roots of runs whose temporary, home or working folder it holds
    inodes: "Pool | None" = None  # counted in files, and given only once half are used

    @property
    def is_low(self) -> bool:
        return self.free < self.total / 10 or (self.inodes is not None and self.inodes.is_low)

    @property
    def is_full(self) -> bool:
        return self.free < min(self.total / 100, _NO_ROOM) or (self.inodes is not None and not self.inodes.free)


class HostSample(StoredRecord, frozen=True, tag=51):
    memory: tuple[Pool, ...] = ()
    disks: tuple[Pool, ...] = ()


class Silence(Struct, frozen=True):
    id: str
    until: float
    rule: str | None = None
    run: str | None = None
    task: str | None = None
    comment: str | None = None
    project: str | None = None
    host: str | None = None
    job: str | None = None
    user: str | None = None  # set if an ordinary user made it, on the system daemon

    def matches(
        self,
        rule: str,
        run: str | None,
        task: str | None,
        *,
        project: str | None = None,
        host: str | None = None,
        job: str | None = None,
        folder: object = None,
        user: str | None = None,
    ) -> bool:
        """What a silence does not name, it matches. Any part of a run's name is enough.

        `folder` is the name of the run's subfolder or worktree, which a silence may give as its project.
        """
        if self.rule not in {None, rule} or self.task not in {None, task} or self.user not in {None, user}:
            return False
        if self.project not in (None, project, folder) or self.host not in {None, host} or self.job not in {None, job}:
            return False
        return self.run is None or self.run in (run or "")


class Silenced(StoredRecord, frozen=True, tag=52):
    silences: tuple[Silence, ...]


class Spent(StoredRecord, frozen=True, tag=53):
    """The dollars that count against each budget on a local day. The host's has the empty root."""

    day: str
    by_root: dict[str, float]
    unpriced: dict[str, list[str]] = {}  # by budget: some of the models whose cost is not wholly in those dollars
    ends_at: float = 0.0
    first_called: str = ""  # the day's date when it began, if a new time zone has changed that


# Jobs. These are the host's facts too.


class JobKey(NamedTuple):
    """Tells a job from all others on its host. Jobs that nobody declared may share a name."""

    name: str
    user: str = ""
    source: str = ""
    folder: str = ""
    unit: str = ""
    is_declared: bool = False


class Place(NamedTuple):
    """Where a run works, and for whom. Its project, its job and its settings all follow from this."""

    source: str
    root: str
    folder: str = ""
    repository: str = ""
    user: str = ""
    unit: str = ""  # its systemd service
    is_own_unit: bool = False  # as in InUnit


class JobRunBegan(StoredRecord, frozen=True, tag=80):
    """It comes again if the run turns out to be another job's."""

    job: JobKey
    run: RunKey
    name: str
    at: float
    place: Place


class JobRunEnded(StoredRecord, frozen=True, tag=81):
    """A run that was over when it was first read has only this."""

    job: JobKey
    run: RunKey
    name: str
    at: float
    place: Place
    began_at: float
    outcome: str  # a RunOutcome
    reason: str
    cost: float | None = None
    tokens: int = 0
    is_history: bool = False  # it ended before anybody watched its root
    work: TurnWork = NO_WORK  # of its last turn, if it is a conversation
    commit: str = ""  # as in InRepository
    seems_well: bool = False  # its outcome is unknown, but it exited 0, ended on a change or met its duties


class JobRunLeft(StoredRecord, frozen=True, tag=82):
    """A run that had begun will have no ending: a person has it open after all, or it is no longer followed."""

    job: JobKey
    run: RunKey


class Schedule(StoredRecord, frozen=True):
    """One of the first three is set."""

    every: float = 0.0
    cron: str = ""
    on_calendar: str = ""  # one on each line
    counts_from_end: bool = False  # `every` is from the end of the last run, and not from its start


class Duties(StoredRecord, frozen=True):
    """What each run of a job must do."""

    produces: str = ""
    commits: bool = False
    max_duration: float = 0.0
    folder: str = ""  # the job's own, where products are looked for besides the run's working folder


NO_DUTIES = Duties()


class JobExpected(StoredRecord, frozen=True, tag=85):
    """What the settings, or a timer, ask of a job. It takes the place of the last one."""

    job: JobKey
    at: float  # no run is due before this
    place: Place
    schedule: Schedule | None = None
    grace: float = 0.0
    duties: Duties = NO_DUTIES
    unit: str = ""  # the service that starts it
    timer: str = ""
    is_withdrawn: bool = False  # nothing is expected any more


class ServiceState(StoredRecord, frozen=True):
    """What systemd says of a job's service."""

    timer: str  # empty if it has none
    timer_is_active: bool
    activity: str  # its ActiveState
    result: str
    status: int  # an exit status, or a signal's number
    started_at: float
    is_users: bool  # a user's own systemd runs it


class JobChecked(StoredRecord, frozen=True, tag=86):
    """The daemon has read all that there is, and a job that is due has still not run."""

    job: JobKey
    at: float
    service: ServiceState | None = None


class DutiesChecked(StoredRecord, frozen=True, tag=87):
    """A fact of a run that has ended. Without a reason, it did all that its job must."""

    life: int
    reason: str = ""
    evidence: str = ""


# Each of these names a job, which is then judged.
JobFact = JobExpected | JobChecked | JobRunBegan | JobRunEnded | JobRunLeft

Fact = (
    Opened | Behind | Closed | Tick | BlindSpot | Skipped | Gap
    | DutiesChecked | InRepository
    | RunStatus | Resumed | TurnBegan | StopRequested | Leader | LeaderLost | Vanished | Logged | Problem | Mark
    | TaskStatus | Unlisted | TaskStarted | TaskEnded | EmptyResult | RetryPlanned
    | Spawned | Exited | Stopping | SpawnFailed | Asked | WorkerFound | OverLimit | TurnEnded | Excused | FilesEnded
    | Lingering
    | SignOfLife | Reply | Billed | ToolStarted | ToolEnded | ToolResult | Compacted
    | Sample | Nested | StartedBy | Booted | Located | InUnit | ProcessEnded | StopExplained | MemoryMeasured
    | Started | HostSample | Silenced | Spent | JobFact
)  # fmt: skip


class Step(StoredRecord, frozen=True):
    """One call of the engine. `order` places it among the steps of other runs in its batch."""

    order: int
    now: Now
    facts: list[Fact]
