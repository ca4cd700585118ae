"""What a dialect provides: where an agent's files are, what its records mean, and which process is the agent.

Tailing, sweeping, binding, counting each reply once and judging are shared, so a dialect has none of them.
"""

import os
import re
from collections.abc import Callable, Iterable
from enum import Enum, StrEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from zlib import crc32

from msgspec import Raw, Struct, field

from crewwatch.core.model import constants
from crewwatch.core.text import label
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.storage import APPENDED_LINES, Storage
from crewwatch.sources.io.digests import ResultDigests
from crewwatch.sources.io.errors import readable_error
from crewwatch.sources.io.quotes import Quote

MAIN = constants.MAIN
INTERPRETERS = ("node", "MainThread", "node-MainThread", "bun", "env")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_REVISABLE_RECORDS = 8


class Owner(NamedTuple):
    """Whose transcript a file is. `run` may name a subagent, if the file only knows its parent."""

    run: str
    task: str = MAIN
    folder: str = ""  # the working folder, if finding the owner has shown it
    created_at: float = 0.0  # likewise


class Parser(Struct, dict=True):
    """Reads one transcript from its start. Its fields are saved with the cursor, so they hold no content."""

    skips_calls: bool = False  # for `usage`: give no `Call` and no `Result`, whose digests are the costly part

    def parse(self, record: bytes) -> list[e.Event] | None:
        """The record's events: none for a row of no interest, and None for a malformed one."""
        raise NotImplementedError

    @cached_property
    def digests(self) -> ResultDigests:
        """Tell it of each call, so that it knows which results are of repeated ones. It is not saved."""
        return ResultDigests()

    def excerpt(self, error: str) -> str:
        """`usage` shows no errors, and the patterns that mask them are slow to compile."""
        return "" if self.skips_calls else readable_error(error)

    def result(self, at: float, call: str, content: bytes, *, failed: bool) -> e.Result:
        """`content` is JSON as it was written, less the agent's own wrapper. `failed` is the agent's own flag."""
        found = self.digests.returned(call, content, failed=failed)
        return e.Result(at, call, found.digest, failed, found.failed, found.error)


class RevisingParser(Parser):
    """For an agent whose latest records may come again, revised."""

    told: dict[str, list[str]] = field(default_factory=dict)  # by record: the names of the events that it has given

    def knows_call(self, record_id: str, call: str) -> bool:
        """Ask before digesting a call, and likewise a result: `digests` must see each only once."""
        return f"call {call}" in self.told.get(label(record_id), ())

    def knows_result(self, record_id: str, call: str) -> bool:
        return f"Result {call}" in self.told.get(label(record_id), ())

    def once(self, at: float, record_id: str, events: list[e.Event]) -> list[e.Event]:
        """Of all that a record says now, what it has not said before."""
        record_id = label(record_id)
        told = self.told.setdefault(record_id, []) if record_id else []
        if len(self.told) > _REVISABLE_RECORDS:
            del self.told[next(iter(self.told))]
        known = set(told)
        new: list[e.Event] = []
        for event in events:
            name = _name_of(event)
            if isinstance(event, e.Answer):
                event.calls = tuple(call for call in event.calls if f"call {call.id}" not in known)
                event.continued = name in known
                names = [f"call {call.id}" for call in event.calls] + ([] if event.continued else [name])
            else:
                names = [] if name in known else [name]
            # Tokens are counted once by their own id, and a revision may raise them.
            if names or isinstance(event, e.Used):
                new.append(event)
                told += names
                known.update(names)
        return new or [e.Noted(at)]


def _name_of(event: e.Event) -> str:
    """What tells an event from the others of its record."""
    kind = type(event).__name__
    match event:
        case e.Result():
            return f"{kind} {event.call}"
        case e.Failure() | e.ApprovalAsked() | e.ReportedBack():
            return f"{kind} {event.at}"
    return kind


class GivenWork(Enum):
    """What to expect of a process that was started with work to do."""

    RECORDED = "recorded"  # a transcript, so it is stuck if none comes
    UNRECORDED = "unrecorded"  # perhaps no transcript at all


class Launch(NamedTuple):
    """How an agent's process was started. `roots` are the folders for its files, as it sees them."""

    roots: tuple[str, ...]
    attended: bool | None = None
    work: GivenWork | None = None
    foreign: bool = False  # it works for another framework's run, which shows and judges it
    prompt: int = 0  # the digest of a prompt on its command line, which tells it from others in its folder
    reports_folder: str = ""  # where it may leave its `last_words`


class AgentActivity(StrEnum):
    BUSY = "busy"
    IDLE = "idle"
    ASKING = "asking"
    DIALOG = "dialog"  # which needs a person only if a turn is open


class Held(NamedTuple):
    """A conversation that a process has now, named by its id or by a transcript as the process sees it."""

    run: str = ""
    transcript: str = ""
    folder: str = ""
    attended: bool | None = None
    activity: AgentActivity | None = None
    activity_at: float = 0.0


class Dialect:
    name: ClassVar[str]
    title: ClassVar[str]
    home_folder: ClassVar[str]  # its root, below a user's home
    root_variables: ClassVar[tuple[str, ...]] = ()  # environment variables that name other roots
    below_variables: ClassVar[str] = ""  # what the agent adds to their values
    patterns: ClassVar[tuple[str, ...]]  # its transcripts, below a root
    state_pattern: ClassVar[str] = ""  # below a root: files in which its processes say what they do, named by pid
    # Below a root: the folders in which it makes or removes a file, such as a lock, whenever it starts.
    start_signs: ClassVar[tuple[str, ...]] = (".",)
    parser: ClassVar[type[Parser]]
    tool_variable: ClassVar[str] = ""  # gives a tool's processes the id of their conversation or subagent
    tool_marker: ClassVar[str] = ""  # failing that, a variable that only shows that a process is a tool's
    resume: ClassVar[str]  # the command that continues the conversation {run}
    cannot_show: ClassVar[str]  # for `doctor`: completes "It does not show"
    process_names: ClassVar[tuple[str, ...]]
    streams_with_read: ClassVar[bool] = False  # whether /proc/PID/io counts what it receives from a model
    works_in_child: ClassVar[bool] = False  # its process is a launcher, whose child talks to the model
    starts_within: ClassVar[float] = 5.0  # a job that has no transcript after so many seconds is followed without one
    healthy_growth: ClassVar[str] = ""  # the default of `rss_growth`, if it needs more than the usual

    def owns(self, path: str) -> bool:
        """Whether a file that fits `patterns` is this agent's, by its path."""
        return True

    def storage(self, path: str) -> Storage:
        """How a file or a transcript is kept."""
        return APPENDED_LINES

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        """None if the file does not say. Calling `first_record` opens it, so prefer the path."""
        raise NotImplementedError

    def original_of(self, run: str) -> str:
        """The conversation that a copy is of, where a conversation is named after its file."""
        return run

    def is_foreign(self, start: Callable[[], bytes]) -> bool | None:
        """Whether a transcript belongs to another framework's run. None if it is too early to say."""
        return False

    def launch(self, process: ProcessView) -> Launch | None:
        """None for any other program. Every new process on the host is offered, so look at its name first."""
        raise NotImplementedError

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        """None if the process does not say. It is then matched by its working folder, its age and its tools."""
        return None

    def run_of_tool(self, process: ProcessView) -> str:
        """The conversation or subagent that a tool's process names, if any."""
        return label(process.variable(self.tool_variable)) if self.tool_variable else ""

    def transcript_of_tool(self, process: ProcessView) -> str | None:
        """The transcript that a tool's process names, which shows a root that nothing else may."""
        return None

    def last_words(self, code: int | None, reports: str, uid: int | None, since: float, at: float) -> list[e.Event]:
        """Why a process ended in mid-turn, if its exit code or its `reports_folder` tells. It may raise OSError.

        `since` is the time of its last record, and `at` of its end.
        """
        return []

    def quote(self, row: dict[str, Any]) -> Iterable[Quote]:
        """The prompt, calls, results and error in a row, for a person to read. The daemon never asks."""
        return ()

    def moved_roots(self, variable: Callable[[str], str | None]) -> tuple[str, ...]:
        return tuple(value + self.below_variables for value in map(variable, self.root_variables) if value)

    def roots_of(self, process: ProcessView) -> tuple[str, ...]:
        """The roots that a process's environment selects."""
        moved = self.moved_roots(process.variable)
        if moved or not process.home:
            return moved
        return (f"{process.home}/{self.home_folder}",)


def unknown_record(record: bytes) -> list[e.Event] | None:
    """What `parse` returns for a kind of record that it does not know. One that holds tokens counts as malformed."""
    return None if b'"usage"' in record else []


def digest(content: bytes | Raw) -> int:
    return crc32(content)


def runs_script(process: ProcessView, *names: str) -> bool:
    """Whether Node is running a script with one of these names, which has not yet renamed the process."""
    return process.name in INTERPRETERS and any(os.path.basename(word) in names for word in process.cmdline[1:3])
