"""Facts about a whole run, and about reading it."""

from collections.abc import Callable
from typing import Any

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import GRACE, MAIN, MAX_KEPT
from crewwatch.core.model.facts import Now
from crewwatch.core.model.fold.tasks import note_waiting, task_named
from crewwatch.core.model.run import LoggedMark, LoggedProblem, Run, Turn
from crewwatch.core.model.statuses import RUN_ACTIVE, RUN_ENDED, RunState

# How far the times of one resume may differ between the status file and the log.
_RESUME_LAG = 5.0


# Reading


def _opened(run: Run, fact: f.Opened, now: Now) -> None:
    run.user = fact.user or run.user
    reading = run.reading
    reading.since = fact.since
    reading.unwatched_until = fact.unwatched_until
    reading.slept = fact.slept
    reading.behind = True
    reading.caught_up_t = None
    reading.blind.clear()
    reading.blind_tasks.clear()
    reading.vanished_t = None  # the new reader says so again if the files are still gone
    run.changes.anything_t = now.t
    run.leader.forget_sightings()
    run.processes.sampled_t = None


def _behind(run: Run, fact: f.Behind, now: Now) -> None:
    run.reading.behind = fact.behind
    if not fact.behind and run.reading.caught_up_t is None:
        run.reading.caught_up_t = now.t


def _blind_spot(run: Run, fact: f.BlindSpot, _: Now) -> None:
    reading = run.reading
    if not fact.reason:
        reading.blind.pop(fact.where, None)
        reading.blind_tasks.pop(fact.where, None)
    elif len(reading.blind) < MAX_KEPT:
        reading.blind[fact.where] = fact.reason
        if fact.task:
            reading.blind_tasks[fact.where] = fact.task


def _skipped(run: Run, fact: f.Skipped, _: Now) -> None:
    run.reading.skipped += fact.lines


def _gap(run: Run, _: f.Gap, __: Now) -> None:
    run.reading.gap = True


def _vanished(run: Run, fact: f.Vanished, now: Now) -> None:
    run.reading.vanished_t = now.t if fact.gone else None
    run.changes.anything_t = now.t


def _nothing(_: Run, __: f.Fact, ___: Now) -> None:
    pass


# The run


def _run_status(run: Run, fact: f.RunStatus, now: Now) -> str:
    before = run.info
    run.info = fact
    if fact.unmetered:
        run.usage.partial = True
    if (before.status, before.goal_met) != (fact.status, fact.goal_met):
        _change_status(run, before.status, fact, now)
    asked_at = fact.asked_at or fact.at
    if not fact.awaits:
        run.changes.awaiting_t = None
    elif run.changes.awaiting_t is None:
        run.changes.awaiting_t = run.reading.time_of(asked_at, now)
    for name in {before.asker, fact.asker} & run.tasks.keys():
        note_waiting(run, run.tasks[name], asked_at, now)
    return fact.asker or before.asker


def _change_status(run: Run, before: RunState, fact: f.RunStatus, now: Now) -> None:
    changes = run.changes
    lives = run.lives
    changes.status_t = changes.anything_t = now.t
    changes.any_status_t = max(changes.any_status_t, run.reading.time_of(fact.at, now))
    if before in RUN_ENDED and fact.status in RUN_ACTIVE:
        already_logged = bool(lives.resumed_at) and lives.resumed_at[-1] >= lives.ended_at - _RESUME_LAG
        # A run that is winding down may say "running" again for a moment. That is no resume.
        flickers = 0 <= fact.at - lives.ended_at < GRACE
        # A headless conversation has one record of its status, and a loop may resume it at once, however briefly.
        if fact.attended is False or not (already_logged or flickers):
            lives.unlogged_resumes.append(fact.at)
            _begin_life(run, fact.at, now)
    elif fact.status in RUN_ENDED:
        lives.ended_at = fact.at
    if fact.status is RunState.CANCELLED:
        lives.stopped.add(run.life_of(fact.at))


def _duties_checked(run: Run, fact: f.DutiesChecked, _: Now) -> str:
    run.duties = fact if fact.life == run.life else None
    return MAIN


def _in_repository(run: Run, fact: f.InRepository, _: Now) -> None:
    run.repository = fact.path
    run.commit = fact.commit


def _resumed(run: Run, fact: f.Resumed, now: Now) -> None:
    """A resume shows both in the status file and in the log. Whichever is read first begins the new life."""
    lives = run.lives
    counted = next((at for at in lives.unlogged_resumes if fact.at <= at + _RESUME_LAG), None)
    if counted is None:
        _begin_life(run, fact.at, now)
    else:
        lives.unlogged_resumes.remove(counted)
        lives.resumed_at[lives.resumed_at.index(counted)] = fact.at


def _begin_life(run: Run, at: float, now: Now) -> None:
    run.lives.resumed_at.append(at)
    run.duties = None
    run.lives.cost_before = run.usage.cost
    run.lives.tokens_before = run.usage.tokens
    run.lives.stopped_by_person = None
    run.changes.status_t = run.changes.anything_t = now.t
    run.leader.forget_sightings()
    run.spawns.peak = 0
    run.spawns.nested = None


def _turn_began(run: Run, fact: f.TurnBegan, now: Now) -> None:
    run.turn = Turn(run.turn.number + 1, fact.at)
    run.changes.anything_t = now.t
    # An agent that gives itself prompts can loop across turns. A person may well ask for the same thing twice.
    if run.info.attended and not fact.automatic:
        run.failures.start_over()
        for task in run.tasks.values():
            task.calls.repeats.start_over()
    if fact.brings_news or not fact.automatic:
        for task in run.tasks.values():
            task.calls.repeats.got_news()
    for name in run.active:
        task = run.tasks[name]
        # A delegate that is still at work belongs to the turn that started it.
        if not task.parent:
            task.join_turn(run.turn.number)
            task.note_fresh_start(run.reading.time_of(fact.at, now))


def _stop_requested(run: Run, fact: f.StopRequested, _: Now) -> None:
    run.lives.stopped_by_person = run.lives.stopped_by_person or fact.by_person
    run.lives.stopped.add(run.life)


def _leader(run: Run, fact: f.Leader, _: Now) -> None:
    leader = run.leader
    if fact.background and len(leader.background_pids) < MAX_KEPT:
        leader.background_pids.add(fact.pid)
    if leader.named is None or fact.at >= leader.named.at:
        if leader.named is None or leader.named.pid != fact.pid:
            leader.forget_sightings()
        leader.named = fact


def _leader_lost(run: Run, fact: f.LeaderLost, _: Now) -> None:
    run.leader.lost.setdefault(run.life, fact.at)


def _logged(run: Run, fact: f.Logged, now: Now) -> str | None:
    log = run.log
    if fact.event in log.event_counts or len(log.event_counts) < 4 * MAX_KEPT:
        log.event_counts[fact.event] += 1
    if log.first_at is None:
        log.first_at = fact.at
    seen_t = run.reading.time_of(fact.at, now)
    log.last_at = max(log.last_at, fact.at)
    log.last_t = max(log.last_t, seen_t)
    run.changes.anything_t = now.t
    task = task_named(run, fact.task) if fact.progress else None
    if task is None:
        return None
    task.timeline.note_progress(fact.at)
    task.note_progress(seen_t)
    task.calls.logged_tool = fact.tool
    return task.id


def _problem(run: Run, fact: f.Problem, now: Now) -> None:
    if len(run.log.problems) < MAX_KEPT:
        run.log.problems.setdefault((run.life, fact.event, fact.task), LoggedProblem(fact, run.life, now.t))
    run.changes.anything_t = now.t


def _mark(run: Run, fact: f.Mark, now: Now) -> None:
    marks = run.log.marks.setdefault(fact.rule, [])
    marks.append(LoggedMark(fact, run.life))
    del marks[:-MAX_KEPT]
    run.changes.anything_t = now.t


def _unlisted(run: Run, _: f.Unlisted, __: Now) -> None:
    for task in run.tasks.values():
        task.listed = False


# A handler may return the id of a task that the fact touched.
HANDLERS: dict[type, Callable[[Run, Any, Now], str | None]] = {
    f.Opened: _opened,
    f.Behind: _behind,
    f.Closed: _nothing,
    f.Tick: _nothing,
    f.BlindSpot: _blind_spot,
    f.Skipped: _skipped,
    f.Gap: _gap,
    f.Vanished: _vanished,
    f.RunStatus: _run_status,
    f.InRepository: _in_repository,
    f.DutiesChecked: _duties_checked,
    f.Resumed: _resumed,
    f.TurnBegan: _turn_began,
    f.StopRequested: _stop_requested,
    f.Leader: _leader,
    f.LeaderLost: _leader_lost,
    f.Logged: _logged,
    f.Problem: _problem,
    f.Mark: _mark,
    f.Unlisted: _unlisted,
}
