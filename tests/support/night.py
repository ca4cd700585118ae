"""The real monitor on real files and a real store, with an injected clock and made-up processes."""

import time
from typing import NamedTuple

from crewwatch import config
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model.facts import HostSample, Now, Pool
from crewwatch.daemon.host_watch import HostWatch
from crewwatch.daemon.monitor import Monitor
from crewwatch.daemon.recorder import Recorder
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.store.database import Store
from crewwatch.system.watching import NoWatcher
from tests.support.crew import Crew
from tests.support.disk import Disk
from tests.support.proc import FakeProc


class Announcement(NamedTuple):
    """A message that was sent, and in which second of the night."""

    second: int
    message: Message


class Night:
    """The monitor starts at the first `wait` or `run`, so settings and old runs can come first."""

    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "shop/.crew"
        self.state = folder / "state"
        self.settings_file = folder / "settings.toml"
        self.options = ["--config", self.settings_file, "--state-dir", self.state]
        self.state.mkdir()
        (self.root / "state/runs").mkdir(parents=True)
        self.proc = FakeProc(folder / "proc")
        self.disk = Disk(self.state)
        self.second = 0
        self.heard = []
        self.monitor = None
        self.slept = 0.0  # while no monitor ran
        self.memory_free = 16e9
        self.disk_free = 100e9
        self.on_another_disk = set()  # roots that `disk_free` does not apply to
        self._start = self.wall = float(int(time.time()))
        self._runs = 0
        self.expects_a_bug = False
        self.configure("")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The monitor survives its own bugs, so the test must be told of them."""
        self.stop()
        bugs = [message.summary for _, message in self.of("monitor_blind") if "an internal" in message.summary]
        assert not bugs or self.expects_a_bug

    def configure(self, text, roots=()):
        watched = [str(root) for root in (self.root, *roots)]
        self.settings_file.write_text(f"[watch]\nroots = {watched}\ndiscover = false\nhost = 'devbox'\n{text}")
        self.settings = config.load(self.settings_file)
        if self.monitor:
            self.monitor.configure(self.settings)

    @property
    def now(self):
        return Now(self._start + self.second, self.wall)

    def start(self, *, settle=True):
        if self.monitor is None:
            recorder = Recorder(self.state, self.settings.store, self.wall, self.disk)
            host = HostWatch(self.state, self._headroom)
            self.monitor = Monitor(self.settings, recorder, NoWatcher(), host, self.now, self.proc.kernel, self.slept)
            self.monitor.outbox.queues["test"] = OutputQueue("test", 10_000, {}, lambda *_: None)
            if settle:
                self.settle()
            else:
                self.monitor.run_pass(self.now)

    def stop(self):
        if self.monitor:
            self.monitor.close()
        self.monitor = None

    def wait(self, seconds, each=lambda: None):
        self.start()
        for _ in range(seconds):
            each()
            self.pass_time(1)
            self.settle()

    def skim(self, seconds, each=lambda: None):
        """A long wait at a fifth of the cost, for tests that do not ask in which second something is announced.

        The monitor takes a pass each second at both ends, where things happen, and every fifth second between.
        """
        self.start()
        for second in range(seconds):
            each()
            self.pass_time(1)
            if second < 30 or second >= seconds - 10 or second % 5 == 0:
                self.settle()

    def pass_time(self, seconds):
        """Without the monitor taking a pass."""
        self.second += seconds
        self.wall += seconds
        self.proc.advance(seconds)

    def run(self, root=None, *, watched=True, **manifest):
        """A running run with a live leader, which the monitor has found unless it is not `watched`."""
        if watched:
            self.start()
        self._runs += 1
        run = NightCrew(self, root or self.root, f"team_{self._runs:014}_run")
        run.event("run.created")
        run.set_status("running", **manifest)
        run.beat(run.leader.pid)
        if watched:
            self.wait(2)
        return run

    def told(self, *, low=False):
        """What was announced as firing, as (severity, rule, task)."""
        firing = (message for _, message in self.heard if message.state == "firing")
        return [(m.severity, m.rule, m.task) for m in firing if low or m.severity != "low"]

    def pages(self):
        """What was announced as high, as (rule, task)."""
        return [(rule, task) for severity, rule, task in self.told() if severity == "high"]

    def first(self, rule, **fields):
        found = self.of(rule, **fields)
        assert found, f"no {rule} {fields} among {self.told(low=True)}"
        return found[0]

    def of(self, rule, **fields):
        wanted = {"rule": rule, **fields}.items()
        return [heard for heard in self.heard if all(getattr(heard.message, k) == v for k, v in wanted)]

    def stored(self):
        store = Store.for_reading(self.state)
        try:
            return store.alerts(0)
        finally:
            store.close()

    def muted(self):
        """Pairs of a muted rule above low, and the rule that muted it."""
        alerts = self.stored()
        rules = {alert.message.id: alert.message.rule for alert in alerts}
        loud = (alert for alert in alerts if alert.muted_by and alert.message.severity != "low")
        return {(alert.message.rule, rules.get(alert.muted_by, alert.muted_by)) for alert in loud}

    def view(self, run):
        return next(view for view in self.monitor.run_views() if view.run == run.name)

    def cost_today(self):
        self.monitor.ledger.save(self.now)
        return self.monitor.ledger.cost_today

    def task(self, run, name):
        return next(task for task in self.view(run).tasks if task.id == name)

    def settle(self):
        """Let the monitor do all that it has to, with no time passing, and note what it announces."""
        self.monitor.run_pass(self.now)
        while self.monitor.busy:
            self.monitor.run_pass(self.now)
        # Saving usage takes no injected time. Only a budget's alerts depend on when it ends.
        if self.monitor.ledger.budgets:
            self.monitor.ledger.wait()
        queue = self.monitor.outbox.queues["test"]
        for number, message in list(queue.waiting.items()):
            self.heard.append(Announcement(self.second, message))
            queue.sent(number)

    def _headroom(self, roots, _runs, _t):
        used = sum(process.rss for process in self.proc.processes.values())
        pools = [
            Pool("/data", int(self.disk_free), 10**12, tuple(sorted(set(roots) - self.on_another_disk))),
            Pool("/other", 10**11, 10**12, tuple(sorted(set(roots) & self.on_another_disk))),
        ]
        disks = tuple(pool for pool in pools if pool.roots)
        return HostSample((Pool("The host", int(self.memory_free - used), 32 * 10**9),), disks)


class NightCrew(Crew):
    """A run whose leader and workers live in the night's /proc."""

    def __init__(self, night, root, name):
        super().__init__(root, name, lambda: night.wall)
        self.night = night
        self.proc = night.proc
        self.workers = {}
        self.leader = self.proc.spawn("pi")

    def spawn(self, task, **load):
        self.workers[task] = self.proc.spawn("pi", self.leader, self.markers(task, self.leader.pid), **load)
        return self.workers[task]

    def begin(self, task, calls=1, **load):
        """Dispatch a task, and have its worker make some calls."""
        self.start(task, self.spawn(task, **load).pid)
        self.work(task, calls)
        return self.workers[task]

    def command(self, task, name="make", **load):
        """A tool call that stays open, and its process."""
        self.call(task, "bash", name)
        return self.proc.spawn(name, self.workers[task], self.markers(task, self.leader.pid), **{"rss": 5e6} | load)

    def end_worker(self, task, code=0, signal=None, **data):
        worker = self.workers.pop(task)
        self.proc.kill(worker)
        self.exit(task, worker.pid, code, signal, **data)

    def resume_under(self, leader, *tasks):
        self.leader = leader
        self.resume(*tasks)
        self.beat(leader.pid)

    def respawn(self, task, code=1):
        self.end_worker(task, code)
        self.event("worker.spawned", task, pid=self.spawn(task).pid)

    def succeed(self, task, **fields):
        self.reply(task)
        self.end_worker(task)
        self.finish(task, **fields)

    def crash(self, task, error="Child Pi exited with 1", code=1, **fields):
        self.end_worker(task, code)
        self.finish(task, "failed", error, exitCode=code, **fields)

    def time_out(self, task, error="Child Pi worker became unresponsive"):
        self.event("worker.response_timeout", task, pid=self.workers[task].pid, error=error)
        self.end_worker(task, None, "SIGTERM")
        self.finish(task, "failed", error, workerExitStatus={"timedOut": True, "crashClass": "timeout"})

    def end_failed(self):
        self.event("workflow.phase_failed")
        self.set_status("failed", summary="A task failed")

    def steady(self, task, seconds, every=10):
        """Healthy work for a while."""

        def work_when_due():
            if self.night.second % every == 0:
                self.work(task)

        wait = self.night.skim if seconds > 600 else self.night.wait
        wait(seconds, work_when_due)
