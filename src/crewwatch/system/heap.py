"""Giving freed memory back to the system."""

import ctypes

# glibc keeps what is freed in the middle of its heap, such as the tables of a long listing. Other C libraries do not.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    if _trim:
        _trim(ctypes.c_size_t(0))
