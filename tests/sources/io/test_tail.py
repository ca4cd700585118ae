"""The tailer and the logs on top of it, against a model, on real files."""

import json
import os
from itertools import cycle
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewwatch.core.model import facts as f
from crewwatch.sources.io.tail import MAX_LINE, Tail
from crewwatch.sources.pi_crew.logs import AgentLog, EventLog, LogPlace, Transcript


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def replace(path, data):
    path.with_suffix(".tmp").write_bytes(data)
    path.with_suffix(".tmp").replace(path)


def drain(log, budget=2**20):
    facts = []
    more = True
    while more:
        found, _, more = log.read(0.0, budget)
        facts += found
    return facts


def stored(log):
    """Its place, as after a restart."""
    log.tail.close()
    return msgspec.msgpack.decode(msgspec.msgpack.encode(log.place), type=LogPlace)


def event(seq):
    line = {"time": f"2026-01-01T00:00:00.{seq:03}Z", "type": "note", "metadata": {"seq": seq}, "pad": "é" * (seq % 50)}
    return json.dumps(line, ensure_ascii=False).encode() + b"\n"


def reply(number):
    return {"type": "message_end", "message": {"role": "assistant", "usage": {"input": number}}}


def inputs(facts):
    return [fact.tokens.input for fact in facts if isinstance(fact, f.Reply)]


@st.composite
def any_line(draw):
    pattern = draw(st.binary(min_size=1, max_size=7)).replace(b"\n", b" ")
    length = draw(st.sampled_from([30, 0, 1, 700, 5000]))
    return (pattern * length)[:length] + b"\n"


@given(
    lines=st.lists(any_line(), min_size=20, max_size=40),
    writes=st.lists(st.integers(0, 3000), max_size=30),
    budgets=st.lists(st.sampled_from([100, 1, 10_000]), max_size=30),
)
def test_any_splitting_gives_the_same_lines_and_reads_each_byte_once(new_folder, lines, writes, budgets):
    path = new_folder() / "log"
    data = b"".join(lines)
    tail = Tail(str(path))
    found = []
    size = 0
    written = 0
    # The last of each is large, so that every example comes to an end quickly.
    for step, budget in zip(cycle([*writes, 3000]), cycle([*budgets, 10_000])):
        append(path, data[written : written + step])
        written += step
        chunk = tail.read(budget)
        found = found + chunk.lines
        size = size + chunk.size
        if size >= len(data):
            break
    tail.close()
    assert (found, size) == (lines, len(data))


class Round(NamedTuple):
    """Some events are written in two pieces with a read between, and then something happens to the log."""

    events: int
    swap_last_two: bool
    cut: int
    budget: int
    move: str
    lines_kept: int


ROUNDS = st.builds(
    Round,
    events=st.integers(1, 12),
    swap_last_two=st.booleans(),
    cut=st.integers(0, 2500),
    budget=st.sampled_from([10_000, 40]),
    move=st.sampled_from(["nothing", "compact", "rotate", "truncate", "restart"]),
    lines_kept=st.integers(1, 20),
)


@given(rounds=st.lists(ROUNDS, min_size=20, max_size=30))
def test_events_are_seen_once_through_compaction_rotation_and_restarts(new_folder, rounds):
    path = new_folder() / "events.jsonl"
    log = EventLog(str(path), None, "run", lambda _: False)
    facts = []
    last = 0
    for round_number, (events, swap_last_two, cut, budget, move, lines_kept) in enumerate(rounds):
        numbers = list(range(last + 1, last + events + 1))
        last += events
        if swap_last_two:
            numbers[-2:] = reversed(numbers[-2:])
        data = b"".join(map(event, numbers))
        append(path, data[: cut % len(data)])
        facts += drain(log, budget)
        append(path, data[cut % len(data) :])
        if move == "compact":
            replace(path, b"".join(path.read_bytes().splitlines(keepends=True)[-lines_kept:]))
        elif move == "rotate":
            path.rename(path.with_name(f"archive-{round_number}"))
        elif move == "truncate":
            facts += drain(log)
            os.truncate(path, 0)
        elif move == "restart":
            log = EventLog(str(path), stored(log), "run", lambda _: False)
    facts += drain(log)
    log.tail.close()
    assert sorted(fact.seq for fact in facts if isinstance(fact, f.Logged)) == list(range(1, last + 1))
    assert not [fact for fact in facts if isinstance(fact, f.Skipped)]


def test_events_lost_while_nobody_read_are_a_gap(tmp_path):
    append(path := tmp_path / "events.jsonl", event(1))
    drain(log := EventLog(str(path), None, "run", lambda _: False))
    log = EventLog(str(path), stored(log), "run", lambda _: False)
    replace(path, event(8) + event(9))
    assert f.Gap() in drain(log)
    log.tail.close()


MOVES = st.tuples(st.sampled_from(["nothing", "read", "replace", "redact", "restart"]), st.sampled_from([10_000, 50]))


@pytest.mark.parametrize("kind", ["transcript", "agent log"])
@given(moves=st.lists(MOVES, min_size=40, max_size=40))
def test_a_replaced_log_is_not_counted_twice(new_folder, kind, moves):
    path = new_folder() / "log.jsonl"

    def opened(place):
        return Transcript(str(path), place, "t", float) if kind == "transcript" else AgentLog(str(path), place, "t")

    log = opened(None)
    facts = []
    for number, (move, budget) in enumerate(moves, 1):
        line = reply(number) if kind == "transcript" else {"seq": number, "event": reply(number)}
        append(path, json.dumps(line | {"note": "token=hunter2"}).encode() + b"\n")
        if move in {"replace", "redact"}:
            replace(path, path.read_bytes().replace(b"hunter2", b"***" if move == "redact" else b"hunter2"))
        if move == "restart":
            log = opened(stored(log))
        elif move != "nothing":
            facts += drain(log, budget)
    assert inputs(facts + drain(log)) == list(range(1, 41))
    log.tail.close()


def test_a_transcript_cut_to_its_last_5_mib_adds_nothing(tmp_path):
    lines = [json.dumps(reply(number) | {"pad": "x" * 100_000}).encode() + b"\n" for number in range(1, 71)]
    append(path := tmp_path / "t.jsonl", b"".join(lines[:60]))
    facts = drain(log := Transcript(str(path), None, "t", float))
    append(path, b"".join(lines[60:]))
    replace(path, path.read_bytes()[-5 * 2**20 :])
    assert inputs(facts + drain(log)) == list(range(1, 71))
    log.tail.close()


@pytest.mark.parametrize(("length", "kept"), [(MAX_LINE, True), (MAX_LINE + 1, False)])
def test_the_longest_line(tmp_path, length, kept):
    append(path := tmp_path / "log", b"first\n" + b"x" * length + b"\nlast\n")
    tail = Tail(str(path))
    chunks = [tail.read(2**18) for _ in range(20)]
    tail.close()
    assert [len(line) - 1 for chunk in chunks for line in chunk.lines if line] == ([5, length, 4] if kept else [5, 4])
    assert sum(chunk.too_long for chunk in chunks) == (not kept)
