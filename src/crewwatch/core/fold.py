"""The fold: one fact at a time into a run's state, in constant work.

Each file's facts arrive in order, but files interleave freely. So statuses come from the
status files, history from the logs, and where two files meet their own timestamps decide.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from crewwatch.core import facts as f
from crewwatch.core.facts import Now
from crewwatch.core.state import (
    GRACE,
    MAX_TASKS,
    NEVER,
    RUN_ACTIVE,
    RUN_ENDED,
    TASK_ACTIVE,
    TASK_ENDED,
    Run,
    Task,
    Usage,
    Worker,
)
from crewwatch.core.text import signal_of

# Below this, a tree is idling: one clock tick a second is 1%.
BUSY_PCT = 5.0
# No run comes near these; they bound what a broken one can make us keep.
_MAX_KEPT = 256
_MAX_RETRY_DELAY = 10.0


def fold(run: Run, fact: f.Fact, now: Now) -> str:
    """Apply a fact. Returns the id of the task that it is about, if any."""
    kind = type(fact)
    if task_handler := _TASK_HANDLERS.get(kind):
        name: str = fact.task  # type: ignore[union-attr]
        task = run.tasks.get(name) or _add_task(run, name)
        if task is None:
            return ""
        task_handler(run, task, fact, now)
        return name
    return _RUN_HANDLERS[kind](run, fact, now) or ""


def _add_task(run: Run, name: str) -> Task | None:
    if len(run.tasks) >= MAX_TASKS:
        run.blind["tasks"] = f"the run has over {MAX_TASKS:,} tasks; the rest are ignored"
        return None
    return run.tasks.setdefault(name, Task(name, f.TaskStatus(name, "queued")))


def _seen(run: Run, at: float, now: Now) -> float:
    """When a record happened, on our clock. Only a backlog's timestamps are believed: clocks step."""
    return now.t if run.caught_up_t is not None else now.t - max(0.0, now.wall - at)


# Reading


def _opened(run: Run, fact: f.Opened, now: Now) -> None:
    run.since, run.unwatched_until, run.changed_t = fact.since, fact.unwatched_until, now.t
    run.behind, run.caught_up_t = True, None
    run.leader_alive = run.leader_gone_t = run.sampled_t = None
    run.blind.clear()


def _behind(run: Run, fact: f.Behind, now: Now) -> None:
    run.behind = fact.behind
    if not fact.behind and run.caught_up_t is None:
        run.caught_up_t = now.t


def _blind(run: Run, fact: f.Blind, _: Now) -> None:
    if not fact.reason:
        run.blind.pop(fact.where, None)
    elif len(run.blind) < _MAX_KEPT:
        run.blind[fact.where] = fact.reason


def _skipped(run: Run, fact: f.Skipped, _: Now) -> None:
    run.skipped += fact.lines


def _gap(run: Run, _: f.Gap, __: Now) -> None:
    run.gap = True


def _vanished(run: Run, fact: f.Vanished, now: Now) -> None:
    run.vanished_t = now.t if fact.gone else None
    run.changed_t = now.t


def _nothing(_: Run, __: f.Fact, ___: Now) -> None:
    pass


# The run


def _run_status(run: Run, fact: f.RunStatus, now: Now) -> str:
    before, run.info = run.info, fact
    if (before.status, before.goal_met) != (fact.status, fact.goal_met):
        run.status_t = run.changed_t = now.t
        run.moved_t = max(run.moved_t, _seen(run, fact.at, now))
        if before.status in RUN_ENDED and fact.status in RUN_ACTIVE:
            _count_resume(run, "status", fact.at, now)
        elif fact.status in RUN_ENDED:
            run.resume_seen_in = ""
    if not fact.awaits:
        run.awaiting_t = None
    elif run.awaiting_t is None:
        run.awaiting_t = _seen(run, fact.asked_at or fact.at, now)
    for name in {before.asker, fact.asker} & run.tasks.keys():
        _note_waiting(run, run.tasks[name], fact.asked_at or fact.at, now)
    return fact.asker or before.asker


def _resumed(run: Run, fact: f.Resumed, now: Now) -> None:
    _count_resume(run, "log", fact.at, now)
    run.resumed_at[-1] = fact.at
    if run.status not in RUN_ENDED and run.resume_seen_in == "log":
        run.resume_seen_in = ""


def _count_resume(run: Run, seen_in: str, at: float, now: Now) -> None:
    if run.resume_seen_in not in {"", seen_in}:
        run.resume_seen_in = ""
        return
    run.resume_seen_in = seen_in
    run.resumed_at.append(at)
    run.status_t = run.changed_t = now.t
    run.stopped_by_person = run.leader_alive = run.leader_gone_t = run.nested = None
    run.spawn_peak = (0, 0.0)


def _stop_requested(run: Run, fact: f.StopRequested, _: Now) -> None:
    run.stopped_by_person = run.stopped_by_person or fact.by_person


def _leader(run: Run, fact: f.Leader, _: Now) -> None:
    if fact.background and len(run.background_pids) < _MAX_KEPT:
        run.background_pids.add(fact.pid)
    if run.leader is None or fact.at >= run.leader.at:
        if run.leader is None or run.leader.pid != fact.pid:
            run.leader_alive = run.leader_gone_t = None
        run.leader = fact


def _leader_lost(run: Run, fact: f.LeaderLost, _: Now) -> None:
    run.leader_lost.setdefault(run.life, fact.at)


def _logged(run: Run, fact: f.Logged, now: Now) -> str:
    if fact.event in run.event_counts or len(run.event_counts) < 4 * _MAX_KEPT:
        run.event_counts[fact.event] += 1
    if run.first_at is None:
        run.first_at = fact.at
    run.last_at = max(run.last_at, fact.at)
    seen = _seen(run, fact.at, now)
    run.heard_t, run.changed_t = max(run.heard_t, seen), now.t
    task = (run.tasks.get(fact.task) or _add_task(run, fact.task)) if fact.progress else None
    if task is None:
        return ""
    line = task.timeline
    line.progress += 1
    line.first_progress_at = line.first_progress_at or fact.at
    if line.gap_from is not None and fact.at - line.gap_from > line.max_gap:
        line.max_gap, line.max_gap_at = fact.at - line.gap_from, fact.at
    line.last_progress_at = line.gap_from = fact.at
    task.heard_t, task.logged_tool = max(task.heard_t, seen), fact.tool
    return task.id


def _problem(run: Run, fact: f.Problem, now: Now) -> None:
    if len(run.problems) < _MAX_KEPT:
        run.problems.setdefault((run.life, fact.event, fact.task), (fact, now.t))
    run.changed_t = now.t


def _mark(run: Run, fact: f.Mark, now: Now) -> None:
    marks = run.marks.setdefault(fact.rule, [])
    marks.append((run.life, fact))
    del marks[:-_MAX_KEPT]
    run.changed_t = now.t


def _unlisted(run: Run, _: f.Unlisted, __: Now) -> None:
    for task in run.tasks.values():
        task.listed = False


# Tasks


def _set_status(run: Run, task: Task, status: str, at: float | None, now: Now) -> None:
    if status == task.status:
        return
    seen = _seen(run, at or now.wall, now)
    if status in TASK_ACTIVE:
        if task.status not in TASK_ACTIVE:
            task.heard_t = max(task.heard_t, seen)
        _join_life(run, task)
        run.active.add(task.id)
    else:
        run.active.discard(task.id)
    task.status, task.status_t = status, now.t
    run.moved_t, run.changed_t = max(run.moved_t, seen), now.t
    if parent := run.tasks.get(task.parent):
        (parent.delegates.add if status in TASK_ACTIVE else parent.delegates.discard)(task.id)
        parent.heard_t = max(parent.heard_t, seen)


def _join_life(run: Run, task: Task) -> None:
    if task.life != run.life:
        task.life, task.dispatches = run.life, 0


def _task_status(run: Run, task: Task, fact: f.TaskStatus, now: Now) -> None:
    task.listing, task.role = fact, task.role or fact.role
    task.opaque |= fact.opaque
    # A task without a log of its own stays queued in the list while it runs.
    task.listed = not (task.opaque and fact.status == "queued")
    if task.listed:
        ended = fact.status in TASK_ENDED
        _set_status(run, task, fact.status, fact.finished_at if ended else fact.started_at, now)
    if fact.pid and fact.pid not in task.workers and fact.started_at:
        _add_worker(run, task, fact.pid, fact.started_at).named_at = fact.pid_at or fact.started_at
    _note_waiting(run, task, run.info.asked_at or now.wall, now)


def _task_started(run: Run, task: Task, fact: f.TaskStarted, now: Now) -> None:
    _join_life(run, task)
    task.dispatches += 1
    task.dispatch_spawns, task.empty_result = 0, False
    task.role, task.runtime, task.parent = fact.role or task.role, fact.runtime, fact.parent
    task.opaque |= fact.opaque
    task.timeline.first_started_at = task.timeline.first_started_at or fact.at
    task.timeline.started_at, task.timeline.ended_at, task.timeline.gap_from = fact.at, None, None
    task.heard_t = max(task.heard_t, _seen(run, fact.at, now))
    if task.opaque and task.listing.status == "queued":
        task.listed = False
    if not task.listed:
        _set_status(run, task, "running", fact.at, now)


def _task_ended(run: Run, task: Task, fact: f.TaskEnded, now: Now) -> None:
    task.timeline.ended_at = task.answered_at = fact.at
    if fact.status == "failed":
        task.failures[run.life] = fact
    else:
        task.failures.pop(run.life, None)
    if not task.listed:
        _set_status(run, task, fact.status, fact.at, now)
    _note_waiting(run, task, fact.at, now)


def _empty_result(_: Run, task: Task, __: f.EmptyResult, ___: Now) -> None:
    task.empty_result = True


def _retry_planned(_: Run, task: Task, fact: f.RetryPlanned, now: Now) -> None:
    task.retry_until_t = now.t + min(fact.delay, _MAX_RETRY_DELAY) + GRACE


def _asked(run: Run, task: Task, fact: f.Asked, now: Now) -> None:
    if fact.open:
        task.asked_at = fact.at
    else:
        task.answered_at = fact.at
    task.timeline.gap_from = None
    _note_waiting(run, task, fact.at, now)


def _note_waiting(run: Run, task: Task, at: float, now: Now) -> None:
    """Any of three files may be the only one to show an open question."""
    asked = task.status == "waiting" or run.info.asker == task.id or task.asked_at > task.answered_at
    if asked and task.waiting_t is None:
        task.waiting_t = _seen(run, at, now)
    elif not asked and task.waiting_t is not None:
        task.waiting_t, task.heard_t = None, max(task.heard_t, _seen(run, at, now))


# Workers


def _add_worker(run: Run, task: Task, pid: int, at: float) -> Worker:
    if len(task.workers) >= _MAX_KEPT:
        del task.workers[next(iter(task.workers))]
    worker = task.workers[pid] = Worker(pid, task.life or run.life, at, at)
    if task.worker is None or at >= task.worker.spawned_at:
        task.worker = worker
    return worker


def _spawned(run: Run, task: Task, fact: f.Spawned, now: Now) -> None:
    task.opaque |= fact.opaque
    if not fact.pid:
        return
    task.worker = _add_worker(run, task, fact.pid, fact.at)
    task.worker.life = run.life
    task.dispatch_spawns += 1
    line = task.timeline
    line.spawns += 1
    line.first_spawn_at, line.last_spawn_at, line.gap_from = line.first_spawn_at or fact.at, fact.at, None
    task.heard_t = max(task.heard_t, _seen(run, fact.at, now))
    run.spawn_times.append(fact.at)
    while abs(fact.at - run.spawn_times[0]) >= 60:
        run.spawn_times.popleft()
    run.spawn_peak = max(run.spawn_peak, (len(run.spawn_times), fact.at))


def _worker_of(run: Run, task: Task, pid: int | None, at: float) -> Worker:
    """The worker that an event is about, even if its spawn was compacted away."""
    known = task.workers.get(pid) if pid else task.worker
    return known or _add_worker(run, task, pid or 0, task.started_at or at)


def _exited(run: Run, task: Task, fact: f.Exited, now: Now) -> None:
    worker = _worker_of(run, task, fact.pid, fact.at)
    worker.exited_at, worker.exited_t, worker.code = fact.at, now.t, fact.code
    worker.signal = fact.signal or signal_of(fact.code)
    worker.stopped |= fact.stopped or run.stopped_by_person is not None
    task.timeline.exit_at = fact.at
    task.heard_t = max(task.heard_t, _seen(run, fact.at, now))


def _stopping(run: Run, task: Task, fact: f.Stopping, _: Now) -> None:
    worker = _worker_of(run, task, fact.pid, fact.at)
    if worker.exited_at is None or fact.at - worker.exited_at < GRACE:
        worker.stopped = True


def _spawn_failed(run: Run, task: Task, fact: f.SpawnFailed, _: Now) -> None:
    task.spawn_failures.setdefault(run.life, fact)


# Workers' records


def _recorded(run: Run, task: Task, at: float, now: Now) -> None:
    task.recorded_at = at
    if run.caught_up_t is not None:
        task.heard_t = run.heard_t = now.t
    elif (seen := now.t + at - now.wall) > task.heard_t:
        task.heard_t = min(seen, now.t)
        run.heard_t = max(run.heard_t, task.heard_t)
    if at > run.last_at:
        run.last_at = at


def _heard(run: Run, task: Task, fact: f.Heard, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    if fact.new_turn:
        task.open_tools = 0


def _reply(run: Run, task: Task, fact: f.Reply, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    task.open_tools = 0
    task.loops.new_turn()
    task.replies += 1
    task.tool_calls += fact.tool_calls
    task.model = fact.model or task.model
    cost = fact.cost
    if task.model not in task.by_model and len(task.by_model) < _MAX_KEPT:
        task.by_model[task.model] = Usage()
    for usage in (task.usage, run.usage, task.by_model.get(task.model) or Usage()):
        usage.add(fact.tokens, cost[4])
    if cost[4]:
        parts = task.cost_parts
        task.cost_parts = (parts[0] + cost[0], parts[1] + cost[1], parts[2] + cost[2], parts[3] + cost[3])
    if fact.outcome == "aborted":
        return
    task.last_outcome, task.last_error = fact.outcome, fact.error
    if fact.outcome == "error":
        task.api_errors += 1
        task.storms.error(task.replies, fact.at, task.model, fact.error)
    else:
        task.storms.end()
    if task.waiting_t is not None and fact.at > task.asked_at > NEVER:
        task.answered_at = max(task.answered_at, fact.at)
        _note_waiting(run, task, fact.at, now)


def _tool_started(run: Run, task: Task, fact: f.ToolStarted, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    task.open_tools += 1
    task.tool = fact.name
    task.loops.call(fact.name, fact.digest)


def _tool_ended(run: Run, task: Task, fact: f.ToolEnded, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    if task.open_tools:
        task.open_tools -= 1


def _tool_result(run: Run, task: Task, fact: f.ToolResult, now: Now) -> None:
    _recorded(run, task, fact.at, now)
    task.tool_results += 1
    task.loops.result(fact.digest, fact.at)


# Processes


def _sample(run: Run, fact: f.Sample, now: Now) -> None:
    elapsed = 0.0 if run.sampled_t is None else now.t - run.sampled_t
    run.sampled_t = now.t
    changed: dict[str, list[f.Proc]] = defaultdict(list)
    gone: dict[str, list[int]] = defaultdict(list)
    for pid in fact.gone:
        if pid in run.owners:
            gone[run.owners.pop(pid)].append(pid)
    for proc in fact.changed:
        if not proc.task or proc.task in run.tasks or _add_task(run, proc.task):
            run.owners[proc.pid] = proc.task
            changed[proc.task].append(proc)
    for name in {*run.owners.values(), *gone}:
        tree = run.tree_of(name)
        tree.update(changed.get(name, []), gone.get(name, []), now.t, elapsed)
        run.sampled = True
        if name and tree.cpu_pct >= BUSY_PCT and run.tasks[name].phase in {"tool", "working"}:
            run.tasks[name].busy_t = now.t
    for name in fact.heard:
        if name in run.tasks:
            run.tasks[name].busy_t = now.t
    if fact.leader_alive is not False:
        run.leader_gone_t = None
    elif run.leader_gone_t is None:
        run.leader_gone_t = now.t
        run.leader_gone_at = now.wall if run.leader_alive else run.written_at
    run.leader_alive = fact.leader_alive


def _nested(run: Run, fact: f.Nested, _: Now) -> None:
    run.nested = run.nested or fact


def _booted(run: Run, fact: f.Booted, _: Now) -> None:
    run.boot = fact.boot


_RUN_HANDLERS: dict[type, Callable[[Run, Any, Now], str | None]] = {
    f.Opened: _opened,
    f.Behind: _behind,
    f.Closed: _nothing,
    f.Tick: _nothing,
    f.Blind: _blind,
    f.Skipped: _skipped,
    f.Gap: _gap,
    f.Vanished: _vanished,
    f.RunStatus: _run_status,
    f.Resumed: _resumed,
    f.StopRequested: _stop_requested,
    f.Leader: _leader,
    f.LeaderLost: _leader_lost,
    f.Logged: _logged,
    f.Problem: _problem,
    f.Mark: _mark,
    f.Unlisted: _unlisted,
    f.Sample: _sample,
    f.Nested: _nested,
    f.Booted: _booted,
}
_TASK_HANDLERS: dict[type, Callable[[Run, Task, Any, Now], None]] = {
    f.TaskStatus: _task_status,
    f.TaskStarted: _task_started,
    f.TaskEnded: _task_ended,
    f.EmptyResult: _empty_result,
    f.RetryPlanned: _retry_planned,
    f.Asked: _asked,
    f.Spawned: _spawned,
    f.Exited: _exited,
    f.Stopping: _stopping,
    f.SpawnFailed: _spawn_failed,
    f.Heard: _heard,
    f.Reply: _reply,
    f.ToolStarted: _tool_started,
    f.ToolEnded: _tool_ended,
    f.ToolResult: _tool_result,
}
