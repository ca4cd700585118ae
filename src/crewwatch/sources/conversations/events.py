"""What a record of a transcript can say, in words that are the same for every agent.

Events hold ids, counts, digests and redacted errors, never a prompt, a reply or a tool's text.
`at` is the transcript's own time.
"""

from enum import StrEnum

from msgspec import Struct

from crewwatch.core.model.charges import ModelBill
from crewwatch.core.model.diagnosis import UNDIAGNOSED, Diagnosis
from crewwatch.core.model.facts import Cost, TokenCount
from crewwatch.core.model.statuses import Closing, Outcome, TurnOutcome

# As `copied_from`, where a fork does not name its parent.
UNKNOWN_PARENT = "an unknown conversation"


class Event(Struct, gc=False):
    at: float


class Setting(Event):
    """Where the conversation takes place, and whether a person is there. None is unknown."""

    folder: str = ""
    attended: bool | None = None


class Prompt(Event):
    """A turn begins."""

    automatic: bool = False  # the agent prompted itself, so the work of the last turn goes on
    digest: int = 0  # from `prompt_digest`; 0 if the text is not in this record
    brings_news: bool = False  # it did so because work in the background had something to tell


class PromptText(Event):
    """The digest of the latest prompt, where its text is in a record of its own."""

    digest: int


class Working(Event):
    """The turn goes on, even if it seemed to have ended."""


class Copied(Event):
    """What a row would mean, had a fork not copied it from the conversation `parent`."""

    parent: str
    events: "list[Event]"


class Noted(Event):
    """A row that is understood and changes nothing. It keeps the row from counting as unknown."""


class Alive(Event):
    """A sign of life that says nothing about the turn."""


class Gate(StrEnum):
    """What can keep a call open, apart from the tool's own work."""

    NONE = "none"
    APPROVAL = "approval"  # it may be waiting for a person's yes
    QUESTION = "question"  # it asks a person
    PAUSE = "pause"  # it waits on purpose, for a timer or for other agents


class CallEffect(StrEnum):
    """What a call does if it works."""

    NOTE = "note"  # it keeps the agent's own notes, or asks a person
    LOOK = "look"  # it reads, searches, waits or delegates
    PROBE = "probe"  # a command that looks for something, and fails if it finds nothing
    COMMAND = "command"  # it may do anything
    CHANGE = "change"  # a command that writes files or commits
    EDIT = "edit"  # a tool that writes a file


class ToolCall(Struct, gc=False):
    id: str
    name: str
    digest: int
    gate: Gate = Gate.NONE
    grace: float = 0.0  # until it has been open this long, having no process is no sign of an approval
    polls: bool = False  # it sleeps, or only asks whether work that is still running has more to say
    effect: CallEffect = CallEffect.COMMAND
    planned: int | None = None  # if it changes the agent's to-do list, how many items are then not begun


class Answer(Event):
    """A reply from the model. With `continued`, one more part of the reply before."""

    model: str = ""
    calls: tuple[ToolCall, ...] = ()
    outcome: Outcome = Outcome.OK
    continued: bool = False
    provider: str = ""  # where the agent records it


class Used(Event):
    """What a reply used. The same `id` may come again, with the same counts or higher ones, in any file."""

    id: str
    model: str
    tokens: TokenCount
    cost: Cost | None = None  # the agent's own figures
    long_cache: int = 0  # cache writes that are kept for an hour, which cost more
    copied_from: str = ""  # the conversation that paid for it, if this one is a fork
    provider: str = ""
    tier: str = ""  # of service, such as "fast" or "priority"
    searches: int = 0  # of the web, which the provider charges for


class Unmetered(Event):
    """A reply has begun, and its tokens are not recorded. Unless a `Used` of this id follows, they never are."""

    id: str


class Bill(Event):
    """The agent's own running totals by model. A fork starts from its parent's."""

    models: dict[str, ModelBill]


class ApprovalAsked(Event):
    """The open calls may be waiting for a person's yes, which their own records did not show."""


class Result(Event):
    """A call returned. `Parser.result` makes one."""

    call: str
    digest: int
    failed: bool = False  # the agent says so
    shows_failure: bool = False  # it failed, or its output shows a failure that a pipe hid from the agent
    error: int = 0  # as in `ToolResult`
    denied: bool = False  # a permission, a hook or a sandbox refused it


class Failure(Event):
    """One request to the model failed."""

    error: str
    diagnosis: Diagnosis = UNDIAGNOSED
    provider: str = ""


class ContextCompacted(Event):
    unmetered: bool = False  # what the summary used is in no file


class Ended(Event):
    """The turn is over, unless the agent goes on within `unless_within` seconds."""

    outcome: TurnOutcome
    error: str = ""
    diagnosis: Diagnosis = UNDIAGNOSED
    unless_within: float = 1.0
    closing: Closing = Closing.PLAIN  # of the answer
    may_retry: bool = False  # the agent may be trying again, and writes nothing until that is over


def turn_failed(at: float, error: str, diagnosis: Diagnosis, provider: str = "") -> list[Event]:
    """A request failed, and the agent gave up."""
    return [Failure(at, error, diagnosis, provider), Ended(at, TurnOutcome.FAILED, error, diagnosis)]


class Backgrounded(Event):
    """A subagent or a command goes on in the background, and the agent will be woken when it is over."""

    task: str


class ReportedBack(Event):
    """A subagent, or a command in the background, has reported back to this agent."""

    task: str


class Left(Event):
    """The agent left the conversation in an orderly way, which does not mean that it had finished."""
