"""The calls of `os`, `os.path` and `glob` that sources need, each with a deadline where it could hang."""

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from glob import has_magic
from operator import attrgetter
from stat import S_ISDIR, S_ISLNK, S_ISREG

from msgspec import Struct

from crewwatch.system.fs.mounts import any_can_hang, call, split_root

_MAX_LINKS = 40


class Entry(Struct, frozen=True, gc=False):
    name: str
    is_folder: bool  # and not a link to one
    is_link: bool


def lstat(path: str) -> os.stat_result:
    return call(path, os.lstat, path)


def stat(path: str) -> os.stat_result:
    status = lstat(path)
    if not S_ISLNK(status.st_mode):
        return status
    target = realpath(path)
    return call(target, os.stat, target)


def listdir(folder: str) -> list[str]:
    return call(folder, lambda: os.listdir(folder))


def entries(folder: str) -> list[Entry]:
    """What a folder holds, in order of names."""
    return call(folder, _entries, folder)


def _entries(folder: str) -> list[Entry]:
    with os.scandir(folder) as listing:
        found = [Entry(item.name, item.is_dir(follow_symlinks=False), item.is_symlink()) for item in listing]
    return sorted(found, key=attrgetter("name"))


def lexists(path: str) -> bool:
    return _mode(lstat, path) != 0


def exists(path: str) -> bool:
    return _mode(stat, path) != 0


def isdir(path: str) -> bool:
    return S_ISDIR(_mode(stat, path))


def isfile(path: str) -> bool:
    return S_ISREG(_mode(stat, path))


def _mode(look: Callable[[str], os.stat_result], path: str) -> int:
    try:
        return look(path).st_mode
    except (OSError, ValueError):
        return 0


def realpath(path: str) -> str:
    """Parts that are missing, or on a mount that does not answer, stay as they are, as does /proc/PID/root."""
    root, inside = split_root(path)
    if root:
        return root + realpath_inside(root, inside)
    if not any_can_hang():
        return os.path.realpath(path)
    # Any link may lead onto a hung mount, so each part is asked for by itself.
    return realpath_inside("", path if os.path.isabs(path) else os.path.join(os.getcwd(), path))


def realpath_inside(root: str, path: str) -> str:
    """Follow symbolic links as a process with this root would, never leaving it."""
    parts = path.split("/")[::-1]
    resolved = "/"
    links = 0
    while parts:
        resolved = os.path.normpath(os.path.join(resolved, parts.pop()))
        target = _link_target(root + resolved) if links < _MAX_LINKS and resolved != "/" else None
        if target is not None:
            links += 1
            parts += target.split("/")[::-1]
            resolved = "/" if os.path.isabs(target) else os.path.dirname(resolved)
    return resolved


def _link_target(path: str) -> str | None:
    try:
        return call(path, lambda: os.readlink(path))
    except OSError:
        return None


def glob(pattern: str) -> list[str]:
    """The sorted matches of an absolute pattern, as a shell finds them. What cannot be listed has none."""
    found = ["/"]
    for part in filter(None, pattern.split("/")):
        found = [os.path.join(folder, name) for folder in found for name in _matching(folder, part)]
    return sorted(found)


def _matching(folder: str, part: str) -> list[str]:
    real = realpath(folder)
    try:
        if not has_magic(part):
            lstat(os.path.join(real, part))
            return [part]
        names = listdir(real)
    except OSError:
        return []
    return [name for name in names if fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))]
