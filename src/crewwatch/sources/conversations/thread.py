"""One agent's share of a conversation: the agent that was prompted, or a subagent."""

from collections.abc import Iterator
from zlib import crc32

from msgspec import Struct, field

from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.sources.conversations import events as e

_MAX_CALLS = 256


class OpenCall(Struct, array_like=True):
    id: str
    at: float
    gate: e.Gate
    grace: float = 0.0
    effect: e.CallEffect = e.CallEffect.COMMAND


class Thread(Struct):
    """It is saved with the cursor."""

    task: str
    working: bool = False
    began_at: float = 0.0
    last_at: float = 0.0  # of its latest record; 0 if it has none
    ending: e.Ended | None = None  # not yet final, since the agent may still go on
    outcome: TurnOutcome | None = None  # of the last turn that ended
    last_reply: Outcome | None = None
    calls: list[OpenCall] = field(default_factory=list)
    asking: bool = False
    excused: bool = False
    prompt: int = 0  # the digest of its latest prompt, if the dialect gives one
    unmetered: e.Unmetered | None = None  # a reply whose tokens may still be recorded
    ended: e.Ended | None = None  # the last end that became final
    background: list[str] = field(default_factory=list)  # the subagents and commands that will wake it
    lingering: bool = False

    def answered(self, answer: e.Answer) -> Iterator[f.Fact]:
        self.last_reply = answer.outcome
        if not answer.continued:
            self.calls = []
            yield f.Reply(
                self.task,
                answer.at,
                answer.model,
                tool_calls=len(answer.calls),
                outcome=answer.outcome,
                provider=answer.provider,
            )
        elif answer.calls:
            yield f.Reply(self.task, answer.at, answer.model, tool_calls=len(answer.calls), part=True)
        else:
            yield f.SignOfLife(self.task, answer.at)
        for call in answer.calls[: _MAX_CALLS - len(self.calls)]:
            self.calls.append(OpenCall(call.id, answer.at, call.gate, call.grace, call.effect))
            yield f.ToolStarted(
                self.task, answer.at, call.name or "tool", call.digest, polls=call.polls, call=_number(call.id)
            )

    def failed(self, failure: e.Failure) -> f.Fact:
        self.last_reply = Outcome.ERROR
        self.calls = []
        return f.Reply(
            self.task,
            failure.at,
            outcome=Outcome.ERROR,
            error=failure.error,
            diagnosis=failure.diagnosis,
            provider=failure.provider,
        )

    def take_call(self, result: e.Result) -> OpenCall | None:
        call = next((call for call in self.calls if call.id == result.call), None)
        if call:
            self.calls.remove(call)
        return call

    def returned(self, result: e.Result) -> Iterator[f.Fact]:
        yield f.ToolEnded(self.task, result.at)
        yield f.ToolResult(
            self.task, result.at, result.digest, result.shows_failure, _number(result.call), result.error
        )

    def sent_to_background(self, task: str) -> None:
        if task not in self.background:
            self.background = [*self.background[1 - _MAX_CALLS :], task]

    def approval_asked(self) -> None:
        for call in self.calls:
            if call.gate is e.Gate.NONE:
                call.gate = e.Gate.APPROVAL

    def give_up_tokens(self) -> list[f.Fact]:
        """What is not recorded by now never will be, so the totals are lower bounds."""
        reply = self.unmetered
        self.unmetered = None
        return [f.Reply(self.task, reply.at, part=True, unmetered=True)] if reply else []

    def waits(self, at: float, *, asking: bool, excused: bool, lingering: bool = False) -> Iterator[f.Fact]:
        if asking != self.asking:
            self.asking = asking
            yield f.Asked(self.task, at, asking)
        if excused != self.excused:
            self.excused = excused
            yield f.Excused(self.task, at, excused)
        if lingering != self.lingering:
            self.lingering = lingering
            yield f.Lingering(self.task, at, lingering)


def _number(call: str) -> int:
    return crc32(call.encode())
