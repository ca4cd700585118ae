"""Which process has a conversation. Where that is uncertain, the answer is none."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from crewwatch.sources.conversations.agents import Agent

# A new conversation is stamped within this long of its process's start.
_STARTUP = 30.0
# Start times come from the kernel's ticks, and a transcript's from the wall clock.
_SLACK = 0.1


class Clues(NamedTuple):
    """What a conversation's transcript says about its process."""

    root: str
    run: str
    folder: str
    created_at: float
    last_at: float
    turn_began_at: float
    working: bool
    prompt: int = 0


def holder(root: str, run: str, agents: Iterable[Agent]) -> Agent | None:
    """The process that says it has the conversation, or whose tool does. A live one comes first."""
    saying = [
        agent
        for agent in agents
        if root in agent.roots and (agent.has(run) or (agent.held is None and agent.marked == run))
    ]
    return max(saying, key=lambda agent: (agent.exit is None, agent.started_at), default=None)


def candidates(clues: Clues, agents: Iterable[Agent], others: Sequence[Clues]) -> list[Agent]:
    """Of the processes that do not say what they hold, the likeliest to have written this conversation."""
    possible = [agent for agent in agents if _could_have_written(agent, clues)]
    free = [agent for agent in possible if not agent.used and agent.marked in ("", clues.run)]
    fresh = [agent for agent in free if _began_with(agent, clues.created_at)]
    # A person can begin another conversation in the same process, once the one before has come to rest.
    resting = {other.run for other in others if not other.working and other.last_at < clues.turn_began_at}
    moved_on = [agent for agent in possible if agent.guessed in resting and agent.exit is None]
    prompted = [agent for agent in free if clues.prompt and agent.launch.prompt == clues.prompt]
    return [agent for agent in prompted if agent in fresh] or prompted or fresh or free or moved_on


def guess(clues: Clues, agents: Sequence[Agent], bound: Sequence[Clues], unbound: Sequence[Clues]) -> Agent | None:
    """The only candidate, unless a conversation that was written later has no other candidate either."""
    likeliest = candidates(clues, agents, bound)
    if len(likeliest) != 1:
        return None
    for other in unbound:
        if other.last_at > clues.last_at and candidates(other, agents, bound) == likeliest:
            return None
    return likeliest[0]


def creators(root: str, folder: str, created_at: float, agents: Iterable[Agent]) -> list[Agent]:
    """The processes that have no conversation yet, and began just before this one did, in its folder."""
    here = (agent for agent in agents if root in agent.roots and agent.folder == folder)
    return [
        agent for agent in here if not agent.used and _began_with(agent, created_at) and agent.alive_at > created_at
    ]


def _began_with(agent: Agent, created_at: float) -> bool:
    return -_SLACK <= created_at - agent.started_at <= _STARTUP


def _could_have_written(agent: Agent, clues: Clues) -> bool:
    return (
        agent.held is None
        and clues.root in agent.roots
        and agent.folder == clues.folder
        and agent.started_at - _SLACK <= clues.last_at <= agent.alive_at + _SLACK
    )
