"""Taking a run's own text out of an alert, on its way to the outputs. The store keeps the full text."""

from msgspec.structs import replace

from crewwatch.core.alerting.messages import BEFORE_EXCERPT, Message
from crewwatch.core.alerting.notices import NOTICES
from crewwatch.core.patterns import diagnose
from crewwatch.core.rules.error_words import cause_words

# Their summaries never quoted a run, though they may hold a colon.
_NEVER_QUOTED = frozenset({*NOTICES, "graph_deadlock", "monitor_blind", "test"})


def without_excerpts(message: Message) -> Message:
    """Applying it twice changes nothing more."""
    if message.excerpt == "":
        return message
    ending = f"{BEFORE_EXCERPT}{message.excerpt}"
    if message.excerpt and message.summary.endswith(ending):
        return replace(message, summary=message.summary.removesuffix(ending), excerpt="")
    return replace(message, summary=_before_unmarked_excerpt(message), excerpt="")


def _before_unmarked_excerpt(message: Message) -> str:
    """Earlier versions did not mark their excerpts. Their messages may still be stored, or come from other hosts.

    Each excerpt came after a colon or "; the last error was".
    """
    if message.rule in _NEVER_QUOTED:
        return message.summary
    own, _, rest = message.summary.replace("; the last error was ", ": ").partition(": ")
    if not rest:
        return own
    signal = message.context.get("signal")
    cause = f"killed by {signal}" if signal else cause_words(diagnose(rest))
    return f"{own}: {cause}" if cause else own
