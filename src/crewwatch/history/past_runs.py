"""The runs that only their files tell of, such as those from before crewwatch was installed."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import RunView
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.statuses import RunState
from crewwatch.core.model.views import run_view
from crewwatch.core.text import encodable
from crewwatch.history import reading, runs
from crewwatch.sources.registry import identity_of


def views(settings: Settings, state: Path, seconds: float, shown: Sequence[RunView]) -> list[RunView]:
    """Those that were written within so many seconds and are not shown yet, the oldest first. Copies are left out."""
    wall = time.time()
    sources = runs.sources_on_disk(settings, state, only_given=False)
    listing, _ = runs.readable_runs(sources)
    places = {(view.source, view.root, view.run) for view in shown}
    known = {identity_of(it.key) for it in listing if _place(it.key, it.name) in places}
    policy = settings.policy()
    found = []
    for listed in sorted(listing, key=lambda listed: listed.written_at):
        if listed.written_at < wall - seconds or identity_of(listed.key) in known:
            continue
        known.add(identity_of(listed.key))
        with contextlib.suppress(OSError):
            read = reading.from_files(sources[listed.key.source], listed.key, wall)
            run = read.run
            # Files that were copied are newer than the work that they tell of.
            if run.status is not RunState.UNKNOWN and run.written_at >= wall - seconds:
                view = run_view(run, Now(wall, wall), policy.origin_of(run))
                found.append(replace(view, leader_alive=read.leader_alive))
    return found


def _place(key: RunKey, name: str) -> tuple[str, str, str]:
    return key.source, encodable(key.root), encodable(name)
