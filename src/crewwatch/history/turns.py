"""A conversation's turns, collected from its facts as they stream past."""

from collections import Counter, deque
from dataclasses import dataclass, field

from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.core.model.usage import Usage

_MAX_TURNS = 1000


@dataclass(slots=True)
class TurnSummary:
    """The work from one prompt to the next, by the agent and its subagents."""

    number: int
    began_at: float
    last_at: float
    automatic: bool
    outcome: TurnOutcome | None = None  # None until it has ended
    error: str = ""
    replies: int = 0
    failed_requests: int = 0
    tools: Counter[str] = field(default_factory=Counter)
    subagents: set[str] = field(default_factory=set)
    usage: Usage = field(default_factory=Usage)


class Turns:
    def __init__(self) -> None:
        self.latest: deque[TurnSummary] = deque(maxlen=_MAX_TURNS)
        self._subagents: set[str] = set()

    def begin(self, fact: f.TurnBegan) -> None:
        number = self.latest[-1].number + 1 if self.latest else 1
        self.latest.append(TurnSummary(number, fact.at, fact.at, fact.automatic))

    def note(self, fact: f.Fact) -> None:
        """For any fact that comes after the first prompt."""
        if not isinstance(fact, f.Reply | f.ToolStarted | f.ToolResult | f.TaskStarted | f.TurnEnded):
            return
        turn = self._turn_at(fact.at)
        turn.last_at = max(turn.last_at, fact.at)
        match fact:
            case f.Reply():
                turn.usage.add(fact.tokens, fact.cost.total, is_estimate=fact.estimated)
                if fact.outcome is Outcome.ERROR:
                    turn.failed_requests += 1
                elif not fact.part:
                    turn.replies += 1
            case f.ToolStarted():
                turn.tools[fact.name] += 1
            case f.TaskStarted() if fact.parent:
                self._subagents.add(fact.task)
                turn.subagents.add(fact.task)
            case f.TurnEnded() if fact.task not in self._subagents:
                # The end of a turn comes before the next prompt, even if both have the same time.
                self.latest[-1].outcome = fact.outcome
                self.latest[-1].error = fact.error

    def _turn_at(self, at: float) -> TurnSummary:
        """A subagent's file may be read after the turn that it belongs to."""
        return next((turn for turn in reversed(self.latest) if turn.began_at <= at), self.latest[0])
