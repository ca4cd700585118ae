"""What is known of a run. Only the fold changes it.

A *run* is one piece of work, and has *tasks*. The *leader* is the process that drives the run, and a
*worker* is the process that does one task. Each resume begins a new *life* of the run. In a
conversation each prompt begins a new *turn*, within the same life.

Names ending in `_at` are times by the source's wall clock. They are used for durations.
Names ending in `_t` are times by the monitor's own clock. They are used to measure silence.
"""

import math
from collections import Counter, deque
from typing import NamedTuple

from msgspec import field

from crewwatch.core.model.constants import GRACE, LEADER, LONG_DEAD, NEVER
from crewwatch.core.model.facts import (
    DutiesChecked,
    InUnit,
    Leader,
    Located,
    Mark,
    Nested,
    Now,
    Place,
    Problem,
    ProcessEnded,
    RunKey,
    RunStatus,
    StartedBy,
    StopExplained,
)
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.repeats import RepeatedFailures
from crewwatch.core.model.statuses import RUN_ACTIVE, RUN_ENDED, STAGES, TASK_ENDED, RunState, Stage, TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.model.timesheet import Timesheet
from crewwatch.core.model.trees import Tree
from crewwatch.core.model.usage import Usage


class Lives(Mutable):
    """The run's stops and resumes. Lives are numbered from 1."""

    resumed_at: list[float] = field(default_factory=list)
    unlogged_resumes: list[float] = field(default_factory=list)  # those that only the status file has shown so far
    ended_at: float = NEVER  # the end of the latest life that has ended
    stopped: set[int] = field(default_factory=set)  # the lives that were cancelled
    cost_before: float = 0.0  # what the earlier lives used
    tokens_before: int = 0
    stopped_by_person: bool | None = None  # None unless a stop of this life was logged
    # A cache by life, which every fact but a worker's record empties.
    # Without it every aborted task would look at all the others.
    first_failure_at: dict[int, float] = field(default_factory=dict)


class Turn(Mutable):
    """The work since the latest prompt. A run that has no prompts is all turn 0."""

    number: int = 0
    began_at: float = NEVER
    usage: Usage = field(default_factory=Usage)


class Changes(Mutable):
    """When things last changed, by the monitor's clock."""

    status_t: float = NEVER  # the run's status
    any_status_t: float = NEVER  # the run's status, or a task's
    anything_t: float = NEVER
    awaiting_t: float | None = None  # since when the whole run has needed a person


class ReadingState(Mutable):
    """How well the run's files are being read."""

    since: float = 0.0  # when its root was first watched
    unwatched_until: float = 0.0  # when this daemon started
    slept: float = 0.0  # for how long the host slept while no daemon was watching
    caught_up_t: float | None = None  # None while the backlog is being read
    behind: bool = True
    blind: dict[str, str] = field(default_factory=dict)  # what cannot be read, and why
    blind_tasks: dict[str, str] = field(default_factory=dict)  # for those places that are a task's own, the task
    skipped: int = 0  # malformed lines
    gap: bool = False  # records were lost
    vanished_t: float | None = None

    def time_of(self, at: float, now: Now) -> float:
        """When a record was written, by the monitor's clock.

        A live record counts as written now, because wall clocks can step. Only a backlog's timestamps are used.
        We cannot tell whether a sleep of the host came before or after the record, so it is taken as after.
        """
        if self.caught_up_t is not None:
            return now.t
        age = now.wall - at - self.slept
        return now.t - age if age > 0 else now.t

    def watched_for(self, now: Now) -> float:
        """Seconds since the backlog was read."""
        return 0.0 if self.caught_up_t is None else now.t - self.caught_up_t


class LoggedProblem(NamedTuple):
    problem: Problem
    life: int
    seen_t: float


class LoggedMark(NamedTuple):
    mark: Mark
    life: int


class RunLog(Mutable):
    """What the run has logged."""

    first_at: float | None = None
    last_at: float = 0.0
    last_t: float = NEVER
    event_counts: Counter[str] = field(default_factory=Counter)
    problems: dict[tuple[int, str, str], LoggedProblem] = field(default_factory=dict)  # by life, event and task
    marks: dict[str, list[LoggedMark]] = field(default_factory=dict)  # by rule


class Spawns(Mutable):
    """How fast and how deep workers are being started."""

    last_minute: deque[float] = field(default_factory=lambda: deque(maxlen=1000))
    peak: int = 0  # the most in one minute
    peak_at: float = 0.0
    nested: Nested | None = None
    started_by: StartedBy | None = None

    def add(self, at: float) -> None:
        self.last_minute.append(at)
        while abs(at - self.last_minute[0]) >= 60:
            self.last_minute.popleft()
        if len(self.last_minute) >= self.peak:
            self.peak = len(self.last_minute)
            self.peak_at = at


class Leadership(Mutable):
    """The run's leader."""

    named: Leader | None = None  # the latest that a file has named
    background_pids: set[int] = field(default_factory=set)
    alive: bool | None = None
    gone_t: float | None = None
    gone_at: float = 0.0
    lost: dict[int, float] = field(default_factory=dict)  # by life, when the framework reported its death
    tree: Tree = field(default_factory=Tree)

    def forget_sightings(self) -> None:
        self.alive = None
        self.gone_t = None


class Processes(Mutable):
    """Which processes are the run's."""

    owners: dict[int, str] = field(default_factory=dict)  # by pid: a task's id, or LEADER
    sampled_t: float | None = None  # None until this daemon has sampled the run
    sampled: bool = False  # whether any process of it was ever seen
    boot: str = ""
    unit: InUnit | None = None
    places: dict[int, Located] = field(default_factory=dict)  # by the pid as the run gives it
    ended: dict[int, ProcessEnded] = field(default_factory=dict)  # by the pid as the daemon sees it
    stops: dict[int, StopExplained] = field(default_factory=dict)  # likewise

    def outer_pid(self, named: int) -> int:
        """The daemon's pid for one that the run gives. They differ in a container."""
        place = self.places.get(named)
        return place.pid if place else named

    @property
    def container(self) -> str:
        """The name of the container that the run was last seen in, if it has one."""
        return next(reversed(self.places.values())).container if self.places else ""

    def was_contained(self, named: int) -> bool:
        return named in self.places and self.places[named].contained


class Run(Mutable):
    key: RunKey
    info: RunStatus = field(default_factory=lambda: RunStatus(RunState.UNKNOWN, 0.0))
    tasks: dict[str, Task] = field(default_factory=dict)
    active: set[str] = field(default_factory=set)  # the tasks that are running or waiting
    usage: Usage = field(default_factory=Usage)
    timesheet: Timesheet = field(default_factory=Timesheet)
    lives: Lives = field(default_factory=Lives)
    turn: Turn = field(default_factory=Turn)
    changes: Changes = field(default_factory=Changes)
    reading: ReadingState = field(default_factory=ReadingState)
    log: RunLog = field(default_factory=RunLog)
    spawns: Spawns = field(default_factory=Spawns)
    failures: RepeatedFailures = field(default_factory=RepeatedFailures)
    leader: Leadership = field(default_factory=Leadership)
    processes: Processes = field(default_factory=Processes)
    user: str = ""  # who owns its root, if that is known
    repository: str = ""  # that holds its working folder
    commit: str = ""  # as in InRepository
    duties: DutiesChecked | None = None  # of this life

    @property
    def place(self) -> Place:
        unit = self.processes.unit
        service = (unit.name, unit.is_own) if unit else ("", False)
        return Place(self.key.source, self.key.root, self.info.folder, self.repository, self.user, *service)

    @property
    def name(self) -> str:
        return self.info.name or self.key.run

    @property
    def status(self) -> RunState:
        return self.info.status

    @property
    def stage(self) -> Stage:
        """It follows the status, except that a run whose files are gone is over."""
        if self.reading.vanished_t is not None:
            return Stage.OVER
        return STAGES[self.info.status]

    @property
    def over(self) -> bool:
        return self.stage is Stage.OVER

    @property
    def life(self) -> int:
        return len(self.lives.resumed_at) + 1

    def life_of(self, at: float) -> int:
        return 1 + sum(1 for resumed in self.lives.resumed_at if resumed <= at)

    def life_of_task(self, task: Task) -> int:
        """The life that last gave the task work, or the current one if none has."""
        return task.dispatch.life or self.life

    @property
    def shared(self) -> bool:
        """Whether the leader does the run's work itself, and may serve other runs too."""
        return self.leader.named is not None and self.leader.named.shared

    @property
    def current_leader(self) -> Leader | None:
        """The leader of this life. After a resume, files go on naming the old one for a while."""
        named = self.leader.named
        if named and self.life_of(named.at + GRACE) == self.life:
            return named
        return None

    @property
    def written_at(self) -> float:
        """The last sign of life in the run's files."""
        named = self.leader.named
        return max(self.log.last_at, self.info.at, named.at if named else 0.0)

    @property
    def abandoned(self) -> bool:
        """Marked running, but dead since long before anybody watched."""
        dead = self.status in RUN_ACTIVE and not self.leader.alive and not self.processes.owners
        return dead and self.written_at < self.reading.since - LONG_DEAD

    @property
    def blocked_on_person(self) -> bool:
        return self.status is RunState.BLOCKED and bool(self.info.awaits or self.info.asker)

    @property
    def cancelled_by_person(self) -> bool:
        if self.status is not RunState.CANCELLED:
            return False
        if self.lives.stopped_by_person is not None:
            return self.lives.stopped_by_person
        return not self.info.automatic

    def unpriced_models(self) -> list[str]:
        """The models that used tokens, and whose cost nobody knows."""
        used = [each for task in self.tasks.values() for each in task.replies.by_model.items()]
        priced = {model for model, usage in used if usage.cost or usage.has_price}
        return sorted({model for model, usage in used if usage.tokens} - priced)

    def tree_of(self, owner: str) -> Tree:
        return self.leader.tree if owner == LEADER else self.tasks[owner].tree

    def is_background_leader(self, pid: int) -> bool:
        """For a pid as the daemon sees it."""
        return any(self.processes.outer_pid(named) == pid for named in self.leader.background_pids)

    def is_bystander(self, task: Task, life: int | None = None) -> bool:
        """Whether a task was aborted because the run was stopped, or because another task failed first.

        A framework may call such a task failed, although nothing was wrong with it.
        """
        life = life or self.life_of_task(task)
        aborted_at = task.endings.aborted_at.get(life)
        if aborted_at is None:
            return False
        if life in self.lives.stopped:
            return True
        return self._first_failure_at(life) < aborted_at

    def _first_failure_at(self, life: int) -> float:
        """When a task of that life first failed. One that failed by itself counts as earlier than any abort."""
        known = self.lives.first_failure_at
        if life not in known:
            times = [
                task.endings.aborted_at.get(life, NEVER)
                for task in self.tasks.values()
                if life in task.endings.failures or (task.status == TaskState.FAILED and life == self.life)
            ]
            known[life] = min(times, default=math.inf)
        return known[life]

    def settled(self, now: Now) -> bool:
        """Ended long enough ago for all of its files to say so."""
        changed_t = max(self.changes.status_t, self.changes.any_status_t)
        return self.status in RUN_ENDED and now.t - changed_t >= GRACE

    def task_settled(self, task: Task, now: Now) -> bool:
        """Ended long enough ago for all files to say so, and no retry is about to start."""
        if task.status not in TASK_ENDED or now.t - task.status_t < GRACE:
            return False
        if self.over:
            return now.t - self.changes.status_t >= GRACE
        return now.t >= task.dispatch.retry_until_t
