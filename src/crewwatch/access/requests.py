"""What a command may ask the system daemon. A connection carries one request and its reply, in MessagePack.

No request says who asks, or names a file.
"""

from typing import Literal

from msgspec import Raw, Struct

from crewwatch.core.model.facts import Silence

MAX_REQUEST = 256 * 1024
# The time for one request, from its first byte to the last of its reply.
DEADLINE = 60


class _Request(Struct, tag=True, frozen=True):
    pass


class AskStatus(_Request, frozen=True):
    seconds: float
    finished: bool
    acknowledged: bool


class AskAlerts(_Request, frozen=True):
    seconds: float


class AskJobs(_Request, frozen=True):
    seconds: float
    name: str | None


class AskUsage(_Request, frozen=True):
    seconds: float
    by: list[Literal["day", "project", "job", "model", "source", "run"]]


class AskRuns(_Request, frozen=True):
    pass


class AskRun(_Request, frozen=True):
    id: int


class AskSilences(_Request, frozen=True):
    pass


class Acknowledge(_Request, frozen=True):
    revisions: dict[str, int]  # by id, the revision that the user has seen


class SetSilence(_Request, frozen=True):
    silence: Silence


class EndSilence(_Request, frozen=True):
    id: str


UserRequest = (
    AskStatus | AskAlerts | AskJobs | AskUsage | AskRuns | AskRun | AskSilences | Acknowledge | SetSilence | EndSilence
)


class RunRecord(Struct):
    """The answer to `AskRun`."""

    snapshot: bytes
    alerts: list[str]  # their ids
    t: float  # the monitor's clock


class UserReply(Struct):
    value: Raw = Raw(b"\xc0")  # nil
    problem: str | None = None
