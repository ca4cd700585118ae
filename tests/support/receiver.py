"""A web service on loopback, and one output served against it in this process."""

import asyncio
import json
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from msgspec.structs import replace

from crewwatch.core.alerting.messages import notice
from crewwatch.delivery.base import Present
from crewwatch.delivery.outbox import Outbox
from crewwatch.delivery.runner import Delivery
from tests.support.programs import PATIENCE


class Receiver(ThreadingHTTPServer):
    """Keeps the JSON that it accepts. While `open` is clear, it sends its answer a byte at a time, without end."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.setting = f"[notify]\nurls = ['json://{self.address}/hunter2']\n"
        self.status = 200
        self.judge = lambda _body: self.status
        self.answer = ""
        self.accepted = []
        self.requests = []
        self.open = threading.Event()
        self.open.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up is no error."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append(self)
        self.wfile.write(b"HTTP/1.0 ")
        while not self.server.open.wait(0.02):
            self.wfile.write(b" ")
        status = self.server.judge(body)
        if status == 200:
            self.server.accepted.append(body)
        answer = self.server.answer
        self.wfile.write(f"{status} Said\r\nContent-Length: {len(answer)}\r\n\r\n{answer}".encode())

    def do_GET(self):
        self.do_POST()

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass


def fetch(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE) as answer:
        return answer.read().decode()


def alert(summary="build failed", **fields):
    return replace(notice("task_failed", "high", "devbox", summary, "Look at it.", time.time()), **fields)


class Outputs:
    """The real `Delivery` and outputs, with queues in memory. Use it inside a running event loop."""

    def __init__(self, settings, outputs):
        self.conditions = []
        self.outbox = Outbox(1000, {}, lambda *_: None)
        self.queues = self.outbox.queues
        self.delivery = Delivery(self.outbox, Present(firing=lambda: self.conditions))
        self.delivery.apply(outputs, settings)

    @property
    def view(self):
        """Of the first output."""
        return next(iter(self.queues.values())).view()

    def announce(self, *messages):
        for message in messages:
            self.outbox.stage(message)
        self.outbox.release()

    async def until(self, check):
        async with asyncio.timeout(PATIENCE):
            while not (value := check()):  # noqa: ASYNC110 - there is no event to wait for
                await asyncio.sleep(0.01)
        return value

    async def drained(self):
        await self.until(lambda: not any(queue.waiting for queue in self.queues.values()))
