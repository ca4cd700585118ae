"""A silence hides exactly what it names, and only until it ends."""

from itertools import product

import pytest

RULES = ["worker_died", "task_failed"]
RUNS = ["first", "second"]
TASKS = ["build", "build-docs"]


def silence(command, *words):
    """The id of a new silence of one hour. That is by the real clock, which is within moments of the night's."""
    return command("silence", "--for", "1h", "--json", *words).json["id"]


@pytest.mark.parametrize(
    ("rule", "run", "task"), list(product([None, "worker_died"], [None, "first"], [None, "build"])), ids=str
)
def test_a_silence_hides_what_matches_all_of_its_options(night, command, rule, run, task):
    runs = {name: night.run() for name in RUNS}
    names = {crew.name: name for name, crew in runs.items()}
    options = {"--rule": rule, "--run": run and runs[run].name, "--task": task}
    silence(command, *(f"{option}={value}" for option, value in options.items() if value))
    for crew, name in product(runs.values(), TASKS):
        crew.fail(name)
    night.wait(5)
    for crew in runs.values():
        crew.resume(*TASKS)
        night.wait(1)
        for pid, name in enumerate(TASKS, 4_000_000):
            crew.start(name)
            crew.complete_after_sigkill(name, pid)
    night.wait(5)

    announced = {(m.rule, names[m.run], m.task) for _, m in night.heard if m.rule in RULES}
    hidden = set(product([rule] if rule else RULES, [run] if run else RUNS, [task] if task else TASKS))
    assert announced == set(product(RULES, RUNS, TASKS)) - hidden


def test_a_part_of_a_runs_id_is_enough(night, command):
    first, second = night.run(), night.run()
    silence(command, "--run", first.name[-8:-1])
    first.fail("build")
    second.fail("build")
    night.wait(5)
    assert [message.run for _, message in night.heard] == [second.name]


@pytest.mark.parametrize("option", ["--run=team", "--task=build"])
def test_a_silence_for_a_run_or_a_task_does_not_hide_the_hosts_alerts(night, command, option):
    night.run().begin("build")
    silence(command, option)
    night.disk_free = 0
    night.wait(5)
    assert night.pages() == [("disk_exhaustion", None)]


def test_each_of_several_silences_counts(night, command):
    run = night.run()
    ids = [silence(command, "--task", task) for task in ("build", "docs")]
    for task in ("build", "docs", "test"):
        run.complete_after_sigkill(task)
    night.wait(5)
    assert night.told() == [("high", "worker_died", "test")]
    assert night.muted() == {("worker_died", f"silence:{name}") for name in ids}


def test_a_finding_is_hidden_before_the_silence_ends_and_announced_after(night, command):
    run = night.run()
    silence(command)
    night.pass_time(3500)
    run.complete_after_sigkill("before")
    night.wait(3)
    night.pass_time(300)
    run.complete_after_sigkill("after")
    night.wait(3)
    assert night.pages() == [("worker_died", "after")]


def test_a_condition_that_outlasts_its_silence_is_announced(night, command):
    run = night.run()
    run.begin("build")
    silence(command, "--rule", "api_error_storm")
    run.api_error("build", 9)
    night.wait(3)
    assert not night.of("api_error_storm")
    night.pass_time(3800)
    night.wait(1)
    assert ("api_error_storm", "build") in night.pages()


def test_a_condition_that_was_announced_still_resolves_under_a_silence(night, command):
    run = night.run()
    run.begin("build")
    run.api_error("build", 3)
    night.wait(2)
    silence(command)
    run.api_error("build", 6)
    night.wait(2)
    run.work("build")
    night.wait(2)
    assert [(m.state, m.severity) for _, m in night.heard] == [("firing", "medium"), ("resolved", "medium")]


def test_silencing_a_cause_keeps_its_effects_quiet(night, command):
    run = night.run()
    silence(command, "--rule", "worker_died")
    run.begin("build")
    run.end_worker("build", None, "SIGKILL")
    run.finish("build", "failed", "Killed")
    run.end_failed()
    night.wait(10)
    assert night.told() == []
    assert ("task_failed", "worker_died") in night.muted()
