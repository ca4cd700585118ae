"""Checking that a run which has ended did what its job must."""

from concurrent.futures import Future
from functools import partial

import structlog

from crewwatch.core.engine import Engine
from crewwatch.core.jobs.runs import began_at, ended_at
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now, Place, RunKey
from crewwatch.core.model.turn_endings import Reason
from crewwatch.core.text import label
from crewwatch.core.units import duration
from crewwatch.jobs import products
from crewwatch.jobs.expectations import TakeFacts
from crewwatch.sources.io.files import why
from crewwatch.sources.repositories import git_folder_of
from crewwatch.system import fs, threads

_MOST_LOOKS = 4
# A script may write the file, or commit, just after its agent has ended.
_WAIT_FOR_PRODUCTS = 5.0
log = structlog.get_logger()


class DutyWatch:
    """Looks at what each run of a job with duties has left. The engine holds back the run's ending until then."""

    def __init__(self, engine: Engine, take: TakeFacts) -> None:
        self._engine = engine
        self._take = take
        self._since_t: dict[RunKey, float] = {}
        self._looks: dict[RunKey, Future[tuple[str, str]]] = {}

    def tick(self, now: Now) -> None:
        waiting = self._engine.unchecked_runs
        self._since_t = {key: self._since_t.get(key, now.t) for key in waiting}
        self._looks = {key: look for key, look in self._looks.items() if key in waiting}
        for key, duties in list(waiting.items()):
            run = self._engine.runs[key]
            if key not in self._looks and len(self._looks) < _MOST_LOOKS:
                folder = self._folder_of(run.place)
                look = partial(_shortfall, duties, key.root, folder, began_at(run), ended_at(run))
                self._looks[key] = threads.start(look)
                threads.finishes(self._looks[key], 0.02)
            if key in self._looks and self._looks[key].done():
                done = self._looks.pop(key)
                reason, evidence = ("", "") if done.exception() else done.result()
                if reason in {"", Reason.OVERDUE} or now.t - self._since_t[key] >= _WAIT_FOR_PRODUCTS:
                    self._take(key, [f.DutiesChecked(run.life, reason, evidence)])

    def _folder_of(self, place: Place) -> str:
        return place.folder or self._engine.policy.catalog.judging(place.source).project_folder(place.root)


def _shortfall(duties: f.Duties, root: str, folder: str, began: float, ended: float) -> tuple[str, str]:
    """A reason and its evidence, both empty if the run did its duties or that cannot be told."""
    try:
        files = products.OwnersFiles(fs.stat(root).st_uid)
        folders = [each for each in (folder, duties.folder) if each and fs.isdir(each)]
        if folders and duties.produces:
            wrote = any(products.wrote_file(files, each, duties.produces, began) for each in folders)
            if not wrote:
                return Reason.NO_FILE, f"it wrote no file that matches {label(duties.produces)}"
        if folders and duties.commits:
            repositories = {git for each in folders if (git := git_folder_of(root, each))}
            if not any(products.added_commit(files, git, began) for git in repositories):
                return Reason.NO_COMMIT, "it added no commit"
    except (OSError, products.CannotTellError) as error:
        log.warning(
            "duties_not_checked", folder=folder, reason=why(error) if isinstance(error, OSError) else str(error)
        )
    if duties.max_duration and ended - began > duties.max_duration:
        limit = duration(duties.max_duration)
        return Reason.OVERDUE, f"it took {duration(ended - began)}, and its max_duration is {limit}"
    return "", ""
