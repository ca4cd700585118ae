"""The daemon's log: its own events and its alerts, to the journal or to standard output."""

import asyncio
import contextlib
import logging
import os
import queue
import select
import sys
from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import msgspec
import structlog

from crewwatch.core.alerting.messages import Message, advice, one_line
from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.core.encoding import encode
from crewwatch.core.model.facts import Severity
from crewwatch.core.text import flat, printable
from crewwatch.core.units import epoch, iso
from crewwatch.delivery.base import OutputError
from crewwatch.delivery.outputs import journal
from crewwatch.delivery.sending import BatchOutput
from crewwatch.system import threads

Format = Literal["console", "json", "journal"]
_MAX_BACKLOG = 1000
_MAX_SUMMARY_LINES = 50
_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
_COLOURS = {"high": "1;31", "medium": "33", "low": "2", "resolved": "32", "error": "31", "warning": "33"}


def choose_format(given: str) -> Format:
    formats: tuple[Format, ...] = ("console", "json", "journal")
    for name in formats:
        if given == name:
            return name
    # A program started from a desktop inherits JOURNAL_STREAM, so check that it names our own standard output.
    output = os.fstat(1)
    if os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}":
        return "journal"
    return "console" if os.isatty(1) else "json"


def _write_all(data: bytes) -> None:
    while data:
        select.select([], [1], [])
        data = data[os.write(1, data) :]


class LogOutput(BatchOutput):
    """Writes on a thread of its own, so that a frozen journald or an unread pipe stops nothing else."""

    name = "log"
    batch_size = 1

    def __init__(self, form: Format, min_severity: Severity = "low", *, hosts: bool = False) -> None:
        self.min_severity = min_severity
        self.problem_if_slow = f"nothing reads the {form} log"
        self._form = form
        self._show_hosts = hosts
        self._colour = os.isatty(1) and not os.environ.get("NO_COLOR")
        self._write = journal.Journal().send if form == "journal" else _write_all
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # One thread writes everything, so that lines keep their order.
        self._writer = threads.start(self._work)

    def install(self) -> None:
        """Make this the process's log."""
        structlog.configure(
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.format_exc_info,
                self._event,
            ],
            cache_logger_on_first_use=False,
        )
        # These libraries log URLs and logins; what matters reaches us as errors.
        for library in ("mqtt", "apprise", "urllib3"):
            logging.getLogger(library).addHandler(logging.NullHandler())

    def close(self) -> None:
        self._jobs.put(None)
        threads.finishes(self._writer, 1.0)

    async def send(self, batch: Sequence[Message]) -> None:
        (message,) = batch
        written: Future[None] = Future()
        written.set_running_or_notify_cancel()
        self._jobs.put(partial(threads.run_into, partial(self._write, self._alert(message)), written))
        try:
            await asyncio.wrap_future(written)
        except OSError as error:
            raise OutputError(f"cannot write to the {self._form} log: {error.strerror}") from None

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()

    def _event(self, _: object, __: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        if self._jobs.qsize() < _MAX_BACKLOG:
            self._jobs.put(partial(self._write_event, dict(event), datetime.now(UTC).timestamp()))
        raise structlog.DropEvent

    def _write_event(self, event: dict[str, Any], wall: float) -> None:
        text = _event_text(event)
        if self._form == "json":
            safe = {key: printable(value) if isinstance(value, str) else value for key, value in event.items()}
            data = _json({"event": event["event"], **safe, "timestamp": iso(wall)})
        elif self._form == "journal":
            priority = _PRIORITIES.get(event["level"], _PRIORITIES["info"])
            data = journal.datagram({"MESSAGE": text, "PRIORITY": priority, "CREWWATCH_EVENT": event["event"]})
        else:
            data = self._console(wall, event["level"], text)
        try:
            self._write(data)
        except OSError:
            with contextlib.suppress(OSError):
                print(text, file=sys.stderr)

    def _alert(self, message: Message) -> bytes:
        if self._form == "journal":
            return journal.datagram(journal.alert_fields(message))
        if self._form == "json":
            return _json({"event": "alert", "alert": message, "timestamp": message.at})
        line = one_line(message)
        if self._show_hosts:
            line = f"{message.host}: {line}"
        text = flat(line, 1000)
        if message.is_loud:
            text += f"\n         → {flat(advice(message), 500)}"
        if message.rule == DAILY_SUMMARY.name:
            for detail in str(message.context.get("details", "")).splitlines()[:_MAX_SUMMARY_LINES]:
                text += f"\n         {flat(detail, 300)}".rstrip(" ")
        grade = "resolved" if message.state == "resolved" else message.severity
        return self._console(epoch(message.at) or 0.0, grade, text)

    def _console(self, wall: float, grade: str, text: str) -> bytes:
        if self._colour and grade in _COLOURS:
            first, newline, rest = text.partition("\n")
            text = f"\x1b[{_COLOURS[grade]}m{first}\x1b[0m{newline}{rest}"
        return f"{datetime.fromtimestamp(wall, UTC).astimezone():%H:%M:%S} {text}\n".encode(errors="replace")


def _event_text(event: dict[str, Any]) -> str:
    fields = [f"{key}={value}" for key, value in event.items() if key not in {"level", "event", "exception"}]
    text = flat(" ".join([event["event"], *fields]), 2000)
    if trace := event.get("exception"):
        text += f"\n{printable(trace)}"
    return text


def _json(record: dict[str, Any]) -> bytes:
    return encode(partial(msgspec.json.encode, enc_hook=str), record) + b"\n"
