"""Durations, sizes and times, as people write and read them."""

import math
import re
from datetime import UTC, datetime

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*")
_from_iso = datetime.fromisoformat  # looked up once, since every record has a time
_SIZE = re.compile(r"(?P<amount>\d+(?:\.\d+)?)\s*(?P<unit>[a-z]+)")


def parse_number(value: object) -> float:
    """A finite number that is not negative. Raises ValueError, saying what to write."""
    try:
        number = float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise ValueError("write a number, zero or more")
    return number


def parse_duration(value: object) -> float:
    """Seconds in `90s`, `5m` or `1h30m`. A bare number is seconds."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if text and not _DURATION_PART.sub("", text):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))
    try:
        return parse_number(value)
    except ValueError:
        raise ValueError('write a duration such as "90s", "5m" or "2h"') from None


def parse_size(value: object) -> float:
    """Bytes in `500MB` or `2GiB`. A bare number is bytes."""
    match = _SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match and match["unit"] in _BYTES:
        return float(match["amount"]) * _BYTES[match["unit"]]
    try:
        return parse_number(value)
    except ValueError:
        raise ValueError('write a size such as "500MB" or "2GiB"') from None


def duration(seconds: float) -> str:
    """At most two units: `2.5s`, `45s`, `3m`, `1h20m`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = int(seconds)
    for big, small in (("d", "h"), ("h", "m"), ("m", "s")):
        count, rest = divmod(whole, int(_SECONDS[big]))
        if count:
            part = rest // int(_SECONDS[small])
            return f"{count}{big}{part}{small}" if part else f"{count}{big}"
    return f"{whole}s"


def size(count: float) -> str:
    """Decimal units: `613MB`, `4.2GB`."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= factor:
            scaled = count / factor
            return f"{round(scaled, 1 if abs(scaled) < 100 else 0):g}{unit}"
    return f"{count:.0f}B"


def compact(count: float) -> str:
    """A count in a narrow column: `980`, `53k`, `7.3M`."""
    return size(count).removesuffix("B")


def at_least(figure: str, *, is_lower_bound: bool) -> str:
    return f"≥{figure}" if is_lower_bound else figure


def money(dollars: float | None) -> str:
    """Dollars, or `unknown`: a cost that was not reported is not free."""
    if dollars is None:
        return "unknown"
    return f"${dollars:,.2f}" if dollars >= 1 else f"${dollars:.4f}"


def plural(count: float, noun: str) -> str:
    """`1 task`, `2 tasks`, `2 processes`, `2 replies`."""
    if count == 1:
        return f"1 {noun}"
    if noun.endswith("s"):
        many = f"{noun}es"
    elif noun.endswith("y"):
        many = f"{noun[:-1]}ies"
    else:
        many = f"{noun}s"
    return f"{count:,.0f} {many}"


def iso(epoch: float) -> str:
    """UTC with milliseconds."""
    return datetime.fromtimestamp(epoch, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch(value: object) -> float | None:
    """Seconds since 1970 from ISO text (UTC unless it says) or epoch milliseconds; None if implausible."""
    try:
        if type(value) is str:
            moment = _from_iso(value)
            seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        elif isinstance(value, int | float):
            seconds = value / 1000
        else:
            return None
    except (ValueError, OverflowError):
        return None
    return seconds if 1e8 < seconds < 1e10 else None
