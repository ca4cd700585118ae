"""One look at the processes of all open runs: what changed in them since the last."""

from collections.abc import Callable, Iterator, Mapping

from crewwatch.core.model.constants import LEADER, NEVER
from crewwatch.core.model.facts import Booted, Exited, Fact, Now, Proc, RunKey, Sample, TaskEnded
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage, TaskState
from crewwatch.core.model.task import Task, Worker
from crewwatch.core.text import signal_of
from crewwatch.procs.births import Births
from crewwatch.procs.claims import Claim, ProcessTraits
from crewwatch.procs.endings import ProcessEndings
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.locate import Locator
from crewwatch.procs.naming import Naming
from crewwatch.procs.ownership import Ownership
from crewwatch.procs.stat import HZ, Stat, read_stat
from crewwatch.procs.streams import Streams
from crewwatch.procs.tracked import ProcessOwner, ProcessTable, RunNews, Tracked
from crewwatch.procs.view import ProcessView

# The processes of an idle run are read this often, and the run hears only of changes larger than these.
_IDLE_EVERY = 5.0
_IDLE_CPU_SECONDS = 0.25  # between two reads
_IDLE_MEMORY = 32_000_000  # since it last heard


class ProcessSampler:
    """`ownership` and `naming` decide whose a process is. This puts the pieces in order and makes the facts."""

    def __init__(
        self,
        claim: Callable[[ProcessView], Claim | None],
        traits: Callable[[RunKey], ProcessTraits],
        kernel: Kernel,
    ) -> None:
        self._kernel = kernel
        self._traits = traits
        self._boot = kernel.boot_id()
        self._table = ProcessTable(kernel.proc)
        births = Births(kernel.proc)
        self._ownership = Ownership(self._table, births, claim, self._view)
        self._naming = Naming(self._table, self._ownership, Locator(births, self._look_up), self._look_up)
        self._streams = Streams(kernel, self._table, traits)
        self._endings = ProcessEndings(kernel, self._table, self._view)
        self._restored: set[RunKey] = set()
        self._resting: dict[RunKey, float] = {}  # idle and quiet runs, each with when it last changed
        self._stirred: set[RunKey] = set()  # runs whose processes did something that even an idle run must hear of
        self._idle_t = NEVER
        self._uptime = 0.0
        self._uptime_before = 0.0
        self._booted_at = 0.0

    def wanted(self) -> set[RunKey]:
        """Runs that marked processes name, and that are not being sampled."""
        return self._ownership.wanted()

    def may_have_newcomers(self) -> bool:
        """Whether a process has begun since the last sample, or is so young that it may yet become an agent."""
        try:
            return self._ownership.may_have_newcomers()
        except OSError:
            return True

    def fileno(self) -> int:
        """Readable as soon as a worker or leader ends, until `exits` or `sample` is called."""
        return self._endings.fileno()

    def exits(self, now: Now) -> dict[RunKey, list[Fact]]:
        """The ends of workers and leaders, without waiting for the next sample."""
        found = {}
        for key in {key for process in self._endings.check(now) for key in process.owners}:
            news = self._table.news[key]
            found[key] = news.facts
            news.facts = []
            self._resting.pop(key, None)
        return found

    def sample(self, runs: Mapping[RunKey, Run], now: Now) -> dict[RunKey, list[Fact]]:
        """Each run's facts, ending with its sample. An idle run with no news is left out.

        Raises OSError if descriptors run out.
        """
        self._uptime_before = self._uptime
        self._uptime = self._kernel.uptime()
        self._booted_at = now.wall - self._uptime
        self._endings.check(now)
        awake = {key: run for key, run in runs.items() if self._resting.get(key) != run.changes.anything_t}
        self._refresh(runs, runs.keys() - awake.keys(), now)
        for key in awake.keys() - self._restored:
            self._restore(runs[key])
        self._ownership.find_new(now)
        for key, run in awake.items():
            self._naming.update(run, self._traits(key), now)
        self._ownership.take_strays(runs)
        for pid in self._endings.follow_table(now.t):
            self._streams.forget(pid)
        receiving = self._streams.receiving(awake, now)
        for key, news in self._table.news.items():
            if key in runs and (news.gone or news.facts or news.joined):
                self._stirred.add(key)
        due = awake.keys() | (self._stirred & runs.keys())
        return {key: self._facts(run, receiving.get(key, set()), now) for key, run in runs.items() if key in due}

    def forget(self, key: RunKey) -> None:
        self._restored.discard(key)
        self._stirred.discard(key)
        self._resting.pop(key, None)
        self._naming.forget(key)
        self._endings.forget(key)
        for pid, process in list(self._table.named.items()):
            if key in process.owners and len(process.owners) > 1:
                self._ownership.let_go(pid, key)
        self._table.forget(key)

    def close(self) -> None:
        for key in list(self._restored):
            self.forget(key)
        for pid in self._endings.follow_table(NEVER):
            self._streams.forget(pid)

    def _view(self, pid: int, stat: Stat) -> ProcessView:
        return ProcessView(self._kernel.proc, pid, stat, self._booted_at)

    def _look_up(self, pid: int) -> ProcessView | None:
        stat = read_stat(self._kernel.proc, pid)
        return self._view(pid, stat) if stat else None

    def _refresh(self, runs: Mapping[RunKey, Run], resting: set[RunKey], now: Now) -> None:
        if now.t - self._idle_t >= _IDLE_EVERY - 0.1:
            self._idle_t = now.t
            resting = set()
        changes, gone = self._table.refresh(resting)
        for process in gone:
            self._endings.report(process, now)
            self._table.remove(process)
        for process, before in changes:
            if process.stat.zombie:
                self._endings.report(process, now)
            elif process.stat.name != before.name:
                self._ownership.offer_again(process)
            for key, owner in process.owners.items():
                run = runs.get(key)
                if run and run.stage is Stage.IDLE and _is_notable(process, before, run, owner):
                    self._stirred.add(key)

    def _restore(self, run: Run) -> None:
        """Take up the processes that the run had before a restart."""
        self._restored.add(run.key)
        self._naming.restore(run)
        news = self._table.news[run.key]
        owners = run.processes.owners
        for pid, task in owners.items():
            proc = run.tree_of(task).procs[pid]
            stat = self._table.stat(pid)
            if stat and stat.start == proc.start and run.processes.boot == self._boot:
                self._ownership.give(pid, stat, run.key, ProcessOwner(task, proc.role))
            else:
                news.gone.append(pid)
        for pid, task in owners.items():
            process = self._table.tracked.get(pid)
            if task == LEADER or process is None or run.key not in process.owners:
                continue
            # The search from a parent covers its children.
            if process.is_named or not self._table.owner(process.stat.ppid, run.key):
                self._ownership.take_descendants(pid, run.key, task)
        if run.processes.boot != self._boot:
            news.facts.append(Booted(self._boot))

    def _facts(self, run: Run, receiving: set[str], now: Now) -> list[Fact]:
        # One more sample follows the last stir, so that an idle run's use of CPU falls back to nothing.
        if run.stage is Stage.IDLE and run.key not in self._stirred:
            self._resting[run.key] = run.changes.anything_t
        else:
            self._resting.pop(run.key, None)
        self._stirred.discard(run.key)
        news = self._table.news.pop(run.key, None) or RunNews()
        changed = tuple(self._proc(self._table.tracked[pid], run.key) for pid in news.changed)
        sample = Sample(changed, tuple(news.gone), tuple(sorted(receiving)), self._naming.leader_alive(run))
        return [*_unlisted_endings(run, now), *news.facts, sample]

    def _proc(self, process: Tracked, key: RunKey) -> Proc:
        stat = process.stat
        owner = process.owners[key]
        borrowed = len(process.owners) > 1 and self._is_borrowed(process, key)
        return Proc(
            process.pid,
            stat.ppid,
            stat.start,
            stat.name,
            owner.task,
            owner.role,
            rss=0 if borrowed else stat.rss,
            own=stat.own,
            # A leader's children are charged to their tasks.
            reaped=0.0 if owner.task == LEADER else stat.reaped - process.foreign,
            zombie=stat.zombie,
            old=not self._uptime_before or stat.start / HZ < self._uptime_before - 2,
            suspended=stat.suspended,
            borrowed=borrowed,
        )

    def _is_borrowed(self, process: Tracked, key: RunKey) -> bool:
        """A worker that serves several runs is charged to the run that it leads, or else to the first."""
        if not self._traits(key).outlives_runs:
            return False
        leads = any(owner.role == "leader" for owner in process.owners.values())
        return leads or key != next(iter(process.owners))


def _is_notable(process: Tracked, before: Stat, run: Run, owner: ProcessOwner) -> bool:
    """Whether a change is more than the jitter of a process that waits."""
    stat = process.stat
    told = run.tree_of(owner.task).procs.get(process.pid) if process.pid in run.processes.owners else None
    if told is None or stat.zombie != told.zombie:
        return True
    if told.borrowed:
        return False
    used = stat.own + stat.reaped - before.own - before.reaped
    return used >= _IDLE_CPU_SECONDS or abs(stat.rss - told.rss) >= _IDLE_MEMORY


def _unlisted_endings(run: Run, now: Now) -> Iterator[Fact]:
    """A task that no file tells of ends with its worker's process, once the run's last sample no longer has that."""
    for name in sorted(run.active):
        task = run.tasks[name]
        if task.worker and task.worker.unlisted and not task.tree.has_worker:
            yield from _unlisted_ending(run, task, task.worker, now)


def _unlisted_ending(run: Run, task: Task, worker: Worker, now: Now) -> Iterator[Fact]:
    ended = run.processes.ended.get(run.processes.outer_pid(worker.pid))
    at = ended.at if ended else now.wall
    code = ended.code if ended else None
    signal = (ended.signal or signal_of(code)) if ended else ""
    # A leader sends SIGTERM to a worker that lingers after its answer, and nothing records that it did.
    dismissed = signal == "SIGTERM"
    interrupted = run.leader.alive is False or run.life in run.lives.stopped
    yield Exited(task.id, at, worker.pid, code, signal, stopped=dismissed or interrupted)
    if interrupted:
        yield TaskEnded(task.id, at, TaskState.CANCELLED)
    elif (code or signal) and not dismissed:
        yield TaskEnded(task.id, at, TaskState.FAILED, "its worker keeps no log that could say why")
    else:
        yield TaskEnded(task.id, at, TaskState.COMPLETED)
