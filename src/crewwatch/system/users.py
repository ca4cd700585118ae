"""The names of users."""

import pwd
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


def owner_of(path: str) -> str:
    """The name of the user who owns a file or folder. Empty if it cannot be looked at."""
    try:
        return user_name(fs.stat(path).st_uid)
    except OSError:
        return ""
