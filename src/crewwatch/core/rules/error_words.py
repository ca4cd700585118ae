"""crewwatch's own words for an error, so that an alert can name the cause without quoting the run."""

from datetime import UTC, datetime
from typing import NamedTuple

from crewwatch.core.alerting.messages import Context
from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.units import duration, iso

# No provider's limit lasts longer, so a later reset is a misread number.
_LONGEST_LIMIT = 400 * 86400.0


class _Words(NamedTuple):
    cause: str
    advice: str


_CHECK_THE_PROVIDER = "Check the provider's status."
_WORDS = {
    ErrorKind.UNKNOWN: _Words("", "Fix the cause."),
    ErrorKind.OUTAGE: _Words("the provider had a server error", _CHECK_THE_PROVIDER),
    ErrorKind.OVERLOADED: _Words("the provider is overloaded", "Wait for the provider, or use another model."),
    ErrorKind.NETWORK: _Words("the connection failed", "Check the network and the provider's status."),
    ErrorKind.RATE_LIMIT: _Words("the provider's rate limit was reached", "Run less at once, or raise the limit."),
    ErrorKind.USAGE_LIMIT: _Words("it reached a usage limit", "Wait until the limit resets, or raise it."),
    ErrorKind.CREDIT: _Words("its account has no credit", "Add credit."),
    ErrorKind.LOGIN: _Words("its login or key was refused", "Log in again or replace the key."),
    ErrorKind.BAD_REQUEST: _Words("the request was rejected as invalid", "Check the agent's settings and version."),
    ErrorKind.TOO_LONG: _Words("the prompt is too long for the model", "Give it less to read, or a larger model."),
    ErrorKind.UNKNOWN_MODEL: _Words("the provider does not know the model", "Check the model's name."),
    ErrorKind.FORBIDDEN: _Words("the account may not make that request", "Check the account's rights."),
    ErrorKind.BLOCKED: _Words("the model or a content filter refused the request", "Check what it was asked."),
    ErrorKind.DISK: _Words("the disk or its quota is full", "Free some space."),
    ErrorKind.MEMORY: _Words("it ran out of memory", "Give it more memory, or run less at once."),
    ErrorKind.OPEN_FILES: _Words("too many files are open", "Raise the limit on open files."),
    ErrorKind.PERMISSION: _Words("the system denied it access", "Check its user's rights."),
    ErrorKind.NOT_FOUND: _Words("a file or program is missing", "Check its folder and its PATH."),
    ErrorKind.TIMEOUT: _Words("it ran out of time", "Find out what it waited for, or allow more time."),
    ErrorKind.TURN_LIMIT: _Words("it reached its turn limit", "Raise the limit, or narrow the task."),
    ErrorKind.BUDGET: _Words("it spent its budget", "Raise the budget, or narrow the task."),
    ErrorKind.ABORTED: _Words("it was aborted", "Find out what stopped it."),
    ErrorKind.CRASH: _Words("a process crashed", "Look for the cause in its log."),
    ErrorKind.COMMAND: _Words("a command failed", "Fix the command."),
    ErrorKind.NO_RESULT: _Words("it gave no usable result", "Check its model and its task."),
    ErrorKind.WORKFLOW: _Words("its workflow cannot be carried out", "Check the workflow's agents and dependencies."),
}


def cause_words(diagnosis: Diagnosis) -> str:
    """Such as "the prompt is too long for the model (400)". Empty if nothing is known."""
    words = _WORDS[diagnosis.kind].cause
    if codes := ", ".join(str(code) for code in (diagnosis.http_status, diagnosis.code) if code):
        return f"{words or 'an error'} ({codes})"
    return words


def reset_words(diagnosis: Diagnosis, wall: float) -> str:
    """Such as ", which resets in 2h, at 17:04 CET". Empty unless the limit's reset is known."""
    resets_at = _plausible_reset(diagnosis, wall)
    if resets_at is None:
        return ""
    if resets_at <= wall:
        return f", which was reset {_local_time(resets_at, wall)}"
    return f", which resets in {duration(resets_at - wall)}, {_local_time(resets_at, wall)}"


def advice_for(kind: ErrorKind) -> str:
    return _WORDS[kind].advice


def error_context(diagnosis: Diagnosis, wall: float) -> Context:
    """The diagnosis as fields of a message, for programs."""
    resets_at = _plausible_reset(diagnosis, wall)
    return {
        "error_kind": diagnosis.kind.value or None,
        "http_status": diagnosis.http_status,
        "resets_at": iso(resets_at) if resets_at else None,
    }


def _plausible_reset(diagnosis: Diagnosis, wall: float) -> float | None:
    resets_at = diagnosis.resets_at
    return resets_at if resets_at and abs(resets_at - wall) < _LONGEST_LIMIT else None


def _local_time(moment: float, seen_from: float) -> str:
    """Such as "at 17:04 CET", with the day if that is another."""
    local = datetime.fromtimestamp(moment, UTC).astimezone()
    if local.date() == datetime.fromtimestamp(seen_from, UTC).astimezone().date():
        return f"at {local:%H:%M %Z}"
    return f"on {local:%a} {local.day} {local:%b} at {local:%H:%M %Z}"
