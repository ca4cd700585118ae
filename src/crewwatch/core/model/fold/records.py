"""A worker's own records: replies, tool calls and signs of life."""

from collections.abc import Callable
from typing import Any

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAX_KEPT, NEVER
from crewwatch.core.model.diagnosis import UNDIAGNOSED
from crewwatch.core.model.facts import Now
from crewwatch.core.model.fold.tasks import note_unmetered, note_waiting
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Outcome
from crewwatch.core.model.streaks import Storm
from crewwatch.core.model.task import Task
from crewwatch.core.model.usage import Usage
from crewwatch.core.patterns import diagnose

_UNSUCCESSFUL = (Outcome.ERROR, Outcome.ABORTED)


def _recorded(run: Run, task: Task, at: float, now: Now, *, succeeded: bool = False) -> float:
    """Returns the record's time by the monitor's clock. `succeeded` is for more than a failed request.

    Every record comes through here, so it avoids calls to `max`.
    """
    activity = task.activity
    log = run.log
    activity.recorded_at = at
    seen_t = run.reading.time_of(at, now)
    if seen_t > activity.progress_t:
        activity.progress_t = seen_t
    # By the record's own time: in a backlog, later signs of life may have been read first from another file.
    if succeeded and seen_t > activity.success_t:
        activity.success_t = seen_t
    if seen_t > log.last_t:
        log.last_t = seen_t
    if at > log.last_at:
        log.last_at = at
    return seen_t


def _sign_of_life(run: Run, task: Task, fact: f.SignOfLife, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    if fact.no_tool_open:
        task.calls.open = 0


def _reply(run: Run, task: Task, fact: f.Reply, now: Now) -> None:
    if fact.unmetered:
        note_unmetered(run, task)
    if fact.part:
        task.calls.requested += fact.tool_calls
        _add_usage(run, task, fact)
        return
    replies = task.replies
    replies.asked_at = max(task.activity.recorded_at or NEVER, task.started_at or NEVER)
    _recorded(run, task, fact.at, now, succeeded=fact.outcome not in _UNSUCCESSFUL)
    calls = task.calls
    calls.open = 0
    calls.awaits_reply = False
    calls.repeats.replied()
    calls.requested += fact.tool_calls
    replies.count += 1
    replies.model = fact.model or replies.model
    replies.provider = fact.provider or replies.provider
    _add_usage(run, task, fact)
    if fact.outcome is Outcome.ABORTED:
        return
    replies.last_outcome = fact.outcome
    replies.last_error = fact.error
    replies.last_diagnosis = UNDIAGNOSED
    if fact.outcome is Outcome.ERROR:
        replies.last_diagnosis = fact.diagnosis or diagnose(fact.error)
        replies.errors += 1
        storm = replies.storms.current or replies.storms.begin(Storm(replies.count, fact.at, fact.at))
        storm.add(fact.at)
        storm.model = replies.model
        storm.error = fact.error
        storm.diagnosis = replies.last_diagnosis
    else:
        replies.storms.end()
        calls.repeats.answered(fact.at)
    # A reply that follows a question shows that it was answered, even if nothing logged the answer.
    question = task.question
    if question.waiting_t is not None and fact.at > question.asked_at > NEVER:
        question.answered_at = max(question.answered_at, fact.at)
        note_waiting(run, task, fact.at, now)


def _add_usage(run: Run, task: Task, fact: f.Reply) -> None:
    model = fact.model or task.replies.model
    cost = fact.cost.total
    run.timesheet.add(fact, model)
    totals = _totals(run, task, model)
    # A subagent's file may be read after a later turn has begun.
    if fact.at >= run.turn.began_at:
        totals.append(run.turn.usage)
    for usage in totals:
        usage.add(fact.tokens, cost, is_estimate=fact.estimated)
    if cost:
        task.replies.cost += fact.cost


def _billed(run: Run, task: Task, fact: f.Billed, _: Now) -> None:
    for usage in _totals(run, task, fact.model):
        usage.cost += fact.cost - fact.replaces
        usage.estimated -= fact.replaces


def _totals(run: Run, task: Task, model: str) -> list[Usage]:
    by_model = task.replies.by_model
    if model not in by_model and len(by_model) < MAX_KEPT:
        by_model[model] = Usage()
    return [task.usage, run.usage, by_model.get(model) or Usage()]


def _tool_started(run: Run, task: Task, fact: f.ToolStarted, now: Now) -> None:
    seen_t = _recorded(run, task, fact.at, now)
    calls = task.calls
    if not calls.open:
        calls.opened_t = seen_t
        calls.opened_cpu = task.tree.cpu_seconds
        calls.handed_in = False
    calls.open += 1
    calls.awaits_reply = True
    calls.tool = fact.name
    calls.polls = fact.polls
    calls.handed_in = calls.handed_in or fact.hands_in
    calls.repeats.began(fact)


def _tool_ended(run: Run, task: Task, fact: f.ToolEnded, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    if task.calls.open:
        task.calls.open -= 1


def _tool_result(run: Run, task: Task, fact: f.ToolResult, now: Now) -> None:
    _recorded(run, task, fact.at, now, succeeded=True)
    task.calls.results += 1
    repeats = task.calls.repeats
    call = repeats.finished(fact)
    if call and not (fact.failed and repeats.is_waiting):
        run.failures.note(task.id, call, fact.at, failed=fact.failed)


def _compacted(run: Run, task: Task, fact: f.Compacted, now: Now) -> None:
    _recorded(run, task, fact.at, now, succeeded=True)
    task.calls.repeats.compacted(fact.at)
    if fact.unmetered:
        note_unmetered(run, task)


HANDLERS: dict[type, Callable[[Run, Task, Any, Now], None]] = {
    f.SignOfLife: _sign_of_life,
    f.Reply: _reply,
    f.Billed: _billed,
    f.ToolStarted: _tool_started,
    f.ToolEnded: _tool_ended,
    f.ToolResult: _tool_result,
    f.Compacted: _compacted,
}
