"""The alerts that are about delivery itself. They come from no rule, so that a subscriber can raise them too."""

import hashlib

from msgspec.structs import replace

from crewwatch.core.alerting.messages import Context, Message, notice
from crewwatch.core.alerting.notices import MESSAGE_SET_ASIDE, OUTPUT_FAILING
from crewwatch.core.text import flat
from crewwatch.core.units import duration, iso


def failing(output: str, problem: str, seconds: float, host: str, wall: float) -> Message:
    summary = flat(f"The output {output} has been failing for {duration(seconds)}: {problem}", 400)
    hint = "Its alerts are kept until it works again. `crewwatch doctor --send-test` tries every output."
    message = notice(OUTPUT_FAILING.name, OUTPUT_FAILING.severity, host, summary, hint, wall)
    return replace(
        message,
        id=_distinct(message.id, output),
        kind="condition",
        context={"output": output},
        started_at=iso(wall - seconds),
    )


def set_aside(output: str, refused: Message, reason: str, host: str, wall: float) -> Message:
    summary = flat(f"The output {output} will not take a {refused.severity} {refused.rule} alert: {reason}", 400)
    hint = f"Later alerts are not held up. Read this one with `crewwatch alerts --all` on {refused.host}."
    message = notice(MESSAGE_SET_ASIDE.name, MESSAGE_SET_ASIDE.severity, host, summary, hint, wall)
    context: Context = {"output": output, "related": refused.id}
    return replace(message, id=_distinct(message.id, output, refused.id), context=context)


def _distinct(*parts: str) -> str:
    """A notice's id depends only on its rule, host and time, and several outputs can fail at once."""
    return hashlib.blake2b(" ".join(parts).encode(), digest_size=8).hexdigest()
