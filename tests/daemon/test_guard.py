"""Whichever call into a source fails, the daemon says so and carries on with the rest."""

import errno

import pytest

from crewwatch.sources.pi_crew.reader import CrewReader
from crewwatch.sources.pi_crew.source import PiCrew
from crewwatch.sources.rummy.source import Rummy

FAULTS = [OSError(errno.EIO, "Input/output error"), KeyError("bug")]


def break_call(monkeypatch, owner, name, fault, only=lambda *_: True):
    real = getattr(owner, name)
    call = real.fget if isinstance(real, property) else real

    def broken(*arguments, **options):
        if only(*arguments):
            raise fault
        return call(*arguments, **options)

    monkeypatch.setattr(owner, name, property(broken) if isinstance(real, property) else broken)


@pytest.mark.parametrize("call", ["configure", "scan", "busy", "claim", "problems"])
def test_a_source_that_fails_stops_no_other(night, monkeypatch, call):
    night.expects_a_bug = True
    break_call(monkeypatch, Rummy, call, KeyError("bug"))
    night.run().complete_after_sigkill("build")
    night.wait(5)
    assert sorted(night.told()) == [("high", "worker_died", "build"), ("medium", "monitor_blind", None)]
    monkeypatch.undo()
    night.skim(40)
    assert night.of("monitor_blind", state="resolved")


@pytest.mark.parametrize("fault", FAULTS, ids=["OSError", "bug"])
def test_a_run_that_cannot_be_opened_is_reported_and_read_once_it_can_be(night, monkeypatch, fault):
    night.expects_a_bug = True
    break_call(monkeypatch, PiCrew, "open", fault)
    night.run().complete_after_sigkill("build")
    night.wait(5)
    assert night.told() == [("medium", "monitor_blind", None)]
    night.stop()
    night.wait(1)
    monkeypatch.undo()
    night.skim(40)
    assert night.pages() == [("worker_died", "build")]
    assert night.of("monitor_blind", state="resolved")


@pytest.mark.parametrize("call", ["dirty", "sweep", "read", "cursor", "stamp", "close"])
def test_a_reader_that_fails_harms_no_other_and_nothing_is_counted_twice(night, monkeypatch, call):
    night.expects_a_bug = True
    cursed, other = night.run(), night.run()
    cursed.begin("build", calls=2)
    break_call(monkeypatch, CrewReader, call, FAULTS[0], lambda reader, *_: reader._key.run == cursed.name)
    other.complete_after_sigkill("build")
    night.wait(5)
    assert night.pages() == [("worker_died", "build")]
    if call not in {"stamp", "close"}:
        assert "input/output error" in night.first("monitor_blind", run=cursed.name).message.summary
    night.stop()
    monkeypatch.undo()
    night.wait(2)
    assert night.task(cursed, "build").tool_calls == 2


def test_a_bug_in_one_runs_reader_harms_no_other(night, monkeypatch):
    night.expects_a_bug = True
    cursed, other = night.run(), night.run()
    monkeypatch.setattr(
        night.monitor.runs.readers["pi-crew", str(night.root), cursed.name].inner, "read", lambda *_: 1 / 0
    )
    other.complete_after_sigkill("build")
    night.wait(5)
    assert night.told() == [("high", "worker_died", "build"), ("medium", "monitor_blind", None)]
    monkeypatch.undo()
    night.wait(30)
    assert night.of("monitor_blind", state="resolved")
