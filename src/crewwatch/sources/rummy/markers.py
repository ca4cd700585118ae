"""What a turn or a loop's end shows. The daemon and the digest both ask here."""

from collections.abc import Iterable, Sequence

from crewwatch.sources.io.sqlite import EmptyError, UnreadableError
from crewwatch.sources.rummy.tables import LogEntry, RummyStatus, TurnRow

_REPAIRS = ("Unclosed", "Mismatched", "Tool call limit")
_LOOPED = "Loop detected"
_ABANDONED = "Abandoned after"


def own_errors(entries: Iterable[LogEntry]) -> list[LogEntry]:
    """Errors in rummy's own words. One spawned by an action may quote a file, which can say anything."""
    return [e for e in entries if e.action == "error" and not e.inherited and not e.attributes.get("sourcePath")]


def repairs(entries: Iterable[LogEntry]) -> list[LogEntry]:
    return [error for error in own_errors(entries) if error.body.startswith(_REPAIRS)]


def idle_reasoning(turn: TurnRow, entries: Iterable[LogEntry]) -> int:
    """The length of a closed turn's reasoning, if nothing but errors came of it."""
    return 0 if any(entry.action != "error" for entry in entries) else turn.reasoning_length


def is_abandoned(status: int, reason: str, last_entries: Sequence[LogEntry]) -> bool:
    """Whether rummy gave up after too many errors, whatever caused them."""
    words = [reason, *(error.body for error in own_errors(last_entries))]
    return status == RummyStatus.ABORTED and any(text.startswith(_ABANDONED) for text in words)


def ending(status: int, reason: str, last_entries: Sequence[LogEntry]) -> tuple[str, str]:
    """The marker for how a loop ended, if any, and rummy's words for it.

    `last_entries` are its last turn's. Status 413 never occurs in a database: an overflow is errors
    with that status and then an abort, which rummy calls a loop or an abandonment.
    """
    errors = own_errors(last_entries)
    overflow = next((error for error in errors if error.attributes.get("status") == RummyStatus.TOO_LARGE), None)
    if status == RummyStatus.TOO_LARGE or (overflow and status in {RummyStatus.ABORTED, RummyStatus.CRASHED}):
        return "context_overflow", overflow.body if overflow else reason
    if status == RummyStatus.CRASHED:
        return "dispatch_500", reason or (errors[-1].body if errors else "")
    if status == RummyStatus.ABORTED:
        for words in (*(error.body for error in reversed(errors)), reason):
            if words.startswith(_ABANDONED):
                return "strike_abandon", words
            if words.startswith(_LOOPED):
                return "loop_detected", words
    return "", reason


def of_unreadable(error: UnreadableError) -> str:
    return "exfil_fail" if isinstance(error, EmptyError) else "digest_failed"
