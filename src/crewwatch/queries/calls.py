"""The last of a task's tool calls, with any loop among them marked."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.evidence import Call
from crewwatch.core.model import repeats
from crewwatch.core.patterns import failure_digest, result_digest

_LAST_CALLS = 20
_CALL_CHARS = 500
_LEAST_ROUNDS = 3


class _Loop(NamedTuple):
    """`first` and `end` are places in the list of calls."""

    first: int
    end: int
    period: int
    rounds: int


def last_calls(calls: Sequence[Call]) -> list[Call]:
    """The latest calls, cut short. A cycle is listed once, with the number of its rounds."""
    shown: list[Call] = []
    place = 0
    for loop in _loops(calls):
        last_round = loop.end - loop.period
        if last_round >= place:
            shown += calls[place : loop.first]
            shown += [replace(call, repeats=loop.rounds) for call in calls[last_round : loop.end]]
            place = loop.end
    shown += calls[place:]
    return [
        replace(call, command=call.command[:_CALL_CHARS], result=call.result and call.result[:_CALL_CHARS])
        for call in shown[-_LAST_CALLS:]
    ]


def _loops(calls: Sequence[Call]) -> list[_Loop]:
    """They are found as the rule `tool_loop` finds them, so times and ids in a result are ignored."""
    cycles = repeats.Cycles()
    loops = {}
    for call in calls:
        arguments = zlib.crc32(call.command.encode(errors="replace"))
        digest_of = failure_digest if call.failed else result_digest
        result = -1 if call.result is None else digest_of(call.result.encode(errors="replace"))
        cycles.add(repeats.Call(call.tool, arguments, result, polls=False), at=0.0, seconds=0.0)
        loop = cycles.loops.current
        if loop and loop.count >= _LEAST_ROUNDS:
            loops[loop.number] = _Loop(loop.number, cycles.seen, len(loop.cycle), loop.count)
    return sorted(loops.values())
