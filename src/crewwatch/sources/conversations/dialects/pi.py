"""Plain pi. Its files name no process, and its process names no file."""

import codecs
import os
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from crewwatch.core.model.diagnosis import REFUSALS, ErrorKind
from crewwatch.core.model.facts import Cost, TokenCount
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.core.patterns import closing_of, sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import UUID, Dialect, GivenWork, Launch, Owner, Parser, digest, runs_script
from crewwatch.sources.conversations.work import effect_of_command, prompt_digest
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.errors import diagnosis_of
from crewwatch.sources.io.files import read_whole
from crewwatch.sources.io.loose import NULL, is_blank, items, parsed, table
from crewwatch.sources.io.typed import Amount, Count, RecordDecoder, text_in

# pi waits up to 8 s before it tries a failed request again, and older versions give no sign that they will.
_LONGEST_BACKOFF = 10.0
# After an overflow it compacts, and writes nothing until the summary has come.
_LONGEST_COMPACTION = 300.0
_OTHER_ROWS = ("custom", "custom_message", "model_change", "thinking_level_change", "label", "context_edit")
_EFFECTS = {
    **dict.fromkeys(("write", "edit"), e.CallEffect.EDIT),
    **dict.fromkeys(("read", "grep", "find", "ls"), e.CallEffect.LOOK),
}
# How pi-crew begins a worker's prompt.
_CREW_PROMPT = b"# pi-crew Worker Runtime Context"
_ROWS_BEFORE_PROMPT = 12


class _PiPart(Struct, gc=False):
    type: str = ""
    id: str = ""
    name: str = ""
    text: Raw = NULL
    arguments: Raw = NULL


class _Cost(Struct, gc=False, rename="camel"):
    input: Amount = 0.0
    output: Amount = 0.0
    cache_read: Amount = 0.0
    cache_write: Amount = 0.0
    total: Amount = 0.0


class _PiUsage(Struct, gc=False, rename="camel"):
    input: Count = 0
    output: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
    cache_write1h: Count = 0
    cost: _Cost | None = None


class _PiMessage(Struct, gc=False, rename="camel"):
    role: str = ""
    content: Raw = NULL  # a result's is digested as it was written
    model: str = ""
    provider: str = ""
    usage: _PiUsage | None = None
    stop_reason: str = ""
    error_message: str = ""
    tool_call_id: str = ""
    is_error: bool = False


class _PiRow(Struct, gc=False, rename="camel"):
    type: str = ""
    id: str = ""
    timestamp: str | float = ""
    cwd: str = ""
    parent_session: str = ""
    branched_from: str = ""
    message: _PiMessage | None = None
    model: str = ""
    usage: _PiUsage | None = None


_ROW = RecordDecoder(_PiRow)
_PARTS = RecordDecoder(list[_PiPart])


class PiParser(Parser):
    parent: str = ""  # the conversation that this one was forked from
    began_at: float = 0.0
    model: str = ""
    provider: str = ""
    failure: e.Ended | None = None  # if the last reply was an error

    def parse(self, record: bytes) -> list[e.Event] | None:
        row = _ROW.decode(record)
        if row is None:
            return None
        at = epoch(row.timestamp)
        if at is None:
            return []
        if row.type == "session":
            self.began_at = at
            self.parent = _id_in_name(label(row.parent_session or row.branched_from, 4096))
            return [e.Setting(at, label(row.cwd, 4096))]
        message = row.message if row.type == "message" and row.message else _PiMessage()
        self.model = label(message.model) or self.model
        self.provider = label(message.provider) or self.provider
        events = self._usage(at, row, message.usage or row.usage)
        if self._is_copy(at):
            return [e.Copied(at, self.parent, self._events(at, row, message)), *events]
        return self._events(at, row, message) + events

    def _is_copy(self, at: float) -> bool:
        return bool(self.parent) and at < self.began_at

    def _events(self, at: float, row: _PiRow, message: _PiMessage) -> list[e.Event]:
        if row.type == "compaction":
            events: list[e.Event] = [e.ContextCompacted(at, unmetered=row.usage is None)]
            if self.failure and self.failure.unless_within == _LONGEST_COMPACTION:
                events.append(e.Working(at))
            return events
        if row.type == "context_edit" and self.failure:
            return [self._tries_again(at, self.failure)]
        if message.role == "user":
            self.failure = None
            return [e.Prompt(at, digest=prompt_digest(bytes(message.content)))]
        if message.role == "toolResult":
            if self.skips_calls:
                return []
            return [self.result(at, label(message.tool_call_id), bytes(message.content), failed=message.is_error)]
        if message.role == "assistant":
            return self._reply(at, message)
        return [e.Noted(at)] if row.type in _OTHER_ROWS or message.role == "bashExecution" else []

    def _tries_again(self, at: float, failure: e.Ended) -> e.Event:
        """pi takes a failed reply out of the context before each retry, and before it compacts."""
        if failure.diagnosis.kind.can_be_shared:
            return e.Working(at)
        # This may be an overflow. If there is nothing to compact, pi then gives up without another row.
        self.failure = replace(failure, at=at, unless_within=_LONGEST_COMPACTION)
        return self.failure

    def _reply(self, at: float, message: _PiMessage) -> list[e.Event]:
        self.failure = None
        if message.stop_reason == "aborted":
            return [e.Ended(at, TurnOutcome.INTERRUPTED)]
        if message.stop_reason == "error":
            return self._failure(at, message.error_message)
        parts = _PARTS.decode(message.content) or []
        answer = e.Answer(at, self.model, provider=self.provider)
        if calls := [part for part in parts if part.type == "toolCall"]:
            answer.calls = () if self.skips_calls else tuple(self._call(part) for part in calls)
            return [answer]
        if message.stop_reason == "length":
            answer.outcome = Outcome.CUT_OFF
            return [answer, e.Ended(at, TurnOutcome.CUT_OFF)]
        if all(is_blank(part.text) for part in parts):
            answer.outcome = Outcome.EMPTY
            return [answer, e.Ended(at, TurnOutcome.EMPTY)]
        ended = e.Ended(at, TurnOutcome.FINISHED)
        if not self.skips_calls:
            ended.closing = closing_of("\n".join(text_in(part.text) for part in parts))
        return [answer, ended]

    def _call(self, part: _PiPart) -> e.ToolCall:
        arguments = bytes(part.arguments)
        call = e.ToolCall(label(part.id), label(part.name, 64), digest(arguments), polls=sleeps(arguments))
        is_shell = call.name == "bash"
        call.effect = effect_of_command(arguments) if is_shell else _EFFECTS.get(call.name, e.CallEffect.COMMAND)
        self.digests.called(call.id, call.digest, arguments if is_shell else b"")
        return call

    def _failure(self, at: float, text: str) -> list[e.Event]:
        error = self.excerpt(text) or "no reason given"
        diagnosis = diagnosis_of(text, at)
        is_refused = diagnosis.kind in REFUSALS and diagnosis.http_status != 429
        patience = 3.0 if is_refused else _LONGEST_BACKOFF
        may_retry = not is_refused and (diagnosis.kind.can_be_shared or diagnosis.kind is ErrorKind.TOO_LONG)
        self.failure = e.Ended(at, TurnOutcome.FAILED, error, diagnosis, unless_within=patience, may_retry=may_retry)
        return [e.Failure(at, error, diagnosis, provider=self.provider), self.failure]

    def _usage(self, at: float, row: _PiRow, usage: _PiUsage | None) -> list[e.Event]:
        if usage is None:
            return []
        tokens = TokenCount(usage.input, usage.output, usage.cache_read, usage.cache_write)
        if not tokens.total:
            return []
        # A row's id is short, and only unique within its file. A fork keeps both the id and the time.
        used = e.Used(
            at, f"{label(row.id)}@{at}:{tokens.total}", label(row.model) or self.model, tokens, provider=self.provider
        )
        used.long_cache = usage.cache_write1h
        if self._is_copy(at):
            used.copied_from = self.parent
        # A provider that has no prices reports zero.
        if (cost := usage.cost) and cost.total:
            used.cost = Cost(cost.input, cost.output, cost.cache_read, cost.cache_write, cost.total)
        return [used]


def _id_in_name(path: str) -> str:
    return _run_name(label(os.path.basename(path).removesuffix(".jsonl").partition("_")[2]), path)


def _run_name(session: str, path: str) -> str:
    """An id from `--session-id` is unique only in its working folder, so a mark of its file is added."""
    if not session or UUID.fullmatch(session):
        return session
    folder, name = os.path.split(path)
    began = name.partition("_")[0]
    return f"{session}@{digest(os.fsencode(f'{os.path.basename(folder)}/{began}')):08x}"


class Pi(Dialect):
    name = "pi"
    title = "pi"
    home_folder = ".pi/agent"
    root_variables = ("PI_CODING_AGENT_DIR", "PI_CODING_AGENT_SESSION_DIR")
    patterns = ("sessions/*/*.jsonl", "????-??-??T*_*.jsonl")
    parser = PiParser
    tool_variable = "PI_SESSION_ID"
    resume = "pi --session {run}"
    cannot_show = "which process has a conversation until a tool runs, if two share a folder"
    process_names = ("pi", "pi-rpc")
    streams_with_read = True

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        row = _ROW.decode(first_record())
        if row is None or row.type != "session" or not label(row.id):
            return None
        return Owner(
            _run_name(label(row.id), path), folder=label(row.cwd, 4096), created_at=epoch(row.timestamp) or 0.0
        )

    def is_foreign(self, start: Callable[[], bytes]) -> bool | None:
        lines = start().splitlines()[:_ROWS_BEFORE_PROMPT]
        for row in map(_ROW.decode, lines):
            if row and row.message and row.message.role == "user":
                return _CREW_PROMPT in bytes(row.message.content)[:1000]
        return None if len(lines) < _ROWS_BEFORE_PROMPT else False

    def run_of_tool(self, process: ProcessView) -> str:
        return _run_name(super().run_of_tool(process), self.transcript_of_tool(process) or "")

    def transcript_of_tool(self, process: ProcessView) -> str | None:
        return process.variable("PI_SESSION_FILE")

    def launch(self, process: ProcessView) -> Launch | None:
        if process.name not in self.process_names and not runs_script(process, "pi"):
            return None
        if process.variable("PI_CREW_KIND") == "subagent":
            return Launch(self.roots_of(process), foreign=True)
        # pi soon overwrites its command line, so the flags are seen only in a young process.
        flags = process.cmdline
        moved = [value for flag, value in pairwise(flags) if flag in {"--session-dir", "--agent-dir"}]
        if not moved and not process.variable("PI_CODING_AGENT_SESSION_DIR"):
            moved = _session_folders(process, self.roots_of(process))
        printing = "-p" in flags or "--print" in flags
        attended = False if printing else process.at_terminal
        # Behind a pipe it may be serving another program, and have nothing to do yet.
        piped = process.descriptor(0).startswith(("pipe:", "socket:"))
        work = GivenWork.UNRECORDED if printing or (attended is False and not piped) else None
        return Launch((*moved, *self.roots_of(process)), attended, work)

    def quote(self, row: dict[str, Any]) -> Iterator[q.Quote]:
        message = table(row.get("message"))
        content = message.get("content")
        if message.get("role") == "user":
            yield q.Prompted(q.text_of(content))
        elif message.get("role") == "toolResult":
            yield q.Returned(label(message.get("toolCallId")), q.text_of(content), message.get("isError") is True)
        elif message.get("stopReason") == "error":
            yield q.Failed(q.text_of(message.get("errorMessage")))
        elif message.get("role") == "assistant":
            yield q.Answered(q.text_of(content))
            for part in map(table, items(content)):
                if part.get("type") == "toolCall":
                    name = label(part.get("name"))
                    arguments = part.get("arguments")
                    files = q.paths_in(arguments) if _EFFECTS.get(name) is e.CallEffect.EDIT else ()
                    yield q.Called(label(part.get("id")), name, arguments, files)


def _session_folders(process: ProcessView, roots: tuple[str, ...]) -> list[str]:
    """Where the setting `sessionDir` leads, in the project's settings or the user's. No other setting is kept."""
    found = []
    for folder in (".pi", *roots):
        try:
            path = process.reachable(f"{folder}/settings.json")
            settings = parsed(read_whole(path, 2**20).removeprefix(codecs.BOM_UTF8)) if path else {}
        except OSError:
            continue
        if named := label(settings.get("sessionDir"), 4096):
            is_in_home = process.home and named.partition("/")[0] == "~"
            found.append(f"{process.home}{named[1:]}" if is_in_home else named)
    return found
