"""rummy's tables as plain records, across its schema generations."""

import enum
import re
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct, field

from crewwatch.core.units import epoch
from crewwatch.sources.io.loose import amount, parsed, whole
from crewwatch.sources.io.sqlite import UnreadableError


class RummyStatus(enum.IntEnum):
    """Of a run or a loop. rummy borrows HTTP's numbers, and may use others."""

    QUEUED = 100
    RUNNING = 102
    DONE = 200
    PROPOSED = 202  # it waits for a person's approval
    TOO_LARGE = 413
    ABORTED = 499
    CRASHED = 500


class TurnPlace(NamedTuple):
    loop: int  # its number where turns restart in each loop, and else 0
    turn: int


ACTIVE = (RummyStatus.QUEUED, RummyStatus.RUNNING, RummyStatus.PROPOSED)
# The run id that stands for a benchmark task whose database cannot be read.
NO_RUN = "-"
PACKET_ROLES = ("system", "user", "assistant", "reasoning", "model")

_BY_TURN = re.compile(r"log://turn_(?P<turn>\d{1,9})/(?P<action>[^/]+)/?(?P<slug>.*)", re.DOTALL)
_BY_LOOP = re.compile(r"log://(?P<loop>\d{1,9})/(?P<turn>\d{1,9})/\d+/(?P<action>[^/]+)/?(?P<slug>.*)", re.DOTALL)
_PACKET = re.compile(r"(?P<role>\w+)://(?P<turn>\d{1,9})")
_VIEWS = "run_views v JOIN entries e ON e.id = v.entry_id"


class Generation(enum.Enum):
    V0_5 = "0.5 or earlier"
    V0_6 = "0.6"
    V2 = "2.0 to 2.2"
    LATER = "after 2.2"

    @property
    def has_log(self) -> bool:
        return self in {Generation.V2, Generation.LATER}

    @property
    def shortfall(self) -> str:
        if self.has_log:
            return ""
        return (
            f"This database is from rummy {self.value}. Its status, turns, tokens, cost and reasoning are shown. "
            "Actions, updates, errors and packets are missing, and so are the markers that need them."
        )


class RunRow(NamedTuple):
    id: int
    alias: str
    status: int
    model: str
    created_at: float | None
    progress: str  # changes with each turn and loop
    steps: int  # grows with them

    @property
    def key(self) -> str:
        """A database that is deleted and made again reuses its ids."""
        return f"{self.id}@{self.created_at or 0:.0f}"


def run_stamp(run: RunRow | None, reward: int | None) -> str:
    return f"{run.status}:{run.progress}:{reward}" if run else f"None:None:{reward}"


def id_in(key: str) -> int:
    return int(key.partition("@")[0])


class LoopRow(Struct):
    id: int
    number: int
    status: int
    reason: str
    at: float | None


class TurnRow(Struct):
    id: int
    loop: int  # the loop's id
    place: TurnPlace
    prompt: int
    cached: int
    completion: int
    reasoning_tokens: int
    total: int
    cost: float
    reasoning: str
    reasoning_length: int  # as rummy counts it, in UTF-16 units
    at: float | None


class LogEntry(Struct):
    id: int
    view: int
    place: TurnPlace
    action: str
    slug: str
    path: str
    body: str
    attributes: dict[str, Any]
    state: str
    outcome: str | None
    inherited: bool  # a fork shares its parent's entries
    at: float | None


class History(Struct):
    """A run, or the part of it past a cursor."""

    generation: Generation
    run: RunRow
    loops: list[LoopRow]
    turns: list[TurnRow]
    entries: list[LogEntry] = field(default_factory=list)
    proposal_at: float | None = None
    folder: str = ""  # where it works

    @property
    def written_at(self) -> float | None:
        own = (entry.at for entry in self.entries if not entry.inherited)
        times = (self.run.created_at, *(loop.at for loop in self.loops), *(turn.at for turn in self.turns), *own)
        return max(filter(None, times), default=None)


def generation_of(db: sqlite3.Connection) -> Generation:
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()}
    if "known_entries" in tables:
        return Generation.V0_5
    if "run_views" not in tables:
        raise UnreadableError("it is not a rummy database, or is of a version too early to be known")
    if "fidelity" in _columns(db, "run_views"):
        return Generation.V0_6
    return Generation.LATER if "next_turn" in _columns(db, "loops") else Generation.V2


def _columns(db: sqlite3.Connection, name: str) -> set[str]:
    return {row["name"] for row in _rows(db, f"PRAGMA table_info({name})")}


def _rows(db: sqlite3.Connection, query: str, *values: object) -> Iterator[dict[str, Any]]:
    """By column name, since generations differ in their columns."""
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    return (dict(zip(names, row, strict=True)) for row in cursor)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def runs(db: sqlite3.Connection, only: int | None = None) -> list[RunRow]:
    generation_of(db)
    rows = _rows(db, "SELECT * FROM runs WHERE id = coalesce(?, id) ORDER BY id", only)
    return [
        RunRow(
            number,
            _text(row.get("alias")) or str(number),
            whole(row.get("status")) or 0,
            _text(row.get("model")),
            epoch(row.get("created_at")),
            f"{row.get('next_loop')}:{row.get('next_turn')}",
            (whole(row.get("next_loop")) or 0) + (whole(row.get("next_turn")) or 0),
        )
        for row in rows
        if (number := whole(row.get("id"))) is not None
    ]


def _working_folder(db: sqlite3.Connection, run: RunRow) -> str:
    """Empty if the database does not say."""
    if "project_id" not in _columns(db, "runs") or "project_root" not in _columns(db, "projects"):
        return ""
    query = "SELECT project_root FROM projects JOIN runs ON project_id = projects.id WHERE runs.id = ?"
    return next((_text(row["project_root"]) for row in _rows(db, query, run.id)), "")


def history(
    db: sqlite3.Connection, run: RunRow, after_turn: int = 0, after_view: int = 0, chars: int = 2**30
) -> History:
    """`chars` bounds each entry's body and each turn's reasoning."""
    generation = generation_of(db)
    query = "SELECT id, sequence, status, result, created_at FROM loops WHERE run_id = ? ORDER BY id"
    loops = [_loop(row) for row in _rows(db, query, run.id)]
    numbers = _loop_numbers(generation, loops)
    query = "SELECT * FROM turns WHERE run_id = ? AND id > ? ORDER BY id"
    turns = [_turn(row, numbers, chars) for row in _rows(db, query, run.id, after_turn)]
    found = History(generation, run, loops, turns, folder=_working_folder(db, run))
    if generation.has_log:
        found.entries = _entries(db, run.id, after_view, chars)
        proposed = "v.run_id = ? AND v.state = 'proposed' AND e.scope = ? AND coalesce(v.loop_id = ?, 1)"
        current = max((loop.id for loop in loops if loop.status != RummyStatus.QUEUED), default=0)
        query = f"SELECT min(v.created_at), count(*) FROM {_VIEWS} WHERE {proposed}"
        at, count = db.execute(query, (run.id, f"run:{run.id}", current)).fetchall()[0]
        found.proposal_at = (epoch(at) or found.written_at) if count else None
    return found


def _loop_numbers(generation: Generation, loops: list[LoopRow]) -> dict[int, int]:
    """By id. Empty where turns do not restart in each loop."""
    return {loop.id: loop.number for loop in loops} if generation is Generation.LATER else {}


def _loop(row: dict[str, Any]) -> LoopRow:
    result = parsed(row["result"])
    return LoopRow(
        id=row["id"],
        number=whole(row["sequence"]) or 0,
        status=whole(row["status"]) or 0,
        reason=_text(result.get("reason") or result.get("error")),
        at=epoch(row["created_at"]),
    )


def _turn(row: dict[str, Any], loop_numbers: dict[int, int], chars: int) -> TurnRow:
    loop = whole(row.get("loop_id")) or 0
    reasoning = _text(row.get("reasoning_content"))
    length = len(reasoning) if reasoning.isascii() else len(reasoning.encode("utf-16-le", "replace")) // 2
    return TurnRow(
        id=row["id"],
        loop=loop,
        place=TurnPlace(loop_numbers.get(loop, 0), whole(row.get("sequence")) or 0),
        prompt=int(amount(row.get("prompt_tokens"))),
        cached=int(amount(row.get("cached_tokens"))),
        completion=int(amount(row.get("completion_tokens"))),
        reasoning_tokens=int(amount(row.get("reasoning_tokens"))),
        total=int(amount(row.get("total_tokens"))),
        cost=amount(row.get("cost")),
        reasoning=reasoning[:chars],
        reasoning_length=length,
        at=epoch(row.get("created_at")),
    )


def _entries(db: sqlite3.Connection, run: int, after_view: int, chars: int) -> list[LogEntry]:
    rows = db.execute(
        "SELECT e.id, v.id, e.path, substr(e.body, 1, ?), e.attributes, v.state, v.outcome, e.scope, v.created_at "
        f"FROM {_VIEWS} WHERE v.run_id = ? AND v.id > ? AND substr(e.path, 1, 6) = 'log://' ORDER BY v.id",
        (chars, run, after_view),
    ).fetchall()
    entries = []
    for entry, view, path, body, attributes, state, outcome, scope, created in rows:
        # The path has the true turn; the view's column gets overwritten.
        match = _BY_TURN.fullmatch(_text(path)) or _BY_LOOP.fullmatch(_text(path))
        if match is None:
            continue
        entries.append(
            LogEntry(
                id=entry,
                view=view,
                place=TurnPlace(int(match.groupdict().get("loop", 0)), int(match["turn"])),
                action=match["action"],
                slug=match["slug"],
                path=match.string,
                body=_text(body),
                attributes=parsed(attributes),
                state=_text(state),
                outcome=_text(outcome) or None,
                inherited=_text(scope).startswith("run:") and scope != f"run:{run}",
                at=epoch(created),
            )
        )
    return entries


def prompt(db: sqlite3.Connection, run: int) -> str | None:
    """The first prompt. After 2.2 each loop overwrites `prompt://1`, so it comes from the loop."""
    query = "SELECT prompt FROM loops WHERE run_id = ? ORDER BY id LIMIT 1"
    if generation_of(db) is Generation.V2:
        query = f"SELECT e.body FROM {_VIEWS} WHERE v.run_id = ? AND e.path = 'prompt://1'"
    return next((_text(body) for (body,) in db.execute(query, (run,)).fetchall()), None)


def packets(db: sqlite3.Connection, found: History) -> dict[TurnPlace, dict[str, str]]:
    """What was sent to the model and what came back, by turn and role."""
    if not found.generation.has_log:
        return {}
    numbers = _loop_numbers(found.generation, found.loops)
    roles = " OR ".join(f"e.path GLOB '{role}://[0-9]*'" for role in PACKET_ROLES)
    query = f"SELECT e.path, e.body, v.loop_id FROM {_VIEWS} WHERE v.run_id = ? AND ({roles})"
    by_turn: dict[TurnPlace, dict[str, str]] = {}
    for path, body, loop in db.execute(query, (found.run.id,)).fetchall():
        if match := _PACKET.fullmatch(_text(path)):
            place = TurnPlace(numbers.get(loop, 0), int(match["turn"]))
            by_turn.setdefault(place, {})[match["role"]] = _text(body)
    return by_turn
