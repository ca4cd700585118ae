"""Alerts with no excerpt of an error, for `outputs.excerpts = false`.

A summary is free text, so an excerpt cannot be found in it. The summary is rewritten from the alert's other fields.
This happens on the way to the outputs: rules judge as they always do, and the store keeps the full text.
"""

from msgspec.structs import replace

from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.notices import NOTICES

# These rules never see a run's errors. Any other loses its summary, also one that a newer host sends to a subscriber.
_RULES_WITHOUT_EXCERPTS = frozenset(
    {
        *NOTICES,
        "budget",
        "disk_exhaustion",
        "memory_exhaustion",
        "rss_growth",
        "rss_high",
        "spend",
        "spend_rate",
        "sustained_cpu",
        "test",
    }
)
# The keys of a context whose text is a name or an id.
_NAME_KEYS = frozenset({"event", "output", "phase", "related", "signal", "status"})


def without_excerpts(message: Message) -> Message:
    """Applying it twice changes nothing more."""
    if message.rule in _RULES_WITHOUT_EXCERPTS:
        return message
    context = {key: value for key, value in message.context.items() if key in _NAME_KEYS or not isinstance(value, str)}
    facts = []
    if message.value is not None:
        facts.append(f"{message.value:,g} {message.unit or ''}".rstrip())
    if context.get("signal"):
        facts.append(str(context["signal"]))
    elif context.get("exit_code"):
        facts.append(f"exit {context['exit_code']}")
    subject = message.task or ("The run" if message.run else "The host")
    if facts:
        subject += f" ({', '.join(facts)})"
    summary = f"{subject}: `crewwatch alerts` on {message.host} has the details"
    return replace(message, summary=summary, context=context)
