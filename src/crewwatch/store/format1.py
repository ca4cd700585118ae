"""Bringing facts and alerts of store format 1 up to date as they are read.

Format 1 kept some of pi-crew's own words in its facts, where sources now set neutral fields.
"""

import re

import msgspec
from msgspec.structs import replace

from crewwatch.core.alerting.alert import HISTORY, Alert
from crewwatch.core.alerting.lifecycle import run_label
from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import RUN_ENDED
from crewwatch.core.patterns import sounds_automatic
from crewwatch.core.rules.base import PROVIDER_OUTAGE
from crewwatch.core.rules.breach import Label

_RUN_ENDINGS = {f"run.{status}" for status in RUN_ENDED}
_TASK_LOG = re.compile(r"(?:agents|transcripts)/([\w-]+)")


def upgrade_fact(fact: f.Fact) -> f.Fact:
    match fact:
        case f.ToolStarted(name="submit_result"):
            return replace(fact, hands_in=True)
        case f.TaskStarted(runtime="live-session"):
            return replace(fact, in_process=True)
        case f.Problem(event="async.failed", task=""):
            return replace(fact, explains_cancel=True)
        case f.Problem(event="task.attention"):
            return replace(fact, no_edits=True)
        case f.Logged() if fact.event in _RUN_ENDINGS:
            return replace(fact, ends_run=True)
        case f.BlindSpot() if task_log := _TASK_LOG.match(fact.where):
            return replace(fact, task=task_log[1])
        case f.RunStatus():
            goal_met = None if fact.runtime == "scaffold" else fact.goal_met
            return replace(fact, goal_met=goal_met, automatic=sounds_automatic(fact.detail))
    return fact


class _DroppedFields(msgspec.Struct):
    group: str | None = None  # None in later formats
    covered: bool = False


def upgrade_alert(alert: Alert, data: bytes, key: f.RunKey | None) -> Alert:
    """`data` is the alert as it was stored. One of a later format is returned as it is."""
    old = msgspec.json.decode(data, type=_DroppedFields)
    if old.group is None:
        return alert
    labels = dict(PROVIDER_OUTAGE) if old.group == "provider" else {Label.SYMPTOM: old.group}
    if key:
        labels |= {Label.RUN: run_label(key, alert.life, 0), Label.TASK: alert.message.task or ""}
    if alert.slot.rule == "disk_exhaustion":
        labels[Label.MOUNT] = alert.slot.key
    if alert.slot.rule == "false_completion" and alert.slot.subject:
        alert = replace(alert, variety="task")
    explained = alert.muted_by not in {None, HISTORY} or "related" in alert.message.context
    return replace(alert, labels=labels, paged=alert.told == "high" or (old.covered and explained))
