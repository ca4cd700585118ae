"""The real programs, with the fleet's waits cut short so that tests do not sit them out."""

import sys
from functools import partial

import pytest

SHORT_WAITS = {
    "fleet.mirror._QUIET": 0.15,
    "fleet.output._LONGEST_ALERT_PAUSE": 0.3,
    "fleet.output._LONGEST_STATE_PAUSE": 0.3,
    "fleet.refusals._FIRST_PAUSE": 0.3,
    "fleet.refusals._PAUSE_AFTER_DENIAL": 0.3,
    "fleet.remote._STRAGGLERS": 0.2,
    "fleet.retained._RUNS_EVERY": 0.3,
    "fleet.subscriber._HOST_RECONNECT": 0.0,
    "fleet.subscriber._RECONNECT": 0.2,
    "usage.live._SAVE_OPEN_RUNS": 0.3,
}
_HURRIED = f"""
import importlib, runpy
for path, value in {SHORT_WAITS}.items():
    module, name = path.rsplit(".", 1)
    setattr(importlib.import_module("crewwatch." + module), name, value)
runpy.run_module("crewwatch", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for path, value in SHORT_WAITS.items():
        monkeypatch.setattr(f"crewwatch.{path}", value)


@pytest.fixture
def daemons(daemons):
    return partial(daemons, command=[sys.executable, "-c", _HURRIED])


@pytest.fixture
def subscribers(subscribers):
    return partial(subscribers, command=[sys.executable, "-c", _HURRIED])
