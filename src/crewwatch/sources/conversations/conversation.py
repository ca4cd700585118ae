"""A conversation's state. It turns events, and what its process shows, into facts. There is no I/O here.

A thread works from a prompt until its turn ends. An end is first held as `Thread.ending`, because agents
retry and continue without warning. It is final once its time has passed, a prompt follows, or the process ends.
The run is running while any thread works, idle while none does, and over once the process has left it.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAX_TASKS
from crewwatch.core.model.diagnosis import REFUSALS
from crewwatch.core.model.statuses import RUN_ENDED, RunState, TaskState, TurnOutcome
from crewwatch.procs.stops import Surroundings
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import MAIN, AgentActivity
from crewwatch.sources.conversations.endings import (
    Exit,
    cut_off_subagents,
    ending_of_command,
    outcome_of,
    status_after,
    without_answer,
)
from crewwatch.sources.conversations.spending import Spending, SpentSoFar
from crewwatch.sources.conversations.thread import Thread
from crewwatch.sources.conversations.work import after_result

# An agent's word on what it is doing and its transcript may be this far apart.
_LAG = 2.0
# A call that has started no process for this long is waiting for something else.
_TOOL_START = 3.0
# A failure is held for this long at most while the agent may still be trying.
_LONGEST_RETRY = 300.0
# An open turn with no process is over once its files have been still for this long.
GIVE_UP = 1800.0
_NEEDS_A_PERSON = (AgentActivity.ASKING, AgentActivity.DIALOG)


class BoundProcess(Struct, array_like=True):
    """The process that a conversation is bound to."""

    pid: int
    start: int
    started_at: float
    bound_at: float
    at_terminal: bool
    surroundings: Surroundings = field(default_factory=Surroundings)


class State(Struct):
    """What is saved with the cursor."""

    status: RunState = RunState.UNKNOWN
    created_at: float | None = None
    last_at: float = 0.0
    folder: str = ""
    attended: bool | None = None
    left: bool = False  # the agent left in an orderly way, and has done nothing since
    process: BoundProcess | None = None
    threads: dict[str, Thread] = field(default_factory=lambda: {MAIN: Thread(MAIN)})
    spent: SpentSoFar = field(default_factory=SpentSoFar)
    work: f.TurnWork = f.NO_WORK


class Look(NamedTuple):
    """What a live process shows."""

    activity: AgentActivity | None
    activity_at: float
    # Whether a task has a live command that began after a given time.
    runs_tool: Callable[[str, float], bool]
    is_job: bool = False  # it was started with its work, and exits when it gives up


class Conversation:
    def __init__(self, state: State, spending: Spending) -> None:
        self.state = state
        self.main = state.threads[MAIN]
        self._spending = spending
        self._ending = dict.fromkeys(task for task, thread in state.threads.items() if thread.ending)
        self._facts: list[f.Fact] = []
        self._look: Look | None = None

    def take_facts(self) -> list[f.Fact]:
        facts = self._facts
        self._facts = []
        return facts

    @property
    def working(self) -> bool:
        return self.main.working or any(thread.working for thread in self.state.threads.values())

    @property
    def would_be_cut_short(self) -> bool:
        """Whether an exit now could be a death, so that its cause matters."""
        main = self.main
        ending = main.ending if main.working else main.ended
        is_open = any(thread.working and thread.ending is None for thread in self.state.threads.values())
        return is_open or bool(main.background) or (ending is not None and ending.outcome is TurnOutcome.INTERRUPTED)

    # The transcript

    def apply(self, task: str, event: e.Event) -> None:
        state = self.state
        thread = state.threads.get(task)
        if thread is None:
            if len(state.threads) >= MAX_TASKS:
                return
            thread = state.threads[task] = Thread(task)
        if event.at > state.last_at:
            state.last_at = event.at
        if not state.created_at or event.at < state.created_at:
            state.created_at = event.at
        if self._ending:
            self._end_turns_before(event.at)
        # The commonest come first, since each case that does not match takes time.
        match event:
            case e.Answer() | e.Ended() | e.Prompt() | e.Working() | e.Failure():
                self._advance(thread, event)
            case e.Used():
                if thread.unmetered and thread.unmetered.id == event.id:
                    thread.unmetered = None
                self._facts += self._spending.used(task, event)
            case e.Bill():
                self._facts += self._spending.billed(event)
            case e.Setting() if thread is self.main and state.process is None:
                self.describe(event.folder, event.attended, event.at)
            case e.Left():
                state.left = True
            case e.ReportedBack():
                self._returned(thread, event)
            case _ if thread.working:
                self._within_turn(thread, event)

    def _returned(self, thread: Thread, event: e.ReportedBack) -> None:
        if event.task in thread.background:
            thread.background.remove(event.task)
        if subagent := self.state.threads.get(event.task):
            self._close(subagent, event.at, TurnOutcome.FINISHED)

    def _within_turn(self, thread: Thread, event: e.Event) -> None:
        match event:
            case e.Result():
                if call := thread.take_call(event):
                    self.state.work = after_result(self.state.work, call.effect, event, is_main=thread is self.main)
                    self._facts += thread.returned(event)
                self._note_wait(thread, event.at)
            case e.PromptText() if thread is self.main and thread.last_reply is None:
                self.state.work = replace(self.state.work, prompt=event.digest)
            case e.Backgrounded():
                thread.sent_to_background(event.task)
            case e.ApprovalAsked():
                thread.approval_asked()
                self._note_wait(thread, event.at)
            case e.ContextCompacted():
                self._facts.append(f.Compacted(thread.task, event.at, event.unmetered))
            case e.Unmetered():
                self._facts += thread.give_up_tokens()
                thread.unmetered = event
            case e.Alive():
                self._facts.append(f.SignOfLife(thread.task, event.at))

    def apply_copied(self, task: str, copied: e.Copied) -> None:
        """For a look at the past when a fork's parent is gone: nothing else on disk tells of that work."""
        for original in copied.events:
            self.apply(task, original)

    def finish(self, wall: float | None = None) -> None:
        """The files have been read, and there is no process to ask, so they have the last word.

        Given the time, it also judges work that stops with no ending. The status stays, since the files do not tell it.
        """
        state = self.state
        self.settle(float("inf"), 0.0)
        for thread in state.threads.values():
            self._facts += thread.give_up_tokens()
        if state.left or (state.attended is False and not self.working):
            self.conclude(Exit(state.last_at, orderly=state.left or None))
        elif wall is not None and not state.attended and self.main.last_at:
            is_at_rest = not self.working or wall - state.last_at > GIVE_UP
            if is_at_rest:
                self._take_for_ended()

    def _take_for_ended(self) -> None:
        state = self.state
        main = self.main
        at = state.last_at
        if main.working:
            outcome = without_answer(main) or TurnOutcome.UNKNOWN
            self._facts.append(f.TurnEnded(MAIN, at, outcome, state.attended, work=state.work))
        elif cut_off := cut_off_subagents(main, state.threads):
            work = replace(state.work, cut_off=cut_off)
            self._facts.append(f.TurnEnded(MAIN, at, TurnOutcome.FINISHED, state.attended, work=work))
        self._facts.append(f.FilesEnded(MAIN, at))

    def _end_turns_before(self, at: float) -> None:
        """Any thread's record shows that time has passed, also for a subagent that will write no more."""
        for task in list(self._ending):
            thread = self.state.threads[task]
            ending = thread.ending
            if ending is None:
                del self._ending[task]
                continue
            patience = _LONGEST_RETRY if ending.may_retry else ending.unless_within
            if at > ending.at + patience and not self._lingers(thread):
                self._end_turn(thread, ending)

    def describe(self, folder: str, attended: bool | None, at: float) -> None:
        state = self.state
        before = (state.folder, state.attended)
        state.folder = state.folder or folder
        if attended is not None:
            state.attended = attended
        if (state.folder, state.attended) != before and state.status is not RunState.UNKNOWN:
            self._tell_status(at)

    def _advance(self, thread: Thread, event: e.Prompt | e.Working | e.Answer | e.Failure | e.Ended) -> None:
        if type(event) is e.Ended:
            self._hold(thread, event)
            return
        thread.last_at = max(thread.last_at, event.at)
        if type(event) is e.Prompt:
            self._prompted(thread, event)
        thread.ending = None
        self.begin(thread, event.at)
        if type(event) is e.Answer:
            self._facts += thread.answered(event)
            for call in event.calls:
                if call.planned is not None and thread is self.main:
                    self.state.work = replace(self.state.work, planned=call.planned)
        elif type(event) is e.Failure:
            self._facts.append(thread.failed(event))
        else:
            self._facts.append(f.SignOfLife(thread.task, event.at, no_tool_open=not thread.calls))
        self._note_wait(thread, event.at)

    def _prompted(self, thread: Thread, prompt: e.Prompt) -> None:
        # An agent that its own background work wakes after an error has not failed yet.
        if thread.ending and not (prompt.automatic and thread.ending.may_retry):
            self._end_turn(thread, thread.ending)
        thread.calls = []
        thread.last_reply = None
        thread.prompt = prompt.digest
        if thread is self.main:
            self._facts.append(f.TurnBegan(prompt.at, prompt.automatic, prompt.brings_news))
            if not prompt.automatic:
                self.state.work = f.TurnWork(prompt=prompt.digest)

    def _hold(self, thread: Thread, ending: e.Ended) -> None:
        """Keep an end until it is final."""
        if ending.outcome in (TurnOutcome.COMMAND_RAN, TurnOutcome.BLOCKED) and not self._is_whole_turn(thread, ending):
            return
        thread.last_at = max(thread.last_at, ending.at)
        if not thread.working:
            return
        may_be_woken = thread is self.main and thread.background and self.state.attended is False
        if may_be_woken and ending.diagnosis.kind.can_be_shared and ending.diagnosis.kind not in REFUSALS:
            ending = replace(ending, may_retry=True)
        thread.ending = ending
        self._ending[thread.task] = None

    def _is_whole_turn(self, thread: Thread, ending: e.Ended) -> bool:
        """Whether a prompt that the model never saw is a job's work. If so, its turn is begun where none was."""
        if self.state.attended or thread is not self.main:
            return False
        if thread.working and thread.ending is None:
            return thread.last_reply is None
        # A program may ask for figures after its real turn, which still decides the outcome.
        has_worked = thread.ending is not None or thread.ended is not None
        if has_worked and ending_of_command(ending, thread, self.state.threads).outcome is TurnOutcome.COMMAND_RAN:
            return False
        self._advance(thread, e.Prompt(ending.at, automatic=True))
        return True

    def begin(self, thread: Thread, at: float, *, opaque: bool = False) -> None:
        if thread is self.main:
            self.state.left = False
        if thread.working:
            return
        thread.working = True
        thread.began_at = at
        self.state.created_at = self.state.created_at or at
        self._set_status(RunState.RUNNING, at)
        parent = "" if thread is self.main else MAIN
        self._facts.append(f.TaskStarted(thread.task, at, opaque=opaque, parent=parent, in_process=True))

    def settle(self, wall: float, quiet: float) -> None:
        """Make final the ends whose time has passed. `quiet` is how long the files have been still."""
        for thread in self.state.threads.values():
            ending = thread.ending
            if ending is None or self._lingers(thread):
                continue
            is_trying = ending.may_retry and self._look is not None and self._look.is_job
            if max(quiet, wall - ending.at) >= (_LONGEST_RETRY if is_trying else ending.unless_within):
                self._end_turn(thread, ending)

    def _lingers(self, thread: Thread) -> bool:
        """Whether the agent has answered, and is still busy, or is a job that has yet to exit."""
        answered = thread.ending is not None and thread.ending.outcome is not TurnOutcome.FAILED
        look = self._look
        busy = look is not None and (look.is_job or look.activity in (AgentActivity.BUSY, AgentActivity.ASKING))
        return thread is self.main and answered and busy

    def _close(self, thread: Thread, at: float, otherwise: TurnOutcome) -> None:
        if thread.working:
            self._end_turn(thread, thread.ending or e.Ended(at, otherwise))

    def _end_turn(self, thread: Thread, ending: e.Ended, exit_: Exit | None = None) -> None:
        state = self.state
        at = ending.at
        work = f.NO_WORK
        if thread is self.main:
            ending = ending_of_command(ending, thread, state.threads)
            work = state.work = replace(state.work, closing=ending.closing)
        self._facts += thread.waits(at, asking=False, excused=False)
        self._facts += thread.give_up_tokens()
        thread.working = False
        thread.ending = None
        thread.calls = []
        thread.outcome = ending.outcome
        thread.ended = ending
        diagnosis = ending.diagnosis
        ended = f.TurnEnded(
            thread.task,
            at,
            ending.outcome,
            state.attended,
            ending.error,
            diagnosis.kind or None,
            diagnosis.resets_at,
            http_status=diagnosis.http_status,
            work=work,
        )
        if exit_:
            pid = state.process.pid if state.process else None
            ended = replace(ended, pid=pid, code=exit_.code, signal=exit_.signal)
        status = TaskState.IDLE if thread is self.main else TaskState(status_after(ending.outcome))
        self._facts += [ended, f.TaskEnded(thread.task, at, status, ending.error, diagnosis.kind)]
        if not self.working:
            self._set_status(RunState.IDLE, at)

    # The process

    def bind(self, process: BoundProcess) -> None:
        self.state.process = process
        self._facts.append(f.Spawned(MAIN, process.started_at, process.pid))
        if not self.main.working:
            self._facts.append(f.TaskEnded(MAIN, self.state.last_at or process.bound_at, TaskState.IDLE))
        if self.state.status is not RunState.RUNNING:
            self._set_status(RunState.IDLE, process.bound_at)

    def observe(self, look: Look, wall: float) -> None:
        self._look = look
        process = self.state.process
        main = self.main
        busy_since_answer = look.activity is AgentActivity.BUSY and 0 < look.activity_at <= main.last_at
        job_has_answered = look.is_job and process is not None and process.started_at < main.last_at
        # Its answer was read before its process was found.
        if (busy_since_answer or job_has_answered) and not main.working and main.outcome is TurnOutcome.FINISHED:
            self.begin(main, main.last_at)
            main.ending = e.Ended(main.last_at, TurnOutcome.FINISHED, closing=self.state.work.closing)
            self._ending[MAIN] = None
        for thread in self.state.threads.values():
            if not thread.working:
                continue
            # Escape before the first token leaves no record, and neither does an empty reply.
            idle = look.activity is AgentActivity.IDLE and thread.last_at - _LAG < look.activity_at < wall - _LAG
            # A turn that an earlier process left open is never closed in the transcript.
            stale = process is not None and 0 < thread.last_at < process.started_at - _LAG
            if stale or (idle and not self._lingers(thread)):
                unanswered = without_answer(thread) if idle and self.state.attended is False else None
                self._close(thread, max(thread.last_at, look.activity_at), unanswered or TurnOutcome.INTERRUPTED)
            else:
                self._note_wait(thread, wall)

    def _note_wait(self, thread: Thread, at: float) -> None:
        """A call can stall only if it is known to be running. Otherwise it may be waiting for a person."""
        look = self._look
        calls = thread.calls
        was_waiting = thread.asking or thread.excused or thread.lingering
        may_wait = look is not None and (thread.ending or look.activity in _NEEDS_A_PERSON)
        if not calls and not was_waiting and not may_wait:
            return
        asking = any(call.gate is e.Gate.QUESTION for call in calls) and self.state.attended is not False
        excused = any(call.gate is e.Gate.PAUSE for call in calls)
        # A person sees what their agent waits for. Whatever started a job only waits for its exit.
        lingering = self._lingers(thread) and self.state.attended is False
        excused = excused or (self._lingers(thread) and not lingering)
        gated = [call for call in calls if call.gate is e.Gate.APPROVAL and self.state.attended is not False]
        if look and look.activity:
            blocked = look.activity is AgentActivity.ASKING or (
                look.activity is AgentActivity.DIALOG and not thread.ending
            )
            asking = blocked and thread is self.main
            excused = excused or blocked
        elif gated and look is None:
            excused = True
        elif gated and look and at - gated[-1].at >= _TOOL_START + gated[-1].grace:
            asking = asking or not look.runs_tool(thread.task, gated[0].at - _LAG)
        self._facts += thread.waits(at, asking=asking, excused=excused, lingering=lingering)

    def unbind(self, exit_: Exit) -> None:
        if process := self.state.process:
            self._facts.append(f.Exited(MAIN, exit_.at, process.pid, exit_.code, exit_.signal, stopped=True))
        self.state.process = None
        self._look = None

    def give_up(self) -> None:
        """No process can be found for it. How its last turn ended is unknown, so that raises nothing."""
        for thread in self.state.threads.values():
            self._close(thread, thread.last_at or thread.began_at, TurnOutcome.UNKNOWN)
        self.conclude(Exit(self.state.last_at))

    def conclude(self, exit_: Exit) -> None:
        """The process has ended, or has left this conversation for another."""
        state = self.state
        main = self.main
        subagents = [thread for thread in state.threads.values() if thread is not main]
        cut_off = cut_off_subagents(main, state.threads)
        unfinished = any(thread.working and not thread.ending for thread in subagents)
        # A program may end its agent as the answer arrives, before the agent has said that it is idle.
        is_waiting = self._lingers(main) and bool(main.background) and exit_.at - main.last_at > _LAG
        background = (is_waiting and exit_.was_killed) or (unfinished and (exit_.was_killed or not cut_off))
        # An agent that quits by itself after an error has no person in front of it, even in a terminal.
        if exit_.code == 1 and main.ending and main.ending.outcome is TurnOutcome.FAILED:
            state.attended = False
        outcome = outcome_of(exit_, main, attended=state.attended, background=background)
        for thread in subagents:
            self._close(thread, exit_.at, TurnOutcome.INTERRUPTED)
        state.work = replace(state.work, cut_off=cut_off)
        if outcome:
            self._end_turn(main, e.Ended(exit_.at, outcome), exit_)
        elif main.ending:
            self._end_turn(main, main.ending, exit_)
        elif cut_off:
            self._end_turn(main, e.Ended(exit_.at, TurnOutcome.FINISHED), exit_)
        state.work = replace(state.work, cut_off=0)
        main.background = []
        at = exit_.at
        self.unbind(exit_)
        if state.status is not RunState.UNKNOWN and state.status not in RUN_ENDED:
            status = status_after(main.outcome or TurnOutcome.FINISHED)
            self._facts.append(f.TaskEnded(MAIN, at, TaskState(status)))
            self._set_status(status, at)

    def _set_status(self, status: RunState, at: float) -> None:
        if status is not self.state.status:
            self.state.status = status
            self._tell_status(at)

    def _tell_status(self, at: float) -> None:
        state = self.state
        self._facts.append(
            f.RunStatus(
                state.status,
                at,
                created_at=state.created_at,
                has_graph=False,
                folder=state.folder,
                attended=state.attended,
            )
        )
