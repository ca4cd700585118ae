"""What `crewwatch show` tells of an alert or a run. The keys of these types are public.

It quotes prompts, commands and results, so it goes to the person who asked and nowhere else.
"""

from msgspec import Struct

from crewwatch.core.alerting.messages import SCHEMA, Message, RunView


class QuotedCall(Struct, kw_only=True):
    """A tool call. `result` is the start of what it returned, and null while it has not returned."""

    at: str | None = None
    tool: str
    command: str
    result: str | None = None
    failed: bool = False
    repeats: int = 1  # above 1, it belongs to a cycle that came round this often, and is listed once


class Command(Struct):
    """Something that a person can type. crewwatch never runs it."""

    purpose: str
    text: str


class QuotedProcess(Struct, kw_only=True):
    """A live process. It is listed after its parent, one `depth` further in."""

    pid: int
    depth: int
    task: str | None  # null for the run's leader
    name: str
    command: str
    cpu_pct: float
    rss_bytes: int


class Related(Struct):
    """Another alert of the same run, or one that muted this alert or was muted by it."""

    alert: Message
    muted_by: str | None = None


class Evidence(Struct, kw_only=True):
    """The output of `crewwatch show --json`. `notes` say what is missing, and why."""

    schema: int = SCHEMA
    alert: Message | None = None
    muted_by: str | None = None
    run: RunView | None = None
    task: str | None = None  # the task that `error`, `calls` and `processes` are about
    goal: str | None = None
    outcome_evidence: str | None = None  # why the run has its `outcome`
    answer: str | None = None  # the task's last
    changed_files: list[str] = []  # by editing tools; what commands changed is in no transcript
    error: str | None = None
    calls: list[QuotedCall] = []
    processes: list[QuotedProcess] = []
    related: list[Related] = []
    files: list[str] = []
    commands: list[Command] = []
    notes: list[str] = []
