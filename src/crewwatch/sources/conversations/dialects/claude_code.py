"""Claude Code. A running agent keeps `sessions/PID.json`, which names its conversation and what it is doing."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from crewwatch.core.model.charges import ModelBill
from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.facts import NO_TOKENS, TokenCount
from crewwatch.core.model.statuses import Closing, Outcome, TurnOutcome
from crewwatch.core.patterns import closing_of, sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import (
    MAIN,
    UUID,
    AgentActivity,
    Dialect,
    GivenWork,
    Held,
    Launch,
    Owner,
    Parser,
    digest,
    runs_script,
    unknown_record,
)
from crewwatch.sources.conversations.work import effect_of_command, items_not_begun, prompt_digest
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.errors import diagnosis_of
from crewwatch.sources.io.files import own_folder, read_whole
from crewwatch.sources.io.loose import NULL, is_blank, items, parsed, table, whole
from crewwatch.sources.io.typed import Amount, Count, RecordDecoder, text_in

_GATES = {
    "AskUserQuestion": e.Gate.QUESTION,
    "ExitPlanMode": e.Gate.QUESTION,
    "Agent": e.Gate.PAUSE,
    "Task": e.Gate.PAUSE,
    "Sleep": e.Gate.PAUSE,
}
_EFFECTS = {
    **dict.fromkeys(("Write", "Edit", "MultiEdit", "NotebookEdit"), e.CallEffect.EDIT),
    **dict.fromkeys(
        ("Read", "Glob", "Grep", "LS", "WebFetch", "WebSearch", "Agent", "Task", "Skill"), e.CallEffect.LOOK
    ),
    **dict.fromkeys(("TodoWrite", "TaskCreate", "TaskUpdate", "TaskList", "TaskGet", "ToolSearch"), e.CallEffect.NOTE),
    **dict.fromkeys(("AskUserQuestion", "EnterPlanMode", "ExitPlanMode"), e.CallEffect.NOTE),
}
# Any other entrypoint is judged by whether its process has a terminal.
_FOR_A_PERSON = ("cli", "claude-vscode", "claude-desktop", "claude-jetbrains", "local-agent", "remote")
_FOR_A_PROGRAM = ("sdk", "mcp", "claude-code-github-action")
_ENDED_BY_HOOK = {"hook_stopped_continuation": TurnOutcome.HOOK_ENDED, "hook_deferred_tool": TurnOutcome.DEFERRED}
_COMMAND_OUTPUT = {"<local-command-stdout>": TurnOutcome.COMMAND_RAN, "<local-command-stderr>": TurnOutcome.BLOCKED}
# How versions that have no flag for it begin the result of a call that was refused.
_DENIED = re.compile(
    rb'"(?:Claude requested permissions? to |Permission to use \S+ .{0,300}denied'
    rb"|This (?:Bash )?command .{0,60}approval|PreToolUse:\S+ hook )"
)
_MOST_PLAN_ITEMS = 1000
_ERROR_CODES = {
    "authentication_failed": ErrorKind.LOGIN,
    "billing_error": ErrorKind.CREDIT,
    "usage_limit_reached": ErrorKind.USAGE_LIMIT,
    "rate_limit": ErrorKind.RATE_LIMIT,
    "prompt_too_long": ErrorKind.TOO_LONG,
    "invalid_request": ErrorKind.BAD_REQUEST,
    "server_error": ErrorKind.OUTAGE,
}
_NOT_A_PROMPT = ("<command-name>", "<local-command", "<bash-")
_INTERRUPTED = "[Request interrupted by user"
_NOTIFIED = re.compile(r"<task-notification>\s{0,8}<task-id>([\w-]{1,64})<")
_FINISHED = re.compile(rb'"<task-notification>.{0,8}<task-id>([\w-]{1,64})<.{0,600}<status>(?:completed|failed)<')
_POLLS = ("BashOutput", "TaskOutput", "AgentOutputTool")
# The model words the `description` of these calls anew each time, and it changes nothing.
_HAVE_DESCRIPTIONS = ("Bash", "Agent", "Task")
_SUBAGENT_PATH = re.compile(r"/([^/]+)/subagents/(?:[^/]+/)*([^/]+)$")
_OTHER_ROWS = {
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
}
# Only the start of a reply's id says who served it.
_PROVIDERS = {"msg_bdrk_": "bedrock", "msg_vrtx_": "vertex"}
_TURN_REQUESTS = ("repl_main_thread", "sdk", "agent")


class _ClaudeBlock(Struct, gc=False):
    tool_use_id: str = ""
    type: str = ""
    id: str = ""
    name: str = ""
    input: Raw = NULL
    text: Raw = NULL
    content: Raw = NULL
    is_error: bool | None = None


class _CacheWrites(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = 0


class _ServerToolUse(Struct, gc=False):
    web_search_requests: Count = 0


class _ClaudeUsage(Struct, gc=False):
    input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    output_tokens: Count = 0
    server_tool_use: _ServerToolUse | None = None
    service_tier: str | None = None
    cache_creation: _CacheWrites | None = None
    iterations: "list[_ClaudeUsage] | None" = None
    speed: str | None = None
    # Of an iteration
    type: str = ""
    model: str | None = None


class _ClaudeMessage(Struct, gc=False):
    model: str = ""
    id: str = ""
    content: list[_ClaudeBlock] | str = ""
    stop_reason: str | None = None
    usage: _ClaudeUsage | None = None


class _ModelUsage(Struct, gc=False, rename="camel"):
    input_tokens: Count = 0
    output_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    cost: Amount = field(name="costUSD", default=0.0)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.cache_read_input_tokens + self.cache_creation_input_tokens


class _RequestError(Struct, gc=False):
    message: str = ""
    status: Count | None = None


class _QuotaLimits(Struct, gc=False, rename="camel"):
    resets_at: Amount | None = None


class _ToolUseResult(Struct, gc=False, rename="camel"):
    agent_id: str = ""
    background_task_id: str = ""
    stopped_task: str = field(name="task_id", default="")  # with a message, from the tool that stops one
    message: str = ""
    status: str = ""


class _Compaction(Struct, gc=False, rename="camel"):
    request_id: str = ""
    usage: _ClaudeUsage | None = None


class _Attachment(Struct, gc=False, rename="camel"):
    type: str = ""
    max_turns: Count | None = None
    came: _Compaction | None = None
    total: Amount | None = None  # of a budget, in dollars


class _Progress(Struct, gc=False):
    message: "_ClaudeRow | str | None" = None


class _ClaudeRow(Struct, gc=False, rename="camel"):
    """Each field slows the decoding of every row, and least so in the order in which it is written."""

    is_sidechain: bool = False
    message: _ClaudeMessage | str | None = None
    type: str = ""
    timestamp: str | float = ""
    tool_use_result: _ToolUseResult | str | list[Raw] | None = None
    entrypoint: str = ""
    session_id: str = ""
    request_session_id: str = ""
    is_meta: bool = False
    is_compact_summary: bool = False
    own_note: bool = False
    is_api_error_message: bool = False
    tool_denial_kind: str = ""
    tool_ends_turn: bool = False
    attachment: _Attachment | None = None
    data: _Progress | None = None


class _RareFields(Struct, gc=False, rename="camel"):
    """Few rows are asked for these, and those are decoded again."""

    subtype: str = ""
    uuid: str = ""
    cwd: str = ""
    request_digest: str = ""
    query_source: str = ""
    error: _RequestError | str | None = None  # a retry has the details, and a final failure a code
    prevent_continuation: bool = False
    content: Raw = NULL
    total_cost: Amount = field(name="totalCostUSD", default=0.0)
    api_error: str = ""
    api_error_status: Count | None = None
    quota_limits: _QuotaLimits | None = None
    model_usage: dict[str, _ModelUsage] | None = None
    has_unknown_model_cost: bool = False


_ROW = RecordDecoder(_ClaudeRow)
_RARE = RecordDecoder(_RareFields)
_ARGUMENTS = RecordDecoder(dict[str, Raw])


class ClaudeParser(Parser):
    at: float = 0.0  # some rows have no time of their own
    subagent: bool | None = None
    entrypoint: str | None = None
    reply: str = ""  # each block of a reply has a row of its own
    usage: _ClaudeUsage | None = None  # of that reply
    spoke: bool = False
    request: int = 0  # the digest of a request that has had neither a reply nor an error
    copying: bool = False
    logs_requests: bool = False  # versions that do also record what a compaction used
    stamps_rows: bool = False  # this version gives every row of a reply the reply's stop reason
    answered: bool = False  # the latest reply called no tool
    budget: float | None = None  # the agent's own cap on its spending
    plan: dict[str, bool] = field(default_factory=dict)  # whether each item of its task list is begun

    def parse(self, record: bytes) -> list[e.Event] | None:
        row = _ROW.decode(record)
        if row is None:
            return None
        if row.timestamp:
            self.at = epoch(row.timestamp) or self.at
        if type(row.message) is _ClaudeMessage and row.type in ("assistant", "user") and self.at:
            if row.entrypoint == self.entrypoint:
                return self._message(row, row.message, record)
            return self._setting(row, record) + self._message(row, row.message, record)
        if row.type == "queue-operation" and (finished := _FINISHED.match(_rare(record).content)):
            return [e.ReportedBack(self.at, finished[1].decode())]
        if row.type in _OTHER_ROWS:
            return [e.Noted(self.at)]
        if not self.at:
            return unknown_record(record)
        match row.type:
            case "attachment":
                return self._attachment(row.attachment or _Attachment(), record)
            case "progress":
                return self._progress(row)
            case "api-request":
                return self._request(_rare(record))
            case "system":
                # A prompt that a hook blocks leaves no other row to say how the agent was started.
                return (self._setting(row, record) if row.entrypoint else []) + self._system(_rare(record))
            case "cost-state":
                totals = _rare(record)
                return [*self._bill(totals), *self._over_budget(totals), e.Left(self.at)]
        return unknown_record(record)

    def _setting(self, row: _ClaudeRow, record: bytes) -> list[e.Event]:
        if self.subagent is None:
            self.subagent = row.is_sidechain
        if label(row.entrypoint) == self.entrypoint:
            return []
        self.entrypoint = label(row.entrypoint)
        return [e.Setting(self.at, label(_rare(record).cwd, 4096), _attended(self.entrypoint))]

    def _message(self, row: _ClaudeRow, message: _ClaudeMessage, record: bytes) -> list[e.Event]:
        # The oldest versions keep their subagents' rows in the main transcript.
        if row.is_sidechain and not self.subagent:
            return [e.Alive(self.at), *_usage(self.at, message)]
        if row.type == "user":
            return self._user(row, message)
        self.request = 0
        if row.is_api_error_message and not self.copying:
            return self._gave_up(_rare(record), message)
        if message.model == "<synthetic>":
            return []
        parent = row.request_session_id
        self.copying = parent != "" and parent != row.session_id
        if self.copying:
            return [*_usage(self.at, message, label(parent)), e.Ended(self.at, TurnOutcome.FINISHED, unless_within=0)]
        return self._assistant(message)

    def _assistant(self, message: _ClaudeMessage) -> list[e.Event]:
        reply = label(message.id)
        model = label(message.model)
        continued = reply == self.reply and reply != ""
        self.reply = reply
        spoke = False
        calls = []
        for block in _blocks(message):
            if block.type == "tool_use":
                calls.append(block)
            elif block.type == "text" and not is_blank(block.text):
                spoke = True
        self.spoke = spoke or (continued and self.spoke)
        answer = e.Answer(self.at, model, continued=continued)
        if calls and not self.skips_calls:
            answer.calls = tuple(map(self._call, calls))
        events: list[e.Event] = [answer]
        # Most rows only repeat the usage of the row before.
        if message.usage and (not continued or message.usage != self.usage):
            events += _used(self.at, reply, model, message.usage)
        self.usage = message.usage
        self.answered = not calls and message.stop_reason not in ("tool_use", "pause_turn")
        if not self.answered:
            self.stamps_rows = self.stamps_rows or not calls
            return events
        # Where every row has a stop reason, one without it is the last of a stream that broke.
        is_broken = self.stamps_rows and message.stop_reason is None and not self.subagent
        if message.stop_reason == "max_tokens" or is_broken:
            answer.outcome = Outcome.CUT_OFF
            events.append(e.Ended(self.at, TurnOutcome.CUT_OFF))
        elif message.stop_reason == "refusal":
            events.append(
                e.Ended(self.at, TurnOutcome.FAILED, "the model declined to answer", Diagnosis(ErrorKind.BLOCKED))
            )
        # Older versions record no stop reason, so any text may be the last.
        elif spoke or (self.spoke and message.stop_reason is not None):
            events.append(e.Ended(self.at, TurnOutcome.FINISHED, closing=self._closing(message)))
        elif message.stop_reason is not None:
            events.append(e.Ended(self.at, TurnOutcome.EMPTY))
        return events

    def _closing(self, message: _ClaudeMessage) -> Closing:
        """Only a job's own answer is judged by its wording."""
        if self.subagent or self.skips_calls or _attended(self.entrypoint or ""):
            return Closing.PLAIN
        return closing_of("\n".join(text_in(block.text) for block in _blocks(message)))

    def _call(self, block: _ClaudeBlock) -> e.ToolCall:
        name = label(block.name, 64)
        arguments = _arguments(name, block.input)
        command = arguments if name == "Bash" else b""
        polls = name in _POLLS or sleeps(command)
        call = e.ToolCall(label(block.id), name, digest(arguments), _GATES.get(name, e.Gate.APPROVAL), polls=polls)
        self.digests.called(call.id, call.digest, command)
        if call.name == "Bash":
            call.effect = effect_of_command(bytes(block.input))
        else:
            call.effect = _EFFECTS.get(call.name, e.CallEffect.COMMAND)
        if call.name == "TodoWrite":
            call.planned = items_not_begun(bytes(block.input))
        elif call.name in ("TaskCreate", "TaskUpdate"):
            call.planned = self._plan_after(call.name, parsed(bytes(block.input)))
        return call

    def _result(self, row: _ClaudeRow, block: _ClaudeBlock) -> e.Result:
        result = self.result(self.at, label(block.tool_use_id), bytes(block.content), failed=block.is_error is True)
        if block.is_error:
            result.denied = bool(row.tool_denial_kind or _DENIED.match(block.content))
        return result

    def _plan_after(self, tool: str, arguments: dict[str, Any]) -> int:
        """Items are numbered from 1, in the order of their making."""
        item = str(arguments.get("taskId"))
        if tool == "TaskCreate" and len(self.plan) < _MOST_PLAN_ITEMS:
            self.plan[str(len(self.plan) + 1)] = False
        elif item in self.plan and "status" in arguments:
            self.plan[item] = arguments["status"] != "pending"
        return list(self.plan.values()).count(False)

    def _gave_up(self, row: _RareFields, message: _ClaudeMessage) -> list[e.Event]:
        text = _first_text(message)
        error = self.excerpt(text) or "no reason given"
        kind = _ERROR_CODES.get(row.api_error) or _ERROR_CODES.get(label(row.error), ErrorKind.UNKNOWN)
        diagnosis = diagnosis_of(text, self.at, kind, row.api_error_status)
        if row.quota_limits and row.quota_limits.resets_at:
            diagnosis = msgspec.structs.replace(diagnosis, resets_at=row.quota_limits.resets_at)
        return e.turn_failed(self.at, error, diagnosis)

    def _user(self, row: _ClaudeRow, message: _ClaudeMessage) -> list[e.Event]:
        for block in _blocks(message):
            if block.type == "tool_result":
                return [] if self.copying else self._results(row, message)
        text = _first_text(message)
        if text.startswith(_INTERRUPTED):
            self.request = 0
            return [e.Ended(self.at, TurnOutcome.INTERRUPTED)]
        # A reply without content leaves no row. The only trace is the agent's nudge to try again.
        if row.own_note and self.request:
            self.request = 0
            return [e.Answer(self.at, outcome=Outcome.EMPTY)]
        if text.startswith("<local-command-std"):
            return self._command_output(text)
        if row.is_meta or row.is_compact_summary or text.startswith(_NOT_A_PROMPT):
            return [e.Noted(self.at)]
        self.request = 0
        self.answered = False
        if notified := _NOTIFIED.match(text):
            return [e.ReportedBack(self.at, notified[1]), e.Prompt(self.at, automatic=True, brings_news=True)]
        return [e.Prompt(self.at, digest=prompt_digest(text))]

    def _results(self, row: _ClaudeRow, message: _ClaudeMessage) -> list[e.Event]:
        events: list[e.Event] = []
        if not self.skips_calls:
            events += [self._result(row, block) for block in _blocks(message) if block.type == "tool_result"]
        detail = row.tool_use_result
        if type(detail) is _ToolUseResult:
            if detail.agent_id and detail.status == "completed":
                events.append(e.ReportedBack(self.at, label(detail.agent_id)))
            elif detail.background_task_id or detail.status == "async_launched":
                events.append(e.Backgrounded(self.at, label(detail.background_task_id or detail.agent_id)))
            elif detail.stopped_task and detail.message:
                events.append(e.ReportedBack(self.at, label(detail.stopped_task)))
        if row.tool_ends_turn:
            self.answered = True
            events.append(e.Ended(self.at, TurnOutcome.HANDED_IN))
        return events

    def _command_output(self, text: str) -> list[e.Event]:
        outcome = _COMMAND_OUTPUT.get(text[: len("<local-command-stdout>")])
        return [e.Ended(self.at, outcome) if outcome else e.Noted(self.at)]

    def _over_budget(self, row: _RareFields) -> list[e.Event]:
        """The agent exits in mid-turn when it has spent its cap, and writes no reason."""
        budget = self.budget
        self.budget = None
        if not budget or self.answered or row.total_cost < budget:
            return []
        error = f"it spent its budget of ${budget:g}"
        return [e.Ended(self.at, TurnOutcome.FAILED, error, Diagnosis(ErrorKind.BUDGET))]

    def _request(self, row: _RareFields) -> list[e.Event]:
        """At a terminal and in subagents, a repeated request is the only sign that the one before failed."""
        if not (row.query_source or "sdk").startswith(_TURN_REQUESTS):
            return []
        self.copying = False
        self.logs_requests = True
        before = self.request
        self.request = digest(row.request_digest.encode())
        if before and before == self.request:
            return [e.Failure(self.at, "the request failed, and was sent again")]
        return [e.Working(self.at)]

    def _system(self, row: _RareFields) -> list[e.Event]:
        if row.subtype == "compact_boundary":
            return [e.ContextCompacted(self.at, unmetered=not self.logs_requests)]
        if row.subtype == "local_command":
            return self._command_output(text_in(row.content))
        if row.subtype == "informational" and row.prevent_continuation:
            return [e.Ended(self.at, TurnOutcome.BLOCKED)]
        if row.subtype != "api_error":
            return [e.Noted(self.at)]
        self.request = 0
        error = row.error if isinstance(row.error, _RequestError) else _RequestError()
        text = self.excerpt(error.message)
        if not text and error.status:
            text = f"HTTP {error.status}"
        diagnosis = diagnosis_of(error.message, self.at, http_status=error.status)
        return [e.Failure(self.at, text or "the request failed", diagnosis)]

    def _attachment(self, attachment: _Attachment, record: bytes) -> list[e.Event]:
        if attachment.type == "max_turns_reached":
            error = f"it reached its limit of {attachment.max_turns} turns"
            return [e.Ended(self.at, TurnOutcome.FAILED, error, Diagnosis(ErrorKind.TURN_LIMIT))]
        if attachment.type in _ENDED_BY_HOOK and not self.answered:
            return [e.Ended(self.at, _ENDED_BY_HOOK[attachment.type])]
        if attachment.type == "budget_usd":
            self.budget = attachment.total
        if attachment.came is None:
            return [e.Noted(self.at)]
        compaction = _ClaudeMessage(id=attachment.came.request_id or _rare(record).uuid, usage=attachment.came.usage)
        return _usage(self.at, compaction) or [e.Noted(self.at)]

    def _progress(self, row: _ClaudeRow) -> list[e.Event]:
        """Some versions repeat a subagent's rows here. A running command reports even when it is silent."""
        inner = row.data.message if row.data else None
        if isinstance(inner, _ClaudeRow) and isinstance(inner.message, _ClaudeMessage):
            return [e.Alive(self.at), *_usage(self.at, inner.message)]
        return [e.Noted(self.at)]

    def _bill(self, row: _RareFields) -> list[e.Event]:
        if row.has_unknown_model_cost:
            return []
        models: dict[str, ModelBill] = {}
        for model, used in (row.model_usage or {}).items():
            line = models.setdefault(label(model).removesuffix("[1m]"), ModelBill(0.0, 0))
            line.cost += used.cost
            line.tokens += used.tokens
        return [e.Bill(self.at, models)]


def _rare(record: bytes) -> _RareFields:
    return _RARE.decode(record) or _RareFields()


def _attended(entrypoint: str) -> bool | None:
    if entrypoint.startswith(_FOR_A_PROGRAM):
        return False
    return entrypoint.startswith(_FOR_A_PERSON) or None


def _blocks(message: _ClaudeMessage) -> list[_ClaudeBlock]:
    if isinstance(message.content, str):
        return [_ClaudeBlock("text", text=Raw(msgspec.json.encode(message.content)))]
    return message.content


def _first_text(message: _ClaudeMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return text_in(message.content[0].text) if message.content else ""


def _arguments(name: str, given: Raw) -> bytes:
    """What tells one call of a tool from another."""
    if name in _HAVE_DESCRIPTIONS and (fields := _ARGUMENTS.decode(given)):
        return b" ".join([fields[key] for key in sorted(fields) if key != "description"])
    return bytes(given)


def _usage(at: float, message: _ClaudeMessage, copied_from: str = "") -> list[e.Event]:
    if message.usage is None:
        return []
    return _used(at, label(message.id), label(message.model), message.usage, copied_from)


def _used(at: float, reply: str, model: str, usage: _ClaudeUsage, copied_from: str = "") -> list[e.Event]:
    """An advisor's tokens are only in the reply's iterations. The other iterations are in the reply's own totals."""
    events: list[e.Event] = []
    if usage.iterations:
        for number, part in enumerate(usage.iterations):
            if part.type == "advisor_message":
                events += _used(at, reply and f"{reply}/{number}", label(part.model) or "advisor", part, copied_from)
    tokens = TokenCount(
        usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    )
    if tokens != NO_TOKENS:
        long_cache = usage.cache_creation.ephemeral_1h_input_tokens if usage.cache_creation else 0
        provider = _PROVIDERS.get(reply[:9], "")
        tier = (usage.service_tier if usage.speed in (None, "standard") else usage.speed) or ""
        searches = usage.server_tool_use.web_search_requests if usage.server_tool_use else 0
        events.append(e.Used(at, reply, model, tokens, None, long_cache, copied_from, provider, tier, searches))
    return events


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
    start_signs = ("sessions",)
    parser = ClaudeParser
    tool_variable = "CLAUDE_CODE_SESSION_ID"
    resume = "claude --resume {run}"
    cannot_show = "its cost until it exits"
    process_names = ("claude", "claude.exe")

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        name = os.path.basename(path).removesuffix(".jsonl")
        task = label(name.removeprefix("agent-")) if name.startswith("agent-") else MAIN
        if inside := _SUBAGENT_PATH.search(path):
            return Owner(label(inside[1]), task)
        if task == MAIN:
            return Owner(label(name))
        row = _ROW.decode(first_record())
        return Owner(label(row.session_id), task) if row and label(row.session_id) else None

    def original_of(self, run: str) -> str:
        """Sync tools and file managers add words to the name of a copy."""
        found = UUID.match(run)
        return found[0] if found else run

    def launch(self, process: ProcessView) -> Launch | None:
        if process.name not in self.process_names and not runs_script(process, "claude"):
            return None
        flags = process.cmdline
        if "-p" not in flags and "--print" not in flags:
            return Launch(self.roots_of(process), process.at_terminal or None)
        work = GivenWork.UNRECORDED if "--no-session-persistence" in flags else GivenWork.RECORDED
        # With streamed input it has nothing to do until the first message comes.
        streamed = any(flag.startswith("--input-format") for flag in flags)
        return Launch(self.roots_of(process), False, None if streamed else work)

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        try:
            folder = own_folder(f"{root}/sessions", root)
            state = parsed(read_whole(f"{folder}/{process.inner_pid}.json", 2**16))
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
        elif row.get("type") == "assistant" and table(row.get("message")).get("model") != "<synthetic>":
            yield q.Answered(text)
        elif row.get("subtype") == "local_command" or row.get("preventContinuation") is True:
            yield q.Answered(re.sub("</?local-command-std(?:out|err)>", "", q.text_of(row.get("content"))))
        for block in map(table, items(content)):
            if block.get("type") == "tool_use":
                name = label(block.get("name"))
                arguments = block.get("input")
                files = q.paths_in(arguments) if _EFFECTS.get(name) is e.CallEffect.EDIT else ()
                yield q.Called(label(block.get("id")), name, arguments, files)
            elif block.get("type") == "tool_result":
                result = q.text_of(block.get("content"))
                yield q.Returned(label(block.get("tool_use_id")), result, block.get("is_error") is True)


def _is_typed(row: dict[str, Any], text: str) -> bool:
    """The agent writes its own notes and notifications as the user's too."""
    if any(row.get(flag) is True for flag in ("isMeta", "isCompactSummary", "ownNote")):
        return False
    return not text.startswith((*_NOT_A_PROMPT, "<task-notification>", _INTERRUPTED))


def _is_about(state: dict[str, Any], process: ProcessView) -> bool:
    namespace = re.search(r"pid:\[([0-9]+)\]", label(state.get("pidDomain")))
    if namespace and process.namespace not in (None, int(namespace[1])):
        return False
    if (start := whole(state.get("procStart"))) is not None:
        return start == process.stat.start
    return abs((epoch(state.get("startedAt")) or 0.0) - process.started_at) < 30


def _activity(state: dict[str, Any]) -> AgentActivity | None:
    match state.get("status"):
        case "busy":
            return AgentActivity.BUSY
        case "idle" | "shell":
            return AgentActivity.IDLE
        case "waiting":
            return AgentActivity.DIALOG if state.get("waitingFor") == "dialog open" else AgentActivity.ASKING
    return None
