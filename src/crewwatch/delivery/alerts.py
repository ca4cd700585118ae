"""Alerts from outside the engine: those about delivery itself, and all that a subscriber announces."""

import hashlib
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert, AlertChange, Slot
from crewwatch.core.alerting.marks import key_of
from crewwatch.core.alerting.messages import Context, Message, notice, one_line
from crewwatch.core.alerting.notices import MESSAGE_SET_ASIDE, OUTPUT_FAILING
from crewwatch.core.model.facts import Silence
from crewwatch.core.text import flat
from crewwatch.core.units import duration, iso

SilenceFor = Callable[[Message, float], Silence | None]
_MOST_HELD = 5000
log = structlog.get_logger()


class SilenceCheck:
    """A silenced finding is never announced. A silenced condition is held back until its silence ends."""

    def __init__(self, held: dict[str, bool], save: Callable[[], None], silence_for: SilenceFor) -> None:
        """`held` says of each condition that is held back whether an earlier revision was announced."""
        self.held = held
        self._save = save
        self._silence_for = silence_for

    def judge(self, message: Message, wall: float) -> AlertChange:
        """The alert as it is to be stored, and whether to announce the message now."""
        key = key_of(message)
        silence = self._silence_for(message, wall) if message.state == "firing" else None
        if message.reminder:
            return AlertChange(as_alert(message), announce=silence is None)
        if silence:
            log.info("alert_silenced", host=message.host, silence=silence.id, text=one_line(message))
            if message.kind == "condition" and key not in self.held:
                self.held[key] = message.revision > 1
                if len(self.held) > _MOST_HELD:
                    del self.held[next(iter(self.held))]
                self._save()
            return AlertChange(as_alert(message, muted_by=f"silence:{silence.id}"), announce=False)
        if key in self.held:
            was_announced = self.held.pop(key)
            self._save()
            if message.state == "resolved" and not was_announced:
                return AlertChange(as_alert(message, muted_by="silence"), announce=False)
        return AlertChange(as_alert(message), announce=True)

    def no_longer_silenced(self, firing: list[Message], wall: float) -> list[Message]:
        return [message for message in firing if key_of(message) in self.held and not self._silence_for(message, wall)]

    def announced(self, firing: list[Message]) -> list[Message]:
        if not self.held:
            return firing
        return [message for message in firing if self.held.get(key_of(message), True)]


def as_alert(message: Message, muted_by: str | None = None) -> Alert:
    told = None if muted_by else message.severity
    return Alert(message, Slot(message.rule, "", 0, message.id), 0, message.severity, 0.0, told=told, muted_by=muted_by)


def output_failing(output: str, problem: str, seconds: float, host: str, wall: float) -> Message:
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


def message_set_aside(output: str, refused: Message, reason: str, host: str, wall: float) -> Message:
    summary = flat(f"The output {output} will not take a {refused.severity} {refused.rule} alert: {reason}", 400)
    hint = f"Later alerts are not held up. Read this one with `crewwatch alerts --all` on {refused.host}."
    message = notice(MESSAGE_SET_ASIDE.name, MESSAGE_SET_ASIDE.severity, host, summary, hint, wall)
    context: Context = {"output": output, "related": refused.id}
    return replace(message, id=_distinct(message.id, output, refused.id), context=context)


def _distinct(*parts: str) -> str:
    """A notice's id depends only on its rule, host and time, and several outputs can fail at once."""
    return hashlib.blake2b(" ".join(parts).encode(), digest_size=8).hexdigest()
