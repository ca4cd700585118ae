"""pi-crew's ids, and its words for failures."""

import re
from typing import Any

from crewwatch.core.text import label

ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_NO_SPACE = re.compile(r"ENOSPC|EDQUOT|no space left|quota exceeded.*(disk|write)|disk quota", re.IGNORECASE)
_TIMEOUT = re.compile(r"unresponsive|no new output|timed? ?out|response_timeout", re.IGNORECASE)


def failure_cause(cause: Any, error: Any) -> str:
    """The kind of failure, where a host alert may explain it."""
    text = f"{label(cause)} {label(error, 2000)}"
    return "disk" if _NO_SPACE.search(text) else "timeout" if _TIMEOUT.search(text) else ""
