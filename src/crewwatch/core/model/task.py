"""What is known of one task of a run. Only the fold changes it. `run.py` explains the words."""

from msgspec import field

from crewwatch.core.model.constants import NEVER, RESUME_WAIT
from crewwatch.core.model.diagnosis import UNDIAGNOSED, Diagnosis
from crewwatch.core.model.facts import Cost, Now, SpawnFailed, TaskEnded, TaskStatus, TurnEnded
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.repeats import Repeats
from crewwatch.core.model.statuses import TASK_ACTIVE, TASK_ENDED, Outcome, Phase, TaskState, TurnOutcome
from crewwatch.core.model.streaks import Storm, Streaks
from crewwatch.core.model.timeline import Durations, Timeline
from crewwatch.core.model.trees import Tree
from crewwatch.core.model.usage import Usage


class Worker(Mutable):
    """A process that does, or did, the task's work."""

    pid: int
    life: int
    spawned_at: float
    named_at: float  # when a file last tied this pid to the task
    exited_at: float | None = None
    exited_t: float = NEVER
    code: int | None = None
    signal: str = ""
    stopped: bool = False  # the framework ended it
    over_limit: str = ""  # the name of a limit of the framework's that it had reached
    unlisted: bool = False  # no file names it


class Dispatch(Mutable):
    """How the task was last given work."""

    life: int = 0  # the life of the run in which that happened; 0 if it never has
    turn: int = 0
    count: int = 0  # starts in that life
    spawns: int = 0  # workers since the latest start
    in_process: bool = False  # it runs inside the leader, with no worker of its own
    retry_until_t: float = NEVER  # until then, a failure may still be retried


class TaskEndings(Mutable):
    """How the task ended badly. The dictionaries are by life."""

    failures: dict[int, TaskEnded] = field(default_factory=dict)
    aborted_at: dict[int, float] = field(default_factory=dict)
    spawn_failures: dict[int, SpawnFailed] = field(default_factory=dict)
    empty_result: bool = False
    turns: list[TurnEnded] = field(default_factory=list)  # the latest turns that failed or died
    last_turn: TurnEnded | None = None  # however it ended
    files_ended: bool = False  # no process can be asked, so that turn is taken for the end


class Question(Mutable):
    """The task's latest question to a person."""

    asked_at: float = NEVER
    answered_at: float = NEVER
    waiting_t: float | None = None  # None unless it is open


class TaskActivity(Mutable):
    """Signs of life."""

    recorded_at: float | None = None  # the worker's own latest record
    progress_t: float = NEVER  # the latest sign in any file
    success_t: float = NEVER  # the latest sign that was more than a failed request to the model
    busy_t: float = NEVER  # the latest sign from its processes: bytes received, or a tool using CPU
    excused: bool = False  # its silence is no stall
    lingering: bool = False  # it has given its last answer, and has yet to exit


class Replies(Mutable):
    """What the model has answered."""

    count: int = 0
    errors: int = 0
    model: str = ""
    provider: str = ""
    asked_at: float = NEVER  # about when the latest reply's request was sent
    last_outcome: Outcome | None = None
    last_error: str = ""
    last_diagnosis: Diagnosis = UNDIAGNOSED
    storms: Streaks[Storm] = field(default_factory=Streaks)
    cost: Cost = field(default_factory=Cost)
    by_model: dict[str, Usage] = field(default_factory=dict)


class Calls(Mutable):
    """The task's tool calls."""

    requested: int = 0  # as counted in replies
    results: int = 0
    before_turn: int = 0  # `total` when the current turn began
    open: int = 0
    opened_t: float = NEVER  # when the oldest of the open calls began
    opened_cpu: float = 0.0  # the CPU seconds of the task's processes at that time
    polls: bool = False  # the latest call waits on purpose
    tool: str = ""  # the latest, from the worker's own records
    logged_tool: str = ""  # the current one, from the run's event log
    handed_in: bool = False  # one of the latest reply's calls handed in the task's result
    awaits_reply: bool = False  # a call has begun since the latest reply, so that reply was no answer
    repeats: Repeats = field(default_factory=Repeats)

    @property
    def total(self) -> int:
        """Some formats name no calls in their replies, so calls that were seen to finish count too."""
        return max(self.requested, self.repeats.count)


class Task(Mutable):
    id: str
    listing: TaskStatus  # what the run's task list last said of it
    listed: bool = False  # whether its status follows that list; if not, it follows the event log
    status: str = TaskState.QUEUED
    status_t: float = NEVER
    role: str = ""
    opaque: bool = False  # it keeps no log of its own
    parent: str = ""
    delegates: set[str] = field(default_factory=set)  # the active tasks that it has started
    worker: Worker | None = None  # the latest of `workers`
    workers: dict[int, Worker] = field(default_factory=dict)
    dispatch: Dispatch = field(default_factory=Dispatch)
    timeline: Timeline = field(default_factory=Timeline)
    endings: TaskEndings = field(default_factory=TaskEndings)
    question: Question = field(default_factory=Question)
    activity: TaskActivity = field(default_factory=TaskActivity)
    replies: Replies = field(default_factory=Replies)
    calls: Calls = field(default_factory=Calls)
    usage: Usage = field(default_factory=Usage)
    tree: Tree = field(default_factory=Tree)

    @property
    def started_at(self) -> float | None:
        return self.timeline.started_at or self.listing.started_at

    @property
    def ended_at(self) -> float | None:
        if self.status not in TASK_ENDED:
            return None
        return self.timeline.ended_at or self.listing.finished_at

    @property
    def phase(self) -> Phase:
        if self.status in TASK_ACTIVE:
            if self.question.waiting_t is not None:
                return Phase.WAITING
            if self.activity.lingering:
                return Phase.FINISHING
            return self._phase_between_workers() or self._phase_at_work()
        if self.status in TASK_ENDED:
            return Phase.DONE
        return Phase.IDLE if self.status == TaskState.IDLE else Phase.QUEUED

    def _phase_between_workers(self) -> Phase | None:
        """None unless the latest worker is gone."""
        worker = self.worker
        if worker is None:
            return None
        started_at = self.started_at or NEVER
        if worker.exited_at is not None:
            return Phase.SLOT if started_at > worker.exited_at else Phase.FINISHING
        # A cancel or a dead leader logs no exit, so the worker may belong to an earlier life.
        if worker.life < self.dispatch.life and (self.activity.recorded_at or NEVER) < started_at:
            return Phase.SLOT
        return None

    def _phase_at_work(self) -> Phase:
        """From the worker's own records if it has any, and else from the run's event log."""
        recorded_at = self.activity.recorded_at
        if recorded_at is not None:
            if self.worker is None or recorded_at >= self.worker.spawned_at:
                return Phase.TOOL if self.calls.open else Phase.MODEL
        elif self.opaque:
            return Phase.WORKING
        elif self.timeline.gap_from is not None:
            return Phase.TOOL if self.calls.logged_tool else Phase.MODEL
        return Phase.STARTUP if self.worker or self.dispatch.in_process else Phase.SLOT

    @property
    def current_tool(self) -> str:
        if self.phase is not Phase.TOOL:
            return ""
        return self.calls.tool or self.calls.logged_tool

    @property
    def has_empty_result(self) -> bool:
        return self.endings.empty_result or self.listing.result_bytes == 0

    def durations(self) -> Durations:
        # An agent of a conversation starts again with each turn.
        started_at = self.timeline.first_started_at if self.endings.last_turn else self.started_at
        return self.timeline.durations(started_at, self.ended_at)

    def silence(self, now: Now) -> float:
        """Seconds since the last sign of life."""
        return max(0.0, now.t - max(self.activity.progress_t, self.activity.busy_t))

    def may_be_resumed(self, now: Now) -> bool:
        """Whether it has only just put off a call, so that whoever approves that may be about to resume it."""
        ended = self.endings.last_turn
        return ended is not None and ended.outcome is TurnOutcome.DEFERRED and 0 <= now.wall - ended.at < RESUME_WAIT

    def note_progress(self, t: float) -> None:
        self.activity.progress_t = max(self.activity.progress_t, t)

    def note_fresh_start(self, t: float) -> None:
        """The task has been given work or an answer, so what failed before that no longer counts as a stall."""
        self.note_progress(t)
        self.activity.success_t = max(self.activity.success_t, t)

    def join_turn(self, number: int) -> None:
        if self.dispatch.turn != number:
            self.dispatch.turn = number
            self.calls.before_turn = self.calls.total
