"""The runs that are being followed: opening, reading and closing them, a little in each pass."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

import structlog

from crewwatch.core.engine import PLAIN_WORK, Engine
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage
from crewwatch.daemon.copies import Copies, RelationKind
from crewwatch.daemon.guard import DamagedCursorError, GuardedReader, GuardedSource
from crewwatch.daemon.recorder import LATER, SOON, Past, Recorder
from crewwatch.daemon.steps import Steps
from crewwatch.sources.repositories import repository_of
from crewwatch.system.users import owner_of

# Bytes from one run in one pass: about 20 ms of work.
BUDGET = 256 * 1024
MAX_OPEN_RUNS = 1000
_OPENS_PER_PASS = 10
_TICKS_PER_BUSY_SWEEP = 3
_TICKS_PER_IDLE_SWEEP = 120
_EVICTIONS_PER_TICK = 100
# A finished run may stay open for a blind spot or a leftover process. After this long without a change its
# alerts have been raised, and it gives way to a run that is waiting.
_GIVES_WAY_AFTER = 10.0
# With only a blind spot to keep it, a finished run is closed after this long in any case.
_BLIND_SPOT_KEPT = 600.0
log = structlog.get_logger()


class OpenRuns:
    def __init__(
        self,
        sources: Mapping[str, GuardedSource],
        engine: Engine,
        recorder: Recorder,
        steps: Steps,
        on_release: Callable[[RunKey], None],
        slept: float,
    ) -> None:
        self.readers: dict[RunKey, GuardedReader] = {}
        self.skipped_lines = 0
        self._sources = sources
        self._engine = engine
        self._recorder = recorder
        self._steps = steps
        self._slept = slept  # how long the host slept while no daemon ran
        self._on_release = on_release
        self._copies = Copies(sources, recorder)
        self._waiting = dict.fromkeys(key for key in recorder.open_runs() if key.source in sources)
        self._recalling: dict[RunKey, Iterator[Past | None]] = {}
        self._unidentified: set[RunKey] = set()  # open runs that may yet turn out to be copies
        self._sweeps = 0
        self._catching_up: deque[RunKey] = deque()
        self._behind_since: dict[RunKey, float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._catching_up) or (bool(self._waiting) and not self.overflowing)

    @property
    def overflowing(self) -> bool:
        return bool(self._waiting) and len(self.readers) >= MAX_OPEN_RUNS

    @property
    def recalling(self) -> bool:
        """Whether stored steps are being read, which must not be pruned meanwhile."""
        return bool(self._recalling)

    def lag(self, now: Now) -> float:
        """The longest that a run has been catching up."""
        return now.t - min(self._behind_since.values(), default=now.t)

    # Opening

    def want(self, keys: Iterable[RunKey]) -> None:
        self._waiting.update((key, None) for key in keys if key not in self.readers)

    def reconsider_copies(self) -> None:
        self.want(self._copies.no_longer_copies(self.readers.keys() | self._waiting.keys()))

    def open_some(self, now: Now) -> None:
        room = max(0, MAX_OPEN_RUNS - len(self.readers))
        # With many runs open on a loaded host, every pass is a long tick. Opening must keep pace with that.
        share = max(_OPENS_PER_PASS, len(self.readers) // 5)
        for key in list(islice(self._waiting, min(share, room))):
            if key in self._waiting:
                del self._waiting[key]
                if key in self._recalling or self._is_to_be_followed(key):
                    self._open(key, now)

    def reopen(self, key: RunKey) -> None:
        """Take a run up again from its cursor, as a restart would."""
        self._put_down(key)
        self._waiting[key] = None

    def _is_to_be_followed(self, key: RunKey) -> bool:
        relation = self._copies.relate(key)
        if relation.kind is RelationKind.UNKNOWN:
            self._unidentified.add(key)
        elif relation.kind is RelationKind.COPY:
            self._recorder.give_up(key)
            return False
        elif relation.kind is RelationKind.SUCCESSOR and relation.original:
            self._move(relation.original, key)
        return True

    def _move(self, old: RunKey, new: RunKey) -> None:
        log.info("run_moved", run=new.run, root=new.root, old_root=old.root)
        if old in self.readers:
            self._put_down(old)
        self._waiting.pop(old, None)
        self._recalling.pop(old, None)
        self._recorder.move(old, new)
        self._copies.succeed(new)

    def _open(self, key: RunKey, now: Now) -> None:
        """A run with a long past takes many passes, and goes to the back of the line after each."""
        recalling = self._recalling.pop(key, None) or self._recorder.recall(key)
        past = next(recalling)
        if past is None:
            self._recalling[key] = recalling
            self._waiting[key] = None
            return
        source = self._sources[key.source]
        try:
            self.readers[key] = source.open(key, past.cursor)
        except DamagedCursorError:
            log.warning("cursor_damaged", run=key.run, action="reading the run from its start")
            past = self._recorder.from_start(key, past.alerts)
            self.readers[key] = source.open(key, None)
        self._engine.admit(past.run, past.alerts, now)
        self._behind_since[key] = now.t
        part = self._recorder.part(key)
        part.open = True
        part.stamp = None
        opened = f.Opened(source.since(key), self._recorder.watched.started_at, self._slept, owner_of(key.root))
        self._steps.take(key, [opened], now, SOON)

    # Reading

    def sweep(self) -> None:
        """A sweep finds what no file event has told of, so a run whose events are arriving needs it less often.

        An idle run's source tells its reader of changes, so it is seldom swept.
        """
        self._sweeps += 1
        for key, reader in self.readers.items():
            if key in self._engine.resting:
                is_due = self._sweeps % _TICKS_PER_IDLE_SWEEP == 0
            else:
                is_due = self._sweeps % _TICKS_PER_BUSY_SWEEP == 0 or not reader.dirty
            if is_due:
                reader.sweep()

    def read(self, now: Now, exits: Mapping[RunKey, list[f.Fact]]) -> None:
        """Read every run that has news, but only one of those that are catching up.

        The end of a process is judged together with the last lines that it wrote.
        """
        its_turn = self._catching_up.popleft() if self._catching_up else None
        must_wait = set(self._catching_up)
        for key, reader in list(self.readers.items()):
            if key in exits:
                reader.sweep()
            if key == its_turn or (key not in must_wait and reader.dirty):
                self._read_run(key, reader, exits.get(key, []), now)
            elif key in exits:
                self._steps.take(key, exits[key], now, SOON)

    def _read_run(self, key: RunKey, reader: GuardedReader, exits: list[f.Fact], now: Now) -> None:
        run = self._engine.runs[key]
        facts = exits + reader.read(now, BUDGET)
        if key in self._unidentified and not _is_plain_work(facts) and self._turns_out_to_be_a_copy(key):
            self._steps.take(key, [f.Closed()], now, SOON)
            self.reopen(key)
            self._recorder.give_up(key)
            return
        if reader.behind:
            self._catching_up.append(key)
            self._behind_since.setdefault(key, now.t)
        else:
            self._behind_since.pop(key, None)
        if reader.behind != run.reading.behind:
            facts.append(f.Behind(reader.behind))
        if facts:
            self._take(run, facts + _repository_news(run, facts), now)
        items = self._sources[key.source].take_items(key)
        if facts or items:
            self._steps.ledger.record(run, items)

    def _turns_out_to_be_a_copy(self, key: RunKey) -> bool:
        """A copy may be opened while it is being made, before the file that identifies it has arrived."""
        kind = self._copies.relate(key).kind
        if kind is not RelationKind.UNKNOWN:
            self._unidentified.remove(key)
        return kind in {RelationKind.COPY, RelationKind.SUCCESSOR}

    def _take(self, run: Run, facts: list[f.Fact], now: Now) -> None:
        skipped_before = run.reading.skipped
        # What a crash loses of plain work is read again from the files.
        self._steps.take(run.key, facts, now, LATER if _is_plain_work(facts) else SOON)
        if run.reading.skipped > skipped_before:
            self.skipped_lines += run.reading.skipped - skipped_before
            if not skipped_before:
                log.warning("lines_skipped", run=run.name, reason="malformed or too long; `status` counts them")

    def save_cursors(self) -> None:
        """Put in the batch where each of its runs has been read to."""
        for key in self._recorder.batch.runs:
            if key in self.readers:
                self._save_cursor(key)

    def _save_cursor(self, key: RunKey) -> None:
        part = self._recorder.part(key)
        part.name = self._engine.runs[key].name
        part.cursor = self.readers[key].cursor()
        self._recorder.offer_snapshot(self._engine.runs[key])

    # Closing

    def close_finished(self, now: Now) -> None:
        """Close the runs of which nothing more is expected, and make room for those that wait."""
        resting = self._engine.resting
        finished = [key for key, run in self._engine.runs.items() if key not in resting and self._is_finished(run, now)]
        for key in finished:
            self._close(key, now)
        if self.overflowing:
            yielding = [run for run in self._engine.runs.values() if _gives_way(run, now)]
            yielding.sort(key=lambda run: (bool(run.processes.owners), run.changes.anything_t))
            for run in yielding[: min(len(self._waiting), _EVICTIONS_PER_TICK)]:
                self._close(run.key, now)

    def _is_finished(self, run: Run, now: Now) -> bool:
        if self._engine.finished(run.key, now):
            return True
        is_long_over = run.over and now.t - run.changes.anything_t > _BLIND_SPOT_KEPT
        return is_long_over and _gives_way(run, now) and not any(run.processes.owners.values())

    def _close(self, key: RunKey, now: Now) -> None:
        self._steps.take(key, [f.Closed()], now, SOON)
        self._copies.note_progress(key)
        part = self._recorder.part(key)
        part.open = False
        part.stamp = self.readers[key].stamp()
        self._put_down(key)

    def _put_down(self, key: RunKey) -> None:
        self._save_cursor(key)
        self.readers.pop(key).close()
        run, _ = self._engine.release(key)
        self._steps.ledger.record(run, is_leaving=True)
        self._unidentified.discard(key)
        self._behind_since.pop(key, None)
        if key in self._catching_up:
            self._catching_up.remove(key)
        self._on_release(key)


def _is_plain_work(facts: list[f.Fact]) -> bool:
    return PLAIN_WORK.issuperset(map(type, facts))


def _repository_news(run: Run, facts: list[f.Fact]) -> list[f.Fact]:
    """It is looked at with each new status. A worktree may be gone by the last one, and the run then keeps it."""
    status = next((fact for fact in reversed(facts) if type(fact) is f.RunStatus), None)
    if status is None:
        return []
    found = repository_of(run.key, status.folder, with_commit=not status.attended)
    return [found] if found and found != f.InRepository(run.repository, run.commit) else []


def _gives_way(run: Run, now: Now) -> bool:
    """Whether a run shows no sign of being live."""
    if run.reading.behind or now.t - run.changes.anything_t < _GIVES_WAY_AFTER:
        return False
    if run.stage is Stage.UNKNOWN:
        return not run.processes.owners and not run.active
    return run.over and not run.blocked_on_person
