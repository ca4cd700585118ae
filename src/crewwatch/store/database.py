"""Reading and writing the store. Everything here may raise sqlite3.Error."""

import os
import sqlite3
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple, Self

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import JobKey, RunKey, Step
from crewwatch.core.model.run import Run
from crewwatch.store import outbox, retention, schema, snapshots, sqlite
from crewwatch.store.records import (
    Batch,
    Original,
    RunBatch,
    StoredRoot,
    StoredRun,
    pack_json,
    pack_steps,
    unpack_alert,
    unpack_job,
    unpack_steps,
)

HOST = 0
_RUN_COLUMNS = "id, source, root, run, name, open, updated, stamp, cursor"
_IS_KEY = "source = ? AND root = ? AND run = ?"


class _StepsRow(NamedTuple):
    batch: int
    run: int
    data: bytes


class RunStep(NamedTuple):
    key: RunKey | None  # None for the host
    step: Step


class Store:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    @classmethod
    def for_writing(cls, folder: Path) -> Self:
        return cls(schema.connect_writing(folder / schema.FILE))

    @classmethod
    def for_reading(cls, folder: Path, *, alone: bool = False) -> Self | None:
        """None if the daemon has stored nothing here."""
        path = folder / schema.FILE
        if not path.exists():
            return None
        store = cls(schema.connect_reading(path, alone=alone))
        if sqlite.version_of(store._db):
            return store
        store.close()
        return None

    def close(self) -> None:
        self._db.close()

    # Reading

    def meta(self, key: str, default: Any = None) -> Any:
        value = self._value("SELECT value FROM meta WHERE key = ?", key)
        return default if value is None else value

    def roots(self) -> dict[str, StoredRoot]:
        rows = self._db.execute("SELECT path, since, found_by FROM roots")
        return {os.fsdecode(path): StoredRoot(since, found_by) for path, since, found_by in rows}

    def run(self, key: RunKey) -> StoredRun | None:
        return next(self._runs(_IS_KEY, *_key_row(key)), None)

    def original(self, source: str, identity: str) -> Original | None:
        query = "SELECT run, progress FROM origins WHERE source = ? AND identity = ?"
        for run, progress in self._db.execute(query, (source, _to_column(identity))).fetchall():
            for stored in self._runs("id = ?", run):
                return Original(stored.key, progress)
        return None

    def runs(self, since: float = 0.0, *, only_open: bool = False) -> list[StoredRun]:
        """Oldest first."""
        return list(self._runs("updated >= ? AND open >= ? ORDER BY updated, id", since, only_open))

    def steps(self, run: int, last_batch: int = 2**62, *, after_batch: int = -1) -> Iterator[Step]:
        """Read a page at a time, so that the caller may take its time without holding a transaction."""
        batch = after_batch
        query = "SELECT batch, data FROM steps WHERE run = ? AND batch > ? AND batch <= ? ORDER BY batch LIMIT 16"
        while rows := self._db.execute(query, (run, batch, last_batch)).fetchall():
            for batch, data in rows:  # noqa: B007 - the next page starts after it
                yield from unpack_steps(data)

    def latest_state(self, stored: StoredRun, key: RunKey) -> tuple[Run, Iterator[Step]]:
        """The run as of its snapshot, or else empty, and the steps that are still to be folded into it."""
        last_batch = self.meta("batch", 0)
        # A command may be reading a store of format 1, which has no snapshots.
        if sqlite.version_of(self._db) >= 2:
            query = "SELECT batch, CAST(data AS BLOB) FROM snapshots WHERE run = ?"
            for batch, data in self._db.execute(query, (stored.id,)).fetchall():
                if run := snapshots.unpack(data, key):
                    return run, self.steps(stored.id, last_batch, after_batch=batch)
        return Run(key), self.steps(stored.id, last_batch)

    def history(self, since: float) -> Iterator[RunStep]:
        """The host's steps after a time, and all steps of the runs that were live after it, in their first order."""
        keys = {run.id: run.key for run in self.runs(since) if run.cursor}
        rows = self._db.execute(
            "SELECT * FROM (SELECT batch, run, data FROM steps WHERE run = 0 AND batch >= ? UNION ALL "
            "SELECT batch, run, data FROM steps WHERE run IN (SELECT id FROM runs WHERE updated >= ?)) ORDER BY +batch",
            (self._first_host_batch(since), since),
        )
        for _, batch in groupby(starmap(_StepsRow, rows), key=lambda row: row.batch):
            steps = [
                RunStep(keys.get(row.run), step)
                for row in batch
                if row.run == HOST or row.run in keys
                for step in unpack_steps(row.data)
            ]
            yield from sorted(steps, key=lambda each: each.step.order)

    def alerts_of(self, run: int) -> list[Alert]:
        rows = self._db.execute("SELECT data FROM alerts WHERE run = ? ORDER BY rowid", (run,))
        key = next((stored.key for stored in self._runs("id = ?", run)), None)
        return [unpack_alert(data, key) for (data,) in rows]

    def alerts(self, since: float) -> list[Alert]:
        """Those that changed after a time, and all that are firing. Oldest first."""
        rows = self._db.execute("SELECT data FROM alerts WHERE at >= ? OR firing ORDER BY at, rowid", (since,))
        return [unpack_alert(data) for (data,) in rows]

    def incidents(self) -> list[Alert]:
        """The alerts that still stand for their jobs' failures. Oldest first."""
        return [
            unpack_alert(data) for (data,) in self._since_format_3("SELECT data FROM alerts WHERE incident ORDER BY at")
        ]

    def jobs(self) -> list[Job]:
        """The one that changed longest ago first."""
        return [unpack_job(data) for (data,) in self._since_format_3("SELECT data FROM jobs ORDER BY at")]

    def _since_format_3(self, query: str) -> list[Any]:
        """A command may be reading an older store, which no daemon has migrated yet."""
        return self._db.execute(query).fetchall() if sqlite.version_of(self._db) >= 3 else []

    def outbox(self, output: str) -> dict[int, Message]:
        return outbox.waiting(self._db, output)

    def outputs(self) -> list[str]:
        return outbox.outputs(self._db)

    def verify(self) -> None:
        sqlite.verify(self._db)

    def size(self) -> int:
        """Bytes in use."""
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return int(pages * self._value("PRAGMA page_size"))

    def _runs(self, where: str, *values: object) -> Iterator[StoredRun]:
        rows = self._db.execute(f"SELECT {_RUN_COLUMNS} FROM runs WHERE {where}", values).fetchall()
        for number, source, root, run, name, is_open, updated, stamp, cursor in rows:
            key = RunKey(source, os.fsdecode(root), os.fsdecode(run))
            yield StoredRun(number, key, os.fsdecode(name), bool(is_open), updated, stamp, cursor)

    def _first_host_batch(self, since: float) -> int:
        """Batches are numbered in order of time, so a binary search needs no index on the time."""

        def is_late_enough(batch: int) -> bool:
            at = self._value("SELECT at FROM steps WHERE run = 0 AND batch >= ? ORDER BY batch LIMIT 1", batch)
            return at is None or at >= since

        return bisect_left(range(self.meta("batch", 0) + 1), True, key=is_late_enough)

    def _value(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    # Writing

    def write(self, batch: Batch, wall: float) -> None:
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")
            number = self.meta("batch", 0) + 1
            for new, old in batch.moved_from.items():
                self._move(old, new)
            for key, part in batch.runs.items():
                run = self._write_run(key, part, wall) if key else HOST
                if part.steps:
                    db.execute("INSERT INTO steps VALUES (?, ?, ?, ?)", (number, run, wall, pack_steps(part.steps)))
                if part.snapshot and part.cursor:
                    db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?)", (run, number, part.snapshot))
                for name, alert in part.alerts.items():
                    db.execute(
                        "INSERT INTO alerts VALUES (?1, ?2, ?3, ?4, ?5, ?6) "
                        "ON CONFLICT (id) DO UPDATE SET at = ?3, firing = ?4, data = ?5, incident = ?6",
                        (name, run, wall, alert.firing, pack_json(alert), alert.incident is not None),
                    )
            for job_key, job in batch.jobs.items():
                self._write_job(job_key, job, wall)
            outbox.write(db, batch.outbox)
            roots = [(_to_column(path), root.since, root.found_by) for path, root in batch.roots.items()]
            db.executemany("INSERT OR REPLACE INTO roots VALUES (?, ?, ?)", roots)
            for (source, identity), original in batch.originals.items():
                db.execute(
                    f"INSERT OR REPLACE INTO origins SELECT ?, ?, id, ? FROM runs WHERE {_IS_KEY}",
                    (source, _to_column(identity), original.progress, *_key_row(original.key)),
                )
            meta = batch.meta | {"batch": number, "written_at": wall}
            db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", meta.items())

    def rescue_outbox(self, damaged: Path) -> int:
        return outbox.rescue(damaged, self._db)

    def _write_job(self, key: JobKey, job: Job | None, wall: float) -> None:
        if job is None:
            self._db.execute("DELETE FROM jobs WHERE key = ?", (pack_json(key),))
            return
        row = (pack_json(key), wall, bool(job.expected), pack_json(job))
        self._db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", row)

    def _write_run(self, key: RunKey, part: RunBatch, wall: float) -> int:
        values = (_to_column(part.name), part.open, wall, part.stamp, part.cursor)
        run: int | None = self._value(f"SELECT id FROM runs WHERE {_IS_KEY}", *_key_row(key))
        if run is None:
            insert = "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
            return self._db.execute(insert, (*_key_row(key), *values)).lastrowid or 0
        self._db.execute(
            "UPDATE runs SET name = ?, open = ?, updated = ?, stamp = ?, cursor = ? WHERE id = ?", (*values, run)
        )
        if part.fresh:
            self._db.execute("DELETE FROM snapshots WHERE run = ?", (run,))
        # The steps of a run with no cursor are left to `prune`, which deletes them a few at a time.
        if part.fresh and part.cursor is not None:
            self._db.execute("DELETE FROM steps WHERE run = ?", (run,))
        return run

    def _move(self, old: RunKey, new: RunKey) -> None:
        """File a run's facts, alerts and cursor under the place that it has moved to."""
        # Whatever is stored under the new key makes way, and is pruned.
        self._db.execute(
            f"UPDATE runs SET run = run || ' replaced ' || id, open = 0, updated = 0, cursor = NULL WHERE {_IS_KEY}",
            _key_row(new),
        )
        update = f"UPDATE runs SET source = ?, root = ?, run = ? WHERE {_IS_KEY}"
        self._db.execute(update, (*_key_row(new), *_key_row(old)))

    def prune(self, before: float, max_size: float) -> bool:
        """Delete a little of what is too old, or of the oldest while the store is too large.

        Returns whether more may need to go.
        """
        return retention.prune(self._db, before, too_large=self.size() > max_size)

    def largest_open_run(self) -> RunKey | None:
        run = self._value(
            "SELECT id FROM runs WHERE open AND cursor NOTNULL "
            "ORDER BY (SELECT sum(length(data)) FROM steps WHERE run = runs.id) DESC"
        )
        return next((stored.key for stored in self._runs("id = ?", run)), None)

    def shed(self, key: RunKey) -> None:
        """Give up an open run's facts, which `prune` then deletes. With no cursor, it is next read from its start."""
        self._db.execute(f"UPDATE runs SET cursor = NULL WHERE {_IS_KEY}", _key_row(key))


def _to_column(name: str) -> str | bytes:
    """A file's name need not be valid UTF-8, and SQLite's text must be. Such a name is stored as its bytes."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return os.fsencode(name)
    return name


def _key_row(key: RunKey) -> tuple[str, str | bytes, str | bytes]:
    return key.source, _to_column(key.root), _to_column(key.run)
