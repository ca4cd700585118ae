"""A file with no name that needs no disk, since the disk may be full just when a page must get out."""

import os
from typing import BinaryIO

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def memory_file() -> BinaryIO:
    """Raises OSError."""
    # conda-forge's Python has no `os.memfd_create`. ctypes is imported late, since most commands never need it.
    import ctypes

    handle = ctypes.CDLL(None, use_errno=True).memfd_create(b"crewwatch", _CLOSE_ON_EXEC)
    if handle < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return open(handle, "w+b")
