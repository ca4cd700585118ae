"""The outcome of a pi-crew run, which may be marked completed although its work is not done."""

import pytest


def completes(run):
    run.succeed("build")
    run.set_status("completed")


def exits_after_a_result(run):
    run.end_worker("build")
    run.finish("build")
    run.set_status("completed")


def times_out(run):
    run.time_out("build")
    run.end_failed()


def loses_its_leader(run):
    run.night.proc.kill(run.leader)


@pytest.mark.parametrize(
    ("end", "outcome", "reason", "page"),
    [
        (completes, "done", "completed", None),
        (exits_after_a_result, "unfinished", "no_answer", "false_completion"),
        (times_out, "failed", "timeout", "task_failed"),
        (loses_its_leader, "failed", "died", "leader_died"),
    ],
)
def test_a_run_has_an_outcome_once_it_has_ended(night, end, outcome, reason, page):
    run = night.run()
    run.begin("build")
    night.wait(2)
    assert night.view(run).outcome is None
    end(run)
    night.wait(5)
    assert (night.view(run).outcome, night.view(run).reason) == (outcome, reason)
    assert [rule for rule, _ in night.pages()] == ([page] if page else [])
