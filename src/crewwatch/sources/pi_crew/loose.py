"""Values from JSON that may hold anything. What is not of the expected type is unknown."""

import re
from typing import Any

from crewwatch.core.text import label

ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_NO_SPACE = re.compile(r"ENOSPC|EDQUOT|no space left|quota exceeded.*(disk|write)|disk quota", re.IGNORECASE)
_TIMEOUT = re.compile(r"unresponsive|no new output|timed? ?out|response_timeout", re.IGNORECASE)


def table(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def items(value: Any) -> list[Any]:
    return value if type(value) is list else []


def whole(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 2**53 else None


def pid(value: Any) -> int | None:
    return value if type(value) is int and 1 < value <= 2**22 else None


def amount(value: Any) -> float:
    """A count or a price; zero where it is missing, redacted or absurd."""
    return value if type(value) in {int, float} and 0 < value < 1e13 else 0


def failure_cause(cause: Any, error: Any) -> str:
    """The kind of failure, where a host alert may explain it."""
    text = f"{label(cause)} {label(error, 2000)}"
    return "disk" if _NO_SPACE.search(text) else "timeout" if _TIMEOUT.search(text) else ""
