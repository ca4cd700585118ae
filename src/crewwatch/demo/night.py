"""The demo's script: the last seconds of a night, on a host with five jobs. Each job yields after each step."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from itertools import zip_longest
from pathlib import Path

from crewwatch.demo.conversation import StagedConversation
from crewwatch.demo.crew import crew

# The summary is due at a whole minute, so the demo has a time zone in which it begins this long before 06:00.
_SECONDS_TO_MORNING = 27
_TIMER_DUE_AFTER = 9
_SUMMARY_NOT_BEFORE = 19
_MORNING = 6 * 3600
_DAY = 86400
_STEP_SECONDS = 0.5
_LOOP_RUNS = 11
_SETTINGS = """\
[watch]
host = "devbox"
discover = false
roots = [".claude", "website/.crew"]

[alert_file]
path = "alerts.jsonl"

[prices.acme-large]
input = 3
output = 15
cache_read = 0.3
"""
_SCHEDULES = """
[jobs.nightly]
folder = "shop"
every = "24h"

[jobs.upgrades]
folder = "api"
on_calendar = "{timer:%H:%M:%S}"
grace = "3s"

[summary]
at = "{summary:%H:%M}"
"""


class StagedNight:
    def __init__(self, home: Path) -> None:
        self.settings = home / "settings.toml"
        self._agent_root = home / ".claude"
        self.crew_root = home / "website/.crew"
        self._home = home
        (self.crew_root / "state/runs").mkdir(parents=True)
        for project in ("shop", "api", "parser", "triage"):
            (home / project).mkdir()
        for nights in range(1, 8):
            for project in ("shop", "api"):
                _good_run(StagedConversation(self._agent_root, home / project, nights * _DAY + 1200))
        self.settings.write_text(_SETTINGS)
        self._offset = (_MORNING - _SECONDS_TO_MORNING - round(time.time()) + _DAY // 2) % _DAY - _DAY // 2

    @property
    def time_zone(self) -> str:
        """For the variable TZ, where a zone ahead of UTC has a minus."""
        return f"DEMO{'-' if self._offset > 0 else '+'}{time.strftime('%H:%M:%S', time.gmtime(abs(self._offset)))}"

    def set_schedules(self) -> None:
        """Call it once the daemon is ready, which on a busy host may take so long that the morning must wait."""
        now = datetime.now(timezone(timedelta(seconds=self._offset)))
        timer = now + timedelta(seconds=_TIMER_DUE_AFTER)
        next_minute = now + timedelta(seconds=_SUMMARY_NOT_BEFORE + 60)
        self.settings.write_text(_SETTINGS + _SCHEDULES.format(timer=timer, summary=next_minute))

    def perform(self) -> None:
        for _ in zip_longest(self._quits_early(), self._gets_nowhere(), self._healthy(), crew(self.crew_root)):
            time.sleep(_STEP_SECONDS)

    def _quits_early(self) -> Iterator[None]:
        run = StagedConversation(self._agent_root, self._home / "shop")
        with run.process():
            run.prompt("Fix the open bugs")
            for name in ("basket", "prices", "orders", "stock"):
                yield
                run.call("Read", {"file_path": f"{name}.py"}, f"def {name}(): ...")
            yield
            run.answer("")

    def _gets_nowhere(self) -> Iterator[None]:
        for _ in range(_LOOP_RUNS):
            run = StagedConversation(self._agent_root, self._home / "parser")
            with run.process():
                run.prompt("Make the tests pass")
                yield
                run.call("Bash", {"command": "make test"}, "Exit code 1\nFAILED test_dates", has_failed=True)
                run.answer("One test still fails.")
                yield

    def _healthy(self) -> Iterator[None]:
        for _ in range(3):
            run = StagedConversation(self._agent_root, self._home / "triage")
            with run.process():
                _good_run(run)
                yield from [None] * 6


def _good_run(run: StagedConversation) -> None:
    run.prompt("Do today's work")
    run.call("Edit", {"file_path": "notes.md"}, "Edited.")
    run.answer("The work is done.")
