"""Following one rummy run. It is one task, and each of its loops is a life."""

import sqlite3
import zlib
from collections.abc import Iterator
from copy import copy
from functools import partial
from itertools import takewhile
from typing import Final, NamedTuple

import msgspec

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.statuses import Outcome, ProblemKind, RunState
from crewwatch.core.model.turn_endings import Reason, RunOutcome
from crewwatch.core.patterns import sounds_automatic
from crewwatch.core.redaction import excerpt
from crewwatch.core.text import label
from crewwatch.sources.io import sqlite
from crewwatch.sources.io.files import Stamp
from crewwatch.sources.io.sqlite import BackgroundRead, EmptyError, UnreadableError
from crewwatch.sources.rummy import layout, markers, tables
from crewwatch.sources.rummy.holder import holder
from crewwatch.sources.rummy.rules import USUAL_TURN_CAP
from crewwatch.sources.rummy.tables import (
    ACTIVE,
    NO_RUN,
    History,
    LogEntry,
    LoopRow,
    RummyStatus,
    RunRow,
    TurnRow,
    run_stamp,
)

TASK = "agent"
# The run's status changes before the closing error and the loop's status. A killed server never writes those.
_CLOSING_WAIT = 1.5
_HOLDER_EVERY = 2.0
_BODY_CHARS = 2000
_MIN_REASONING = 500
_RULES = {"loop_detected": "tool_loop"}
_REASONS = {"context_overflow": ErrorKind.TOO_LONG, "loop_detected": Reason.LOOP, "strike_abandon": Reason.GAVE_UP}
# What a fact counts for against a read's budget.
_BYTES_PER_FACT = 128
# This comes between facts where the cursor covers exactly the facts before it, so that a read may stop there.
_PAUSE: Final = None
_Facts = Iterator[f.Fact | None]


class _RummyCursor(msgspec.Struct):
    loop: int = 0  # the newest loop begun
    loop_turns: int = 0
    status: RunState = RunState.QUEUED
    ended_at: float | None = None
    error: str = ""
    seen_turn: int = 0
    replied_turn: int = 0
    closed_turn: int = 0
    view: int = 0
    judged: bool = False  # the verifier's verdict has been taken in


class _FileState(NamedTuple):
    stamps: tuple[Stamp | None, Stamp | None]
    reward: int | None


class _Holder(NamedTuple):
    """The process that writes the database."""

    pid: int
    found_at: float


class _Fetched(NamedTuple):
    history: History  # what lies past the cursor
    reward: int | None  # the verdict, if it is about this run


def _fetch(path: str, key: str, cursor: _RummyCursor, reward: int | None, db: sqlite3.Connection) -> _Fetched | None:
    run = next((run for run in tables.runs(db, tables.id_in(key)) if run.key == key), None)
    if run is None:
        return None
    if reward is not None and layout.judged_run(path, [each.alias for each in tables.runs(db)]) != run.alias:
        reward = None
    return _Fetched(tables.history(db, run, cursor.closed_turn, cursor.view, _BODY_CHARS), reward)


class RummyReader:
    """Polled, since a write to a WAL says nothing about which run it is for.

    `floor` is when watching began. If the database has been written since then, the times of its last loop are
    raised to `floor`, so that the loop is announced even if its rows are older, as in a copied database.
    """

    def __init__(self, key: RunKey, cursor: bytes | None, floor: float) -> None:
        self._path = key.root
        self._id = key.run
        self._floor = floor
        self._cursor = msgspec.msgpack.decode(cursor, type=_RummyCursor) if cursor else _RummyCursor()
        self._files: _FileState | None = None  # as they were when the last fetch began
        self._fetching: BackgroundRead[_Fetched | None] | None = None
        self._following: _Facts | None = None
        self._run: RunRow | None = None
        self._reward: int | None = None
        self._told: tuple[f.Fact, ...] = ()
        self._problem = ""
        self._gone = False
        self._closing_t: float | None = None
        self._holder: _Holder | None = None
        self._holder_t = NEVER
        self._at = 0.0
        self.dirty = True
        self.behind = False

    def sweep(self) -> None:
        self.dirty = True

    def cursor(self) -> bytes:
        return msgspec.msgpack.encode(self._cursor)

    def stamp(self) -> str:
        return run_stamp(self._run, layout.reward(self._path))

    def close(self) -> None:
        pass

    def read(self, now: Now, budget: int) -> list[f.Fact]:
        """A read has two parts, and each may take several calls: fetching the new rows, and making facts of them."""
        if self._id == NO_RUN:
            self.dirty = False
            return self._lost_task(now)
        facts: list[f.Fact] = []
        if self._fetching is None and self._following is None:
            self._fetch_if_changed(now)
        if self._fetching and self._fetching.is_ready():
            fetching = self._fetching
            self._fetching = None
            facts += self._take_rows(fetching, now)
        if self._following:
            facts += self._take_facts(self._following, budget)
        self.dirty = self.behind = bool(self._fetching or self._following)
        return facts

    def _fetch_if_changed(self, now: Now) -> None:
        files = _FileState(sqlite.stamps(self._path), layout.reward(self._path))
        found_holder = self._find_holder(now)
        if files != self._files or self._closing_t is not None or found_holder:
            self._files = files
            fetch = partial(_fetch, self._path, self._id, copy(self._cursor), files.reward)
            self._fetching = BackgroundRead(self._path, fetch)

    def _take_rows(self, fetching: BackgroundRead[_Fetched | None], now: Now) -> list[f.Fact]:
        """Begin to follow what was fetched. Returns what has changed about the database itself."""
        problem = ""
        try:
            fetched = fetching.result()
        except UnreadableError as error:
            self._files = None
            gone = isinstance(error, EmptyError)
            if not gone:
                problem = str(error)
        else:
            gone = fetched is None
            self._run = fetched.history.run if fetched else None
            if fetched and self._files:
                self._reward = fetched.reward
                written_at = max((stamp.written_at for stamp in self._files.stamps if stamp), default=0.0)
                self._following = self._follow(fetched.history, self._floor if written_at >= self._floor else 0.0, now)
        facts: list[f.Fact] = []
        if problem != self._problem:
            facts.append(f.BlindSpot(label(self._path, 300), problem, TASK))
        if gone != self._gone:
            facts.append(f.Vanished(gone))
        self._problem = problem
        self._gone = gone
        return facts

    def _take_facts(self, following: _Facts, budget: int) -> list[f.Fact]:
        facts: list[f.Fact] = []
        for fact in following:
            if fact is not _PAUSE:
                facts.append(fact)
            elif len(facts) * _BYTES_PER_FACT >= budget:
                return facts
        self._following = None
        return facts

    def _find_holder(self, now: Now) -> bool:
        if self._holder or self._cursor.ended_at or now.t - self._holder_t < _HOLDER_EVERY:
            return False
        self._holder_t = now.t
        if pid := holder(self._path):
            self._holder = _Holder(pid, now.wall)
        return pid is not None

    def _follow(self, history: History, floor: float, now: Now) -> _Facts:
        cursor = self._cursor
        entries = [entry for entry in history.entries if not entry.inherited]
        # A queued prompt has a loop that has not begun.
        loops = [loop for loop in history.loops if loop.id >= cursor.loop and loop.status != RummyStatus.QUEUED]
        for loop in loops:
            # A new prompt changes the run's status before its loop begins.
            last = loop is loops[-1] and (loop.status in ACTIVE or history.run.status not in ACTIVE)
            # Only the last loop can be news by the file's time. Earlier ones keep the times of their rows.
            loop_floor = floor if last else 0.0
            if loop.id > cursor.loop:
                yield from self._begin(loop, loop_floor, now)
                if note := history.generation.shortfall:
                    yield f.Problem(self._at, "an old schema", ProblemKind.NOTE, detail=note, own_words=True)
            if cursor.ended_at is None:
                status = self._ending_status(loop, history.run, now) if last else loop.status
                if loop.status in ACTIVE and status == RummyStatus.ABORTED and self._was_killed(history.run):
                    yield f.LeaderLost(self._time(history.written_at, floor))
                yield from self._turns(history, loop, entries, status, loop_floor)
            if loop is not loops[-1]:
                yield _PAUSE
        if not cursor.judged and cursor.status is RunState.COMPLETED and self._reward is not None:
            cursor.judged = True
            if self._reward == 0:
                yield f.Mark(
                    max(self._at, self._floor),
                    "claim_success_verifier_fail",
                    outcome=RunOutcome.UNFINISHED,
                    reason=Reason.GOAL_MISSED,
                )
                cursor.ended_at = max(self._at, self._floor)
        if not loops and history.run.status not in ACTIVE:
            cursor.status = RunState.CANCELLED
            cursor.ended_at = cursor.ended_at or self._time(history.written_at, floor)
        yield from self._statuses(history, loops[-1] if loops else None, floor)

    def _time(self, at: float | None, floor: float) -> float:
        self._at = max(self._at, at or 0.0, floor)
        return self._at

    def _begin(self, loop: LoopRow, floor: float, now: Now) -> Iterator[f.Fact]:
        cursor = self._cursor
        at = self._time(loop.at, floor)
        if cursor.loop:
            yield f.Resumed(at)
        if cursor.ended_at:
            self._holder = None
            self._holder_t = NEVER
        cursor.loop = loop.id
        cursor.loop_turns = 0
        cursor.status = RunState.RUNNING
        cursor.ended_at = None
        cursor.error = ""
        cursor.judged = False
        yield from (
            f.Logged(at, "loop.started", TASK),
            f.TaskStarted(TASK, at, TASK),
            f.SignOfLife(TASK, at, no_tool_open=True),
        )
        self._find_holder(now)

    def _ending_status(self, loop: LoopRow, run: RunRow, now: Now) -> int:
        status = RummyStatus.ABORTED if run.status in ACTIVE and self._was_killed(run) else run.status
        if loop.status not in ACTIVE or status in ACTIVE:
            self._closing_t = None
            return loop.status
        self._closing_t = self._closing_t or now.t
        # With nobody watching there is no later look to wait for.
        if now.t - self._closing_t < _CLOSING_WAIT and self._floor:
            return loop.status
        self._closing_t = None
        return status

    def _was_killed(self, run: RunRow) -> bool:
        """A run that has its verdict and no writer will never end. A server's next start aborts what was left."""
        if run.status in ACTIVE:
            return self._reward is not None and holder(self._path) is None
        return self._holder is not None and holder(self._path) != self._holder.pid

    def _turns(self, history: History, loop: LoopRow, entries: list[LogEntry], status: int, floor: float) -> _Facts:
        """A turn is closed only once a later one exists, or its loop has ended."""
        cursor = self._cursor
        ended = status not in ACTIVE
        turns = [turn for turn in history.turns if turn.loop == loop.id]
        own: list[LogEntry] = []
        for turn in turns:
            at = self._time(turn.at, floor)
            closed = ended or turn is not turns[-1]
            if turn.id > cursor.seen_turn:
                cursor.seen_turn = turn.id
                cursor.loop_turns += 1
                yield from (
                    f.Logged(at, "turn.started", TASK, turn.place.turn),
                    f.SignOfLife(TASK, at, no_tool_open=True),
                )
            if turn.id > cursor.replied_turn and (turn.total or turn.prompt or closed):
                cursor.replied_turn = turn.id
                yield from _reply(turn, history.run, at)
            own = _up_to(turn, entries)
            if closed:
                del entries[: len(own)]
                cursor.closed_turn = turn.id
                cursor.view = own[-1].view if own else cursor.view
                yield from self._close(turn, own, history, floor, goes_on=turn is not turns[-1])
                if turn is not turns[-1]:
                    yield _PAUSE
            elif own:
                yield f.SignOfLife(TASK, self._time(own[-1].at, floor))
        if ended:
            yield from self._end(loop, status, own, floor)

    def _close(
        self, turn: TurnRow, entries: list[LogEntry], history: History, floor: float, *, goes_on: bool
    ) -> Iterator[f.Fact]:
        at = self._time(entries[-1].at if entries else None, floor)
        for repair in markers.repairs(entries)[:1]:
            yield f.Mark(at, "parser_warning", excerpt(repair.body))
        own = [entry for entry in entries if entry.place == turn.place]
        if history.generation.has_log and (length := markers.idle_reasoning(turn, own)) >= _MIN_REASONING:
            yield f.Mark(at, "reasoning_runaway", f"turn {turn.place.turn}", length)
        yield f.ToolEnded(TASK, at)
        # If the last turn completes a cycle, the loop's ending says so.
        if goes_on:
            actions = [(e.action, e.attributes, e.body, e.outcome) for e in own if e.action not in {"error", "update"}]
            yield f.ToolResult(TASK, at, zlib.crc32(repr(actions or turn.id).encode()))

    def _end(self, loop: LoopRow, status: int, last_entries: list[LogEntry], floor: float) -> Iterator[f.Fact]:
        cursor = self._cursor
        at = self._time(None, floor)
        marker, words = markers.ending(status, loop.reason, last_entries)
        cursor.ended_at = at
        if status == RummyStatus.DONE:
            cursor.status = RunState.COMPLETED
            cursor.error = ""
        else:
            cursor.status = RunState.FAILED if marker else RunState.CANCELLED
            cursor.error = excerpt(words)
        if marker:
            error = cursor.error or "no reason given"
            yield f.Mark(
                at, _RULES.get(marker, marker), error, outcome=RunOutcome.FAILED, reason=_REASONS.get(marker, "")
            )
        elif status == RummyStatus.ABORTED:
            # Nothing but the number of turns tells the cap from a person's abort.
            outcome = RunOutcome.FAILED if cursor.loop_turns >= USUAL_TURN_CAP else ""
            yield f.Mark(at, "max_loop_turns", value=cursor.loop_turns, outcome=outcome, reason=ErrorKind.TURN_LIMIT)
        yield from (
            f.Logged(at, f"run.{cursor.status}", ends_run=True),
            f.TaskEnded(TASK, at, cursor.status.value, cursor.error),
        )

    def _statuses(self, history: History, loop: LoopRow | None, floor: float) -> Iterator[f.Fact]:
        cursor = self._cursor
        run = history.run
        started = max(loop.at or 0.0, floor) if loop else None
        asked_at = history.proposal_at or (self._at if run.status == RummyStatus.PROPOSED else None)
        asked_at = max(asked_at, floor) if asked_at and cursor.ended_at is None else None
        pid, pid_at = self._holder or (None, None)
        statuses: tuple[f.Fact, ...] = (
            f.RunStatus(
                cursor.status,
                cursor.ended_at or started or self._time(run.created_at, floor),
                detail=cursor.error,
                name=label(run.alias),
                created_at=run.created_at,
                workflow=label(layout.task_folder(self._path) and layout.task_name(self._path)),
                model=label(run.model),
                has_graph=False,
                asker=TASK if asked_at else "",
                asked_at=asked_at,
                automatic=sounds_automatic(cursor.error),
                # A benchmark runs all its tasks in a folder of the same name, so the task's own says more.
                folder="" if layout.task_folder(self._path) else label(history.folder, 4096),
            ),
            f.TaskStatus(
                TASK,
                cursor.status.value,
                TASK,
                started_at=started,
                finished_at=cursor.ended_at,
                error=cursor.error,
                pid=pid,
                pid_at=pid_at,
            ),
            *([f.Leader(pid, max(pid_at or 0.0, started or 0.0), shared=True)] if pid else []),
        )
        yield from (status for status in statuses if status not in self._told)
        self._told = statuses

    def _lost_task(self, now: Now) -> list[f.Fact]:
        if self._told:
            return []
        self._told = (
            f.RunStatus(RunState.FAILED, now.wall, name=label(layout.task_name(self._path)), has_graph=False),
        )
        try:
            sqlite.read(self._path, tables.runs)
        except UnreadableError as error:
            detail = f"{label(self._path, 250)}: {error}"
            mark = f.Mark(
                now.wall, markers.of_unreadable(error), detail, outcome=RunOutcome.UNKNOWN, reason=Reason.NO_RECORD
            )
            return [mark, *self._told]
        return list(self._told)


def _reply(turn: TurnRow, run: RunRow, at: float) -> Iterator[f.Fact]:
    # rummy's prompt tokens include the cached ones. A turn whose call failed keeps its zero counts.
    tokens = f.TokenCount(max(0, turn.prompt - turn.cached), turn.completion, turn.cached)
    outcome = Outcome.ABORTED if tokens == f.TokenCount() else Outcome.OK
    yield f.Reply(TASK, at, label(run.model), tokens, f.Cost(total=turn.cost), outcome=outcome)
    yield f.ToolStarted(TASK, at, "action", 0)


def _up_to(turn: TurnRow, entries: list[LogEntry]) -> list[LogEntry]:
    """The leading entries that belong to a turn, or were filed under an earlier one."""
    return list(takewhile(lambda entry: entry.place <= turn.place, entries))
