"""Following one pi-crew run folder."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from functools import partial

import msgspec

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAX_TASKS, NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.statuses import TASK_ACTIVE, TASK_ENDED
from crewwatch.core.text import signal_of
from crewwatch.sources.base import PIECE
from crewwatch.sources.io.files import read_part, why
from crewwatch.sources.pi_crew import status_files
from crewwatch.sources.pi_crew.cache import ManifestCache, text_stamp
from crewwatch.sources.pi_crew.logs import AgentLog, CrewLog, EventLog, LogPlace, Transcript
from crewwatch.sources.pi_crew.paths import ID, MANIFEST, run_folder
from crewwatch.sources.pi_crew.status_files import TASKS, StatusFiles
from crewwatch.system import fs
from crewwatch.system.watching import OnChange, Urgency, Watcher

EVENTS = "events.jsonl"
_AGENTS = "agents"
_TRANSCRIPTS = "transcripts"
_TRANSCRIPT = re.compile(rf"(?P<task>{ID.pattern})(?:\.attempt-(?P<attempt>\d{{1,6}}))?\.jsonl")
# An agent log appears up to 250 ms after its transcript. If it has not appeared by now, it never will.
_AGENT_LOG_WAIT = 0.6
# Logs of ended tasks are followed this long afterwards, and then only statted this often.
_REST_AFTER = 5.0
_LIMIT_WARNING = b"You have reached your turn limit"
_STEERING_TAIL = 2**16


class _CrewCursor(msgspec.Struct):
    places: dict[str, LogPlace] = {}
    # Which kind of log each task's records are read from. Reading two kinds would count them twice.
    channels: dict[str, str] = {}


class CrewReader:
    """A file event marks one file dirty, and a read looks at the dirty files alone."""

    def __init__(self, key: RunKey, cursor: bytes | None, cache: ManifestCache, watcher: Watcher) -> None:
        self._key = key
        self._status = StatusFiles(key, cache, self._mark_dirty, self._on_new_status)
        self._watcher = watcher
        self._folder = run_folder(key)
        self._transcripts = f"{key.root}/artifacts/{key.run}/transcripts"
        self._cursor = msgspec.msgpack.decode(cursor, type=_CrewCursor) if cursor else _CrewCursor()
        self._logs: dict[str, CrewLog] = {}
        self._log_tasks: dict[str, str] = {}
        self._dirty: dict[str, None] = {}
        self._blind: dict[str, str] = {}
        self._watched: set[str] = set()
        self._quiet_since: dict[str, float] = {}
        self._rested: dict[str, tuple[str, int]] = {}  # by path: the task, and the size that was read
        self._rested_t = NEVER
        self._lone_transcripts: dict[str, float] = {}
        self._shared_out: set[str] = set()  # logs that a command reads elsewhere
        self._inode: int | None = None
        self._vanished = False
        self._swept = False
        self._awaits_transcripts = False  # some task may have no agent log
        self.behind = False
        self._logs[EVENTS] = EventLog(
            f"{self._folder}/{EVENTS}", self._cursor.places.get(EVENTS), key.run, self._takes_records
        )
        self.sweep()

    @property
    def dirty(self) -> bool:
        return self._swept or bool(self._dirty)

    def sweep(self) -> None:
        self._swept = True

    def cursor(self) -> bytes:
        return msgspec.msgpack.encode(self._cursor)

    def stamp(self) -> str:
        return text_stamp(self._status.manifest.stamp if self._status.manifest else None)

    def close(self) -> None:
        for log in self._logs.values():
            log.tail.close()
        while self._watched:
            self._watcher.unwatch(self._watched.pop())

    def read(self, now: Now, budget: int) -> list[f.Fact]:
        facts: list[f.Fact] = []
        statuses: list[f.Fact] = []
        swept = self._swept
        self._swept = False
        if swept:
            self._check_folder(facts)
            self._wake_rested(now)
            self._dirty.update(dict.fromkeys((*status_files.NAMES, _AGENTS, *self._logs_to_sweep())))
        dirty = self._dirty
        # No file event tells of a new transcript.
        if self._awaits_transcripts and not self.behind:
            dirty[_AGENTS] = None
        # Statuses are read first, so that the logs are at least as fresh as they are.
        for name in status_files.NAMES:
            if name in dirty:
                del dirty[name]
                self._read_document(name, now, statuses)
        if statuses:
            dirty[EVENTS] = None
        if _AGENTS in dirty:
            del dirty[_AGENTS]
            self._look_for_logs(now, facts)
        # The event log comes first.
        for name in sorted(dirty, key=lambda name: name != EVENTS):
            if budget <= 0:
                break
            del dirty[name]
            if name in self._logs and name not in self._shared_out:
                budget -= self._read_log(name, facts, now, budget)
        if self._status.has_tasks_left:
            dirty[TASKS] = None
        self.behind = bool(dirty)
        if swept:
            self._rest(now)
        return facts + statuses

    def share_out(self, count: int) -> list[Iterator[list[f.Fact]]]:
        """The workers' logs, once all else has been read. One task's logs stay together."""
        if not self._dirty.keys() <= self._log_tasks.keys():
            return []
        backlog = list(self._dirty)
        self._dirty.clear()
        self._shared_out.update(backlog)
        tasks = list(dict.fromkeys(self._log_tasks[name] for name in backlog))
        groups = [set(tasks[first::count]) for first in range(min(count, len(tasks)))]
        return [self._read_whole([name for name in backlog if self._log_tasks[name] in group]) for group in groups]

    def _read_whole(self, names: list[str]) -> Iterator[list[f.Fact]]:
        for name in names:
            has_more = True
            while has_more:
                wall = time.time()
                facts: list[f.Fact] = []
                self._read_log(name, facts, Now(wall, wall), PIECE)
                has_more = name in self._dirty
                self._dirty.pop(name, None)
                yield facts
            self._logs[name].tail.close()

    def _report(self, name: str, reason: str, facts: list[f.Fact]) -> None:
        if self._blind.get(name, "") != reason:
            self._blind[name] = reason
            facts.append(f.BlindSpot(name, reason, self._log_tasks.get(name, "")))

    # Hints

    def _watch(self, folder: str, on_change: OnChange) -> None:
        if folder not in self._watched:
            self._watched.add(folder)
            self._watcher.watch(folder, on_change)

    def _on_run_change(self, name: str) -> Urgency:
        if not name:
            self.sweep()
        elif name in status_files.NAMES or name in {EVENTS, _AGENTS}:
            if name == MANIFEST:
                self._status.manifest_changed = True
            self._dirty[name] = None
        else:
            return Urgency.NONE
        return Urgency.ROUTINE

    def _on_task_change(self, task: str, name: str) -> Urgency:
        if name not in {EVENTS, ""}:
            return Urgency.NONE
        log = f"{_AGENTS}/{task}/{EVENTS}"
        self._dirty[log if log in self._logs else _AGENTS] = None
        return Urgency.ROUTINE

    def _on_transcript_change(self, name: str) -> Urgency:
        log = f"{_TRANSCRIPTS}/{name}"
        if log not in self._logs:
            return Urgency.NONE
        self._dirty[log] = None
        return Urgency.ROUTINE

    def _on_agents_change(self, _: str) -> Urgency:
        self._dirty[_AGENTS] = None
        return Urgency.ROUTINE

    def _check_folder(self, facts: list[f.Fact]) -> None:
        try:
            inode = fs.lstat(self._folder).st_ino
        except (FileNotFoundError, NotADirectoryError):
            inode = None
        except OSError:
            return
        if inode != self._inode or self._vanished:
            while self._watched:
                self._watcher.unwatch(self._watched.pop())
        self._inode = inode
        if inode is not None:
            self._watch(self._folder, self._on_run_change)
        if self._vanished != (inode is None):
            self._vanished = inode is None
            facts.append(f.Vanished(self._vanished))
            for name in list(self._blind):
                self._report(name, "", facts)

    # Documents

    def _read_document(self, name: str, now: Now, facts: list[f.Fact]) -> None:
        try:
            problem = self._status.read(name, now, facts, had_problem=bool(self._blind.get(name)))
        except (FileNotFoundError, NotADirectoryError):
            started = self._logs[EVENTS].place.position.offset or self._status.tasks
            problem = "it is missing" if name == MANIFEST and started and not self._vanished else ""
        except OSError as error:
            problem = why(error)
            if name == TASKS and self._status.tasks:
                self._status.tasks = {}
                facts.append(f.Unlisted())
        if problem is not None:
            self._report(name, problem, facts)

    def _mark_dirty(self, name: str) -> None:
        self._dirty[name] = None

    def _on_new_status(self, task: str) -> None:
        self._quiet_since.pop(task, None)
        self._dirty[_AGENTS] = None

    # Logs

    def _logs_to_sweep(self) -> list[str]:
        """Those that have changed with no file event to say so."""
        if fs.can_hang(self._folder) or fs.can_hang(self._transcripts):
            return list(self._logs)
        unmarked = ((name, log) for name, log in self._logs.items() if name not in self._dirty)
        return [name for name, log in unmarked if self._blind.get(name) or not log.tail.is_unchanged()]

    def _read_log(self, name: str, facts: list[f.Fact], now: Now, budget: int) -> int:
        log = self._logs[name]
        try:
            found, size, more = log.read(now.wall, budget)
        except OSError as error:
            self._report(name, why(error), facts)
            return 0
        if name in self._blind:
            self._report(name, "", facts)
        if size:
            self._cursor.places[name] = log.place
            self._quiet_since.pop(self._log_tasks.get(name, ""), None)
        if more:
            self._dirty[name] = None
        facts += found
        if name == EVENTS:
            facts += _turn_limit_facts(self._key, found)
        return size

    def _look_for_logs(self, now: Now, facts: list[f.Fact]) -> None:
        try:
            self._find_logs(now)
        except OSError as error:
            self._report(_AGENTS, why(error), facts)
        else:
            self._report(_AGENTS, "", facts)

    def _find_logs(self, now: Now) -> None:
        """Take up the agent log of each task that has one, and else its transcripts."""
        channels = self._cursor.channels
        agents = f"{self._folder}/{_AGENTS}"
        if agents not in self._watched and fs.isdir(agents):
            self._watch(agents, self._on_agents_change)
        for task in _names(agents):
            name = f"{_AGENTS}/{task}/{EVENTS}"
            if name in self._logs or not ID.fullmatch(task):
                continue
            if channels.get(task, _AGENTS) != _AGENTS or self._resting(task, now):
                continue
            if self._maybe_running(task):
                self._watch(f"{agents}/{task}", partial(self._on_task_change, task))
            if self._has_agent_log(task):
                channels[task] = _AGENTS
                self._add_log(name, task, AgentLog(f"{self._folder}/{name}", self._cursor.places.get(name), task))
        expected = (
            task for task, status in self._status.tasks.items() if status.status in TASK_ACTIVE or status.started_at
        )
        self._awaits_transcripts = not self._status.tasks or any(
            channels.get(task, _TRANSCRIPTS) == _TRANSCRIPTS for task in expected
        )
        if self._awaits_transcripts:
            self._find_transcripts(now)

    def _find_transcripts(self, now: Now) -> None:
        channels = self._cursor.channels
        matches = filter(None, map(_TRANSCRIPT.fullmatch, _names(self._transcripts)))
        for match in sorted(matches, key=lambda match: int(match["attempt"] or 0)):
            task = match["task"]
            name = f"{_TRANSCRIPTS}/{match.string}"
            path = f"{self._transcripts}/{match.string}"
            if name in self._logs or channels.get(task, _TRANSCRIPTS) != _TRANSCRIPTS or self._resting(task, now):
                continue
            if task not in channels and not self._lacks_agent_log(task, path, now):
                continue
            channels[task] = _TRANSCRIPTS
            self._watch(self._transcripts, self._on_transcript_change)
            place = self._cursor.places.get(name)
            self._add_log(name, task, Transcript(path, place, task, partial(_written_at, path)))

    def _lacks_agent_log(self, task: str, transcript: str, now: Now) -> bool:
        waited = now.t - self._lone_transcripts.setdefault(task, now.t)
        return max(waited, now.wall - _written_at(transcript, now.wall)) >= _AGENT_LOG_WAIT

    def _has_agent_log(self, task: str) -> bool:
        try:
            fs.lstat(f"{self._folder}/{_AGENTS}/{task}/{EVENTS}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            pass  # reading it will say why
        return True

    def _takes_records(self, task: str) -> bool:
        """Whether the records that 0.1.x puts in the event log are this task's only ones."""
        channels = self._cursor.channels
        if task not in channels and len(channels) < MAX_TASKS:
            channels[task] = _AGENTS if ID.fullmatch(task) and self._has_agent_log(task) else EVENTS
        return channels.get(task) == EVENTS

    def _add_log(self, name: str, task: str, log: CrewLog) -> None:
        self._logs[name] = log
        self._log_tasks[name] = task
        self._dirty[name] = None

    def _maybe_running(self, task: str) -> bool:
        return task not in self._status.tasks or self._status.tasks[task].status not in TASK_ENDED

    def _resting(self, task: str, now: Now) -> bool:
        return now.t - self._quiet_since.get(task, now.t) > _REST_AFTER

    def _rest(self, now: Now) -> None:
        """Let go of the descriptors and watches of tasks that have ended."""
        for name, task in list(self._log_tasks.items()):
            if name not in self._dirty and not self._maybe_running(task):
                self._quiet_since.setdefault(task, now.t)
                if self._resting(task, now):
                    tail = self._logs.pop(name).tail
                    tail.close()
                    self._rested[tail.path] = (task, tail.size)
                    del self._log_tasks[name]
                    if (folder := f"{self._folder}/{_AGENTS}/{task}") in self._watched:
                        self._watched.remove(folder)
                        self._watcher.unwatch(folder)

    def _wake_rested(self, now: Now) -> None:
        """On an overloaded host a task's last records may be written long after its end."""
        if now.t - self._rested_t >= _REST_AFTER:
            self._rested_t = now.t
            for path, (task, size) in list(self._rested.items()):
                with contextlib.suppress(OSError):
                    if fs.lstat(path).st_size != size:
                        del self._rested[path]
                        self._quiet_since.pop(task, None)


def _names(folder: str) -> list[str]:
    try:
        return sorted(fs.listdir(folder))[:MAX_TASKS]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _written_at(path: str, wall: float) -> float:
    try:
        return min(wall, fs.lstat(path).st_mtime)
    except OSError:
        return wall


def _turn_limit_facts(key: RunKey, facts: Iterable[f.Fact]) -> list[f.Fact]:
    """For the exits among these facts. pi-crew warns a worker at the limit, and signals it a few turns later.

    The file through which it steers the worker holds the only trace of that.
    """
    found: list[f.Fact] = []
    for fact in facts:
        if type(fact) is not f.Exited or fact.stopped or not ID.fullmatch(fact.task):
            continue
        if (fact.signal or signal_of(fact.code)) in {"SIGTERM", "SIGKILL"}:
            warned_at = _warned_at(f"{key.root}/artifacts/{key.run}/steering/{fact.task}.jsonl")
            if warned_at is not None:
                found.append(f.OverLimit(fact.task, warned_at, fact.pid, "turn limit"))
    return found


def _warned_at(path: str) -> float | None:
    try:
        status = fs.lstat(path)
        text = read_part(path, -_STEERING_TAIL, _STEERING_TAIL)
    except OSError:
        return None
    return status.st_mtime if _LIMIT_WARNING in text else None
