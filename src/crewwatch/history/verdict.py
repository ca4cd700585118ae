"""How a run went, in one sentence. A framework may call a run completed although its work is not done."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.model.facts import RANK
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ACTIVE, RunState
from crewwatch.core.units import plural


class VerdictLevel(StrEnum):
    BAD = "bad"
    DOUBTFUL = "doubtful"
    GOOD = "good"
    NEUTRAL = "neutral"  # it has not ended, or was stopped, and nothing was wrong


class RunVerdict(NamedTuple):
    level: VerdictLevel
    text: str
    problems: list[Alert]  # the worst first


_WITHOUT_PROBLEMS = {
    RunState.COMPLETED: "Completed",
    RunState.CANCELLED: "Cancelled",
    RunState.BLOCKED: "Blocked",
    RunState.IDLE: "Its last turn has ended",
    RunState.UNKNOWN: "Its status is unknown",
}


def problems_among(anomalies: Iterable[Alert], live_alerts: Iterable[Alert]) -> list[Alert]:
    """Those above low that no other alert explains. Where both lists have one, the live alert has the true time."""
    in_hindsight = list(anomalies)
    live = [_up_to_date(alert, in_hindsight) for alert in live_alerts]
    ids = {alert.message.id for alert in (*live, *in_hindsight)}
    seen_live = {(alert.message.rule, alert.message.task) for alert in live}
    only_in_hindsight = [alert for alert in in_hindsight if (alert.message.rule, alert.message.task) not in seen_live]
    # A silence, or the age of an alert, mutes it without making it any less of a problem.
    problems = [
        alert for alert in (*live, *only_in_hindsight) if not alert.message.is_note and alert.muted_by not in ids
    ]
    return sorted(problems, key=lambda alert: (-RANK[alert.message.severity], alert.message.started_at))


def _up_to_date(alert: Alert, in_hindsight: list[Alert]) -> Alert:
    """A loop that was announced at its fifth round may have gone on for hundreds."""
    message = alert.message
    for later in (each.message for each in in_hindsight if message.kind == "condition"):
        if (later.rule, later.task, later.started_at) == (message.rule, message.task, message.started_at):
            return replace(alert, message=replace(message, summary=later.summary))
    return alert


def verdict_on(run: Run, problems: list[Alert]) -> RunVerdict:
    if run.status is RunState.FAILED:
        return RunVerdict(VerdictLevel.BAD, "Failed", problems)
    if not problems:
        state = "Still running" if run.status in RUN_ACTIVE else _WITHOUT_PROBLEMS[run.status]
        level = VerdictLevel.GOOD if run.status is RunState.COMPLETED else VerdictLevel.NEUTRAL
        return RunVerdict(level, f"{state}, and no problem was found", problems)
    serious = sum(alert.message.severity == "high" for alert in problems)
    level = VerdictLevel.BAD if serious else VerdictLevel.DOUBTFUL
    counts = {"serious problem": serious, "warning": len(problems) - serious}
    found = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    if run.status is RunState.COMPLETED:
        return RunVerdict(level, f"Check its work: {found}, although it is marked completed", problems)
    if run.over:
        return RunVerdict(level, f"{_WITHOUT_PROBLEMS.get(run.status, 'Ended')}, with {found}", problems)
    return RunVerdict(level, f"{found} so far", problems)
