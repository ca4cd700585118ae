"""What is known of the host, and of all runs taken together."""

from collections import deque
from typing import NamedTuple

from msgspec import field

from crewwatch.core.jobs.state import Jobs
from crewwatch.core.model import facts as f
from crewwatch.core.model.diagnosis import ErrorKind
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.lineage import Lineage
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.providers import GoodRequests
from crewwatch.core.model.run import Run
from crewwatch.core.model.stats import Trail
from crewwatch.core.model.statuses import Outcome, TaskState
from crewwatch.core.model.usage import Usage
from crewwatch.core.patterns import signature
from crewwatch.core.text import plain_name

# Records older than this when they are read are a backlog, and say nothing of the host now.
_RECENT = 600.0
_SPEND_BUCKET = 5.0
_SPEND_KEPT = 2 * 3600.0
# Each becomes five series in Prometheus. Later ones are added up as OTHERS.
_MAX_SPENDERS = 200


class Spender(NamedTuple):
    project: str
    source: str
    model: str


OTHERS = Spender("other", "other", "other")


class TaskFailure(NamedTuple):
    t: float
    key: RunKey
    run: str
    task: str
    error: str
    signature: str
    cause: ErrorKind


class Host(Mutable):
    name: str = ""
    started: Now = field(default_factory=lambda: Now(0.0, 0.0))
    runs: dict[RunKey, Run] = field(default_factory=dict)
    jobs: Jobs = field(default_factory=Jobs)
    silences: tuple[f.Silence, ...] = ()
    blind: dict[str, str] = field(default_factory=dict)
    sample: f.HostSample | None = None
    memory_trails: dict[str, Trail] = field(default_factory=dict)
    disk_trails: dict[str, Trail] = field(default_factory=dict)
    inode_trails: dict[str, Trail] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)  # by root
    usage: Usage = field(default_factory=Usage)  # since the start
    usage_by: dict[Spender, Usage] = field(default_factory=dict)  # the same, split
    overestimated: dict[Spender, float] = field(default_factory=dict)
    spent: f.Spent | None = None
    spending: dict[float, float] = field(default_factory=dict)  # dollars, by the start of each few seconds
    good_requests: GoodRequests = field(default_factory=GoodRequests)
    lineage: Lineage = field(default_factory=Lineage)
    failures: deque[TaskFailure] = field(default_factory=lambda: deque(maxlen=200))
    no_space: dict[str, TaskFailure] = field(default_factory=dict)  # by root

    def fold(self, fact: f.Fact, now: Now) -> None:
        """Apply one of the host's own facts."""
        match fact:
            case f.HostSample():
                self.sample = fact
                self.memory_trails = _extend(self.memory_trails, fact.memory, now)
                self.disk_trails = _extend(self.disk_trails, fact.disks, now)
                inodes = tuple(pool.inodes for pool in fact.disks if pool.inodes)
                self.inode_trails = _extend(self.inode_trails, inodes, now)
                self._note_mounts(fact.disks)
                self.lineage.update(self.runs, now.wall)
            case f.JobExpected() | f.JobChecked() | f.JobRunBegan() | f.JobRunEnded() | f.JobRunLeft():
                self.jobs.fold(fact)
            case f.Spent():
                self.spent = fact
            case f.Silenced():
                self.silences = fact.silences
            case f.BlindSpot(reason=""):
                self.blind.pop(fact.where, None)
            case f.BlindSpot():
                self.blind[fact.where] = fact.reason

    def note_reply(self, run: Run, reply: f.Reply, project: str, now: Now) -> None:
        if _is_old_backlog(run, reply.at, now):
            return
        if not reply.part and (task := run.tasks.get(reply.task)):
            if reply.outcome is Outcome.OK:
                self.good_requests.note_reply(run, task)
            elif reply.outcome is Outcome.ERROR:
                self.good_requests.note_failure(run, task, reply.at)
        cost = reply.cost.total
        if cost or reply.tokens.total:
            self._count(project, run, reply.model, reply.tokens, cost)
        if cost:
            # By the reply's own time: a daemon that was paused reads many at once.
            bucket_t = (now.t - max(0.0, now.wall - reply.at)) // _SPEND_BUCKET * _SPEND_BUCKET
            while self.spending and (oldest_t := next(iter(self.spending))) <= now.t - _SPEND_KEPT:
                del self.spending[oldest_t]
            self.spending[bucket_t] = self.spending.get(bucket_t, 0.0) + cost

    def note_bill(self, run: Run, bill: f.Billed, project: str, now: Now) -> None:
        if not _is_old_backlog(run, bill.at, now):
            self._count(project, run, bill.model, f.NO_TOKENS, bill.cost - bill.replaces)

    def note_ending(self, run: Run, fact: f.TaskEnded | f.TaskStatus, now: Now) -> None:
        """A failure may show a full disk, or be one of many with the same error."""
        if fact.status != TaskState.FAILED:
            return
        at = fact.at if isinstance(fact, f.TaskEnded) else fact.finished_at or now.wall
        if at < run.reading.since or _is_old_backlog(run, at, now):
            return
        failure = TaskFailure(now.t, run.key, run.name, fact.task, fact.error, signature(fact.error), fact.cause)
        if fact.cause is ErrorKind.DISK:
            self.no_space[run.key.root] = failure
        task = run.tasks.get(fact.task)
        aborted = task is not None and run.life in task.endings.aborted_at
        if isinstance(fact, f.TaskEnded) and fact.error and not aborted:
            self.failures.append(failure)

    def _count(self, project: str, run: Run, model: str, tokens: f.TokenCount, cost: float) -> None:
        """A counter in Prometheus must never fall, so what a bill takes off is taken from the next costs."""
        spender = Spender(project, run.key.source, model and plain_name(model, OTHERS.model))
        if spender not in self.usage_by and len(self.usage_by) >= _MAX_SPENDERS:
            spender = OTHERS
        cost -= self.overestimated.pop(spender, 0.0)
        if cost < 0:
            self.overestimated[spender] = -cost
            cost = 0.0
        self.usage.add(tokens, cost)
        (self.usage_by.get(spender) or self.usage_by.setdefault(spender, Usage())).add(tokens, cost)

    def _note_mounts(self, disks: tuple[f.Pool, ...]) -> None:
        mounts = {root: pool.name for pool in disks for root in pool.roots}
        full = {pool.name for pool in disks if pool.is_full}
        # A run that failed for lack of space has ended, and no longer says which file systems it needs.
        for root in self.no_space.keys() & self.mounts.keys():
            if root not in mounts or self.mounts[root] in full:
                mounts[root] = self.mounts[root]
        for pool in disks:
            if pool.is_full:
                mounts.update((root, pool.name) for root in pool.needed_by if mounts.get(root) not in full)
        self.mounts = mounts

    def mount_of(self, root: str) -> str:
        """The file system that holds a root, or else a full one that its runs need.

        Until a root's file system has been sampled, the root stands for it.
        """
        return self.mounts.get(root, root)


def _is_old_backlog(run: Run, at: float, now: Now) -> bool:
    return run.reading.caught_up_t is None and now.wall - at > _RECENT


def _extend(trails: dict[str, Trail], pools: tuple[f.Pool, ...], now: Now) -> dict[str, Trail]:
    kept = {pool.name: trails.get(pool.name) or Trail() for pool in pools}
    for pool in pools:
        kept[pool.name].add(now.t, pool.free)
    return kept
