"""The table of causes: which alerts explain which, so that one incident is one page.

These rows are about the shared rules. A framework's own rule joins a row by declaring a role that the row names.
A framework adds rows only for what no shared row says.
"""

import math
from enum import Enum, IntEnum, auto

from msgspec import Struct

from crewwatch.core.rules.base import CauseRole
from crewwatch.core.rules.breach import Label

# A condition that has just resolved still explains what follows from it.
AFTERMATH = 10.0
# A provider's trouble reaches a run's tasks one after another, so one page stands for this long.
OUTAGE = 600.0
# When a provider is back, other runs may take this long to try it again.
_RECOVERY = 60.0
# Across runs, a cause explains only what began within this long of its own start.
NEAR = 600.0
# A disk is reported before it is full, and a worker that hangs on it is timed out some 10 minutes after that.
_DISK_FILLS_WITHIN = 1800.0


class Action(Enum):
    MUTE = auto()  # the effect is stored and not announced
    LOWER = auto()  # the effect is still news, but it is announced as medium instead of high


class Notice(IntEnum):
    """How much notice a person has had of an alert. A silenced alert counts as if it had been announced."""

    LOW = auto()  # a note, or nothing at all
    MEDIUM = auto()
    PAGE = auto()  # a page for it, or for its own cause
    OWN_PAGE = auto()  # a page for this very alert, and really sent


class Cause(Struct, frozen=True, kw_only=True):
    """One row. Alerts are named as `rule`, as `rule:variety` for one variety of a rule, or by a role."""

    name: str
    causes: tuple[str | CauseRole, ...]
    effects: tuple[str | CauseRole, ...]
    same: tuple[Label, ...]  # both alerts must have these labels, with equal values
    reason: str
    action: Action = Action.MUTE
    needs: Notice = Notice.LOW  # of the cause, which besides must have had at least as much as the effect would
    after_resolving: float = AFTERMATH  # how long a condition still counts
    finding_lasts: float = math.inf  # how long a finding counts
    # How soon after the cause's start an effect must have begun. This keeps a condition that fires for days
    # from hiding everything that follows. With Label.SERVICE, no good reply may lie between the two starts.
    begins_within: float = math.inf
    # The effects can also explain the causes, by this row or another. Whichever is raised first then
    # explains the other, and this row has no say in the order in which they are raised.
    mutual: bool = False


SAME_RUN = (Label.RUN,)
SAME_TASK = (Label.RUN, Label.TASK)
SAME_FAULT = (Label.USER, Label.ROUTE, Label.SERVICE, Label.FAULT)
FALSE_SUCCESS = ("false_completion:task", "zero_output_completion")
# These only say again, for the whole run, that something in it went wrong.
_SUMMARIES = (
    "run_not_completed",
    "high_failure_rate",
    "false_completion:run",
    "run_problem:phase",
    "run_problem:recovery",
)
_TIMEOUTS = ("stalled", "run_problem:timeout", "task_failed:timeout")
_SHORT_OF_ROOM = (*_TIMEOUTS, "rss_high", "rss_growth")
_KILLS = ("worker_died:kill", "leader_died:kill")
_PROVIDER_DOWN = ("api_error_storm", "stalled:model")
PROVIDER_FAILURES = (*_PROVIDER_DOWN, "task_failed", *FALSE_SUCCESS)


def repeats_of(rule: str, reason: str) -> Cause:
    """The row that makes a burst of one rule's findings in one run, with one symptom, a single page."""
    return Cause(
        name=f"{rule}_burst",
        causes=(rule,),
        effects=(rule,),
        same=(Label.RUN, Label.SYMPTOM),
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        finding_lasts=AFTERMATH,
        mutual=True,
        reason=reason,
    )


# This row is not in the table, which looks at the alerts of open runs: `incidents` offers it for as long as one lasts.
REFUSAL_GOES_ON = Cause(
    name="refusal_goes_on",
    causes=(),
    effects=(),
    same=SAME_FAULT,
    action=Action.LOWER,
    needs=Notice.OWN_PAGE,
    reason="A login or a limit stops every job that uses it, until it resets or a reply is good.",
)

SHARED_CAUSES = (
    Cause(
        name="memory_shortage",
        causes=("memory_exhaustion:host",),
        effects=_SHORT_OF_ROOM,
        same=(),
        begins_within=NEAR,
        reason="A host that is short of memory slows everything, and the page names the task that is growing.",
    ),
    Cause(
        name="memory_kills",
        causes=("memory_exhaustion:host",),
        effects=_KILLS,
        same=(),
        action=Action.LOWER,
        reason="The OOM killer probably did it.",
    ),
    Cause(
        name="cgroup_shortage",
        causes=("memory_exhaustion:cgroup",),
        effects=_SHORT_OF_ROOM,
        same=SAME_RUN,
        reason="A cgroup that is short of memory slows the run that fills it.",
    ),
    Cause(
        name="cgroup_kills",
        causes=("memory_exhaustion:cgroup",),
        effects=_KILLS,
        same=SAME_RUN,
        action=Action.LOWER,
        reason="The cgroup's OOM killer probably did it.",
    ),
    Cause(
        name="full_disk",
        causes=("disk_exhaustion",),
        effects=(*_SHORT_OF_ROOM, "repeated_error"),
        same=(Label.MOUNT,),
        begins_within=_DISK_FILLS_WITHIN,
        reason="On a full disk logs stop, and what tasks cannot write piles up in memory.",
    ),
    Cause(
        name="no_space",
        causes=("disk_exhaustion",),
        effects=("task_failed:disk", CauseRole.FOLLOWS_FULL_DISK),
        same=(Label.MOUNT,),
        reason="Nothing can be written to a full disk.",
    ),
    Cause(
        name="run_lost",
        causes=("leader_died", "run_vanished"),
        effects=(
            "stalled",
            "worker_died",
            "task_failed",
            "graph_deadlock",
            "waiting_for_human",
            "run_problem:timeout",
            CauseRole.FOLLOWS_LOST_RUN,
        ),
        same=SAME_RUN,
        reason="Without its leader or its files, nothing in a run can go on.",
    ),
    Cause(
        name="run_aborted",
        causes=("run_problem:abort",),
        effects=("leader_died", "worker_died", "task_failed"),
        same=SAME_RUN,
        needs=Notice.PAGE,
        reason="A run that hits a limit ends its own processes.",
    ),
    Cause(
        name="dead_worker",
        causes=("worker_died",),
        effects=("task_failed", *FALSE_SUCCESS, CauseRole.FOLLOWS_DEAD_WORKER),
        same=SAME_TASK,
        reason="The page for the worker says how its task ended.",
    ),
    Cause(
        name="errors_stall_task",
        causes=("api_error_storm",),
        effects=("stalled:model",),
        same=SAME_TASK,
        after_resolving=0.0,
        reason="The task is retrying, or waiting to.",
    ),
    Cause(
        name="loop_is_no_progress",
        causes=("tool_loop", "no_progress"),
        effects=("no_progress",),
        same=SAME_TASK,
        reason="One alert is enough to say that a task is getting nowhere.",
    ),
    Cause(
        name="errors_end_task",
        causes=("api_error_storm", CauseRole.RETRIES),
        effects=("task_failed",),
        same=SAME_TASK,
        needs=Notice.PAGE,
        reason="The task gave up on the provider, or ran out of attempts.",
    ),
    Cause(
        name="trouble_ends_task",
        causes=("api_error_storm", "stalled", "tool_loop", "no_progress"),
        effects=("task_failed", *FALSE_SUCCESS),
        same=SAME_TASK,
        action=Action.LOWER,
        reason="You were paged for this task, and this only says how it ended.",
    ),
    Cause(
        name="timeout_ends_task",
        causes=("run_problem:timeout",),
        effects=("task_failed", *FALSE_SUCCESS),
        same=SAME_TASK,
        action=Action.LOWER,
        mutual=True,
        reason="You were paged for the timeout, and this only says how the task ended.",
    ),
    Cause(
        name="timeout_of_troubled_task",
        causes=("worker_died", "task_failed", *FALSE_SUCCESS, "stalled", CauseRole.ENDS_TASK),
        effects=("run_problem:timeout",),
        same=SAME_TASK,
        needs=Notice.PAGE,
        reason="The timeout adds nothing to the task's own page.",
    ),
    Cause(
        name="no_output",
        causes=("zero_output_completion",),
        effects=("false_completion:task",),
        same=SAME_TASK,
        reason="Both say that the task did no work, and the first is more exact.",
    ),
    Cause(
        name="loop_makes_calls",
        causes=("tool_loop", "no_progress"),
        effects=("tool_churn",),
        same=SAME_TASK,
        after_resolving=math.inf,
        reason="The loop made those calls.",
    ),
    Cause(
        name="failure_ends_run",
        causes=(
            "worker_died",
            "task_failed",
            "zero_output_completion",
            "leader_died",
            "run_vanished",
            "spawn_storm",
            "false_completion",
            "run_problem",
            CauseRole.ENDS_RUN,
        ),
        effects=_SUMMARIES,
        same=SAME_RUN,
        needs=Notice.PAGE,
        reason="The run ended because of a failure that you were paged for.",
    ),
    Cause(
        name="many_failures_end_run",
        causes=("high_failure_rate",),
        effects=("run_not_completed",),
        same=SAME_RUN,
        reason="The share of failed tasks says more than that the run failed.",
    ),
    Cause(
        name="provider_outage",
        causes=_PROVIDER_DOWN,
        effects=_PROVIDER_DOWN,
        same=SAME_FAULT,
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        after_resolving=_RECOVERY,
        begins_within=NEAR,
        mutual=True,
        reason="A provider's outage or limit reaches every run that uses it.",
    ),
    Cause(
        name="provider_outage_in_run",
        causes=(*PROVIDER_FAILURES, CauseRole.PROVIDER_FAILURE),
        effects=(*PROVIDER_FAILURES, CauseRole.PROVIDER_FAILURE),
        same=(Label.RUN, Label.PROVIDER),
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        after_resolving=OUTAGE,
        finding_lasts=OUTAGE,
        mutual=True,
        reason="Failed replies reach a run's tasks one after another, and end them in different ways.",
    ),
    Cause(
        name="common_stall_in_run",
        causes=("stalled",),
        effects=("stalled",),
        same=(Label.RUN, Label.SYMPTOM),
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        after_resolving=OUTAGE,
        mutual=True,
        reason="A silent provider stalls a run's tasks one after another.",
    ),
    repeats_of("worker_died", "Workers that get the same signal together were killed by one thing."),
    repeats_of("task_failed", "Tasks that fail together with one error have one cause."),
    repeats_of("false_completion", "Tasks that come back empty together have one cause."),
    repeats_of("zero_output_completion", "Tasks that do no work together have one cause."),
    repeats_of("run_problem", "Problems of one kind that are logged together have one cause."),
)
