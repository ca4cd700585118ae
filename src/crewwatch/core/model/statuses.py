"""The states of runs, tasks and replies. Their values are stored and published, so they never change."""

from enum import Enum, StrEnum, auto


class RunState(StrEnum):
    UNKNOWN = "unknown"
    QUEUED = "queued"
    PLANNING = "planning"
    RUNNING = "running"
    IDLE = "idle"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"


class Stage(Enum):
    """What is expected of a run."""

    UNKNOWN = auto()  # no status has been read
    ACTIVE = auto()  # it should be making progress, so silence and deaths are trouble
    IDLE = auto()  # it waits for its next prompt, so only its processes are judged
    OVER = auto()  # nothing more happens unless somebody resumes it


STAGES = {
    RunState.UNKNOWN: Stage.UNKNOWN,
    RunState.QUEUED: Stage.ACTIVE,
    RunState.PLANNING: Stage.ACTIVE,
    RunState.RUNNING: Stage.ACTIVE,
    RunState.IDLE: Stage.IDLE,
    RunState.COMPLETED: Stage.OVER,
    RunState.FAILED: Stage.OVER,
    RunState.CANCELLED: Stage.OVER,
    RunState.BLOCKED: Stage.OVER,
}
RUN_ACTIVE = frozenset(state for state, stage in STAGES.items() if stage is Stage.ACTIVE)
RUN_ENDED = frozenset(state for state, stage in STAGES.items() if stage is Stage.OVER)


class TaskState(StrEnum):
    """A framework may use other words too. They are shown as they are, and count as neither active nor ended."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    IDLE = "idle"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    NEEDS_ATTENTION = "needs_attention"


TASK_ACTIVE = frozenset({TaskState.RUNNING, TaskState.WAITING})
TASK_ENDED = frozenset(
    {TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELLED, TaskState.SKIPPED, TaskState.NEEDS_ATTENTION}
)


class StopCause(StrEnum):
    """What ended a process from outside. The values are stored and published, so they never change."""

    TIMEOUT_COMMAND = "timeout_command"
    UNIT_TIME_LIMIT = "unit_time_limit"
    UNIT_WATCHDOG = "unit_watchdog"
    UNIT_STOPPED = "unit_stopped"
    UNIT_OOM = "unit_oom"  # of any process in the unit
    CGROUP_OOM = "cgroup_oom"
    REBOOT = "reboot"


class Phase(StrEnum):
    """What a task is doing now."""

    QUEUED = "queued"
    SLOT = "slot"  # waiting to be given a worker
    STARTUP = "startup"
    MODEL = "model"
    TOOL = "tool"
    WORKING = "working"  # its worker keeps no log, so we cannot tell on what
    WAITING = "waiting"  # for a person
    IDLE = "idle"
    FINISHING = "finishing"  # its worker has ended or has given its last answer, and it is still running
    DONE = "done"


class Outcome(StrEnum):
    """How a model's reply ended."""

    OK = "ok"
    EMPTY = "empty"
    ERROR = "error"
    ABORTED = "aborted"
    CUT_OFF = "cut_off"  # it hit the limit on output tokens


class TurnOutcome(StrEnum):
    """How a turn of a conversation ended."""

    FINISHED = "finished"
    EMPTY = "empty"  # its answer was
    CUT_OFF = "cut_off"  # its answer hit the limit on output tokens, or its stream broke
    NO_ANSWER = "no_answer"  # the model had a tool's result, and the job ended quietly without its reply
    HANDED_IN = "handed_in"  # a tool took the result, in place of an answer
    HOOK_ENDED = "hook_ended"  # a hook ended it on purpose
    COMMAND_RAN = "command_ran"  # the prompt was one of the agent's own commands, which needs no model
    BLOCKED = "blocked"  # the prompt never reached the model
    DEFERRED = "deferred"  # a call was put off, to be approved before the job is resumed
    INTERRUPTED = "interrupted"  # by a person
    STOPPED = "stopped"  # the agent gave up on a signal that no person at a terminal sent
    FAILED = "failed"  # on an error or a limit
    DIED = "died"  # its process ended first
    UNKNOWN = "unknown"  # its records stop, and no process can be asked


class Closing(StrEnum):
    """What the wording of an answer suggests."""

    PLAIN = ""
    MORE_WORK = "more_work"  # it announces what the agent will do next
    CALL_AS_TEXT = "call_as_text"
    GIVES_UP = "gives_up"
    CLAIMS_CHANGE = "claims_change"  # it says that a file was saved


class CostBasis(StrEnum):
    REPORTED = "reported"  # by the agent
    ESTIMATED = "estimated"  # some or all of it is from list prices
    UNKNOWN = "unknown"


class ProblemKind(StrEnum):
    """The kinds of trouble that a framework logs. Each has its own severity, under the rule `run_problem`."""

    TIMEOUT = "timeout"
    ABORT = "abort"
    PLAN = "plan"
    ATTENTION = "attention"
    LOG = "log"
    PHASE = "phase"
    RECOVERY = "recovery"
    GUARD = "guard"
    NOTE = "note"
