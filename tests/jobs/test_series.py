"""A job is judged across its runs."""

import pytest

from crewwatch.config import Settings
from crewwatch.core.jobs.state import MAX_JOBS, RECENT_RUNS
from crewwatch.core.model import facts as f
from crewwatch.sources.conversations.events import Result
from crewwatch.sources.conversations.work import after_result, effect_of_command
from crewwatch.store.records import pack_json
from tests.core.alerting.rig import Rig
from tests.support.conversations import TALKS, watch

PLACE = f.Place("claude-code", "/home/dev/.claude", "/work/shop")
JOB = f.JobKey("shop")
FAILS = ("make test", 7, True)


def work(*commands, prompt=1):
    """Each command comes with its result's digest, and whether it failed."""
    done = f.TurnWork(prompt=prompt)
    for command, digest, failed in commands:
        effect = effect_of_command(b'{"command":"%s"}' % command.encode())
        done = after_result(done, effect, Result(0.0, "", digest, failed), is_main=True)
    return done


def loop(runs, each, *, takes=20, pause=2, rig=None, job=lambda _: JOB):
    rig = rig or Rig(Settings().policy())
    for number in range(runs):
        began_at = rig.now.wall
        rig.t += takes
        key = f.RunKey(PLACE.source, PLACE.root, f"run-{rig.t}")
        rig.step(
            None, f.JobRunEnded(job(number), key, key.run, rig.now.wall, PLACE, began_at, "done", "", **each(number))
        )
        rig.t += pause
    return rig


def told(rig):
    return [(message.rule, message.state, message.severity) for message in rig.messages()]


@pytest.mark.parametrize(
    ("runs", "each"),
    [
        pytest.param(10, lambda n: work(("git log", n, False), FAILS), id="ends on one failure"),
        pytest.param(10, lambda _: work(FAILS, ("git status", 3, False)), id="repeats itself"),
        pytest.param(20, lambda _: work(), id="calls no tool"),
    ],
)
def test_a_loop_that_gets_nowhere_fires_at_its_limit(runs, each):
    assert told(loop(runs - 1, lambda n: {"work": each(n)})) == []
    assert told(loop(runs, lambda n: {"work": each(n)})) == [("no_progress", "firing", "medium")]


@pytest.mark.parametrize(
    ("pause", "each"),
    [
        pytest.param(2, lambda _: {"work": work(FAILS, ("git commit -m x", 3, False))}, id="commits"),
        pytest.param(2, lambda n: {"work": work(FAILS), "commit": f"{n:040}"}, id="a script commits"),
        pytest.param(2, lambda n: {"work": work(("make test", n + 1, True))}, id="failures differ"),
        pytest.param(2, lambda n: {"work": work(FAILS, prompt=n + 1)}, id="batch"),
        pytest.param(2, lambda _: {"work": work(prompt=0)}, id="unknown prompts"),
        pytest.param(2, lambda _: {"work": work(("tickets list", 3, False))}, id="finds nothing"),
        pytest.param(2, lambda _: {"work": work(("grep new inbox", 3, True))}, id="grep finds nothing"),
        pytest.param(2, lambda n: {"work": work(FAILS, ("tickets close", n, False))}, id="works after a failure"),
        pytest.param(880, lambda _: {"work": work(FAILS)}, id="scheduled check"),
        pytest.param(280, lambda _: {"work": work(FAILS)}, id="cron each five minutes"),
        pytest.param(300, lambda _: {"work": work(("tickets new", 0, True))}, id="sleeps, and a check says nothing"),
        pytest.param(40, lambda _: {"work": work()}, id="asked each minute"),
    ],
)
def test_healthy_series_are_silent(pause, each):
    assert told(loop(40, each, pause=pause)) == []


@pytest.mark.parametrize(
    ("takes", "pause", "severities"), [(600, 2, ["high"]), (620, 300, ["high"]), (20, 300, ["medium"])]
)
def test_a_slow_loop_that_gets_nowhere_is_announced_once(takes, pause, severities):
    rig = loop(40, lambda _: {"work": work(FAILS)}, takes=takes, pause=pause)
    assert told(rig) == [("no_progress", "firing", severity) for severity in severities]


@pytest.mark.parametrize("ending", ["advances", "stops"])
def test_no_progress_pages_after_an_hour_and_resolves(ending):
    rig = loop(200, lambda _: {"work": work(FAILS)})
    if ending == "advances":
        loop(1, lambda _: {"work": work(("touch fixed", 0, False))}, rig=rig)
    else:
        rig.tick(1000)
    assert [each[1:] for each in told(rig)] == [("firing", "medium"), ("firing", "high"), ("resolved", "high")]


@pytest.mark.parametrize(
    ("pause", "command", "severities"),
    [(2, "touch part", ["medium"]), (2, "make", ["medium", "high"]), (900, "make", [])],
)
def test_spend_counts_an_unbroken_series(pause, command, severities):
    rig = loop(400, lambda n: {"work": work((command, n, False)), "cost": 1.0}, pause=pause)
    assert told(rig) == [("spend", "firing", severity) for severity in severities]


def test_a_cheap_check_each_minute_never_adds_up_to_the_limit():
    assert told(loop(3000, lambda _: {"cost": 0.03}, pause=40)) == []


def test_one_costly_run_is_left_to_its_own_alert():
    assert told(loop(3, lambda n: {"cost": 1.0 if n else 80.0})) == []


def test_state_does_not_grow_with_runs_or_with_short_lived_jobs():
    jobs = [loop(runs, lambda _: {"work": work(FAILS)}).engine.host.jobs.by_key[JOB] for runs in (100, 1000)]
    assert len(jobs[1].recent) == RECENT_RUNS
    assert len(pack_json(jobs[1])) < 1.05 * len(pack_json(jobs[0]))
    engine = loop(MAX_JOBS + 5, lambda _: {}, job=lambda n: f.JobKey(f"tmp{n}")).engine
    assert (len(engine.host.jobs.by_key), len(engine.lifecycle.alert_sets)) == (MAX_JOBS, 1)


@pytest.mark.parametrize("kind", TALKS, ids=lambda talk: talk.source)
def test_a_series_goes_on_across_restarts_and_is_announced_once(night, command, kind):
    watch(night, "[rules.no_progress]\nidle_runs = 3\n[rules.spend]\ncost = 0.004", [kind])
    for _ in range(4):
        run = kind(night)
        run.prompt()
        night.wait(2)
        run.answer()
        run.exit()
        night.wait(2)
        night.stop()
        night.wait(1)
    assert sorted(night.told()) == [("medium", "no_progress", None), ("medium", "spend", None)]
    assert {(message.job, message.project) for _, message in night.heard} == {("shop", "shop")}
    assert command("replay", "--json").json["unchanged"] == 2
