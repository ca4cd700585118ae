"""Totals across runs: what today has cost, each day's usage, and the lines that were skipped.

Costs come from the usage store, and from the open runs where those are ahead of it. A run's total is always taken
whole and never added to, so nothing counts twice when a run is read again.
"""

import contextlib
import subprocess
from pathlib import Path

import msgspec
import structlog

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.policy import holds
from crewwatch.core.days import day_of, midnight
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.run import Run
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.core.text import encodable
from crewwatch.daemon.recorder import Recorder
from crewwatch.sources.io.files import Stamp
from crewwatch.sources.registry import identity_of
from crewwatch.usage import catch_up
from crewwatch.usage import update as usage_update
from crewwatch.usage.store import Page
from crewwatch.usage.totals import usage_of
from crewwatch.usage.update import Share, Today, UsageUpdate

# The usage store may lag, because an open run is folded again after a crash. One that has closed is not.
_SAVE_OPEN_RUNS = 30.0
_SAVE_CLOSED_RUNS = 2.0
_LOOK_FOR_COMMANDS = 2.0
_SAVE_ON_EXIT = 3.0
# A fleet's history is not urgent, so it leaves the daemon's start alone.
_FLEET_CATCH_UP_AFTER = 20.0
log = structlog.get_logger()


class Tally:
    def __init__(self, recorder: Recorder, settings: Settings, now: Now) -> None:
        self.skipped_lines = 0
        self.days: dict[str, bytes] = {}  # as they are published
        self._recorder = recorder
        self._folder: Path = recorder.folder
        self._started_t = now.t
        self._changed: dict[RunKey, Run] = {}  # open runs that have had facts since they were last looked at
        self._unsaved: dict[str, RunUsage] = {}
        self._pages: list[Page] = []
        self._shares: dict[str, Share] = {}
        self._spent = _decode_spent(recorder.meta("spent", b""))
        self._is_news = True  # whether the rules have yet to hear of a change
        self._update: UsageUpdate | None = None
        self._updated_t = self._looked_t = NEVER
        self._save_within = _SAVE_OPEN_RUNS
        self._stamp: Stamp | None = None
        self._problem = ""
        self._catching_up: subprocess.Popen[bytes] | None = None
        self._caught_up_with: object = None
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._budgets = settings.policy().budgets()
        # Prices may have changed, so today is added up again.
        self._today = Today(0.0, 0.0, settings.prices)
        self._stamp = None

    def note(self, run: Run) -> None:
        self._changed[run.key] = run

    def note_last(self, run: Run) -> None:
        """For a run that leaves memory."""
        self._changed.pop(run.key, None)
        self._take(run)
        self._save_within = _SAVE_CLOSED_RUNS

    def note_page(self, key: RunKey | None, message: Message, now: Now) -> None:
        self._pages.append(Page(message.id, identity_of(key) if key else "", now.wall))
        self._save_within = _SAVE_CLOSED_RUNS

    def cost_today(self, now: Now) -> float:
        self._add_up(now)
        return sum(share.cost for share in self._shares.values())

    def tick(self, now: Now) -> list[f.Fact]:
        """Returns the host's news for the budget rule."""
        self._end_update()
        self._catch_up(now)
        if self._update is None and self._is_update_due(now):
            self._begin_update(now)
        if not self._budgets:
            return []
        self._add_up(now)
        if not self._is_news:
            return []
        self._is_news = False
        self._spent = self._spent_today()
        self._recorder.batch.meta["spent"] = msgspec.json.encode(self._spent)
        return [self._spent]

    def close(self, now: Now) -> None:
        if self._catching_up:
            self._catching_up.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._catching_up.wait(1)
        self._end_update(_SAVE_ON_EXIT)
        self._add_up(now)
        if self._update is None and (self._unsaved or self._pages):
            self._begin_update(now)
            self._end_update(_SAVE_ON_EXIT)

    # Today

    def _add_up(self, now: Now) -> None:
        if not self._today.began_at <= now.wall < self._today.ends_at:
            self._begin_day(now)
        # A run that is still being read has only part of its past.
        for key in [key for key, run in self._changed.items() if not run.reading.behind]:
            self._take(self._changed.pop(key))

    def _begin_day(self, now: Now) -> None:
        self._today = Today(midnight(now.wall), midnight(now.wall, 1), self._settings.prices)
        self._replace_shares(usage_update.stored_shares(self._folder, self._today))
        first = usage_update.first_published_day(now.wall)
        self.days = {day: payload for day, payload in self.days.items() if day >= first}

    def _replace_shares(self, stored: dict[str, Share]) -> None:
        self._shares = stored
        self._is_news = True
        for runs in (self._update.runs if self._update else {}, self._unsaved):
            for identity, usage in runs.items():
                self._share(identity, usage)

    def _take(self, run: Run) -> None:
        usage = usage_of(run)
        identity = identity_of(run.key)
        if usage.entries or usage.failures:
            self._unsaved[identity] = usage
            self._share(identity, usage)

    def _share(self, identity: str, usage: RunUsage) -> None:
        share = self._today.share_of(usage)
        known = self._shares.get(identity)
        # A run that has lost old files is smaller as a whole, and may still have spent more today.
        if known is None or share.tokens >= known.tokens or share.cost > known.cost:
            self._shares[identity] = share
            self._is_news = self._is_news or share != known

    def _spent_today(self) -> f.Spent:
        """The most that each budget has reached. A bill can lower an estimate, and must not cause a second page."""
        day = day_of(self._today.began_at)
        most = self._spent.by_root if self._spent and self._spent.day == day else {}
        by_root = {}
        for root in map(encodable, self._budgets):
            shares = (it for it in self._shares.values() if not root or holds(root, it.root) or holds(root, it.folder))
            by_root[root] = max(most.get(root, 0.0), round(sum(share.cost for share in shares), 6))
        return f.Spent(day, by_root)

    # The usage store

    def _is_update_due(self, now: Now) -> bool:
        if self._changed or self._unsaved or self._pages:
            wait = _SAVE_OPEN_RUNS if self._problem else self._save_within
            if now.t - self._updated_t >= wait:
                return True
        is_followed = bool(self._budgets or self._settings.mqtt.url)
        if not is_followed or self._problem or self._catching_up or now.t - self._looked_t < _LOOK_FOR_COMMANDS:
            return False
        self._looked_t = now.t
        return usage_update.stamp_of_store(self._folder) != self._stamp

    def _begin_update(self, now: Now) -> None:
        self._add_up(now)
        if not (self._unsaved or self._pages or usage_update.stamp_of_store(self._folder) != self._stamp):
            return
        self._update = UsageUpdate(
            self._folder,
            self._unsaved,
            self._pages,
            today=self._today,
            wall=now.wall,
            known=self._stamp,
            publishes=self._settings.mqtt.url is not None,
        )
        self._unsaved = {}
        self._pages = []
        self._updated_t = now.t
        self._save_within = _SAVE_OPEN_RUNS
        self._update.start()

    def _end_update(self, patience: float = 0.0) -> None:
        update = self._update
        if update is None:
            return
        update.join(patience)
        if update.is_alive():
            return
        if update.problem:
            self._unsaved = update.runs | self._unsaved
            self._pages = update.pages + self._pages
            if not self._problem:
                log.error("usage_not_saved", reason=update.problem, effect="totals are kept in memory until it works")
        else:
            self._stamp = update.stamp
            self.days = self.days | update.days
            if update.shares is not None and update.today == self._today:
                self._replace_shares(update.shares)
        self._problem = update.problem
        self._update = None

    def _catch_up(self, now: Now) -> None:
        """Only a budget and a fleet need the past. `crewwatch usage` reads it for itself."""
        if self._catching_up:
            if code := self._catching_up.poll():
                log.warning("usage_not_caught_up", code=code, fix="run `crewwatch usage`")
            if code is not None:
                self._catching_up = None
            return
        if self._settings.mqtt.url and now.t - self._started_t >= _FLEET_CATCH_UP_AFTER:
            days = usage_update.PUBLISHED_DAYS
        elif self._budgets:
            days = 1
        else:
            return
        if self._caught_up_with != (self._settings.watch, days):
            self._caught_up_with = (self._settings.watch, days)
            try:
                self._catching_up = catch_up.start(self._settings, self._folder, midnight(now.wall, 1 - days))
            except OSError as error:
                log.warning("usage_not_caught_up", reason=error.strerror, fix="run `crewwatch usage`")


def _decode_spent(saved: bytes) -> f.Spent | None:
    try:
        return msgspec.json.decode(saved, type=f.Spent)
    except (msgspec.DecodeError, TypeError):
        return None
