"""When a run's state is worth saving."""

from collections import Counter

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.run import Run

# Folding this many facts again takes a few milliseconds, so fewer are not worth a snapshot.
_FEW_FACTS = 1000
# A busy run is saved this often, and sooner after a backlog of this many facts.
_EVERY = 300.0
_MANY_FACTS = 10_000
# Saving takes time for each task, and holds up the event loop. So only this many tasks are saved in one second.
_TASKS_A_SECOND = 400


class SnapshotTiming:
    def __init__(self) -> None:
        self._unsaved: Counter[RunKey] = Counter()  # facts since each run's last snapshot
        self._saved_t: dict[RunKey, float] = {}
        self._second = 0
        self._tasks_saved = 0  # in that second

    def count(self, key: RunKey, facts: int) -> None:
        self._unsaved[key] += facts

    def take_if_due(self, run: Run, t: float) -> bool:
        """If it returns True, the caller must save the run."""
        unsaved = self._unsaved[run.key]
        if unsaved < _FEW_FACTS or run.reading.behind:
            return False
        if unsaved < _MANY_FACTS and t - self._saved_t.get(run.key, NEVER) < _EVERY:
            return False
        if int(t) != self._second:
            self._second = int(t)
            self._tasks_saved = 0
        if self._tasks_saved + len(run.tasks) > _TASKS_A_SECOND:
            return False
        self._tasks_saved += len(run.tasks)
        del self._unsaved[run.key]
        self._saved_t[run.key] = t
        return True

    def forget(self, key: RunKey) -> None:
        self._unsaved.pop(key, None)
        self._saved_t.pop(key, None)
