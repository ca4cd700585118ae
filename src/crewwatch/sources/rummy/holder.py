"""Which process has a database open."""

import os
from pathlib import Path

from crewwatch.system import fs


def holder(path: str) -> int | None:
    """The pid of its writer, where that is on this host and visible to us.

    A connection in WAL mode always holds a lock, so /proc/locks names the few candidates.
    """
    try:
        status = fs.stat(path)
        with open("/proc/locks", "rb") as file:
            locks = [line.split() for line in file]
    except OSError:
        return None
    inode = b":%d" % status.st_ino
    pids = {int(words[-4]) for words in locks if len(words) >= 8 and words[-3].endswith(inode)}
    return next((pid for pid in sorted(pids - {os.getpid()}) if pid > 0 and _writes(pid, path)), None)


def _writes(pid: int, path: str) -> bool:
    """Inode numbers repeat across file systems, and readers hold locks too."""
    try:
        handles = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for handle in handles:
        try:
            # Its own path may differ from ours, in a container.
            if os.readlink(f"/proc/{pid}/fd/{handle}").endswith(os.path.basename(path)):
                flags = Path(f"/proc/{pid}/fdinfo/{handle}").read_bytes().split()[3]
                if fs.call(path, os.path.samefile, f"/proc/{pid}/fd/{handle}", path) and int(flags, 8) & os.O_RDWR:
                    return True
        except (OSError, IndexError):
            continue
    return False
