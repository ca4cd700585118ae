"""A worker's records, from its agent log or its transcript, as facts.

This is the hot path of reports and catching up. Content stays raw bytes, to be hashed or skipped.
"""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model.facts import (
    Compacted,
    Cost,
    Fact,
    Reply,
    SignOfLife,
    TokenCount,
    ToolEnded,
    ToolResult,
    ToolStarted,
)
from crewwatch.core.model.statuses import Outcome
from crewwatch.core.patterns import sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.sources.io.digests import ResultDigests
from crewwatch.sources.io.errors import diagnosis_of, readable_error
from crewwatch.sources.io.files import decode
from crewwatch.sources.io.loose import NULL, amount, is_blank, parsed, table, whole
from crewwatch.sources.io.typed import Amount, Count
from crewwatch.sources.prices import is_local

_TELLING = frozenset({"message_end", "tool_execution_start", "tool_execution_end", "compaction_end"})
_NEW_TURN = frozenset({"session", "turn_start"})
_EXITED = b"Command exited with code "
_LAST_LINE = 48
_USAGE_KEYS = ("usage", "tokenUsage", "tokens", "stats")
_SPELLINGS = (
    ("input", "inputTokens", "input_tokens"),
    ("output", "outputTokens", "output_tokens"),
    ("cacheRead", "cacheReadTokens", "cache_read", "cache_read_input_tokens"),
    ("cacheWrite", "cacheWriteTokens", "cache_write", "cache_creation_input_tokens"),
)
_ALL_SPELLINGS = frozenset(name for names in _SPELLINGS for name in names)


class _WorkerMessage(Struct, gc=False, rename="camel"):
    role: Any = None
    content: Raw = NULL
    usage: Raw = NULL
    model: Any = None
    provider: Any = None
    stop_reason: Any = None
    error_message: Any = None


class _WorkerCost(Struct, gc=False, rename="camel"):
    input: Amount = 0.0
    output: Amount = 0.0
    cache_read: Amount = 0.0
    cache_write: Amount = 0.0
    total: Amount = 0.0


class _WorkerUsage(Struct, gc=False, rename="camel"):
    """As pi writes it today."""

    input: Count
    output: Count
    cache_read: Count
    cache_write: Count
    cost: _WorkerCost


class WorkerRecord(Struct, gc=False, rename={"tool_name": "toolName", "token_usage": "tokenUsage"}):
    type: str = ""
    message: _WorkerMessage | str | None = None
    tool_name: Any = None
    args: Raw = NULL
    name: Any = None
    model: Any = None
    usage: Any = None
    token_usage: Any = None
    tokens: Any = None
    stats: Any = None


class _WrappedRecord(Struct, gc=False):
    event: WorkerRecord
    seq: Any = None
    time: Any = None


class _ContentPart(Struct, gc=False):
    type: str = ""
    text: Raw = NULL


RECORD = msgspec.json.Decoder(WorkerRecord)
_ENTRY = msgspec.json.Decoder(_WrappedRecord)
_PI_USAGE = msgspec.json.Decoder(_WorkerUsage)
_PARTS = msgspec.json.Decoder(list[_ContentPart] | str | None)


def transcript_facts(task: str, lines: list[bytes], at: float, digests: ResultDigests) -> tuple[list[Fact], int]:
    """Facts and the count of malformed lines. A transcript has no times, so all get `at`."""
    records, bad = _decode_all(RECORD, lines)
    return _facts(task, records, lambda _: at, digests), bad


def agent_log_facts(
    task: str, lines: list[bytes], at: float, after: int, digests: ResultDigests
) -> tuple[list[Fact], int, int]:
    """Facts from the records numbered above `after`, the count of malformed lines, and the last number."""
    entries, bad = _decode_all(_ENTRY, lines)
    last = (whole(entries[-1].seq) or 0) if entries else 0
    if after:
        entries = [entry for entry in entries if (whole(entry.seq) or after + 1) > after]
    records = [entry.event for entry in entries]
    return _facts(task, records, lambda index: epoch(entries[index].time) or at, digests), bad, last


def record_facts(task: str, record: WorkerRecord, at: float, digests: ResultDigests) -> list[Fact]:
    return _facts(task, [record], lambda _: at, digests)


def _decode_all(decoder: msgspec.json.Decoder[Any], lines: list[bytes]) -> tuple[list[Any], int]:
    found = []
    bad = 0
    decode_clean = decoder.decode
    for line in lines:
        try:
            found.append(decode_clean(line))
        except (ValueError, RecursionError):
            if (record := decode(decoder, line)) is not None:
                found.append(record)
            elif line.strip():
                bad += 1
    return found, bad


def _facts(
    task: str, records: list[WorkerRecord], time_of: Callable[[int], float], digests: ResultDigests
) -> list[Fact]:
    """`time_of` is asked only about the records that matter: most merely show life, and the last of those is enough."""
    facts: list[Fact] = []
    add = facts.append
    new_turn = False
    told = -1  # the index of the last record that gave a fact
    for index, record in enumerate(records):
        kind = record.type
        if kind not in _TELLING:
            if kind in _NEW_TURN:
                new_turn = True
            continue
        at = time_of(index)
        if kind == "tool_execution_end":
            add(ToolEnded(task, at))
        elif kind == "compaction_end":
            add(Compacted(task, at, unmetered=True))
        elif kind == "tool_execution_start":
            if new_turn:
                add(SignOfLife(task, at, no_tool_open=True))
                new_turn = False
            tool = label(record.tool_name or record.name, 64) or "tool"
            command = bytes(record.args) if tool == "bash" else b""
            arguments = crc32(record.args)
            digests.called("", arguments, command)
            polls = tool == "bash" and sleeps(command)
            add(ToolStarted(task, at, tool, arguments, hands_in=tool == "submit_result", polls=polls))
        else:
            message = record.message if type(record.message) is _WorkerMessage else None
            role = message.role if message else None
            if message and role == "toolResult":
                content = bytes(message.content)
                # pi-crew drops pi's error flag, but not the line with which pi ends a failed command's output.
                has_exit_code = content.find(_EXITED, -_LAST_LINE) >= 0
                result = digests.returned("", content, failed=has_exit_code or None)
                add(ToolResult(task, at, result.digest, result.failed, error=result.error))
            elif role == "assistant" or (role is None and _usage(record, message)):
                add(_reply(task, at, record, message))
                digests.forget_open_calls()
                new_turn = False
            else:
                continue
        told = index
    if told < len(records) - 1 or new_turn:
        add(SignOfLife(task, time_of(len(records) - 1), new_turn))
    return facts


def _usage(record: WorkerRecord, message: _WorkerMessage | None) -> dict[str, Any]:
    """The reply's own usage, wherever this version keeps it."""
    places = (
        parsed(bytes(message.usage)) if message else None,
        record.usage,
        record.token_usage,
        record.tokens,
        record.stats,
    )
    for place in places:
        if type(place) is dict:
            for usage in (place, *(table(place.get(key)) for key in _USAGE_KEYS)):
                if not _ALL_SPELLINGS.isdisjoint(usage):
                    return usage
    return {}


def _tokens_and_cost(record: WorkerRecord, message: _WorkerMessage | None) -> tuple[TokenCount, Cost]:
    if message and (used := decode(_PI_USAGE, message.usage)):
        price = used.cost
        cost = Cost(price.input, price.output, price.cache_read, price.cache_write, price.total)
        return TokenCount(used.input, used.output, used.cache_read, used.cache_write), cost if cost.total else Cost()
    usage = _usage(record, message)
    counts = [next((usage[name] for name in names if name in usage), 0) for names in _SPELLINGS]
    return TokenCount(*[int(amount(count)) for count in counts]), _cost(usage.get("cost"))


def _reply(task: str, at: float, record: WorkerRecord, message: _WorkerMessage | None) -> Reply:
    tokens, cost = _tokens_and_cost(record, message)
    if message is None:
        return Reply(task, at, label(record.model), tokens, cost)
    parts = decode(_PARTS, message.content)
    calls = 0
    for part in parts if type(parts) is list else ():
        if part.type == "toolCall":
            calls += 1
    outcome = Outcome.OK
    error = ""
    diagnosis = None
    if message.stop_reason == "aborted":
        outcome = Outcome.ABORTED
    elif message.stop_reason == "error" or message.error_message:
        outcome = Outcome.ERROR
        error = readable_error(message.error_message) or "no reason given"
        diagnosis = diagnosis_of(message.error_message, at)
    elif not calls and message.stop_reason == "length":
        outcome = Outcome.CUT_OFF
    elif not calls and parts is not None and _is_blank(parts):
        outcome = Outcome.EMPTY
    model = label(message.model or record.model)
    provider = label(message.provider)
    # A cost of zero usually means that pi has no price.
    is_free = not cost.total and is_local(model, provider)
    return Reply(
        task, at, model, tokens, cost, calls, outcome, error, estimated=is_free, provider=provider, diagnosis=diagnosis
    )


def _cost(price: Any) -> Cost:
    """Old versions give only the total."""
    if type(price) is not dict:
        return Cost(total=amount(price))
    part = price.get
    total = amount(part("total"))
    if not total:
        return Cost()
    return Cost(
        amount(part("input")), amount(part("output")), amount(part("cacheRead")), amount(part("cacheWrite")), total
    )


def _is_blank(parts: list[_ContentPart] | str) -> bool:
    if isinstance(parts, str):
        return not parts.strip()
    return all(is_blank(part.text) for part in parts if part.type == "text")
