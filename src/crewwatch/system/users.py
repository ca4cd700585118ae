"""The names of users."""

import os
import pwd
import stat
from functools import lru_cache

from crewwatch.core.text import label
from crewwatch.system import fs


@lru_cache(maxsize=1024)  # a look-up may go to a directory server
def user_name(uid: int) -> str:
    """The number itself if it has no name here, as a container's user may not."""
    try:
        return label(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)


@lru_cache(maxsize=1024)
def home_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_dir
    except KeyError:
        return ""


@lru_cache(maxsize=1024)
def _groups_of(uid: int) -> frozenset[int]:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return frozenset()
    return frozenset(os.getgrouplist(user.pw_name, user.pw_gid))


def mode_allows(uid: int, status: os.stat_result, access: int) -> bool:
    """Whether a file's mode gives a user `os.R_OK` or `os.X_OK`. What only an ACL allows counts as refused."""
    if uid == 0:
        return True
    if status.st_uid == uid:
        return bool(status.st_mode >> 6 & access)
    if status.st_gid in _groups_of(uid):
        return bool(status.st_mode >> 3 & access)
    return bool(status.st_mode & access)


def may_read(uid: int, path: str, container: str = "") -> bool:
    """For the system daemon, which may itself read everything. A path through a link is refused. Raises OSError.

    `container` is the root folder that the path starts from, if that is not the host's.
    """
    reached = container
    *folders, name = path.strip("/").split("/")
    for folder in folders:
        reached += f"/{folder}"
        status = fs.lstat(reached)
        if not stat.S_ISDIR(status.st_mode) or not mode_allows(uid, status, os.X_OK):
            return False
    return mode_allows(uid, fs.lstat(f"{reached}/{name}"), os.R_OK)


def owner_of(path: str) -> str:
    """The name of the user who owns a file or folder. Empty if it cannot be looked at."""
    try:
        return user_name(fs.stat(path).st_uid)
    except OSError:
        return ""
