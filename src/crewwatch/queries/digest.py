"""The digest of the runs at a path, from the first framework that has runs there."""

import os
from collections.abc import Callable
from functools import partial
from glob import escape, glob
from itertools import groupby

from crewwatch.config import Settings
from crewwatch.core.errors import UsageError
from crewwatch.history import runs
from crewwatch.queries.task_digest import task_digest
from crewwatch.sources.digest import Digest, DigestRequest, ShowProgress
from crewwatch.sources.registry import FRAMEWORKS, PLACES, rootless_sources, sources_for


def read(
    given: str, wanted: str | None, settings: Settings, progress: ShowProgress, warn: Callable[[str], None]
) -> tuple[str, Digest]:
    """The name of what was digested, and its digest. Raises UsageError if the path holds no run."""
    path = os.path.realpath(given)
    if not os.path.exists(path):
        raise UsageError(f"There is no {given}.")
    if not wanted and (key := runs.run_at(given)):
        path = key.root
        wanted = key.run
    choose = partial(runs.choose, wanted or "", where="there")
    request = DigestRequest(path, wanted, settings.policy(), choose, progress, warn)
    if digest := _digest([path], settings, request) or _digest(_roots_of_projects_in(path), settings, request):
        return os.path.basename(path), digest
    missing = " and ".join(f"no {name} run" for name in FRAMEWORKS)
    raise UsageError(f"{path} holds {missing}. Give {PLACES}, or a folder of projects.")


def _roots_of_projects_in(path: str) -> list[str]:
    """Projects may also be grouped by their owner, one level further down."""
    folders = glob(f"{escape(path)}/*/") + glob(f"{escape(path)}/*/*/")
    sources = rootless_sources().values()
    return [root for folder in folders for source in sources for root in source.project_roots(folder[:-1])]


def _digest(roots: list[str], settings: Settings, request: DigestRequest) -> Digest | None:
    """Sources of one class share a digest, so one index covers the conversations of every agent."""
    for _, group in groupby(sources_for(roots, settings.choices()).values(), type):
        alike = list(group)
        if digest := alike[0].digest(request) or task_digest({source.name: source for source in alike}, request):
            return digest
    return None
