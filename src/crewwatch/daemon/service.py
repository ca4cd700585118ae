"""The daemon's event loop: timers, file events, signals and outputs around the monitor."""

import asyncio
import contextlib
import faulthandler
import gc
import os
import resource
import signal
import time
from collections.abc import Callable, Collection
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
import uvloop

from crewwatch import __version__
from crewwatch.config import Settings
from crewwatch.core.alerting.messages import DaemonView, Status
from crewwatch.core.alerting.notices import MESSAGE_SET_ASIDE, OUTPUT_FAILING
from crewwatch.core.errors import UsageError
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.daemon import control
from crewwatch.daemon.host_watch import HostWatch
from crewwatch.daemon.monitor import Monitor
from crewwatch.daemon.pacing import Pacing
from crewwatch.daemon.recorder import Recorder
from crewwatch.delivery.base import Output, Present, active_findings
from crewwatch.delivery.configured import relays
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.outputs.log import Format, LogOutput
from crewwatch.delivery.runner import Delivery, DeliveryStore
from crewwatch.procs.headroom import Headroom
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stops import answer_listeners
from crewwatch.sources.io.files import is_absent
from crewwatch.store.mark_files import MarkFiles
from crewwatch.system import fs, heap
from crewwatch.system.inotify import Inotify
from crewwatch.system.systemd import Notifier, status_line
from crewwatch.usage.catch_up import CatchUp

if TYPE_CHECKING:
    from crewwatch.delivery.outputs.metrics import Figures
    from crewwatch.delivery.outputs.metrics_server import MetricsServer

# While there is a backlog, passes follow each other for this long before anything else runs.
_WORK_BETWEEN_RESTS = 0.02
# An output sends one message each time that the loop comes round. On an overloaded host passes are long and follow
# each other at once, so after a long pass the outputs get as much time as it took.
_LONG_PASS = 0.1
_LONGEST_CATCH_UP = 2.0
_NO_PROGRESS = 0.05
# The loop's timers count whole milliseconds, and may fire that much early.
_TIMER_SLACK = 0.002
_DRAIN_ON_EXIT = 3.0
_TRIM_EVERY = 30.0
# The host counts as at rest for this long after a skipped tick, which bridges the one in five that it takes.
_REST_LASTS = 2.5
log = structlog.get_logger()


class Clock:
    """The monitor's clock. It stands still while the host sleeps, and goes on across a restart."""

    def __init__(self, recorder: Recorder, boot: str) -> None:
        wall = time.time()
        awake = time.monotonic()
        last_t = recorder.meta("t", 0.0)
        if recorder.meta("clock_boot", "") == boot:
            # The kernel's monotonic clock has gone on since the last daemon, and has left out every sleep.
            t = max(awake + recorder.meta("clock_offset", 0.0), last_t)
            slept = (wall - recorder.meta("written_at", wall)) - (t - last_t)
        else:
            # The wall clock may have been set back since the last daemon.
            t = max(wall, last_t)
            slept = time.clock_gettime(time.CLOCK_BOOTTIME) - awake
        self._offset = t - awake
        # For how long the host slept while no daemon was watching.
        self.slept = max(0.0, slept)
        recorder.batch.meta.update(clock_boot=boot, clock_offset=self._offset)

    def now(self) -> Now:
        return Now(time.monotonic() + self._offset, time.time())


def run(
    load: Callable[[], Settings], folder: Path, form: Format, on_settings: Callable[[Settings], None] | None = None
) -> None:
    """Watch until SIGTERM or SIGINT. `load` is called again on SIGHUP. Raises UsageError at start-up.

    `on_settings` gets the settings whenever they come into force.
    """
    # Until the loop takes them over, a reload must not kill us.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # When systemd's watchdog aborts us, the stuck stack goes to the journal.
    faulthandler.enable()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 < hard < 65536 else 65536, hard))
    fs.hurry()
    own_log = LogOutput(form)
    own_log.install()
    try:
        settings = load()
        outputs = _outputs(settings, folder)
        uvloop.run(_Service(load, settings, folder, own_log, on_settings).run(outputs))
    finally:
        own_log.close()


def _outputs(settings: Settings, folder: Path) -> list[Output]:
    """All but the log. Raises UsageError."""
    outputs = relays(settings)
    if settings.mqtt.url:
        from crewwatch.fleet.output import MqttOutput
        from crewwatch.fleet.requests import RequestHandler

        host = settings.watch.host
        handler = RequestHandler(folder, host, "daemon") if settings.mqtt.accept_control else None
        outputs.append(MqttOutput(settings.mqtt, host, str(folder), handler))
    return outputs


async def let_outputs_catch_up(queues: Collection[OutputQueue], seconds: float) -> None:
    """Wait while messages are leaving, for so long at most. An output that is down delays this only a moment."""
    deadline = time.monotonic() + seconds
    waiting = sum(len(queue.waiting) for queue in queues)
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(_NO_PROGRESS)
        before = waiting
        waiting = sum(len(queue.waiting) for queue in queues)
        if waiting >= before:
            return


class _Service:
    def __init__(
        self,
        load: Callable[[], Settings],
        settings: Settings,
        folder: Path,
        own_log: LogOutput,
        on_settings: Callable[[Settings], None] | None,
    ) -> None:
        self._load = load
        self._on_settings = on_settings
        self._settings = settings
        self._folder = folder
        self._log = own_log
        self._lock = control.lock(folder)
        recorder = Recorder(folder, settings.store, time.time())
        kernel = Kernel()
        self._clock = Clock(recorder, kernel.boot_id())
        self._inotify = Inotify()
        self._systemd = Notifier()
        host = HostWatch(folder, Headroom(kernel).sample)
        uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._monitor = Monitor(settings, recorder, self._inotify, host, self._now(), kernel, self._clock.slept, uptime)
        self._monitor.ledger.catch_up = CatchUp(folder, self._monitor.now)
        monitor = self._monitor
        self._marks = MarkFiles(folder).current
        present = Present(
            firing=monitor.firing,
            is_at_rest=lambda: time.monotonic() - self._skipped_t < _REST_LASTS,
            until_tick=self._until_after_tick,
            marks=self._marks,
            run_views=monitor.run_views,
            cost_today=monitor.cost_today,
            usage_by_day=monitor.usage_by_day,
            job_views=lambda: monitor.reporter.published,
        )
        store = DeliveryStore(recorder.meta("delivery", ""), self._remember_delivery, monitor.record)
        self._delivery = Delivery(monitor.outbox, present, store)
        monitor.reporter.marks = self._marks
        monitor.reporter.announce = self._delivery.announce
        self._metrics: MetricsServer | None = None
        self._pacing = Pacing()
        self._skipped_t = NEVER
        self._is_listening = False  # for the next file event, with none gathered
        self._wake = asyncio.Event()
        self._stopping = False

    def _now(self) -> Now:
        return self._clock.now()

    def _apply(self, outputs: list[Output]) -> None:
        if self._on_settings:
            self._on_settings(self._settings)
        for warning in self._settings.warnings():
            log.warning("setting_ignored", reason=warning)
        # The log gets every alert, so it asks for the findings that `/metrics` and systemd's status line show.
        self._log.needs_recent = self._settings.metrics.listen is not None or self._systemd.is_listening
        self._delivery.apply([self._log, *outputs], self._settings)

    def _remember_delivery(self, text: str) -> None:
        recorder = self._monitor.recorder
        recorder.batch.meta["delivery"] = text
        recorder.within(0.0)

    async def run(self, outputs: list[Output]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        self._serve_metrics(self._settings)
        server = control.Server(self._lock)
        try:
            await server.start(self._status, self._reload)
        except OSError as error:
            effect = "`status` reads the store instead, and only SIGHUP reloads"
            log.warning("no_status_socket", reason=error.strerror, effect=effect)
        self._apply(outputs)
        # One pass first, so that the roots are watched by the time anybody is told so.
        self._monitor.run_pass(self._now())
        watch = self._settings.watch
        where = {"roots": list(watch.roots), "discover": watch.discover, "state_dir": str(self._folder)}
        log.info("ready", version=__version__, host=watch.host, **where)
        if not (watch.roots or watch.discover):
            log.warning("nothing_to_watch", fix="give --root, or turn on watch.discover")
        for root in watch.roots:
            if is_absent(root):
                log.warning("root_absent", root=root, action="it is watched once it appears")
        self._systemd.send("READY=1")
        gc.freeze()
        self._listen()
        loop.add_reader(self._monitor.exits_handle, self._on_exit)
        # A death waits for systemd's answer, but not for the tick after that.
        answer_listeners.append(lambda: loop.call_soon_threadsafe(self._on_exit))
        await self._passes()
        answer_listeners.clear()
        loop.remove_reader(self._monitor.exits_handle)
        self._systemd.send("STOPPING=1")
        await self._delivery.stop(_DRAIN_ON_EXIT)
        server.close()
        self._monitor.close()
        # A thread that hangs on a mount can delay the process's end, and the next daemon must not wait for that.
        os.close(self._lock)
        log.info("stopped")

    async def _passes(self) -> None:
        monitor = self._monitor
        rested_t = time.monotonic()
        trimmed_t = monitor.now.t
        while not self._stopping:
            if monitor.busy:
                if time.monotonic() - rested_t > _WORK_BETWEEN_RESTS:
                    # Long enough for the outputs and the log's thread to run.
                    await asyncio.sleep(0.002)
                    rested_t = time.monotonic()
                self._take_events()
            else:
                self._set_tick_timer()
                await self._wake.wait()
                self._tick_timer.cancel()
            self._wake.clear()
            monitor.run_pass(now := self._now())
            self._systemd.feed(now.t, self._status_line)
            if now.t - trimmed_t >= _TRIM_EVERY:
                trimmed_t = now.t
                heap.trim()
            if (took := self._now().t - now.t) > _LONG_PASS:
                await let_outputs_catch_up(monitor.outbox.queues.values(), min(took, _LONGEST_CATCH_UP))

    def _listen(self) -> None:
        if self._inotify.handle is not None:
            self._is_listening = True
            self._loop.add_reader(self._inotify.handle, self._on_file_event)

    def _on_file_event(self) -> None:
        self._is_listening = False
        self._loop.remove_reader(self._inotify.handle or 0)
        self._take_events()
        self._loop.call_later(self._pacing.gather_for, self._take_gathered)

    def _take_gathered(self) -> None:
        """While events keep coming, a timer alone wakes the loop. That costs less than listening for each."""
        if self._take_events():
            self._loop.call_later(self._pacing.gather_for, self._take_gathered)
        else:
            self._listen()

    def _take_events(self) -> bool:
        """Returns whether any of them matters."""
        urgency = self._inotify.drain()
        if self._pacing.wants_pass(urgency, time.monotonic()):
            self._wake.set()
        return bool(urgency)

    def _until_after_tick(self) -> float:
        """A tick that is overdue must not make others spin."""
        seconds = self._monitor.tick_t - self._now().t
        return seconds + 2 * _TIMER_SLACK if seconds > 0 else 1.0

    def _set_tick_timer(self) -> None:
        wait = max(0.0, self._monitor.tick_t - self._now().t) + _TIMER_SLACK
        self._tick_timer = self._loop.call_later(wait, self._on_tick)

    def _on_tick(self) -> None:
        if self._is_listening and self._monitor.skip_tick_at_rest(self._now()):
            self._skipped_t = time.monotonic()
            self._set_tick_timer()
        else:
            self._take_events()
            self._wake.set()

    def _on_exit(self) -> None:
        self._pacing.hurry()
        self._take_events()
        self._wake.set()

    def _stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def _reload(self) -> str | None:
        """Returns what is wrong with the new settings, if anything is."""
        try:
            settings = self._load()
            if settings.watch.host != self._settings.watch.host:
                raise UsageError("watch.host changes only on a restart.")
            outputs = _outputs(settings, self._folder)
            if settings.metrics != self._settings.metrics:
                self._serve_metrics(settings)
        except UsageError as error:
            log.error("reload_failed", reason=str(error), effect="the old settings stay in force")
            return str(error)
        self._settings = settings
        self._monitor.configure(settings)
        self._apply(outputs)
        log.info("reloaded")
        return None

    def _status(self) -> Status:
        monitor = self._monitor
        daemon = DaemonView(
            running=True,
            age_s=round(self._now().t - monitor.now.t, 2),
            pid=os.getpid(),
            lag_s=round(monitor.lag(), 3),
            skipped_lines=monitor.runs.skipped_lines,
            outputs={name: copy(queue.view()) for name, queue in monitor.outbox.queues.items()},
        )
        return Status(daemon=daemon, alerts=self._delivery.firing(), runs=monitor.run_views())

    def _status_line(self) -> str:
        monitor = self._monitor
        alerts = [*self._delivery.firing(), *active_findings(monitor.outbox.recent())]
        marks = self._marks()
        return status_line(len(monitor.engine.runs), [marks.mark(alert, monitor.now.wall) for alert in alerts])

    def _serve_metrics(self, settings: Settings) -> None:
        """Raises UsageError, and then leaves the old server running."""
        before = self._metrics
        if settings.metrics.listen:
            from crewwatch.delivery.outputs.metrics_server import MetricsServer

            self._metrics = MetricsServer(settings.metrics.listen, self._figures)
        else:
            self._metrics = None
        if before:
            before.close()

    def _figures(self) -> "Figures":
        from crewwatch.delivery.outputs.metrics import Figures, JobFigures

        engine = self._monitor.engine
        jobs = engine.host.jobs.by_key
        return Figures(
            status=self._status(),
            usage=copy(self._monitor.engine.host.usage),
            usage_by={spender: copy(usage) for spender, usage in self._monitor.engine.host.usage_by.items()},
            announced=self._monitor.announced.copy(),
            findings=active_findings(self._monitor.outbox.recent()),
            jobs=[
                JobFigures(key, engine.origin(key), job.last_success_at, job.next_due_at) for key, job in jobs.items()
            ],
            rules=[*self._settings.policy().catalog.rules, OUTPUT_FAILING.name, MESSAGE_SET_ASIDE.name],
        )
