"""A digest of the runs at a path, written by the first framework that has runs there."""

import os
import time
from collections.abc import Callable
from functools import partial
from glob import escape, glob
from typing import Any, NamedTuple

from crewwatch.config import Settings
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey
from crewwatch.history import player, reading, runs
from crewwatch.reports import errors
from crewwatch.reports.safe import Folder
from crewwatch.sources.base import DigestRequest, Judged, Progress, Source
from crewwatch.sources.registry import FRAMEWORKS, places, sources_for


class Digest(NamedTuple):
    runs: int
    unreadable: dict[str, str]  # the reason for each
    summary: dict[str, Any]  # of the errors


def write(
    given: str, wanted: str | None, settings: Settings, out: str, progress: Progress, warn: Callable[[str], None]
) -> Digest:
    """Raises UsageError if the path holds no run."""
    path = os.path.realpath(given)
    if not os.path.exists(path):
        raise UsageError(f"There is no {given}.")
    if os.path.realpath(out) == path:
        raise UsageError("--out is the folder being read, which a digest leaves untouched. Give another.")
    if not wanted and (key := runs.run_at(path)):
        path = key.root
        wanted = key.run
    digest = partial(_digest, path, wanted, settings, out, progress, warn)
    if written := digest([path]) or digest(_roots_of_projects_in(path)):
        return written
    with_digest = [framework for framework in FRAMEWORKS.values() if framework.digest]
    missing = " and ".join(f"no {framework.name} run" for framework in with_digest)
    raise UsageError(f"{path} holds {missing}. Give {places(with_digest)}, or a folder of projects.")


def _roots_of_projects_in(path: str) -> list[str]:
    """Projects may also be grouped by their owner, one level further down."""
    folders = glob(f"{escape(path)}/*/") + glob(f"{escape(path)}/*/*/")
    return [root for folder in folders for each in FRAMEWORKS.values() for root in each.project_roots(folder[:-1])]


def _digest(
    path: str,
    wanted: str | None,
    settings: Settings,
    out: str,
    progress: Progress,
    warn: Callable[[str], None],
    roots: list[str],
) -> Digest | None:
    policy = settings.policy()
    sources = sources_for(roots, settings.choices())
    for name, source in sources.items():
        write_digest = FRAMEWORKS[name].digest
        if write_digest is None:
            continue
        request = DigestRequest(
            path=path,
            wanted=wanted,
            source=source,
            alike=[
                each for other, each in sources.items() if other != name and FRAMEWORKS[other].digest is write_digest
            ],
            policy=policy,
            out=Folder(out),
            choose=partial(runs.choose, wanted or "", where="there"),
            judge=partial(_judge, sources, policy),
            progress=progress,
            warn=warn,
        )
        if digested := write_digest(request):
            summary = errors.write(request.out, os.path.basename(path), digested.errors)
            return Digest(digested.runs, digested.unreadable, summary)
    return None


def _judge(sources: dict[str, Source], policy: Policy, key: RunKey) -> Judged:
    wall = time.time()
    read = reading.from_files(sources[key.source], key, wall)
    return Judged(read.run, player.judge(read.run, policy, wall, leader_alive=read.leader_alive))
