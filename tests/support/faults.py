"""Ways to harm a night."""

import resource
from contextlib import contextmanager


@contextmanager
def limited(night, kind, soft):
    """A resource limit on this process. The made-up /proc is files too, so it stands still meanwhile."""
    night.proc.advance = lambda _: None
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)
        del night.proc.advance


def flip_in_schema(path, word):
    data = bytearray(path.read_bytes())
    data[data.index(word) + 2] ^= 0x80
    path.write_bytes(data)
