"""What a source tells the sampler about its processes."""

from typing import NamedTuple

from crewwatch.core.model.facts import Fact, RunKey


class Claim(NamedTuple):
    """What a process's environment says about the run that it works for."""

    key: RunKey
    task: str  # empty where one worker serves several tasks
    parent: int | None  # a process with this parent, as it sees pids, is the worker itself
    depth: int = 0
    max_depth: int = 0
    # For a worker that no file names: what its run is told on taking it. A claim that has these is a worker's.
    facts: tuple[Fact, ...] = ()


class ProcessTraits(NamedTuple):
    """How the processes of one framework behave."""

    # Whether a worker's count of bytes read (`rchar`) rises in a model's stream and rests in a hang.
    reads_show_stream: bool = True
    # Whether its facts give pids as the run's own processes see them. If not, they are as the daemon sees them.
    names_own_pids: bool = True
    # Whether a worker does all of a run's tasks, and may serve other runs before, beside and after it.
    outlives_runs: bool = False
    # Whether a worker is only a launcher, whose child talks to the model.
    works_in_child: bool = False
