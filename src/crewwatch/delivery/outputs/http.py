"""Requests with a deadline, and the HTTP client of Alertmanager and the heartbeat."""

import asyncio
import base64
import contextlib
import http.client
import ipaddress
import ssl
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, quote, unquote, urlsplit

from crewwatch.core.text import flat
from crewwatch.delivery.base import OutputError
from crewwatch.system import threads

T = TypeVar("T")

# These statuses may blame a message, but a wrong URL gets them too: a TLS port answers 400 to plain HTTP.
PERHAPS_THE_MESSAGE = frozenset({400, 413, 422})
_MAX_THREADS = 3
_DEADLINE = 10.0
_BODY_BYTES = 200


class TimedRequests:
    """Runs one output's blocking requests, each with a total deadline.

    A socket's timeout is not enough: it starts again at every byte, so a server that answers slowly never meets it.
    A thread cannot be stopped, so one that is given up runs on, and only a few of those are allowed.
    """

    def __init__(self, service: str, deadline: float) -> None:
        self._service = service
        self._deadline = deadline
        self._started: list[Future[Any]] = []

    async def run(self, request: Callable[[], T]) -> T:
        """Raises OutputError at the deadline, and whatever the request raises."""
        too_slow = OutputError(f"{self._service} did not answer within {self._deadline:g} s")
        self._started = [earlier for earlier in self._started if not earlier.done()]
        if len(self._started) > _MAX_THREADS:
            raise too_slow
        future = threads.start(request)
        self._started.append(future)
        try:
            async with asyncio.timeout(self._deadline):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise too_slow from None


class HttpAnswer(NamedTuple):
    status: int
    body: str  # its start, on one line

    @property
    def accepted(self) -> bool:
        return 200 <= self.status < 300


class Endpoint:
    """Follows no redirect, since a login page would answer 200 too. The URL may hold `user:password@`."""

    def __init__(self, service: str, url: str) -> None:
        self._url = urlsplit(url)
        self._proxy = _proxy_for(self._url)
        # Without the login and the path, which may be secret.
        self.description = f"{service} at {_without_login(self._url)}"
        if self._proxy:
            self.description += " (through the proxy)"
        self._requests = TimedRequests(self.description, _DEADLINE)

    async def request(self, method: str, json: bytes | None = None) -> HttpAnswer:
        """Raises OutputError if there is no answer in time."""
        if self._proxy and not self._proxy.startswith("http://"):
            raise OutputError(
                f"cannot reach {self.description}: only an http:// proxy works. Change it, or set NO_PROXY"
            )
        try:
            return await self._requests.run(partial(self._request, method, json))
        except http.client.InvalidURL:
            # Its text quotes the address, perhaps with the proxy's password.
            raise OutputError(f"cannot reach {self.description}: its address or the proxy's is not valid") from None
        except (OSError, http.client.HTTPException) as error:
            reason = network_fault(error) or flat(str(getattr(error, "reason", error)))
            raise OutputError(f"cannot reach {self.description}: {reason}") from None

    def _request(self, method: str, json: bytes | None) -> HttpAnswer:
        url = self._url
        headers = {"User-Agent": "crewwatch"}
        if json is not None:
            headers["Content-Type"] = "application/json"
        if url.username:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        target = url.path or "/"
        if url.query:
            target += f"?{url.query}"
        address = f"{url.scheme}://{_without_login(url)}" + quote(target, safe="%/?&=:@+,;!$'()*")
        # Not `build_opener`, which follows redirects.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPSHandler() if url.scheme == "https" else urllib.request.HTTPHandler())
        if self._proxy:
            opener.add_handler(urllib.request.ProxyHandler({url.scheme: self._proxy}))
        request = urllib.request.Request(address, json, headers, method=method)
        with opener.open(request, timeout=_DEADLINE) as response:
            return HttpAnswer(response.status, flat(response.read(_BODY_BYTES).decode(errors="replace")))


def network_fault(error: BaseException | None) -> str | None:
    """Why a connection failed, from the errors behind a library's own. Its message may quote a URL with its token."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its TLS certificate is not trusted ({flat(error.verify_message).rstrip('.')})"
        if isinstance(error, OSError) and isinstance(error.errno, int) and error.strerror:
            return flat(error.strerror)
        error = error.__context__
    return None


def _without_login(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _proxy_for(url: SplitResult) -> str | None:
    """As Apprise's services choose it. urllib alone knows neither ALL_PROXY nor networks in NO_PROXY."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    host = url.hostname or ""
    if not proxy or urllib.request.proxy_bypass(host) or urllib.request.proxy_bypass(_without_login(url)):
        return None
    for network in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"
