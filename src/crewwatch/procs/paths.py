"""Turning a path as a process in a container sees it into a path that the daemon can open."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from crewwatch.system import fs


class _MountedFolder(NamedTuple):
    device: str
    source: PurePosixPath  # the folder of the file system that is mounted
    target: PurePosixPath


def existing_part(root: str, path: str) -> str:
    """The path, or the nearest folder above it that exists inside `root`."""
    while path != "/" and not fs.lexists(root + path):
        path = os.path.dirname(path)
    return path


def is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samestat(fs.lstat(one), fs.lstat(other))
    except OSError:
        return False


def paths_between(seen_by: str, path: str, wanted_by: str) -> Iterator[str]:
    """Where one process's file may be for another: at the same path, or wherever its volume is mounted.

    Each process is given as its folder in /proc.
    """
    yield path
    given = PurePosixPath(path)
    holding = [mount for mount in _mounts(f"{seen_by}/mountinfo") if given.is_relative_to(mount.target)]
    if not holding:
        return
    # Of two mounts on one folder, the later hides the earlier.
    holder = max(reversed(holding), key=lambda mount: len(mount.target.parts))
    on_device = holder.source / given.relative_to(holder.target)
    for mount in _mounts(f"{wanted_by}/mountinfo"):
        if mount.device == holder.device and on_device.is_relative_to(mount.source):
            yield str(mount.target / on_device.relative_to(mount.source))


def is_mounted_in(process: str, path: str) -> bool:
    """Whether a process, given as its folder in /proc, has one of our files anywhere."""
    _, inside = fs.split_root(path)
    candidates = paths_between(f"{os.path.dirname(process)}/self", inside, process)
    return any(is_same_file(path, f"{process}/root{theirs}") for theirs in candidates)


def _mounts(mountinfo: str) -> Iterator[_MountedFolder]:
    try:
        with open(mountinfo, "rb") as file:
            lines = file.readlines()
    except OSError:
        return
    for line in lines:
        _id, _parent, device, source, target, *_ = line.split(b" ")
        yield _MountedFolder(
            device.decode(), PurePosixPath(fs.mount_path(source)), PurePosixPath(fs.mount_path(target))
        )
