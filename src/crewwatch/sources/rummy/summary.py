"""One rummy run, summed up under the keys of rummy's own digest."""

import os
import re
from collections import defaultdict
from sqlite3 import Connection
from typing import NamedTuple
from urllib.parse import unquote

from crewwatch.core.rules.base import Limits
from crewwatch.core.text import flat
from crewwatch.sources.digest import NONE, Json, RunPages
from crewwatch.sources.io.loose import amount, table, whole
from crewwatch.sources.rummy import markers, tables
from crewwatch.sources.rummy.tables import (
    ACTIVE,
    PACKET_ROLES,
    History,
    LogEntry,
    RummyStatus,
    RunRow,
    TurnPlace,
    TurnRow,
)

_VARYING = (
    (re.compile(r"^log://turn_\d+"), "log://turn_*"),
    (re.compile(r"^log://\d+/\d+/\d+"), "log://*/*/*"),
    (re.compile(r"(?<=[^/])(?<!turn)_\d+$"), ""),
)
_NAMED = re.compile(r"\b(content|run)://\S+")


class Given(NamedTuple):
    """What is known of a run from outside its database."""

    task: str
    alias: str | None  # set where the database holds several runs
    reward: int | None
    summary: Json
    limits: dict[str, Limits]  # by rule


def digest(db: Connection, run: RunRow, given: Given) -> RunPages:
    history = tables.history(db, run)
    entries: dict[TurnPlace, list[LogEntry]] = defaultdict(list)
    for entry in sorted(history.entries, key=lambda entry: entry.id):
        entries[entry.place].append(entry)
    turns = {turn.place: turn for turn in history.turns}
    places = sorted(turns.keys() | entries.keys())
    # Where turns restart in each loop, they are numbered on through the run.
    restarts = any(place.loop for place in places)
    numbers = {place: index if restarts else place.turn for index, place in enumerate(places, 1)}
    rows = [_turn_row(numbers[place], place, turns.get(place), entries[place]) for place in places]
    by_path = {entry.path: entry for entry in history.entries}
    errors = [
        _error(entry, numbers[place], by_path, given)
        for place in places
        for entry in entries[place]
        if entry.action == "error" and not entry.inherited
    ]
    data = _totals(history, given)
    data |= {"markers": _markers(history, entries, numbers, data["status"], given), "prompt": tables.prompt(db, run.id)}
    data |= {"turnRows": rows, "errors": errors}
    if note := history.generation.shortfall:
        data["note"] = note
    packets = tables.packets(db, history)
    return RunPages(
        data,
        {numbers[place]: turn.reasoning for place, turn in turns.items()},
        {
            numbers[place]: {role: packets[place][role] for role in PACKET_ROLES if role in packets[place]}
            for place in places
            if place in packets
        },
        {numbers[place]: [_detail(entry) for entry in _emissions(entries[place])] for place in places},
    )


def _totals(history: History, given: Given) -> Json:
    turns = history.turns
    summary = given.summary
    sums = {
        "prompt": sum(turn.prompt for turn in turns),
        "completion": sum(turn.completion for turn in turns),
        "cached": sum(turn.cached for turn in turns),
        "reasoning": sum(turn.reasoning_tokens for turn in turns),
    }
    began = history.run.created_at
    ended = history.written_at
    return {
        "task": f"{given.task}/{given.alias}" if given.alias else given.task,
        "dir": "",
        "reward": given.reward,
        "status": whole(summary.get("status")) or history.run.status,
        "turns": whole(summary.get("turns")) or len(turns),
        "tokens": {key: int(amount(count)) for key, count in table(summary.get("tokens")).items()} or sums,
        "cost": amount(summary.get("cost")) or round(sum(turn.cost for turn in turns), 10),
        "wallSeconds": amount(summary.get("wallSeconds")) or (round(ended - began) if began and ended else None),
    }


def _markers(
    history: History, entries: dict[TurnPlace, list[LogEntry]], numbers: dict[TurnPlace, int], status: int, given: Given
) -> list[str]:
    endings = set()
    named = os.environ.get("RUMMY_MAX_LOOP_TURNS", "")
    cap = int(named) if named.isdecimal() else given.limits["max_loop_turns"]["turns"]
    for loop in history.loops:
        turns = [turn for turn in history.turns if turn.loop == loop.id]
        # The last loop of a killed server keeps its status; the run's is the true one.
        ended = status if loop is history.loops[-1] else loop.status
        last_entries = entries[turns[-1].place] if turns else []
        marker, _ = markers.ending(ended, loop.reason, last_entries)
        if marker:
            endings.add(marker)
        elif ended == RummyStatus.ABORTED and len(turns) >= cap:
            endings.add("max_loop_turns")
        # An alert names only the cause, such as an overflow. A digest lists what came of it too.
        # The run's summary line may give that cause as its status, so the loop's own status counts as well.
        if any(markers.is_abandoned(each, loop.reason, last_entries) for each in (ended, loop.status)):
            endings.add("strike_abandon")
    found = []
    if given.reward == 1:
        found.append("passed")
    elif given.reward == 0 and status == RummyStatus.DONE:
        found.append("claim_success_verifier_fail")
    order = ("max_loop_turns", "context_overflow", "dispatch_500", "strike_abandon", "loop_detected")
    found += [marker for marker in order if marker in endings]
    closed = history.turns[:-1] if status in ACTIVE else history.turns
    found += [
        f"reasoning_runaway_t{numbers[turn.place]}"
        for turn in (closed if history.generation.has_log else ())
        if markers.idle_reasoning(turn, entries[turn.place]) >= max(1, given.limits["reasoning_runaway"]["chars"])
    ]
    if markers.repairs(history.entries):
        found.append("parser_warning")
    return found


def _emissions(entries: list[LogEntry]) -> list[LogEntry]:
    return [entry for entry in entries if entry.action not in {"update", "error"}]


def _turn_row(number: int, place: TurnPlace, turn: TurnRow | None, entries: list[LogEntry]) -> Json:
    update = next((entry for entry in reversed(entries) if entry.action == "update"), None)
    return {
        "turn": number,
        **({"loop": place.loop, "loopTurn": place.turn} if place.loop else {}),
        "totalTokens": turn.total if turn else None,
        "reasoningChars": turn.reasoning_length if turn else 0,
        "update": update and {"status": update.attributes.get("status"), "body": update.body, **_fate(update)},
        "emissions": [
            {
                "action": entry.action,
                "targetPath": entry.attributes.get("path"),
                "visibility": entry.attributes.get("visibility"),
                **_fate(entry),
            }
            for entry in _emissions(entries)
        ],
        "errors": [{"body": entry.body} for entry in entries if entry.action == "error"],
    }


def _fate(entry: LogEntry) -> Json:
    return {"state": entry.state, "outcome": entry.outcome}


def _detail(entry: LogEntry) -> Json:
    return {
        "slug": unquote(entry.slug),
        "query": entry.attributes.get("query"),
        "command": entry.attributes.get("command"),
    }


def _source_pattern(path: str) -> str:
    """A path without what differs between recurrences: turn, collision suffix and alias."""
    for pattern, replacement in _VARYING:
        path = pattern.sub(replacement, path)
    return _NAMED.sub(r"\1://*", path)


def _error(entry: LogEntry, turn: int, by_path: dict[str, LogEntry], given: Given) -> Json:
    path = str(entry.attributes.get("sourcePath") or "") or None
    source = by_path.get(path or "")
    outcome = str(entry.attributes.get("outcome") or entry.outcome or "") or None
    body = _NAMED.sub(r"\1://*", entry.body[:2000])
    return {
        "run": {"task": given.task, "alias": given.alias},
        "turn": turn,
        "status": entry.attributes.get("status"),
        "outcome": outcome,
        "rvOutcome": entry.outcome,
        "state": entry.state,
        "soft": entry.state == "resolved",
        "sourcePath": path,
        "sourceAction": source
        and {
            "path": source.path,
            "action": source.action,
            "targetPath": source.attributes.get("path"),
            "body": source.body,
            **_fate(source),
        },
        "body": entry.body,
        "bodySig": f"{outcome or NONE} :: {_source_pattern(path) if path else NONE} :: {flat(body, 80)}",
    }
