"""Serving `/metrics`."""

import asyncio
import errno
import http.client
import io
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog
from prometheus_client import make_wsgi_app

from crewwatch.core.errors import UsageError
from crewwatch.delivery.outputs.metrics import Figures, registry
from crewwatch.system.clients import Clients
from crewwatch.system.threads import in_thread

_RETRY = 2.0
_BAD_REQUEST = b"HTTP/1.0 400 Bad Request\r\nContent-Length: 0\r\n\r\n"
log = structlog.get_logger()


class MetricsServer:
    """Clients are handled on the event loop, so an idle one costs no thread."""

    def __init__(self, address: tuple[str, int], figures: Callable[[], Figures]) -> None:
        """Raises UsageError if the port is taken or forbidden. An address that is not up yet is waited for."""
        self._address = address
        host, port = address
        self._where = f"{host}:{port}"
        self._figures = figures
        self._one_at_a_time = asyncio.Lock()
        listener = None
        try:
            listener = self._listen()
        except OSError as error:
            # At boot, a VPN's address or the name service may come up after us.
            if error.errno != errno.EADDRNOTAVAIL and not isinstance(error, socket.gaierror):
                raise UsageError(
                    f"metrics.listen: cannot listen on {self._where}: {error.strerror}. Choose another."
                ) from None
            log.warning("metrics_waiting", address=self._where, reason=error.strerror, action="trying again")
        self._task = asyncio.create_task(self._serve(listener))

    def close(self) -> None:
        self._task.cancel()

    def _listen(self) -> socket.socket:
        family, *_, address = socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM)[0]
        both_families = self._address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=both_families)

    async def _serve(self, listener: socket.socket | None) -> None:
        while listener is None:
            await asyncio.sleep(_RETRY)
            try:
                listener = await in_thread(self._listen)
            except OSError:
                continue
            log.info("metrics_listening", address=self._where)
        server = await asyncio.start_server(Clients(self._reply).handle, sock=listener)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()

    async def _reply(self, reader: asyncio.StreamReader) -> bytes:
        request = await reader.readuntil(b"\r\n\r\n")
        async with self._one_at_a_time:
            return await in_thread(partial(_respond, request, self._figures()))


def _respond(request: bytes, figures: Figures) -> bytes:
    """prometheus_client's WSGI application chooses the format and the compression that the scraper asks for."""
    first_line, _, header_lines = request.partition(b"\r\n")
    try:
        method, target, _version = first_line.decode().split()
        headers = http.client.parse_headers(io.BytesIO(header_lines))
    except (ValueError, http.client.HTTPException):
        return _BAD_REQUEST
    path, _separator, query = target.partition("?")
    environment = {
        "REQUEST_METHOD": method,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "HTTP_ACCEPT": headers.get("Accept", ""),
        "HTTP_ACCEPT_ENCODING": headers.get("Accept-Encoding", ""),
    }
    head = []

    def start_response(status: str, fields: list[tuple[str, str]], *_: Any) -> None:
        head.append(f"HTTP/1.0 {status}")
        head.extend(f"{name}: {value}" for name, value in fields if name)

    body = b"".join(make_wsgi_app(registry(figures))(environment, start_response))
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", ""]).encode() + body
