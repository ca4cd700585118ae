"""Finding runs for a command."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey
from crewwatch.sources.base import Listed, Source
from crewwatch.sources.io.files import expand
from crewwatch.sources.registry import PLACES, rootless_sources, sources_for
from crewwatch.store.reading import RunArchive, stored
from crewwatch.system import fs

_SHOWN = 8


class NoSuchRunError(UsageError):
    """No run has the name, as opposed to several."""


def sources_of(settings: Settings, store: RunArchive | None, *, only_given: bool = False) -> dict[str, Source]:
    """Over the settings' roots and, unless `only_given`, the working directory and all that the daemon has found."""
    if only_given:
        return sources_for(settings.watch.roots, settings.choices())
    known = {root: found_by for root, (_, found_by) in store.roots().items()} if store else {}
    roots = [*settings.watch.roots, *project_roots(), *known]
    return sources_for(roots, settings.choices(), discover=settings.watch.discover, known=known)


def sources_on_disk(settings: Settings, state: Path, *, only_given: bool) -> dict[str, Source]:
    """For commands that need no store. If there is one, it only adds the roots that the daemon has found."""
    if only_given or not settings.watch.discover:
        return sources_of(settings, None, only_given=True)
    with contextlib.suppress(sqlite3.Error, UsageError), stored(state) as store:
        return sources_of(settings, store)
    return sources_of(settings, None)


def readable_runs(sources: Mapping[str, Source]) -> tuple[list[Listed], dict[str, str]]:
    """The runs on disk, and the reason for each place that cannot be read."""
    listing = [listed for source in sources.values() for listed in source.listing()]
    unreadable = {listed.name: listed.problem for listed in listing if listed.problem}
    return [listed for listed in listing if not listed.problem], unreadable


def project_roots() -> list[str]:
    """The roots of the project that holds the working directory."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if found := [root for source in rootless_sources().values() for root in source.project_roots(str(folder))]:
            return found
    return []


def roots_under(patterns: Sequence[str], roots: Iterable[str]) -> set[str]:
    """Of roots that were found, and may since be gone, those that the patterns name or hold."""
    meant = {root for path in expand(patterns) for each in rootless_sources().values() for root in each.roots_in(path)}
    named = tuple(f"{fs.realpath(root)}/" for root in meant)
    return {
        root
        for root in set(roots)
        if f"{root}/".startswith(named) or any(fnmatchcase(f"{root}/", f"{pattern}/*") for pattern in patterns)
    }


def run_at(path: str) -> RunKey | None:
    """The run that a path names, if any."""
    return next(filter(None, (source.run_at(path) for source in rootless_sources().values())), None)


def find(wanted: str, settings: Settings, store: RunArchive | None, *, only_given: bool) -> tuple[Source, RunKey]:
    """The run that an id, a part of one, a path or `latest` means. Raises UsageError."""
    if _is_path(wanted):
        key = run_at(wanted)
        root = key.root if key else os.path.abspath(wanted)
        wanted = key.run if key else "latest"
        only_given = True
        settings = replace(settings, watch=replace(settings.watch, roots=(root,)))
    sources = sources_of(settings, store, only_given=only_given)
    found = {run.key: run for source in sources.values() for run in source.listing()}
    kept = [run for run in store.runs() if run.cursor and run.key.source in sources] if store else []
    inside = roots_under(settings.watch.roots, (run.key.root for run in kept))
    for run in kept:
        if not only_given or run.key.root in inside:
            found.setdefault(run.key, Listed(run.key, run.name, run.updated))
    candidates = list(found.values())
    if wanted == "latest" and not only_given:
        # Inside a project, the latest run is that project's.
        here = project_roots()
        candidates = [run for run in candidates if run.key.root in here] or candidates
    where = f"in {', '.join(settings.watch.roots)}" if only_given else "in the known roots or the store"
    key = choose(wanted, candidates, where).key
    return sources[key.source], key


def _is_path(name: str) -> bool:
    """A plain word may be a run's name, even if a folder here has the same name."""
    return os.path.exists(name) and ("/" in name or "." in name or run_at(name) is not None)


def choose(wanted: str, runs: Sequence[Listed], where: str) -> Listed:
    """By exact name, `latest`, unique prefix, or unique part. Raises UsageError, listing the near ones."""
    problems = "".join(f"\n{run.name} cannot be read: {run.problem}" for run in runs if run.problem)
    runs = sorted((run for run in runs if not run.problem), key=lambda run: (run.written_at, run.key), reverse=True)
    if not runs:
        raise NoSuchRunError(f"No run was found {where}. Give --root with {PLACES}.{problems}")
    for matches in (
        [run for run in runs if run.name == wanted],
        runs[:1] if wanted == "latest" else [],
        [run for run in runs if wanted and run.name.startswith(wanted)],
        [run for run in runs if wanted and wanted in run.name],
        [run for run in runs if wanted in rootless_sources()[run.key.source].other_names(run.key)],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UsageError(f"{len(matches)} runs match {wanted}. Give more of its name, or --root:{_list(matches)}")
    import difflib

    names = difflib.get_close_matches(wanted, [run.name for run in runs], _SHOWN, 0.5)
    near = [next(run for run in runs if run.name == name) for name in names]
    raise NoSuchRunError(
        f"No run matches {wanted} {where}. The {'nearest' if near else 'latest'}:{_list(near or runs)}{problems}"
    )


def _list(runs: Sequence[Listed]) -> str:
    return "".join(f"\n  {run.name}  in {run.key.root}" for run in runs[:_SHOWN])
