"""Deleting what the store no longer needs.

Each call does a small, fixed amount of work however large the store is, so that it never holds up an alert.
"""

import sqlite3

_ROWS = 500
_PAGES = 500


def prune(db: sqlite3.Connection, before: float, *, too_large: bool) -> bool:
    """Take one step, and return whether there was one to take.

    What is older than `before` goes. While the store is too large, so do the oldest finished runs.
    """
    if _delete_given_up_steps(db) or _delete_oldest(db, before, too_large) or _has_free_pages(db):
        db.executescript(f"PRAGMA incremental_vacuum({_PAGES})")
        return True
    return False


def _has_free_pages(db: sqlite3.Connection) -> bool:
    """Whether the file can shrink."""
    return bool(db.execute("PRAGMA freelist_count").fetchone()[0] and db.execute("PRAGMA auto_vacuum").fetchone()[0])


def _delete_given_up_steps(db: sqlite3.Connection) -> bool:
    """A run without a cursor will be read from its start, so its steps are of no use."""
    query = "SELECT rowid FROM steps WHERE run IN (SELECT id FROM runs WHERE cursor IS NULL) LIMIT ?"
    rows = db.execute(query, (_ROWS,)).fetchall()
    if rows:
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany("DELETE FROM steps WHERE rowid = ?", rows)
    return bool(rows)


def _delete_oldest(db: sqlite3.Connection, before: float, too_large: bool) -> bool:
    cutoff = float("inf") if too_large else before
    oldest = db.execute("SELECT id, updated FROM runs WHERE NOT open ORDER BY updated LIMIT 1").fetchone()
    run, run_updated = oldest or (0, float("inf"))
    # The host's steps are kept as far back as the oldest run, which `replay` needs them for.
    host_steps = db.execute(
        "SELECT id FROM (SELECT rowid AS id, at FROM steps WHERE run = 0 ORDER BY batch LIMIT ?) WHERE at < ?",
        (_ROWS, min(run_updated, cutoff)),
    ).fetchall()
    host_alerts = db.execute(
        "SELECT rowid FROM alerts WHERE run = 0 AND at < ? AND NOT firing LIMIT ?", (before, _ROWS)
    ).fetchall()
    jobs = db.execute("SELECT rowid FROM jobs WHERE at < ? AND NOT scheduled LIMIT ?", (before, _ROWS)).fetchall()
    run_is_due = run_updated < cutoff
    if not (host_steps or host_alerts or jobs or run_is_due):
        return False
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.executemany("DELETE FROM steps WHERE rowid = ?", host_steps)
        db.executemany("DELETE FROM alerts WHERE rowid = ?", host_alerts)
        db.executemany("DELETE FROM jobs WHERE rowid = ?", jobs)
        if run_is_due:
            _delete_run(db, run, run_updated)
    return True


def _delete_run(db: sqlite3.Connection, run: int, updated: float) -> None:
    """A long run loses its cursor first, its steps in later calls, and the rest when it comes up again."""
    steps = db.execute("SELECT rowid FROM steps WHERE run = ? LIMIT ?", (run, _ROWS + 1)).fetchall()
    if len(steps) > _ROWS:
        db.execute("UPDATE runs SET cursor = NULL WHERE id = ?", (run,))
        return
    for table in ("steps", "alerts", "origins", "snapshots"):
        db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
    db.execute("DELETE FROM runs WHERE id = ?", (run,))
    # Its files may still be on disk. The horizon keeps them from being taken for news.
    db.execute(
        "INSERT INTO meta VALUES ('horizon', ?1) ON CONFLICT (key) DO UPDATE SET value = max(value, ?1)", (updated,)
    )
