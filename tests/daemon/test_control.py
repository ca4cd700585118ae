"""The daemon's sockets."""

import asyncio
import os
import socket

import uvloop

from crewwatch.core.alerting.messages import DaemonView, Status
from crewwatch.daemon import control
from crewwatch.system import clients
from tests.support.programs import until
from tests.support.receiver import alert


def test_reload_fails_on_bad_settings_and_says_why(daemon, cli):
    daemon.configure("[store]\noutbox = 5")
    cli("reload", *daemon.options)
    daemon.event("reloaded")
    daemon.configure("[store]\noutbox = 'many'")
    assert "store.outbox" in cli("reload", *daemon.options, expect=2).err
    # Only the daemon itself can know this one.
    daemon.host = "renamed"
    daemon.configure("")
    assert "watch.host changes only on a restart" in cli("reload", *daemon.options, expect=2).err
    daemon.stop()
    assert "No daemon answers" in cli("reload", *daemon.options, expect=2).err


def test_clients_that_never_read_are_bounded_and_timed_out(tmp_path, monkeypatch):
    # More than a socket's buffer holds.
    status = Status(daemon=DaemonView(running=True, age_s=0), alerts=[alert("x" * 1_000_000)], runs=[])

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def stall(count):
        stalled = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        for client in stalled:
            client.connect("status.sock")
            client.recv(1)
        return stalled

    def visit():
        before = descriptors()
        monkeypatch.setattr(clients, "DEADLINE", 0.1)
        stalled = stall(1)
        until(lambda: descriptors() <= before + 1, "the deadline")
        monkeypatch.setattr(clients, "DEADLINE", 600)
        stalled += stall(clients.MAX_CLIENTS + 10)
        until(lambda: descriptors() <= before + len(stalled) + clients.MAX_CLIENTS, "the limit")
        assert until(lambda: control.ask(tmp_path)) == status
        for client in stalled:
            client.close()

    async def story():
        handle = control.lock(tmp_path)
        server = control.Server(handle)
        await server.start(lambda: status, lambda: None)
        await asyncio.to_thread(visit)
        server.close()
        os.close(handle)

    uvloop.run(story())
