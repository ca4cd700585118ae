"""The table of messages that wait for each output. The daemon's store and a subscriber's both have one."""

import contextlib
import sqlite3
from pathlib import Path

from crewwatch.core.alerting.messages import Message
from crewwatch.store.records import OutboxChanges, pack_json, unpack_message
from crewwatch.store.sqlite import CorruptError, connect_damaged


def waiting(db: sqlite3.Connection, output: str) -> dict[int, Message]:
    rows = db.execute("SELECT seq, message FROM outbox WHERE sink = ? ORDER BY seq", (output,))
    return {number: unpack_message(message) for number, message in rows}


def outputs(db: sqlite3.Connection) -> list[str]:
    """Those with messages waiting."""
    return [output for (output,) in db.execute("SELECT DISTINCT sink FROM outbox")]


def rescue(damaged: Path, db: sqlite3.Connection) -> int:
    """Copy the messages that can still be read in a store that was set aside. Returns how many were."""
    found = OutboxChanges()
    with contextlib.suppress(sqlite3.Error, UnicodeDecodeError), contextlib.closing(connect_damaged(damaged)) as old:
        for output, number, data in old.execute("SELECT sink, seq, message FROM outbox"):
            if isinstance(output, str) and isinstance(number, int):
                with contextlib.suppress(CorruptError):
                    found.note(output, number, unpack_message(data))
    try:
        with db:
            db.execute("BEGIN IMMEDIATE")
            write(db, found)
    except sqlite3.Error:
        return 0
    return len(found.queued)


def write(db: sqlite3.Connection, changes: OutboxChanges) -> None:
    db.executemany("DELETE FROM outbox WHERE sink = ? AND seq = ?", changes.dequeued)
    queued = [(*place, pack_json(message)) for place, message in changes.queued.items()]
    db.executemany("INSERT OR REPLACE INTO outbox VALUES (?, ?, ?)", queued)
