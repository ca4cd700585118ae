"""Codex. The process that works on a conversation holds its transcript open, and may hold many."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.facts import TokenCount
from crewwatch.core.model.statuses import TurnOutcome
from crewwatch.core.patterns import closing_of, sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.compressed import COMPRESSED_LINES
from crewwatch.sources.conversations.dialect import (
    Dialect,
    GivenWork,
    Held,
    Launch,
    Owner,
    Parser,
    digest,
    unknown_record,
)
from crewwatch.sources.conversations.storage import APPENDED_LINES, Storage
from crewwatch.sources.conversations.work import effect_of_command, items_not_begun, prompt_digest
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.errors import diagnosis_of
from crewwatch.sources.io.loose import NULL, is_blank, parsed, table
from crewwatch.sources.io.typed import Amount, Count, RecordDecoder, text_in

_COMMANDS_COMPARED = 16
_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_ERROR_CODES = {
    "unauthorized": ErrorKind.LOGIN,
    "usage_limit_exceeded": ErrorKind.USAGE_LIMIT,
    "rate_limit_exceeded": ErrorKind.RATE_LIMIT,
    "context_window_exceeded": ErrorKind.TOO_LONG,
    "internal_server_error": ErrorKind.OUTAGE,
    "server_overloaded": ErrorKind.OVERLOADED,
    "bad_request": ErrorKind.BAD_REQUEST,
}
# The kernel shows real paths, in which a linked folder has its target's name.
_JOB_COMMANDS = ("exec", "e", "review")
# Those whose own arguments may be any word.
_OTHER_COMMANDS = (
    "resume",
    "fork",
    "help",
    "mcp",
    "sandbox",
    "debug",
    "plugin",
    "queue",
    "archive",
    "unarchive",
    "delete",
    "features",
    "app-server",
)
# An option that has its value in the same word, or takes none.
_WHOLE_OPTION = re.compile(
    r"--[^=]+=.*|-[^-].+|--(oss|search|cloud|worktree|full-auto|yolo|(no|strict|approve|dangerously)-.*)", re.DOTALL
)
_ROLLOUT = re.compile(r"(?<!/archived_sessions)/rollout-[^/]+\.jsonl$")
_TIME_ORDERED_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f-]{21}")
# What Codex puts around a command's output, as lines of text or as JSON inside a JSON string.
_WRAPPER = re.compile(
    rb"Chunk ID: \w+|Wall time:? [0-9.]+ seconds|Original token count: [0-9]+"
    rb'|(?:chunk_id|wall_time_seconds|duration_seconds|original_token_count)\\*": ?\\*"?[\w.+-]+'
)
_EXIT_CODE = re.compile(rb'(?:exited with code |Exit code: |exit_code\\*": ?)(-?[0-9]+)')
_PAUSE = re.compile(rb"\b(?:clock[._]+sleep|wait_agent)\b")
_HAND_BACK = re.compile(rb"@exec:[^}]{0,80}yield_time_ms[^0-9]{1,6}([0-9]{1,9})")
_SCRIPTED_COMMAND = re.compile(r'\bcmd"?: *("(?:[^"\\]|\\.)*+")')
_POLL = re.compile(rb"\bwrite_stdin\b")
# A new command, a patch, or keys typed into a running command.
_NEW_WORK = re.compile(rb'\b(?:exec_command|apply_patch)\b|\bchars\\?"?: ?\\"(?!\\")')
_PATCH = re.compile(rb"\*\*\* Begin Patch")
_PATCHED_FILE = re.compile(r"\*\*\* (?:Add File|Update File|Delete File|Move to): (.+?)(?:\\n|$)", re.MULTILINE)
# How Codex and its sandbox begin the output of a call that they refuse.
_REFUSED = re.compile(
    rb'(?:"|\\n)(?:bwrap: |patch rejected|approval request failed|approval policy is |failed in sandbox)'
    rb"|rejected(?: by user|: blocked by policy)"
)
_READ_ONLY = re.compile(rb"Read-only file system")
# Parts of the names of clients that a person uses. Any other is judged by whether its process has a terminal.
_FOR_A_PERSON = re.compile(r"(?i)tui|cli_rs|vscode|desktop|jetbrains|xcode|cursor|\bzed\b")


class _CodexUsage(Struct, gc=False):
    input_tokens: Count = 0  # the cached ones too
    output_tokens: Count = 0
    cached_input_tokens: Count = 0
    cache_write_input_tokens: Count = 0


class _TokenInfo(Struct, gc=False):
    total_token_usage: _CodexUsage | None = None
    last_token_usage: _CodexUsage | None = None


class _LimitWindow(Struct, gc=False):
    used_percent: Amount = 0.0
    resets_at: Amount | None = None


class _RateLimits(Struct, gc=False):
    primary: _LimitWindow | None = None
    secondary: _LimitWindow | None = None


class _TurnError(Struct, gc=False):
    message: str = ""
    codex_error_info: str | dict[str, Any] | None = None


class _TurnAttribution(Struct, gc=False):
    turn_trigger: str | None = None


class _Item(Struct, gc=False):
    type: str = ""
    exit_code: int | None = None
    aggregated_output: Raw = NULL
    status: str = ""
    review_output: Raw = NULL


class _ThreadSettings(Struct, gc=False):
    service_tier: str | None = None


class _Payload(Struct, gc=False):
    type: str = ""
    # The first row
    id: str | None = None
    session_id: str | None = None
    parent_thread_id: str | None = None
    subagent_history_start_ordinal: Count | None = None
    cwd: str = ""
    originator: str = ""
    model_provider: str | None = None
    source: str | dict[str, Any] | None = None
    # Turns
    turn_id: str | None = None
    turn_attribution: _TurnAttribution | None = None
    model: str = ""
    approval_policy: str | dict[str, Any] = ""
    last_agent_message: Raw = NULL
    review_output: Raw = NULL
    error: _TurnError | str | None = None
    thread_settings: _ThreadSettings | None = None
    # Replies and calls
    role: str = ""
    content: Raw = NULL
    name: str = ""
    call_id: str = ""
    arguments: Raw = NULL
    input: Raw = NULL
    action: Raw = NULL
    output: Raw = NULL
    item: _Item | None = None
    # Usage
    response_id: str = ""
    usage: _CodexUsage | None = None
    info: _TokenInfo | None = None
    rate_limits: _RateLimits | None = None


class _CodexRow(Struct, gc=False):
    type: str = ""
    timestamp: str | float = ""
    ordinal: Count = 0
    payload: _Payload | None = None


_ROW = RecordDecoder(_CodexRow)


class CodexParser(Parser):
    thread: str = ""
    began_at: float = 0.0
    own_from: int = 0  # a subagent's file begins with its parent's rows, up to this ordinal
    replaying: bool = False  # the same in older versions, which do not say where the copy ends
    marks_turns: bool = False
    records_usage: bool = False
    total: int | None = None
    model: str = ""
    provider: str = ""
    tier: str = ""
    searches: int = 0  # of the web, since the last record of usage
    may_ask: bool = False
    attended: bool | None = None
    answering: bool = False
    resets_at: float | None = None
    command_failed: bool = False  # since the last call returned

    @cached_property
    def command_outputs(self) -> deque[bytes]:
        """Of the commands that have ended since the last call returned. A script need not print them. Not saved."""
        return deque(maxlen=_COMMANDS_COMPARED)

    declined: bool = False
    changing: bool = False  # the latest call writes files
    reviewed: bool = False  # a review has given its verdict, which is this turn's answer

    def parse(self, record: bytes) -> list[e.Event] | None:
        row = _ROW.decode(record)
        if row is None:
            return None
        at = epoch(row.timestamp)
        payload = row.payload
        if at is None or payload is None:
            return unknown_record(record)
        if row.type == "session_meta":
            return self._header(at, payload)
        if self._is_copy(at, row, payload):
            self.total = _total(payload) or self.total
            return [e.Noted(at)]
        match row.type:
            case "turn_context":
                self.model = label(payload.model) or self.model
                self.may_ask = payload.approval_policy != "never"
            case "token_usage_record":
                self.records_usage = True
                return self._usage(at, label(payload.response_id), payload.usage, label(payload.model))
            case "compacted":
                return [e.ContextCompacted(at)]
            case "response_item":
                return self._item(at, payload)
            case "event_msg":
                return self._event(at, payload)
            case _:
                return unknown_record(record)
        return []

    def _header(self, at: float, payload: _Payload) -> list[e.Event]:
        if self.thread:
            self.replaying = self.replaying or (not self.own_from and payload.id != self.thread and self.total is None)
            return []
        self.thread = label(payload.id)
        self.began_at = at
        self.provider = label(payload.model_provider)
        self.own_from = payload.subagent_history_start_ordinal or 0
        if isinstance(payload.source, str):
            self.attended = _attended(payload.source, payload.originator)
        return [e.Setting(at, label(payload.cwd, 4096), self.attended)]

    def _is_copy(self, at: float, row: _CodexRow, payload: _Payload) -> bool:
        if self.own_from:
            return row.ordinal < self.own_from
        if self.replaying:
            turn = label(payload.turn_id) if payload.type == "task_started" else ""
            if _TIME_ORDERED_ID.fullmatch(turn):
                self.replaying = turn < self.thread
            elif at > self.began_at + 5:  # copied rows are all stamped at the moment of the copy
                self.replaying = False
        return self.replaying

    def _event(self, at: float, payload: _Payload) -> list[e.Event]:
        match payload.type:
            case "task_started":
                self.marks_turns = True
                self.reviewed = False
                self.answering = False
                attribution = payload.turn_attribution or _TurnAttribution()
                return [e.Prompt(at, automatic=attribution.turn_trigger == "goal")]
            case "user_message" if not self.marks_turns:
                self.answering = False
                return [e.Prompt(at)]
            case "task_complete":
                return self._completed(at, payload)
            case "turn_aborted":
                return [e.Ended(at, TurnOutcome.INTERRUPTED)]
            case "token_count":
                return self._token_count(at, payload)
            case "thread_settings_applied" if payload.thread_settings:
                self.tier = label(payload.thread_settings.service_tier)
                return [e.Noted(at)]
            case "exited_review_mode":
                self.reviewed = payload.review_output != NULL
            case "item_completed":
                if payload.item and payload.item.type == "ExitedReviewMode":
                    self.reviewed = payload.item.review_output != NULL
                self._note_command(payload.item)
                return [e.Noted(at)]
        return []

    def _completed(self, at: float, payload: _Payload) -> list[e.Event]:
        if payload.error is None:
            return [self._answered(at, payload.last_agent_message)]
        given = _TurnError(payload.error) if isinstance(payload.error, str) else payload.error
        error = self.excerpt(given.message) or "no reason given"
        diagnosis = _diagnosis(at, given)
        if diagnosis.kind is ErrorKind.USAGE_LIMIT and self.resets_at:
            diagnosis = replace(diagnosis, resets_at=self.resets_at)
        return e.turn_failed(at, error, diagnosis, self.provider)

    def _answered(self, at: float, answer: Raw) -> e.Ended:
        if is_blank(answer):
            return e.Ended(at, TurnOutcome.FINISHED if self.reviewed else TurnOutcome.EMPTY)
        if self.attended or self.skips_calls:
            return e.Ended(at, TurnOutcome.FINISHED)
        return e.Ended(at, TurnOutcome.FINISHED, closing=closing_of(text_in(answer)))

    def _item(self, at: float, payload: _Payload) -> list[e.Event]:
        if payload.type in _OUTPUTS:
            self.answering = False
            return [] if self.skips_calls else [self._with_denial(self._result(at, payload), payload.output)]
        said = payload.type == "message" and payload.role == "assistant"
        if payload.type == "message" and not said:
            # A hook's words, within a turn. What follows is another reply.
            self.answering = False
        if payload.role == "user":
            # The prompt comes last, after the instructions and the environment.
            return [e.PromptText(at, prompt_digest(bytes(payload.content)))]
        if not (said or payload.type in _CALLS or payload.type in ("reasoning", "web_search_call")):
            return []
        # Opening a page that was found is the same kind of item, and is free.
        if payload.type == "web_search_call" and parsed(bytes(payload.action)).get("type", "search") == "search":
            self.searches += 1
        calls = (
            (self._with_effect(self._call(payload), payload),)
            if payload.type in _CALLS and not self.skips_calls
            else ()
        )
        events: list[e.Event] = [e.Answer(at, self.model, calls, continued=self.answering, provider=self.provider)]
        self.answering = True
        if said and not self.marks_turns:
            events.append(e.Ended(at, TurnOutcome.FINISHED))
        return events

    def _call(self, payload: _Payload) -> e.ToolCall:
        name = label(payload.name, 64) or "shell"
        text = max(payload.arguments, payload.input, payload.action, key=len)
        script = text if name == "exec" else b""
        asks_after = name in ("write_stdin", "wait", "wait_agent") or _POLL.search(script) is not None
        polls = asks_after and not _NEW_WORK.search(text)
        gate = e.Gate.NONE
        if name == "request_user_input":
            gate = e.Gate.QUESTION
        elif name in ("sleep", "wait_agent") or _PAUSE.search(script):
            gate = e.Gate.PAUSE
        elif self.may_ask and not polls:
            gate = e.Gate.APPROVAL
        command = b"" if name == "apply_patch" else bytes(text)
        call = e.ToolCall(label(payload.call_id), name, digest(text), gate, _grace(script), polls or sleeps(command))
        self.digests.called(call.id, call.digest, command)
        return call

    def _with_effect(self, call: e.ToolCall, payload: _Payload) -> e.ToolCall:
        text = bytes(max(payload.arguments, payload.input, payload.action, key=len))
        is_script = call.name == "exec"
        if call.name == "update_plan" or (is_script and b"update_plan" in text):
            call.planned = items_not_begun(text)
        if call.name == "apply_patch" or _PATCH.search(text):
            call.effect = e.CallEffect.EDIT
        elif (call.planned is not None or call.gate is e.Gate.QUESTION) and not _NEW_WORK.search(text):
            call.effect = e.CallEffect.NOTE
        elif call.gate is e.Gate.PAUSE:
            call.effect = e.CallEffect.LOOK
        else:
            call.effect = effect_of_command(text)
        self.changing = call.effect in (e.CallEffect.CHANGE, e.CallEffect.EDIT)
        return call

    def _with_denial(self, result: e.Result, output: Raw) -> e.Result:
        """A test that cannot write its cache in a read-only sandbox has only failed. A change has been refused."""
        refused = _REFUSED.search(output, 0, 400) or (self.changing and _READ_ONLY.search(output, 0, 1000))
        # The output of a command that worked may quote anything.
        has_worked = not result.failed and _EXIT_CODE.search(output, 0, 400)
        result.denied = self.declined or bool(refused and not has_worked)
        self.declined = False
        return result

    def _note_command(self, item: _Item | None) -> None:
        if item and item.status == "declined":
            self.declined = True
        if item and item.type == "CommandExecution" and not self.skips_calls:
            self.command_outputs.append(bytes(item.aggregated_output))
            self.command_failed = self.command_failed or bool(item.exit_code)

    def _result(self, at: float, payload: _Payload) -> e.Result:
        output = bytes(payload.output)
        code = _EXIT_CODE.search(output, 0, 400)
        failed = self.command_failed or bool(code and int(code[1][:9])) or b"Script failed" in output[:80]
        unprinted = [text for text in self.command_outputs if text.strip(b'"') not in output]
        self.command_outputs.clear()
        self.command_failed = False
        content = b"".join([_WRAPPER.sub(b"", output), *unprinted])
        return self.result(at, label(payload.call_id), content, failed=failed)

    def _token_count(self, at: float, payload: _Payload) -> list[e.Event]:
        limits = payload.rate_limits
        windows = (limits.primary, limits.secondary) if limits else ()
        spent = [window.resets_at or 0 for window in windows if window and window.used_percent >= 100]
        self.resets_at = max(spent, default=0) or None
        # Older versions have only this row. It repeats, so it counts when the running total has moved.
        total = _total(payload)
        before = self.total
        self.total = total or before
        if self.records_usage or not total or total == before:
            return []
        last = payload.info.last_token_usage if payload.info else None
        inherited = before is None and not self.model
        return [] if inherited else self._usage(at, "", last)

    def _usage(self, at: float, reply: str, usage: _CodexUsage | None, model: str = "") -> list[e.Event]:
        if usage is None:
            return []
        cached = usage.cached_input_tokens
        written = usage.cache_write_input_tokens
        tokens = TokenCount(max(0, usage.input_tokens - cached - written), usage.output_tokens, cached, written)
        if not tokens.total:
            return []
        used = e.Used(at, reply, model or self.model, tokens, provider=self.provider, tier=self.tier)
        used.searches = self.searches
        self.searches = 0
        return [used]


def _attended(source: str, client: str) -> bool | None:
    """Every client of the app server has the source `vscode`, so only its name tells."""
    if source in ("exec", "mcp") or "sdk" in client.lower():
        return False
    return source == "cli" or not client or bool(_FOR_A_PERSON.search(client)) or None


def _diagnosis(at: float, error: _TurnError) -> Diagnosis:
    """The code is a word, or an object such as `{"http_connection_failed": {"http_status_code": 401}}`."""
    info = error.codex_error_info
    details = table(next(iter(table(info).values()), None))
    kind = _ERROR_CODES.get(label(info), ErrorKind.UNKNOWN)
    if "http_status_code" in details and details["http_status_code"] is None:
        kind = ErrorKind.NETWORK
    return diagnosis_of(error.message, at, kind, details.get("http_status_code"))


def _grace(script: Raw | bytes) -> float:
    """A script with no command or patch may be in a slow MCP call. Only an approval holds it past its hand-back."""
    if not script or _NEW_WORK.search(script):
        return 0.0
    asked = _HAND_BACK.search(script)
    return int(asked[1]) / 1000 if asked else 30.0


def _total(payload: _Payload) -> int:
    """A running total, which tells a new row from a repeated one. It is saved, so keep the sum as it is."""
    usage = payload.info.total_token_usage if payload.info else None
    if usage is None:
        return 0
    return usage.input_tokens + usage.output_tokens + usage.cached_input_tokens + usage.cache_write_input_tokens


class Codex(Dialect):
    name = "codex"
    title = "Codex"
    home_folder = ".codex"
    root_variables = ("CODEX_HOME",)
    patterns = (
        "sessions/*/*/*/rollout-*.jsonl",
        "sessions/*/*/*/rollout-*.jsonl.zst",
        "archived_sessions/rollout-*.jsonl",
        "archived_sessions/rollout-*.jsonl.zst",
    )
    start_signs = ("thread-writer-locks",)
    parser = CodexParser
    tool_variable = "CODEX_THREAD_ID"
    resume = "codex resume {run}"
    cannot_show = "its cost, its retries or its requests for approval"
    process_names = ("codex",)

    def storage(self, path: str) -> Storage:
        return COMPRESSED_LINES if path.endswith(".zst") else APPENDED_LINES

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        row = _ROW.decode(first_record())
        if row is None or row.type != "session_meta" or row.payload is None:
            return None
        header = row.payload
        thread = label(header.id)
        spawn = table(table(table(header.source).get("subagent")).get("thread_spawn"))
        parent = label(header.parent_thread_id or spawn.get("parent_thread_id"))
        if not parent:
            return Owner(thread) if thread else None
        first = label(header.session_id)
        return Owner(first if first and first != thread else parent, thread)

    def launch(self, process: ProcessView) -> Launch | None:
        if not process.name.startswith(self.process_names):
            return None
        words = process.cmdline
        program = os.path.basename(words[0]) if words else ""
        if not program.startswith("codex") or program.endswith(("-sandbox", "-host")):
            return None
        if _subcommand(words) not in _JOB_COMMANDS:
            for_a_person = process.at_terminal or "--managed-daemon" in words
            return Launch(self.roots_of(process), for_a_person or None)
        return Launch(
            self.roots_of(process), False, GivenWork.UNRECORDED if "--ephemeral" in words else GivenWork.RECORDED
        )

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        return [Held(transcript=path) for path in process.open_files if _ROLLOUT.search(path)]

    def quote(self, row: dict[str, Any]) -> Iterator[q.Quote]:
        payload = table(row.get("payload"))
        kind = payload.get("type")
        item = table(payload.get("item"))
        if kind == "user_message":
            yield q.Prompted(q.text_of(payload.get("message")))
        elif item.get("type") == "UserMessage":
            yield q.Prompted(q.text_of(item.get("content")))
        elif kind == "message" and payload.get("role") == "user":
            # Codex sends its own context as the user's too, in tags or under a heading.
            text = q.text_of(payload.get("content"))
            if not text.startswith(("<", "# AGENTS.md")):
                yield q.Prompted(text)
        elif kind == "message" and payload.get("role") == "assistant":
            yield q.Answered(q.text_of(payload.get("content")))
        elif kind in _CALLS:
            arguments = _arguments(payload)
            files = tuple(_PATCHED_FILE.findall(str(payload.get("input") or payload.get("arguments"))))
            yield q.Called(label(payload.get("call_id")), label(payload.get("name")) or "shell", arguments, files)
        elif kind in _OUTPUTS:
            yield _returned(label(payload.get("call_id")), q.text_of(payload.get("output")))
        elif kind == "task_complete" and payload.get("error"):
            yield q.Failed(q.text_of(table(payload["error"]).get("message")))


def _subcommand(words: tuple[str, ...]) -> str:
    """Empty if it has none. An option's value can look like one, as in `--add-dir review`."""
    for before, word in pairwise(words):
        if before == "--":
            break
        takes_value = before.startswith("-") and not _WHOLE_OPTION.fullmatch(before)
        if not takes_value and word in _JOB_COMMANDS + _OTHER_COMMANDS:
            return word
    return ""


def _arguments(payload: dict[str, Any]) -> Any:
    """Of a script, the shell commands that it runs."""
    given = payload.get("arguments") or payload.get("input") or payload.get("action")
    if payload.get("name") == "exec" and isinstance(given, str):
        commands = [parsed(f'{{"cmd": {quoted}}}').get("cmd", quoted) for quoted in _SCRIPTED_COMMAND.findall(given)]
        return "; ".join(commands) or given
    return parsed(given) or given


def _returned(call: str, output: str) -> q.Returned:
    """A command's own words, without the lines or the JSON that Codex puts around them."""
    code = _EXIT_CODE.search(output[:400].encode(errors="replace"))
    failed = bool(code and code[1] != b"0") or output.startswith(
        ("Script failed", "patch rejected", "apply_patch verification failed")
    )
    header, found, rest = output.partition("Output:\n")
    text = rest if found and "Wall time" in header else output
    inner = parsed(text).get("output")
    return q.Returned(call, inner if isinstance(inner, str) else text, failed)
