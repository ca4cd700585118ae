"""How conversations are judged. A turn's end says what happened, and who was there says how much it matters."""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from crewwatch.core.alerting.catalog import Judging
from crewwatch.core.alerting.causes import AFTERMATH, NEAR, OUTAGE, SAME_FAULT, SAME_TASK, Action, Cause, Notice
from crewwatch.core.model.diagnosis import REFUSALS, ErrorKind
from crewwatch.core.model.facts import Now, Severity, TurnEnded
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TurnOutcome
from crewwatch.core.model.task import Task
from crewwatch.core.model.turn_endings import Reason, RunOutcome
from crewwatch.core.patterns import signature
from crewwatch.core.rules.alive import WORKER_DIED
from crewwatch.core.rules.base import PROVIDER_OUTAGE, Limits, Rule, Signal, fault_labels, outage_labels
from crewwatch.core.rules.breach import Breach, Identity, Label, Verdict
from crewwatch.core.rules.deaths import death_of
from crewwatch.core.rules.error_words import advice_for
from crewwatch.core.rules.outcome import FALSE_COMPLETION, TASK_FAILED
from crewwatch.core.rules.stalls import STALLED
from crewwatch.core.rules.waste import API_ERROR_STORM, api_error_storm
from crewwatch.core.text import exit_meaning, session_argument, signal_of
from crewwatch.sources.conversations.dialect import Dialect

# What to do about unfinished work, where continuing it would only end the same way.
_HINTS = {
    Reason.DENIED: "Allow the tools that it needs, or mend its sandbox.",
    Reason.PROMPT_BLOCKED: "Check its hooks, and the commands that its prompt or skill runs.",
    Reason.DEFERRED: "It waits for somebody to approve the call and resume it.",
    Reason.SUBAGENT_CUT_OFF: "Have it wait for its subagents, or run them in the foreground.",
    Reason.CALL_AS_TEXT: "Check that the model and its gateway support tool calls.",
}


def _endings(task: Task, *outcomes: TurnOutcome) -> Iterator[TurnEnded]:
    return (ended for ended in task.endings.turns if ended.outcome in outcomes)


def _identity(run: Run, ended: TurnEnded) -> Identity:
    return Identity(key=f"{ended.at:.3f}", life=run.life_of(ended.at), spans_lives=True)


def _severity(task: Task, ended: TurnEnded) -> Severity:
    """A subagent reports to its parent, and a terminal shows a person the error. A headless job tells nobody."""
    if task.parent:
        return "low"
    return "high" if ended.attended is False else "medium"


def _for_this_login(run: Run, labels: Mapping[Label, str]) -> Mapping[Label, str]:
    """An agent keeps its login in its root, so a limit or a refusal says nothing about the runs of other roots."""
    fault = labels.get(Label.FAULT)
    if fault is None or fault == ErrorKind.OUTAGE:
        return labels
    return {**labels, Label.FAULT: ascii((fault, run.key.root))}


def _failure_labels(run: Run, task: Task, ended: TurnEnded) -> Mapping[Label, str]:
    if shared := fault_labels(run, task, ended.diagnosis.kind):
        return _for_this_login(run, {**PROVIDER_OUTAGE, **shared})
    return outage_labels(task, signature(ended.error))


def _worker_died(go_on: str, run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    if task.activity.recorded_at is None:
        go_on = "It left no transcript, so start it again."
    return [_death(go_on, run, task, ended) for ended in _endings(task, TurnOutcome.DIED, TurnOutcome.STOPPED)]


def _death(go_on: str, run: Run, task: Task, ended: TurnEnded) -> Breach:
    signal = ended.signal or signal_of(ended.code)
    death = death_of(run, ended.pid or 0, signal)._replace(code=ended.code)
    who = f"The agent ({death.who})" if ended.pid else "The agent"
    what = "was stopped" if ended.outcome is TurnOutcome.STOPPED and not death.stop else "ended"
    how = f": {death.how}" if death.how else ""
    advice = death.advice
    severity: Severity | None = None
    if death.stop is None and ended.outcome is TurnOutcome.STOPPED:
        advice = "Look for a time limit, or a script that ends it."
    elif death.stop is None and not signal and task.activity.recorded_at is None:
        advice = "Its own output should say why."
        # If a missing transcript is the only evidence, it may have worked and kept that where nothing is watched.
        severity = "medium" if ended.code is None and not task.opaque else None
    labels = {Label.SYMPTOM: signal}
    if ended.pid:
        labels[Label.PID] = str(ended.pid)
    return Breach(
        f"{who} {what} before its work was done{how}",
        f"{advice} {go_on.format(run=session_argument(run.name))}",
        context=death.context | {"pid": ended.pid},
        at=ended.at,
        severity=severity,
        variety=death.variety,
        labels=labels,
        identity=_identity(run, ended),
    )


def _task_failed(go_on: str, run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    breaches = []
    for ended in _endings(task, TurnOutcome.FAILED):
        if ended.diagnosis.kind not in REFUSALS:
            meaning = exit_meaning(ended.code, ended.signal)
            how = f" ({meaning})" if meaning else ""
            breach = Breach(
                f"{task.id} failed{how}",
                f"{advice_for(ended.diagnosis.kind)} {go_on.format(run=session_argument(run.name))}",
                context={"exit_code": ended.code},
                error=ended.error,
                diagnosis=ended.diagnosis,
                severity=_severity(task, ended),
                at=ended.at,
                labels=_failure_labels(run, task, ended),
                identity=_identity(run, ended),
            )
            breaches.append(breach)
    return breaches


def _provider_refused(go_on: str, run: Run, task: Task, _: Limits, __: Now) -> Verdict:
    breaches = []
    for ended in _endings(task, TurnOutcome.FAILED):
        kind = ended.diagnosis.kind
        if kind in REFUSALS:
            breach = Breach(
                f"{task.id} stopped",
                f"{advice_for(kind)} {go_on.format(run=session_argument(run.name))}",
                context={"reason": kind.value},
                error=ended.error,
                diagnosis=ended.diagnosis,
                severity=_severity(task, ended),
                at=ended.at,
                variety=kind,
                labels=_failure_labels(run, task, ended),
                identity=_identity(run, ended),
            )
            breaches.append(breach)
    return breaches


def _false_completion(run: Run, task: Task, _: Limits, now: Now) -> Verdict:
    """Only a job's last turn counts, since an earlier one may rightly have had nothing to say."""
    ended = task.endings.last_turn
    if ended is None or task.parent or task.may_be_resumed(now):
        return None
    ending = ending_of(run)
    if ending is None or ending.outcome is not RunOutcome.UNFINISHED:
        return None
    is_job = run.info.attended is False
    return Breach(
        f"The {'job' if is_job else 'conversation'} looks finished, but {ending.evidence}",
        "Treat its work as not done, and continue it.",
        context={"reason": str(ending.reason)},
        severity="high" if is_job and ending.is_certain else "medium",
        at=ended.at,
        variety=ending.reason if ending.reason in _HINTS else "",
        labels={Label.SYMPTOM: ended.outcome},
        identity=_identity(run, ended),
    )


def _stalled(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    """With no process to look at, silence may also be a slow stream or an agent that has gone, so it never pages."""
    verdict = STALLED.task(run, task, limits, now) if STALLED.task else None
    worker = run.tasks.get(task.parent, task).worker
    if not isinstance(verdict, Breach):
        return verdict
    verdict.labels = _for_this_login(run, verdict.labels)
    if worker is None or worker.exited_at is not None:
        verdict.severity = "medium"
        verdict.summary += "; its process is unknown"
    return verdict


def _api_error_storm(run: Run, task: Task, limits: Limits, now: Now) -> Verdict:
    storms = api_error_storm(run, task, limits, now)
    for storm in storms:
        storm.labels = _for_this_login(run, storm.labels)
    return storms


PROVIDER_REFUSED = Rule(
    "provider_refused",
    "finding",
    "high",
    "A conversation's turn ended on an expired login, a usage limit or no credit. Says when a limit resets. "
    "Medium if a person has the conversation open.",
    varieties=REFUSALS,
)
_RULES = (
    replace(STALLED, task=_stalled),
    replace(API_ERROR_STORM, task=_api_error_storm),
    replace(
        FALSE_COMPLETION,
        description="A headless job's outcome is `unfinished`. Medium if healthy work can look the same, or if nothing "
        "says that it was headless.",
        varieties=(*FALSE_COMPLETION.varieties, *_HINTS),
        needs=(),
        per_turn=False,
        task=_false_completion,
        ended=None,
        run=None,
    ),
)
_CAUSES = (
    Cause(
        name="one_process_died",
        causes=("worker_died", "leader_died"),
        effects=("worker_died", "leader_died"),
        same=(Label.PID,),
        needs=Notice.OWN_PAGE,
        finding_lasts=AFTERMATH,
        mutual=True,
        reason="One process can hold several conversations, or a conversation and a crew.",
    ),
    Cause(
        name="errors_end_in_refusal",
        causes=("api_error_storm",),
        effects=("provider_refused",),
        same=SAME_TASK,
        action=Action.LOWER,
        reason="You were paged for the errors, and this only gives their reason.",
    ),
    Cause(
        name="account_refused",
        causes=("provider_refused",),
        effects=("provider_refused",),
        same=SAME_FAULT,
        begins_within=NEAR,
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        finding_lasts=OUTAGE,
        mutual=True,
        reason="One login or limit stops every job that uses it.",
    ),
    Cause(
        name="outage_ends_jobs",
        causes=("api_error_storm", "task_failed"),
        effects=("api_error_storm", "task_failed"),
        same=SAME_FAULT,
        begins_within=NEAR,
        action=Action.LOWER,
        needs=Notice.OWN_PAGE,
        after_resolving=OUTAGE,
        finding_lasts=OUTAGE,
        mutual=True,
        reason="A provider's outage ends one job after another.",
    ),
)


def judging(dialect: Dialect) -> Judging:
    go_on = f"`{dialect.resume}` in its folder continues it."
    worker_died = replace(
        WORKER_DIED,
        description="The agent ended in the middle of its work, and no person asked it to.",
        needs=(),
        task=partial(_worker_died, go_on),
    )
    task_failed = replace(
        TASK_FAILED,
        description="A turn ended on an error or a limit. Medium if a person has it open, and low for a subagent.",
        needs=(),
        per_turn=False,
        task=partial(_task_failed, go_on),
        ended=None,
    )
    provider_refused = replace(PROVIDER_REFUSED, task=partial(_provider_refused, go_on))
    growth = {"rss_growth": {"growth": dialect.healthy_growth}} if dialect.healthy_growth else {}
    return Judging(
        signals=frozenset({Signal.TOOL_CALLS}),
        rules=(worker_died, task_failed, provider_refused, *_RULES),
        causes=_CAUSES,
        hints={
            "false_completion": f"Treat its work as not done. {go_on}",
            **{f"false_completion:{reason}": f"{hint} {go_on}" for reason, hint in _HINTS.items()},
            "stalled:startup": "It may be waiting for the end of its standard input. Start it with `</dev/null`.",
        },
        # From real transcripts: docs/defaults.md has the figures.
        defaults={
            "stalled": {"model": "10m"},
            "tool_churn": {"limit": 500},
            "spend": {"cost": 50, "tokens": 100_000_000},
            "api_error_storm": {"errors": 5, "high": 8},
            **growth,
        },
        # At a terminal a failed request shows only when the next one is sent, so the count is one behind.
        attended_defaults={"api_error_storm": {"errors": 4}},
    )
