"""Quoting the end of an agent's log, for `crewwatch show`. Nothing here may reach a fact."""

import json
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from crewwatch.core.evidence import QuotedCall
from crewwatch.core.units import iso
from crewwatch.sources.io.files import read_part
from crewwatch.sources.io.loose import items, parsed, table

TAIL_BYTES = 4 * 2**20
_SHORT_ID = 12
# The argument that says most about a call, whichever tool it is for.
_COMMAND_KEYS = ("command", "cmd")


class Prompted(NamedTuple):
    text: str


class Called(NamedTuple):
    id: str  # where a format has no ids, results pair with calls in order
    tool: str
    arguments: Any
    files: tuple[str, ...] = ()  # those that it changes if it works


class Returned(NamedTuple):
    id: str
    text: str
    failed: bool = False


class Answered(NamedTuple):
    """What the model said, which is its answer unless a call follows."""

    text: str


class Failed(NamedTuple):
    """A request to the model, or the whole turn."""

    error: str


Quote = Prompted | Answered | Called | Returned | Failed


class Story:
    """What a log tells, from its quotes in order. The error is of the latest turn."""

    def __init__(self) -> None:
        self.prompt = ""
        self.error = ""
        self.answer = ""
        self.changed: dict[str, None] = {}  # the files that edits have changed, in order
        self.calls: list[QuotedCall] = []
        self._known: dict[str, tuple[str, float | None]] = {}  # the command and time of each id
        self._open: dict[str, deque[tuple[QuotedCall, Called]]] = {}

    def add(self, quote: Quote, at: float | None) -> None:
        match quote:
            case Prompted():
                self.prompt = quote.text
                self.error = self.answer = ""
            case Answered() if quote.text.strip():
                self.answer = quote.text
            case Called() if self._is_known(quote, at):
                pass
            case Called():
                self.answer = ""
                call = QuotedCall(
                    at=iso(at) if at else None, tool=quote.tool or "tool", command=command_of(quote.arguments)
                )
                self.calls.append(call)
                self._known[quote.id] = (call.command, at)
                self._open.setdefault(quote.id, deque()).append((call, quote))
            case Returned() if self._open.get(quote.id):
                call, called = self._open[quote.id].popleft()
                call.result = quote.text
                call.failed = quote.failed
                if not quote.failed:
                    self.changed |= dict.fromkeys(called.files)
            case Failed() if quote.error:
                self.error = quote.error

    def _is_known(self, called: Called, at: float | None) -> bool:
        """Whether its record has come again, revised or copied. Some gateways give every call the same short id."""
        if not called.id or called.id not in self._known:
            return False
        command, first_at = self._known[called.id]
        return command == command_of(called.arguments) and (at == first_at or len(called.id) > _SHORT_ID)

    def give_up_open_calls(self) -> None:
        """No result will come for them, so the next one belongs to a later call."""
        self._open.clear()


def last_rows(path: str) -> Iterator[dict[str, Any]]:
    """The rows at the end of a JSON Lines file. Raises OSError."""
    return rows_in(read_part(path, -TAIL_BYTES, TAIL_BYTES).splitlines())


def first_prompt(records: Iterable[bytes], quote: Callable[[dict[str, Any]], Iterable[Quote]]) -> str:
    """Empty if there is none."""
    rows = rows_in(records)
    return next((each.text for row in rows for each in quote(row) if isinstance(each, Prompted)), "")


def rows_in(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that was cut in two is malformed, and is passed over like any other."""
    return filter(None, map(parsed, lines))


def text_of(content: Any) -> str:
    """A message's words. Agents write them as text, or as a list of parts."""
    if isinstance(content, str):
        return content
    texts = (table(part).get("text") for part in items(content))
    return "\n".join(text for text in texts if isinstance(text, str))


def paths_in(arguments: Any) -> tuple[str, ...]:
    """The file that the arguments of an editing tool name."""
    return tuple(
        value for name, value in table(arguments).items() if name.lower().endswith("path") and isinstance(value, str)
    )


def command_of(arguments: Any) -> str:
    """A shell command as it is. For other tools, their arguments, with the long ones last."""
    if not isinstance(arguments, dict):
        return "" if arguments is None else _written(arguments)
    for key in _COMMAND_KEYS:
        command = arguments.get(key)
        if isinstance(command, str):
            return command
        if isinstance(command, list):
            return shlex.join(map(str, command))
    if len(arguments) == 1:
        return _written(*arguments.values())
    pairs = [f"{name}={_written(value)}" for name, value in arguments.items()]
    return " ".join(sorted(pairs, key=lambda pair: (len(pair) > 200, "path" not in pair.partition("=")[0])))


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
