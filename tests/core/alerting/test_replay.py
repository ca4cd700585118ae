"""Stored steps give the same alerts again."""

from typing import NamedTuple

import msgspec
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.night import Night


def storm(run, task):
    run.api_error(task, 5)


def loop(run, task):
    for _ in range(6):
        run.call(task, "bash", "make", "failed")


def small_command(run, task):
    run.command(task, rss=1e6)


def huge_command(run, task):
    run.command(task, rss=5e9)


def kill(run, task):
    run.end_worker(task, None, "SIGKILL")
    run.finish(task)


def fail(run, task):
    run.crash(task)
    run.end_failed()


def succeed(run, task):
    run.succeed(task)


def restart(run, _task):
    run.night.stop()


def fill_the_disk(run, _task):
    run.night.disk_free = 1e8


class Step(NamedTuple):
    """Where one piece of trouble happens, the load of a worker that has to be started for it, and the wait after."""

    run: int
    task: str
    cpu: int
    growth: float
    seconds: int


TROUBLES = 4 * [storm, loop, small_command, huge_command, kill, fail, succeed, restart, fill_the_disk]
STEPS = st.builds(
    Step,
    run=st.integers(0, 3),
    task=st.sampled_from("abc"),
    cpu=st.sampled_from([0, 30]),
    growth=st.sampled_from([0, 9e6]),
    seconds=st.sampled_from([4, 1, 10, 40]),
)


def play(night, troubles, steps):
    runs = []
    for number, (trouble, step) in enumerate(zip(troubles, steps, strict=True)):
        if number % 9 == 0:
            runs.append(night.run())
        run = runs[-1 - step.run % len(runs)]
        if step.task not in run.workers:
            if run.manifest["status"] != "running":
                run.resume()
            run.begin(step.task, cpu=step.cpu, growth=step.growth)
            night.wait(1)
        night.disk_free = 1e11
        trouble(run, step.task)
        night.wait(step.seconds)
    night.stop()


# `cli` keeps nothing from one example to the next. Shrinking a failure would take minutes.
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(troubles=st.permutations(TROUBLES), steps=st.lists(STEPS, min_size=len(TROUBLES), max_size=len(TROUBLES)))
def test_replay_with_the_same_settings_is_exact(new_folder, cli, troubles, steps):
    with Night(new_folder()) as night:
        cli("silence", "--rule", "tool_loop", "--for", "3m", *night.options)
        play(night, troubles, steps)
        replayed = cli("replay", "--json", *night.options).json
    last_words = {message.id: msgspec.to_builtins(message) for _, message in night.heard}
    assert len(last_words) > 10
    assert {alert["id"]: alert for alert in replayed["alerts"]} == last_words
    assert replayed["added"] == replayed["removed"] == replayed["changed"] == []


def test_replay_shows_what_other_settings_would_change(night, command):
    run = night.run()
    run.begin("build", rss=1e9)
    night.skim(200)
    night.stop()
    night.configure("[rules.stalled]\nmodel = '10m'\n[rules.rss_high]\nlimit = '500MB'")
    replayed = command("replay", "--json").json
    assert [[alert["rule"] for alert in replayed[kind]] for kind in ("added", "removed")] == [["rss_high"], ["stalled"]]
    assert "1 new, 1 gone" in command("replay").out
