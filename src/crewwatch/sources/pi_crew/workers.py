"""Which run a process works for, going by the variables that pi-crew gives each worker.

A task's worker names its run's folder and its task. A dynamic workflow's worker names only the run's id,
and a goal's judge only its parent. No file tells of those two, so their claims introduce them to the run.
"""

import os
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import PurePosixPath

from crewwatch.core.model.facts import Fact, Leader, RunKey, WorkerFound
from crewwatch.procs.claims import Claim
from crewwatch.procs.view import ProcessView
from crewwatch.sources.io.files import read_whole
from crewwatch.sources.io.loose import pid, table
from crewwatch.sources.pi_crew.documents import parse_any
from crewwatch.sources.pi_crew.paths import ID, NAME, crew_roots, key_of, run_folder
from crewwatch.system import fs

_RUN_ID = "PI_CREW_BROKER_RUN_ID"
_PARENT = "PI_CREW_PARENT_PID"
_JUDGE = "goal-judge"
_GOAL = "goal_"
# Node 24 names its main thread, and so its process, MainThread.
_RUNNER_NAMES = ("node", "MainThread")
# A process's start time is known only to about a second.
_START_SLACK = 2.0


class Workers:
    def __init__(self, roots: Callable[[], Iterable[str]]) -> None:
        self._roots = roots
        self._goals: set[RunKey] = set()

    def note_open(self, key: RunKey) -> None:
        """A judge can belong only to a goal loop that is being read."""
        if key.run.startswith(_GOAL):
            self._goals.add(key)

    def claim(self, process: ProcessView) -> Claim | None:
        """A worker's commands inherit its variables, so they get claims too."""
        if process.variable("PI_CREW_KIND") != "subagent":
            return None
        task = _name(process, "PI_CREW_TASK_ID") or _name(process, "PI_CREW_BROKER_TASK_ID")
        run = _name(process, _RUN_ID)
        events = process.variable("PI_CREW_EVENTS_PATH") or ""
        folder = process.variable("PI_CREW_STATE_ROOT") or os.path.dirname(events)
        if folder.startswith("/"):
            return _claim(process, key_of(process.reachable(folder)), task)
        if run.startswith(_JUDGE):
            return self._claim_judge(process, run)
        if run and task:
            return _claim(process, self._find(process, run), task)
        if run:
            return self._claim_script_worker(process, run)
        return None

    def _claim_script_worker(self, process: ProcessView, run: str) -> Claim | None:
        if not _is_worker(process):
            return None
        role = _name(process, "PI_CREW_ROLE")
        task = f"{role or 'worker'}-{process.inner_pid}"
        found = WorkerFound(task, process.started_at, process.inner_pid, role)
        leader = Leader(_number(process, _PARENT), process.started_at)
        return _claim(process, self._find(process, run), task, (leader, found))

    def _claim_judge(self, process: ProcessView, task: str) -> Claim | None:
        runner = process.other(process.stat.ppid)
        if runner is None or not _is_worker(process):
            return None
        found = WorkerFound(task, process.started_at, process.inner_pid, _JUDGE)
        return _claim(process, self._goal_led_by(runner), task, (found,))

    def _find(self, process: ProcessView, run: str) -> RunKey | None:
        for root in sorted(self._roots()):
            if fs.isdir(run_folder(key := RunKey(NAME, root, run))):
                return key
        return _run_near(process, process.cwd, run)

    def _goal_led_by(self, runner: ProcessView) -> RunKey | None:
        """A pid can be used again, so it is the first goal to name the runner's pid since the runner began."""
        named_at = {}
        for key in list(self._goals):
            path = f"{run_folder(key)}/async.pid"
            try:
                named = pid(table(parse_any(read_whole(path, 4096))).get("pid"))
                written_at = fs.lstat(path).st_mtime
            except OSError:
                if not fs.isdir(run_folder(key)):
                    self._goals.discard(key)
                continue
            if named == runner.inner_pid and written_at > runner.started_at - _START_SLACK:
                named_at[key] = written_at
        return min(named_at, key=named_at.__getitem__, default=None)


def run_of_runner(process: ProcessView) -> RunKey | None:
    """The run that a background runner leads. It has no variables of a worker, but its arguments tell."""
    if not process.name.startswith(_RUNNER_NAMES):
        return None
    words = process.cmdline
    if not any("background-runner" in word for word in words):
        return None
    options = dict(pairwise(words))
    run = options.get("--run-id", "")
    return _run_near(process, options.get("--cwd", ""), run) if ID.fullmatch(run) else None


def _run_near(process: ProcessView, folder: str, run: str) -> RunKey | None:
    """The run with this id in the project that holds a folder, which is as the process sees it."""
    if not folder.startswith("/"):
        return None
    path = PurePosixPath(folder)
    for project in (path, *path.parents):
        for root in crew_roots(str(project).rstrip("/")):
            reachable = process.reachable(f"{root}/state/runs/{run}")
            if reachable and fs.isdir(reachable):
                return key_of(reachable)
    return None


def _claim(process: ProcessView, key: RunKey | None, task: str, facts: tuple[Fact, ...] = ()) -> Claim | None:
    if key is None:
        return None
    return Claim(
        key,
        task,
        parent=None if _is_guest(process) else _number(process, _PARENT),
        depth=_number(process, "PI_CREW_DEPTH"),
        max_depth=_number(process, "PI_CREW_MAX_DEPTH"),
        facts=facts,
    )


def _is_worker(process: ProcessView) -> bool:
    """Whether it is the worker itself, and not one of its commands."""
    leader = _number(process, _PARENT)
    if not leader or _is_guest(process):
        return False
    parent = process.other(process.stat.ppid)
    if parent and parent.inner_pid == leader:
        return True
    # A worker whose leader has died has a new parent, which lacks its variables.
    return process.name == "pi" and (parent is None or parent.variable(_RUN_ID) != process.variable(_RUN_ID))


def _is_guest(process: ProcessView) -> bool:
    """A scratchpad's guest is a child of a worker, and names that worker as its parent."""
    return process.variable("PI_CREW_GUEST") is not None


def _name(process: ProcessView, variable: str) -> str:
    value = process.variable(variable) or ""
    return value if ID.fullmatch(value) else ""


def _number(process: ProcessView, variable: str) -> int:
    value = process.variable(variable) or ""
    return int(value) if re.fullmatch(r"[0-9]{1,9}", value) else 0
