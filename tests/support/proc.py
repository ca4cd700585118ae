"""A made-up /proc, for processes that live on a test's clock."""

import os
import shutil
import signal
from concurrent.futures import Future
from dataclasses import dataclass, field

from crewwatch.procs.kernel import Kernel
from crewwatch.procs.sockets import Traffic
from crewwatch.procs.stat import HZ, PAGE


def stat_line(pid, name="pi", ppid=1, start=0, rss=0, own=0.0, reaped=0.0, state="S", terminal=False, status=0):
    # By their numbers in proc(5). The others are zero.
    known = {
        3: state,
        4: ppid,
        7: int(terminal),
        14: round(own * HZ),
        16: round(reaped * HZ),
        20: 1,  # threads
        22: start,
        24: int(rss) // PAGE,
        38: int(signal.SIGCHLD),  # what its parent gets when it ends
        52: status,
    }
    fields = [known.get(number, 0) for number in range(3, 53)]
    name = name if isinstance(name, bytes) else name.encode()
    return b"%d (%s) %s\n" % (pid, name, " ".join(map(str, fields)).encode())


@dataclass
class Process:
    """`cpu` is percent of a core.

    `growth`, `receiving` (with read) and `streaming` (on a socket) are bytes a second.
    """

    pid: int
    name: str
    ppid: int
    start: int
    rss: float = 170e6
    cpu: float = 0.0
    growth: float = 0.0
    receiving: int = 0
    state: str = "S"
    own: float = 0.0
    reaped: float = 0.0
    received: int = 0
    streaming: int = 0
    socket: Traffic | None = None
    terminal: bool = False
    status: int = 0  # as `wait` gives it
    written: dict = field(default_factory=dict)


class FakeKernel(Kernel):
    def __init__(self, fake):
        super().__init__(str(fake.path), str(fake.path / "cgroups"))
        self.fake = fake

    def uptime(self):
        return self.fake.uptime

    def traffic(self, pids):
        processes = [self.fake.processes[pid] for pid in pids if pid in self.fake.processes]
        return {process.pid: {1: process.socket} for process in processes if process.socket}

    def in_background(self, work):
        done = Future()
        done.set_result(work())
        return done


class FakeProc:
    def __init__(self, path):
        self.path = path
        self.uptime = 1000.0
        self.last_pid = 100
        self.processes = {}
        self.kernel = FakeKernel(self)
        (path / "sys/kernel/random").mkdir(parents=True)
        self.reboot("first")

    def reboot(self, boot):
        for process in list(self.processes.values()):
            self.kill(process)
        (self.path / "sys/kernel/random/boot_id").write_text(boot)
        self.advance(0)

    def spawn(self, name, parent=None, env=None, pid=None, **load):
        self.last_pid = pid or self.last_pid + 1
        process = Process(self.last_pid, name, parent.pid if parent else 1, int(self.uptime * HZ), **load)
        self.processes[process.pid] = process
        (folder := self.path / str(process.pid)).mkdir()
        (folder / "environ").write_text("".join(f"{key}={value}\0" for key, value in (env or {}).items()))
        self.advance(0)
        return process

    def end(self, process, status):
        """It stays a zombie, which shows how it ended, until `kill`."""
        process.state = "Z"
        process.status = status
        process.rss = 0
        self.advance(0)

    def kill(self, process):
        del self.processes[process.pid]
        if parent := self.processes.get(process.ppid):
            parent.reaped += process.own + process.reaped
        for child in self.processes.values():
            if child.ppid == process.pid:
                child.ppid = 1
        # A descriptor that is held open must see the end too.
        for name in ("stat", "io"):
            (self.path / str(process.pid) / name).write_bytes(b"")
        shutil.rmtree(self.path / str(process.pid))

    def advance(self, seconds):
        self.uptime += seconds
        _overwrite(f"{self.path}/loadavg", b"0 0 0 1/1 %9d\n" % self.last_pid)
        for p in self.processes.values():
            p.own += seconds * p.cpu / 100
            p.rss += seconds * p.growth
            p.received += int(seconds * p.receiving)
            if p.streaming:
                sent, received = p.socket or (0, 0)
                p.socket = Traffic(sent, received + int(seconds * p.streaming))
            stat = stat_line(p.pid, p.name, p.ppid, p.start, p.rss, p.own, p.reaped, p.state, p.terminal, p.status)
            for name, data in (("stat", stat), ("io", b"rchar: %d\nwchar: 0\n" % p.received)):
                if p.written.get(name) != data:
                    p.written[name] = data
                    _overwrite(f"{self.path}/{p.pid}/{name}", data)


def _overwrite(path, data):
    """Truncating to nothing first would make ext4 flush the file each time."""
    handle = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(handle, data)
        os.ftruncate(handle, len(data))
    finally:
        os.close(handle)
