"""What a dialect provides: where an agent's files are, what its lines mean, and which process is the agent.

Tailing, sweeping, binding, counting each reply once and judging are shared, so a dialect has none of them.
"""

from collections.abc import Callable, Iterable
from enum import Enum, StrEnum
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations.events import Event
from crewwatch.sources.io.quotes import Quote

MAIN = "agent"  # the task of the agent that was prompted; each subagent is another


class Owner(NamedTuple):
    """Whose transcript a file is. `run` may name a subagent, if the file only knows its parent."""

    run: str
    task: str = MAIN
    folder: str = ""  # the working folder, if finding the owner has shown it
    created_at: float = 0.0  # likewise


class Parser(Struct):
    """Reads one file from its start. Its fields are saved with the file's position, so they hold no content."""

    skips_calls: bool = False  # for `usage`: give no `Call` and no `Result`, whose digests are the costly part

    def parse(self, record: bytes) -> list[Event] | None:
        """The record's events: none for a row of no interest, and None for a malformed one."""
        raise NotImplementedError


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


class Activity(StrEnum):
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
    activity: Activity | None = None
    activity_at: float = 0.0


class Dialect:
    name: ClassVar[str]
    title: ClassVar[str]
    home_folder: ClassVar[str]  # its root, below a user's home
    root_variables: ClassVar[tuple[str, ...]] = ()  # environment variables that name other roots
    patterns: ClassVar[tuple[str, ...]]  # its transcripts, below a root
    state_pattern: ClassVar[str] = ""  # below a root: files in which its processes say what they do, named by pid
    parser: ClassVar[type[Parser]]
    tool_variable: ClassVar[str]  # gives a tool's processes the id of their conversation or subagent
    resume: ClassVar[str]  # the command that continues the conversation {run}
    cannot_show: ClassVar[str]  # for `doctor`: completes "It does not show"
    process_names: ClassVar[tuple[str, ...]]
    streams_with_read: ClassVar[bool] = False  # whether /proc/PID/io counts what it receives from a model

    def owner(self, path: str, first_line: Callable[[], bytes]) -> Owner | None:
        """None if the file does not say. Calling `first_line` opens it, so prefer the path."""
        raise NotImplementedError

    def is_foreign(self, start: Callable[[], bytes]) -> bool | None:
        """Whether a transcript belongs to another framework's run. None if it is too early to say."""
        return False

    def launch(self, process: ProcessView) -> Launch | None:
        """None for any other program. Every new process on the host is offered, so look at its name first."""
        raise NotImplementedError

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        """None if the process does not say. It is then matched by its working folder, its age and its tools."""
        return None

    def transcript_of_tool(self, process: ProcessView) -> str | None:
        """The transcript that a tool's process names, which shows a root that nothing else may."""
        return None

    def quote(self, row: dict[str, Any]) -> Iterable[Quote]:
        """The prompt, calls, results and error in a row, for a person to read. The daemon never asks."""
        return ()

    def roots_of(self, process: ProcessView) -> tuple[str, ...]:
        """The roots that a process's environment selects."""
        moved = tuple(filter(None, map(process.variable, self.root_variables)))
        if moved or not process.home:
            return moved
        return (f"{process.home}/{self.home_folder}",)
