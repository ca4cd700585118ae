"""Copying what can be read of a damaged usage store into a new one."""

import contextlib
import sqlite3
from pathlib import Path

from crewwatch.store.sqlite import connect_damaged

# A run's number is never near this, unless it is damaged itself.
_MOST_RUNS = 10**7


def salvage(damaged: Path, new: sqlite3.Connection) -> bool:
    """Returns whether every run was copied."""
    try:
        old = connect_damaged(damaged)
    except sqlite3.Error:
        return False
    with contextlib.closing(old):
        has_all_runs = _copy_table(old, new, "runs", "id")
        if not has_all_runs:
            # Between two damaged pages, rows can be reached only by their keys.
            (last,) = new.execute("SELECT max(id) FROM runs WHERE id < ?", (_MOST_RUNS,)).fetchone()
            for number in range(1, last or 0):
                _copy(old, new, "runs", "WHERE id = ?", number)
        for table, key in (("charges", "run"), ("replies", "id"), ("pages", "alert"), ("notes", "name")):
            _copy_table(old, new, table, key)
    new.execute("DELETE FROM runs WHERE typeof(identity) != 'text' OR typeof(last_at) != 'real'")
    for table in ("charges", "replies"):
        new.execute(f"DELETE FROM {table} WHERE run NOT IN (SELECT id FROM runs)")
    return has_all_runs


def _copy_table(old: sqlite3.Connection, new: sqlite3.Connection, table: str, key: str) -> bool:
    """Reading stops at a damaged page, so the rest is then read from the other end."""
    if _copy(old, new, table, f"ORDER BY {key}"):
        return True
    _copy(old, new, table, f"ORDER BY {key} DESC")
    return False


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, table: str, clause: str, *values: int) -> bool:
    try:
        for row in old.execute(f"SELECT * FROM {table} {clause}", values):
            new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    except (sqlite3.Error, UnicodeDecodeError):
        return False
    return True
