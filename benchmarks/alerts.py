"""What a flood of alerts costs: ten times as many should cost ten times as much."""

from benchmarks.measure import cpu, daemon_with_broker, show
from tests.support.crew import started
from tests.support.programs import until

_TASKS_A_RUN = 100


def _cost(folder, count):
    """The daemon's CPU seconds, from the first failed task until the broker has taken every alert."""
    with daemon_with_broker(folder, f"[store]\noutbox = {2 * count}") as (daemon, _):
        pid = daemon.start().process.pid
        before = cpu(pid)
        for number in range(count // _TASKS_A_RUN):
            run = started(daemon.root, f"team_{number:03}")
            ending = {"status": "failed", "error": "No luck", "startedAt": run.now(), "finishedAt": run.now()}
            run.replace("tasks.json", [{"id": f"task_{task}"} | ending for task in range(_TASKS_A_RUN)])
        until(lambda: len(daemon.lines) > count, lambda: f"{count} alerts, not {len(daemon.lines)}", patience=120)
        until(lambda: not daemon.output("mqtt").waiting, "the broker", patience=120)
        used = cpu(pid) - before
        assert len(daemon.alerts(rule="task_failed")) == count
        return used


def flood(folder, _):
    few, many = _cost(folder / "few", 1000), _cost(folder / "many", 10_000)
    show("CPU for 1,000 alerts", few, "s")
    show("CPU for 10,000 alerts", many, "s")
    show("ratio", many / few, "x", 10)
