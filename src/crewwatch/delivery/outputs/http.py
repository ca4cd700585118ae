"""HTTP requests to one URL, for Alertmanager and the heartbeat."""

import base64
import http.client
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from crewwatch.core.text import flat
from crewwatch.delivery.base import SinkError
from crewwatch.delivery.deadlines import Requests

_DEADLINE = 10.0
_REASON_BYTES = 200


class Answer(NamedTuple):
    status: int
    reason: str  # the start of the body, if the request was refused

    @property
    def accepted(self) -> bool:
        return 200 <= self.status < 300


class Endpoint:
    """Follows no redirect, since a login page would answer 200 too. The URL may hold `user:password@`."""

    def __init__(self, service: str, url: str) -> None:
        self._url = urlsplit(url)
        # Without the login and the path, which may be secret.
        self.description = f"{service} at {self._url.netloc.rpartition('@')[2]}"
        self._requests = Requests(self.description, _DEADLINE)

    async def request(self, method: str, json: bytes | None = None) -> Answer:
        """Raises SinkError if there is no answer in time."""
        try:
            return await self._requests.run(partial(self._request, method, json))
        except (OSError, http.client.HTTPException) as error:
            raise SinkError(f"cannot reach {self.description}: {flat(str(error))}") from None

    def _request(self, method: str, json: bytes | None) -> Answer:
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
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.hostname or "", url.port or kind.default_port, timeout=_DEADLINE)
        try:
            connection.request(method, quote(target, safe="%/?&=:@+,;!$'()*"), json, headers)
            with connection.getresponse() as response:
                if response.status < 300:
                    return Answer(response.status, "")
                return Answer(response.status, flat(response.read(_REASON_BYTES).decode(errors="replace")))
        finally:
            connection.close()
