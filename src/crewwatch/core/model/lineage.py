"""Which runs' agents were started by other runs' agents."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import field

from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.run import Run

# An agent may start the next one and exit, so a descendant is remembered this long after it started.
_KEPT = 600.0
# The pid of a run's worker, or else the run. An agent's run gets a new key when its transcript appears.
AgentId = int | RunKey


class Descendant(NamedTuple):
    started_at: float
    parent: AgentId
    first: AgentId  # the agent at the top of its chain
    first_run: RunKey
    depth: int  # 2 if the first agent started it


class Lineage(Mutable):
    descendants: dict[AgentId, Descendant] = field(default_factory=dict)

    def update(self, runs: Mapping[RunKey, Run], wall: float) -> None:
        known = dict(self.descendants)
        live = set()
        for run in runs.values():
            start = run.spawns.started_by
            if start is None:
                continue
            agent = _agent_of(run)
            parent = _agent_of(runs[start.parent]) if start.parent in runs else start.parent
            # A nearer parent may be found later, and a chain's first run may get a new key.
            before = known.get(agent)
            if before is None or (start.parent in runs and (before.parent != parent or before.first == parent)):
                known[agent] = Descendant(start.at, parent, parent, start.parent, 2)
            if start.parent in runs and run.processes.owners:
                live.add(agent)
        self.descendants = {}
        # Oldest first, so that a parent is placed before its children, in whichever order they were found.
        for agent, each in sorted(known.items(), key=lambda item: item[1].started_at):
            if agent not in live and wall - each.started_at >= _KEPT:
                continue
            self.descendants[agent] = each
            if each.parent != agent and (above := self.descendants.get(each.parent)):
                self.descendants[agent] = above._replace(
                    started_at=each.started_at, parent=each.parent, depth=above.depth + 1
                )


def _agent_of(run: Run) -> AgentId:
    worker = next((task.worker for task in run.tasks.values() if task.worker and task.worker.pid), None)
    return run.processes.outer_pid(worker.pid) if worker else run.key
