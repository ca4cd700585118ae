"""How pi-crew's runs are judged: the rules, causes and hints that only it has."""

import math

from crewwatch.core.alerting.catalog import Judging, Overrides
from crewwatch.core.alerting.causes import (
    FALSE_SUCCESS,
    OUTAGE,
    PROVIDER_FAILURES,
    SAME_RUN,
    SAME_TASK,
    Action,
    Cause,
    Notice,
    repeats_of,
)
from crewwatch.core.model.constants import GRACE
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.rules.base import CauseRole, Limits, Rule, Signal, above, number_limit, outage_labels
from crewwatch.core.rules.breach import Breach, Label, Measure, Timing, Verdict
from crewwatch.core.text import plain_name
from crewwatch.core.units import plural
from crewwatch.sources.pi_crew.endings import RUN_NOT_COMPLETED
from crewwatch.sources.pi_crew.notes import NOTES
from crewwatch.sources.pi_crew.paths import project_folder


def _chain(task: Task) -> str:
    models = list(dict.fromkeys(plain_name(attempt.model, "?") for attempt in task.listing.attempts))
    if len(models) > 4:
        models = [*models[:2], "…", models[-1]]
    return " → ".join(models)


def _model_cascade(_: Run, task: Task, limits: Limits, __: Now) -> Verdict:
    attempts = task.listing.attempts
    if len(attempts) <= min(limits["failed"], limits["attempts"]):
        return None
    finished = [attempt for attempt in attempts if attempt.success is not None]
    failed = [attempt for attempt in finished if not attempt.success]
    if len(failed) <= limits["failed"] and len(finished) <= limits["attempts"]:
        return None
    return Breach(
        f"{task.id} is falling through its models, with {plural(len(failed), 'failed attempt')}: {_chain(task)}",
        "Check that the worker can reach these models, and shorten the fallback list.",
        Measure(len(failed), limits["failed"], "attempts"),
        error=failed[-1].error if failed else "",
        at=task.timeline.exit_at,
        labels=outage_labels(task, "models"),
    )


MODEL_CASCADE = Rule(
    "model_cascade",
    "finding",
    "high",
    "A task tries one fallback model after another. Only finished attempts count.",
    {"failed": number_limit(3, "failed attempts allowed"), "attempts": number_limit(5, "attempts allowed")},
    roles=(CauseRole.RETRIES, CauseRole.ENDS_RUN, CauseRole.PROVIDER_FAILURE, CauseRole.FOLLOWS_DEAD_WORKER),
    task=_model_cascade,
)


def _model_retry(_: Run, task: Task, __: Limits, ___: Now) -> Verdict:
    finished = [attempt for attempt in task.listing.attempts if attempt.success is not None]
    if len(finished) < 2:
        return None
    return Breach(
        f"{task.id} needed {len(finished)} model attempts: {_chain(task)}",
        "Check the first model if this recurs.",
        Measure(len(finished), 1, "attempts"),
        at=task.ended_at,
        report_shows="shows why each attempt ended",
    )


MODEL_RETRY = Rule("model_retry", "finding", "low", "A task needed more than one model attempt.", ended=_model_retry)


def _worker_respawn_churn(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    fallbacks = max(0, len(task.listing.attempts) - 1)
    starts = max(task.dispatch.count, task.dispatch.spawns - fallbacks)
    severity = above(starts, limits["limit"], limits["high"])
    if severity is None or (task.dispatch.life < run.life and not run.over):
        return None
    return Breach(
        f"{task.id} has been started {starts} times (limit {limits['limit']:g}), and not by model fallback",
        "It may be in a restart loop that will not end. Cancel the run.",
        Measure(starts, limits["limit"], "starts"),
        severity=severity,
        at=task.started_at,
        report_shows="lists the exit codes",
        # The task list, which may explain a start as a fallback, is written a moment after the event log.
        timing=Timing(over=True) if run.settled(now) else Timing(hold=GRACE),
    )


WORKER_RESPAWN_CHURN = Rule(
    "worker_respawn_churn",
    "condition",
    "medium",
    "One task is started again and again, and neither model fallback nor a resume explains it.",
    {"limit": number_limit(3, "starts allowed"), "high": number_limit(10, "high above this")},
    roles=(CauseRole.RETRIES, CauseRole.ENDS_RUN),
    task=_worker_respawn_churn,
)


def _verification_failed(_: Run, task: Task, __: Limits, ___: Now) -> Verdict:
    if task.status != TaskState.COMPLETED or task.listing.verified is not False:
        return None
    return Breach(
        f"{task.id} was marked completed, but did not pass its verification",
        "Run its checks yourself before using the result.",
        at=task.ended_at,
        report_shows="has the details",
    )


VERIFICATION_FAILED = Rule(
    "verification_failed",
    "finding",
    "high",
    "A task was marked completed without passing its verification.",
    roles=(CauseRole.ENDS_TASK, CauseRole.ENDS_RUN, CauseRole.FOLLOWS_DEAD_WORKER),
    ended=_verification_failed,
)


def _missing_transcript(run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    if task.worker is None or task.status in {TaskState.CANCELLED, TaskState.SKIPPED}:
        return None
    if task.opaque or task.activity.recorded_at is not None or run.reading.blind:
        return None
    return Breach(
        f"{task.id} ran a worker that left no agent log and no transcript",
        "Its tokens and cost are unknown and missing from the totals. Check its result.",
        at=task.ended_at,
    )


MISSING_TRANSCRIPT = Rule(
    "missing_transcript",
    "finding",
    "medium",
    "A worker ran to its end and left neither an agent log nor a transcript.",
    roles=(CauseRole.FOLLOWS_LOST_RUN, CauseRole.FOLLOWS_DEAD_WORKER, CauseRole.FOLLOWS_FULL_DISK),
    ended=_missing_transcript,
)

_RESTARTS = ("model_cascade", "worker_respawn_churn")
_ENDS_A_RUN = (
    "worker_died",
    "task_failed",
    "false_completion",
    "zero_output_completion",
    "verification_failed",
    "model_cascade",
    "leader_died",
    "run_problem",
)
# The runs of a goal loop notice their leader's death within this many seconds of each other.
_TOGETHER = 30.0
# A goal loop may ask its judge about a bad turn before it gives up.
_JUDGED_WITHIN = 120.0
_CAUSES = (
    Cause(
        name="failed_before_transcript",
        causes=("task_failed",),
        effects=("missing_transcript",),
        same=SAME_TASK,
        reason="The worker failed before it wrote anything.",
    ),
    Cause(
        name="errors_cause_fallback",
        causes=("api_error_storm",),
        effects=("model_cascade",),
        same=SAME_TASK,
        after_resolving=math.inf,
        reason="pi-crew tries the next model when one gives errors.",
    ),
    Cause(
        name="cascade_is_retries",
        causes=("model_cascade",),
        effects=("model_retry",),
        same=SAME_TASK,
        reason="Both alerts are about the same attempts.",
    ),
    Cause(
        name="restarts_are_spawns",
        causes=_RESTARTS,
        effects=("spawn_storm",),
        same=SAME_RUN,
        needs=Notice.PAGE,
        reason="Each attempt starts a worker.",
    ),
    Cause(
        name="spawns_are_restarts",
        causes=("spawn_storm",),
        effects=_RESTARTS,
        same=SAME_RUN,
        mutual=True,
        reason="The spawn storm already counts those workers.",
    ),
    Cause(
        name="restarts_need_attention",
        causes=("worker_respawn_churn",),
        effects=("run_problem:attention",),
        same=SAME_TASK,
        reason="Each attempt ended without a result.",
    ),
    Cause(
        name="nothing_to_verify",
        causes=FALSE_SUCCESS,
        effects=("verification_failed",),
        same=SAME_TASK,
        reason="Work that was not done cannot pass.",
    ),
    Cause(
        name="goal_runner_lost",
        causes=("leader_died", "run_problem:abort"),
        effects=("leader_died",),
        same=(Label.GROUP,),
        needs=Notice.PAGE,
        finding_lasts=_TOGETHER,
        mutual=True,
        reason="One process leads a goal loop and its turns.",
    ),
    Cause(
        name="turn_ends_goal",
        causes=(*_ENDS_A_RUN, "run_not_completed"),
        effects=("run_not_completed",),
        same=(Label.GROUP,),
        needs=Notice.PAGE,
        finding_lasts=_JUDGED_WITHIN,
        reason="A goal loop and its turn end together, and the first page has said why.",
    ),
    Cause(
        name="provider_outage_in_goal",
        causes=PROVIDER_FAILURES,
        effects=PROVIDER_FAILURES,
        same=(Label.GROUP, Label.PROVIDER),
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        after_resolving=OUTAGE,
        finding_lasts=OUTAGE,
        mutual=True,
        reason="Failed replies reach a goal loop's turns one after another.",
    ),
    repeats_of("model_cascade", "Tasks that run out of models together have one cause."),
)

JUDGING = Judging(
    project_folder=project_folder,
    signals=frozenset(Signal),
    rules=(
        MODEL_CASCADE,
        WORKER_RESPAWN_CHURN,
        VERIFICATION_FAILED,
        MISSING_TRANSCRIPT,
        MODEL_RETRY,
        RUN_NOT_COMPLETED,
        *NOTES,
    ),
    causes=_CAUSES,
    # pi-crew ends a worker that has been silent for 10 minutes, so the warning must come before that.
    defaults={"stalled": {"tool": "8m"}},
    hints={
        "worker_died:spawn": "Check that `pi` is installed and on the leader's PATH, then resume the run.",
        "run_problem:log": "pi-crew drops events once its log passes 50MB. Finish or restart the run soon.",
    },
)

# The limits and severities of pi-crew's analyzer, where they differ from ours.
UPSTREAM: Overrides = {
    "api_error_storm": {"severity": "high"},
    "large_gap": {"severity": "medium", "gap": "15s"},
    "launch_delay": {"severity": "medium"},
    "model_retry": {"severity": "medium"},
    "rss_growth": {"severity": "low", "growth": "150MB"},
    "run_idle": {"severity": "medium"},
    "run_problem": {"phase": "high", "recovery": "medium", "guard": "medium", "plan": "medium"},
    "slow_phase": {"severity": "medium", "phase": "40s", "startup": "5s"},
    "sustained_cpu": {"after": "5s"},
    "tool_churn": {"severity": "low", "limit": 30},
}
