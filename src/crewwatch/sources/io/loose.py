"""Values from JSON that may hold anything. What is not of the expected type is unknown."""

import re
from typing import Any

import msgspec

from crewwatch.sources.io.files import ANY_JSON, decode

# The default for a field that is left undecoded.
NULL = msgspec.Raw(b"null")
_BLANK = re.compile(rb'null|"(?: |\\[nrt])*+"')
_NUMBERS = (int, float)
_NUMERAL = re.compile(r"-?[0-9]{1,16}(\.[0-9]{1,20})?")


def is_blank(text: msgspec.Raw) -> bool:
    """For a value that has not been decoded."""
    return _BLANK.fullmatch(text) is not None


def table(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def parsed(text: object) -> dict[str, Any]:
    """The object that some JSON text holds. Empty for anything else."""
    if isinstance(text, str):
        text = text.encode(errors="replace")
    return table(decode(ANY_JSON, text)) if isinstance(text, bytes) else {}


def items(value: Any) -> list[Any]:
    return value if type(value) is list else []


def _number(value: Any) -> float | None:
    """Tools that rewrite JSON may quote its numbers."""
    if type(value) is str and _NUMERAL.fullmatch(value):
        return float(value)
    return value if type(value) in _NUMBERS else None


def whole(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and abs(number) < 2**53 and number % 1 == 0 else None


def pid(value: Any) -> int | None:
    number = whole(value)
    return number if number and 0 < number <= 2**22 else None


def amount(value: Any) -> float:
    """A count or a price; zero where it is missing, redacted or absurd."""
    number = value if type(value) in _NUMBERS else _number(value) or 0
    return number if 0 < number < 1e13 else 0
