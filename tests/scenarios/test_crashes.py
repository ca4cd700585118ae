"""SIGKILL at any moment loses nothing and changes nothing."""

import signal
import threading
import time
from collections import defaultdict
from itertools import count

from tests.support.crew import started
from tests.support.programs import until


def write_runs(root, stop, expected):
    runs = [started(root, f"team_{number}") for number in range(3)]
    for run in runs:
        run.start("build")
    for step in count():
        if stop.is_set():
            break
        run = runs[step % len(runs)]
        run.work("build")
        if step % 10 == 0:
            run.complete_after_sigkill(task := f"killed{len(expected)}")
            expected.append((run.name, task))
        if step % 31 == 0:
            run.compact(1000)
        time.sleep(0.02)
    for run in runs:
        run.reply("build")
        run.finish("build")
        run.set_status("completed")


def totals(daemon):
    runs = daemon.json("status", "--all")["runs"]
    facts = ("id", "status", "tokens", "cost", "tool_calls")
    return {run["run"]: (run["status"], [[task[key] for key in facts] for task in run["tasks"]]) for run in runs}


def test_many_kills_while_runs_are_written(daemons, broker):
    client = broker.start().listen()
    victim = daemons(broker.setting).start()
    witness = daemons(host="witness")
    witness.argv += ["--root", str(victim.root)]
    witness.start()
    stop = threading.Event()
    expected = []
    writer = threading.Thread(target=write_runs, args=(victim.root, stop, expected))
    writer.start()
    try:
        # The pauses spread evenly over a little more than one tick. Every third kill may land during start-up.
        for kill in range(20):
            time.sleep(0.06 * (7 * kill % 20))
            victim.stop(signal.SIGKILL)
            victim.start(ready=kill % 3 != 0)
    finally:
        stop.set()
        writer.join()

    def deaths(alerts):
        return sorted({(alert["run"], alert["task"]) for alert in alerts if alert["rule"] == "worker_died"})

    assert len(expected) > 10
    for heard in (client.alerts, victim.alerts, witness.alerts):
        until(lambda: deaths(heard()) == sorted(expected), lambda: set(expected) - set(deaths(heard())))
    until(lambda: {status for status, _ in totals(witness).values()} == {"completed"})
    until(lambda: totals(victim) == totals(witness), lambda: (totals(victim), totals(witness)))

    versions = defaultdict(set)
    for alert in client.alerts() + victim.alerts():
        versions[alert["run"], alert["task"], alert["rule"]].add((alert["id"], alert["revision"]))
    assert {len(pairs) for pairs in versions.values()} == {1}


def test_a_run_that_began_and_failed_meanwhile_is_late(daemon):
    daemon.stop(signal.SIGKILL)
    run = started(daemon.root)
    run.fail("build")
    run.set_status("failed")
    assert daemon.start().alert("task_failed")["late"] is True
    assert daemon.alerts(severity="high") == daemon.alerts(rule="task_failed")
