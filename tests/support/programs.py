"""Finding, starting and waiting for real programs."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

CREWWATCH = [sys.executable, "-m", "crewwatch"]
SCRIPT = str(Path(sys.executable).with_name("crewwatch"))
REPOSITORY = Path(__file__).parents[2]
# Only a failing test waits this long.
PATIENCE = 60


def program(name):
    """Its path. Skips the test where it is not installed."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/lib/systemd")
    return found or pytest.skip(f"{name} is not installed")


def until(check, what="", patience=PATIENCE):
    """The first true value of `check`. `what` may be a function, to describe a failure."""
    deadline = time.monotonic() + patience
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting: {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def free_port():
    """Below the range for outgoing connections, so that it stays free while its server is down."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 22_000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def crewwatch(*words, expect=0, wrapper=(), **options):
    """Run a command as a user would."""
    argv = [*wrapper, *CREWWATCH, *map(str, words)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def stop(process):
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout):
        if stream:
            stream.close()
