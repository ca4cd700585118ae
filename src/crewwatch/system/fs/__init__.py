"""File system calls that cannot hang their caller. Use these, not `os`, for any path that agents write.

On a local disk each is the plain call. On a mount that can hang, such as NFS or FUSE, it runs on another thread
with a deadline, and raises `StuckError` (an OSError) if that passes. Further calls on that mount fail at once,
until it answers again. As in `os.path`, the functions that return a bool say False on any error.

Paths must be absolute, and a path that may hold symbolic links must go through `realpath` first.
"""

from crewwatch.system.fs.calls import (
    Entry,
    entries,
    exists,
    glob,
    isdir,
    isfile,
    lexists,
    listdir,
    lstat,
    realpath,
    realpath_inside,
    stat,
)
from crewwatch.system.fs.mounts import (
    StuckError,
    call,
    can_hang,
    hurry,
    is_stuck,
    is_through_root,
    mount_path,
    split_root,
    stuck_mounts,
)

__all__ = [
    "Entry",
    "StuckError",
    "call",
    "can_hang",
    "entries",
    "exists",
    "glob",
    "hurry",
    "is_stuck",
    "is_through_root",
    "isdir",
    "isfile",
    "lexists",
    "listdir",
    "lstat",
    "mount_path",
    "realpath",
    "realpath_inside",
    "split_root",
    "stat",
    "stuck_mounts",
]
