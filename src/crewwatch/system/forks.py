"""Letting a command use the host's other cores: a copy of its process does some work, and sends back messages.

`multiprocessing` takes longer to import than most of that work takes, and pickles far more slowly than msgspec encodes.
"""

import contextlib
import fcntl
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import BinaryIO, Generic, NoReturn, TypeVar

import msgspec

from crewwatch.core.encoding import encode
from crewwatch.core.errors import UsageError

T = TypeVar("T")
# It is given the function with which it sends each message.
Work = Callable[[Callable[[T], None]], None]

# One process takes in all that the copies send, and could not keep up with more.
_MOST_CORES = 4
_PIPE_SIZE = 2**20  # how far a copy may get ahead
_BUFFER = 2**16  # each write wakes the reader, so messages are gathered
_LENGTH_BYTES = 8
_is_allowed = False


def allow() -> None:
    """For a command that a person waits for. The daemon and its helpers keep to one core."""
    global _is_allowed
    _is_allowed = True


def usable_cores() -> int:
    """1 if no copy may be made. A copy would have none of our threads, but all the locks that they hold."""
    if not _is_allowed or threading.active_count() > 1:
        return 1
    return min(_MOST_CORES, len(os.sched_getaffinity(0)))


class Fork(Generic[T]):
    """A copy of this process at work."""

    def __init__(self, pipe: BinaryIO, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self._pipe = pipe
        self._decoder = decoder

    def messages(self) -> Iterator[T]:
        """Without end, so the work's own messages must say when it is done. Raises UsageError if none comes."""
        while True:
            length = int.from_bytes(self._pipe.read(_LENGTH_BYTES))
            data = self._pipe.read(length)
            if not data or len(data) < length:
                raise UsageError("A process that was reading files for this command ended too soon. Run it again.")
            yield self._decoder.decode(data)


def start(work: Work[T], decoder: msgspec.msgpack.Decoder[T], stack: contextlib.ExitStack) -> Fork[T] | None:
    """None if no copy can be made. It is ended with the stack, and must not use a database that is open now."""
    try:
        reading_end, writing_end = os.pipe()
        receiving = stack.enter_context(open(reading_end, "rb", _BUFFER))  # noqa: SIM115 - the stack closes it
        with open(writing_end, "wb", _BUFFER) as sending:
            with contextlib.suppress(OSError):
                fcntl.fcntl(sending, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            pid = os.fork()
            if not pid:
                receiving.close()
                _work_and_exit(work, sending)
    except OSError:
        return None
    stack.callback(_end, pid, receiving)
    return Fork(receiving, decoder)


def interleaved(shares: Sequence[Iterable[T]], kind: type[T]) -> Iterator[T]:
    """One value from each share in turn, until all are used up. Each is worked out by a copy, if one can be made."""
    decoder: msgspec.msgpack.Decoder[T | None] = msgspec.msgpack.Decoder(kind | None)
    with contextlib.ExitStack() as stack:
        streams: deque[Iterator[T | None]] = deque()
        for share in shares:
            copy = start(partial(_send_all, share), decoder, stack) if usable_cores() > 1 else None
            streams.append(copy.messages() if copy else iter(share))
        while streams:
            stream = streams.popleft()
            if (value := next(stream, None)) is not None:
                yield value
                streams.append(stream)


def _send_all(values: Iterable[T], send: Callable[[T | None], None]) -> None:
    for value in values:
        send(value)
    send(None)


def _end(pid: int, pipe: BinaryIO) -> None:
    """A copy that is still at work stops at its next message, and can then delete its temporary files."""
    pipe.close()
    with contextlib.suppress(ChildProcessError):  # the kernel has reaped it, since SIGCHLD is ignored
        os.waitpid(pid, 0)


def _work_and_exit(work: Work[T], pipe: BinaryIO) -> NoReturn:
    """It runs none of the original's clean-up, which would close databases and print buffered text twice."""
    global _is_allowed
    _is_allowed = False
    try:
        work(partial(_send, pipe))
        pipe.flush()
    except BrokenPipeError:
        pass  # the original wants no more
    except Exception as error:  # noqa: BLE001
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(0)


def _send(pipe: BinaryIO, message: object) -> None:
    data = encode(msgspec.msgpack.encode, message)
    pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
