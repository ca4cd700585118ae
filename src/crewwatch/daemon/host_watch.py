"""The host's own facts: its headroom, its silences and crewwatch's blind spots."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.core.model.host import Host
from crewwatch.core.model.run import Run
from crewwatch.core.text import label
from crewwatch.daemon.recorder import Recorder
from crewwatch.sources.io.files import why
from crewwatch.store.mark_files import FollowedFile
from crewwatch.store.marks import SILENCES

_HEADROOM_EVERY = 2.0
_MAX_BLIND_SPOTS = 50
# `replay` starts an hour before its period, so what it needs of the host's state is stored again more often.
_RESTATE_EVERY = 1800.0
# The disk of a run is sampled if the run was written this long before watching began, or later.
_RECENT = 3600.0


class HostWatch:
    def __init__(self, folder: Path, headroom: Callable[[Iterable[str], Sequence[Run], float], f.HostSample]) -> None:
        self.sampling_problem = ""
        self._folder = folder
        self._headroom = headroom
        self._silences = FollowedFile(SILENCES, folder, "silences_unreadable")
        self._headroom_t = NEVER
        self._restated_t = NEVER

    def silences(self, now: Now) -> list[f.Fact]:
        """The silences, if their file has changed."""
        if self._silences.refresh(now.wall):
            return [f.Silenced(tuple(self._silences.entries))]
        return []

    def tick(
        self, host: Host, problems: dict[str, str], recorder: Recorder, now: Now, *, watching: bool, at_work: bool
    ) -> list[f.Fact]:
        """Nothing at all while the host is idle, so that an idle daemon writes nothing."""
        problems = {label(where, 300): label(problems[where], 300) for where in sorted(problems)[:_MAX_BLIND_SPOTS]}
        problems |= {label(str(self._folder), 300): label(recorder.trouble(), 4096), "/proc": self.sampling_problem}
        facts: list[f.Fact] = [
            f.BlindSpot(where, problems.get(where, ""))
            for where in sorted(problems.keys() | host.blind.keys() - {"crewwatch"})
            if problems.get(where, "") != host.blind.get(where, "")
        ]
        if not (facts or at_work or watching or recorder.problem):
            return []
        if now.t - self._restated_t >= _RESTATE_EVERY:
            self._restated_t = now.t
            facts = [*_state_of(host), *facts]
        if now.t - self._headroom_t >= _HEADROOM_EVERY - 0.1:
            self._headroom_t = now.t
            roots = self._roots_to_sample(host, recorder, watching=watching)
            try:
                facts.append(self._headroom(roots, list(host.runs.values()), now.t))
            except OSError as error:
                self.sampling_problem = f"memory and disks cannot be sampled: {why(error)}"
        return facts or [f.Tick()]

    def _roots_to_sample(self, host: Host, recorder: Recorder, *, watching: bool) -> set[str]:
        runs = (run for run in host.runs.values() if not run.abandoned)
        roots = {run.key.root for run in runs if run.written_at >= run.reading.since - _RECENT}
        # A disk that has been reported is followed until it recovers, even after its runs have failed.
        if watching and host.sample:
            roots.update(root for pool in host.sample.disks for root in pool.roots)
        if recorder.problem:
            roots.add(str(self._folder))
        return roots


def _state_of(host: Host) -> list[f.Fact]:
    """Facts that change nothing, and tell a replay which starts here what it has missed."""
    facts: list[f.Fact] = [f.BlindSpot(where, reason) for where, reason in host.blind.items()]
    if host.silences:
        facts.append(f.Silenced(host.silences))
    return facts
