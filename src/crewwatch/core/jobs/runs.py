"""Telling the host when a job's run begins, and when it ends."""

from collections.abc import Sequence

from crewwatch.core.jobs.state import Jobs
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAIN
from crewwatch.core.model.facts import JobKey, Now, Place
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ENDED, Stage
from crewwatch.core.model.turn_endings import Reason, RunEnding, RunOutcome, may_have_worked
from crewwatch.core.text import encodable


def news_of(run: Run, key: JobKey | None, place: Place, jobs: Jobs, now: Now, *, is_leaving: bool) -> list[f.Fact]:
    """What the host does not know yet. `key` is the run's job, if it has one. Each resume counts as a run."""
    running_in = jobs.running_in(run.key)
    left: list[f.Fact] = [f.JobRunLeft(running_in, run.key)] if running_in else []
    if key is None:
        return left
    if run.reading.behind:
        return left if is_leaving else []
    ending = ending_of(run)
    if ending and (is_leaving or _is_final(run, now)):
        job = jobs.by_key.get(key)
        is_known = job is not None and job.has_counted(encodable(run.name), ended_at(run))
        return left if is_known else [_ended(run, key, place, ending)]
    if is_leaving:
        return left
    if key != running_in and run.stage is Stage.ACTIVE and not run.abandoned:
        return [f.JobRunBegan(key, run.key, encodable(run.name), began_at(run), place)]
    return []


def duties_to_check(run: Run, news: Sequence[f.Fact], jobs: Jobs) -> f.Duties | None:
    """The duties on which the outcome in the news still depends."""
    for fact in news:
        if isinstance(fact, f.JobRunEnded) and not fact.is_history and run.duties is None:
            job = jobs.by_key.get(fact.job)
            ending = ending_of(run)
            if job and job.duties != f.NO_DUTIES and ending and may_have_worked(ending):
                return job.duties
    return None


def _is_final(run: Run, now: Now) -> bool:
    """A conversation's ending arrives in one piece. A framework's files change one at a time."""
    main = run.tasks.get(MAIN)
    return (main is not None and main.dispatch.in_process) or run.settled(now)


def began_at(run: Run) -> float:
    if run.lives.resumed_at:
        return run.lives.resumed_at[-1]
    return run.info.created_at or run.log.first_at or run.info.at


def ended_at(run: Run) -> float:
    return run.info.at if run.status in RUN_ENDED else run.written_at


def _ended(run: Run, key: JobKey, place: Place, ending: RunEnding) -> f.JobRunEnded:
    cost = run.usage.known_cost
    last_turn = run.tasks[MAIN].endings.last_turn if MAIN in run.tasks else None
    return f.JobRunEnded(
        key,
        run.key,
        encodable(run.name),
        ended_at(run),
        place,
        began_at(run),
        ending.outcome,
        str(ending.reason),
        cost=None if cost is None else cost - run.lives.cost_before,
        tokens=run.usage.tokens - run.lives.tokens_before,
        is_history=ended_at(run) < run.reading.since,
        work=last_turn.work if last_turn else f.NO_WORK,
        commit=run.commit,
        seems_well=ending.outcome is RunOutcome.UNKNOWN and _seems_well(run, ending, last_turn),
    )


def _seems_well(run: Run, ending: RunEnding, last_turn: f.TurnEnded | None) -> bool:
    has_exited_well = last_turn is not None and last_turn.code == 0
    return has_exited_well or ending.reason == Reason.ENDED_ON_CHANGE or run.duties is not None
