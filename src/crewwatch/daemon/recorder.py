"""Writing the store in batches, and carrying on from memory when it cannot be written."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import structlog

from crewwatch.config.model import StoreLimits
from crewwatch.core.alerting.alert import Alert, AlertChange
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.notices import NOTICES
from crewwatch.core.engine import refold
from crewwatch.core.jobs.state import Job, Jobs, run_id
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Fact, Now, RunKey, Step
from crewwatch.core.model.run import Run
from crewwatch.daemon.snapshot_timing import SnapshotTiming
from crewwatch.daemon.watched import WatchedRoots
from crewwatch.store import schema, snapshots
from crewwatch.store.checkpoint import Checkpointer
from crewwatch.store.database import HOST, Store
from crewwatch.store.records import Batch, Original, RunBatch, StoredRoot, StoredRun
from crewwatch.store.sqlite import is_corruption, set_aside

T = TypeVar("T")

# How long a batch may wait: news, plain work and samples, and steps in which nothing happened.
SOON = 1.0
LATER = 10.0
IDLE = 60.0
_RETRY = 2.0
_PRUNE_EVERY = 60.0
# An alert waits this long for a checkpoint to end. After that it is announced first and stored later.
_CHECKPOINT_WAIT = 0.025
_LONGEST_CHECKPOINT = 30.0
_WAL_ROOM = 800_000
_MAX_BATCH_FACTS = 4000
_FACTS_PER_PIECE = 2000
_MAX_UNSAVED_FACTS = 200_000
_CORRUPTION_SHOWN = 600.0
log = structlog.get_logger()


class Past(NamedTuple):
    """What is stored of a run. With no cursor its state is empty, and it is read from its start."""

    run: Run
    alerts: list[Alert]
    cursor: bytes | None


class Recorder:
    def __init__(
        self, folder: Path, limits: StoreLimits, wall: float, checkpointer: Checkpointer | None = None
    ) -> None:
        """Raises UsageError for a store of a newer version."""
        self.limits = limits
        self.batch = Batch()
        self.due_t = float("inf")
        self.problem = ""  # why the store cannot be written
        self.replaced = False  # a corrupt store was set aside, so what is in memory needs saving again
        self._folder = folder
        self._store: Store | None = None
        self._checkpointer = checkpointer or Checkpointer(folder)
        self._order = self._facts = 0
        self._retry_t = self._prune_t = 0.0
        self._unrecorded: set[RunKey] = set()
        self._snapshots = SnapshotTiming()
        self._corruption = ""
        self._corruption_shown_until_t = NEVER
        self._now = Now(wall, wall)
        self._writable = False
        self._held_up_t: float | None = None
        self._last_written = wall
        self._connect()
        self.watched = WatchedRoots(
            self._ask(Store.roots, {}),
            horizon=self.meta("horizon", 0.0),
            last_written_at=self.meta("written_at", self._last_written),
            wall=wall,
            save=self._save_root,
        )
        self.replaced = False  # nothing is in memory yet

    # Reading

    @property
    def folder(self) -> Path:
        return self._folder

    def meta(self, key: str, default: T) -> T:
        return self._ask(lambda store: store.meta(key, default), default)

    def since(self, root: str) -> float:
        return self.watched.since(root, self._now)

    def roots(self, source: str) -> list[str]:
        return self.watched.found_by(source)

    def remember(self, source: str, root: str) -> None:
        self.watched.remember(source, root, self._now)

    def stamp(self, key: RunKey) -> str | None:
        if key in self.batch.runs:
            return self.batch.runs[key].stamp
        stored = self._stored(key)
        return stored.stamp if stored else None

    def original(self, source: str, identity: str) -> Original | None:
        unsaved = self.batch.originals.get((source, identity))
        return unsaved or self._ask(lambda store: store.original(source, identity), None)

    def _stored(self, key: RunKey) -> StoredRun | None:
        """What the store holds of a run, allowing for moves that have not been written yet."""
        moves = self.batch.moved_from
        if key not in moves and key in moves.values():
            return None
        return self._ask(lambda store: store.run(moves.get(key, key)), None)

    def open_runs(self) -> list[RunKey]:
        return self._ask(lambda store: [run.key for run in store.runs(only_open=True)], [])

    def host_alerts(self) -> list[Alert]:
        """Those that the engine raised. Delivery keeps track of its own."""
        alerts = self._ask(lambda store: store.alerts_of(HOST), list[Alert]())
        return [alert for alert in alerts if alert.message.rule not in NOTICES]

    def incidents(self) -> list[Alert]:
        return self._ask(Store.incidents, [])

    def jobs(self) -> list[Job]:
        """Only a run that is open can still be running."""
        still_open = set(map(run_id, self.open_runs()))
        jobs = self._ask(Store.jobs, list[Job]())
        for job in jobs:
            job.running = {name: began for name, began in job.running.items() if name in still_open}
        return jobs

    def outboxes(self) -> dict[str, dict[int, Message]]:
        """The messages that wait, by output."""

        def read(store: Store) -> dict[str, dict[int, Message]]:
            return {output: store.outbox(output) for output in store.outputs()}

        # If reading them shows that the store is corrupt, those that could be rescued are in the new one.
        return self._ask(read, {}) or self._ask(read, {})

    def recall(self, key: RunKey) -> Iterator[Past | None]:
        """Refold a run and prepare to record more of it. Yields None between pieces, and last its past."""
        unsaved = self.batch.runs.get(key)
        store = self._store
        stored = self._stored(key)
        alerts = self._ask(lambda store: store.alerts_of(stored.id), list[Alert]()) if stored else []
        cursor = stored.cursor if stored else None
        if unsaved:
            alerts += unsaved.alerts.values()
            cursor = unsaved.cursor
        if key in self._unrecorded:
            cursor = None
        run = Run(key)
        steps: Iterable[Step] = unsaved.steps if unsaved else ()
        folded = 0
        try:
            if store and stored and cursor and not (unsaved and unsaved.fresh):
                run, stored_steps = store.latest_state(stored, key)
                steps = chain(stored_steps, steps)
            for step in steps if cursor else ():
                refold(run, [step])
                self._snapshots.count(key, len(step.facts))
                folded += len(step.facts)
                if folded > _FACTS_PER_PIECE:
                    folded = 0
                    yield None
        except sqlite3.Error as error:
            if store is self._store:
                self._failed(error)
            cursor = None
        self._unrecorded.discard(key)
        yield Past(run, alerts, cursor) if cursor else self.from_start(key, alerts)

    def from_start(self, key: RunKey, alerts: list[Alert]) -> Past:
        """Prepare to record a run from its start."""
        part = self.part(key)
        part.steps = []
        part.fresh = True
        return Past(Run(key), alerts, None)

    # Writing

    def advance(self, now: Now) -> None:
        self._now = now

    def follow_clock_back(self) -> bool:
        """Returns whether the clock has been set back past times that are stored."""
        went_back = self.watched.follow_clock_back(self._now)
        if went_back:
            self.batch.meta["horizon"] = self.watched.horizon
        return went_back

    def set_original(self, identity: str, original: Original) -> None:
        self.batch.originals[original.key.source, identity] = original
        self.within(LATER)

    def move(self, old: RunKey, new: RunKey) -> None:
        """From now on, all that is known of a run goes by its new key."""
        batch = self.batch
        batch.runs.pop(new, None)
        if old in batch.runs:
            batch.runs[new] = batch.runs.pop(old)
        stored_as = batch.moved_from.pop(old, old)
        if stored_as != new:
            batch.moved_from[new] = stored_as
        if old in self._unrecorded:
            self._unrecorded.remove(old)
            self._unrecorded.add(new)

    def give_up(self, key: RunKey) -> None:
        """Drop what has been recorded of a run that is open, since it has turned out to be a copy."""
        stored = self._stored(key)
        if key in self.batch.runs or (stored and stored.open):
            self.batch.runs[key] = RunBatch(alerts=self.part(key).alerts, open=False)
            self.within(SOON)

    def part(self, key: RunKey | None) -> RunBatch:
        return self.batch.runs.get(key) or self.batch.runs.setdefault(key, RunBatch())

    def note(self, key: RunKey | None, facts: Sequence[Fact], changes: list[AlertChange], wait: float) -> None:
        """Add a step and its outcome to the batch, to be written within `wait` seconds."""
        part = self.part(key)
        if key not in self._unrecorded:
            self._order += 1
            self._facts += len(facts)
            part.steps.append(Step(self._order, self._now, list(facts)))
            part.snapshot = None
            if key:
                self._snapshots.count(key, len(facts))
        for alert, _ in changes:
            # Another run's step may change an incident, and only its latest state must be written.
            self.batch.alert_parts.setdefault(alert.message.id, part).alerts[alert.message.id] = alert
        self.within(0.0 if changes or self._facts > _MAX_BATCH_FACTS else wait)

    def note_jobs(self, jobs: Jobs) -> None:
        """Add the jobs that have changed to the batch. Each is encoded once, when the batch is written."""
        if jobs.changed:
            self.batch.jobs.update((key, jobs.by_key.get(key)) for key in jobs.changed)
            jobs.changed.clear()
            self.within(SOON)

    def offer_snapshot(self, run: Run) -> None:
        """Call just before a run's batch is written, and when the run closes."""
        if self._snapshots.take_if_due(run, self._now.t):
            self.part(run.key).snapshot = snapshots.pack(run)

    def within(self, seconds: float) -> None:
        self.due_t = min(self.due_t, self._now.t + seconds)

    def flush(self, *, last_chance: bool = False) -> None:
        """Write the batch. If that fails it is kept, and tried again shortly."""
        now = self._now
        if now.t < self._retry_t and not last_chance:
            return
        for key in self._unrecorded & self.batch.runs.keys():
            part = self.batch.runs[key]
            part.steps = []
            part.cursor = None
            part.fresh = True
        self.batch.meta["t"] = now.t
        if not self._writable:
            self._connect()
        free = self._wait_for_checkpoint(last_chance=last_chance)
        written = free and self._writable and self._ask(self._write, False)
        self._checkpointer.start_if_due()
        if written:
            for closed in [key for key, part in self.batch.runs.items() if key and not part.open]:
                self._unrecorded.discard(closed)
                self._snapshots.forget(closed)
            self.batch = Batch()
            self.due_t = float("inf")
            self._facts = self._order = 0
            self.problem = ""
            return
        if free:
            self.due_t = self._retry_t = now.t + _RETRY
        if self._facts > _MAX_UNSAVED_FACTS:
            # Alerts are kept. These runs' facts are not, so a restart reads their files again.
            self._unrecorded.update(filter(None, self.batch.runs))
            self.part(None).steps = []
            self._facts = 0

    def prune(self) -> bool:
        """Keep the store within its limits, a little at a time. Returns whether there is more to do."""
        if self._now.t < self._prune_t or not self._writable or not self._checkpointer.done(_CHECKPOINT_WAIT):
            return False
        more = self._ask(self._prune, False)
        self._checkpointer.start_if_due()
        self._prune_t = self._now.t + (0.0 if more else _PRUNE_EVERY)
        return more

    def trouble(self) -> str:
        """What the user should be told about the store."""
        if not self.problem and self._now.t < self._corruption_shown_until_t:
            return self._corruption
        return self.problem

    def close(self) -> None:
        self._checkpointer.done(None)
        if self._store:
            with contextlib.suppress(sqlite3.Error):
                self._store.close()
        self._store = None
        self._writable = False

    @property
    def _max_size(self) -> float:
        return self.limits.max_size - min(_WAL_ROOM, self.limits.max_size / 2)

    def _wait_for_checkpoint(self, *, last_chance: bool) -> bool:
        """Whether the store is free to be written. Only messages, and the daemon's exit, are worth a wait."""
        patience = _CHECKPOINT_WAIT if self.batch.outbox.queued else 0.0
        if self._checkpointer.done(None if last_chance else patience):
            self._held_up_t = None
            return True
        self._held_up_t = self._held_up_t or self._now.t
        if self._now.t - self._held_up_t > _LONGEST_CHECKPOINT:
            self.problem = "its store's disk does not answer, so it works from memory"
        return False

    def _write(self, store: Store) -> bool:
        store.write(self.batch, self._now.wall)
        if store.size() > self._max_size:
            self._prune_t = 0.0
        return True

    def _prune(self, store: Store) -> bool:
        more = store.prune(self._now.wall - self.limits.max_age, self._max_size)
        self.watched.horizon = store.meta("horizon", 0.0)
        if not more and store.size() > self._max_size and (key := store.largest_open_run()):
            log.warning("run_too_large_to_store", run=key.run, fix="raise store.max_size")
            self._unrecorded.add(key)
            store.shed(key)
            return True
        return more

    def _save_root(self, path: str, root: StoredRoot) -> None:
        self.batch.roots[path] = root
        self.within(0.0)

    # Failures

    def _ask(self, question: Callable[[Store], T], fallback: T) -> T:
        if self._store is None:
            return fallback
        try:
            return question(self._store)
        except sqlite3.Error as error:
            self._failed(error)
            return fallback

    def _connect(self) -> None:
        try:
            store = Store.for_writing(self._folder)
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            # On a full disk it can still be read, and its outbox and runs must not be forgotten.
            with contextlib.suppress(sqlite3.Error, OSError):
                self._store = self._store or Store.for_reading(self._folder, alone=True)
        else:
            self.close()
            self._store = store
            self._writable = True

    def _failed(self, error: Exception) -> None:
        if is_corruption(error):
            self._set_aside(error)
            return
        problem = f"its store cannot be written ({error}), so it works from memory"
        if not self.problem:
            log.error("store_failed", path=str(self._folder / schema.FILE), reason=str(error))
        self.problem = problem

    def _set_aside(self, error: Exception) -> None:
        path = self._folder / schema.FILE
        try:
            self._last_written = path.stat().st_mtime
            aside = set_aside(path, self._now.wall)
        except OSError as failure:
            self._failed(failure)
            return
        self._corruption = f"its store was corrupt, and was set aside as {aside}"
        self._corruption_shown_until_t = self._now.t + _CORRUPTION_SHOWN
        self.close()
        self._connect()
        rescued = self._store.rescue_outbox(aside) if self._store else 0
        log.error("store_corrupt", reason=str(error), moved_to=str(aside), messages_rescued=rescued)
        self.replaced = True

    def start_over(self, open_runs: Iterable[RunKey]) -> None:
        """After a store was replaced: the open runs' earlier facts are gone, so later ones are no use."""
        self.replaced = False
        self._unrecorded.update(open_runs)
        self.watched.start_over(self._now)
        self.within(0.0)
