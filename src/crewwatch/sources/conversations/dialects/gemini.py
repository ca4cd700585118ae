"""Gemini CLI. A launcher runs the real program as its child, and neither names a file or is named by one."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.facts import TokenCount
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.core.patterns import closing_of, sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import (
    Dialect,
    GivenWork,
    Launch,
    Owner,
    RevisingParser,
    digest,
    runs_script,
)
from crewwatch.sources.conversations.storage import APPENDED_LINES, KeyedRecord, RewrittenDocument, Storage
from crewwatch.sources.conversations.work import effect_of_command, items_not_begun, prompt_digest
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.errors import read_error
from crewwatch.sources.io.files import read_part, read_whole
from crewwatch.sources.io.loose import NULL, items, table
from crewwatch.sources.io.typed import Count, RecordDecoder, text_in
from crewwatch.system import fs

_MAX_DOCUMENT = 256 * 2**20
_ROWS_BEFORE_PROMPT = 12
# A reply's first row has no calls. The row that adds them follows within this long.
_CALLS_FOLLOW = 2.0
# After the loop detector's warning, the next reply comes within this long, or is cut without a trace.
_LONGEST_REPLY = 300.0
_CONTEXT = "<session_context>"
_LOOP_WARNING = "System: Potential loop detected"
_OWN_PROMPT = "System: "
_SUMMARY_TAKEN = "Got it. Thanks for the additional context"
_GATES = {"ask_user": e.Gate.QUESTION, "exit_plan_mode": e.Gate.QUESTION, "invoke_agent": e.Gate.PAUSE}
_SHELL = "run_shell_command"
_EFFECTS = {
    **dict.fromkeys(("write_file", "replace"), e.CallEffect.EDIT),
    **dict.fromkeys(("write_todos", "save_memory", "ask_user", "update_topic", "complete_task"), e.CallEffect.NOTE),
    **dict.fromkeys(("read_file", "read_many_files", "list_directory", "glob", "grep_search"), e.CallEffect.LOOK),
    **dict.fromkeys(("search_file_content", "web_fetch", "google_web_search", "invoke_agent"), e.CallEffect.LOOK),
}
# A headless job is not offered the tools that would need approval, so it does not find them.
# Patterns stay text until `re` first needs them, so that a host without this agent compiles none.
_DENIED = r'Tool (?:execution (?:denied|blocked)|"(?:run_shell_command|write_file|replace)" not found)'
_POLLS = ("read_background_output", "list_background_processes")
_CALL_ENDS = ("success", "error", "cancelled")
_PROCESS_GROUP = r"(?m)^(?:Process Group PGID|Background PIDs): .*$"
_BAD_EXIT = r"(?m)^(?:Exit Code: -?[1-9]|Signal: \w)"
_SUBAGENT_PATH = r"/chats/([^/]+)/([^/]+)\.jsonl$"
_ERROR_REPORTS = "gemini-client-error-Turn.run-*.json"
_REPORTED_ERROR = rb'"message": *("(?:[^"\\]|\\.)*+")'
_REPORT_BEFORE_EXIT = 10.0
_EXITS = {
    41: ("it could not log in", ErrorKind.LOGIN),
    53: ("it reached its limit of turns", ErrorKind.TURN_LIMIT),
}
_SCRIPTS = ("gemini", "gemini.js")
_HEADLESS_FLAGS = ("-p", "--prompt")
_INTERACTIVE_FLAGS = ("-i", "--prompt-interactive")
_SERVER_FLAGS = ("--acp", "--experimental-acp")
_COMMANDS = ("mcp", "extensions", "skills", "hooks", "--version", "-v", "--help", "-h", "--list-sessions")


class _GeminiTokens(Struct, gc=False):
    input: Count = 0  # the cached ones too
    output: Count = 0  # without the thoughts
    cached: Count = 0
    thoughts: Count = 0
    tool: Count = 0


class _Response(Struct, gc=False):
    output: str = ""
    error: str = ""


class _FunctionResponse(Struct, gc=False):
    response: _Response | None = None


class _GeminiPart(Struct, gc=False, rename="camel"):
    text: str = ""
    function_response: _FunctionResponse | None = None


class _ToolCall(Struct, gc=False, rename="camel"):
    id: str = ""
    name: str = ""
    args: dict[str, Raw] | None = None
    status: str = ""
    timestamp: str = ""
    result: list[_GeminiPart] | str | None = None
    agent_id: str = ""


class _GeminiRow(Struct, gc=False, rename="camel"):
    # The header
    session_id: str = ""
    start_time: str = ""
    kind: str = ""
    # A message
    id: str = ""
    type: str = ""
    timestamp: str = ""
    content: list[_GeminiPart] | str = ""
    model: str = ""
    tokens: _GeminiTokens | None = None
    tool_calls: list[_ToolCall] | None = None
    # Changes to earlier rows. What was spent stays spent, so none is carried out.
    setting: Raw = field(name="$set", default=NULL)
    rewind: Raw = field(name="$rewindTo", default=NULL)
    patch: Raw = field(name="$patch", default=NULL)


class _Document(Struct, rename="camel"):
    session_id: str = ""
    start_time: str = ""
    kind: str = ""
    messages: list[Raw] | None = None


_ROW = RecordDecoder(_GeminiRow)
_DOCUMENT = RecordDecoder(_Document)


class GeminiParser(RevisingParser):
    began_at: float = 0.0
    at: float = 0.0
    model: str = ""
    is_working: bool = False
    was_working: bool = False  # before the last prompt
    repeats_until: float = 0.0  # a compression writes the turns that it keeps again, under new ids

    def parse(self, record: bytes) -> list[e.Event] | None:
        row = _ROW.decode(record)
        if row is None:
            return None
        if began_at := epoch(row.start_time):
            self.began_at = self.at = began_at
            return [e.Setting(began_at)]
        if row.patch != NULL:
            self.repeats_until = 0.0
        if (row.setting, row.rewind, row.patch) != (NULL, NULL, NULL):
            return [e.Noted(self.at)]
        at = epoch(row.timestamp)
        if at is None or not row.id or row.type not in ("user", "gemini", "info", "warning", "error"):
            return []
        self.at = at
        self.model = label(row.model) or self.model
        if at < self.began_at:
            return self._usage(at, row, e.UNKNOWN_PARENT) or [e.Noted(at)]
        if at <= self.repeats_until and row.tokens is None:
            return [e.Noted(at)]
        events = self.once(at, row.id, self._message(at, row))
        for event in events:
            if isinstance(event, e.Prompt | e.Answer | e.Ended):
                self.is_working = not isinstance(event, e.Ended)
        return events

    def _message(self, at: float, row: _GeminiRow) -> list[e.Event]:
        text = row.content if isinstance(row.content, str) else "".join(part.text for part in row.content)
        if row.type == "user":
            return self._user(at, row, text)
        if row.type == "gemini":
            is_from_the_model = row.model or row.tokens or row.tool_calls or isinstance(row.content, str)
            return self._reply(at, row, text) if is_from_the_model else self._own_reply(at, text)
        if text.startswith("Request cancelled"):
            return [e.Ended(at, TurnOutcome.INTERRUPTED)]
        if text.startswith("[API Error:"):
            return e.turn_failed(at, *read_error(text.removeprefix("[API Error:").strip(" ]"), at))
        return []

    def _user(self, at: float, row: _GeminiRow, text: str) -> list[e.Event]:
        if text.startswith(_LOOP_WARNING):
            error = "its own loop detector stopped it"
            stopped = e.Ended(at, TurnOutcome.FAILED, error, unless_within=_LONGEST_REPLY)
            return [e.Working(at), e.Unmetered(at, label(row.id)), stopped]
        if text.startswith(_OWN_PROMPT):
            return [e.Working(at)]
        # A call's own row has its result too.
        is_result = not isinstance(row.content, str) and any(part.function_response for part in row.content)
        if is_result or text.startswith(_CONTEXT):
            return []
        self.was_working = self.is_working
        return [e.Prompt(at, digest=prompt_digest(text))]

    def _own_reply(self, at: float, text: str) -> list[e.Event]:
        """The agent puts words in the model's mouth. These show that the prompt before was a compression's summary."""
        if not text.startswith(_SUMMARY_TAKEN):
            return []
        self.repeats_until = at + 1
        compacted = e.ContextCompacted(at, unmetered=True)
        return [compacted] if self.was_working else [compacted, e.Ended(at, TurnOutcome.FINISHED)]

    def _reply(self, at: float, row: _GeminiRow, text: str) -> list[e.Event]:
        answer = e.Answer(at, self.model)
        events = [answer, *(self._usage(at, row) or [e.Unmetered(at, label(row.id))])]
        if row.tool_calls:
            if not self.skips_calls:
                new = (call for call in row.tool_calls if not self.knows_call(row.id, label(call.id)))
                answer.calls = tuple(map(self._call, new))
            for call in row.tool_calls:
                if call.status in _CALL_ENDS and not self.knows_result(row.id, label(call.id)):
                    events += self._returned(epoch(call.timestamp) or at, call)
        elif text.strip():
            ended = e.Ended(at, TurnOutcome.FINISHED, unless_within=_CALLS_FOLLOW)
            if not self.skips_calls:
                ended.closing = closing_of(text)
            events.append(ended)
        elif row.content == []:  # a reply whose calls are yet to be written has "" instead
            answer.outcome = Outcome.EMPTY
            events.append(e.Ended(at, TurnOutcome.EMPTY, unless_within=_CALLS_FOLLOW))
        return events

    def _returned(self, at: float, call: _ToolCall) -> list[e.Event]:
        events: list[e.Event] = [] if self.skips_calls else [self._result(at, call)]
        if call.agent_id:
            events.append(e.ReportedBack(at, label(call.agent_id)))
        if call.name == "complete_task" and call.status == "success":
            events.append(e.Ended(at, TurnOutcome.FINISHED))
        return events

    def _call(self, given: _ToolCall) -> e.ToolCall:
        name = label(given.name, 64)
        arguments = {key: value for key, value in (given.args or {}).items() if key != "description"}
        written = msgspec.json.encode(arguments)
        command = written if name == _SHELL else b""
        call = e.ToolCall(label(given.id), name, digest(written), _GATES.get(name, e.Gate.APPROVAL))
        call.polls = name in _POLLS or sleeps(command)
        call.effect = effect_of_command(command) if command else _EFFECTS.get(name, e.CallEffect.COMMAND)
        call.planned = items_not_begun(written) if name == "write_todos" else None
        self.digests.called(call.id, call.digest, command)
        return call

    def _result(self, at: float, call: _ToolCall) -> e.Result:
        if isinstance(call.result, list):
            responses = (part.function_response.response for part in call.result if part.function_response)
            text = "".join(response.output + response.error for response in responses if response)
        else:
            text = call.result or ""
        output = msgspec.json.encode(_without_wrapper(text))
        result = self.result(at, label(call.id), output, failed=_has_failed(call.name, call.status, text))
        result.denied = call.status == "error" and re.match(_DENIED, text) is not None
        return result

    def _usage(self, at: float, row: _GeminiRow, copied_from: str = "") -> list[e.Event]:
        if row.tokens is None:
            return []
        given = row.tokens
        tokens = TokenCount(
            max(0, given.input - given.cached) + given.tool, given.output + given.thoughts, given.cached
        )
        return [e.Used(at, label(row.id), self.model, tokens, copied_from=copied_from)] if tokens.total else []


def _has_failed(tool: object, status: object, output: str) -> bool:
    """A command that fails is a `success` all the same."""
    return status != "success" or (tool == _SHELL and re.search(_BAD_EXIT, output[-300:]) is not None)


class _SessionDocument(RewrittenDocument):
    """Before version 0.39, one object held the header's fields and all messages."""

    is_older_layout = True

    def split(self, path: str, key: str) -> Iterator[KeyedRecord]:
        data = read_whole(path, _MAX_DOCUMENT)
        if not data:
            return
        document = _DOCUMENT.decode(data)
        if document is None or document.messages is None:
            raise OSError(errno.EIO, "it is half written, damaged, or in a format that crewwatch does not know")
        messages = document.messages
        if not key:
            document.messages = None
            yield KeyedRecord("0", msgspec.json.encode(document))
        for message in messages:
            row = _ROW.decode(message)
            if row and row.timestamp >= key:
                yield KeyedRecord(row.timestamp[:40], bytes(message))


_SESSION_DOCUMENT = _SessionDocument()


class GeminiCli(Dialect):
    name = "gemini"
    title = "Gemini CLI"
    home_folder = ".gemini"
    root_variables = ("GEMINI_CLI_HOME",)
    below_variables = "/.gemini"
    patterns = ("tmp/*/chats/session-*.jsonl", "tmp/*/chats/*/*.jsonl", "tmp/*/chats/session-*.json")
    parser = GeminiParser
    tool_marker = "GEMINI_CLI"
    resume = "gemini --resume {run}"
    cannot_show = "its cost, its retries or its requests for approval, nor the tokens of routing and compression"
    process_names = ("gemini",)
    works_in_child = True
    starts_within = 20.0
    healthy_growth = "1GB"

    def storage(self, path: str) -> Storage:
        return _SESSION_DOCUMENT if path.endswith(".json") else APPENDED_LINES

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        if inside := re.search(_SUBAGENT_PATH, path):
            return Owner(label(inside[1]), label(inside[2]))
        row = _ROW.decode(first_record())
        if row is None or not row.session_id:
            return None
        if row.kind == "subagent":
            return Owner(label(row.session_id), label(os.path.splitext(os.path.basename(path))[0]))
        return Owner(label(row.session_id), folder=_project_folder(path))

    def is_foreign(self, start: Callable[[], bytes]) -> bool | None:
        """Every start leaves a transcript, which is no conversation until it has a prompt."""
        lines = start().splitlines()
        if len(lines) >= _ROWS_BEFORE_PROMPT or any(b'"messages"' in line for line in lines[:1]):
            return False
        parser = GeminiParser()
        is_quiet = all(
            events and all(isinstance(event, e.Setting | e.Noted) for event in events)
            for events in map(parser.parse, filter(bytes.strip, lines))
        )
        return None if is_quiet else False

    def launch(self, process: ProcessView) -> Launch | None:
        words = _arguments(process)
        if words is None or (words and words[0] in _COMMANDS):
            return None
        # The launcher stands for both processes. A child that has yet to exec its command looks like them too.
        parent = process.other(process.stat.ppid)
        if parent and _arguments(parent) == words:
            return None
        values = dict(pairwise(words)) | dict(word.split("=", 1) for word in words if re.match(r"--[\w-]+=", word))
        prompt = next((values[flag] for flag in (*_HEADLESS_FLAGS, *_INTERACTIVE_FLAGS) if flag in values), "")
        launch = Launch(
            self.roots_of(process),
            prompt=prompt_digest(prompt) if prompt else 0,
            reports_folder=process.variable("TMPDIR") or "/tmp",
        )
        if any(flag in words for flag in _SERVER_FLAGS):
            return launch
        is_headless = any(flag in values for flag in _HEADLESS_FLAGS) or process.at_terminal is False
        if is_headless or (process.variable("CI") == "true" and not prompt):
            return launch._replace(attended=False, work=GivenWork.RECORDED)
        return launch._replace(attended=process.at_terminal)

    def last_words(self, code: int | None, reports: str, uid: int | None, since: float, at: float) -> list[e.Event]:
        """A headless job records a provider's error only in a report, which names no process or conversation."""
        if code in _EXITS:
            error, kind = _EXITS[code]
            return [e.Ended(at, TurnOutcome.FAILED, error, Diagnosis(kind))]
        for name in sorted((name for name in fs.listdir(reports) if fnmatchcase(name, _ERROR_REPORTS)), reverse=True):
            path = f"{reports}/{name}"
            status = fs.lstat(path)
            if status.st_mtime < max(since - 1, at - _REPORT_BEFORE_EXIT):
                break
            if status.st_uid == uid and (found := re.search(_REPORTED_ERROR, read_part(path, 0, 2**16))):
                return e.turn_failed(at, *read_error(text_in(found[1]), at))
        return []

    def quote(self, row: dict[str, Any]) -> Iterator[q.Quote]:
        text = q.text_of(row.get("content"))
        if row.get("type") == "user" and text and not text.startswith((_CONTEXT, _OWN_PROMPT)):
            yield q.Prompted(text)
        elif row.get("type") == "gemini" and isinstance(row.get("content"), str):
            yield q.Answered(text)
        elif row.get("type") == "error":
            yield q.Failed(text)
        for call in map(table, items(row.get("toolCalls"))):
            name = label(call.get("name"))
            files = q.paths_in(call.get("args")) if _EFFECTS.get(name) is e.CallEffect.EDIT else ()
            yield q.Called(label(call.get("id")), name, call.get("args"), files)
            if call.get("status") in _CALL_ENDS:
                output = _quoted_output(call.get("result"))
                failed = _has_failed(call.get("name"), call.get("status"), output)
                yield q.Returned(label(call.get("id")), output, failed)


def _quoted_output(result: Any) -> str:
    responses = (table(table(table(part).get("functionResponse")).get("response")) for part in items(result))
    return _without_wrapper("\n".join(q.text_of(each.get("output") or each.get("error")) for each in responses))


def _without_wrapper(text: str) -> str:
    text = text.removeprefix("<untrusted_context>\n").removesuffix("</untrusted_context>")
    return re.sub(_PROCESS_GROUP, "", text).strip().removeprefix("Output: ")


def _arguments(process: ProcessView) -> tuple[str, ...] | None:
    """The words after the script. None for any other program."""
    if process.name != "gemini" and not runs_script(process, *_SCRIPTS):
        return None
    words = process.cmdline
    script = next((index for index, word in enumerate(words[:4]) if os.path.basename(word) in _SCRIPTS), None)
    return None if script is None else words[script + 1 :]


def _project_folder(transcript: str) -> str:
    """Before version 0.29 nothing but a hash says where the agent worked."""
    try:
        data = read_whole(f"{os.path.dirname(os.path.dirname(transcript))}/.project_root", 2**13)
    except OSError:
        return ""
    return label(data.decode("utf-8-sig", "replace").strip(), 4096)
