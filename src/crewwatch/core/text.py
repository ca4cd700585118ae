"""Making text from runs safe to store, publish and print."""

import re
import shlex
import signal
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

# Controls, line separators and direction overrides.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAME = re.compile(r"[\w@][\w.:/@+\[\]-]{0,99}", re.ASCII)
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def saved_text(data: bytes, errors: str = "strict") -> str:
    """Text as editors save it: UTF-8 with or without a BOM, or UTF-16 with one."""
    return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", errors)


def printable(text: str) -> str:
    """The text with nothing that a terminal would act on. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", encodable(text).replace("\r\n", "\n")))


def encodable(name: str) -> str:
    """A file's name as text that can be stored and sent. A byte that is not UTF-8 shows as, for example, `\\xe9`."""
    return _SURROGATE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", name)


def flat(text: str, limit: int = 200) -> str:
    """One printable line of at most `limit` characters and an ellipsis."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[:limit] + "…"


def label(value: object, limit: int = 128) -> str:
    """A name from a run file; empty if it is not text."""
    if not isinstance(value, str):
        return ""
    return value if len(value) <= limit and value.isprintable() else flat(value[: 4 * limit], limit)


def plain_name(name: str, otherwise: str) -> str:
    """A name that a model or provider chose, such as a tool's, if it is shaped like one. Anything else may be prose."""
    return name if _NAME.fullmatch(name) else otherwise


def signal_of(code: int | None) -> str:
    """The signal that a shell-style exit code stands for, if any."""
    if code is None or code - 128 not in set(signal.Signals):
        return ""
    return signal.Signals(code - 128).name


def exit_meaning(code: int | None, signal_name: str = "") -> str:
    """How a process ended, in words; empty for a clean or unknown end."""
    name = signal_name or signal_of(code)
    if name:
        reason = {"SIGKILL": "a kill or the OOM killer", "SIGTERM": "asked to stop"}.get(name)
        return f"{name}, {reason}" if reason else name
    if not code:
        return ""
    reason = {1: "an error", 124: "timed out", 126: "not executable", 127: "command not found"}.get(code)
    return f"exit {code}, {reason}" if reason else f"exit {code}"


def session_argument(run: str) -> str:
    """For a command that a person will paste into a shell."""
    return shlex.quote(session_of(run))


def session_of(run: str) -> str:
    """The agent's own id for a run. Where that is not unique, the run's name has a mark after an `@`."""
    return re.sub(r"@[0-9a-f]{8}$", "", run)
