"""The facts about runs' processes: regular samples, exits as they happen, and shared memory on demand."""

from collections.abc import Callable, Iterator

from crewwatch.core.engine import Engine
from crewwatch.core.model.facts import Fact, Now, RunKey
from crewwatch.core.rules.resources import RSS_GROWTH, RSS_HIGH
from crewwatch.procs.claims import Claim
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.memory import MemoryMeter
from crewwatch.procs.sampler import ProcessSampler
from crewwatch.procs.view import ProcessView
from crewwatch.sources.registry import process_traits

_MEMORY_RULES = frozenset({RSS_HIGH.name, RSS_GROWTH.name})


class ProcessWatch:
    def __init__(self, engine: Engine, claim: Callable[[ProcessView], Claim | None], kernel: Kernel) -> None:
        self._engine = engine
        self._meter = MemoryMeter(kernel)
        self.sampler = ProcessSampler(claim, process_traits, kernel)

    def sample(self, now: Now) -> dict[RunKey, list[Fact]]:
        """For the runs whose backlog has been read. Raises OSError if descriptors run out."""
        runs = {key: run for key, run in self._engine.runs.items() if run.reading.caught_up_t is not None}
        measured = self._meter.measure(self._too_large(), self._engine.runs, now)
        facts = self.sampler.sample(runs, now)
        for key in measured.keys() & runs.keys():
            facts[key] = measured[key] + facts.get(key, [])
        return facts

    def _too_large(self) -> Iterator[tuple[RunKey, str]]:
        """The trees for which an alert about memory is held or firing."""
        for key, alert_set in self._engine.lifecycle.alert_sets.items():
            for slot in alert_set.watched:
                if key and slot.rule in _MEMORY_RULES:
                    yield key, slot.subject
