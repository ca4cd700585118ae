"""The real programs, with the fleet's waits cut short so that tests do not sit them out."""

import sys
from functools import partial

import pytest

SHORT_WAITS = {
    "mirror._QUIET": 0.15,
    "output._LONGEST_ALERT_PAUSE": 0.3,
    "output._LONGEST_STATE_PAUSE": 0.3,
    "refusals._FIRST_PAUSE": 0.3,
    "refusals._PAUSE_AFTER_DENIAL": 0.3,
    "remote._STRAGGLERS": 0.2,
    "retained._RUNS_EVERY": 0.3,
    "subscriber._HOST_RECONNECT": 0.0,
    "subscriber._RECONNECT": 0.2,
}
_HURRIED = f"""
import importlib, runpy
for path, value in {SHORT_WAITS}.items():
    module, name = path.split(".")
    setattr(importlib.import_module("crewwatch.fleet." + module), name, value)
runpy.run_module("crewwatch", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for path, value in SHORT_WAITS.items():
        monkeypatch.setattr(f"crewwatch.fleet.{path}", value)


@pytest.fixture
def daemons(daemons):
    return partial(daemons, command=[sys.executable, "-c", _HURRIED])


@pytest.fixture
def subscribers(subscribers):
    return partial(subscribers, command=[sys.executable, "-c", _HURRIED])
