"""Parsers for single settings. Each raises ValueError, saying what to write instead."""

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit, urlunsplit

from crewwatch.core.days import clock_time
from crewwatch.core.jobs.schedules import next_after
from crewwatch.core.model.facts import Schedule
from crewwatch.core.units import parse_duration, parse_number, parse_size
from crewwatch.sources.registry import FRAMEWORKS
from crewwatch.system import fs

_BROKER_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_LONGEST_EVERY = 366 * 86400
_LONGEST_SCHEDULE = 500
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Broker(NamedTuple):
    host: str
    port: int
    tls: bool
    username: str | None
    password: str | None
    websocket_path: str | None = None

    def __repr__(self) -> str:
        """Without the login, so that it is safe to log."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        scheme = "mqtt" if self.websocket_path is None else "ws"
        if self.tls:
            scheme += "s"
        # A query may hold a token.
        path = (self.websocket_path or "").partition("?")[0]
        return f"{scheme}://{host}:{self.port}{path}"


class Address(NamedTuple):
    host: str
    port: int


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError("write text in quotes, not empty")
    return value.strip()


def flag(value: object) -> bool:
    truth = value if isinstance(value, bool) else _TRUTH.get(str(value).lower())
    if truth is None:
        raise ValueError("write true or false")
    return truth


def path(value: object) -> str:
    """A path with `~` and `$VARIABLES` expanded. The loader makes it absolute."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("write a path in quotes, not empty")
    expanded = os.path.expanduser(os.path.expandvars(value.lstrip(" ")))
    # A name may hold any character, but a space at its end is usually a typo.
    is_meant = expanded.endswith(" ") and fs.lexists(fs.realpath(expanded))
    return expanded if is_meant else expanded.rstrip(" ")


def texts(value: object) -> tuple[str, ...]:
    """A list, or the words of one string, as an environment variable gives it."""
    if isinstance(value, str):
        value = value.split()
    if not isinstance(value, list):
        raise ValueError('write a list such as ["one", "two"]')
    return tuple(map(text, value))


def command(value: object) -> tuple[str, ...]:
    """A program and its arguments. One string is a program with none, since no shell splits it."""
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError('write a list such as ["/usr/local/bin/on-alert", "--quiet"]')
    return (path(words[0]), *words[1:]) if words else ()


def paths(value: object) -> tuple[str, ...]:
    """A list, or one string with colons between the paths."""
    if isinstance(value, str):
        value = value.split(":")
    if not isinstance(value, list):
        raise ValueError('write a list such as ["one", "two"]')
    return tuple(map(path, value))


def sources(value: object) -> tuple[str, ...]:
    names = texts(value.replace(",", " ") if isinstance(value, str) else value)
    if not names or not FRAMEWORKS.keys() >= set(names):
        raise ValueError(f"list some of {', '.join(FRAMEWORKS)}")
    return names


def source(value: object) -> str:
    if not isinstance(value, str) or value not in FRAMEWORKS:
        raise ValueError(f"write one of {', '.join(FRAMEWORKS)}, in quotes")
    return value


def unit(value: object) -> str:
    """A systemd service, or a pattern. A timer stands for the service of the same name."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w:.@\\*?-]{1,255}", value, re.ASCII):
        raise ValueError('write the name of a systemd service, such as "nightly.service"')
    name = value.removesuffix(".timer")
    return name if name.endswith(".service") else f"{name}.service"


def every(value: object) -> Schedule:
    """A bare number would be seconds, which is seldom meant."""
    if (
        not isinstance(value, str)
        or not value.strip()[-1:].isalpha()
        or not 1 <= parse_duration(value) <= _LONGEST_EVERY
    ):
        raise ValueError('write a duration from "1s" to "366d", such as "24h"')
    return Schedule(every=parse_duration(value))


def cron(value: object) -> Schedule:
    return _checked(Schedule(cron=_words(value)), 'write a cron line such as "0 3 * * *"')


def on_calendar(value: object) -> Schedule:
    """One calendar, or a list as with several `OnCalendar=` lines."""
    lines = [_words(line) for line in value] if isinstance(value, list) else [_words(value)]
    advice = 'write a systemd calendar such as "Mon..Fri 03:00"'
    return _checked(Schedule(on_calendar="\n".join(lines) if all(lines) else ""), advice)


def _words(value: object) -> str:
    return " ".join(value.split()) if isinstance(value, str) and len(value) <= _LONGEST_SCHEDULE else ""


def _checked(schedule: Schedule, advice: str) -> Schedule:
    if not (schedule.cron or schedule.on_calendar):
        raise ValueError(advice)
    try:
        first = next_after(schedule, time.time())
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None
    if first is None:
        raise ValueError(f"it is never due; {advice}")
    return schedule


def time_of_day(value: object) -> Schedule:
    """As text, or as TOML's own kind of time."""
    clock = clock_time(str(value))
    return Schedule(cron=f"{clock.minute} {clock.hour} * * *")


def file_pattern(value: object) -> str:
    """Unlike a `path`, it stays relative."""
    if not isinstance(value, str) or not value.strip("/ ") or not value.isprintable():
        raise ValueError('write the name of a file, or a pattern such as "reports/*.md"')
    pattern = os.path.expanduser(value.strip())
    return f"{pattern}**" if pattern.endswith("/") else pattern


def dollars(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e6:
        raise ValueError("write dollars per million tokens as a number, such as 3.75")
    return float(value)


def at_least(parse: Callable[[object], float], least: float, words: str) -> Callable[[object], float]:
    def check(value: object) -> float:
        if (number := parse(value)) < least:
            raise ValueError(f"write at least {words}")
        return number

    return check


interval = at_least(parse_duration, 0.05, '"50ms"')
seconds = at_least(parse_duration, 1, '"1s"')
megabytes = at_least(parse_size, 1e6, '"1MB"')


def count(value: object) -> int:
    return int(at_least(parse_number, 1, "1")(value))


def topic(value: object) -> str:
    if re.search(r"[+#]|^\$|^/|/$|//", text(value)):
        raise ValueError('write topic levels such as "crewwatch" or "site/agents", without + or #')
    return text(value)


def host_name(value: object) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", text(value), re.ASCII):
        raise ValueError("use only letters, digits, dots, dashes and underscores")
    return text(value)


def broker(value: object) -> Broker:
    try:
        url = urlsplit(text(value))
        websocket_path = None
        if url.scheme in {"ws", "wss"}:
            websocket_path = urlunsplit(("", "", url.path or "/mqtt", url.query, ""))
        path_is_valid = websocket_path is not None or url.path in {"", "/"}
        if url.scheme in _BROKER_PORTS and url.hostname and path_is_valid and url.port != 0:
            return Broker(
                host=url.hostname,
                port=url.port or _BROKER_PORTS[url.scheme],
                tls=url.scheme in {"mqtts", "wss"},
                username=unquote(url.username) if url.username else None,
                password=unquote(url.password) if url.password else None,
                websocket_path=websocket_path,
            )
    except ValueError:
        pass
    raise ValueError(
        'write a URL such as "mqtt://localhost:1883", "mqtts://broker.example:8883" or "wss://broker.example/mqtt"'
    )


def http_url(value: object) -> str:
    try:
        url = urlsplit(text(value))
        if url.scheme in {"http", "https"} and url.hostname and url.port != 0 and " " not in url.geturl():
            return url.geturl()
    except ValueError:
        pass
    raise ValueError('write a URL such as "http://localhost:9093"')


def base_url(value: object) -> str:
    """A URL that paths are added to."""
    return http_url(value).rstrip("/")


def base_urls(value: object) -> tuple[str, ...]:
    return tuple(map(base_url, texts(value)))


def address(value: object) -> Address:
    host, _, port = text(value).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError('write an address and a port, such as "127.0.0.1:9464"')
    return Address(host.strip("[]"), int(port))
