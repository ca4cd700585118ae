"""What crewwatch publishes. These types are public: fields may be added, never changed or removed."""

import hashlib
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from crewwatch.core.model.facts import Severity
from crewwatch.core.units import iso

SCHEMA = 1
_SHORT_ID = 6
BEFORE_EXCERPT = ": "
AlertKind = Literal["condition", "finding"]
Context = dict[str, str | int | float | bool | None]


class Message(Struct, frozen=True, kw_only=True):
    """One announcement of an alert. Repeats share `id` and `revision`."""

    schema: int = SCHEMA
    id: str
    revision: int
    state: Literal["firing", "resolved"]
    kind: AlertKind
    rule: str
    severity: Severity
    host: str
    source: str | None
    root: str | None
    run: str | None
    task: str | None
    summary: str
    hint: str
    value: float | None
    limit: float | None
    unit: str | None
    context: Context
    started_at: str
    at: str
    late: bool
    project: str | None = None
    job: str | None = None
    user: str | None = None  # who owns the run's root; null for an alert about the host, even if it points to a run
    labels: dict[str, str] = {}  # the user's own
    reminder: int = 0  # which reminder of an unacknowledged page this is; 0 for the announcement itself
    excerpt: str | None = None  # the end of `summary` that is the run's own text, or empty; null if unmarked
    # These two are filled in where alerts are listed or retained.
    acked_at: str | None = None
    silenced_by: str | None = None  # the id of a silence in force that matches it

    @property
    def key(self) -> tuple[str, str]:
        """Tells an alert from all others in the fleet."""
        return self.host, self.id

    @property
    def is_note(self) -> bool:
        return self.severity == "low"

    @property
    def is_loud(self) -> bool:
        """More than a note, and not resolved."""
        return self.state == "firing" and not self.is_note

    @property
    def needs_attention(self) -> bool:
        """Loud, and not acknowledged. A finding never resolves, so lists drop it by its age."""
        return self.is_loud and not self.acked_at

    @property
    def short_id(self) -> str:
        """Enough of the id for `crewwatch show` and `crewwatch ack`."""
        return self.id[:_SHORT_ID]


class SilenceView(Struct, frozen=True, kw_only=True):
    """A silence. It matches an alert that has all that it names; for `run`, any part of the name is enough."""

    id: str
    until: str
    rule: str | None = None
    run: str | None = None
    task: str | None = None
    comment: str | None = None
    project: str | None = None
    host: str | None = None
    job: str | None = None
    user: str | None = None


class Tokens(Struct, frozen=True):
    """Sums over all of a task's model replies."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


class TaskView(Struct, frozen=True, kw_only=True):
    """A task at one moment. What is not known is null.

    With `lower_bounds`, some of its model calls are in no file: `tokens` and `cost` count only the others.
    """

    id: str
    status: str
    queue: str
    phase: str
    role: str | None = None
    tool: str | None = None
    model: str | None = None
    silent_s: float | None = None
    pid: int | None = None
    processes: int = 0
    cpu_pct: float | None = None
    cpu_seconds: float | None = None
    rss_bytes: int | None = None
    pss_bytes: int | None = None  # measured only while `rss_bytes` is enough for an alert
    cost: float | None = None
    tokens: Tokens = field(default_factory=Tokens)
    tool_calls: int = 0
    attempts: int = 0
    lower_bounds: bool = False
    cost_basis: str | None = None  # as in a run


class RunView(Struct, frozen=True, kw_only=True):
    """A run at one moment. With `lower_bounds`, records were lost or never written, so totals may be too small."""

    source: str
    root: str
    run: str
    status: str
    started_at: str | None = None
    duration_s: float | None = None  # from its start to its latest record
    leader_pid: int | None = None
    leader_alive: bool | None = None
    cost: float | None = None
    tokens: Tokens = field(default_factory=Tokens)
    skipped_lines: int = 0
    lower_bounds: bool = False
    cost_basis: str | None = None  # reported, estimated or unknown
    attended: bool | None = None  # whether a person has a conversation open
    project: str | None = None
    job: str | None = None  # null for a conversation that a person has open
    user: str | None = None  # who owns its root
    unit: str | None = None  # the systemd service that it runs in
    outcome: str | None = None  # null while it goes on, and for a conversation that a person had open
    reason: str | None = None  # for the outcome
    labels: dict[str, str] = {}
    tasks: list[TaskView] = []


class JobRunView(Struct, frozen=True, kw_only=True):
    """One run of a job."""

    run: str
    started_at: str
    duration_s: float
    outcome: str | None  # null while it goes on
    reason: str | None
    cost: float | None


class JobView(Struct, frozen=True, kw_only=True):
    """A job. Its counts and cost are of one period. With `lower_bounds`, some of the cost is not known."""

    job: str
    project: str | None = None
    source: str | None = None
    user: str | None = None
    unit: str | None = None
    host: str | None = None  # only in the fleet
    declared: bool = False
    runs: int = 0
    done: int = 0
    unfinished: int = 0
    failed: int = 0
    running: int = 0
    cost: float | None = None
    cost_is_estimated: bool = False
    lower_bounds: bool = False
    last_outcome: str | None = None
    last_reason: str | None = None
    last_run_at: str | None = None  # when its latest run began
    last_success_at: str | None = None
    schedule: str | None = None
    next_due_at: str | None = None  # in the past while it is late
    is_missed: bool = False  # its grace time has passed too
    needs_you: bool = False
    suggested_settings: str | None = None  # if it looks periodic, and has no schedule
    recent: list[JobRunView] = []  # oldest first; it may reach back before the period
    alerts: list[Message] = []  # the worst first


class JobList(Struct, kw_only=True):
    """The output of `crewwatch jobs --json`."""

    schema: int = SCHEMA
    jobs: list[JobView]


class OutputView(Struct):
    """How one output is doing since the daemon started."""

    waiting: int = 0
    sent: int = 0
    dropped: int = 0
    error: str | None = None


class DaemonView(Struct, kw_only=True):
    """`age_s` is the age of the data shown."""

    running: bool
    age_s: float | None
    pid: int | None = None
    lag_s: float | None = None
    skipped_lines: int = 0
    outputs: dict[str, OutputView] = {}


class Status(Struct, kw_only=True):
    """The output of `crewwatch status --json`."""

    schema: int = SCHEMA
    daemon: DaemonView
    alerts: list[Message]
    runs: list[RunView]
    silences: list[SilenceView] = []


class HostSummary(Struct, kw_only=True):
    """A host in three numbers, for Home Assistant."""

    live_runs: int
    active_alerts: int
    cost_today: float


class HostView(Struct, kw_only=True):
    """A host as its retained topics show it. A `stale` host's runs and alerts are its last known."""

    host: str
    online: bool
    stale: bool
    alerts: list[Message]
    runs: list[RunView]
    silences: list[SilenceView] = []


class FleetStatus(Struct, kw_only=True):
    """The output of `crewwatch status --fleet --json`. `incomplete` says why something may be missing."""

    schema: int = SCHEMA
    hosts: list[HostView]
    incomplete: str | None = None


def notice(rule: str, severity: Severity, host: str, summary: str, hint: str, wall: float) -> Message:
    """A finding that comes from no rule: about a whole host, or about delivery itself."""
    return Message(
        id=hashlib.blake2b(f"{rule} {host} {wall}".encode(), digest_size=8).hexdigest(),
        revision=1,
        state="firing",
        kind="finding",
        rule=rule,
        severity=severity,
        host=host,
        summary=summary,
        hint=hint,
        context={},
        excerpt="",
        started_at=iso(wall),
        at=iso(wall),
        late=False,
        source=None,
        root=None,
        run=None,
        task=None,
        value=None,
        limit=None,
        unit=None,
    )


def resolved(message: Message, wall: float) -> Message:
    """The message that ends a condition."""
    return replace(message, state="resolved", revision=message.revision + 1, at=iso(wall))


def whose(message: Message) -> str:
    """The project, with the agent in brackets. Empty for an alert about the host."""
    if message.project and message.source:
        return f"{message.project} ({message.source})"
    return message.project or message.source or ""


def advice(message: Message) -> str:
    """What to do, and the command that shows more. An alert about delivery has nothing more to show."""
    if message.run is None:
        return message.hint
    return f"{message.hint} See `crewwatch show {message.short_id}`."


def label_line(message: Message) -> str:
    return ", ".join(f"{name}: {value}" for name, value in message.labels.items())


def one_line(message: Message) -> str:
    """An alert as a log line."""
    grade = "resolved" if message.state == "resolved" else message.severity
    line = f"{grade.upper()} {message.rule}"
    if message.reminder:
        line += f" (reminder {message.reminder})"
    elif message.late:
        line += " (late)"
    if owner := whose(message):
        line += f": {owner}"
    if (unit := message.context.get("unit")) and str(unit) not in message.summary:
        line += f" in {unit}"
    line += f": {message.summary}"
    if message.run:
        line += f" [{message.run}]"
    return f"{line} id {message.short_id}"
