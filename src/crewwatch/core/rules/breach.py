"""What a rule says when something is wrong."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct, field

from crewwatch.core.alerting.messages import Context
from crewwatch.core.model.diagnosis import Diagnosis
from crewwatch.core.model.facts import RunKey, Severity


class Label(StrEnum):
    """What a cause and its effect can be required to share. The values are stored."""

    # Every alert of a run has these.
    RUN = "run"  # the same life, and turn, of the same run
    TASK = "task"
    MOUNT = "mount"  # the file system
    USER = "user"
    ROUTE = "route"  # the user's own labels, which decide who hears of it
    # An alert has this if its run does one job together with others.
    GROUP = "group"
    # The alerts of a job, and of its runs, have this.
    JOB = "job"
    # A rule adds these where they apply.
    PROVIDER = "provider"  # it follows from failed model replies
    SERVICE = "service"  # which provider those requests went to
    FAULT = "fault"  # what is wrong there, if other runs can meet it too: an outage, a limit or a login
    PID = "pid"  # the process that died, as the daemon sees it
    SOURCE = "source"  # no row uses it, but stored alerts have it
    SYMPTOM = "symptom"  # how it showed: the signal, the phase or the error


class Measure(NamedTuple):
    value: float
    limit: float | None
    unit: str


class About(NamedTuple):
    """The run and task that an alert names."""

    key: RunKey | None = None
    run: str | None = None
    task: str | None = None


class Identity(NamedTuple):
    """Tells whether two breaches of one rule by one subject are the same alert."""

    key: str = ""  # differs between breaches that can exist side by side
    life: int | None = None  # the life that it happened in; the subject's current one unless given
    spans_lives: bool = False  # after a resume it is still the same alert


class Timing(NamedTuple):
    """For conditions."""

    hold: float = 0.0  # how long it must last before it fires
    hold_from_t: float | None = None  # the hold starts no earlier than this
    over: bool = False  # it has ended already, perhaps before anybody looked
    final: bool = False  # this one cannot resolve, so it is announced as a finding


class Breach(Struct):
    """What is wrong right now. The lifecycle decides whether that is news.

    `summary`, `hint` and `context` leave the host, so a run's own text goes in `error` and nowhere else.
    """

    summary: str
    hint: str  # what to do; a framework may have a better one
    measure: Measure | None = None
    context: Context = field(default_factory=dict)
    error: str = ""  # an excerpt; the alert adds its cause to the summary, and on the host the excerpt too
    diagnosis: Diagnosis | None = None  # of that error, if more is known than the excerpt says
    severity: Severity | None = None  # the rule's own, unless given
    at: float | None = None  # when it began, by the source's clock
    lasting_hint: str = ""  # for reports, if the hint names a pid: by then that may be another process's
    report_shows: str = ""  # if the run's report helps, the end of a sentence that says how
    about: About | None = None  # the subject itself, unless given
    variety: str = ""  # one of the rule's varieties, for causes and hints
    labels: Mapping[Label, str] = field(default_factory=dict)
    identity: Identity = field(default_factory=Identity)
    timing: Timing = field(default_factory=Timing)


class Unknown(Enum):
    """The rule's inputs are missing, so its alerts stay as they are."""

    UNKNOWN = auto()


UNKNOWN = Unknown.UNKNOWN
Verdict = Breach | list[Breach] | Unknown | None
