"""What an alert's message says."""

import msgspec
import pytest

from crewwatch.core.alerting.messages import notice, one_line
from crewwatch.core.model import facts as f
from crewwatch.core.rules.breach import About, Measure
from crewwatch.core.units import iso
from tests.core.alerting.rig import EPOCH, Scripted

KINDS = {"slow": "condition", "crash": "finding"}


@pytest.fixture
def rig():
    return Scripted(KINDS)


def said(rig, rule="slow", where="a", **breach):
    rig.breach(rule, where, **breach)
    rig.after()
    return rig.messages()[-1]


def test_every_field_of_a_tasks_alert(rig):
    rig.step(rig.key, f.Spawned("a", EPOCH, 77), f.Reply("a", EPOCH, cost=f.Cost(total=0.123456)))
    message = said(
        rig,
        summary="Two\nlines",
        report_shows="says more",
        measure=Measure(1.234567, 1, "seconds"),
        context={"tool": "make", "signal": None},
        at=EPOCH + 0.5,
    )
    assert rig.latest("slow").as_json() == msgspec.to_builtins(message) | {"muted_by": None}
    assert rig.latest("slow").advice == "Look."
    expected = {
        "revision": 1,
        "state": "firing",
        "kind": "condition",
        "rule": "slow",
        "severity": "high",
        "host": "devbox",
        "source": "toy",
        "root": "/root",
        "run": "first",
        "task": "a",
        "summary": "Two lines",
        "hint": "Look. `crewwatch report first` says more.",
        "value": 1.2346,
        "limit": 1.0,
        "unit": "seconds",
        "context": {"phase": "model", "pid": 77, "cost": 0.1235, "tool": "make"},
        "started_at": iso(EPOCH + 0.5),
        "at": iso(EPOCH + 1),
        "late": False,
    }
    assert {name: getattr(message, name) for name in expected} == expected


def test_what_is_not_known_is_null(rig):
    host = said(rig, where="host")
    assert {host.source, host.root, host.run, host.task, host.value, host.limit, host.unit} == {None}
    run = said(rig, where="run", measure=Measure(3, None, "tasks"))
    assert (run.run, run.task, run.limit, run.context, host.context) == ("first", None, None, {}, {})
    rig.step(rig.key, f.Reply("a", EPOCH, tokens=f.TokenCount(input=5)))
    assert said(rig).context == {"phase": "model", "pid": None, "cost": None}


def test_a_hosts_alert_may_name_a_task(rig):
    message = said(rig, where="host", about=About(rig.key, "first", "b"))
    assert (message.root, message.run, message.task) == ("/root", "first", "b")


def test_long_text_is_cut(rig):
    message = said(rig, summary="word " * 200, hint="word " * 200)
    assert message.summary == message.hint == "word " * 80 + "…"


@pytest.mark.parametrize(
    ("rule", "where", "variety", "hint"),
    [
        ("slow", "a", "odd", "Odd."),
        ("slow", "a", "", "Resume first."),
        ("slow", "host", "", "Look."),
        ("crash", "a", "odd", "Any crash."),
    ],
)
def test_a_frameworks_hint_is_used_for_its_runs(rule, where, variety, hint):
    rig = Scripted(KINDS, hints={"slow": "Resume {run}.", "slow:odd": "Odd.", "crash": "Any crash."})
    assert said(rig, rule, where, variety=variety).hint == hint


def test_the_same_incident_has_the_same_id_in_every_release(rig):
    """A receiver knows a repeat by its id, also across an upgrade."""
    assert [said(rig, where=where).id for where in ("a", "host")] == ["a7d9ca417e77a2ae", "72ee31fbfbbc75ca"]


def test_a_name_that_is_not_text_still_gives_an_id(rig):
    rig.open_run("bad\udcff")
    assert len(said(rig, run="bad\udcff").id) == 16


@pytest.mark.parametrize(("at", "watched_for", "late"), [(99, 14, True), (99, 15, False), (100, 1, False)])
def test_an_alert_is_late_if_it_is_from_before_the_start_and_comes_soon_after_it(rig, at, watched_for, late):
    rig.t = 100
    rig.open_run("second")
    rig.breach("slow", run="second", at=EPOCH + at, severity="medium")
    rig.after(watched_for)
    rig.breach("slow", run="second", at=EPOCH + at)
    rig.after(60)
    assert [message.late for message in rig.messages()] == [late, late]


def test_an_alert_as_a_line_of_a_log(rig):
    message = said(rig)
    assert one_line(message) == f"HIGH slow: toy: Trouble [first] id {message.id[:6]}"
    resolved = msgspec.structs.replace(message, state="resolved", late=True, run=None, project="shop")
    assert one_line(resolved) == f"RESOLVED slow (late): shop (toy): Trouble id {message.id[:6]}"


def test_a_notice_is_a_finding_whose_id_follows_from_its_rule_host_and_time():
    message = notice("host_lost", "high", "devbox", "Gone", "Look.", EPOCH)
    assert one_line(message) == f"HIGH host_lost: Gone id {message.id[:6]}"
    assert (message.kind, message.state, message.revision, message.context) == ("finding", "firing", 1, {})
    assert (message.host, message.hint, message.started_at, message.at) == ("devbox", "Look.", iso(EPOCH), iso(EPOCH))
    others = [("host_lost", "devbox", EPOCH + 1), ("host_lost", "laptop", EPOCH), ("host_back", "devbox", EPOCH)]
    ids = {message.id, *(notice(rule, "high", host, "", "", wall).id for rule, host, wall in others)}
    assert [len(name) for name in ids] == [16] * 4


def test_alerts_and_runs_name_the_owner_of_their_root(night):
    run = night.run()
    run.fail("build")
    night.wait(3)
    owner = night.root.owner()
    assert (night.first("task_failed").message.user, night.view(run).user) == (owner, owner)
