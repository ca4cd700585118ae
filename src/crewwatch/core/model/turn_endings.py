"""Outcomes and their reasons, and what the end of a conversation's turn says about its work.

`outcomes.ending_of` judges a whole run, and is what most callers want.
"""

from enum import StrEnum
from typing import NamedTuple

from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.facts import TurnEnded, TurnWork
from crewwatch.core.model.statuses import Closing, TurnOutcome
from crewwatch.core.text import signal_of
from crewwatch.core.units import plural


class RunOutcome(StrEnum):
    """Whether the work got done. The values are stored and published, so they never change."""

    DONE = "done"  # it ended as a finished job does, which does not say that its work is right
    UNFINISHED = "unfinished"  # it looked like a success, and was none
    FAILED = "failed"  # on an error, a limit or a kill
    CANCELLED = "cancelled"  # by a person
    UNKNOWN = "unknown"


class Reason(StrEnum):
    """Why a run has its outcome. A failure whose error has a known `ErrorKind` has that as its reason instead."""

    # Done
    ANSWERED = "answered"
    HANDED_IN = "handed_in"
    HOOK_ENDED = "hook_ended"
    COMMAND_RAN = "command_ran"
    COMPLETED = "completed"
    # Unfinished
    NO_ANSWER = "no_answer"
    EMPTY_ANSWER = "empty_answer"
    CUT_OFF = "cut_off"
    DENIED = "denied"
    EDITS_FAILED = "edits_failed"
    PROMPT_BLOCKED = "prompt_blocked"
    DEFERRED = "deferred"
    SUBAGENT_CUT_OFF = "subagent_cut_off"
    PLAN_OPEN = "plan_open"
    STOPPED_EARLY = "stopped_early"
    CALL_AS_TEXT = "call_as_text"
    GAVE_UP = "gave_up"
    FALSE_CLAIM = "false_claim"
    TASKS_LEFT = "tasks_left"
    GOAL_MISSED = "goal_missed"
    NO_FILE = "no_file"
    NO_COMMIT = "no_commit"
    OVERDUE = "overdue"
    # Failed
    ERROR = "error"
    KILLED = "killed"
    DIED = "died"
    LOOP = "loop"
    # Cancelled
    INTERRUPTED = "interrupted"
    # Unknown
    ENDED_ON_CHANGE = "ended_on_change"
    NO_ENDING = "no_ending"
    NO_RECORD = "no_record"


class RunEnding(NamedTuple):
    outcome: RunOutcome
    reason: str  # a Reason or an ErrorKind
    evidence: str  # a clause in crewwatch's own words, such as "its last answer was empty"
    is_certain: bool = True  # False where healthy work can look the same, as with any wording


NO_ENDING = RunEnding(RunOutcome.UNKNOWN, Reason.NO_ENDING, "its records stop, and nothing says how it ended")

# One item is often left open only because the agent forgot to tick it off.
_OPEN_PLAN = 2


def unfinished(reason: Reason, evidence: str, *, is_certain: bool = True) -> RunEnding:
    return RunEnding(RunOutcome.UNFINISHED, reason, evidence, is_certain)


_PLAIN_ENDINGS = {
    TurnOutcome.HANDED_IN: RunEnding(RunOutcome.DONE, Reason.HANDED_IN, "it handed in its result with a tool"),
    TurnOutcome.HOOK_ENDED: RunEnding(RunOutcome.DONE, Reason.HOOK_ENDED, "one of its hooks ended it on purpose"),
    TurnOutcome.COMMAND_RAN: RunEnding(RunOutcome.DONE, Reason.COMMAND_RAN, "its command ran, and needed no model"),
    TurnOutcome.CUT_OFF: unfinished(Reason.CUT_OFF, "its last answer was cut off"),
    TurnOutcome.BLOCKED: unfinished(Reason.PROMPT_BLOCKED, "a hook or a failed command kept its prompt from the model"),
    TurnOutcome.DEFERRED: unfinished(Reason.DEFERRED, "a call was put off for approval", is_certain=False),
    TurnOutcome.INTERRUPTED: RunEnding(RunOutcome.CANCELLED, Reason.INTERRUPTED, "a person stopped it"),
    TurnOutcome.UNKNOWN: NO_ENDING,
}
_BY_WORDING = {
    Closing.MORE_WORK: (Reason.STOPPED_EARLY, "its last answer announces more work"),
    Closing.CALL_AS_TEXT: (Reason.CALL_AS_TEXT, "its last answer is a tool call written as text, which never ran"),
    Closing.GIVES_UP: (Reason.GAVE_UP, "its last answer says that it could not do the work"),
}


def ending_of_turn(ended: TurnEnded) -> RunEnding:
    """The outcome of a run whose last turn this is."""
    match ended.outcome:
        case TurnOutcome.FAILED:
            return RunEnding(RunOutcome.FAILED, ended.diagnosis.kind or Reason.ERROR, "it ended on an error")
        case TurnOutcome.DIED | TurnOutcome.STOPPED:
            return _death(ended)
        case TurnOutcome.INTERRUPTED if ended.attended is None:
            # Agents record a scheduler's signal just as they record a person's Escape.
            return RunEnding(RunOutcome.UNKNOWN, Reason.INTERRUPTED, "it was interrupted, and nothing says by whom")
        case TurnOutcome.EMPTY:
            is_certain = not _may_have_finished(ended.work)
            return unfinished(Reason.EMPTY_ANSWER, "its last answer was empty", is_certain=is_certain)
        case TurnOutcome.NO_ANSWER if ended.diagnosis and ended.diagnosis.kind is ErrorKind.PERMISSION:
            return unfinished(Reason.DENIED, "it stopped at a call that needed approval, which nobody could give")
        case TurnOutcome.NO_ANSWER:
            return _without_answer(ended.work)
        case TurnOutcome.FINISHED:
            answered = RunEnding(RunOutcome.DONE, Reason.ANSWERED, "it gave a last answer")
            return _undone_work(ended.work) or _doubts(ended.work) or answered
        case TurnOutcome.HANDED_IN:
            return _undone_work(ended.work) or _PLAIN_ENDINGS[ended.outcome]
    return _PLAIN_ENDINGS[ended.outcome]


def may_have_worked(ending: RunEnding) -> bool:
    """Whether the outcome still depends on what the run's job must produce."""
    if ending.outcome is RunOutcome.UNFINISHED:
        return not ending.is_certain
    return ending.outcome in {RunOutcome.DONE, RunOutcome.UNKNOWN}


def has_failed(ended: TurnEnded) -> bool:
    return ending_of_turn(ended).outcome is RunOutcome.FAILED


def _death(ended: TurnEnded) -> RunEnding:
    signal = ended.signal or signal_of(ended.code)
    if signal or ended.outcome is TurnOutcome.STOPPED:
        evidence = f"{signal or 'a signal'} ended it in the middle of its work"
        return RunEnding(RunOutcome.FAILED, ended.cause or Reason.KILLED, evidence)
    return RunEnding(RunOutcome.FAILED, ended.cause or Reason.DIED, "its process ended in the middle of its work")


def _may_have_finished(work: TurnWork) -> bool:
    """A job that has just written its report, or its commit, may rightly have nothing more to say."""
    return work.ends_on_change and work.planned < _OPEN_PLAN


def _without_answer(work: TurnWork) -> RunEnding:
    if _may_have_finished(work):
        return RunEnding(RunOutcome.UNKNOWN, Reason.ENDED_ON_CHANGE, "it made a change, and ended with no answer")
    return _undone_work(work) or unfinished(Reason.NO_ANSWER, "it ended in the middle of its work, with no answer")


def _undone_work(work: TurnWork) -> RunEnding | None:
    """What no answer can make up for."""
    if work.cut_off:
        return unfinished(Reason.SUBAGENT_CUT_OFF, f"it ended with {plural(work.cut_off, 'subagent')} still at work")
    # After one denied change, a command that worked may have been another way to make it.
    changes_denied = work.denied_changes > 1 or (work.denied_changes and work.denied_in_a_row)
    if work.denied and not work.edits and (changes_denied or not work.worked):
        return unfinished(Reason.DENIED, f"it could change nothing: {plural(work.denied, 'call')} denied")
    return None


def _doubts(work: TurnWork) -> RunEnding | None:
    if not work.edits and work.denied_in_a_row > 1:
        reason, evidence = Reason.DENIED, f"its last {work.denied_in_a_row} commands were denied"
    elif not work.edits and work.failed_edits > 1:
        reason, evidence = Reason.EDITS_FAILED, f"its last {work.failed_edits} edits failed, and it made no other"
    elif work.closing in _BY_WORDING:
        reason, evidence = _BY_WORDING[work.closing]
    elif work.closing is Closing.CLAIMS_CHANGE and not work.calls:
        reason, evidence = Reason.FALSE_CLAIM, "it says that it saved a file, and it called no tool"
    elif work.planned >= _OPEN_PLAN:
        reason, evidence = Reason.PLAN_OPEN, f"it never began {work.planned} items of its own plan"
    else:
        return None
    return unfinished(reason, evidence, is_certain=False)
