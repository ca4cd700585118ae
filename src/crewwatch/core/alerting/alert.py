"""An alert as it is kept and stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field, to_builtins

from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import JobKey, Severity
from crewwatch.core.rules.breach import Label

# `muted_by` of an alert about something that was over before anybody watched its root.
HISTORY = "history"


class Slot(NamedTuple):
    """Breaches with the same slot are the same alert."""

    rule: str
    subject: str  # a task, or empty for the run or the host
    life: int  # 0 if the alert spans lives
    key: str


class ToldAlert(NamedTuple):
    """An alert that people have heard of."""

    id: str
    severity: Severity
    lasted: float = 0.0  # for a condition: from its start until its run failed


class Incident(Struct, frozen=True):
    """What an alert stands for while its job goes on failing in the same way."""

    kind: str
    last_run: str  # the latest run that failed, as its alerts' label has it
    last_name: str
    last_at: float
    runs: int = 1
    warnings: dict[str, ToldAlert] = {}  # the conditions that came before those failures, by rule and variety
    is_refusal: bool = False  # a login, a usage limit or no credit
    resets_at: float | None = None
    outlasts_replies: bool = False  # a good reply once seemed to end this refusal, and the job was refused again
    told_of_at: float | None = None  # when the failure came that people last heard of
    first_at: float = 0.0  # when the first failure came


class Alert(Struct, frozen=True):
    message: Message
    slot: Slot
    life: int
    natural: Severity  # what its rule said, before settings and causes changed it
    t: float  # when it was raised, or resolved
    variety: str = field(default="", name="tag")
    labels: Mapping[Label, str] = {}
    told: Severity | None = None  # the highest severity announced
    muted_by: str | None = None  # an alert's id, `silence:<id>` or HISTORY
    paged: bool = False  # somebody was paged for it or for its cause, or silenced that page
    advice: str = ""  # the hint as a report gives it: with no pointer to the report, and no pid
    began_at: float = 0.0  # when the trouble began, which may be long before it was raised
    job: JobKey | None = None  # the job that it is about, or whose run it is about
    is_about_job: bool = False  # a rule's check on that job raised it
    incident: Incident | None = None  # set while it stands for its job's later failures

    @property
    def firing(self) -> bool:
        """Whether it is a condition that has yet to resolve."""
        return self.message.kind == "condition" and self.message.state == "firing"

    @property
    def is_active(self) -> bool:
        """Whether it was announced, and still needs attention."""
        return self.told is not None and self.message.needs_attention

    def as_json(self) -> dict[str, Any]:
        """As commands and reports list it."""
        return {**to_builtins(self.message), "muted_by": self.muted_by}


class AlertChange(NamedTuple):
    alert: Alert
    announce: bool

    @property
    def fires(self) -> bool:
        """Whether people are told that it began or escalated."""
        return self.announce and self.alert.message.state == "firing"
