"""Every guess from free text. `tests/core/test_patterns.py` has real examples and near misses for each pattern.

An agent's own flag or code outranks all of this. Its fixed phrases count as codes, and stay in its own package.
Patterns are compiled when they are first used, since every command imports this module.
"""

import errno
import re
import unicodedata
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from functools import cache, lru_cache
from typing import AnyStr
from zlib import crc32

from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.statuses import Closing
from crewwatch.core.text import flat
from crewwatch.core.units import epoch


@cache
def _compiled(pattern: AnyStr) -> re.Pattern[AnyStr]:
    return re.compile(pattern)


# The kind of an error

# An error says what it is near its start. The rest may echo a whole prompt.
_ERROR_CHARS = 1000
# A word in a path, an address or a quotation says nothing about the error.
_PATH = r"(?<![\w.:~-])(?:[\w.:~-]+/|/[\w.-]+/)[\w./~?=&%-]*|(?<![\w.-])[\w-]++\.[a-z]{1,4}\b"
_QUOTATION = r"(?<!\w)'[^']*'|`[^`]*`"
# A number is a status only where errors put one, and not if it counts something: "401 ms", "500 files".
_STATUS = (
    r"(?i)(?:^|\b(?:http(?:/[\d.]+)?|status|status_?code|code|error)[\"':= ]+|: (?=\d+:)|\((?=\d+\))"
    r"|(?<![\w.:-])(?=\d+ (?:bad|unauthorized|payment|forbidden|not found|too many|internal|service|gateway)\b))"
    r"(4[0-2]\d|50\d|52\d)(?![\w%-]|[.,]\d| ?[kmg]i?b\b| (?!status|this)(?-i:[a-z]*s)(?<!ss)(?:$|[ ,;]))"
)
_SYSTEM_CODE = r"\bE[A-Z_]{3,14}\b"
_SYSTEM_CODES = frozenset({*errno.errorcode.values(), "ENOTFOUND", "EAI_AGAIN"})
_WHICH_LIMIT = r"\b(?:\d{1,2}-hour|daily|weekly|monthly|\d{1,4} turns|(?:tokens|requests) per (?:minute|day))\b"
_LIMITS = (ErrorKind.USAGE_LIMIT, ErrorKind.RATE_LIMIT, ErrorKind.TURN_LIMIT)

_KIND_OF_STATUS = {
    401: ErrorKind.LOGIN,
    402: ErrorKind.CREDIT,
    403: ErrorKind.FORBIDDEN,
    408: ErrorKind.NETWORK,
    413: ErrorKind.TOO_LONG,
    429: ErrorKind.RATE_LIMIT,
    529: ErrorKind.OVERLOADED,
}
# The codes that providers put in the body of an error, and those of the system.
_CODES = {
    ErrorKind.OUTAGE: "api_error server_error internal_server_error",
    ErrorKind.OVERLOADED: "overloaded_error",
    ErrorKind.NETWORK: "ECONNREFUSED ECONNRESET ENOTFOUND EAI_AGAIN ENETUNREACH EHOSTUNREACH",
    ErrorKind.RATE_LIMIT: "rate_limit_error rate_limit_exceeded RESOURCE_EXHAUSTED",
    ErrorKind.USAGE_LIMIT: "usage_limit_reached",
    ErrorKind.CREDIT: "billing_error insufficient_quota",
    ErrorKind.LOGIN: "authentication_error invalid_api_key UNAUTHENTICATED",
    ErrorKind.BAD_REQUEST: "invalid_request_error not_found_error INVALID_ARGUMENT",
    ErrorKind.TOO_LONG: "context_length_exceeded request_too_large",
    ErrorKind.UNKNOWN_MODEL: "model_not_found",
    ErrorKind.FORBIDDEN: "permission_error PERMISSION_DENIED",
    ErrorKind.BLOCKED: "content_filter content_policy_violation",
    ErrorKind.DISK: "ENOSPC EDQUOT",
    ErrorKind.MEMORY: "ENOMEM",
    ErrorKind.OPEN_FILES: "EMFILE ENFILE",
    ErrorKind.PERMISSION: "EACCES EPERM EROFS",
    ErrorKind.NOT_FOUND: "ENOENT",
    ErrorKind.TIMEOUT: "ETIMEDOUT",
}
KIND_OF_CODE = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
# One status or code can stand for several kinds. The words may choose among these, and no others.
_ACCOUNT = (ErrorKind.CREDIT, ErrorKind.USAGE_LIMIT, ErrorKind.LOGIN)
_MORE_EXACT = {
    ErrorKind.OUTAGE: (ErrorKind.OVERLOADED, ErrorKind.NETWORK),
    ErrorKind.RATE_LIMIT: (ErrorKind.CREDIT, ErrorKind.USAGE_LIMIT, ErrorKind.OVERLOADED),
    ErrorKind.BAD_REQUEST: (ErrorKind.TOO_LONG, ErrorKind.UNKNOWN_MODEL, ErrorKind.BLOCKED, *_ACCOUNT),
    ErrorKind.FORBIDDEN: (ErrorKind.BLOCKED, *_ACCOUNT),
}
# For text in lower case. The first that matches wins, so a disk's quota comes before an account's.
_WORDS = {
    ErrorKind.DISK: r"no space left|(?:disk|file ?system|inode) (?:quota|(?:is )?full)|quota exceeded.*(?:disk|write)",
    ErrorKind.MEMORY: r"out of memory|cannot allocate memory|\bmemoryerror",
    ErrorKind.OPEN_FILES: r"too many open files",
    ErrorKind.TOO_LONG: (
        r"(?:prompt|input|request|context|conversation)\b.{0,30}\btoo (?:long|large)"
        r"|context[ _](?:window|length|size)|maximum (?:context|prompt)|token count.{0,30}exceeds"
        r"|exceeded model token limit|reduce the length of the messages"
    ),
    ErrorKind.CREDIT: (
        r"credit balance|insufficient.(?:quota|credits?|funds|balance)|out of credits|payment required"
        r"|billing.(?:details|hard.limit|error|is|not)"
    ),
    ErrorKind.USAGE_LIMIT: (
        r"usage.limit|hit your .{0,20}limit|out of (?:extra )?usage"
        r"|quota.{0,20}(?:exceeded|exhausted|reached)|(?:exceeded|exhausted|reached|out of).{0,30}quota"
    ),
    ErrorKind.LOGIN: (
        r"\bunauthorized\b|authentication.(?:error|failed|required)|(?:invalid|incorrect|missing|no) .{0,8}api.key"
        r"|api.key (?:is )?(?:not valid|invalid|expired)|token (?:has )?expired|not logged in|(?<![\w/])/login\b"
    ),
    ErrorKind.UNKNOWN_MODEL: (
        r"(?:unknown|invalid|unsupported|no such) model|^[\d ]*model: "
        r"|\bmodel\b.{0,60}(?:not found|does not exist|not exist|not supported)"
    ),
    ErrorKind.BLOCKED: r"content.(?:filter|policy|blocked)|guardrail|usage polic|safety filter|blocked entity",
    ErrorKind.RATE_LIMIT: r"rate.?limit|too many requests",
    ErrorKind.OVERLOADED: r"\boverloaded|at capacity",
    ErrorKind.OUTAGE: r"internal server error|service unavailable|bad gateway|gateway time",
    ErrorKind.NETWORK: (
        r"connection (?:error|refused|reset|failed|(?:was )?closed)|(?:socket|network) (?:error|hang up)|fetch failed"
        r"|request timed out|stream (?:disconnected|ended)|unable to connect|certificate.verif|^terminated$"
    ),
    ErrorKind.TIMEOUT: r"timed.?out|\btime.?out\b(?![=:] ?\d)|_timeout\b|unresponsive|deadline exceeded",
    ErrorKind.TURN_LIMIT: r"limit of \d+ turns|max(?:imum)?[ _]turns|turn limit",
    ErrorKind.BUDGET: r"budget.{0,20}(?:exceeded|exhausted|reached)|(?:exceeded|spent|over).{0,20}budget",
    ErrorKind.PERMISSION: r"permission denied|operation not permitted|read-only file system",
    ErrorKind.NOT_FOUND: r"no such file|command not found",
    ErrorKind.CRASH: r"segmentation fault|core dumped|uncaught|unhandled (?:exception|rejection)|^traceback|panicked",
    ErrorKind.COMMAND: r"command failed",
    ErrorKind.ABORTED: r"(?:operation|request) (?:was )?aborted",
}


@lru_cache(maxsize=512)
def diagnose(error: str, kind: ErrorKind = ErrorKind.UNKNOWN, http_status: int | None = None) -> Diagnosis:
    """`kind` and `http_status` are the agent's own, if it gives them. The error's text only fills in the rest."""
    text = _compiled(_QUOTATION).sub("''", error[:_ERROR_CHARS].strip())
    if http_status is None and (status := _compiled(_STATUS).search(text)):
        http_status = int(status[1])
    text = _compiled(_PATH).sub("", text)
    code = next((word for word in _compiled(_SYSTEM_CODE).findall(text) if word in _SYSTEM_CODES), "")
    text = text.lower()
    by_status = _kind_of_status(http_status)
    if not kind or by_status in _MORE_EXACT.get(kind, ()):
        kind = by_status or KIND_OF_CODE.get(code, ErrorKind.UNKNOWN)
    for candidate in _MORE_EXACT.get(kind, ()) if kind else _WORDS:
        if _compiled(_WORDS[candidate]).search(text):
            kind = candidate
            break
    if kind in _LIMITS and (limit := _compiled(_WHICH_LIMIT).search(text)):
        code = limit[0]
    return Diagnosis(kind, http_status, code)


def _kind_of_status(status: int | None) -> ErrorKind:
    if status is None:
        return ErrorKind.UNKNOWN
    return _KIND_OF_STATUS.get(status, ErrorKind.OUTAGE if status >= 500 else ErrorKind.BAD_REQUEST)


# When a limit resets

_RESETS_AT_MOMENT = r"(?i)\b(?:resets?|again) at (\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-]\d\d:\d\d))"
_RESETS_AT_HOUR = r"(?i)\bresets (?:at )?(1[0-2]|[1-9])(?::([0-5]\d))? ?([ap])m \(([\w/+-]{1,40})\)"
_RESETS_AFTER = r"(?i)\b(?:resets?|again) in ~?((?:\d{1,5} ?(?:d|h|m(?!s))[a-z]*,? ?){1,3})"
_AMOUNT_OF_TIME = r"(\d+) ?([dhm])"
_SECONDS = {"d": 86400, "h": 3600, "m": 60}


def reset_time(error: str, at: float, zone_named: Callable[[str], tzinfo | None]) -> float | None:
    """When an error that came at `at` says that its limit resets."""
    text = error[:_ERROR_CHARS]
    if found := _compiled(_RESETS_AT_MOMENT).search(text):
        return epoch(found[1])
    if found := _compiled(_RESETS_AFTER).search(text):
        parts = _compiled(_AMOUNT_OF_TIME).findall(found[1].lower())
        return at + sum(int(amount) * _SECONDS[unit] for amount, unit in parts)
    if (found := _compiled(_RESETS_AT_HOUR).search(text)) and (zone := zone_named(found[4])):
        then = datetime.fromtimestamp(at, zone)
        hour = int(found[1]) % 12 + (12 if found[3].lower() == "p" else 0)
        reset = then.replace(hour=hour, minute=int(found[2] or 0), second=0, microsecond=0)
        return (reset if reset > then else reset + timedelta(days=1)).timestamp()
    return None


# Why a run was cancelled, and whether two errors are one

_AUTOMATIC = r"(?i)time(d.?)?out|time limit|budget|stale|orphan|watchdog|exceed"
_NUMBERS_AND_IDS = r"(?i)\b[0-9a-f]{8,}\b|(?<![a-z\d])(?![45]\d\d\b)\d+(?:\.\d+)?"


def sounds_automatic(reason: str) -> bool:
    """Whether the reason given for a cancel names a limit or a watchdog, so that no person asked for it."""
    return bool(reason) and _compiled(_AUTOMATIC).search(_compiled(_PATH).sub("", reason)) is not None


def signature(error: str) -> str:
    """What stays the same when one error recurs: numbers and ids go, HTTP statuses stay."""
    return flat(_compiled(_NUMBERS_AND_IDS).sub("N", error[:_ERROR_CHARS]), 80)


# Tool calls and their results. These take JSON as it was written, undecoded, because they run on whole backlogs.

# Errors are short, and a pattern is slow on long text.
SHORT_RESULT = 1000
_ENDS_OF_A_LONG_RESULT = 400
# Past these lengths a quicker way is used, which ignores digits but no ids or units.
_LONG_SUCCESS = 2000
_LONG_FAILURE = 8000
_COLOUR = rb"\\+u001b\[[0-9;]*m"
_FILE_NAME = rb"(?<![\w.-])[\w.-]*+/[\w./-]+|\b[\w-]++\.[a-z]{1,4}\b"
# Text that holds none of these is no error, and looking for them is far quicker than a pattern. A colour may hide one.
_HINTS_OF_ERROR = (  # noqa: SIM905 - easier to read as words
    "err|fail|fatal|denied|refused|exception|can't|not|unable|unavailable|no s|too many|timed out|killed|read-only"
    "|exit|fault|traceback|panic|abort|\\u001b"
).split("|")
_NO_ERRORS = rb"\b(?:0|no|without) (?:\w+ )?(?:errors?|fail\w*)|\b(?:errors?|fail\w*)[:= ]+(?:0|none|null|false)\b"
_SURE_ERROR = (
    rb"exit(?:ed with)? code:? [1-9]|\b[1-9]\d* (?:\w+ )?(?:failed|failing|failures?|errors?)\b|\berr[_!]"
    rb"|segmentation fault|core dumped|traceback \(most|panicked at|\berror(?:\[\w+\]| \w+\d)?:"
)
_LIKELY_ERROR = (
    rb"error\b|exception\b|\b(?:fail(?:s|ed|ure)?|fatal|denied|refused|cannot|can't|could not|unable|unavailable"
    rb"|not found|no such|no space|too many|timed out|killed|aborted|read-only|not permitted)\b"
)
_SYSTEM_ERROR = rb"E(?<!\wE)[A-Z]{4,14}\b"

# Numbers that show how far the work has come. They are news in any result.
_PROGRESS = (
    rb"(?<![a-z] )\b\d+ (?:passed|failed|passing|failing)\b|\b\d+ (?:error|failure|problem|warning|issue|test)s?\b"
    rb"|\b(?:failures|errors|failed|passed|fail|pass)[:= ]+\d{1,3}\b|\b\d+(?:\.\d+)?%|\b\d+(?:/| of )\d+\b"
)
_GENERATED_NAME = rb"(?<![a-z0-9])id[\\\":= ]+[\w-]+|/tmp/[\w.-]+"
# Noise begins nowhere else, and this is several times quicker to try at each byte than all its kinds.
_NEAR_A_DIGIT = rb'(?<![a-z])(?=[\w/])(?=[a-z_]{0,40}+[\\":= ]{0,8}+\d|id|/tmp)'
# In a failure every other word with a digit in it is noise, whatever it stands for.
_NOISE_IN_A_FAILURE = rb"%b(?:(%b)|%b|\b[a-z_]*+\d\w*)" % (_NEAR_A_DIGIT, _PROGRESS, _GENERATED_NAME)
# A small number in any other result may well be the news. Times, ids, sizes and large bare numbers are not.
_TIME = rb"\d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.,]*|\b\d\d?:\d\d:\d\d[\d.,]*|(?<= )\d\d:\d\d\b"
_MEASURE = rb"\b\d++(?:[hm]\d++)*(?:\.\d+)? ?(?:[mun]?s|secs?|(?:milli)?seconds?|mins?|minutes?|[kmgt]i?b?|b|bytes)\b"
_HEX_ID = rb"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-f]+|(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,})\b"
_LABELLED = rb'\b(?:time|took|elapsed|duration\w*|pid|port|seed)[\\":= ]+[\d.][\w:.-]*'
_LARGE_AND_BARE = rb"(?<![#.])\b\d{4,}\b(?! (?:[a-z]{3,}s|left|remaining|done)\b)"
_KINDS_OF_NOISE = b"|".join([_GENERATED_NAME, _TIME, _MEASURE, _HEX_ID, _LABELLED, _LARGE_AND_BARE])
_NOISE = rb"%b(?:(%b)|%b)" % (_NEAR_A_DIGIT, _PROGRESS, _KINDS_OF_NOISE)
# What agents write around the output of a command that failed without a word.
_ONLY_AN_EXIT_CODE = rb"(?:[^a-z]|type|text|input|command|process|script failed|exited|exit|with|code|no|output)*+"
_BETWEEN_STATEMENTS = rb"&&|;|\\n"
_PRINTS_TEXT = (
    rb"(?:^|[\"'(]) ?(?:sudo )?(?:z?cat|head|tail|[efz]?grep|rg|ag|sed|awk|jq|nl|sort|diff|find|fd|ls|journalctl|dmesg"
    rb"|git (?:-\S+ )*(?:log|diff|show|grep|blame)|[\w -]{1,40} (?:logs|--log[\w-]*)) "
)
_SLEEP = rb"(?:\b|\\n)sleep +(?:[2-9]|\d\d|\d[mh])"


def reads_as_error(result: bytes) -> bool:
    """For a result that has no error flag to be trusted. A long one may hold any word, so it needs a sure sign."""
    is_short = len(result) <= SHORT_RESULT
    part = result if is_short else result[:_ENDS_OF_A_LONG_RESULT] + result[-_ENDS_OF_A_LONG_RESULT:]
    if _has_hint_of_error(part):
        text = _plain(part)
        text = _compiled(_NO_ERRORS).sub(b"", _compiled(_FILE_NAME).sub(b"", text))
        if _compiled(_SURE_ERROR).search(text) or (is_short and _compiled(_LIKELY_ERROR).search(text)):
            return True
    return is_short and not _SYSTEM_CODES.isdisjoint(map(bytes.decode, _compiled(_SYSTEM_ERROR).findall(result)))


def _has_hint_of_error(result: bytes) -> bool:
    """`in` is several times quicker on text than on bytes, where it first tries the word as a number."""
    text = result.lower().decode("latin-1")
    for hint in _HINTS_OF_ERROR:  # noqa: SIM110 - `any` takes twice as long
        if hint in text:
            return True
    return False


def result_digest(result: bytes) -> int:
    """Equal for results that say the same, in any order of lines."""
    return _digest(_plain(result), _NOISE, _LONG_SUCCESS)


def failure_digest(result: bytes) -> int:
    """Equal for failures that differ only in numbers and ids, but for counts of failures. 0 if it says nothing."""
    text = _plain(result)
    if len(text) <= SHORT_RESULT and _compiled(_ONLY_AN_EXIT_CODE).fullmatch(text):
        return 0
    return _digest(text, _NOISE_IN_A_FAILURE, _LONG_FAILURE)


def error_digest(result: bytes) -> int:
    """Equal for one short error that different calls have met, whichever file it names. 0 for a long one."""
    if len(result) > SHORT_RESULT:
        return 0
    return _digest(_compiled(_FILE_NAME).sub(b"", _plain(result)), _NOISE, _LONG_SUCCESS)


def _plain(result: bytes) -> bytes:
    """In lower case and with no colours. A double quote stands for the end of a line, as it does for that of a text."""
    text = result.lower().replace(b"\\n", b'"').replace(b"\n", b'"').replace(b"\\t", b" ")
    return _compiled(_COLOUR).sub(b"", text) if text.find(b"\\u001b") >= 0 else text


def _digest(text: bytes, noise: bytes, long: int) -> int:
    """`noise` matches what to leave out, and its one group what to keep all the same."""
    if len(text) > long:
        # A long result has its totals in its first or last lines. All other digits are left out.
        ends = text[:SHORT_RESULT].rpartition(b'"')[0] + b'"' + text[-SHORT_RESULT:].partition(b'"')[2]
        steady = b'"'.join(_compiled(_NEAR_A_DIGIT + b"(?:%b)" % _PROGRESS).findall(ends)) + b'"'
        steady += text.translate(None, b"0123456789")
    else:
        steady = b"".join(filter(None, _compiled(noise).split(text)))
    # Columns shift with the width of a number, so spaces go too.
    lines = steady.translate(None, b" \\").split(b'"')
    return crc32(b'"'.join(sorted(filter(None, lines))))


def sleeps(command: bytes) -> bool:
    """Whether a shell command waits on purpose, for two seconds or more."""
    return command.find(b"sleep") >= 0 and _compiled(_SLEEP).search(command) is not None


def hides_exit_code(command: bytes) -> bool:
    """A pipeline exits as its last command does, so `make 2>&1 | tail` succeeds whatever make did.

    One that begins by printing files or logs shows errors that are not its own.
    """
    if command.find(b"|") < 0:
        return False
    statements = _compiled(_BETWEEN_STATEMENTS).split(command[:_START_OF_A_COMMAND])
    first_stages = [statement.partition(b"|")[0] for statement in statements if b"|" in statement]
    return not first_stages or not all(map(_compiled(_PRINTS_TEXT).search, first_stages))


# The last answer of a job

_END_OF_AN_ANSWER = 600
_MARKUP = r"^[\W\d_]*|[*_`#]"
_CALL_AS_TEXT = (
    r"(?:</(?:\w+:)?(?:invoke|function_calls?|function|tool_calls?|tool_use|tool_code|parameter)>"
    r"|<\|[\w▁]*call[\w▁]*\|>)$"
)
_CALL_AS_JSON = (
    r'(?:^|\n|\[TOOL_CALLS\]) *+\[?\{\s*(?:"type":\s*"\w+",\s*)?"(?:name|tool|tool_name|function)":\s*"[\w.-]+",'
    r'\s*"(?:arguments|parameters|input|args)":\s*["{]'
)
_LIST_ITEM = r"\s*(?:[-*•]|\d+[.)]) "
_BETWEEN_SENTENCES = r"(?<=[.!?])\s+|(?<=。)(?=.)"
_BETWEEN_CLAUSES = r"; |\s[\u2013\u2014-]\s"
# These are for the last sentence, in lower case.
_LEAD_IN = r"(?:(?:now|next|first|then|so|ok(?:ay)?|good|great|alright|meanwhile)\b[,!]? )*"
# With one of these, "running the tests" is the subject of a statement.
_VERBS = r"(?:is|are|was|were|will|would|should|can|does|did|\w+ed|pass(?:es)?|(?:work|show|give|take|confirm|return)s)"
_MORE_WORK = (
    _LEAD_IN + r"(?:(?:let me|let's|let us|i'll|i will|i'm going to|i am going to|i'm about to|i need to|we'll)"
    r" (?!know|not|never|stop|leave|keep|be\b|note|flag|skip|remember|call (?:it|this))"
    r"|(?:i'm |i am )?(?:now |still )?(?:proceeding|moving (?:on|to)|continuing(?: with| to the|\W*$)"
    r"|waiting (?:for|on))(?!\w))"
    r"|(?:now|next),? (?!(?:every|no|some|any)thing)\w+ing\b|next(?: step| up)?(?: is)?:|time to \w"
    r"|now (?:for|on ?to|to|add|create|run|write|fix|implement|verify|check) "
    r"|(?:activating|invoking|launching|starting|running|writing|checking) (?:the |an? |test |/)"
    r"(?!.*\b" + _VERBS + r"\b)"
    r"|(?:jetzt|nun|als nächstes) (?:\w+ )?ich\b|ich werde\b|lass mich (?!wissen)"
    r"|(?:maintenant,? )?je vais\b|(?:ahora,? )?voy a\b|(?:agora,? )?(?:eu )?vou\b|(?:ora|adesso) (?:procedo|passo)\b"
    r"|(?:теперь|сейчас|далее) я\b|(?:现在|接下来|下面)?,?(?:让我(?!知道)|我将|我来)"
    r"|(?:次に|これから|続いて).*ます。?$"
)
# It offers, or waits for the reader: the job itself is over.
_UP_TO_THE_READER = r"\b(?:you|your|if|once|unless|whenever|tomorrow|next (?:time|run)|instructions?)\b|\?"
_GIVES_UP = (
    r"\bi(?:'m| am| was)? (?:unable to|not able to|wasn't able to|could not|couldn't|cannot|can't)"
    r" (?:complete|finish|proceed|continue|do (?:this|that|the))\b"
)
_WORK_LEFT = r"(?m)^(?:#+ |\*\*)(?:\W+ )?remaining (?:work|tasks|steps)\b(?!.*\bnone\b)"
_CLAIMS_CHANGE = (
    r"(?:\bi(?:'ve| have)?|\b(?:has|have) been|^\W*) ?(?:successfully )?(?:saved|written|wrote|created|committed)\b"
    r"[^\n]{0,80}?[\w-]+\.[a-z]{2,4}\b"
)


def closing_of(answer: str) -> Closing:
    """What the wording of a last answer suggests. Punctuation and markup hold in any language, and phrases in a few."""
    text = _with_plain_marks(answer[-_END_OF_AN_ANSWER:]).rstrip().removesuffix("```").rstrip()
    if _compiled(_CALL_AS_TEXT).search(text) or (text.endswith(("}", "]")) and _compiled(_CALL_AS_JSON).search(answer)):
        return Closing.CALL_AS_TEXT
    text = text.lower()
    if _announces_more(text.rpartition("\n")[2]) or _compiled(_WORK_LEFT).search(text):
        return Closing.MORE_WORK
    start = _with_plain_marks(answer[:_END_OF_AN_ANSWER]).lower()
    if _compiled(_GIVES_UP).search(start.partition("\n")[0]):
        return Closing.GIVES_UP
    return Closing.CLAIMS_CHANGE if _compiled(_CLAIMS_CHANGE).search(start) else Closing.PLAIN


def _with_plain_marks(text: str) -> str:
    """Wide punctuation and typographic apostrophes become their ASCII forms."""
    return unicodedata.normalize("NFKC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _announces_more(last_line: str) -> bool:
    # An item of a list is part of a summary, or advice for the reader.
    if _compiled(_LIST_ITEM).match(last_line):
        return False
    line = _compiled(_MARKUP).sub("", last_line).rstrip()
    if line.endswith(":"):
        return True
    sentence = _compiled(_BETWEEN_SENTENCES).split(line)[-1]
    if _compiled(_UP_TO_THE_READER).search(sentence):
        return False
    return any(map(_compiled(_MORE_WORK).match, _compiled(_BETWEEN_CLAUSES).split(sentence)))


# What a shell command does

_START_OF_A_COMMAND = 1000
_REDIRECTION = rb"(?<![-=<>\d&])>>?(?![>=&]) ?(?:\\*\")?(?!/dev/|/tmp/)[\w./~$]"
_WRITING_PROGRAM = (
    rb"(?:[\"';&|(]|\\n) ?(?:tee|touch|mv|cp|rm|sed -i|git (?:-C \S+ )?(?:commit|push|apply|merge|tag)"
    rb"|gh (?:pr|issue|release) (?:create|comment|review|edit|merge|close))(?![\w-])"
)
# It may be the whole text, or a value in JSON.
_PROBE = rb"""(?:^|(?:command|cmd)[\\"']*: ?[\\"']+)(?:ls|[ef]?grep|rg|pgrep|test|\[|cat|find|stat|jq) (?!.*(?:&&|;))"""


def only_probes(command: bytes) -> bool:
    """Whether it is one command whose exit status only says if it found something."""
    return _compiled(_PROBE).search(command, 0, 200) is not None


def changes_files(command: bytes) -> bool:
    """Whether a shell command plainly writes a file, commits or publishes. Any other may still do so."""
    start = command[:_START_OF_A_COMMAND]
    return bool(_compiled(_WRITING_PROGRAM).search(start) or (b">" in start and _compiled(_REDIRECTION).search(start)))
