"""Checking that a run which has ended did what its job must."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import structlog

from crewwatch.core.engine import Engine
from crewwatch.core.jobs.naming import holds
from crewwatch.core.jobs.runs import began_at, ended_at
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import MAIN
from crewwatch.core.model.facts import Now, Place, RunKey
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import Stage
from crewwatch.core.model.turn_endings import Reason
from crewwatch.core.text import label
from crewwatch.core.units import duration
from crewwatch.jobs import products
from crewwatch.jobs.expectations import TakeFacts
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import list_pids, read_stat
from crewwatch.procs.view import ProcessView
from crewwatch.sources.io.files import why
from crewwatch.sources.repositories import git_folder_of
from crewwatch.system import fs, threads

_MOST_LOOKS = 4
# A script may write the file, or commit, after its agent has ended. It gets this long after its last command.
_WAIT_FOR_PRODUCTS = 5.0
_LOOK_WHILE_WAITING = 2.0
# Its commands count for this long, unless the job has a max_duration.
_LONGEST_SCRIPT = 1800.0
# A longer `sleep` is a loop's pause between two runs.
_LONGEST_SLEEP = 60.0
# An exit is noticed, and so dated, up to this late.
_EXIT_SEEN_LATE = 2.0
log = structlog.get_logger()


@dataclass
class _Wait:
    """For one run's products."""

    quiet_since_t: float  # when its script was last seen at work
    look: Future[tuple[str, str]] | None = None
    look_t: float = 0.0  # when the next is due
    command: ProcessView | None = None  # that its script was last seen to run
    shortfall: tuple[str, str] | None = None  # as the last look found it
    is_one_step: bool = False  # a later run had another prompt, so this one may be a step of a longer script


class DutyWatch:
    """Looks at what each run of a job with duties has left. The engine holds back the run's ending until then."""

    def __init__(self, engine: Engine, take: TakeFacts, kernel: Kernel) -> None:
        self._engine = engine
        self._take = take
        self._kernel = kernel
        self._waits: dict[RunKey, _Wait] = {}

    def tick(self, now: Now) -> None:
        waiting = self._engine.unchecked_runs
        self._waits = {key: self._waits.get(key) or _Wait(now.t) for key in waiting}
        free_looks = _MOST_LOOKS - sum(wait.look is not None for wait in self._waits.values())
        for key, duties in list(waiting.items()):
            run = self._engine.runs[key]
            wait = self._waits[key]
            if not wait.is_one_step and self._waits_for_next_run(run, duties, wait, now):
                continue
            if wait.look is None and free_looks > 0 and now.t >= wait.look_t:
                free_looks -= 1
                folder = self._folder_of(run.place)
                wait.look = threads.start(partial(_shortfall, duties, key.root, folder, began_at(run), ended_at(run)))
                threads.finishes(wait.look, 0.02)
            if wait.look and wait.look.done():
                reason, evidence = ("", "") if wait.look.exception() else wait.look.result()
                wait.look = None
                wait.shortfall = (reason, evidence)
                if reason in {"", Reason.OVERDUE} or not self._may_still_come(run, duties, wait, now):
                    self._take(key, [f.DutiesChecked(run.life, reason, evidence)])

    def _waits_for_next_run(self, run: Run, duties: f.Duties, wait: _Wait, now: Now) -> bool:
        """What a loop's next run produces must not count for this one. Only its end shows whether it is a loop's."""
        if wait.shortfall is None or wait.look:
            return False
        later = [other for other in self._other_runs(run) if began_at(other) > _earliest_exit(run)]
        if not later:
            return False
        prompts = {_prompt_of(other) for other in later if ending_of(other)}
        if prompts and _prompt_of(run) not in prompts:
            wait.is_one_step = True
            return False
        wait.quiet_since_t = now.t
        if prompts or not _has_time(run, duties, now):
            self._take(run.key, [f.DutiesChecked(run.life, *wait.shortfall)])
        return True

    def _other_runs(self, run: Run) -> list[Run]:
        """Of its job, that are in memory."""
        engine = self._engine
        job = engine.origin(run.key).job
        others = (other for other in engine.runs.values() if other is not run and not other.info.attended)
        return [other for other in others if engine.origin(other.key).job == job]

    def _may_still_come(self, run: Run, duties: f.Duties, wait: _Wait, now: Now) -> bool:
        """Whether the script that started the agent is still at work, or was just now."""
        if _has_time(run, duties, now):
            if not (wait.command and wait.command.again() and _is_at_work(wait.command, now)):
                wait.command = self._later_command(run, now)
            # An agent that another one has called is a part of that one's work.
            if wait.command or any(other.stage is Stage.ACTIVE for other in self._other_runs(run)):
                wait.quiet_since_t = now.t
                wait.look_t = now.t + _LOOK_WHILE_WAITING
        return now.t - wait.quiet_since_t < _WAIT_FOR_PRODUCTS

    def _later_command(self, run: Run, now: Now) -> ProcessView | None:
        """A process in the run's service or project that began after its agent had ended."""
        proc = self._kernel.proc
        booted_at = now.wall - self._kernel.uptime()
        since = _earliest_exit(run)
        place = run.place
        for pid in list_pids(proc):
            stat = read_stat(proc, pid)
            if stat is None or stat.zombie:
                continue
            process = ProcessView(proc, pid, stat, booted_at)
            if process.started_at <= since or not _is_at_work(process, now):
                continue
            if place.is_own_unit and place.unit:
                is_its_own = process.unit is not None and process.unit.name == place.unit
            else:
                is_its_own = any(
                    holds(each, process.cwd) for each in (self._folder_of(place), place.repository) if each
                )
            if is_its_own:
                return process.bare()
        return None

    def _folder_of(self, place: Place) -> str:
        return place.folder or self._engine.policy.catalog.judging(place.source).project_folder(place.root)


def _has_time(run: Run, duties: f.Duties, now: Now) -> bool:
    if duties.max_duration:
        return now.wall < began_at(run) + duties.max_duration - 2 * _WAIT_FOR_PRODUCTS
    return now.wall < ended_at(run) + _LONGEST_SCRIPT


def _earliest_exit(run: Run) -> float:
    return max(began_at(run), ended_at(run) - _EXIT_SEEN_LATE)


def _prompt_of(run: Run) -> int:
    last_turn = run.tasks[MAIN].endings.last_turn if MAIN in run.tasks else None
    return last_turn.work.prompt if last_turn else 0


def _is_at_work(command: ProcessView, now: Now) -> bool:
    if command.name == "sleep":
        return now.wall - command.started_at < _LONGEST_SLEEP
    return command.name != "crewwatch"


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
