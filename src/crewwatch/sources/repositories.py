"""Which repository a run works in, from git's own files. No program is run, and no setting of git's is read.

A run's files name its folder, so each file is read only if the run's owner could read it.
"""

import os
import re
import stat
import time
from functools import lru_cache
from typing import NamedTuple

from crewwatch.core.model.facts import InRepository, RunKey
from crewwatch.core.text import encodable
from crewwatch.sources.io.files import RefusedError, read_whole
from crewwatch.sources.registry import CATALOG
from crewwatch.system import fs
from crewwatch.system.users import home_of, may_read

# Thousands of runs may share a folder, so an answer is used for up to this many seconds.
_FRESH_FOR = 10
_MAX_POINTER = 8192
_MAX_PACKED_REFS = 2**22
_MAX_DEPTH = 40
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class _Checkout(NamedTuple):
    repository: str
    own: str  # git's folder for this worktree
    common: str  # git's folder for all of them


class _OwnersView(NamedTuple):
    """The files as a run's owner sees them."""

    uid: int
    container: str  # the path of its root folder; empty on the host

    def read(self, path: str, limit: int = _MAX_POINTER) -> str:
        """Raises OSError."""
        self.check(path)
        return os.fsdecode(read_whole(self.container + path, limit)).strip()

    def check(self, path: str) -> None:
        # For the daemon's own user the kernel decides, which also knows of ACLs.
        if "\0" in path or not (self.uid == os.geteuid() or may_read(self.uid, path, self.container)):
            raise RefusedError("its owner may not read it")


def repository_of(key: RunKey, folder: str, *, with_commit: bool = False) -> InRepository | None:
    """`folder` is the run's working folder, if it names one. None if it is in no repository, or that cannot be told."""
    moment = int(time.monotonic() // _FRESH_FOR)
    folder = folder or fs.split_root(CATALOG.judging(key.source).project_folder(key.root))[1]
    view = _view_from(key.root, moment)
    checkout = _checkout_of(view, folder, moment) if view and folder.startswith("/") else None
    if view is None or checkout is None:
        return None
    return InRepository(encodable(checkout.repository), _commit_of(view, checkout) if with_commit else "")


def git_folder_of(root: str, folder: str) -> str | None:
    """The one that all of a repository's worktrees share, as the owner of a run's root finds it."""
    moment = int(time.monotonic() // _FRESH_FOR)
    view = _view_from(root, moment)
    checkout = _checkout_of(view, folder, moment) if view else None
    return view.container + checkout.common if view and checkout else None


@lru_cache(maxsize=64)
def _view_from(root: str, _moment: int) -> _OwnersView | None:
    try:
        return _OwnersView(fs.stat(root).st_uid, fs.split_root(root)[0])
    except OSError:
        return None


@lru_cache(maxsize=256)
def _checkout_of(view: _OwnersView, folder: str, _moment: int) -> _Checkout | None:
    """A repository in a home folder holds settings, and is not the project of everything below it."""
    stops = {"/", home_of(view.uid), os.path.expanduser("~")}
    folder = os.path.normpath(folder).replace("//", "/")
    for _ in range(_MAX_DEPTH):
        if folder in stops:
            break
        try:
            return _checkout_at(view, folder)
        except (FileNotFoundError, NotADirectoryError):
            folder = os.path.dirname(folder)
        except (OSError, ValueError):
            break
    return None


def _checkout_at(view: _OwnersView, folder: str) -> _Checkout:
    """Raises FileNotFoundError if this folder is not the top of one."""
    own = f"{folder}/.git"
    status = fs.lstat(view.container + own)
    # Anybody can leave a `.git` in a shared folder such as /tmp.
    if status.st_uid not in {view.uid, fs.lstat(view.container + folder).st_uid}:
        raise FileNotFoundError(own)
    if stat.S_ISDIR(status.st_mode):
        # A sandbox may leave an empty `.git` behind.
        fs.lstat(f"{view.container}{own}/HEAD")
        view.check(f"{own}/HEAD")
        return _Checkout(folder, own, own)
    own = os.path.normpath(os.path.join(folder, view.read(own).removeprefix("gitdir:").strip()))
    try:
        common = os.path.normpath(os.path.join(own, view.read(f"{own}/commondir")))
    except OSError:
        # A submodule is a repository of its own.
        return _Checkout(folder, own, own)
    # A bare repository has no working folder, unless it is hidden in one as `.bare`.
    is_hidden = os.path.basename(common).startswith(".")
    return _Checkout(os.path.dirname(common) if is_hidden else common, own, common)


def _commit_of(view: _OwnersView, checkout: _Checkout) -> str:
    """Empty before the first commit, and where git keeps its references in a reftable."""
    try:
        head = view.read(f"{checkout.own}/HEAD")
        if head.startswith("ref: refs/") and ".." not in head:
            head = _reference(view, checkout.common, head.removeprefix("ref: "))
    except OSError:
        return ""
    return head if _COMMIT.fullmatch(head) else ""


def _reference(view: _OwnersView, common: str, name: str) -> str:
    if "\0" not in name and fs.lexists(f"{view.container}{common}/{name}"):
        return view.read(f"{common}/{name}")
    before, found, _ = f"{view.read(f'{common}/packed-refs', _MAX_PACKED_REFS)}\n".partition(f" {name}\n")
    return before.rpartition("\n")[2] if found else ""
