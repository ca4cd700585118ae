"""One pass of the daemon: find, read, sample, judge and record. Time comes from the caller."""

import math
from collections.abc import Callable, Iterator, Sequence

import msgspec

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message, RunView
from crewwatch.core.encoding import encode
from crewwatch.core.engine import Engine
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Fact, Now, RunKey
from crewwatch.core.model.statuses import RunState
from crewwatch.core.model.views import run_view
from crewwatch.core.rules.resources import RSS_GROWTH, RSS_HIGH
from crewwatch.daemon.guard import GuardedSource
from crewwatch.daemon.host_watch import HostWatch
from crewwatch.daemon.open_runs import MAX_OPEN_RUNS, OpenRuns
from crewwatch.daemon.recorder import IDLE, LATER, SOON, Recorder
from crewwatch.daemon.steps import Steps
from crewwatch.jobs.duties import DutyWatch
from crewwatch.jobs.expectations import ScheduleWatch
from crewwatch.jobs.reporting import JobReporter, SummaryMark
from crewwatch.procs.claims import Claim
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.memory import MemoryMeter
from crewwatch.procs.sampler import ProcessSampler
from crewwatch.procs.view import ProcessView
from crewwatch.sources.io.files import why
from crewwatch.sources.registry import FRAMEWORKS, process_traits
from crewwatch.system import fs
from crewwatch.system.watching import Watcher
from crewwatch.usage.days import marked_incomplete
from crewwatch.usage.live import LiveLedger

# The host is at rest this long after the last sign of work. Its headroom is then no longer followed, and only so many
# seconds apart is a tick needed.
_AT_REST_AFTER = 30.0
_TICK_AT_REST = 5.0
# Steps in which nothing happened, which need not be stored soon.
_NO_NEWS = (f.Tick(), f.Sample(leader_alive=True), f.Sample(leader_alive=False), f.Sample())
_A_SLEEP = 5.0
_MEMORY_RULES = frozenset({RSS_HIGH.name, RSS_GROWTH.name})


class ProcessWatch:
    """The facts about runs' processes: regular samples, exits as they happen, and shared memory on demand."""

    def __init__(self, engine: Engine, claim: Callable[[ProcessView], Claim | None], kernel: Kernel) -> None:
        self._engine = engine
        self._meter = MemoryMeter(kernel)
        self.sampler = ProcessSampler(claim, process_traits, kernel)

    def sample(self, now: Now) -> dict[RunKey, list[Fact]]:
        """For the runs whose backlog has been read. Raises OSError if descriptors run out."""
        runs = {key: run for key, run in self._engine.runs.items() if run.reading.caught_up_t is not None}
        measured = self._meter.measure(self._too_large(), self._engine.runs, now)
        facts = self.sampler.sample(runs, now)
        for key in measured.keys() & runs.keys():
            facts[key] = measured[key] + facts.get(key, [])
        return facts

    def _too_large(self) -> Iterator[tuple[RunKey, str]]:
        """The trees for which an alert about memory is held or firing."""
        for key, alert_set in self._engine.lifecycle.alert_sets.items():
            for slot in alert_set.watched:
                if isinstance(key, RunKey) and slot.rule in _MEMORY_RULES:
                    yield key, slot.subject


class Monitor:
    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        watcher: Watcher,
        host: HostWatch,
        now: Now,
        kernel: Kernel,
        slept: float = 0.0,
        uptime: float = math.inf,
    ) -> None:
        self.recorder = recorder
        self.now = now
        self.tick_t = now.t
        self.engine = Engine(settings.policy())
        self.sources = {
            name: GuardedSource(framework, recorder, watcher, lambda: self.now)
            for name, framework in FRAMEWORKS.items()
        }
        self._host = host
        self._processes = ProcessWatch(self.engine, self._claim, kernel)
        self._sampler = self._processes.sampler
        self.ledger = LiveLedger(recorder.folder, settings, recorder.meta("spent", b""), now)
        self._steps = Steps(self.engine, recorder, self.ledger)
        self.outbox = self._steps.outbox
        self.record = self._steps.record
        self.announced = self._steps.announced
        self.runs = OpenRuns(self.sources, self.engine, recorder, self._steps, self._sampler.forget, slept)
        self._sample_t = now.t
        self._tick_was_late = 0.0
        self._ticked_t = now.t
        self._stirred_t = now.t  # when a run was last at work, or an idle one's processes changed
        self._pruning = False
        self._has_problems = False  # at the last tick
        recorder.advance(now)
        recorder.batch.meta["host"] = settings.watch.host
        for job in recorder.jobs():
            self.engine.host.jobs.restore(job)
        self.engine.lifecycle.incidents.restore(recorder.incidents())
        self.engine.start(settings.watch.host, recorder.host_alerts(), now)
        self._steps.take(None, [f.Started(settings.watch.host)], now, 0.0)
        self._schedules = ScheduleWatch(self.engine, self._take_job_facts, now, 0.0 if slept > _A_SLEEP else uptime)
        self._duties = DutyWatch(self.engine, self._take_job_facts, kernel)
        mark = SummaryMark(recorder.meta("summary_schedule", ""), recorder.meta("summary_at", 0.0))
        self.reporter = JobReporter(recorder.folder, self.engine.host.jobs, mark, self._save_summary_mark)
        self._steps.on_job_news = self._schedules.note_news
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._resting_views: dict[int | None, RunView] = {}
        self.recorder.limits = settings.store
        selectors = [(job.name, job.folder, job.unit, job.source) for job in settings.jobs]
        self.recorder.batch.meta["declared_jobs"] = encode(msgspec.json.encode, selectors)
        self.engine.set_policy(settings.policy())
        self._schedules.configure(self.now)
        self.reporter.configure(settings, self.now)
        self.ledger.configure(settings, self.now)
        self.outbox.set_limit(settings.store.outbox)
        for source in self.sources.values():
            source.configure(settings.watch.roots, settings.choices(), discover=settings.watch.discover)

    @property
    def busy(self) -> bool:
        """Whether work is left over, so that the next pass should come at once."""
        return self.runs.busy or self._pruning or any(source.busy for source in self.sources.values())

    @property
    def exits_handle(self) -> int:
        """Readable from when a worker or leader ends until the next pass."""
        return self._sampler.fileno()

    def run_pass(self, now: Now) -> None:
        """File events and leftover work bring passes between the ticks. Only a tick samples and lets time pass."""
        self.now = now
        self.recorder.advance(now)
        is_tick = now.t >= self.tick_t
        if self.recorder.follow_clock_back():
            self._reopen_runs_watched_since_the_future()
        if silenced := self._host.silences(now):
            self._steps.take(None, silenced, now, SOON)
        for source in self.sources.values():
            if is_tick or source.busy:
                self.runs.want(source.scan(now))
        if is_tick:
            self.runs.reconsider_copies()
        self.runs.open_some(now)
        if is_tick:
            self._schedule_tick()
            self._tick_host()
            self.runs.sweep()
        self.runs.read(now, self._sampler.exits(now))
        if is_tick:
            self._tick_runs()
            self._duties.tick(now)
            self._schedules.tick(now, is_behind=self.busy or bool(self.engine.unchecked_runs))
            self.reporter.tick(now, has_caught_up=self._schedules.has_caught_up(now))
            self.runs.close_finished(now)
            if spent := self.ledger.tick(now):
                self.recorder.batch.meta["spent"] = msgspec.json.encode(spent)
                self._steps.take(None, [spent], now, LATER)
        self._commit()
        if is_tick or self._pruning:
            self._pruning = not self.runs.recalling and self.recorder.prune()

    def skip_tick_at_rest(self, now: Now) -> bool:
        """Put off the tick that is due, if no work is going on or can have begun. Returns whether it did."""
        engine = self.engine
        is_needed = (
            now.t - self._ticked_t >= _TICK_AT_REST - 0.1
            or now.t - self._stirred_t < _AT_REST_AFTER
            or len(engine.runs) > len(engine.resting)
            or now.wall >= engine.agenda.next_check_at
            or bool(engine.agenda.late)
            or now.t >= self.recorder.due_t
            or self._sampler.may_have_newcomers()
        )
        if not is_needed:
            self.tick_t += self._tick_period
        return not is_needed

    def close(self) -> None:
        self.ledger.close(self.now)
        self.runs.save_cursors()
        self.recorder.flush(last_chance=True)
        for reader in self.runs.readers.values():
            reader.close()
        self._sampler.close()
        self.recorder.close()

    # The present, for outputs and commands

    def firing(self) -> list[Message]:
        return [alert.message for alert in self.engine.lifecycle.firing() if alert.told]

    def run_views(self) -> list[RunView]:
        """Outputs ask every few seconds, so a resting run's view is kept until its next step."""
        views = []
        kept = self._resting_views
        self._resting_views = {}
        for key, run in self.engine.runs.items():
            if run.status is RunState.UNKNOWN and not run.reading.blind:
                continue
            step = self.engine.resting.get(key)
            view = kept.get(step) or run_view(run, self.now, self.engine.origin(key))
            if step is not None:
                self._resting_views[step] = view
            views.append(view)
        return views

    def cost_today(self) -> float:
        return self.ledger.cost_today

    def usage_by_day(self) -> dict[str, bytes]:
        days = self.ledger.published_days
        return marked_incomplete(days, self.now.wall) if self._settings.mqtt.url and self._has_problems else days

    def lag(self) -> float:
        """How late the last tick was, or how long a run has been catching up."""
        return max(self._tick_was_late, self.runs.lag(self.now))

    # Ticks

    @property
    def _tick_period(self) -> float:
        return min(1.0, self._settings.sampler.interval)

    def _schedule_tick(self) -> None:
        """Ticks keep a steady beat. After one that was very late, the beat starts again from now."""
        self._ticked_t = self.now.t
        self._tick_was_late = self.now.t - self.tick_t
        if self._tick_was_late < self._tick_period / 2:
            self.tick_t += self._tick_period
        else:
            self.tick_t = self.now.t + self._tick_period

    def _tick_host(self) -> None:
        watching = bool(self.engine.lifecycle.alert_sets[None].watched)
        host = self.engine.host
        at_work = len(host.runs) > len(self.engine.resting) or (
            bool(host.runs) and self.now.t - self._stirred_t < _AT_REST_AFTER
        )
        problems = self._problems()
        self._has_problems = bool(problems)
        if facts := self._host.tick(host, problems, self.recorder, self.now, watching=watching, at_work=at_work):
            self._steps.take(None, facts, self.now, IDLE)
        elif self.now.wall >= self.engine.agenda.next_check_at:
            self._steps.take(None, [f.Tick()], self.now, IDLE)

    def _take_job_facts(self, key: RunKey | None, facts: Sequence[Fact]) -> None:
        self._steps.take(key, facts, self.now, SOON)

    def _save_summary_mark(self, mark: SummaryMark) -> None:
        self.recorder.batch.meta.update(summary_schedule=mark.schedule, summary_at=mark.at)
        self.recorder.within(0.0)

    def _problems(self) -> dict[str, str]:
        """The places that cannot be read. A mount that does not answer stands for everything on it."""
        problems = fs.stuck_mounts()
        for source in self.sources.values():
            problems.update((where, reason) for where, reason in source.problems().items() if not fs.is_stuck(where))
        if self.runs.overflowing:
            problems["the host"] = f"over {MAX_OPEN_RUNS:,} runs are live, and the rest wait their turn"
        return problems

    def _tick_runs(self) -> None:
        samples = self._sample() if self._is_time_to_sample() else {}
        for key in self.engine.runs:
            if key in self.engine.resting:
                if key not in samples:
                    continue
                self.runs.readers[key].sweep()
            self._stirred_t = self.now.t
            facts = samples.get(key) or [f.Tick()]
            self._steps.take(key, facts, self.now, IDLE if all(fact in _NO_NEWS for fact in facts) else LATER)

    def _is_time_to_sample(self) -> bool:
        if self.now.t >= self._sample_t - 0.01:
            return True
        return any(run.processes.sampled_t is None and not run.reading.behind for run in self.engine.runs.values())

    def _sample(self) -> dict[RunKey, list[f.Fact]]:
        runs = self.engine.runs
        this_tick_t = self.tick_t - self._tick_period
        self._sample_t = this_tick_t + self._settings.sampler.interval
        try:
            samples = self._processes.sample(self.now)
            self._host.sampling_problem = ""
        except OSError as error:
            samples = {}
            self._host.sampling_problem = f"processes cannot be sampled: {why(error)}"
        self.runs.want(key for key in self._sampler.wanted() - runs.keys() if self.sources[key.source].adopt(key))
        return samples

    def _claim(self, process: ProcessView) -> Claim | None:
        return next(filter(None, (source.claim(process) for source in self.sources.values())), None)

    def _reopen_runs_watched_since_the_future(self) -> None:
        """A run learns when its root was first watched as it is opened."""
        for key, run in list(self.engine.runs.items()):
            if run.reading.since > self.now.wall:
                self.runs.reopen(key)

    def _commit(self) -> None:
        """Store before announcing, so that a crash repeats a message and never changes it."""
        if self.recorder.replaced:
            self._steps.store_again(self.runs.readers)
        if self.now.t >= self.recorder.due_t:
            self.runs.save_cursors()
            self.recorder.flush()
        self.outbox.release()
