"""What each row of the table of causes must do, by the row's name. test_causes.py plays these.

They are written by hand, and take nothing from the table, so that no change to a row goes unnoticed.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

FOR_EVER = math.inf


class Needs(Enum):
    """What must have become of a cause, besides that it is graded at least as high as its effect."""

    NOTHING_MORE = auto()
    A_PAGE = auto()  # one that was silenced counts
    A_SENT_PAGE = auto()


class Case(NamedTuple):
    """Names of alerts and of labels are separated by spaces."""

    cause: str
    same: str  # if one of these labels differs, the effect is announced as it is
    mutes: str = ""
    lowers: str = ""
    needs: Needs = Needs.NOTHING_MORE
    after_resolving: float = 10  # how long a condition still explains its effects
    finding_lasts: float = FOR_EVER
    begins_within: float = FOR_EVER  # how long after the start of a cause that still fires its effects may begin


def outage(rules, same, **lasting):
    """The first of these alerts is a page, and the others are lowered."""
    return Case(rules, same, lowers=rules, needs=Needs.A_SENT_PAGE, **lasting)


def burst(rule):
    return outage(rule, "run symptom", finding_lasts=10)


TIMEOUTS = "stalled run_problem:timeout task_failed:timeout"
FALSE_SUCCESS = "false_completion:task zero_output_completion"
SUMMARIES = "run_not_completed high_failure_rate false_completion:run run_problem:phase run_problem:recovery"
PROVIDER = f"api_error_storm stalled:model task_failed {FALSE_SUCCESS}"
RESTARTS = "model_cascade worker_respawn_churn"
PAGE = Needs.A_PAGE
KILLS = "worker_died:kill leader_died:kill"
SAME_FAULT = "user route service fault"

SHARED = {
    "memory_shortage": Case("memory_exhaustion:host", "", mutes=f"{TIMEOUTS} rss_high rss_growth", begins_within=600),
    "memory_kills": Case("memory_exhaustion:host", "", lowers=KILLS),
    "cgroup_shortage": Case("memory_exhaustion:cgroup", "run", mutes=f"{TIMEOUTS} rss_high rss_growth"),
    "cgroup_kills": Case("memory_exhaustion:cgroup", "run", lowers=KILLS),
    "no_space": Case("disk_exhaustion", "mount", mutes="task_failed:disk"),
    "full_disk": Case(
        "disk_exhaustion", "mount", mutes=f"{TIMEOUTS} repeated_error rss_high rss_growth", begins_within=1800
    ),
    "run_lost": Case(
        "leader_died run_vanished",
        "run",
        mutes="stalled worker_died task_failed graph_deadlock waiting_for_human run_problem:timeout",
    ),
    "run_aborted": Case("run_problem:abort", "run", mutes="leader_died worker_died task_failed", needs=PAGE),
    "dead_worker": Case("worker_died", "run task", mutes=f"task_failed {FALSE_SUCCESS}"),
    "errors_stall_task": Case("api_error_storm", "run task", mutes="stalled:model", after_resolving=0),
    "loop_is_no_progress": Case("tool_loop no_progress", "run task", mutes="no_progress"),
    "errors_end_task": Case("api_error_storm", "run task", mutes="task_failed", needs=PAGE),
    "trouble_ends_task": Case(
        "api_error_storm stalled tool_loop no_progress", "run task", lowers=f"task_failed {FALSE_SUCCESS}"
    ),
    "timeout_ends_task": Case("run_problem:timeout", "run task", lowers=f"task_failed {FALSE_SUCCESS}"),
    "timeout_of_troubled_task": Case(
        f"worker_died task_failed stalled {FALSE_SUCCESS}", "run task", mutes="run_problem:timeout", needs=PAGE
    ),
    "no_output": Case("zero_output_completion", "run task", mutes="false_completion:task"),
    "loop_makes_calls": Case("tool_loop no_progress", "run task", mutes="tool_churn", after_resolving=FOR_EVER),
    "failure_ends_run": Case(
        "worker_died task_failed zero_output_completion leader_died run_vanished spawn_storm",
        "run",
        mutes=SUMMARIES,
        needs=PAGE,
    ),
    "problem_ends_run": Case("false_completion run_problem", "run", mutes=SUMMARIES, needs=PAGE),
    "many_failures_end_run": Case("high_failure_rate", "run", mutes="run_not_completed"),
    "provider_outage": outage("api_error_storm stalled:model", SAME_FAULT, after_resolving=60, begins_within=600),
    "provider_outage_in_run": outage(PROVIDER, "run provider", after_resolving=600, finding_lasts=600),
    "common_stall_in_run": outage("stalled", "run symptom", after_resolving=600),
    "worker_died_burst": burst("worker_died"),
    "task_failed_burst": burst("task_failed"),
    "false_completion_burst": burst("false_completion"),
    "zero_output_completion_burst": burst("zero_output_completion"),
    "run_problem_burst": burst("run_problem"),
}

PI_CREW = {
    "no_room_for_transcript": Case("disk_exhaustion", "mount", mutes="missing_transcript"),
    "nobody_wrote_transcript": Case("leader_died run_vanished", "run", mutes="missing_transcript"),
    "dead_worker_leaves_no_result": Case(
        "worker_died", "run task", mutes="verification_failed missing_transcript model_cascade"
    ),
    "failed_before_transcript": Case("task_failed", "run task", mutes="missing_transcript"),
    "errors_cause_fallback": Case("api_error_storm", "run task", mutes="model_cascade", after_resolving=FOR_EVER),
    "restarts_end_task": Case(RESTARTS, "run task", mutes="task_failed", needs=PAGE),
    "cascade_is_retries": Case("model_cascade", "run task", mutes="model_retry"),
    "restarts_are_spawns": Case(RESTARTS, "run", mutes="spawn_storm", needs=PAGE),
    "spawns_are_restarts": Case("spawn_storm", "run", mutes=RESTARTS),
    "restarts_need_attention": Case("worker_respawn_churn", "run task", mutes="run_problem:attention"),
    "nothing_to_verify": Case(FALSE_SUCCESS, "run task", mutes="verification_failed"),
    "timeout_of_unverified_task": Case("verification_failed", "run task", mutes="run_problem:timeout", needs=PAGE),
    "crew_failure_ends_run": Case(f"verification_failed {RESTARTS}", "run", mutes=SUMMARIES, needs=PAGE),
    "provider_outage_and_fallback": outage(
        f"model_cascade {PROVIDER}", "run provider", after_resolving=600, finding_lasts=600
    ),
    "goal_runner_lost": Case(
        "leader_died run_problem:abort", "group", mutes="leader_died", needs=PAGE, finding_lasts=30
    ),
    "turn_ends_goal": Case(
        "worker_died task_failed false_completion zero_output_completion verification_failed model_cascade "
        "leader_died run_problem run_not_completed",
        "group",
        mutes="run_not_completed",
        needs=PAGE,
        finding_lasts=120,
    ),
    "provider_outage_in_goal": outage(PROVIDER, "group provider", after_resolving=600, finding_lasts=600),
    "model_cascade_burst": burst("model_cascade"),
}

RUMMY = {
    "overflow_looks_like_a_loop": Case("context_overflow", "run", mutes="strike_abandon tool_loop"),
    "ending_is_named": Case(
        "context_overflow dispatch_500 strike_abandon max_loop_turns tool_loop:mark",
        "run",
        mutes="run_not_completed",
        needs=PAGE,
    ),
    "database_lost": Case("exfil_fail digest_failed", "run", mutes="run_not_completed"),
}

CONVERSATIONS = {
    "one_process_died": Case(
        "worker_died leader_died", "pid", mutes="worker_died leader_died", needs=Needs.A_SENT_PAGE, finding_lasts=10
    ),
    "errors_end_in_refusal": Case("api_error_storm", "run task", lowers="provider_refused"),
    "account_refused": outage("provider_refused", SAME_FAULT, finding_lasts=600, begins_within=600),
    "outage_ends_jobs": outage(
        "api_error_storm task_failed", SAME_FAULT, after_resolving=600, finding_lasts=600, begins_within=600
    ),
}

# The cases that are part of a shared row, with that row's name.
JOINS = {
    "problem_ends_run": "failure_ends_run",
    "no_room_for_transcript": "no_space",
    "nobody_wrote_transcript": "run_lost",
    "dead_worker_leaves_no_result": "dead_worker",
    "restarts_end_task": "errors_end_task",
    "timeout_of_unverified_task": "timeout_of_troubled_task",
    "crew_failure_ends_run": "failure_ends_run",
    "provider_outage_and_fallback": "provider_outage_in_run",
    "ending_is_named": "failure_ends_run",
}

CASES = SHARED | PI_CREW | RUMMY | CONVERSATIONS
