"""Whether a run wrote its file, and added a commit. Only names, times and git's logs of refs are read.

git itself is never run: a repository's settings can name programs for it to start. The system daemon may read every
file, so each step is first checked against the rights of the job's owner.
"""

import os
import re
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from glob import has_magic

from crewwatch.sources.io.files import read_part
from crewwatch.system import fs
from crewwatch.system.users import mode_allows

_MOST_NAMES = 50_000
_END_OF_A_LOG = 2**16
# A file's time comes from a coarser clock than a record's, and git's has whole seconds.
_SLACK = 1.0
_NEW_COMMIT = re.compile(rb"> (\d+) [-+]\d{4}\t(?:commit|cherry-pick|revert|am|merge [^\n]*: Merge made)\b")


class CannotTellError(Exception):
    """Says why a duty could not be checked."""


class OwnersFiles:
    """The files as one user may see them, by their modes. What that user may not see is not there."""

    def __init__(self, uid: int) -> None:
        self._uid = uid
        self._names_left = _MOST_NAMES
        self._may_enter: dict[str, bool] = {}

    def status(self, path: str) -> os.stat_result | None:
        """Links are followed."""
        real = fs.realpath(path)
        if not (self._enters(os.path.dirname(path)) and self._enters(os.path.dirname(real))):
            return None
        try:
            return fs.lstat(real)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def end_of(self, path: str) -> bytes:
        """Empty if it is no file that may be read."""
        status = self.status(path)
        if status is None or not stat.S_ISREG(status.st_mode) or not self._allows(status, os.R_OK):
            return b""
        return read_part(fs.realpath(path), -_END_OF_A_LOG, _END_OF_A_LOG)

    def matches(self, folder: str, parts: list[str]) -> Iterator[str]:
        """The paths that may match a pattern, as in a shell. `**` is any number of folders."""
        if not parts:
            yield folder
        elif parts[0] == "**":
            yield from self.matches(folder, parts[1:] or ["*"])
            for entry in self._entries(folder, "*"):
                if entry.is_folder:
                    yield from self.matches(os.path.join(folder, entry.name), parts)
        elif has_magic(parts[0]):
            for entry in self._entries(folder, parts[0]):
                yield from self.matches(os.path.join(folder, entry.name), parts[1:])
        else:
            yield from self.matches(os.path.join(folder, parts[0]), parts[1:])

    def _entries(self, folder: str, pattern: str) -> list[fs.Entry]:
        status = self.status(folder)
        if status is None or not stat.S_ISDIR(status.st_mode) or not self._allows(status, os.R_OK):
            return []
        entries = fs.entries(fs.realpath(folder))
        self._names_left -= len(entries)
        if self._names_left < 0:
            raise CannotTellError(f"its pattern covers over {_MOST_NAMES:,} names")
        visible = [entry for entry in entries if pattern.startswith(".") or not entry.name.startswith(".")]
        # Names often hold a date, so the last is the likeliest to be new.
        return [entry for entry in reversed(visible) if fnmatchcase(entry.name, pattern)]

    def _enters(self, folder: str) -> bool:
        if folder not in self._may_enter:
            status = fs.lstat(folder) if folder == "/" else self.status(folder)
            self._may_enter[folder] = status is not None and self._allows(status, os.X_OK)
        return self._may_enter[folder]

    def _allows(self, status: os.stat_result, right: int) -> bool:
        # For the daemon's own user the kernel decides, and it also knows of access control lists.
        return self._uid == os.geteuid() or mode_allows(self._uid, status, right)


def wrote_file(files: OwnersFiles, folder: str, pattern: str, since: float) -> bool:
    """An empty file does not count, since a shell's `>` makes one whatever happens. Raises OSError."""
    parts = [part for part in pattern.split("/") if part]
    for path in files.matches("/" if os.path.isabs(pattern) else folder, parts):
        status = files.status(path)
        if status and stat.S_ISREG(status.st_mode) and status.st_size and status.st_mtime >= since - _SLACK:
            return True
    return False


def added_commit(files: OwnersFiles, git: str, since: float) -> bool:
    """On any branch, and in any worktree, by git's own folder. Raises OSError."""
    if files.status(f"{git}/logs") is None:
        # This repository keeps no logs of refs, or keeps them in a reftable.
        return any(wrote_file(files, git, refs, since) for refs in ("refs/heads/**", "reftable/tables.list"))
    for logs in ("logs/HEAD", "worktrees/*/logs/HEAD", "logs/refs/heads/**"):
        for path in files.matches(git, logs.split("/")):
            status = files.status(path)
            if status is None or status.st_mtime < since - _SLACK:
                continue
            if any(int(at) >= int(since) for at in _NEW_COMMIT.findall(files.end_of(path))):
                return True
    return False
