"""Is it going round in circles?"""

from crewwatch.core.model.facts import Now, Severity
from crewwatch.core.model.repeats import FAILURE_GAP, MAX_PERIOD, CallLoop
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ENDED, TaskState, TurnOutcome
from crewwatch.core.model.streaks import Streak
from crewwatch.core.model.task import Task
from crewwatch.core.rules.base import Limits, Rule, Signal, duration_limit, number_limit
from crewwatch.core.rules.breach import About, Breach, Identity, Measure, Timing, Verdict
from crewwatch.core.rules.series import job_gets_nowhere
from crewwatch.core.text import plain_name
from crewwatch.core.units import duration, plural

# A loop that goes on within this long, after a stray call, is the one that was announced before.
_SAME_LOOP_WITHIN = 120.0
# An agent that prompts itself may rest this long between two turns of one loop.
_BETWEEN_TURNS = 60.0
_STEER = "It is spending tokens and getting nowhere. Steer it or cancel the run."


def streak_identity(run: Run, streak: Streak, kind: str = "") -> Identity:
    return Identity(key=f"{kind}{streak.number}", life=run.life_of(streak.last_at), spans_lives=True)


def streak_timing(run: Run, task: Task, streak: Streak) -> Timing:
    """A streak also ends when its task stops working."""
    stopped = task.status in TASK_ENDED or task.status == TaskState.IDLE or run.over
    return Timing(over=streak.over or stopped or run.life_of(streak.last_at) < run.life)


def _loop_timing(run: Run, task: Task, streak: Streak, now: Now) -> Timing:
    """An agent that has just answered may go on by itself, and its loop is then still the same alert."""
    ended = task.endings.last_turn
    has_answered = ended is not None and ended.outcome is TurnOutcome.FINISHED
    if has_answered and not run.over and now.t - task.status_t < _BETWEEN_TURNS:
        return Timing(over=streak.over or run.life_of(streak.last_at) < run.life)
    return streak_timing(run, task, streak)


def _tool_loop(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    breaches = []
    earlier: list[CallLoop] = []
    for loop in task.calls.repeats.cycles.loops.found:
        severity = _loop_severity(loop, earlier, limits) if loop.count >= limits["repeats"] else None
        if severity is None:
            continue
        earlier.append(loop)
        tools = [plain_name(call.tool, "tool") for call in loop.cycle]
        calls = f"the same {tools[0]} call" if len(tools) == 1 else f"the calls {', '.join(tools)}"
        breaches.append(
            Breach(
                f"{task.id} has repeated {calls} {loop.count} times with the same result, over {duration(loop.lasted)}",
                _STEER,
                Measure(loop.count, limits["repeats"], "repeats"),
                {"tool": tools[0]},
                severity=severity,
                at=loop.started_at,
                # A longer cycle can begin with the same call as a run of one.
                identity=streak_identity(run, loop, f"{len(tools)} from " if len(tools) > 1 else ""),
                timing=_loop_timing(run, task, loop, now),
            )
        )
    return breaches


def _loop_severity(loop: CallLoop, earlier: list[CallLoop], limits: Limits) -> Severity | None:
    if any(call.polls for call in loop.cycle):
        return None
    has_lasted = loop.lasted >= limits["high"]
    if loop.tool_seconds_a_round >= limits["slow"]:
        # It may be a slow test that is run again and again, or a command that waits for something.
        return "medium" if has_lasted else None
    if has_lasted:
        return "high"
    for other in earlier:
        if loop.started_at - other.last_at < _SAME_LOOP_WITHIN and not set(loop.cycle).isdisjoint(other.cycle):
            return "low"
    return "medium"


TOOL_LOOP = Rule(
    "tool_loop",
    "condition",
    "medium",
    f"A cycle of 1 to {MAX_PERIOD} calls repeats with the same arguments and results, or the framework ended a run "
    "for looping. Times, ids, sizes and the order of lines are ignored, and in a failure every number but a count of "
    "tests or errors. A cycle that sleeps, or polls a running command, is allowed.",
    {
        "repeats": number_limit(5, "fires at this many rounds"),
        "slow": duration_limit("10s", "a round that spends this long in tools may be polling, and never pages"),
        "high": duration_limit("5m", "high once it has lasted this long; medium if it may be polling"),
    },
    counts_work=True,
    task=_tool_loop,
)


def _no_progress(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    repeats = task.calls.repeats
    breaches = []

    def add(streak: Streak, limit: str, what: str, hint: str) -> None:
        breaches.append(
            Breach(
                f"{task.id} {what}, over {duration(streak.lasted)}",
                hint,
                Measure(streak.count, limits[limit], limit),
                severity="high" if streak.lasted >= limits["high"] else "medium",
                at=streak.started_at,
                identity=streak_identity(run, streak, limit),
                timing=_loop_timing(run, task, streak, now),
            )
        )

    for streak in repeats.compactions.found:
        if streak.count >= limits["compactions"]:
            what = f"has compacted its context {streak.count} times with little work in between"
            add(streak, "compactions", what, "What it reads does not fit its context. Give it a smaller job.")
    for streak in repeats.one_error.found:
        if streak.count >= limits["errors"]:
            what = f"has got the same error from its tools {streak.count} times in a row"
            add(streak, "errors", what, "Its tools are probably broken. Look at the error, then restart the agent.")
    for streak in repeats.nothing_new.found:
        if streak.count >= limits["calls"] and streak.lasted >= limits["after"]:
            add(streak, "calls", f"has made {streak.count} calls that brought nothing new", _STEER)
    for streak in repeats.no_new_call.found:
        if streak.count >= limits["answers"]:
            what = f"has been sent on after {streak.count} answers, and has made no new call"
            add(
                streak, "answers", what, "A hook or a goal will not let it stop. Check the condition that it waits for."
            )
    return breaches


def _repeated_failure(run: Run, limits: Limits, now: Now) -> Verdict:
    """Other work goes on between these failures, so they never page."""
    breaches = []
    for failure in (*run.failures.ended.found, *run.failures.current.values()):
        if failure.count < limits["failures"] or failure.lasted < limits["after"]:
            continue
        [(task, its_count)] = failure.by_task.most_common(1)
        is_one_task = 2 * its_count > failure.count
        who = task if len(failure.by_task) == 1 else f"{task} and {plural(len(failure.by_task) - 1, 'other task')}"
        breaches.append(
            Breach(
                f"{who} met the same failure {failure.count} times, over {duration(failure.lasted)}",
                "Nothing that it tries changes the result. Look at the failure, and fix it or steer the agent.",
                Measure(failure.count, limits["failures"], "failures"),
                at=failure.started_at,
                about=About(run.key, run.name, task if is_one_task else None),
                identity=streak_identity(run, failure, "failures"),
                timing=Timing(over=failure.over or run.over or now.wall - failure.last_at > FAILURE_GAP),
            )
        )
    return breaches


NO_PROGRESS = Rule(
    "no_progress",
    "condition",
    "medium",
    "A task gets nowhere without repeating one exact cycle: its calls bring nothing new, they all give one error, "
    "it compacts its context again and again, or a hook or goal sends it on and it makes no new call. Or a run meets "
    "one failure many times, whatever it edits and in any of its tasks; that stays medium. Or a loop's runs get "
    "nowhere, one after another.",
    {
        "calls": number_limit(30, "calls that were made before, with the same result"),
        "after": duration_limit("10m", "how long those, or one failure, must go on"),
        "failures": number_limit(30, "times that one failure is met, with no change in its counts of failed tests"),
        "answers": number_limit(20, "answers with no prompt and no new call between them"),
        "errors": number_limit(20, "replies in a row whose calls give one error"),
        "compactions": number_limit(5, "compactions with at most 20 calls between them"),
        "runs": number_limit(10, "runs of a loop that meet the same failure and change nothing"),
        "idle_runs": number_limit(20, "runs of a loop that call no tool"),
        "high": duration_limit("1h", "high once it has lasted this long"),
    },
    needs=(Signal.TOOL_CALLS,),
    counts_work=True,
    task=_no_progress,
    job=job_gets_nowhere,
    run=_repeated_failure,
)

RULES = (TOOL_LOOP, NO_PROGRESS)
