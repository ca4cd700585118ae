"""opencode. One database holds all conversations, and one log has what is not in it: retries, approvals and processes.

A record is a session, or one message with its parts and the log's notes about it. A message is written before its
request is sent, and changes in place until its tools have returned.
"""

import errno
import os
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.facts import Cost, TokenCount
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.core.patterns import closing_of, sleeps
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import Dialect, GivenWork, Held, Launch, Owner, RevisingParser, digest
from crewwatch.sources.conversations.storage import (
    ConversationRow,
    DatabaseRows,
    KeyedRecord,
    RewrittenDocument,
    Storage,
    Stored,
)
from crewwatch.sources.conversations.work import effect_of_command, items_not_begun, prompt_digest
from crewwatch.sources.io import quotes as q
from crewwatch.sources.io.errors import read_error
from crewwatch.sources.io.files import read_part, read_whole
from crewwatch.sources.io.loose import NULL, is_blank, items, parsed, table
from crewwatch.sources.io.typed import Amount, Count, RecordDecoder, text_in
from crewwatch.system import fs

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")

# The next message follows within this long if the agent goes on after a summary, an overflow or a refused call.
_GOES_ON_WITHIN = 3.0
_REFUSED = "The user rejected permission"
_FORBIDDEN = "The user has specified a rule"
_EFFECTS = {
    **dict.fromkeys(("write", "edit", "multiedit", "patch", "apply_patch"), e.CallEffect.EDIT),
    **dict.fromkeys(("todowrite", "todoread", "question"), e.CallEffect.NOTE),
    **dict.fromkeys(("read", "grep", "glob", "list", "webfetch", "websearch", "skill", "task"), e.CallEffect.LOOK),
}
_GATES = {"question": e.Gate.QUESTION, "plan_exit": e.Gate.QUESTION, "task": e.Gate.PAUSE}
_ERROR_KINDS = {
    "ProviderAuthError": ErrorKind.LOGIN,
    "ContextOverflowError": ErrorKind.TOO_LONG,
    "ContentFilterError": ErrorKind.BLOCKED,
}
_SERVERS = ("serve", "web", "acp")
_OTHER_COMMANDS = ("attach", "auth", "providers", "models", "stats", "export", "import", "session", "db", "mcp")


# Records


class _Times(Struct, gc=False):
    created: float = 0.0
    completed: float | None = None
    start: float = 0.0
    end: float | None = None


class _Permission(Struct, gc=False):
    permission: str = ""
    action: str = ""


class _Session(Struct, gc=False):
    id: str = ""
    parent: str | None = msgspec.field(name="parentID", default=None)
    directory: str = ""
    permission: list[_Permission] | None = None
    time: _Times | None = None


class _CacheTokens(Struct, gc=False):
    read: Count = 0
    write: Count = 0


class _OpencodeTokens(Struct, gc=False):
    input: Count = 0
    output: Count = 0
    reasoning: Count = 0
    cache: _CacheTokens | None = None


class _ErrorData(Struct, gc=False, rename="camel"):
    message: str = ""
    status_code: Count | None = None


class _Error(Struct, gc=False):
    name: str = ""
    data: _ErrorData | None = None


class _OpencodeMessage(Struct, gc=False):
    role: str = ""
    time: _Times | None = None
    model: str = msgspec.field(name="modelID", default="")
    provider: str = msgspec.field(name="providerID", default="")
    tokens: _OpencodeTokens | None = None
    cost: Amount = 0.0
    finish: str = ""
    error: _Error | None = None
    summary: Raw = NULL  # `true` on a compaction's summary, and diffs on a prompt


class _ToolMetadata(Struct, gc=False, rename="camel"):
    exit: int | None = None
    session_id: str = ""


class _ToolState(Struct, gc=False):
    status: str = ""
    input: dict[str, Raw] | None = None
    output: Raw = NULL
    error: str = ""
    metadata: _ToolMetadata | None = None
    time: _Times | None = None


class _OpencodePart(Struct, gc=False):
    type: str = ""
    text: Raw = NULL
    synthetic: bool = False
    tool: str = ""
    call: str = msgspec.field(name="callID", default="")
    state: _ToolState | None = None


class _Note(Struct, gc=False):
    """From the log: a request failed with this error, or, with none, the agent asked for approval."""

    at: float = 0.0
    error: str | None = None


class _Record(Struct, gc=False):
    id: str = ""
    timestamp: float = 0.0
    session: _Session | None = None
    message: _OpencodeMessage | None = None
    parts: list[_OpencodePart] | None = None
    notes: list[_Note] | None = None


_RECORD = RecordDecoder(_Record)
_MESSAGE = RecordDecoder(_OpencodeMessage)
_PART = RecordDecoder(_OpencodePart)


class OpencodeParser(RevisingParser):
    began_at: float = 0.0
    is_headless: bool = False

    def parse(self, record: bytes) -> list[e.Event] | None:
        row = _RECORD.decode(record)
        if row is None:
            return None
        if row.session:
            return self._setting(row.session)
        at = epoch(row.timestamp)
        if at is None or row.message is None or row.message.role not in ("user", "assistant"):
            return []
        # A fork's copies have new ids, and only their age tells them.
        if at < self.began_at:
            return [e.Noted(at)]
        if row.message.role == "user":
            return self.once(at, row.id, _prompt(at, row.parts or []))
        events = self._reply(at, row, row.message)
        return self.once(at, row.id, sorted(events, key=lambda event: event.at))

    def _setting(self, session: _Session) -> list[e.Event]:
        at = epoch(session.time.created) if session.time else None
        if at is None:
            return []
        self.began_at = at
        # `opencode run` forbids questions, and so does every subagent.
        self.is_headless = _Permission("question", "deny") in (session.permission or ()) and not session.parent
        return [e.Setting(at, label(session.directory, 4096), False if self.is_headless else None)]

    def _reply(self, at: float, row: _Record, message: _OpencodeMessage) -> list[e.Event]:
        parts = row.parts or []
        model = label(message.model)
        provider = label(message.provider)
        completed_at = epoch(message.time.completed) if message.time else None
        events: list[e.Event] = [e.Working(at)]
        for part in parts:
            if part.type == "tool" and part.state and part.state.time:
                events += self._tool(at, row.id, part, part.state, e.Answer(at, model, provider=provider))
        called_at = min((event.at for event in events if isinstance(event, e.Answer)), default=None)
        for note in row.notes or ():
            is_the_messages_own = message.error and completed_at and completed_at - note.at < 1
            if note.error is None and called_at:
                events.append(e.ApprovalAsked(max(note.at, called_at)))
            elif note.error is not None and not is_the_messages_own:
                error, diagnosis = read_error(note.error, note.at)
                events.append(e.Failure(note.at, error, diagnosis, provider))
        last_at = max(completed_at or at, *(event.at for event in events))
        tokens = _tokens(message)
        if tokens.total:
            # A model with no price costs 0.
            cost = Cost(total=message.cost) if message.cost else None
            events.append(e.Used(last_at, label(row.id), model, tokens, cost, provider=provider))
        elif any(part.type == "step-start" for part in parts):
            events.append(e.Unmetered(at, label(row.id)))
        if completed_at:
            events += self._ending(last_at, message, parts, e.Answer(last_at, model, provider=provider))
        return events

    def _tool(
        self, began_at: float, record_id: str, part: _OpencodePart, state: _ToolState, answer: e.Answer
    ) -> list[e.Event]:
        times = state.time or _Times()
        answer.at = epoch(times.start) or began_at
        events: list[e.Event] = [answer]
        call = label(part.call)
        if not self.skips_calls and not self.knows_call(record_id, call):
            answer.calls = (self._call(part, state),)
        if state.status not in ("completed", "error") or self.knows_result(record_id, call):
            return events
        at = max(epoch(times.end) or 0.0, answer.at)
        metadata = state.metadata or _ToolMetadata()
        if not self.skips_calls:
            output = bytes(state.output) if state.status == "completed" else msgspec.json.encode(state.error)
            result = self.result(at, call, output, failed=state.status == "error" or bool(metadata.exit))
            result.denied = state.error.startswith((_REFUSED, _FORBIDDEN))
            events.append(result)
        if part.tool == "task" and metadata.session_id:
            events.append(e.ReportedBack(at, label(metadata.session_id)))
        return events

    def _call(self, part: _OpencodePart, state: _ToolState) -> e.ToolCall:
        name = label(part.tool, 64)
        arguments = {key: value for key, value in (state.input or {}).items() if key != "description"}
        written = msgspec.json.encode(arguments)
        command = written if name == "bash" else b""
        call = e.ToolCall(label(part.call), name, digest(written), _GATES.get(name, e.Gate.NONE), polls=sleeps(command))
        call.effect = effect_of_command(command) if command else _EFFECTS.get(name, e.CallEffect.COMMAND)
        call.planned = items_not_begun(written) if name == "todowrite" else None
        self.digests.called(call.id, call.digest, command)
        return call

    def _ending(
        self, at: float, message: _OpencodeMessage, parts: list[_OpencodePart], answer: e.Answer
    ) -> list[e.Event]:
        if message.error and message.error.name == "MessageAbortedError":
            return [e.Ended(at, TurnOutcome.INTERRUPTED)]
        if message.error:
            return _failure(at, message.error, answer.provider)
        states = [part.state for part in parts if part.type == "tool" and part.state]
        if any(state.error.startswith(_REFUSED) for state in states):
            return [self._refusal(at)]
        # Neither an overflow nor a command that a person ran has a finish.
        if not message.finish:
            return [e.Ended(at, TurnOutcome.FINISHED, unless_within=_GOES_ON_WITHIN)]
        if bytes(message.summary) == b"true":
            return [answer, e.ContextCompacted(at), e.Ended(at, TurnOutcome.FINISHED, unless_within=_GOES_ON_WITHIN)]
        if states or message.finish == "tool-calls":
            return []
        if message.finish == "length":
            answer.outcome = Outcome.CUT_OFF
            return [answer, e.Ended(at, TurnOutcome.CUT_OFF)]
        if all(is_blank(part.text) for part in parts if part.type == "text"):
            answer.outcome = Outcome.EMPTY
            return [answer, e.Ended(at, TurnOutcome.EMPTY)]
        ended = e.Ended(at, TurnOutcome.FINISHED)
        if not self.skips_calls:
            ended.closing = closing_of("\n".join(text_in(part.text) for part in parts if part.type == "text"))
        return [answer, ended]

    def _refusal(self, at: float) -> e.Ended:
        """A refused call ends the turn. `opencode run` refuses whatever needs approval, and exits 0."""
        if not self.is_headless:
            return e.Ended(at, TurnOutcome.INTERRUPTED, unless_within=_GOES_ON_WITHIN)
        return e.Ended(
            at, TurnOutcome.NO_ANSWER, diagnosis=Diagnosis(ErrorKind.PERMISSION), unless_within=_GOES_ON_WITHIN
        )


def _prompt(at: float, parts: list[_OpencodePart]) -> list[e.Event]:
    """A prompt's parts are written after it. The agent's own prompts are followed by a reply like any other."""
    texts = [bytes(part.text) for part in parts if part.type != "compaction" and not part.synthetic]
    return [e.Prompt(at, digest=prompt_digest(b"".join(texts)))] if texts else []


def _tokens(message: _OpencodeMessage) -> TokenCount:
    given = message.tokens or _OpencodeTokens()
    cache = given.cache or _CacheTokens()
    return TokenCount(given.input, given.output + given.reasoning, cache.read, cache.write)


def _failure(at: float, given: _Error, provider: str) -> list[e.Event]:
    data = given.data or _ErrorData()
    kind = _ERROR_KINDS.get(given.name, ErrorKind.UNKNOWN)
    error, diagnosis = read_error(data.message or given.name, at, kind, data.status_code)
    return e.turn_failed(at, error, diagnosis, provider)


# The log

_LOG = "log/opencode.log"
_LOG_BYTES = 8 * 2**20  # how far back it is read
_LAST_LINE_BYTES = 2**16
_MAX_REMEMBERED = 1000  # sessions, and processes
_MAX_NOTES = 64
# Patterns stay text until `re` first needs them, so that a host without this agent compiles none.
_RUN = rb"(?m)^timestamp=\S+ level=\w+ run=(\w+) "
_LOG_LINE = (
    rb"\ntimestamp=(?P<at>\S+) level=\w+ run=(?P<run>\w+) message=(?:"
    rb"(?:created |loop session\.)id=(?P<working>ses_\w+)|asking id=per_"
    rb'|"stream error" [^"\n]*?session\.id=(?P<failed>ses_\w+) small=false [^\n]*?error[\w.]*=(?P<error>[^\n]*))'
)


class _Log:
    """What one log says. Each process marks its lines with a `run` of its own."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.sessions: dict[bytes, list[str]] = {}  # by run, the latest last
        self.notes: dict[str, deque[_Note]] = {}  # by session
        self._inode = 0
        self._offset = 0

    def catch_up(self) -> None:
        """A log that cannot be read says nothing."""
        try:
            status = fs.lstat(self.path)
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode = status.st_ino
                self._offset = 0
            start = max(self._offset, status.st_size - _LOG_BYTES)
            data = read_part(self.path, start, status.st_size - start) if status.st_size > start else b""
        except OSError:
            return
        end = data.rfind(b"\n") + 1
        self._offset = start + end
        for line in re.finditer(_LOG_LINE, b"\n" + data[:end]):
            self._take(line)

    def _take(self, line: re.Match[bytes]) -> None:
        sessions = _remembered(self.sessions, line["run"], list)
        at = epoch(line["at"].decode(errors="replace")) or 0.0
        if line["working"]:
            session = line["working"].decode()
            sessions[:] = [*(other for other in sessions[-_MAX_REMEMBERED:] if other != session), session]
        elif line["failed"]:
            error = parsed(b'{"text": %s}' % line["error"]).get("text")
            text = error if isinstance(error, str) else line["error"].decode(errors="replace")
            self._note(line["failed"].decode(), _Note(at, text.removeprefix("AI_APICallError: ")[:1000]))
        else:
            # A request for approval names no session. It matters only to one that has an open call.
            for session in sessions[-8:]:
                self._note(session, _Note(at))

    def _note(self, session: str, note: _Note) -> None:
        notes = _remembered(self.notes, session, lambda: deque(maxlen=_MAX_NOTES))
        if note not in notes:
            notes.append(note)


_logs: dict[str, _Log] = {}


def _log_in(root: str) -> _Log:
    path = f"{root}/{_LOG}"
    log = _remembered(_logs, path, lambda: _Log(path), limit=64)
    log.catch_up()
    return log


def _remembered(kept: dict[Any, T], key: object, new: Callable[[], T], limit: int = _MAX_REMEMBERED) -> T:
    """The value for a key. Past the limit, the one that was asked for longest ago is forgotten."""
    value = kept[key] = kept.pop(key) if key in kept else new()
    if len(kept) > limit:
        del kept[next(iter(kept))]
    return value


# Storage

_MAX_ROW = 16 * 2**20
# Deleting the newest rows lets SQLite use their numbers again, and they may also have changed in place.
_NEWEST_ROWS = 32
_SESSIONS = """
    SELECT id, parent_id, directory, permission, time_created,
        (SELECT time_updated FROM message WHERE session_id = session.id ORDER BY time_created DESC, id DESC LIMIT 1)
    FROM session
"""
_MESSAGES = """
    SELECT rowid, id, time_created FROM message WHERE session_id = ? AND (time_created, id) >= (?, ?)
    ORDER BY time_created, id
"""


class _StoredMessage(Struct):
    id: str
    created: int  # milliseconds
    data: bytes
    message: _OpencodeMessage

    @property
    def is_open_reply(self) -> bool:
        return self.message.role == "assistant" and not (self.message.time and self.message.time.completed)


def _stored(message_id: str, created: int, data: bytes) -> _StoredMessage:
    message = _MESSAGE.decode(data)
    if message is None:
        # A prompt holds the diffs of its whole turn, which may be too large to read.
        message = _OpencodeMessage("user" if re.search(rb'"role": ?"user"', data[:500]) else "")
        data = msgspec.json.encode(message)
    return _StoredMessage(message_id, created, data, message)


def _in_turn(messages: Iterable[_StoredMessage]) -> Iterator[_StoredMessage]:
    """What is typed during a reply waits for it to end, or for a later reply to show that it was killed."""
    waiting: list[_StoredMessage] = []
    is_replying = False
    for stored in messages:
        waiting.append(stored)
        if stored.message.role == "assistant" or not is_replying:
            yield from waiting
            waiting = []
            is_replying = stored.is_open_reply


def _message_record(stored: _StoredMessage, parts: Iterable[bytes], notes: Iterable[_Note] = ()) -> KeyedRecord:
    times = stored.message.time or _Times()
    until = (times.completed or float("inf")) / 1000
    record = {
        "id": stored.id,
        "timestamp": stored.created,
        "message": Raw(stored.data),
        "parts": [Raw(part) for part in parts if _PART.decode(part)],
        "notes": [note for note in notes if stored.created / 1000 <= note.at <= until],
    }
    return KeyedRecord(f"{stored.created} {stored.id}", msgspec.json.encode(record))


def _place(key: str) -> tuple[int, str]:
    created, _, message_id = key.partition(" ")
    return int(created or 0), message_id


class _SessionDatabase(DatabaseRows):
    tables = frozenset({"session", "message", "part", "session_message"})

    def conversations(self, db: "Connection", mark: int) -> tuple[list[ConversationRow], int]:
        (newest,) = db.execute("SELECT coalesce(max(rowid), 0) FROM message").fetchone()
        if mark:
            changed = "WHERE id IN (SELECT session_id FROM message WHERE rowid > ?)"
            rows = db.execute(f"{_SESSIONS} {changed} ORDER BY time_created", [min(mark, newest) - _NEWEST_ROWS])
        else:
            rows = db.execute(f"{_SESSIONS} ORDER BY time_created")
        found = [ConversationRow(label(row[0]), at, _header(row)) for row in rows if (at := epoch(row[5]))]
        _refuse_unknown_format(db)
        return found, newest

    def rows(self, db: "Connection", path: str, key: str) -> Iterator[KeyedRecord]:
        file, session = os.path.split(path)
        if not key:
            for row in db.execute(f"{_SESSIONS} WHERE id = ?", [session]):
                yield KeyedRecord("0 ", _header(row))
        notes = list(_log_in(os.path.dirname(file)).notes.get(session, ()))
        rows = db.execute(_MESSAGES, [session, *_place(key)])
        dated = (row for row in rows if isinstance(row[2], int))
        messages = (_stored(label(row[1]), row[2], _data(db, "message", row[0])) for row in dated)
        for stored in _in_turn(messages):
            parts = db.execute("SELECT rowid FROM part WHERE message_id = ? ORDER BY id", [stored.id])
            yield _message_record(stored, (_data(db, "part", rowid) for (rowid,) in parts), notes)

    def stamp(self, path: str) -> object:
        files = super().stamp(path)
        file, session = os.path.split(path)
        notes = _log_in(os.path.dirname(file)).notes.get(session)
        return None if files is None else (files, notes[-1] if notes else None)


def _header(row: tuple[Any, ...]) -> bytes:
    session_id, parent, directory, permission, created, _ = row
    permissions = parsed(f'{{"all": {permission or "null"}}}').get("all")
    session = {"id": session_id, "parentID": parent, "directory": directory, "permission": permissions}
    return msgspec.json.encode({"session": session | {"time": {"created": created}}})


def _data(db: "Connection", name: str, rowid: int) -> bytes:
    """Read as a blob, so that a huge row costs no more than its start."""
    with db.blobopen(name, "data", rowid, readonly=True) as blob:
        return blob.read(-1 if len(blob) <= _MAX_ROW else 500)


def _refuse_unknown_format(db: "Connection") -> None:
    """opencode has a table ready for another format of messages."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'session_message'").fetchone():
        return
    newest = "SELECT session_id, type FROM session_message ORDER BY rowid DESC LIMIT 8"
    only_there = "type = 'assistant' AND NOT EXISTS (SELECT 1 FROM message WHERE session_id = newest.session_id)"
    if db.execute(f"SELECT 1 FROM ({newest}) AS newest WHERE {only_there}").fetchone():
        raise OSError(errno.EIO, "it holds conversations in a format that crewwatch does not know")


class _SessionFiles(RewrittenDocument):
    """Before version 1.2, each session, message and part was a file."""

    is_older_layout = True

    def split(self, path: str, key: str) -> Iterator[KeyedRecord]:
        if not key:
            session = parsed(read_whole(path, _MAX_ROW))
            if not session:
                raise OSError(errno.EIO, "it is half written or damaged")
            yield KeyedRecord("0 ", msgspec.json.encode({"session": session}))
        storage = path.rsplit("/", 3)[0]
        for stored in _in_turn(self._messages(path, _place(key)[1])):
            parts = _json_files(f"{storage}/part/{stored.id}")
            yield _message_record(stored, map(_file_data, parts))

    def _messages(self, path: str, first: str) -> Iterator[_StoredMessage]:
        """Their names are in the order of time."""
        for file in _json_files(_messages_folder(path)):
            message_id = os.path.basename(file).removesuffix(".json")
            if message_id >= first:
                stored = _stored(message_id, 0, _file_data(file))
                if stored.message.time and epoch(stored.message.time.created):
                    stored.created = int(stored.message.time.created)
                    yield stored

    def transcripts(self, file: str) -> list[Stored]:
        """The session's own file is not written at every change."""
        statuses = [fs.lstat(path) for path in (file, *_json_files(_messages_folder(file))[-1:])]
        stamp = " ".join(f"{status.st_size}:{status.st_ctime_ns}" for status in statuses)
        return [Stored(file, max(status.st_mtime for status in statuses), stamp)]

    def stamp(self, path: str) -> object:
        return None


def _messages_folder(session_file: str) -> str:
    storage, _, _, name = session_file.rsplit("/", 3)
    return f"{storage}/message/{name.removesuffix('.json')}"


def _file_data(path: str) -> bytes:
    return read_part(path, 0, _MAX_ROW).removeprefix(BOM_UTF8)


def _json_files(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(fs.listdir(folder)) if name.endswith(".json")]
    except FileNotFoundError:
        return []


_SESSION_DATABASE = _SessionDatabase()
_SESSION_FILES = _SessionFiles()


class Opencode(Dialect):
    name = "opencode"
    title = "opencode"
    home_folder = ".local/share/opencode"
    root_variables = ("XDG_DATA_HOME",)
    below_variables = "/opencode"
    patterns = ("*.db", "*.db-wal", "storage/session/*/ses_*.json")
    parser = OpencodeParser
    tool_marker = "OPENCODE_PID"
    resume = "opencode --session {run}"
    cannot_show = "the tokens of titles, or of a reply that is killed or interrupted before its tools return"
    process_names = ("opencode", ".opencode", "opencode.exe", "opencode-cli")
    starts_within = 20.0
    healthy_growth = "1GB"

    def __init__(self) -> None:
        self._moved: dict[str, None] = {}  # the names of the databases that processes keep in other folders

    def owns(self, path: str) -> bool:
        """Other programs have files named `*.db` too."""
        folder, name = os.path.split(path.removesuffix("-wal"))
        return name.startswith(("opencode", "ses_")) or folder.endswith("/opencode") or name in self._moved

    def storage(self, path: str) -> Storage:
        return _SESSION_FILES if path.endswith(".json") else _SESSION_DATABASE

    def owner(self, path: str, first_record: Callable[[], bytes]) -> Owner | None:
        record = _RECORD.decode(first_record())
        session = record.session if record else None
        if session is None or not session.id:
            return None
        if session.parent:
            return Owner(label(session.parent), label(session.id))
        return Owner(label(session.id), folder=label(session.directory, 4096))

    def launch(self, process: ProcessView) -> Launch | None:
        if process.name not in self.process_names:
            return None
        words = process.cmdline[1:]
        command = next((word for word in words if word in ("run", *_SERVERS, *_OTHER_COMMANDS)), "")
        if command and words[words.index(command) - 1] in ("--prompt", "--agent") and words[0] != command:
            command = ""
        if command in _OTHER_COMMANDS or any(word.startswith("--attach") for word in words):
            return None
        # A child that has yet to exec its command looks like the agent.
        parent = process.other(process.stat.ppid)
        if parent and parent.name in self.process_names and parent.cmdline == process.cmdline:
            return None
        roots = self.roots_of(process)
        database = process.variable("OPENCODE_DB") or ""
        if database.startswith("/"):
            _remembered(self._moved, os.path.basename(database), lambda: None)
            roots += (os.path.dirname(database),)
        if command == "run":
            return Launch(roots, False, GivenWork.UNRECORDED if database == ":memory:" else GivenWork.RECORDED)
        return Launch(roots, None if command else process.at_terminal or None)

    def held(self, process: ProcessView, root: str) -> list[Held] | None:
        """Its descriptor of the log stands at the end of its own latest line."""
        position = process.position_in(f"/{_LOG}")
        if not position:
            return None
        log = _log_in(root)
        start = max(0, position - _LAST_LINE_BYTES)
        try:
            runs = re.findall(_RUN, read_part(log.path, start, position - start))
        except OSError:
            return None
        sessions = log.sessions.get(runs[-1]) if runs else None
        return [Held(run=session) for session in sessions] if sessions else None

    def quote(self, row: dict[str, Any]) -> Iterator[q.Quote]:
        message = table(row.get("message"))
        parts = [table(part) for part in items(row.get("parts"))]
        text = q.text_of([part for part in parts if part.get("type") == "text" and not part.get("synthetic")])
        if message.get("role") == "user" and text:
            yield q.Prompted(text)
        elif text and message.get("summary") is not True:
            yield q.Answered(text)
        for part in parts:
            state = table(part.get("state"))
            if part.get("type") == "tool":
                name = label(part.get("tool"))
                files = q.paths_in(state.get("input")) if _EFFECTS.get(name) is e.CallEffect.EDIT else ()
                yield q.Called(label(part.get("callID")), name, state.get("input"), files)
            if state.get("status") in ("completed", "error"):
                failed = state["status"] == "error" or bool(table(state.get("metadata")).get("exit"))
                yield q.Returned(
                    label(part.get("callID")), q.text_of(state.get("output") or state.get("error")), failed
                )
        if not message.get("finish"):
            yield from (q.Failed(q.text_of(table(note).get("error"))) for note in items(row.get("notes")))
        if table(message.get("error")).get("name") != "MessageAbortedError":
            yield q.Failed(q.text_of(table(table(message.get("error")).get("data")).get("message")))
