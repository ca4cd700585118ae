"""Every call from the daemon into a source or a reader goes through here.

A call that raises is logged and becomes a blind spot, and the caller gets a harmless answer. So a fault in one
source leaves the other sources alone, and a fault in one reader leaves the other runs alone.

The calls that are made in every pass catch for themselves, since going through `attempt` costs more than they do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import structlog

from crewwatch.core.model import facts as f
from crewwatch.core.model.charges import Item
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.procs.claims import Claim
from crewwatch.procs.view import ProcessView
from crewwatch.sources.base import Memory, Reader, RunOrigin, Source
from crewwatch.sources.io.files import why
from crewwatch.sources.registry import Choices, Framework, configure
from crewwatch.system.watching import OnChange, Urgency, Watcher

T = TypeVar("T")

# What has failed is left alone for this long, and then tried again.
_PAUSE = 30.0
# Where a run's blind spot is said to be, when its reader has failed.
_READER = "crewwatch"
log = structlog.get_logger()


class DamagedCursorError(Exception):
    """The run must be read from its start."""


class _Fault:
    """The latest failure of one kind of call."""

    def __init__(self, event: str, **about: str) -> None:
        self.reason = ""
        self._log = partial(log.exception, event, seconds=_PAUSE, **about)
        self._until_t = NEVER

    def is_recent(self, now: Now) -> bool:
        return now.t < self._until_t

    def attempt(self, call: Callable[[], T], fallback: T, now: Now) -> T:
        try:
            return call()
        except DamagedCursorError:
            raise
        except Exception as error:  # noqa: BLE001
            self.note(error, now)
            return fallback

    def note(self, error: Exception, now: Now) -> None:
        if not self.is_recent(now):
            self._log()
            self._until_t = now.t + _PAUSE
        if isinstance(error, OSError):
            self.reason = why(error)
        else:
            self.reason = f"an internal {type(error).__name__}; the log has the details"


class GuardedSource:
    def __init__(self, framework: Framework, memory: Memory, watcher: Watcher, clock: Callable[[], Now]) -> None:
        self.name = framework.name
        self._clock = clock
        # Scans pause after a failure. Other calls go on, since each is about one process or one run.
        self._scan_fault = _Fault("source_quarantined", source=self.name)
        self._call_fault = _Fault("source_failed", source=self.name)
        self._configure: Callable[[], None] | None = None
        self.inner = framework.source(memory, _GuardedWatcher(watcher, self._note))

    def attempt(self, call: Callable[[], T], fallback: T) -> T:
        return self._call_fault.attempt(call, fallback, self._clock())

    def _note(self, error: Exception) -> None:
        self._call_fault.note(error, self._clock())

    def configure(self, roots: Sequence[str], choices: Choices, *, discover: bool) -> None:
        """It takes effect at the next scan, which tries it again if it fails."""
        self._configure = lambda: configure(self.inner, roots, choices, discover=discover)

    @property
    def busy(self) -> bool:
        if self._scan_fault.reason and self._scan_fault.is_recent(self._clock()):
            return False
        try:
            return self._configure is not None or self.inner.busy
        except Exception as error:  # noqa: BLE001
            self._note(error)
            return False

    def scan(self, now: Now) -> list[RunKey]:
        if self._scan_fault.is_recent(now):
            return []
        self._scan_fault.reason = ""
        return self._scan_fault.attempt(partial(self._scan, now), [], now)

    def _scan(self, now: Now) -> list[RunKey]:
        if self._configure:
            self._configure()
            self._configure = None
        return self.inner.scan(now)

    def open(self, key: RunKey, cursor: bytes | None) -> "GuardedReader":
        """Raises DamagedCursorError. After any other failure the reader reports it, and tries again later."""
        return GuardedReader(key, cursor, self.inner, self._clock)

    def since(self, key: RunKey) -> float:
        """If that is not known, nothing counts as history."""
        return self.attempt(lambda: self.inner.since(key), 0.0)

    def claim(self, process: ProcessView) -> Claim | None:
        return self.attempt(lambda: self.inner.claim(process), None)

    def adopt(self, key: RunKey) -> bool:
        return self.attempt(lambda: self.inner.adopt(key), False)

    def identity(self, key: RunKey) -> str:
        return self.attempt(lambda: self.inner.identity(key), key.run)

    def take_items(self, key: RunKey) -> list[Item]:
        return self.attempt(lambda: self.inner.take_items(key), list[Item]())

    def origin(self, key: RunKey) -> RunOrigin | None:
        return self.attempt(lambda: self.inner.origin(key), None)

    def problems(self) -> dict[str, str]:
        found = self.attempt(lambda: dict(self.inner.problems()), dict[str, str]())
        if self._scan_fault.reason:
            found[self.name] = f"its new runs cannot be found: {self._scan_fault.reason}"
        elif self._call_fault.is_recent(self._clock()):
            found[self.name] = self._call_fault.reason
        return found


class _GuardedWatcher:
    """File events also call into a source."""

    def __init__(self, watcher: Watcher, on_error: Callable[[Exception], None]) -> None:
        self._watcher = watcher
        self._on_error = on_error

    def watch(self, folder: str, on_change: OnChange) -> bool:
        def guarded(name: str) -> Urgency:
            try:
                return on_change(name)
            except Exception as error:  # noqa: BLE001
                self._on_error(error)
                return Urgency.NONE

        return self._watcher.watch(folder, guarded)

    def unwatch(self, folder: str) -> None:
        self._watcher.unwatch(folder)


class GuardedReader:
    def __init__(
        self,
        key: RunKey,
        cursor: bytes | None,
        source: Source,
        clock: Callable[[], Now],
    ) -> None:
        self.behind = False
        self._clock = clock
        self._fault = _Fault("run_quarantined", run=key.run)
        self._open: Callable[[], Reader] = lambda: source.open(key, cursor)
        self._first_cursor = cursor
        self._cursor_is_lost = False
        self._reported = ""
        self.inner: Reader | None = None
        self.inner = self._attempt(self._open_first_time, None)

    @property
    def dirty(self) -> bool:
        if self._fault.reason:
            return self._fault.reason != self._reported or not self._fault.is_recent(self._clock())
        try:
            return self.inner is None or self.inner.dirty
        except Exception as error:  # noqa: BLE001
            self._fault.note(error, self._clock())
            return True

    def sweep(self) -> None:
        self._ask(lambda reader: reader.sweep(), None)

    def read(self, now: Now, budget: int) -> list[f.Fact]:
        facts: list[f.Fact] = []
        self.behind = False
        if not self._fault.is_recent(now):
            self._fault.reason = ""
            self.inner = self.inner or self._attempt(self._open, None)
            if self.inner:
                facts = self._read(self.inner, now, budget)
        if self._fault.reason != self._reported:
            self._reported = self._fault.reason
            facts.append(f.BlindSpot(_READER, self._reported))
        return facts

    def cursor(self) -> bytes | None:
        """None once it has been lost. The stored facts are then dropped, and a restart reads the run again."""
        if self.inner is None:
            return self._first_cursor or b""
        cursor = None if self._cursor_is_lost else self._ask(lambda reader: reader.cursor(), None)
        self._cursor_is_lost = cursor is None
        return cursor

    def stamp(self) -> str | None:
        return self._ask(lambda reader: reader.stamp(), None)

    def close(self) -> None:
        self._ask(lambda reader: reader.close(), None)

    def _open_first_time(self) -> Reader:
        try:
            return self._open()
        except ValueError as error:
            if self._first_cursor:
                raise DamagedCursorError from error
            raise

    def _read(self, reader: Reader, now: Now, budget: int) -> list[f.Fact]:
        try:
            facts = reader.read(now, budget)
            self.behind = reader.behind
        except Exception as error:  # noqa: BLE001
            self._fault.note(error, now)
            # A read that fails may have moved past records that it never returned.
            return [f.Gap()]
        return facts

    def _ask(self, question: Callable[[Reader], T], fallback: T) -> T:
        if self.inner is None:
            return fallback
        return self._attempt(partial(question, self.inner), fallback)

    def _attempt(self, call: Callable[[], T], fallback: T) -> T:
        return self._fault.attempt(call, fallback, self._clock())
