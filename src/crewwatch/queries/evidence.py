"""Gathering the evidence on one alert or run, with the caller's own rights. Nothing is stored or sent."""

import contextlib
import math
import string
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.engine import refold
from crewwatch.core.errors import UsageError
from crewwatch.core.evidence import Evidence, QuotedCall, Related
from crewwatch.core.model import repeats
from crewwatch.core.model.constants import LEADER, NEVER
from crewwatch.core.model.facts import RANK, Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.outcomes import ending_of
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ACTIVE, RunState, TaskState
from crewwatch.core.model.task import Task
from crewwatch.core.model.views import run_view
from crewwatch.core.patterns import failure_digest, result_digest
from crewwatch.core.text import encodable
from crewwatch.core.units import epoch
from crewwatch.daemon import control
from crewwatch.history import player, runs
from crewwatch.history.reading import from_files, store_knows_more
from crewwatch.history.verdict import problems_among
from crewwatch.procs.family import everyone, family
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.view import ProcessView
from crewwatch.queries import present
from crewwatch.sources.base import EvidenceRequest, Excerpts, Source
from crewwatch.sources.registry import FRAMEWORKS, Choices, sources_for
from crewwatch.store.reading import RunArchive, stored_if_readable
from crewwatch.store.records import StoredRun

_TEXT_CHARS = 20_000
_LEAST_PREFIX = 4
_MOST_PROBLEMS = 3
# A run's totals need all of its files. Past this many bytes, they are left to `crewwatch report`.
_MOST_READ = 32 * 2**20
_LAST_CALLS = 20
_CALL_CHARS = 500
_LEAST_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class ShowRequest:
    name: str  # an alert's id or the start of it, or anything that names a run
    task: str | None = None
    roots_are_given: bool = False  # look nowhere else for a run


class _KnownState(NamedTuple):
    run: Run
    now: Now
    note: str = ""
    is_whole: bool = True


class Inquiry:
    """`store` is None if there is none to read. `alerts` are its alerts, with their marks."""

    def __init__(
        self, settings: Settings, store: RunArchive | None, alerts: list[Alert], kernel: Kernel, *, has_daemon: bool
    ) -> None:
        self._settings = settings
        self._store = store
        self._kernel = kernel
        self._has_daemon = has_daemon
        self._alerts = alerts
        self._stored = store.runs() if store else []

    def about(self, request: ShowRequest) -> Evidence:
        """Raises UsageError unless the name fits exactly one alert or run."""
        if alert := self._alert_named(request.name):
            return self.about_alert(alert, request.task)
        try:
            source, key = runs.find(request.name, self._settings, self._store, only_given=request.roots_are_given)
        except runs.NoSuchRunError as error:
            if not set(request.name) <= set(string.hexdigits):
                raise
            raise UsageError(f"No alert on this host has the id {request.name}. {error}") from None
        return self._about_run(source, key, request.task, None)

    def about_alert(self, alert: Alert, task: str | None = None) -> Evidence:
        message = alert.message
        stored = self.stored_run(message.source, message.root, message.run)
        if stored:
            return self.about_stored(stored, task, alert)
        found = Evidence(alert=message, muted_by=alert.muted_by, related=self._related(alert, []))
        if message.run:
            found.notes.append("The store no longer has this alert's run.")
        return found

    def about_stored(self, stored: StoredRun, task: str | None, alert: Alert | None = None) -> Evidence:
        key = stored.key
        roots = [key.root, *self._settings.watch.roots]
        source = sources_for(roots, Choices([key.source], self._settings.choices().prices))[key.source]
        return self._about_run(source, key, task, alert)

    def stored_run(self, source: str | None, root: str | None, name: str | None) -> StoredRun | None:
        """The run that messages and views call by these names."""
        for stored in reversed(self._stored):
            if (stored.key.source, encodable(stored.key.root), encodable(stored.name)) == (source, root, name):
                return stored if source in FRAMEWORKS else None
        return None

    def stored_alert(self, alert_id: str) -> Alert | None:
        return next((alert for alert in self._alerts if alert.message.id == alert_id), None)

    def _alert_named(self, name: str) -> Alert | None:
        names = [stored.name for stored in self._stored]
        if len(name) < _LEAST_PREFIX or name in names:
            return None
        alerts = [alert for alert in self._alerts if alert.message.id.startswith(name)]
        matches = [f"alert {alert.message.id}  {alert.message.rule}" for alert in alerts]
        matches += [f"run {run}" for run in names if run.startswith(name)]
        if alerts and len(matches) > 1:
            raise UsageError(
                "\n  ".join([f"{name} is the start of {len(matches)} ids. Give more of it:", *matches[:8]])
            )
        return alerts[0] if alerts else None

    def _about_run(self, source: Source, key: RunKey, task: str | None, alert: Alert | None) -> Evidence:
        stored = self._store.run(key) if self._store else None
        own = {alert.message.id for alert in self._store.alerts_of(stored.id)} if self._store and stored else set()
        alerts = [alert for alert in self._alerts if alert.message.id in own]
        state = self._state(source, key, stored)
        run = state.run
        problems = self._problems_in(run) if stored is None and state.is_whole else []
        if task and task not in run.tasks:
            raise UsageError(f"Run {run.name} has no task {task}. It has: {', '.join(run.tasks) or 'none'}.")
        message = alert.message if alert else None
        task = task or (message and message.task) or _task_to_show(run, alerts or problems)

        views = everyone(self._kernel)
        owners = self._live_owners(run, views)
        request = EvidenceRequest(
            run=run,
            task=task,
            turn_at=epoch(message.at) if message and not (alert and alert.firing) else None,
            workers={
                owner: pid
                for pid, owner in owners.items()
                if owner != LEADER and run.tree_of(owner).procs[pid].role == "worker"
            },
            processes=views.values(),
        )
        excerpts = source.evidence(request)
        if excerpts.pid and excerpts.pid in views:
            owners.setdefault(excerpts.pid, task)
        ending = ending_of(run) if state.is_whole else None
        return Evidence(
            alert=message,
            muted_by=alert.muted_by if alert else None,
            run=run_view(run, state.now, self._settings.policy().origin_of(run)) if state.is_whole else None,
            task=task or None,
            goal=excerpts.goal[:_TEXT_CHARS] or None,
            outcome_evidence=ending.evidence if ending else None,
            answer=excerpts.answer[-_TEXT_CHARS:] or None,
            changed_files=[encodable(path) for path in excerpts.changed],
            error=(excerpts.error or _stored_error(run, task, excerpts))[:_TEXT_CHARS] or None,
            calls=last_calls(_calls_of_its_time(excerpts.calls, message)),
            processes=family(views, owners),
            related=self._related(alert, alerts),
            files=[encodable(path) for path in excerpts.files],
            commands=excerpts.commands,
            notes=[*map(_as_note, problems[:_MOST_PROBLEMS]), *_notes(excerpts, state, is_stored=stored is not None)],
        )

    def _problems_in(self, run: Run) -> list[Alert]:
        """What the rules find in the files of a run that no daemon has judged. Judging changes a run."""
        return problems_among(player.judge(deepcopy(run), self._settings.policy(), time.time()), [])

    def _state(self, source: Source, key: RunKey, stored: StoredRun | None) -> _KnownState:
        """A running daemon has folded the run already, and knows its processes. Otherwise the files are fresher."""
        recorded = self._stored_state(stored) if stored and stored.cursor else None
        if recorded and self._has_daemon:
            return recorded
        wall = time.time()
        now = Now(wall, wall)
        files = from_files(source, key, wall, most_bytes=_MOST_READ, kernel=self._kernel)
        if recorded and store_knows_more(files, lambda: recorded.run, is_followed=False):
            if files.run.status is RunState.UNKNOWN or not files.is_whole:
                return recorded._replace(note="No daemon is running, so this is its last record.")
            return recorded
        if not files.is_whole:
            note = f"{files.run.name} is too large to add up here. `crewwatch report` has its tasks and totals."
            return _KnownState(files.run, now, note, is_whole=False)
        for fact in files.processes:
            fold(files.run, fact, now)
        return _KnownState(files.run, now)

    def _stored_state(self, stored: StoredRun) -> _KnownState:
        assert self._store
        run = refold(*self._store.latest_state(stored, stored.key))
        return _KnownState(run, Now(self._store.meta("t", 0.0), stored.updated))

    def _live_owners(self, run: Run, views: Mapping[int, ProcessView]) -> dict[int, str]:
        """A pid may have gone to another process since it was recorded, and must then not be offered to `kill`."""
        if run.processes.boot != self._kernel.boot_id():
            return {}
        return {
            pid: owner
            for pid, owner in run.processes.owners.items()
            if pid in views and views[pid].stat.start == run.tree_of(owner).procs[pid].start
        }

    def _related(self, shown: Alert | None, of_run: Sequence[Alert]) -> list[Related]:
        """The worst first, and of equals the latest."""
        alerts = {alert.message.id: alert for alert in of_run}
        if shown:
            for alert in self._alerts:
                if alert.message.id == shown.muted_by or alert.muted_by == shown.message.id:
                    alerts[alert.message.id] = alert
            alerts.pop(shown.message.id, None)
        ordered = sorted(alerts.values(), key=_importance, reverse=True)
        return [Related(alert.message, alert.muted_by) for alert in ordered]


@contextlib.contextmanager
def inquiry(settings: Settings, folder: Path, warn: Callable[[str], None]) -> Iterator[Inquiry]:
    with stored_if_readable(folder, warn) as store:
        alerts = (
            present.alerts(folder, math.inf) if store else present.subscribers_alerts(folder, time.time(), math.inf)
        )
        yield Inquiry(settings, store, alerts, Kernel(), has_daemon=store is not None and control.is_running(folder))


def _as_note(problem: Alert) -> str:
    return f"Its files show {problem.message.rule}: {problem.message.summary}"


def _importance(alert: Alert) -> tuple[bool, int, str]:
    message = alert.message
    return message.state == "firing" and not alert.muted_by, RANK[message.severity], message.at


def _task_to_show(run: Run, alerts: Sequence[Alert]) -> str:
    """The one in trouble, or else the one that worked last."""
    for alert in sorted(alerts, key=_importance, reverse=True):
        message = alert.message
        if message.task in run.tasks and message.is_loud:
            return message.task or ""

    def interest(task: Task) -> tuple[bool, bool, bool, float]:
        has_failed = task.status == TaskState.FAILED and not run.is_bystander(task)
        return task.status in TASK_ACTIVE, not task.parent, has_failed, task.activity.recorded_at or NEVER

    return max(run.tasks.values(), key=interest).id if run.tasks else ""


def _stored_error(run: Run, name: str, excerpts: Excerpts) -> str:
    """The excerpt that the facts hold, for when the whole error cannot be read."""
    if excerpts.files and not excerpts.unreadable:
        return ""
    task = run.tasks.get(name)
    return (task and (task.listing.error or task.replies.last_error)) or run.info.detail


def _notes(excerpts: Excerpts, state: _KnownState, *, is_stored: bool) -> list[str]:
    notes = [f"{encodable(path)} cannot be read: {reason}." for path, reason in excerpts.unreadable.items()]
    if any("permission" in reason for reason in excerpts.unreadable.values()):
        notes.append("Run this as the agent's user, or with sudo.")
    if not excerpts.files and not excerpts.unreadable:
        rest = " This is what the store has." if is_stored else ""
        notes.append(f"Its files are gone, or it wrote none.{rest}")
    if state.note:
        notes.append(state.note)
    return notes


def _calls_of_its_time(calls: list[QuotedCall], alert: Message | None) -> list[QuotedCall]:
    """What came after an alert was resolved is no evidence for it."""
    if alert is None or alert.state != "resolved":
        return calls
    return [call for call in calls if (call.at or "") <= alert.at]


class _LoopSpan(NamedTuple):
    """`first` and `end` are places in the list of calls."""

    first: int
    end: int
    period: int
    rounds: int


def last_calls(calls: Sequence[QuotedCall]) -> list[QuotedCall]:
    """The latest calls, cut short. A cycle is listed once, with the number of its rounds."""
    shown: list[QuotedCall] = []
    place = 0
    for loop in _loops(calls):
        last_round = loop.end - loop.period
        if last_round >= place:
            shown += calls[place : loop.first]
            shown += [replace(call, repeats=loop.rounds) for call in calls[last_round : loop.end]]
            place = loop.end
    shown += calls[place:]
    return [
        replace(call, command=call.command[:_CALL_CHARS], result=call.result and call.result[:_CALL_CHARS])
        for call in shown[-_LAST_CALLS:]
    ]


def _loops(calls: Sequence[QuotedCall]) -> list[_LoopSpan]:
    """They are found as the rule `tool_loop` finds them, so times and ids in a result are ignored."""
    cycles = repeats.Cycles()
    loops = {}
    for call in calls:
        arguments = zlib.crc32(call.command.encode(errors="replace"))
        digest_of = failure_digest if call.failed else result_digest
        result = -1 if call.result is None else digest_of(call.result.encode(errors="replace"))
        cycles.add(repeats.CallDigest(call.tool, arguments, result, polls=False), at=0.0, seconds=0.0)
        loop = cycles.loops.current
        if loop and loop.count >= _LEAST_ROUNDS:
            loops[loop.number] = _LoopSpan(loop.number, cycles.seen, len(loop.cycle), loop.count)
    return sorted(loops.values())
