"""Values from JSON that may hold anything. What is not of the expected type is unknown."""

from typing import Any

_NUMBERS = (int, float)


def table(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def items(value: Any) -> list[Any]:
    return value if type(value) is list else []


def whole(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 2**53 else None


def pid(value: Any) -> int | None:
    return value if type(value) is int and 1 < value <= 2**22 else None


def amount(value: Any) -> float:
    """A count or a price; zero where it is missing, redacted or absurd."""
    return value if type(value) in _NUMBERS and 0 < value < 1e13 else 0
