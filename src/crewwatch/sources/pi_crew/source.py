"""Finding the pi-crew runs that need reading, among any number that do not."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from crewwatch.core.model.constants import LONG_DEAD, NEVER
from crewwatch.core.model.facts import Fact, Now, RunKey, Sample
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ENDED
from crewwatch.core.units import epoch
from crewwatch.procs.claims import Claim
from crewwatch.procs.view import ProcessView
from crewwatch.sources.base import EvidenceRequest, Excerpts, Listed, Memory, Reader, RunOrigin, Source
from crewwatch.sources.io.files import RefusedError, Stamp, expand, homes, read_part, stamp_of, why
from crewwatch.sources.io.loose import table
from crewwatch.sources.io.schedule import Pace
from crewwatch.sources.io.sweep import FileChange, Inside, Layout, Sweeper, walk
from crewwatch.sources.pi_crew import discovery, paths, rules
from crewwatch.sources.pi_crew.cache import ManifestCache, text_stamp
from crewwatch.sources.pi_crew.documents import goal_of
from crewwatch.sources.pi_crew.evidence import read_evidence
from crewwatch.sources.pi_crew.paths import ID, MANIFEST, run_folder
from crewwatch.sources.pi_crew.resources import recorded_samples
from crewwatch.sources.pi_crew.workers import Workers, run_of_runner
from crewwatch.system import fs
from crewwatch.system.watching import Watcher

if TYPE_CHECKING:
    from crewwatch.sources.pi_crew.reader import CrewReader

_RUNS = "/state/runs"
# A project that is moved must be found again before its run is reported as vanished, two ticks later.
_ROOTS_EVERY = 1.9
# A plan that had waited this long for approval when watching began gets no reminder.
_FORGOTTEN = 86400.0
_UPSTREAM_NAMES = {
    "workflow.phase_guard_blocked": "phase_guard_blocked",
    "run.deliverable_warning": "deliverable_warning",
}
_LAST_EVENTS = 8192
_EVENT_TIME = re.compile(rb'"time":\s*"([0-9T:.+Z-]{19,35})"')


def _inside(folder: str, depth: int, entries: list[fs.Entry]) -> Inside:
    """Each run's manifest, oldest first, and a user's registry of runs."""
    runs = [entry.name for entry in entries if ID.fullmatch(entry.name) and _is_a_run(folder, entry)]
    # Run ids hold their time of creation, after the prefix.
    runs.sort(key=lambda run: run.partition("_")[2])
    files = [f"{folder}/{run}/{MANIFEST}" for run in runs]
    files += (f"{folder}/{entry.name}" for entry in entries if entry.name == discovery.REGISTRY)
    return Inside(files=files)


def _is_a_run(runs: str, entry: fs.Entry) -> bool:
    """A link counts, so that reading it is refused aloud, unless it is only another name for a run beside it."""
    if not entry.is_link:
        return entry.is_folder
    return os.path.dirname(fs.realpath(f"{runs}/{entry.name}")) != fs.realpath(runs)


_LAYOUT = Layout(
    inside=_inside,
    folder_pace=Pace(every=2.0, newest=0),
    # A resume that neither the registry nor a worker's process shows leaves a trace only in the run's own folder.
    file_pace=Pace(every=5.0, newest=50, cold_every=600.0, least_cold=80),
    files_are_logs=False,
    wakes=lambda name: name == discovery.REGISTRY or bool(ID.fullmatch(name)),
)


class PiCrew(Source):
    name = paths.NAME
    reads_in_order = False
    samples_file = paths.SAMPLES_FILE
    upstream_limits = rules.UPSTREAM
    upstream_names = _UPSTREAM_NAMES
    status_file = MANIFEST
    process_names = ("pi",)
    permission_note = "A chmod does not last, because pi-crew replaces its files."

    def __init__(self, memory: Memory, watcher: Watcher) -> None:
        self.cache = ManifestCache()
        self._memory = memory
        self._watcher = watcher
        self._sweeper = Sweeper(_LAYOUT, watcher)
        self._registry_watch = discovery.RegistryWatch(watcher, self._look_for_registries)
        self._workers = Workers(lambda: self._roots)
        self._patterns: Sequence[str] = ()
        self._discover = False
        self._homes: list[str] = []
        self._discovered: set[str] = set()
        self._registries: dict[str, Stamp] = {}
        self._roots: set[str] = set()
        self._roots_t = NEVER
        self._failed: set[RunKey] = set()  # runs whose manifest could not be read at the last look
        self._hidden: dict[RunKey, str] = {}  # old runs that permissions hide, with the reason

    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        self._patterns = roots
        self._discover = discover
        self._discovered = set(self._memory.roots(self.name)) if discover else set()
        self._homes = discovery.pi_homes(homes()) if discover else []
        self._registries.clear()
        self._roots_t = NEVER

    @property
    def busy(self) -> bool:
        return self._sweeper.busy or self._roots_t == NEVER

    def scan(self, now: Now) -> list[RunKey]:
        if now.t - self._roots_t >= _ROOTS_EVERY:
            self._find_roots()
            self._roots_t = now.t
        due = []
        for change in self._sweeper.scan(now):
            if os.path.basename(change.path) == discovery.REGISTRY:
                self._find_roots()
            elif self._needs_reading(key := self._key(change.path), change, now):
                due.append(key)
        return due

    def open(self, key: RunKey, cursor: bytes | None) -> Reader:
        # Every host and command looks for runs, but few have one to read.
        from crewwatch.sources.pi_crew.reader import CrewReader

        self._workers.note_open(key)
        return CrewReader(key, cursor, self.cache, self._watcher)

    def share_out(self, reader: Reader, count: int) -> list[Iterator[list[Fact]]]:
        return cast("CrewReader", reader).share_out(count)

    def since(self, key: RunKey) -> float:
        return self._memory.since(key.root)

    def claim(self, process: ProcessView) -> Claim | None:
        # A goal loop is never in the registry, and a run that fails at once is there only for a moment.
        if self._discover and (key := run_of_runner(process)):
            self._learn(key.root)
        return self._workers.claim(process)

    def adopt(self, key: RunKey) -> bool:
        if not fs.isdir(run_folder(key)):
            return False
        if self._discover:
            self._learn(key.root)
        return key.root in self._roots or key.root in self._discovered

    def origin(self, key: RunKey) -> RunOrigin | None:
        """Only the times inside the files count, since a copy may have new times on disk."""
        try:
            manifest = self.cache.manifest(run_folder(key), 0.0, force=True).manifest
        except OSError:
            return None
        created_at = epoch(manifest.created_at)
        if created_at is None:
            return None
        times = [created_at, epoch(manifest.updated_at), _last_event_at(run_folder(key))]
        return RunOrigin(f" {created_at:.3f}", max(filter(None, times)), is_unique=True)

    def run_at(self, path: str) -> RunKey | None:
        return paths.run_at(path)

    def roots_in(self, path: str) -> list[str]:
        return paths.crew_roots(path)

    def project_roots(self, folder: str) -> list[str]:
        return paths.project_roots(folder)

    def evidence(self, request: EvidenceRequest) -> Excerpts:
        return read_evidence(request)

    def problems(self) -> dict[str, str]:
        hidden_by_root: dict[str, list[RunKey]] = {}
        for key in self._hidden:
            hidden_by_root.setdefault(key.root, []).append(key)
        found = {}
        for root, keys in hidden_by_root.items():
            first = min(keys)
            found[root] = f"{len(keys)} of its runs cannot be read, such as {first.run}: {self._hidden[first]}"
        return found | {folder.removesuffix(_RUNS): reason for folder, reason in self._sweeper.problems().items()}

    def listing(self) -> Iterator[Listed]:
        self._find_roots()
        for root in sorted(self._roots):
            problems: dict[str, str] = {}
            for path in sorted(walk(root + _RUNS, _inside, problems)):
                if os.path.basename(path) == MANIFEST:
                    key = self._key(path)
                    yield Listed(key, key.run, self._written_at(key))
            for reason in problems.values():
                yield Listed(RunKey(self.name, root, ""), root, 0.0, reason)

    def samples(self, run: Run, path: str | None) -> Iterator[tuple[float, Sample]]:
        return recorded_samples(run, path or f"{run.key.root}/artifacts/{run.key.run}/{paths.SAMPLES_FILE}")

    def goal(self, key: RunKey) -> str | None:
        try:
            return goal_of(self.cache.manifest(run_folder(key), 0.0).manifest)
        except OSError:
            return None

    def _key(self, manifest: str) -> RunKey:
        runs, run, _ = manifest.rsplit("/", 2)
        return RunKey(self.name, runs.removesuffix(_RUNS), run)

    def _written_at(self, key: RunKey) -> float:
        try:
            cached = self.cache.manifest(run_folder(key), 0.0)
        except OSError:
            return 0.0
        return epoch(cached.manifest.updated_at) or cached.written_at

    # Roots

    def _look_for_registries(self) -> None:
        self._roots_t = NEVER
        for user_root in discovery.user_roots(self._homes):
            self._sweeper.look_soon(user_root + _RUNS)

    def _find_roots(self) -> None:
        self._registry_watch.update(self._homes)
        user_roots = list(discovery.user_roots(self._homes))
        for user_root in user_roots:
            self._read_registry(user_root)
        self._discovered = {root for root in self._discovered if not _is_deleted(root)}
        given = (fs.realpath(root) for path in expand(self._patterns) for root in paths.crew_roots(path))
        roots = {*given, *user_roots, *self._discovered}
        for root in roots - self._roots:
            self._memory.since(root)  # watching begins now, even if the first run comes much later
        self._roots = roots
        self._sweeper.set_roots(root + _RUNS for root in roots)

    def _read_registry(self, user_root: str) -> None:
        try:
            stamp = stamp_of(fs.lstat(f"{user_root}{_RUNS}/{discovery.REGISTRY}"))
        except OSError:
            return
        if self._registries.get(user_root) != stamp:
            self._registries[user_root] = stamp
            for key in discovery.registered_runs(user_root):
                self._learn(key.root)
                self._sweeper.look_soon(f"{run_folder(key)}/{MANIFEST}")

    def _learn(self, root: str) -> None:
        if root not in self._discovered:
            self._discovered.add(root)
            # A path through a container's root means nothing once the container has ended.
            if not fs.is_through_root(root):
                self._memory.remember(self.name, root)
            self._roots_t = NEVER

    # Runs

    def _needs_reading(self, key: RunKey, change: FileChange, now: Now) -> bool:
        failed_before = key in self._failed
        self._failed.discard(key)
        self._hidden.pop(key, None)
        if change.gone:
            return False
        if change.seen and text_stamp(change.seen.stamp) == self._memory.stamp(key):
            return False
        since = self._memory.since(key.root)
        try:
            cached = self.cache.manifest(run_folder(key), now.t, force=True)
        except OSError as error:
            self._failed.add(key)
            self._sweeper.report_again(change.path)
            # A recent run gets a reader once, which says what is wrong or waits for the manifest to be written.
            if _changed_at(run_folder(key)) >= since - LONG_DEAD:
                return not failed_before
            if isinstance(error, PermissionError | RefusedError):
                self._hidden[key] = why(error)
            return False
        manifest = cached.manifest
        if manifest.status == "blocked" and table(manifest.plan_approval).get("status") == "pending":
            since -= _FORGOTTEN
        # A copied run has a new mtime, and a clock that was ahead leaves a late `updatedAt`.
        ended_at = min(cached.written_at, epoch(manifest.updated_at) or cached.written_at)
        return manifest.status not in RUN_ENDED or ended_at >= since


def _last_event_at(folder: str) -> float | None:
    try:
        times = _EVENT_TIME.findall(read_part(f"{folder}/events.jsonl", -_LAST_EVENTS, _LAST_EVENTS))
    except OSError:
        return None
    return epoch(times[-1].decode()) if times else None


def _changed_at(folder: str) -> float:
    try:
        return fs.lstat(folder).st_mtime
    except OSError:
        return 0.0


def _is_deleted(root: str) -> bool:
    try:
        fs.lstat(root)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
