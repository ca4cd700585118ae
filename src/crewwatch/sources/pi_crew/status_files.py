"""Reading the JSON files of one run, each only when it has changed."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAX_TASKS
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.sources.io.files import read_whole, stamp_of
from crewwatch.sources.pi_crew import documents
from crewwatch.sources.pi_crew.cache import Cached, ManifestCache
from crewwatch.sources.pi_crew.paths import MANIFEST, run_folder
from crewwatch.system import fs, threads

TASKS = "tasks.json"
NAMES = (MANIFEST, TASKS, "heartbeat.json", "async.pid")
# A larger task list is parsed on another thread. Each read waits this long for it.
_LARGE_DOCUMENT = 2**20
_PARSE_WAIT = 0.01
_TASKS_PER_READ = 500

_Parsing = Future[tuple[list[f.TaskStatus], str]]


class StatusFiles:
    def __init__(
        self,
        key: RunKey,
        cache: ManifestCache,
        mark_dirty: Callable[[str], None],
        on_new_status: Callable[[str], None],
    ) -> None:
        """`mark_dirty` is given a file that must be read again, and `on_new_status` a task whose status has changed."""
        self.manifest: Cached | None = None
        self.manifest_changed = False  # a file event said so, which overrules the cache
        self.tasks: dict[str, f.TaskStatus] = {}
        self._key = key
        self._folder = run_folder(key)
        self._cache = cache
        self._mark_dirty = mark_dirty
        self._on_new_status = on_new_status
        self._stamps: dict[str, object] = {}
        self._parsing: _Parsing | None = None
        self._task_digest: int | None = None

    @property
    def has_tasks_left(self) -> bool:
        """Whether a task list is still being parsed or taken in."""
        return self._parsing is not None

    def read(self, name: str, now: Now, facts: list[f.Fact], *, had_problem: bool) -> str | None:
        """Add to `facts`. Returns what is wrong with the file, or None if it has not changed. Raises OSError."""
        if name == MANIFEST:
            return self._read_manifest(now, facts)
        return self._read_other(name, facts, had_problem=had_problem)

    def _read_manifest(self, now: Now, facts: list[f.Fact]) -> str:
        force = self.manifest_changed or self.manifest is None
        self.manifest_changed = False
        cached = self._cache.manifest(self._folder, now.t, force=force, known=self.manifest)
        self.manifest = cached
        goal = self._goal() if cached.manifest.run_kind == documents.GOAL_LOOP else documents.Goal()
        if self._stamps.get(MANIFEST) != (cached.stamp, goal):
            self._stamps[MANIFEST] = (cached.stamp, goal)
            facts += documents.manifest_facts(cached.manifest, cached.written_at, goal, self._key.root)
            if documents.pane_pids(cached.manifest):
                self._stamps.pop(TASKS, None)
                self._task_digest = None
                self._mark_dirty(TASKS)
        known = cached.manifest.schema_version in (None, 1)
        return "" if known else "its schemaVersion is newer than this crewwatch, so some trouble may be missed"

    def _goal(self) -> documents.Goal:
        try:
            data = read_whole(f"{self._key.root}/state/goals/{self._key.run}.json", documents.MAX_DOCUMENT)
        except FileNotFoundError:
            return documents.Goal()
        return documents.parse_goal(data)

    def _read_other(self, name: str, facts: list[f.Fact], *, had_problem: bool) -> str | None:
        if name == TASKS and self._parsing:
            return self._take_tasks(self._parsing, facts)
        path = f"{self._folder}/{name}"
        status = fs.lstat(path)
        stamp = (stamp_of(status), status.st_ctime_ns)
        if self._stamps.get(name) == stamp:
            return None
        data = read_whole(path, documents.MAX_DOCUMENT)
        self._stamps[name] = stamp
        if name != TASKS:
            facts += documents.leader_facts(data, status.st_mtime, background=name == "async.pid")
            return ""
        # Most rewrites only move a heartbeat or a note of progress.
        is_large = len(data) > _LARGE_DOCUMENT
        digest = None if is_large else documents.task_digest(data)
        if digest is not None and digest == self._task_digest and self.tasks and not had_problem:
            return None
        self._task_digest = digest
        panes = documents.pane_pids(self.manifest.manifest) if self.manifest else {}
        begin = threads.start if is_large else threads.run_here
        self._parsing = begin(partial(documents.task_facts, data, panes))
        return self._take_tasks(self._parsing, facts)

    def _take_tasks(self, parsing: _Parsing, facts: list[f.Fact]) -> str | None:
        if not threads.finishes(parsing, _PARSE_WAIT):
            return None
        self._parsing = None
        tasks, problem = parsing.result()
        taken = 0
        # Of two entries with one id, the last counts.
        for task in {task.task: task for task in tasks}.values():
            before = self.tasks.get(task.task)
            if task != before and (before or len(self.tasks) < MAX_TASKS):
                if taken == _TASKS_PER_READ:
                    self._parsing = parsing  # the next read goes on from here
                    return None
                taken += 1
                self.tasks[task.task] = task
                facts.append(task)
                if before is None or before.status != task.status:
                    self._on_new_status(task.task)
        return problem
