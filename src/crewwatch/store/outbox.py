"""The table of messages that wait for each output. The daemon's store and a subscriber's both have one."""

import sqlite3

from crewwatch.core.alerting.messages import Message
from crewwatch.store.records import OutboxChanges, pack_json, unpack_message


def waiting(db: sqlite3.Connection, output: str) -> dict[int, Message]:
    rows = db.execute("SELECT seq, message FROM outbox WHERE sink = ? ORDER BY seq", (output,))
    return {number: unpack_message(message) for number, message in rows}


def outputs(db: sqlite3.Connection) -> list[str]:
    """Those with messages waiting."""
    return [output for (output,) in db.execute("SELECT DISTINCT sink FROM outbox")]


def write(db: sqlite3.Connection, changes: OutboxChanges) -> None:
    db.executemany("DELETE FROM outbox WHERE sink = ? AND seq = ?", changes.dequeued)
    queued = [(*place, pack_json(message)) for place, message in changes.queued.items()]
    db.executemany("INSERT OR REPLACE INTO outbox VALUES (?, ?, ?)", queued)
