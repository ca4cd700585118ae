"""Claude Code. A running agent keeps `sessions/PID.json`, which names its conversation and what it is doing."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model.statuses import Outcome, Refusal, TurnOutcome
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import MAIN, Activity, Dialect, Held, Job, Launch, Owner, Parser
from crewwatch.sources.conversations.rows import TokenNames, counts, digest, refusal_in, runs_script
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.digests import result_digest, sleeps
from crewwatch.sources.io.errors import readable_error
from crewwatch.sources.io.files import ANY_JSON, decode, read_whole
from crewwatch.sources.io.loose import NULL, amount, is_blank, items, parsed, table, whole

_TOKENS = TokenNames("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BILLED_TOKENS = TokenNames("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_GATES = {
    "AskUserQuestion": e.Gate.QUESTION,
    "ExitPlanMode": e.Gate.QUESTION,
    "Agent": e.Gate.PAUSE,
    "Task": e.Gate.PAUSE,
    "Sleep": e.Gate.PAUSE,
}
_REFUSALS = {
    "authentication_failed": Refusal.LOGIN,
    "billing_error": Refusal.CREDIT,
    "usage_limit_reached": Refusal.USAGE_LIMIT,
}
_NOT_A_PROMPT = (b'"<command-name>', b'"<local-command', b'"<bash-')
_NOTIFIED = re.compile(rb'"<task-notification>.{0,8}<task-id>([\w-]{1,64})<')
_POLLS = ("BashOutput", "TaskOutput", "AgentOutputTool")
_SUBAGENT_PATH = re.compile(r"/([^/]+)/subagents/(?:[^/]+/)*([^/]+)$")
_OTHER_ROWS = (
    "summary",
    "file-history-snapshot",
    "queue-operation",
    "last-prompt",
    "mode",
    "permission-mode",
    "ai-title",
    "custom-title",
    "pr-link",
    "bridge-session",
    "tools-used",
    "atis-latch",
    "call-started",
    "api-request-route",
    "api-request-shape",
    "api-request-blob",
)
_TURN_REQUESTS = ("repl_main_thread", "sdk", "agent")


class _Block(Struct, gc=False):
    type: Any = None
    id: Any = None
    name: Any = None
    tool_use_id: Any = None
    is_error: Any = None
    text: Raw = NULL
    input: Raw = NULL
    content: Raw = NULL


class _Message(Struct, gc=False):
    id: Any = None
    model: Any = None
    stop_reason: Any = None
    usage: Any = None
    content: Raw = NULL


class _Row(Struct, gc=False, rename="camel"):
    type: Any = None
    subtype: Any = None
    timestamp: Any = None
    uuid: Any = None
    session_id: Any = None
    request_session_id: Any = None
    request_digest: Any = None
    query_source: Any = None
    cwd: Any = None
    entrypoint: Any = None
    is_sidechain: Any = None
    is_meta: Any = None
    is_compact_summary: Any = None
    own_note: Any = None
    is_api_error_message: Any = None
    error: Any = None
    api_error: Any = None
    quota_limits: Any = None
    model_usage: Any = None
    has_unknown_model_cost: Any = None
    message: _Message | str | None = None
    tool_use_result: Raw = NULL
    attachment: Raw = NULL
    data: Raw = NULL


class _Detail(Struct, gc=False, rename="camel"):
    """The parts that we read of an attachment, of progress data and of a tool's structured result."""

    type: Any = None
    status: Any = None
    agent_id: Any = None
    max_turns: Any = None
    came: Any = None
    message: _Row | str | None = None


_ROW = msgspec.json.Decoder(_Row)
_DETAIL = msgspec.json.Decoder(_Detail | str | list[Raw] | None)
_BLOCKS = msgspec.json.Decoder(list[_Block])


class ClaudeParser(Parser):
    at: float = 0.0  # some rows have no time of their own
    subagent: bool | None = None
    entrypoint: str | None = None
    reply: str = ""  # each block of a reply has a row of its own
    spoke: bool = False
    request: int = 0  # the digest of a request that has had neither a reply nor an error
    copying: bool = False
    logs_requests: bool = False  # versions that do also record what a compaction used
    skimmed: tuple[Any, Any] | None = None  # the id and usage of the last reply

    def parse(self, line: bytes) -> list[e.Event] | None:
        row = decode(_ROW, line)
        return None if row is None else self._events(row)

    def skim(self, line: bytes) -> list[e.Event] | None:
        row = decode(_ROW, line)
        if row is None or row.type in _OTHER_ROWS or row.subtype == "api_error":
            return None
        message = row.message
        if self.entrypoint is None or not isinstance(message, _Message) or row.request_session_id:
            return self._events(row)
        self.at = epoch(row.timestamp) or self.at
        if row.type != "assistant":
            return [e.Ended(self.at, TurnOutcome.EMPTY)] if row.own_note is True and self.request else None
        self.request = 0
        if row.is_api_error_message is True and row.is_sidechain is not True and not self.copying:
            return [e.Ended(self.at, TurnOutcome.FAILED)]
        if message.stop_reason not in (None, "tool_use") or message.model == "<synthetic>":
            return self._events(row)
        self.copying = False
        # Most rows only repeat the usage of the row before.
        if message.id and self.skimmed == (message.id, message.usage):
            return None
        self.skimmed = (message.id, message.usage)
        return _usage(self.at, message)

    def _events(self, row: _Row) -> list[e.Event]:
        self.at = epoch(row.timestamp) or self.at
        if row.type in _OTHER_ROWS:
            return [e.Noted(self.at)]
        if not self.at:
            return []
        if row.type in ("user", "assistant") and isinstance(row.message, _Message):
            return self._setting(row) + self._message(row, row.message)
        match row.type:
            case "api-request":
                return self._request(row)
            case "system":
                return self._system(row)
            case "attachment":
                return self._attachment(row)
            case "progress":
                return self._progress(row)
            case "cost-state":
                return [*self._bill(row), e.Left(self.at)]
        return []

    def _setting(self, row: _Row) -> list[e.Event]:
        if self.subagent is None:
            self.subagent = row.is_sidechain is True
        if label(row.entrypoint) == self.entrypoint:
            return []
        self.entrypoint = label(row.entrypoint)
        return [e.Setting(self.at, label(row.cwd, 4096), _attended(self.entrypoint))]

    def _message(self, row: _Row, message: _Message) -> list[e.Event]:
        # The oldest versions keep their subagents' rows in the main transcript.
        if row.is_sidechain is True and not self.subagent:
            return [e.Alive(self.at), *_usage(self.at, message)]
        if row.type == "user":
            return self._user(row, message)
        self.request = 0
        if row.is_api_error_message is True and not self.copying:
            return self._gave_up(row, message)
        if message.model == "<synthetic>":
            return []
        parent = label(row.request_session_id)
        self.copying = bool(parent) and parent != row.session_id
        if self.copying:
            return [*_usage(self.at, message, parent), e.Ended(self.at, TurnOutcome.FINISHED, unless_within=0)]
        return self._assistant(message)

    def _assistant(self, message: _Message) -> list[e.Event]:
        blocks = _blocks(message.content)
        continued = bool(self.reply) and label(message.id) == self.reply
        self.reply = label(message.id)
        spoke = any(not is_blank(block.text) for block in blocks)
        self.spoke = spoke or (continued and self.spoke)
        calls = tuple(_call(block) for block in blocks if block.type == "tool_use")
        answer = e.Answer(self.at, label(message.model), calls, continued=continued)
        events = [answer, *_usage(self.at, message)]
        if calls or message.stop_reason in ("tool_use", "pause_turn"):
            return events
        if message.stop_reason == "max_tokens":
            answer.outcome = Outcome.CUT_OFF
            events.append(e.Ended(self.at, TurnOutcome.CUT_OFF))
        elif message.stop_reason == "refusal":
            events.append(e.Ended(self.at, TurnOutcome.FAILED, "the model declined to answer"))
        elif message.stop_reason is not None:
            events.append(e.Ended(self.at, TurnOutcome.FINISHED if self.spoke else TurnOutcome.EMPTY))
        elif spoke:
            # Older versions record no stop reason, so any text may be the last.
            events.append(e.Ended(self.at, TurnOutcome.FINISHED))
        return events

    def _gave_up(self, row: _Row, message: _Message) -> list[e.Event]:
        blocks = _blocks(message.content)
        error = readable_error(decode(ANY_JSON, blocks[0].text) if blocks else None) or "no reason given"
        refusal = _REFUSALS.get(label(row.api_error)) or _REFUSALS.get(label(row.error)) or refusal_in(error)
        resets_at = amount(table(row.quota_limits).get("resetsAt")) or None
        return [e.Failure(self.at, error), e.Ended(self.at, TurnOutcome.FAILED, error, refusal, resets_at)]

    def _user(self, row: _Row, message: _Message) -> list[e.Event]:
        blocks = _blocks(message.content)
        if results := [_result(self.at, block) for block in blocks if block.type == "tool_result"]:
            return [] if self.copying else [*results, *self._returned(row)]
        text = bytes(memoryview(blocks[0].text)[:200]) if blocks else b""
        if text.startswith(b'"[Request interrupted by user'):
            self.request = 0
            return [e.Ended(self.at, TurnOutcome.INTERRUPTED)]
        # A reply without content leaves no row. The only trace is the agent's nudge to try again.
        if row.own_note is True and self.request:
            self.request = 0
            return [e.Answer(self.at, outcome=Outcome.EMPTY)]
        if row.is_meta is True or row.is_compact_summary is True or text.startswith(_NOT_A_PROMPT):
            return [e.Noted(self.at)]
        self.request = 0
        if notified := _NOTIFIED.match(text):
            return [e.Returned(self.at, notified[1].decode()), e.Prompt(self.at, automatic=True)]
        return [e.Prompt(self.at)]

    def _returned(self, row: _Row) -> list[e.Event]:
        detail = _detail(row.tool_use_result)
        if label(detail.agent_id) and detail.status == "completed":
            return [e.Returned(self.at, label(detail.agent_id))]
        return []

    def _request(self, row: _Row) -> list[e.Event]:
        """At a terminal and in subagents, a repeated request is the only sign that the one before failed."""
        if not label(row.query_source or "sdk").startswith(_TURN_REQUESTS):
            return []
        self.copying = False
        self.logs_requests = True
        before = self.request
        self.request = digest(label(row.request_digest).encode())
        if before and before == self.request:
            return [e.Failure(self.at, "the request failed, and was sent again")]
        return [e.Working(self.at)]

    def _system(self, row: _Row) -> list[e.Event]:
        if row.subtype == "compact_boundary":
            return [e.Compacted(self.at, unmetered=not self.logs_requests)]
        if row.subtype != "api_error":
            return [e.Noted(self.at)]
        self.request = 0
        error = table(row.error)
        text = readable_error(error.get("message"))
        if not text and whole(error.get("status")):
            text = f"HTTP {whole(error['status'])}"
        return [e.Failure(self.at, text or "the request failed")]

    def _attachment(self, row: _Row) -> list[e.Event]:
        detail = _detail(row.attachment)
        if detail.type == "max_turns_reached":
            return [e.Ended(self.at, TurnOutcome.FAILED, f"it reached its limit of {whole(detail.max_turns)} turns")]
        came = table(detail.came)
        compaction = _Message(came.get("requestId") or row.uuid, usage=came.get("usage"))
        return _usage(self.at, compaction) or [e.Noted(self.at)]

    def _progress(self, row: _Row) -> list[e.Event]:
        """Some versions repeat a subagent's rows here. A running command reports even when it is silent."""
        inner = _detail(row.data).message
        if isinstance(inner, _Row) and isinstance(inner.message, _Message):
            return [e.Alive(self.at), *_usage(self.at, inner.message)]
        return [e.Noted(self.at)]

    def _bill(self, row: _Row) -> list[e.Event]:
        if row.has_unknown_model_cost is True:
            return []
        models = {
            label(model).removesuffix("[1m]"): e.ModelBill(
                amount(table(used).get("costUSD")), counts(table(used), _BILLED_TOKENS).total
            )
            for model, used in table(row.model_usage).items()
        }
        return [e.Bill(self.at, models)]


def _attended(entrypoint: str) -> bool | None:
    return not entrypoint.startswith("sdk") if entrypoint else None


def _detail(data: Raw) -> _Detail:
    detail = decode(_DETAIL, data)
    return detail if isinstance(detail, _Detail) else _Detail()


def _blocks(content: Raw) -> list[_Block]:
    if bytes(memoryview(content)[:1]) == b'"':
        return [_Block("text", text=content)]
    return decode(_BLOCKS, content) or []


def _call(block: _Block) -> e.Call:
    name = label(block.name, 64)
    polls = name in _POLLS or (name == "Bash" and sleeps(bytes(block.input)))
    return e.Call(label(block.id), name, digest(block.input), _GATES.get(name, e.Gate.APPROVAL), polls=polls)


def _result(at: float, block: _Block) -> e.Result:
    return e.Result(at, label(block.tool_use_id), result_digest(bytes(block.content)), block.is_error is True)


def _usage(at: float, message: _Message, copied_from: str = "") -> list[e.Event]:
    usage = table(message.usage)
    tokens = counts(usage, _TOKENS)
    if not tokens.total:
        return []
    long_cache = int(amount(table(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")))
    return [e.Used(at, label(message.id), label(message.model), tokens, None, long_cache, copied_from)]


class ClaudeCode(Dialect):
    name = "claude-code"
    title = "Claude Code"
    home_folder = ".claude"
    root_variables = ("CLAUDE_CONFIG_DIR",)
    patterns = (
        "projects/*/*.jsonl",
        "projects/*/*/subagents/agent-*.jsonl",
        "projects/*/*/subagents/*/*/agent-*.jsonl",
        "projects/*/*/subagents/model-calls/calls.jsonl.record",
    )
    state_pattern = "sessions/[0-9]*.json"
    parser = ClaudeParser
    tool_variable = "CLAUDE_CODE_SESSION_ID"
    resume = "claude --resume {run}"
    cannot_show = "its cost until it exits"
    process_names = ("claude", "claude.exe")

    def owner(self, path: str, first_line: Callable[[], bytes]) -> Owner | None:
        name = os.path.basename(path).removesuffix(".jsonl")
        task = label(name.removeprefix("agent-")) if name.startswith("agent-") else MAIN
        if inside := _SUBAGENT_PATH.search(path):
            return Owner(label(inside[1]), task)
        if task == MAIN:
            return Owner(label(name))
        row = decode(_ROW, first_line())
        return Owner(label(row.session_id), task) if row and label(row.session_id) else None

    def launch(self, process: ProcessView) -> Launch | None:
        if process.name not in self.process_names and not runs_script(process, "claude"):
            return None
        flags = process.cmdline
        if "-p" not in flags and "--print" not in flags:
            return Launch(self.roots_of(process), process.at_terminal or None)
        job = Job.UNRECORDED if "--no-session-persistence" in flags else Job.RECORDED
        # With streamed input it has nothing to do until the first message comes.
        streamed = any(flag.startswith("--input-format") for flag in flags)
        return Launch(self.roots_of(process), False, None if streamed else job)

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        try:
            state = parsed(read_whole(f"{root}/sessions/{process.inner_pid}.json", 2**16))
        except OSError:
            return None
        # A killed agent leaves its file behind, for a later process with the same pid.
        if not label(state.get("sessionId")) or not _is_about(state, process):
            return None
        held = Held(
            run=label(state["sessionId"]),
            folder=label(state.get("cwd"), 4096),
            attended=False if state.get("kind") == "bg" else _attended(label(state.get("entrypoint"))),
            activity=_activity(state),
            activity_at=epoch(state.get("statusUpdatedAt") or state.get("updatedAt")) or 0.0,
        )
        return [held]

    def quote(self, row: dict[str, Any]) -> Iterator[q.Quote]:
        content = table(row.get("message")).get("content")
        text = q.text_of(content)
        if row.get("isApiErrorMessage") is True:
            yield q.Failed(text)
        elif row.get("subtype") == "api_error":
            yield q.Failed(q.text_of(table(row.get("error")).get("message")))
        elif row.get("type") == "user" and text and _is_typed(row, text):
            yield q.Prompted(text)
        for block in map(table, items(content)):
            if block.get("type") == "tool_use":
                yield q.Called(label(block.get("id")), label(block.get("name")), block.get("input"))
            elif block.get("type") == "tool_result":
                result = q.text_of(block.get("content"))
                yield q.Returned(label(block.get("tool_use_id")), result, block.get("is_error") is True)


def _is_typed(row: dict[str, Any], text: str) -> bool:
    """The agent writes its own notes and notifications as the user's too."""
    if any(row.get(flag) is True for flag in ("isMeta", "isCompactSummary", "ownNote")):
        return False
    start = b'"' + text[:100].encode(errors="replace")
    return not start.startswith((*_NOT_A_PROMPT, b'"<task-notification>', b'"[Request interrupted by user'))


def _is_about(state: dict[str, Any], process: ProcessView) -> bool:
    namespace = re.search(r"pid:\[([0-9]+)\]", label(state.get("pidDomain")))
    if namespace and process.namespace not in (None, int(namespace[1])):
        return False
    if (start := whole(state.get("procStart"))) is not None:
        return start == process.stat.start
    return abs((epoch(state.get("startedAt")) or 0.0) - process.started_at) < 30


def _activity(state: dict[str, Any]) -> Activity | None:
    match state.get("status"):
        case "busy":
            return Activity.BUSY
        case "idle" | "shell":
            return Activity.IDLE
        case "waiting":
            return Activity.DIALOG if state.get("waitingFor") == "dialog open" else Activity.ASKING
    return None
