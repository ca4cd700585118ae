"""What a rummy run's database shows, for `crewwatch show`."""

import sqlite3
from functools import partial

from crewwatch.core.evidence import Command, QuotedCall
from crewwatch.core.units import iso
from crewwatch.sources.base import EvidenceRequest, Excerpts
from crewwatch.sources.io import sqlite
from crewwatch.sources.io.quotes import command_of
from crewwatch.sources.io.sqlite import EmptyError, UnreadableError
from crewwatch.sources.rummy import tables
from crewwatch.sources.rummy.holder import holder
from crewwatch.sources.rummy.tables import LogEntry, RummyStatus

# A turn has about ten entries: its actions, and what was sent to the model and came back.
_LAST_ENTRIES = 1000
_ENTRY_CHARS = 8000
_TARGETS = ("command", "path", "query")


def read_evidence(request: EvidenceRequest) -> Excerpts:
    key = request.run.key
    try:
        found = sqlite.read(key.root, partial(_read, key=key.run))
    except EmptyError:
        return Excerpts()
    except UnreadableError as error:
        return Excerpts(files=[key.root], unreadable={key.root: str(error)})
    if found is None:
        return Excerpts()
    found.files.append(key.root)
    found.pid = None if request.run.over else holder(key.root)
    if found.pid:
        found.commands.append(Command("Stop rummy, with all its runs", f"kill {found.pid}"))
    return found


def _read(db: sqlite3.Connection, key: str) -> Excerpts | None:
    run = next((row for row in tables.runs(db) if row.key == key), None)
    if run is None:
        return None
    query = "SELECT prompt FROM loops WHERE run_id = ? AND status != ? ORDER BY id DESC LIMIT 1"
    prompts = [str(prompt or "") for (prompt,) in db.execute(query, (run.id, RummyStatus.QUEUED)).fetchall()]
    found = Excerpts(goal=prompts[0] if prompts else "")
    has_log = tables.generation_of(db).has_log
    after_view = _view_before_the_last(db, run.id) if has_log else 0
    history = tables.history(db, run, after_turn=2**62, after_view=after_view, chars=_ENTRY_CHARS)
    loop = history.loops[-1] if history.loops else None
    for entry in history.entries:
        if entry.action == "error":
            is_of_last_loop = loop is None or (entry.at or 0) >= (loop.at or 0)
            found.error = entry.body if is_of_last_loop else ""
        elif entry.action == "update":
            found.answer = entry.body
        else:
            found.calls.append(_call(db, run.id, entry))
    if loop and loop.status == RummyStatus.DONE:
        found.error = ""
    elif loop and not found.error:
        found.error = loop.reason
    return found


def _view_before_the_last(db: sqlite3.Connection, run: int) -> int:
    query = "SELECT id FROM run_views WHERE run_id = ? ORDER BY id DESC LIMIT 1 OFFSET ?"
    return next((view for (view,) in db.execute(query, (run, _LAST_ENTRIES)).fetchall()), 0)


def _call(db: sqlite3.Connection, run: int, entry: LogEntry) -> QuotedCall:
    targets = {name: entry.attributes[name] for name in _TARGETS if entry.attributes.get(name)}
    call = QuotedCall(at=iso(entry.at) if entry.at else None, tool=entry.action, command=command_of(targets))
    if entry.state in ("proposed", "streaming"):
        return call
    # A command's output and its exit code are in two entries of their own, one for each stream.
    stem = f"{entry.action}://{entry.path.removeprefix('log://').replace(f'/{entry.action}', '', 1)}"
    streams = db.execute(
        "SELECT CAST(substr(e.body, 1, ?) AS TEXT), v.state FROM entries e JOIN run_views v ON v.entry_id = e.id "
        "WHERE v.run_id = ? AND e.scope = ? AND e.path IN (?, ?) ORDER BY e.path",
        (_ENTRY_CHARS, run, f"run:{run}", f"{stem}_1", f"{stem}_2"),
    ).fetchall()
    output = "\n".join(body for body, _ in streams if body)
    call.result = output or entry.body or entry.outcome or ""
    call.failed = "failed" in (entry.state, *(state for _, state in streams))
    return call
