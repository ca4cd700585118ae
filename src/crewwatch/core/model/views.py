"""A run's state as users see it."""

from collections.abc import Mapping
from typing import NamedTuple

from crewwatch.core.alerting.messages import RunView, TaskView, Tokens
from crewwatch.core.model.facts import JobKey, Now
from crewwatch.core.model.graph import queues
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Phase
from crewwatch.core.model.task import Task
from crewwatch.core.model.usage import Usage
from crewwatch.core.text import encodable, plain_name
from crewwatch.core.units import iso


class Attribution(NamedTuple):
    """Whose a run or an alert is."""

    project: str | None = None
    labels: Mapping[str, str] = {}  # the user's own
    user: str | None = None
    job: JobKey | None = None
    folder: str | None = None  # the name of its subfolder or worktree, if that is not the project's

    @property
    def job_name(self) -> str | None:
        return self.job.name if self.job else None


NO_ORIGIN = Attribution()


def run_view(run: Run, now: Now, origin: Attribution = NO_ORIGIN) -> RunView:
    places = queues(run)
    started = run.info.created_at or run.log.first_at
    leader = run.current_leader
    ending = ending_of(run)
    return RunView(
        source=run.key.source,
        root=encodable(run.key.root),
        run=encodable(run.name),
        status=run.status,
        outcome=ending.outcome if ending else None,
        reason=ending.reason if ending else None,
        started_at=iso(started) if started else None,
        duration_s=round(max(0.0, run.written_at - started), 1) if started else None,
        leader_pid=run.processes.outer_pid(leader.pid) if leader else None,
        leader_alive=run.leader.alive,
        cost=run.usage.rounded_cost,
        tokens=_tokens(run.usage),
        skipped_lines=run.reading.skipped,
        lower_bounds=run.usage.partial or run.reading.gap or (run.usage.cost > 0 and bool(run.unpriced_models())),
        cost_basis=run.usage.basis,
        attended=run.info.attended,
        project=origin.project,
        job=origin.job_name,
        labels=dict(origin.labels),
        user=run.user or None,
        unit=run.processes.unit.name if run.processes.unit else None,
        tasks=[_task_view(run, run.tasks[name], places[name], now) for name in sorted(run.tasks)],
    )


def _task_view(run: Run, task: Task, queue: str, now: Now) -> TaskView:
    tree = task.tree
    worker = task.worker
    phase = task.phase
    working = phase not in {Phase.QUEUED, Phase.DONE, Phase.SLOT}
    return TaskView(
        id=task.id,
        status=plain_name(task.status, "other"),
        queue=queue,
        phase=phase,
        role=_name(task.role),
        tool=_name(task.current_tool),
        model=_name(task.replies.model),
        silent_s=round(task.silence(now), 1) if working and phase is not Phase.IDLE else None,
        pid=(run.processes.outer_pid(worker.pid) or None) if worker and working else None,
        processes=len(tree.procs),
        cpu_pct=round(tree.cpu_pct, 1) if tree.procs else None,
        cpu_seconds=round(tree.cpu_seconds, 2) if tree.rss_stats.count else None,
        rss_bytes=tree.rss if tree.procs else None,
        pss_bytes=tree.shown_pss(now.t),
        cost=task.usage.rounded_cost,
        cost_basis=task.usage.basis,
        tokens=_tokens(task.usage),
        lower_bounds=task.usage.partial,
        tool_calls=task.calls.requested,
        attempts=len(task.listing.attempts),
    )


def _name(given: str) -> str | None:
    return plain_name(given, "other") if given else None


def _tokens(usage: Usage) -> Tokens:
    return Tokens(usage.input, usage.output, usage.cache_read, usage.cache_write)
