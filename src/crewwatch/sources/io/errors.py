"""An agent's or a provider's error, as it may be stored: a masked excerpt, and a diagnosis."""

from datetime import tzinfo
from typing import Any

from msgspec.structs import replace

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.patterns import KIND_OF_CODE, diagnose, reset_time
from crewwatch.core.text import label
from crewwatch.sources.io.loose import parsed, table, whole

_READ_CHARS = 4000
_ERROR_STATUSES = range(400, 600)


def readable_error(text: Any) -> str:
    """An error's excerpt, with a provider's JSON body reduced to its message."""
    if not text or not isinstance(text, str):
        return ""
    # Its patterns are slow to compile, and every command imports the dialects that use this.
    from crewwatch.core.redaction import excerpt

    return excerpt(_message_and_body(text)[0])


def diagnosis_of(text: Any, at: float, kind: ErrorKind = ErrorKind.UNKNOWN, http_status: Any = None) -> Diagnosis:
    """For the whole error, before it is cut and masked. `kind` and `http_status` are the agent's own, if it has any."""
    message, body = _message_and_body(text if isinstance(text, str) else "")
    status = whole(http_status) or whole(body.get("code"))
    for field in ("code", "type", "status"):
        kind = kind or KIND_OF_CODE.get(label(body.get(field)), ErrorKind.UNKNOWN)
    found = diagnose(message, kind, status if status in _ERROR_STATUSES else None)
    if found.kind in (ErrorKind.USAGE_LIMIT, ErrorKind.RATE_LIMIT):
        return replace(found, resets_at=reset_time(message, at, _zone_named))
    return found


def read_error(
    text: Any, at: float, kind: ErrorKind = ErrorKind.UNKNOWN, http_status: Any = None
) -> tuple[str, Diagnosis]:
    """The excerpt and the diagnosis."""
    return readable_error(text) or "no reason given", diagnosis_of(text, at, kind, http_status)


def _message_and_body(text: str) -> tuple[str, dict[str, Any]]:
    """The text with a provider's JSON body reduced to its message, and the body's own account of the error."""
    text = text[:_READ_CHARS]
    start = text.find("{", 0, 200)
    if start < 0:
        return text, {}
    whole_body = parsed(text[start : text.rfind("}") + 1])
    body = table(whole_body.get("error")) or whole_body
    message = body.get("message") or whole_body.get("message")
    return (f"{text[:start].rstrip()} {message}" if isinstance(message, str) else text), body


def _zone_named(name: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None
