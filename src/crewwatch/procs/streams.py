"""Signs of life that no file shows. They tell a slow stream from a hang."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Phase
from crewwatch.procs.claims import ProcessTraits
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.sockets import WHOLE_NAMESPACE, Traffic
from crewwatch.procs.stat import ProcFile
from crewwatch.procs.tracked import ProcessTable, Tracked

# An idle event loop reads 8 bytes to wake itself. A model's smallest chunk is larger.
_LEAST_READ = 16
_LONGEST_PAUSE = 2  # samples without a read, within one stream
# A namespace's total also counts packet headers, such as the 52 bytes that answer a TCP keep-alive.
_LEAST_IN_NAMESPACE = 160
# A request to a model is larger than this. What answers it at once may be an error, and a retry is not progress.
_REQUEST = 1024
# Sockets cost more to look at, so they are asked about only this often, and only after this much silence.
_SOCKETS_EVERY = 2.0
_AWAITING_MODEL = frozenset({Phase.STARTUP, Phase.MODEL, Phase.WORKING})


class _InputSign(Enum):
    """What a worker has read since the last sample."""

    NOTHING = auto()
    ONCE = auto()  # something, after a pause
    STEADY = auto()


@dataclass(slots=True)
class _Reads:
    file: ProcFile
    total: int | None = None  # `rchar`
    cpu_ns: int | None = None  # the process's CPU clock when that was read
    quiet_samples: int = 0


class Streams:
    def __init__(self, kernel: Kernel, table: ProcessTable, traits: Callable[[RunKey], ProcessTraits]) -> None:
        self._kernel = kernel
        self._table = table
        self._traits = traits
        self._reads: dict[int, _Reads] = {}  # by pid
        self._traffic: dict[int, dict[int, Traffic]] = {}  # by pid and inode
        self._sockets_t = NEVER

    def receiving(self, runs: Mapping[RunKey, Run], now: Now) -> dict[RunKey, set[str]]:
        """For each of these runs, the tasks that have shown such a sign since the last call."""
        tasks: dict[RunKey, set[str]] = defaultdict(set)
        silent: dict[int, list[tuple[RunKey, str]]] = defaultdict(list)
        sockets_due = now.t - self._sockets_t >= _SOCKETS_EVERY - 0.1
        for process in self._table.named.values():
            reading = None
            for key, owner in process.owners.items():
                if owner.role != "worker" or key not in runs:
                    continue
                traits = self._traits(key)
                if traits.reads_show_stream:
                    reading = reading or self._reading(process)
                    has_sockets = bool(self._traffic.get(process.pid))
                    if _is_sign_of_life(reading, runs[key], owner.task, has_sockets=has_sockets):
                        tasks[key].add(owner.task)
                        continue
                if sockets_due:
                    served = runs[key].active if traits.outlives_runs else {owner.task} & runs[key].active
                    waiting = [(key, name) for name in served if _is_silent(runs[key], name, now)]
                    for pid in self._with_children(process) if waiting and traits.works_in_child else [process.pid]:
                        silent[pid] += waiting
            for key, name in self._waiting_for(process, runs):
                tasks[key].add(name)
        if sockets_due:
            self._sockets_t = now.t
            for pid in self._streaming([pid for pid, waiting in silent.items() if waiting]):
                for key, name in silent[pid]:
                    tasks[key].add(name)
        return tasks

    def forget(self, pid: int) -> None:
        self._traffic.pop(pid, None)
        if reads := self._reads.pop(pid, None):
            reads.file.close()

    def _with_children(self, launcher: Tracked) -> list[int]:
        return [launcher.pid, *(each.pid for each in self._table.tracked.values() if each.stat.ppid == launcher.pid)]

    def _reading(self, process: Tracked) -> _InputSign:
        pid = process.pid
        if pid not in self._reads:
            self._reads[pid] = _Reads(ProcFile(f"{self._kernel.proc}/{pid}/io"))
        reads = self._reads[pid]
        if process.cpu_ns is not None and process.cpu_ns == reads.cpu_ns:
            reads.quiet_samples += 1
            return _InputSign.NOTHING
        reads.cpu_ns = process.cpu_ns
        words = reads.file.read(64).split(None, 2)
        if not words:
            return _InputSign.NOTHING
        before = reads.total
        reads.total = int(words[1])
        if before is None or reads.total - before <= _LEAST_READ:
            reads.quiet_samples += 1
            return _InputSign.NOTHING
        is_steady = reads.quiet_samples <= _LONGEST_PAUSE
        reads.quiet_samples = 0
        return _InputSign.STEADY if is_steady else _InputSign.ONCE

    def _streaming(self, pids: list[int]) -> list[int]:
        before = self._traffic
        self._traffic = self._kernel.traffic(pids) if pids else {}
        return [pid for pid, traffic in self._traffic.items() if _streams(before.get(pid, {}), traffic)]

    def _waiting_for(self, agent: Tracked, runs: Mapping[RunKey, Run]) -> list[tuple[RunKey, str]]:
        """A task whose tool started another run's agent waits for that run, which is judged by itself."""
        parent = self._table.tracked.get(agent.stat.ppid)
        if parent is None or agent.stat.zombie:
            return []
        return [
            (key, owner.task)
            for key, owner in parent.owners.items()
            if key not in agent.owners
            and key in runs
            and owner.task in runs[key].active
            and runs[key].tasks[owner.task].phase is Phase.TOOL
        ]


def _is_sign_of_life(reading: _InputSign, run: Run, name: str, *, has_sockets: bool) -> bool:
    """A runtime also reads for its own housekeeping, which must not hide a hang.

    So in a wait for the model, reads count only if they are steady and no connection can tell us better.
    """
    if reading is _InputSign.NOTHING:
        return False
    if name not in run.tasks or run.tasks[name].phase is not Phase.MODEL:
        return True
    return reading is _InputSign.STEADY and not has_sockets


def _is_silent(run: Run, name: str, now: Now) -> bool:
    task = run.tasks[name]
    return now.t - task.activity.progress_t >= _SOCKETS_EVERY and task.phase in _AWAITING_MODEL


def _streams(before: dict[int, Traffic], after: dict[int, Traffic]) -> bool:
    """Whether a connection that was already open has received more, and was not merely asked again."""
    for inode in before.keys() & after.keys():
        least = _LEAST_IN_NAMESPACE if inode == WHOLE_NAMESPACE else _LEAST_READ
        received = after[inode].received - before[inode].received
        sent = after[inode].sent - before[inode].sent
        if received > least and sent < _REQUEST:
            return True
    return False
