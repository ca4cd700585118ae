"""The kinds of pi-crew's own errors. Few have a code, so its fixed phrases serve as codes too."""

from typing import Any

from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.patterns import KIND_OF_CODE
from crewwatch.core.text import label
from crewwatch.sources.io.errors import diagnosis_of

_BEGINNINGS = {
    ErrorKind.TIMEOUT: ("Child Pi worker became unresponsive", "Child Pi produced no new output", "No output for "),
    ErrorKind.CRASH: ("Background runner died",),
    ErrorKind.NO_RESULT: ("Result artifact is empty", "Adaptive planner did not produce"),
    ErrorKind.WORKFLOW: ("No ready queued task", "Agent '"),
}


def error_kind(error: Any, failure_cause: Any = None) -> ErrorKind:
    """`failure_cause` is the name of a system error, in lower case."""
    if kind := KIND_OF_CODE.get(label(failure_cause).upper()):
        return kind
    if not isinstance(error, str):
        return ErrorKind.UNKNOWN
    for kind, beginnings in _BEGINNINGS.items():
        if error.startswith(beginnings):
            return kind
    return diagnosis_of(error, 0.0).kind
