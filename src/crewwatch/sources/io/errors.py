"""A provider's error, as it may be stored and sent."""

from typing import Any

from crewwatch.sources.io.loose import parsed, table


def readable_error(text: Any) -> str:
    """An error's excerpt, with a provider's JSON body reduced to its message."""
    if not text:
        return ""
    # Its patterns are slow to compile, and every command imports the dialects that use this.
    from crewwatch.core.redaction import excerpt

    if isinstance(text, str) and (start := text.find("{", 0, 200)) >= 0:
        body = parsed(text[start:4000])
        message = table(body.get("error")).get("message") or body.get("message")
        if isinstance(message, str):
            text = f"{text[:start].rstrip()} {message}"
    return excerpt(text)
