"""What crewwatch needs of Apprise: one target at a time, its limits, its priorities and why it refused."""

import contextlib
import hashlib
import json
import logging
import os
import re
import ssl
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import apprise
import certifi
from apprise.conversion import convert_between
from apprise.plugins import url_to_dict

from crewwatch.core.alerting.messages import Message
from crewwatch.core.errors import UsageError
from crewwatch.core.text import flat
from crewwatch.delivery.outputs.http import network_fault
from crewwatch.delivery.outputs.notify.incidents import incident_update
from crewwatch.delivery.outputs.notify.text import Grade, Notification, compose
from crewwatch.system.memory_file import memory_file

# ntfy takes 4,096 bytes, though Apprise declares more. No phone shows more than this, so it holds for all.
_MAX_BYTES = 4000
# Some services have no title, and Apprise then puts it above the body with a little markup.
_TITLE_MARKUP_CHARS = 20
_TYPES: dict[Grade, str] = {"high": "failure", "medium": "warning", "low": "info", "resolved": "success"}
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class _Priorities(NamedTuple):
    high: int | str
    medium: int | str
    low: int | str  # also for a resolved alert


# By Apprise's class. None is an emergency level, which would repeat until it is confirmed.
PRIORITIES = {
    "NotifyNtfy": _Priorities("high", "default", "low"),
    "NotifyGotify": _Priorities(8, 5, 3),
    "NotifyPushover": _Priorities(1, 0, -1),
    "NotifyProwl": _Priorities(1, 0, -1),
    "NotifyJoin": _Priorities(1, 0, -1),
    "NotifyPushSafer": _Priorities(1, 0, -1),
    "NotifyOpsgenie": _Priorities(2, 3, 5),
    "NotifyJira": _Priorities(2, 3, 5),
}


class NotifyFailure(NamedTuple):
    status: int | None  # of HTTP, where Apprise tells it
    network_fault: str | None


class Target:
    """One topic, channel, phone number or address."""

    def __init__(self, name: str, description: str, service: Any, options: dict[str, str]) -> None:
        self.name = name
        self.description = description
        self._service = service
        self._priorities = None if "priority" in options else PRIORITIES.get(type(service).__name__)
        self._update_incident = incident_update(service, options)
        self.keeps_incidents = self._update_incident is not None

    def fits(self, notification: Notification) -> bool:
        service = self._service
        text = f"{notification.title}\n{notification.body}"
        if len(json.dumps(text)) > _MAX_BYTES:
            return False
        shares_room = service.title_maxlen <= 0 or service.overflow_amalgamate_title
        room = service.body_maxlen
        if shares_room:
            room -= _TITLE_MARKUP_CHARS
        else:
            text = notification.body
        plain = apprise.NotifyFormat.TEXT
        as_sent = convert_between(plain, service.resolve_format(plain), text)  # type: ignore[no-untyped-call]
        # Services count an emoji as two characters.
        return len(as_sent.encode("utf-16-le")) // 2 <= int(room)

    def send(self, messages: Sequence[Message]) -> NotifyFailure | None:
        """Blocks. Returns None if the service accepted them. One that keeps incidents takes one at a time."""
        send_text = partial(self._send_text, compose(messages, self.fits))
        listener = _FailureListener()
        apprise.logger.addHandler(listener)
        try:
            with _trusted_authorities() as path:
                if self._service.verify_certificate:
                    self._service.verify_certificate = path
                if self._update_incident:
                    accepted = self._update_incident(self._service, messages[-1], send_text)
                else:
                    accepted = send_text()
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything, and its message may hold a token
            return NotifyFailure(listener.status, network_fault(error))
        finally:
            apprise.logger.removeHandler(listener)
        return None if accepted else NotifyFailure(listener.status, listener.network_fault)

    def _send_text(self, notification: Notification) -> bool:
        if self._priorities:
            grade = "low" if notification.grade == "resolved" else notification.grade
            self._service.priority = getattr(self._priorities, grade)
        # Not through `Apprise.notify`, whose shared threads a hung service would fill, holding up the exit too.
        accepted = self._service.notify(
            body=notification.body,
            title=notification.title,
            notify_type=_TYPES[notification.grade],
            body_format=apprise.NotifyFormat.TEXT,
        )
        return bool(accepted)


class _FailureListener(logging.Handler):
    """Apprise tells why it failed only in its warnings. Their text may hold a token."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.status: int | None = None
        self.network_fault: str | None = None
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread != self._thread:
            return
        if found := re.search(r"error=(\d{3})\b", record.getMessage()):
            self.status = int(found[1])
        # A plugin warns of a failed connection while it handles the exception.
        self.network_fault = network_fault(sys.exception()) or self.network_fault


@contextlib.contextmanager
def _trusted_authorities() -> Iterator[str]:
    """The path of a file with the system's certificate authorities, and those that Apprise brings.

    Apprise takes one path, and alone it would not trust a company's own authority. The file is made for each
    notification, so that an authority counts as soon as it is installed.
    """
    system = ssl.get_default_verify_paths()
    files = [Path(os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or certifi.where())]
    if system.cafile:
        files.append(Path(system.cafile))
    if system.capath:
        files += Path(system.capath).glob("*.[0-9]")
    certificates = set()
    for file in files:
        with contextlib.suppress(OSError):
            certificates.update(_CERTIFICATE.findall(file.read_bytes()))
    with memory_file() as bundle:
        bundle.write(b"\n".join(certificates))
        bundle.flush()
        yield f"/proc/self/fd/{bundle.fileno()}"


def targets(urls: Sequence[str]) -> list[Target]:
    """Raises UsageError."""
    found = {}
    for number, url in enumerate(urls, 1):
        for target in _targets_of(url, number):
            found[target.name] = target
    return list(found.values())


def _targets_of(url: str, number: int) -> list[Target]:
    """Apprise reports only whether all of a URL's targets worked, so each is made a service of its own."""
    scheme = flat(url.partition("://")[0], 20) if "://" in url else ""
    description = f"URL number {number} ({scheme}://…)" if scheme else f"URL number {number}"
    options = url_to_dict(url)  # type: ignore[no-untyped-call]
    whole = _service(options) if options else None
    if whole is None:
        raise UsageError(
            f"notify.urls: Apprise does not accept {description}. Write one such as ntfys://ntfy.example/topic."
        )
    query = options.get("qsd", {})
    # An incident's responders share it.
    parts = {} if incident_update(whole, query) else _one_service_each(options, len(whole))
    if not parts:
        return [Target(_queue_name(scheme, url), description, whole, query)]
    return [
        Target(
            _queue_name(scheme, _url_of_one(url, address, list(parts))),
            f"target {place} of {description}",
            service,
            query,
        )
        for place, (address, service) in enumerate(parts.items(), 1)
    ]


def _one_service_each(options: dict[str, Any], count: int) -> dict[str, Any]:
    """By address. Empty if the URL has one target, or is better sent whole. `count` is Apprise's count of them."""
    addresses = options.get("targets")
    if not isinstance(addresses, list) or not all(isinstance(address, str) for address in addresses):
        return {}
    # Mail leaves `to=a,b` in one piece. A comma may also be part of a name, so Apprise's count must agree.
    if len(pieces := ",".join(addresses).split(",")) == count:
        addresses = pieces
    # A batch is one request already, and a copy would go out once for each target.
    if len(set(addresses)) < 2 or options.get("batch") or options.get("cc") or options.get("bcc"):
        return {}
    parts = {address: _service(options | {"targets": [address]}) for address in addresses}
    return {} if None in parts.values() else parts


def _service(options: dict[str, Any]) -> Any:
    # The limit is also enforced by Apprise, for markup that a service adds after `fits` has measured the text.
    options = {"overflow": "truncate"} | options
    return apprise.Apprise.instantiate(options)


def _url_of_one(url: str, address: str, addresses: list[str]) -> str:
    """The URL as it would read with this target alone. A target then keeps its queue when another is removed."""
    for other in addresses:
        if other != address:
            written = f"(?:{re.escape(other)}|{re.escape(quote(other))})"
            url, removed = re.subn(rf"[/,]{written}(?=[/,?&]|$)|(?<==){written},", "", url, count=1)
            if not removed:
                return f"{url} {address}"
    return url


def _queue_name(scheme: str, url: str) -> str:
    """The URL holds a token, so its queue is known by a hash."""
    return f"notify-{scheme}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"
