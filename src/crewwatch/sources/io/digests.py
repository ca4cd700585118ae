"""What the loop rules need to know of a tool's result, without keeping it.

Finding the noise in a result is the slowest part of reading a backlog, and most calls are made only once. So that is
done only for failures, and for calls that were made before.
"""

from zlib import crc32

from msgspec import Struct

from crewwatch.core import patterns

# As many as the rules remember.
_REMEMBERED_CALLS = 128
_MAX_OPEN_CALLS = 256


class Digested(Struct, frozen=True, gc=False):
    """The fields of the same names in a `ToolResult`."""

    digest: int
    failed: bool = False
    error: int = 0


class _OpenCall(Struct, frozen=True, gc=False):
    id: str
    arguments: int
    hides_exit_code: bool = False


class _LastResult(Struct, frozen=True, gc=False):
    checksum: int
    digested: Digested
    without_noise: int | None = None  # not worked out until the call is repeated


class ResultDigests:
    """One for each log. It is not saved: after a restart, a loop whose results drift is found anew."""

    def __init__(self) -> None:
        self._open: list[_OpenCall] = []
        self._last: dict[int, _LastResult] = {}  # by the call's arguments, oldest first

    def called(self, call: str, arguments: int, command: bytes = b"") -> None:
        """`command` is a shell's. Where a format gives calls no ids, they are empty and results come in order."""
        if len(self._open) > _MAX_OPEN_CALLS:
            del self._open[0]
        self._open.append(_OpenCall(call, arguments, command != b"" and patterns.hides_exit_code(command)))

    def forget_open_calls(self) -> None:
        self._open.clear()

    def returned(self, call: str, result: bytes, *, failed: bool | None) -> Digested:
        """`failed` is the agent's own flag, or None if it has none."""
        opened = self._take(call)
        checksum = crc32(result, bool(failed))
        last = self._last.pop(opened.arguments, None)
        if last is None or last.checksum != checksum:
            guesses = opened.hides_exit_code or (failed is None and len(result) <= patterns.SHORT_RESULT)
            if failed or (guesses and patterns.reads_as_error(result)):
                failure = Digested(patterns.failure_digest(result), failed=True, error=patterns.error_digest(result))
                last = _LastResult(checksum, failure)
            elif last is None:
                last = _LastResult(checksum, Digested(checksum))
            else:
                last = _repeated_success(result, checksum, last)
        elif last.without_noise is None and not last.digested.failed and len(result) <= patterns.SHORT_RESULT:
            # If it drifts later, as a time in minutes does, it is still the same loop.
            last = _LastResult(checksum, last.digested, patterns.result_digest(result))
        self._last[opened.arguments] = last
        if len(self._last) > _REMEMBERED_CALLS:
            del self._last[next(iter(self._last))]
        return last.digested

    def _take(self, call: str) -> _OpenCall:
        for opened in self._open:
            if opened.id == call:
                self._open.remove(opened)
                return opened
        return _OpenCall(call, 0)


def _repeated_success(result: bytes, checksum: int, last: _LastResult) -> _LastResult:
    """A result that says what the one before said gets that one's digest."""
    without_noise = patterns.result_digest(result)
    digested = last.digested if without_noise == last.without_noise else Digested(without_noise)
    return _LastResult(checksum, digested, without_noise)
