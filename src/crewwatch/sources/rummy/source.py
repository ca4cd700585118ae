"""Finding rummy's databases, and the runs in them that need reading."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from sqlite3 import Connection
from typing import NamedTuple

from msgspec import Struct, field

from crewwatch.core.model.constants import LONG_DEAD, NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.procs.claims import ProcessTraits
from crewwatch.sources.base import EvidenceRequest, Excerpts, Listed, Memory, Reader, RunOrigin, Source
from crewwatch.sources.digest import Digest, DigestRequest
from crewwatch.sources.io import sqlite
from crewwatch.sources.io.files import RefusedError, homes, real_paths, why
from crewwatch.sources.io.links import LinkedFolders
from crewwatch.sources.io.schedule import Pace
from crewwatch.sources.io.sqlite import BackgroundRead, UnreadableError
from crewwatch.sources.io.sweep import FileChange, FileLook, Layout, Sweeper
from crewwatch.sources.rummy import layout, tables
from crewwatch.sources.rummy.evidence import read_evidence
from crewwatch.sources.rummy.tables import NO_RUN, run_stamp
from crewwatch.system import fs
from crewwatch.system.watching import NoWatcher, Watcher

_READS_AT_ONCE = 5
_ROOTS_EVERY = 0.9
# A task's database may be copied out a moment after its verdict. Looks are a second apart, and this wait ends
# between two of them, so a look that comes a little early does not add another second.
_COPY_WAIT = 1.5
_LONGEST_RETRY = 300.0
_ENDED_KEPT = 10_000


def _look(database: str) -> FileLook:
    reward = layout.reward_file(database)
    stamps = (*sqlite.stamps(database), sqlite.stamp(reward) if reward else None)
    return FileLook(stamps, max((stamp.written_at for stamp in stamps if stamp), default=0.0))


class _Dated(NamedTuple):
    run: tables.RunRow
    written_at: float | None


class _Database(Struct):
    path: str
    appeared: bool  # while we watched, so all of its runs are news
    certain: bool  # it is meant to be rummy's, so it is reported if it is not
    stamp: object = None
    written_at: float = 0.0
    runs: dict[str, str] = field(default_factory=dict)  # each run's stamp
    rows: dict[str, tables.RunRow] = field(default_factory=dict)
    problem: str = ""
    changed_t: float = 0.0
    retry_t: float = 0.0


class Rummy(Source):
    name = "rummy"
    # /proc/locks names the writer, as the daemon sees it.
    processes = ProcessTraits(names_own_pids=False)

    def __init__(self, memory: Memory, _watcher: Watcher) -> None:
        self._memory = memory
        self._links = LinkedFolders(layout.DatabaseLayout())
        self._refused: dict[str, str] = {}  # databases behind a link that must not be read, and why
        swept = Layout(
            inside=self._links.inside,
            look=lambda database: _look(self._checked(database)),
            folder_pace=Pace(every=1.0, newest=20),
            file_pace=Pace(every=0.55, newest=20, hot_for=3600.0),
        )
        # A root may be a whole project, where file events would wake the daemon for every edit.
        self._sweeper = Sweeper(swept, NoWatcher())
        self._patterns: Sequence[str] = ()
        self._roots: list[str] = []
        self._roots_t = NEVER
        self._databases: dict[str, _Database] = {}
        self._to_read: dict[str, None] = {}
        self._reading: dict[str, BackgroundRead[list[_Dated]]] = {}
        self._ended: OrderedDict[tuple[str, ...], str] = OrderedDict()  # where each ended run was first seen

    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        self._patterns = [*roots, *_usual_places()] if discover else roots
        self._roots_t = NEVER
        self._sweeper.begin_again()

    @property
    def busy(self) -> bool:
        return self._sweeper.busy or bool(self._to_read or self._reading)

    def scan(self, now: Now) -> list[RunKey]:
        if now.t - self._roots_t >= _ROOTS_EVERY:
            self._roots_t = now.t
            self._find_roots()
            self._follow_roots()
        for change in self._sweeper.scan(now):
            self._note(change, now)
        if self._links.changed:
            self._follow_roots()
        self._begin_reads()
        return list(self._finish_reads(now))

    def open(self, key: RunKey, cursor: bytes | None) -> Reader:
        # Every host and command looks for runs, but few have one to read.
        from crewwatch.sources.rummy.reader import RummyReader

        return RummyReader(key, cursor, self.since(key))

    def since(self, key: RunKey) -> float:
        return self._since(key.root)

    def identity(self, key: RunKey) -> str:
        """The tasks of a benchmark all have a first run, and many begin in the same second."""
        task = os.path.basename(layout.task_folder(key.root) or "")
        return f"{task}/{key.run}"

    def origin(self, key: RunKey) -> RunOrigin | None:
        """Two servers may each begin a run of one name and model in the same second, so this is not unique."""
        database = self._databases.get(key.root)
        run = database.rows.get(key.run) if database and fs.lexists(key.root) else None
        if run is None:
            return None
        has_ended = run.status not in tables.ACTIVE
        progress = run.steps + 0.5 if has_ended else run.steps
        return RunOrigin(f"/{run.alias}/{run.model}", progress, is_unique=False, has_ended=has_ended)

    def other_names(self, key: RunKey) -> list[str]:
        return layout.task_names(key.root)

    def problems(self) -> dict[str, str]:
        return (
            self._links.problems
            | self._refused
            | {
                path: database.problem
                for path, database in self._databases.items()
                if database.problem and self._is_recent(database) and layout.reward(path) is None and fs.lexists(path)
            }
        )

    def listing(self) -> Iterator[Listed]:
        roots = self._find_roots()
        files = list(filter(fs.isfile, roots))
        walked = self._links.walk([root for root in roots if root not in files], {})
        for path in dict.fromkeys([*files, *(path for _, path in walked)]):
            try:
                for run, at in sqlite.read(self._checked(path), _dated_runs):
                    yield Listed(RunKey(self.name, path, run.key), run.alias, at or 0.0)
            except (UnreadableError, RefusedError) as error:
                if path in files or layout.is_named(path):
                    reason = why(error) if isinstance(error, RefusedError) else str(error)
                    yield Listed(RunKey(self.name, path, NO_RUN), path, 0.0, reason)
        for link, reason in self._links.problems.items():
            yield Listed(RunKey(self.name, link, NO_RUN), link, 0.0, reason)

    def evidence(self, request: EvidenceRequest) -> Excerpts:
        return read_evidence(request)

    def digest(self, request: DigestRequest) -> Digest | None:
        # Every command that looks for runs imports this module, and only one needs that.
        from crewwatch.sources.rummy.digest import read_digest

        return read_digest(request)

    def goal(self, key: RunKey) -> str | None:
        try:
            return sqlite.read(key.root, partial(tables.prompt, run=tables.id_in(key.run)))
        except (UnreadableError, ValueError):
            return None

    def _since(self, database: str) -> float:
        """When its root was first watched, however late the database itself was found."""
        named = self._links.agents_path(database)
        roots = (root for root in self._roots if f"{named}/".startswith(f"{root}/"))
        return min(map(self._memory.since, roots), default=None) or self._memory.since(database)

    def _find_roots(self) -> list[str]:
        # Every source is given every root, and a file of JSON is another agent's transcript.
        self._roots = [root for root in real_paths(self._patterns) if not root.endswith((".jsonl", ".json"))]
        for root in self._roots:
            self._memory.since(root)  # watching begins now, even if the first run comes much later
        return self._roots

    def _follow_roots(self) -> None:
        files = set(filter(_is_database, self._roots))
        self._links.follow([root for root in self._roots if root not in files])
        self._sweeper.set_roots(self._links.tops, files)

    def _checked(self, database: str) -> str:
        """Raises RefusedError for another user's database behind a link. A task's database need not exist yet."""
        with contextlib.suppress(FileNotFoundError):
            self._links.checked_path(database)
        return database

    def _note(self, change: FileChange, now: Now) -> None:
        path = change.path
        self._refused.pop(path, None)
        if change.problem:
            self._refused[path] = change.problem
        if change.gone:
            self._databases.pop(path, None)
            self._to_read.pop(path, None)
        if change.seen is None:
            return
        if path not in self._databases:
            self._databases[path] = _Database(path, change.appeared, path == change.root or layout.is_named(path))
        database = self._databases[path]
        if change.seen.stamp != database.stamp:
            database.stamp = change.seen.stamp
            database.written_at = change.seen.written_at
            database.changed_t = now.t
        elif now.t < database.retry_t:
            self._sweeper.report_again(path)
            return
        self._to_read[path] = None

    def _is_recent(self, database: _Database) -> bool:
        return database.appeared or database.written_at >= self._since(database.path) - LONG_DEAD

    def _begin_reads(self) -> None:
        waiting = (path for path in self._to_read if path not in self._reading)
        for path in list(islice(waiting, _READS_AT_ONCE - len(self._reading))):
            del self._to_read[path]
            database = self._databases[path]
            # In a server's database, only the rows' times tell old runs from new.
            needs_dates = not (database.appeared or database.runs) and database.written_at >= self._since(path)
            self._reading[path] = BackgroundRead(path, partial(_fetch_runs, needs_dates=needs_dates))

    def _finish_reads(self, now: Now) -> Iterator[RunKey]:
        for path, read in list(self._reading.items()):
            if read.is_ready():
                del self._reading[path]
                if database := self._databases.get(path):
                    yield from (RunKey(self.name, path, run) for run in self._due_runs(database, read, now))

    def _due_runs(self, database: _Database, read: BackgroundRead[list[_Dated]], now: Now) -> list[str]:
        """The ids of the runs that need a reader."""
        try:
            found = read.result()
        except UnreadableError as error:
            return self._unreadable(database, str(error), now) if database.certain else []
        database.problem = ""
        database.rows = {run.key: run for run, _ in found}
        since = self._since(database.path)
        reward = layout.reward(database.path)
        all_are_news = database.appeared or bool(database.runs)
        due = []
        for run, written_at in found:
            stamp = run_stamp(run, reward)
            if stamp == database.runs.get(run.key):
                continue
            database.runs[run.key] = stamp
            if self._is_copy(database, run, stamp):
                continue
            # Rows count whole seconds. With no time of its own, a run is as recent as its database.
            is_recent = database.written_at >= since and (written_at is None or written_at + 1 >= since)
            is_news = run.status in tables.ACTIVE or all_are_news or is_recent
            if is_news and stamp != self._memory.stamp(RunKey(self.name, database.path, run.key)):
                due.append(run.key)
        return due

    def _is_copy(self, database: _Database, run: tables.RunRow, stamp: str) -> bool:
        """Whether an ended run was seen before its database was backed up or its sweep renamed."""
        if run.status in tables.ACTIVE:
            return False
        folder = layout.task_folder(database.path)
        identity = (os.path.basename(folder) if folder else os.path.dirname(database.path), run.alias, run.key, stamp)
        first_path = self._ended.setdefault(identity, database.path)
        if len(self._ended) > _ENDED_KEPT:
            self._ended.popitem(last=False)
        return first_path != database.path and database.appeared

    def _unreadable(self, database: _Database, problem: str, now: Now) -> list[str]:
        unchanged = now.t - database.changed_t
        database.problem = problem
        database.retry_t = now.t + min(unchanged / 4, _LONGEST_RETRY)
        # A lock or a permission can change without the files changing.
        self._sweeper.report_again(database.path)
        if unchanged < _COPY_WAIT or NO_RUN in database.runs:
            return []
        has_verdict = layout.reward(database.path) is not None
        if has_verdict or not self._is_recent(database):
            database.runs[NO_RUN] = ""
            import structlog  # importing it would add a third to the memory of `report`, which never gets here

            structlog.get_logger().warning("database_unreadable", path=database.path, reason=problem)
        known = self._memory.stamp(RunKey(self.name, database.path, NO_RUN))
        return [NO_RUN] if has_verdict and self._is_recent(database) and not known else []


def _usual_places() -> list[str]:
    places = [f"{home}/.rummy" for home in homes()]
    home = os.environ.get("RUMMY_HOME")
    if home:
        places.append(home)
    if named := os.environ.get("RUMMY_DB_PATH"):
        places.append(os.path.join(home or places[0], named))
    return places


def _is_database(root: str) -> bool:
    """A root on a mount that does not answer must keep its kind, or its runs would be news when it returns."""
    return fs.isfile(root) or (root.endswith(".db") and not fs.isdir(root) and fs.can_hang(root))


def _fetch_runs(db: Connection, *, needs_dates: bool) -> list[_Dated]:
    runs = tables.runs(db)
    if not needs_dates or len(runs) == 1:
        return [_Dated(run, None) for run in runs]
    return _dated_runs(db)


def _dated_runs(db: Connection) -> list[_Dated]:
    return [_Dated(run, tables.history(db, run, chars=0).written_at or 0.0) for run in tables.runs(db)]
