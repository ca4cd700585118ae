"""What it means that an agent's process has ended, given where its transcript stopped."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.model.statuses import Outcome, RunState, TurnOutcome
from crewwatch.core.text import signal_of
from crewwatch.sources.conversations.events import Ended
from crewwatch.sources.conversations.thread import Thread

# Ctrl-C, and a terminal that was closed.
_FROM_A_TERMINAL = ("SIGINT", "SIGHUP")
# An interruption this shortly before the exit is what ended the process.
_WIND_DOWN = 10.0


class Exit(NamedTuple):
    at: float
    code: int | None = None  # neither this nor the signal is known on an older kernel
    signal: str = ""
    at_terminal: bool = False  # somebody could have pressed Ctrl-C
    orderly: bool | None = None  # whether the agent tidied up, if its files tell

    @property
    def by(self) -> str:
        """The signal, even if the agent caught it and exited with its code."""
        return self.signal or signal_of(self.code)

    @property
    def known(self) -> bool:
        return self.code is not None or bool(self.signal)

    @property
    def was_killed(self) -> bool:
        return bool(self.by) or self.orderly is False


def status_after(outcome: TurnOutcome) -> RunState:
    """The status of a run, or a subagent, whose last turn ended so."""
    if outcome in (TurnOutcome.STOPPED, TurnOutcome.FAILED, TurnOutcome.DIED):
        return RunState.FAILED
    if outcome in (TurnOutcome.INTERRUPTED, TurnOutcome.UNKNOWN):
        return RunState.CANCELLED
    return RunState.COMPLETED


def outcome_of(exit_: Exit, main: Thread, *, attended: bool | None, background: bool) -> TurnOutcome | None:
    """How the exit ended the work that was still open. None if the transcript had already said how it ended.

    `background` is whether subagents or commands were still at work after the agent's answer.
    """
    if main.working and main.ending is None:
        return _in_mid_turn(exit_, main, attended)
    outcome = main.ending.outcome if main.ending else main.outcome
    if outcome is TurnOutcome.INTERRUPTED:
        # These agents record a scheduler's SIGTERM just as they record a person's Escape.
        by_person = attended is not False or (exit_.at_terminal and exit_.by != "SIGTERM")
        if not by_person and exit_.at - main.last_at < _WIND_DOWN:
            return TurnOutcome.STOPPED
    elif background and exit_.code != 0 and outcome is not TurnOutcome.FAILED:
        return TurnOutcome.INTERRUPTED if _person_left(exit_, attended) else TurnOutcome.DIED
    return None


def _in_mid_turn(exit_: Exit, main: Thread, attended: bool | None) -> TurnOutcome:
    if _person_left(exit_, attended):
        return TurnOutcome.INTERRUPTED
    clean = exit_.code == 0 or (not exit_.known and exit_.orderly is not False)
    if clean and not main.last_at:
        return TurnOutcome.FINISHED
    if clean and main.last_reply is Outcome.EMPTY:
        return TurnOutcome.EMPTY
    if exit_.code == 0 and not main.calls:
        return TurnOutcome.NO_ANSWER
    return TurnOutcome.DIED


def _person_left(exit_: Exit, attended: bool | None) -> bool:
    if exit_.by:
        return exit_.by in _FROM_A_TERMINAL and (attended is not False or exit_.at_terminal)
    return attended is not False and (exit_.code == 0 or exit_.orderly is True)


def without_answer(thread: Thread) -> TurnOutcome | None:
    """For an open turn that has come to rest. None if it was in a call or a retry, so that something cut it short."""
    if thread.last_reply is Outcome.EMPTY:
        return TurnOutcome.EMPTY
    return TurnOutcome.NO_ANSWER if thread.last_reply is Outcome.OK and not thread.calls else None


def cut_off_subagents(main: Thread, threads: Mapping[str, Thread]) -> int:
    """How many subagents an agent that has answered is still waiting for. Ask when its process has ended."""
    answer = main.ending if main.working else main.ended
    if answer is None or answer.outcome is not TurnOutcome.FINISHED:
        return 0
    count = 0
    for subagent in filter(None, map(threads.get, main.background)):
        ending = subagent.ending if subagent.working else subagent.ended
        if ending is None or (ending.outcome is TurnOutcome.INTERRUPTED and ending.at >= answer.at):
            count += 1
    return count


def ending_of_command(ending: Ended, main: Thread, threads: Mapping[str, Thread]) -> Ended:
    """A command may hand its whole turn to a subagent. It then ends as that did, whatever it reports itself."""
    if ending.outcome is not TurnOutcome.COMMAND_RAN:
        return ending
    since = main.ended.at if main.ended else 0.0
    endings = (thread.ending or thread.ended for thread in threads.values() if thread is not main)
    latest = max((each for each in endings if each and each.at > since), key=lambda each: each.at, default=None)
    return replace(latest, at=ending.at) if latest else ending
