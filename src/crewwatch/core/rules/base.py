"""What a rule is."""

from collections.abc import Callable, Mapping
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from msgspec import Struct, field

from crewwatch.core.alerting.messages import AlertKind
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.facts import Now, Proc, Severity
from crewwatch.core.model.host import Host
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Outcome
from crewwatch.core.model.task import Task
from crewwatch.core.model.trees import Tree
from crewwatch.core.patterns import signature
from crewwatch.core.rules.breach import Label, Verdict

Limits = Mapping[str, Any]
# Among the limits of a rule that is `for_each_root`: the folder or pattern that they were set for.
ROOT = "root"


class Signal(Enum):
    """What a framework's runs can show. A rule is not applied to runs that lack a signal it needs."""

    TASK_GRAPH = auto()  # a scheduler starts tasks that depend on each other
    LEADER = auto()  # one process drives the run
    WORKERS = auto()  # the exits of a task's own processes are known
    RESULTS = auto()  # each task succeeds or fails by itself
    TOOL_CALLS = auto()  # every call is recorded
    VERDICT = auto()  # the run's final status says whether it did its job
    COST = auto()  # the provider normally reports what a reply cost


class CauseRole(Enum):
    """A place in the shared rows of the table of causes. A framework's rule that declares one joins those rows."""

    ENDS_RUN = auto()  # after its page, that the run failed is no news
    ENDS_TASK = auto()  # after its page, that the task timed out is no news
    RETRIES = auto()  # after its page, that the task gave up is no news
    PROVIDER_FAILURE = auto()  # it is one of the ways in which failed replies show
    FOLLOWS_LOST_RUN = auto()  # a dead leader or deleted files explain it
    FOLLOWS_DEAD_WORKER = auto()
    FOLLOWS_FULL_DISK = auto()


class LimitType(StrEnum):
    DURATION = "duration"
    SIZE = "size"
    NUMBER = "number"
    SEVERITY = "severity"


class Limit(NamedTuple):
    type: LimitType
    default: str | float  # as it would be written in settings
    meaning: str


def duration_limit(default: str, meaning: str) -> Limit:
    return Limit(LimitType.DURATION, default, meaning)


def size_limit(default: str, meaning: str) -> Limit:
    return Limit(LimitType.SIZE, default, meaning)


def number_limit(default: float, meaning: str) -> Limit:
    return Limit(LimitType.NUMBER, default, meaning)


def severity_limit(default: Severity, meaning: str) -> Limit:
    return Limit(LimitType.SEVERITY, default, meaning)


class Rule(Struct, frozen=True):
    name: str
    kind: AlertKind
    severity: Severity
    description: str
    limits: Mapping[str, Limit] = field(default_factory=dict)
    needs: tuple[Signal, ...] = ()
    varieties: tuple[str, ...] = ()  # causes and hints can name one, as `rule:variety`
    roles: tuple[CauseRole, ...] = ()
    variety_roles: Mapping[str, CauseRole] = field(default_factory=dict)  # roles that only one variety has
    calm: float = 0.0  # how long a breach may pause and still be the same alert
    per_turn: bool = False  # in a conversation, each turn can raise it again
    for_each_root: bool = False  # its host check is also made for each root that has settings for it
    counts_work: bool = False  # a good reply or a tool's result can start a breach, so each is judged at once
    # A check for each kind of subject that the rule judges.
    host: Callable[[Host, Limits, Now], Verdict] | None = None
    job: Callable[[Job, Limits, Now], Verdict] | None = None  # when one of its runs begins or ends, and when it is due
    run: Callable[[Run, Limits, Now], Verdict] | None = None
    task: Callable[[Run, Task, Limits, Now], Verdict] | None = None
    ended: Callable[[Run, Task, Limits, Now], Verdict] | None = None  # a task whose end has settled
    tree: Callable[[Run, str, Tree, Limits, Now], Verdict] | None = None  # a task's processes, or the leader

    @property
    def is_hostwide(self) -> bool:
        """Whether it judges only the whole host, so that settings for a root do not apply to it."""
        return self.host is not None and self.run is None and not self.for_each_root


def above(value: float, medium: float, high: float) -> Severity | None:
    """The grade of a value against two limits."""
    if value > high:
        return "high"
    if value > medium:
        return "medium"
    return None


PROVIDER_OUTAGE: Mapping[Label, str] = {Label.PROVIDER: "down"}


def outage_labels(task: Task, symptom: str) -> Mapping[Label, str]:
    """Whatever follows a failed reply belongs to the provider's outage, however it shows."""
    if task.replies.last_outcome is Outcome.ERROR:
        return PROVIDER_OUTAGE
    return {Label.SYMPTOM: symptom}


_OUTAGES = frozenset({ErrorKind.OUTAGE, ErrorKind.OVERLOADED, ErrorKind.NETWORK})


def fault_labels(run: Run, task: Task, kind: ErrorKind, retried: str = "") -> dict[Label, str]:
    """What lets an error explain another run's. Nothing, unless it is an outage, a limit or a login.

    Agents retry only what they take for the provider's fault. So `retried`, the text of such an error, is compared
    where the kind is unknown.
    """
    if kind in _OUTAGES:
        fault = ErrorKind.OUTAGE.value
    elif kind.can_be_shared:
        fault = kind.value
    elif kind is ErrorKind.UNKNOWN and retried:
        fault = signature(retried)
    else:
        return {}
    return {Label.SERVICE: task.replies.provider or run.key.source, Label.FAULT: fault}


def program_name(process_name: str) -> str:
    """Programs such as npm put their arguments in their process's name, and arguments may be private."""
    return process_name.partition(" ")[0]


def named(proc: Proc) -> str:
    return f"{program_name(proc.name)} (pid {proc.pid})"


def owner_name(owner: str, leader: str = "the leader") -> str:
    return leader if owner == LEADER else owner
