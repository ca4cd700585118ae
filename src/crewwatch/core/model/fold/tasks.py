"""Facts about a task's status and its workers."""

from collections.abc import Callable
from typing import Any

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import GRACE, MAX_KEPT, MAX_TASKS
from crewwatch.core.model.facts import Now
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ACTIVE, TASK_ENDED, TaskState
from crewwatch.core.model.task import Task, Worker
from crewwatch.core.model.turn_endings import has_failed
from crewwatch.core.text import signal_of

_MAX_RETRY_DELAY = 10.0
_BAD_ENDS_KEPT = 16


def task_named(run: Run, name: str) -> Task | None:
    """The task, which is added if it is new. None if the run has too many."""
    task = run.tasks.get(name)
    if task is None:
        if len(run.tasks) >= MAX_TASKS:
            run.reading.blind["tasks"] = f"the run has over {MAX_TASKS:,} tasks; the rest are ignored"
            return None
        task = run.tasks[name] = Task(name, f.TaskStatus(name, TaskState.QUEUED))
    return task


def note_unmetered(run: Run, task: Task) -> None:
    """The task has made model calls whose usage is in no file."""
    task.usage.partial = True
    run.usage.partial = True


# Tasks


def _set_status(run: Run, task: Task, status: str, at: float | None, now: Now) -> None:
    if status == task.status:
        return
    seen_t = run.reading.time_of(at or now.wall, now)
    parent = run.tasks.get(task.parent)
    if status in TASK_ACTIVE:
        if task.status not in TASK_ACTIVE:
            task.note_fresh_start(seen_t)
            task.join_turn(run.turn.number)
        _join_life(run, task)
        run.active.add(task.id)
        if parent:
            parent.delegates.add(task.id)
    else:
        run.active.discard(task.id)
        if parent:
            parent.delegates.discard(task.id)
    if parent:
        parent.note_fresh_start(seen_t)
    task.status = status
    task.status_t = now.t
    run.changes.any_status_t = max(run.changes.any_status_t, seen_t)
    run.changes.anything_t = now.t


def _join_life(run: Run, task: Task) -> None:
    if task.dispatch.life != run.life:
        task.dispatch.life = run.life
        task.dispatch.count = 0


def _task_status(run: Run, task: Task, fact: f.TaskStatus, now: Now) -> None:
    task.listing = fact
    task.role = task.role or fact.role
    task.opaque = task.opaque or fact.opaque
    # A task without a log of its own stays queued in the list while it runs.
    task.listed = not (task.opaque and fact.status == TaskState.QUEUED)
    if fact.opaque and fact.started_at:
        note_unmetered(run, task)
    ended = fact.status in TASK_ENDED
    if task.listed:
        _set_status(run, task, fact.status, fact.finished_at if ended else fact.started_at, now)
    if ended and fact.aborted and fact.finished_at:
        task.endings.aborted_at.setdefault(run.life_of(fact.finished_at), fact.finished_at)
    if fact.pid and fact.pid not in task.workers and fact.started_at:
        worker = _add_worker(run, task, fact.pid, fact.started_at)
        worker.named_at = fact.pid_at or fact.started_at
    note_waiting(run, task, run.info.asked_at or now.wall, now)


def _task_started(run: Run, task: Task, fact: f.TaskStarted, now: Now) -> None:
    _join_life(run, task)
    task.join_turn(run.turn.number)
    task.dispatch.count += 1
    task.dispatch.spawns = 0
    task.dispatch.in_process = fact.in_process
    task.endings.empty_result = False
    if task.endings.aborted_at.get(run.life, fact.at) < fact.at:
        del task.endings.aborted_at[run.life]
    task.role = fact.role or task.role
    task.parent = fact.parent
    task.opaque = task.opaque or fact.opaque
    task.timeline.note_start(fact.at)
    if fact.opaque and not fact.in_process:
        note_unmetered(run, task)
        # A delegate that keeps no log gets a worker of its own, and no other fact tells of that.
        if fact.parent:
            run.spawns.add(fact.at)
    task.note_fresh_start(run.reading.time_of(fact.at, now))
    if task.opaque and task.listing.status == TaskState.QUEUED:
        task.listed = False
    if not task.listed:
        _set_status(run, task, TaskState.RUNNING, fact.at, now)


def _task_ended(run: Run, task: Task, fact: f.TaskEnded, now: Now) -> None:
    task.timeline.ended_at = fact.at
    task.question.answered_at = fact.at
    if fact.status == TaskState.FAILED:
        task.endings.failures[run.life_of(fact.at)] = fact
    else:
        task.endings.failures.pop(run.life_of(fact.at), None)
    if not task.listed:
        _set_status(run, task, fact.status, fact.at, now)
    note_waiting(run, task, fact.at, now)


def _turn_ended(run: Run, task: Task, fact: f.TurnEnded, _: Now) -> None:
    endings = task.endings
    endings.last_turn = fact
    if has_failed(fact):
        endings.turns = [*endings.turns[1 - _BAD_ENDS_KEPT :], fact]
        if not task.parent:
            run.timesheet.note_failure(fact.at)


def _files_ended(_: Run, task: Task, __: f.FilesEnded, ___: Now) -> None:
    task.endings.files_ended = True


def _lingering(_: Run, task: Task, fact: f.Lingering, __: Now) -> None:
    task.activity.lingering = fact.lingering


def _excused(run: Run, task: Task, fact: f.Excused, now: Now) -> None:
    task.activity.excused = fact.excused
    task.note_fresh_start(run.reading.time_of(fact.at, now))


def _empty_result(_: Run, task: Task, __: f.EmptyResult, ___: Now) -> None:
    task.endings.empty_result = True


def _retry_planned(_: Run, task: Task, fact: f.RetryPlanned, now: Now) -> None:
    task.dispatch.retry_until_t = now.t + min(fact.delay, _MAX_RETRY_DELAY) + GRACE


def _asked(run: Run, task: Task, fact: f.Asked, now: Now) -> None:
    if fact.open:
        task.question.asked_at = fact.at
    else:
        task.question.answered_at = fact.at
    task.timeline.gap_from = None
    note_waiting(run, task, fact.at, now)


def note_waiting(run: Run, task: Task, at: float, now: Now) -> None:
    """An open question may show in the task's status, the run's status or the log, and in only one of them."""
    question = task.question
    asked = task.status == TaskState.WAITING or run.info.asker == task.id or question.asked_at > question.answered_at
    if asked and question.waiting_t is None:
        question.waiting_t = run.reading.time_of(at, now)
    elif not asked and question.waiting_t is not None:
        question.waiting_t = None
        task.note_fresh_start(run.reading.time_of(at, now))


# Workers


def _add_worker(run: Run, task: Task, pid: int, at: float) -> Worker:
    if len(task.workers) >= MAX_KEPT:
        del task.workers[next(iter(task.workers))]
    worker = task.workers[pid] = Worker(pid, run.life_of_task(task), spawned_at=at, named_at=at)
    if task.worker is None or at >= task.worker.spawned_at:
        task.worker = worker
    return worker


def _spawned(run: Run, task: Task, fact: f.Spawned, now: Now) -> None:
    if fact.opaque:
        task.opaque = True
        note_unmetered(run, task)
    if not fact.pid:
        return
    task.worker = _add_worker(run, task, fact.pid, fact.at)
    task.worker.life = run.life
    task.dispatch.spawns += 1
    task.timeline.note_spawn(fact.at)
    task.note_progress(run.reading.time_of(fact.at, now))
    run.spawns.add(fact.at)
    run.changes.anything_t = now.t


def _worker_found(run: Run, task: Task, fact: f.WorkerFound, now: Now) -> None:
    _task_started(run, task, f.TaskStarted(task.id, fact.at, fact.role, opaque=True), now)
    _spawned(run, task, f.Spawned(task.id, fact.at, fact.pid), now)
    task.workers[fact.pid].unlisted = True


def _worker_of(run: Run, task: Task, pid: int | None, at: float) -> Worker:
    """The worker that an event is about. It is added if the record of its spawn was lost."""
    known = task.workers.get(pid) if pid else task.worker
    return known or _add_worker(run, task, pid or 0, task.started_at or at)


def _exited(run: Run, task: Task, fact: f.Exited, now: Now) -> None:
    worker = _worker_of(run, task, fact.pid, fact.at)
    worker.exited_at = fact.at
    worker.exited_t = now.t
    worker.code = fact.code
    worker.signal = fact.signal or signal_of(fact.code)
    if fact.stopped or run.lives.stopped_by_person is not None:
        worker.stopped = True
    task.timeline.exit_at = fact.at
    run.changes.anything_t = now.t
    task.note_progress(run.reading.time_of(fact.at, now))


def _stopping(run: Run, task: Task, fact: f.Stopping, _: Now) -> None:
    worker = _worker_of(run, task, fact.pid, fact.at)
    if worker.exited_at is None or fact.at - worker.exited_at < GRACE:
        worker.stopped = True
    if fact.aborted:
        task.endings.aborted_at[run.life_of(fact.at)] = fact.at


def _over_limit(run: Run, task: Task, fact: f.OverLimit, _: Now) -> None:
    worker = _worker_of(run, task, fact.pid, fact.at)
    # A warning from before the worker began was meant for an earlier one.
    if fact.at >= worker.spawned_at - GRACE:
        worker.over_limit = fact.limit


def _spawn_failed(run: Run, task: Task, fact: f.SpawnFailed, _: Now) -> None:
    task.endings.spawn_failures.setdefault(run.life, fact)


HANDLERS: dict[type, Callable[[Run, Task, Any, Now], None]] = {
    f.TaskStatus: _task_status,
    f.TaskStarted: _task_started,
    f.TaskEnded: _task_ended,
    f.TurnEnded: _turn_ended,
    f.FilesEnded: _files_ended,
    f.Excused: _excused,
    f.Lingering: _lingering,
    f.EmptyResult: _empty_result,
    f.RetryPlanned: _retry_planned,
    f.Asked: _asked,
    f.Spawned: _spawned,
    f.WorkerFound: _worker_found,
    f.OverLimit: _over_limit,
    f.Exited: _exited,
    f.Stopping: _stopping,
    f.SpawnFailed: _spawn_failed,
}
