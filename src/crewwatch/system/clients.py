"""Limits on the clients of a listening socket, so that idle or slow ones cannot pile up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

MAX_CLIENTS = 32
DEADLINE = 10.0


class Clients:
    """Gives each client one reply and `DEADLINE` seconds in all. Pass `handle` to `asyncio.start_server`."""

    def __init__(self, reply: Callable[[asyncio.StreamReader], Awaitable[bytes]]) -> None:
        self._reply = reply
        self._open: list[asyncio.StreamWriter] = []  # oldest first

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= MAX_CLIENTS:
            # The oldest goes, not the newest, or idle clients could lock the real ones out.
            self._open.pop(0).transport.abort()
        self._open.append(writer)
        try:
            # uvloop raises RuntimeError for a write to a closed connection.
            with contextlib.suppress(OSError, EOFError, RuntimeError, asyncio.LimitOverrunError):
                async with asyncio.timeout(DEADLINE):
                    writer.write(await self._reply(reader))
                    writer.close()
                    await writer.wait_closed()
        finally:
            if writer in self._open:
                self._open.remove(writer)
                writer.transport.abort()
