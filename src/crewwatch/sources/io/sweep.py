"""The sweeper: it finds the files that are new or have changed, among any number that have not.

A source says what matters inside each folder. The sweeper lists a folder again only when the folder has changed,
and stats each file at the source's pace. File events bring a look forward, but nothing depends on them.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from stat import S_ISDIR
from typing import NamedTuple

from msgspec import Struct

from crewwatch.core.model.facts import Now
from crewwatch.sources.io.files import stamp_of, why
from crewwatch.sources.io.schedule import Pace, SweepSchedule
from crewwatch.system import fs
from crewwatch.system.watching import Urgency, Watcher

_LOOKS_PER_SCAN = 150
# Watches are shared by all of a user's programs. Past this many folders, an old one gets a watch only if it is a main
# folder, and only until the sweeper has this share of the user's watches.
_MAX_OLD_WATCHES = 1000
_SHARE_OF_WATCHES = 1 / 8
_DAY = 86400.0
# A folder's times are coarse, so a second change right after a listing may leave them as they were.
_TIME_GRAIN = 0.05
# A write to a log that has been still for this long may come from a new process.
_STILL = 60.0


class Inside(NamedTuple):
    """What matters in one folder, as full paths. Later ones are looked at first."""

    folders: Sequence[str] = ()
    files: Sequence[str] = ()  # they may lie deeper, and need not exist yet
    depends_on: Sequence[str] = ()  # other paths that this answer was drawn from


class FileLook(NamedTuple):
    """One look at a file."""

    stamp: tuple[object, ...]  # differs whenever the file needs reading again
    written_at: float


class FileChange(NamedTuple):
    """A file that is seen for the first time, has changed, or is no longer listed."""

    path: str
    root: str
    seen: FileLook | None  # None if it is missing or cannot be looked at
    appeared: bool  # it was not there when sweeping began
    gone: bool = False  # its folder no longer lists it, so it is forgotten
    problem: str = ""  # why it cannot be looked at, unless it is missing


# Given a folder, its depth below the root (0 for the root) and its entries.
LookInside = Callable[[str, int, list[fs.Entry]], Inside]


def look_at_file(path: str) -> FileLook:
    status = fs.lstat(path)
    return FileLook(stamp_of(status), status.st_mtime)


class Layout(Struct, frozen=True, kw_only=True):
    """What a source tells the sweeper."""

    inside: LookInside
    folder_pace: Pace  # roots are looked at in every round
    file_pace: Pace
    look: Callable[[str], FileLook] = look_at_file  # may raise OSError
    # Whether an event for this name, which is not a known file's, is worth waking the daemon for.
    wakes: Callable[[str], bool] = lambda name: True
    files_are_logs: bool = True  # then one more write to a file that is in use is routine
    # Given a folder and its depth: whether new work may begin in it, however long it has been still.
    is_main: Callable[[str, int], bool] = lambda folder, depth: False


class _File(Struct, gc=False):
    root: str
    appeared: bool
    reported: bool = False
    stamp_hash: int | None = None  # None if it was not seen. Whole stamps would take 3 MB for 10,000 files.


class _Folder(Struct):
    root: str
    depth: int
    stamp: object = None
    watched_inode: int | None = None
    revived: bool = False
    children: Sequence[str] = ()
    depends_on: Sequence[str] = ()


class Sweeper:
    def __init__(self, layout: Layout, watcher: Watcher) -> None:
        self._layout = layout
        self._watcher = watcher
        self._roots: set[str] = set()
        self._folders: dict[str, _Folder] = {}
        self._files: dict[str, _File] = {}
        self._folder_schedule = SweepSchedule(layout.folder_pace)
        self._file_schedule = SweepSchedule(layout.file_pace)
        self._queue: OrderedDict[str, None] = OrderedDict()
        self._changes: list[FileChange] = []
        self._problems: dict[str, str] = {}
        self._first_pass = True
        self._watches = 0
        self._unwatched: set[str] = set()  # main folders that have no watch

    def set_roots(self, folders: Iterable[str], files: Iterable[str] = ()) -> None:
        """Real paths, which need not exist yet. Giving the same ones again changes nothing."""
        folders = set(folders)
        files = set(files)
        changed_kind = (folders & self._files.keys()) | (files & self._folders.keys())
        before = self._roots
        self._roots = folders | files
        for path in (before - self._roots) | changed_kind:
            self._forget(path)
        if before - self._roots:
            # A root that was removed may lie inside one that stays.
            for folder in self._folders.values():
                folder.stamp = None
        for path in sorted(folders):
            if path not in self._folders or self._folders[path].depth:
                self._add_folder(path, path, 0)
        for path in sorted(files):
            self._add_file(path, path)

    def begin_again(self) -> None:
        """What the next pass finds has not `appeared`. This is for roots that the user has just added."""
        self._first_pass = True

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._changes)

    def scan(self, now: Now) -> list[FileChange]:
        """Do a bounded amount of work."""
        if self._folder_schedule.is_due(now):
            self._queue.update(dict.fromkeys((*self._roots, *self._folder_schedule.next_round(now))))
        if self._file_schedule.is_due(now):
            self._queue.update(dict.fromkeys(self._file_schedule.next_round(now)))
        for _ in range(_LOOKS_PER_SCAN):
            if not self._queue:
                break
            path, _ = self._queue.popitem(last=False)
            if path in self._files:
                self._look_at_file(path, self._files[path])
            elif path in self._folders:
                self._look_at_folder(path, self._folders[path])
        if not self._queue:
            self._first_pass = False
            self._queue.clear()  # even an empty one keeps the memory of its longest
        changes = self._changes
        self._changes = []
        return changes

    def look_soon(self, path: str) -> None:
        """Put a known file or folder first in the queue."""
        self._queue[path] = None
        self._queue.move_to_end(path, last=False)

    def revive(self, path: str) -> None:
        """Watch a folder and those below it, however old: work has begun there again. Other paths are ignored."""
        folder = self._folders.get(path)
        if folder is None or folder.revived:
            return
        folder.revived = True
        if folder.watched_inode is None:
            folder.stamp = None
            self.look_soon(path)
        for child in folder.children:
            self.revive(child)

    @property
    def has_unwatched(self) -> bool:
        return bool(self._unwatched)

    def look_at_unwatched(self) -> None:
        """Look at the main folders that no event would come from, and at their files."""
        for path in sorted(self._unwatched):
            self._queue[path] = None
            self._queue.update(dict.fromkeys(sorted(self._files.keys() & self._folders[path].children)))

    def report_again(self, path: str) -> None:
        """Report a file at its next look even if it has not changed, as after a failure to read it."""
        if path in self._files:
            self._files[path].reported = False

    def problems(self) -> dict[str, str]:
        """The folders that cannot be listed, and why. What they held is remembered meanwhile."""
        return dict(self._problems)

    def _look_at_file(self, path: str, file: _File) -> None:
        seen = None
        problem = ""
        try:
            seen = self._layout.look(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            problem = why(error)
        stamp_hash = hash(seen) if seen else None
        if file.reported and stamp_hash == file.stamp_hash:
            return
        file.stamp_hash = stamp_hash
        file.reported = True
        if seen:
            self._file_schedule.note(path, seen.written_at)
        else:
            # A file that has just been listed, and does not exist yet, is about to be written.
            self._file_schedule.note(path, time.time() if file.appeared else 0.0)
        self._changes.append(FileChange(path, file.root, seen, file.appeared, problem=problem))

    def _look_at_folder(self, path: str, folder: _Folder) -> None:
        try:
            self._list_if_changed(path, folder)
        except (FileNotFoundError, NotADirectoryError):
            self._unwatch(path, folder)
            self._set_children(folder, Inside())
            folder.stamp = None
        except OSError as error:
            self._problems[path] = why(error)
            folder.stamp = None
            return
        self._problems.pop(path, None)

    def _list_if_changed(self, path: str, folder: _Folder) -> None:
        statuses = _statuses_of(path, folder)
        stamp = _folder_stamp(statuses)
        if stamp == folder.stamp:
            return
        status = statuses[0]
        wall = time.time()
        if folder.watched_inode != status.st_ino:
            self._watch(path, folder, status)
        inside = self._layout.inside(path, folder.depth, fs.entries(path))
        settled = all(abs(wall - each.st_ctime) > _TIME_GRAIN for each in statuses)
        folder.stamp = stamp if settled and inside.depends_on == folder.depends_on else None
        folder.depends_on = inside.depends_on
        self._folder_schedule.note(path, max(each.st_mtime for each in statuses))
        self._set_children(folder, inside)

    def _set_children(self, folder: _Folder, inside: Inside) -> None:
        listed = {*inside.folders, *inside.files}
        before = folder.children
        for path in set(before) - listed - self._roots:
            self._forget(path)
        # A known path keeps its old string, which the other tables share.
        folder.children = (*(path for path in before if path in listed), *listed.difference(before))
        for path in inside.folders:
            if path not in self._folders:
                self._add_folder(path, folder.root, folder.depth + 1)
        for path in inside.files:
            self._add_file(path, folder.root)

    def _add_folder(self, path: str, root: str, depth: int) -> None:
        folder = self._folders.setdefault(path, _Folder(root, depth))
        folder.root = root
        folder.depth = depth
        folder.stamp = None
        self._folder_schedule.note(path, 0.0)
        self.look_soon(path)

    def _add_file(self, path: str, root: str) -> None:
        if path not in self._files:
            self._files[path] = _File(root, appeared=not self._first_pass)
            self.look_soon(path)

    def _forget(self, path: str) -> None:
        if file := self._files.pop(path, None):
            self._file_schedule.remove(path)
            self._changes.append(FileChange(path, file.root, None, file.appeared, gone=True))
        if folder := self._folders.pop(path, None):
            self._folder_schedule.remove(path)
            self._problems.pop(path, None)
            self._unwatch(path, folder)
            self._set_children(folder, Inside())

    def _watch(self, path: str, folder: _Folder, status: os.stat_result) -> None:
        self._unwatch(path, folder)
        is_main = self._layout.is_main(path, folder.depth)
        is_in_use = folder.revived or not folder.depth or time.time() - status.st_mtime < _DAY
        has_room = len(self._folders) <= _MAX_OLD_WATCHES or (is_main and self._watches < _max_watches())
        if (is_in_use or has_room) and self._watcher.watch(path, partial(self._on_event, path)):
            folder.watched_inode = status.st_ino
            self._watches += 1
        elif is_main:
            self._unwatched.add(path)

    def _unwatch(self, path: str, folder: _Folder) -> None:
        self._unwatched.discard(path)
        if folder.watched_inode is not None:
            folder.watched_inode = None
            self._watches -= 1
            self._watcher.unwatch(path)

    def _on_event(self, path: str, name: str) -> Urgency:
        folder = self._folders.get(path)
        if folder is None:
            return Urgency.NONE
        if not name:
            # The folder was moved or deleted, or events were lost.
            folder.stamp = None
            self._unwatch(path, folder)
            self._queue.update(dict.fromkeys(folder.children))
            self.look_soon(path)
        elif (file := f"{path}/{name}") in self._files:
            self.look_soon(file)
            if self._layout.files_are_logs and time.time() - self._file_schedule.written_at(file) < _STILL:
                return Urgency.ROUTINE
        elif self._layout.wakes(name) and _needs_listing(path, folder):
            self.look_soon(path)
        else:
            return Urgency.NONE
        return Urgency.URGENT


def walk(root: str, inside: LookInside, problems: dict[str, str]) -> Iterator[str]:
    """Every file under a root in order, for a command that looks once. Adds unlistable folders to `problems`."""
    stack = [(root, 0)]
    while stack:
        folder, depth = stack.pop()
        try:
            found = inside(folder, depth, fs.entries(folder))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            problems[folder] = why(error)
            continue
        yield from found.files
        stack += [(path, depth + 1) for path in reversed(found.folders)]


@cache
def _max_watches() -> float:
    try:
        with open("/proc/sys/fs/inotify/max_user_watches", "rb") as file:
            return int(file.read()) * _SHARE_OF_WATCHES
    except OSError:
        return _MAX_OLD_WATCHES


def _statuses_of(path: str, folder: _Folder) -> list[os.stat_result]:
    """The folder's own comes first. Raises OSError."""
    status = fs.stat(path)
    if not S_ISDIR(status.st_mode):
        raise NotADirectoryError
    return [status, *filter(None, map(_status_or_none, folder.depends_on))]


def _folder_stamp(statuses: list[os.stat_result]) -> object:
    return [(each.st_ino, each.st_ctime_ns) for each in statuses]


def _needs_listing(path: str, folder: _Folder) -> bool:
    """False after a write to a file that does not matter, such as an agent's own debugging log."""
    try:
        return _folder_stamp(_statuses_of(path, folder)) != folder.stamp
    except OSError:
        return True


def _status_or_none(path: str) -> os.stat_result | None:
    try:
        return fs.lstat(path)
    except OSError:
        return None
