"""Large files are read on another thread, and become facts a piece at a time."""

import threading

from crewwatch.sources.io import sqlite
from crewwatch.sources.pi_crew import documents, status_files
from crewwatch.sources.rummy import tables


def held_up(monkeypatch, module, name):
    """The function waits until the returned event is set."""
    go_on = threading.Event()
    real = getattr(module, name)

    def wait_first(*arguments, **options):
        assert threading.current_thread() is not threading.main_thread()
        go_on.wait()
        return real(*arguments, **options)

    monkeypatch.setattr(module, name, wait_first)
    return go_on


def rules_after_a_few_passes(night):
    night.pass_time(1)
    for _ in range(5):
        night.monitor.run_pass(night.now)
    return [message.rule for message in night.monitor.outbox.queues["test"].waiting.values()]


def test_a_slow_database_delays_no_other_run(night, rummy, monkeypatch):
    other = night.run()
    run = rummy.run()
    night.wait(2)
    monkeypatch.setattr(sqlite, "_SMALL", 0)
    go_on = held_up(monkeypatch, tables, "runs")
    run.turn()
    run.end(500, "No luck")
    other.complete_after_sigkill("build")
    assert rules_after_a_few_passes(night) == ["worker_died"]
    go_on.set()
    night.wait(5)
    assert night.of("dispatch_500")


def test_a_database_that_never_answers_is_a_blind_spot(night, rummy, monkeypatch):
    run = rummy.run()
    night.wait(2)
    monkeypatch.setattr(sqlite, "_SMALL", 0)
    monkeypatch.setattr(sqlite, "_OVERDUE_AFTER", 0.0)
    go_on = held_up(monkeypatch, tables, "runs")
    run.turn()
    night.wait(6)
    go_on.set()
    assert "reading it does not finish" in night.first("monitor_blind").message.summary


def test_a_slow_task_list_delays_no_other_run_and_is_taken_in_pieces(night, monkeypatch):
    other, large = night.run(), night.run()
    monkeypatch.setattr(status_files, "_LARGE_DOCUMENT", 1000)
    monkeypatch.setattr(status_files, "_TASKS_PER_READ", 10)
    other.begin("build")
    night.wait(1)
    go_on = held_up(monkeypatch, documents, "task_facts")
    large.replace("tasks.json", [{"id": f"task_{number}", "status": "queued"} for number in (*range(35), 0)])
    other.api_error("build", 3)
    assert rules_after_a_few_passes(night) == ["api_error_storm"]
    go_on.set()
    counts = set()
    while night.monitor.busy:
        night.monitor.run_pass(night.now)
        counts.add(len(night.view(large).tasks))
    assert counts - {0} == {10, 20, 30, 35}
