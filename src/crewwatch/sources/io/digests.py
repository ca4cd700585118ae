"""What the loop rules need to know of a tool call and its result, without keeping either.

Everything here takes JSON as it was written, undecoded, because it runs for every call in a backlog.
"""

import re
from collections.abc import Sequence
from zlib import crc32

# What differs between two runs of one command that did the same: durations, times and generated ids.
# A pattern is quick only if it begins with a fixed text or a digit, and minds case. So there are several, for text
# in lower case, and each says what may come before it by looking behind.
_IDS_AND_PATHS = (re.compile(rb'id(?<![a-z0-9]id)[\\":= ]+[\w-]+'), re.compile(rb"/tmp/[\w.-]+"))
_HEX = re.compile(
    rb"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{10,}|(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,})\b",
)
_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_TIMES = re.compile(
    rb"""
    [0-9](?:
        \d{3}-\d\d-\d\d[t\ ]\d\d:\d\d[\d:.,]* | \d?:\d\d:\d\d[\d.,]*
      | \d*+(?:[hm]\d++)*(?:\.\d+)?\ ?(?:[mun]?s|secs?|seconds?|milliseconds?|m|mins?|minutes?)\b
      | (?<=\b0)x[0-9a-f]+
    )
    """,
    re.VERBOSE,
)
_LABELS = (b"time", b"took", b"elapsed", b"duration", b"pid", b"seed")
_LABELLED = re.compile(rb'\b(?:time|took|elapsed|duration\w*|pid|seed)[\\":= ]+[\d.][\w:.-]*')
_FILE_NAME = re.compile(rb"(?<![\w.-])[\w.-]*+/[\w./-]+|\b[\w-]++\.[a-z]{1,4}\b")
_ERROR_WORDS = (
    b"error|fail|fatal|denied|refused|exception|cannot|can't|could not|unable|unavailable|not found|no such"
    b"|no space|too many|timed out|killed|read-only|not permitted"
).split(b"|")
_BAD_EXIT = re.compile(rb"exit(?:ed with)? code [1-9]")
_ERROR_CODE = re.compile(rb"E(?<!\wE)[A-Z]{4,}\b")
_SLEEP = re.compile(rb"(?:\b|\\n)sleep +(?:[2-9]|\d\d|\d[mh])")
_ESCAPED_NEWLINE = b"\\n"
# Errors are short, and a pattern is slow on long text.
_SHORT = 1000
_END_LINES = 5


def result_digest(result: bytes, *, is_error: bool | None = None) -> int:
    """Equal for results that say the same. `is_error` is the answer of `reads_as_error`, if the caller has it."""
    if len(result) > _SHORT:
        # A long result has its totals in its first or last lines. In between, numbers are left out.
        first = result[:_SHORT].split(_ESCAPED_NEWLINE, _END_LINES)[:-1]
        last = result[-_SHORT:].rsplit(_ESCAPED_NEWLINE, _END_LINES)[1:]
        return crc32(_steady(b" ".join(first + last)), crc32(result.translate(None, b"0123456789")))
    steady = _steady(result)
    if is_error is None:
        is_error = reads_as_error(result)
    if is_error:
        # One error is the same error, whichever file it names.
        steady = _FILE_NAME.sub(b"", steady)
    return crc32(steady)


def _steady(text: bytes) -> bytes:
    """In lower case, and without what differs from one run to the next."""
    text = text.lower()
    for pattern in _IDS_AND_PATHS:
        text = pattern.sub(b"", text)
    # The slow patterns are tried only where they could match.
    if _holds_any(text, _LABELS):
        text = _LABELLED.sub(b"", text)
    if b"000000" in text.translate(_HEX_AS_ZERO):
        text = _HEX.sub(b"", text)
    return _TIMES.sub(b"", text)


def reads_as_error(result: bytes) -> bool:
    """For formats that do not say whether a call failed."""
    if len(result) > _SHORT:
        return False
    text = result.lower()
    return _holds_any(text, _ERROR_WORDS) or bool(_BAD_EXIT.search(text) or _ERROR_CODE.search(result))


def _holds_any(text: bytes, words: Sequence[bytes]) -> bool:
    """`find` is quicker than `in`, which first tries the word as a number."""
    return max(map(text.find, words)) >= 0


def sleeps(command: bytes) -> bool:
    """Whether a shell command waits on purpose, for two seconds or more."""
    return b"sleep" in command and _SLEEP.search(command) is not None
