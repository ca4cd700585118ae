"""What kind of error something was. None of it is a run's own text, so all of it may leave the host."""

from enum import StrEnum

from msgspec import Struct


class ErrorKind(StrEnum):
    """The values are stored and published, so they never change."""

    UNKNOWN = ""
    # The provider, or the account
    OUTAGE = "outage"
    OVERLOADED = "overloaded"
    NETWORK = "network"
    RATE_LIMIT = "rate_limit"
    USAGE_LIMIT = "usage_limit"
    CREDIT = "credit"
    LOGIN = "login"
    # One request
    BAD_REQUEST = "bad_request"
    TOO_LONG = "too_long"
    UNKNOWN_MODEL = "unknown_model"
    FORBIDDEN = "forbidden"
    BLOCKED = "blocked"
    # The host
    DISK = "disk"
    MEMORY = "memory"
    OPEN_FILES = "open_files"
    PERMISSION = "permission"
    NOT_FOUND = "not_found"
    # The agent, or its framework
    TIMEOUT = "timeout"
    TURN_LIMIT = "turn_limit"
    BUDGET = "budget"
    ABORTED = "aborted"
    CRASH = "crash"
    COMMAND = "command"
    NO_RESULT = "no_result"
    WORKFLOW = "workflow"

    @property
    def can_be_shared(self) -> bool:
        """Whether one fault can give this error to every run that uses the same provider and account."""
        return self in SHARED_KINDS


# The provider will not serve the account until somebody acts, or a limit resets.
REFUSALS = (ErrorKind.LOGIN, ErrorKind.USAGE_LIMIT, ErrorKind.CREDIT)
SHARED_KINDS = frozenset({*REFUSALS, ErrorKind.OUTAGE, ErrorKind.OVERLOADED, ErrorKind.NETWORK, ErrorKind.RATE_LIMIT})


class Diagnosis(Struct, frozen=True, array_like=True, gc=False):
    """It is stored inside facts: add fields last, with a default."""

    kind: ErrorKind = ErrorKind.UNKNOWN
    http_status: int | None = None
    code: str = ""  # from a fixed list: a system error such as `ENOSPC`, or which limit it was, such as `5-hour`
    resets_at: float | None = None  # when the limit does


UNDIAGNOSED = Diagnosis()
