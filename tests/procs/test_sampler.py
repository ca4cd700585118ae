"""Charging processes to tasks: real ones, and made-up ones where the kernel cannot be told what to do."""

import os
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crewwatch.core.model.facts import Now, Proc, RunKey, Sample
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.procs.headroom import Headroom
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import HZ, PAGE, ProcFile, Stat, parse_stat, read_stat
from crewwatch.procs.tracked import ProcessOwner, ProcessTable
from tests.support.crew import started
from tests.support.proc import stat_line
from tests.support.programs import until

NAMES = st.lists(st.sampled_from(b"a) (1Z\n\xff\x1b"), max_size=15).map(bytes) | st.binary(max_size=15)


@settings(max_examples=200)
@given(NAMES, st.tuples(*[st.integers(0, 2**31)] * 5), st.binary(max_size=4))
def test_the_stat_parser_takes_any_name_and_survives_any_damage(name, numbers, junk):
    ppid, start, pages, own, reaped = numbers
    line = stat_line(7, name, ppid, start, pages * PAGE, own / HZ, reaped / HZ)
    stat = parse_stat(line)
    assert stat[1:] == (ppid, start, pages * PAGE, own / HZ, reaped / HZ, False, False, False)
    assert stat.name.isprintable()
    for cut in range(len(line)):
        assert isinstance(parse_stat(line[:cut] + junk), Stat | None)


def test_a_reused_pid_is_not_the_worker(night):
    run = night.run()
    worker = run.begin("build")
    night.wait(60)
    night.proc.kill(worker)
    night.proc.spawn("database", pid=worker.pid, rss=9e9, cpu=400)
    night.wait(10)
    assert (night.task(run, "build").processes, night.told()) == (0, [])


def test_a_reaped_child_is_charged_once(night):
    run = night.run()
    run.begin("build")
    shell = run.command("build")
    compiler = night.proc.spawn("cc1", shell, cpu=100)
    night.wait(5)
    night.proc.kill(compiler)
    night.proc.kill(shell)
    night.wait(5)
    assert night.task(run, "build").cpu_seconds == 5


def test_a_cgroups_limit_counts_without_its_reclaimable_cache(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cgroup").write_text("0::/agents.slice/one.scope\n")
    (group := tmp_path / "groups/agents.slice").mkdir(parents=True)
    for name, text in {
        "max": "1000000",
        "current": "900000",
        "stat": "anon 1\ninactive_file 50000\nactive_file 110000\nslab_reclaimable 40000\nslab_unreclaimable 9000\n",
    }.items():
        (group / f"memory.{name}").write_text(text)
    run = Run(RunKey("pi-crew", str(tmp_path), "run"))
    fold(run, Sample((Proc(7, 1, 0, "pi", "build", "worker", 0, 0.0),)), Now(0, 0))
    headroom = Headroom(Kernel(str(tmp_path), str(tmp_path / "groups")))
    sample = headroom.sample([str(tmp_path)], [run], 0)
    assert [(pool.name, pool.free) for pool in sample.memory[1:]] == [("The cgroup /agents.slice", 300_000)]
    assert sample.disks[0].roots == (str(tmp_path),)
    (tmp_path / "7/cgroup").write_text("0::/unlimited.slice\n")
    assert len(headroom.sample([], [run], 10).memory) == 1


SHORT_CHILDREN = """
import os, sys, time
sys.stdin.readline()
for _ in range(60):
    if not os.fork():
        while time.process_time() < 0.03:
            pass
        os._exit(0)
    os.wait()
print(sum(os.times()[:4]), flush=True)
sys.stdin.readline()
"""


def test_cpu_of_children_that_live_for_milliseconds(daemon, python):
    worker = python(SHORT_CHILDREN)
    started(daemon.root).start("build", worker.pid)
    until(lambda: (task := daemon.task("build")) and task.processes)
    worker.stdin.write("go\n")
    kernel = float(worker.stdout.readline())
    assert kernel > 1.5
    until(lambda: daemon.task("build").cpu_pct == 0 and daemon.task("build").cpu_seconds > 0.85 * kernel)
    assert daemon.task("build").cpu_seconds == pytest.approx(kernel, rel=0.15)


FAMILY = """
import os, sys, time
if not os.fork():
    open("/proc/self/comm", "w").write("a) (b")
    held = b"x" * 150_000_000
    print(os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
if not os.fork():
    os._exit(0)
time.sleep(600)
"""


def test_a_tree_with_an_odd_name_a_zombie_and_an_orphan_across_a_restart(daemons, python):
    daemon = daemons(
        "[rules]\nrss_high = {limit = '100MB', after = '0s'}\nproc_zombie.after = '0s'\norphan_process.after = '2s'"
    )
    run = started(daemon.start().root)
    worker = python(FAMILY)
    run.start("build", worker.pid)
    child = int(worker.stdout.readline())
    assert f"is a) (pid {child})" in daemon.alert("rss_high", task="build")["summary"]
    daemon.alert("proc_zombie", task="build")
    assert daemon.task("build").processes == 3

    daemon.stop()
    worker.kill()
    worker.wait()
    run.exit("build", worker.pid)
    run.finish("build")
    assert daemon.start().alert("orphan_process", task="build")["context"]["pid"] == child
    worker.stdin.close()
    daemon.alert("orphan_process", state="resolved")


def test_bytes_arriving_at_a_worker_are_no_silence(daemons, python):
    daemon = daemons("[rules.stalled]\nmodel = '3s'").start()
    run = started(daemon.root)
    workers = {task: python("import sys; sys.stdin.read()") for task in ("slow", "hung")}
    for task, worker in workers.items():
        run.start(task, worker.pid)
        run.work(task)

    def stream():
        os.write(workers["slow"].stdin.fileno(), b"data: a few more tokens\n")
        time.sleep(0.1)
        return daemon.alerts(rule="stalled", task="hung", severity="high")

    until(stream)
    assert daemon.alerts(task="slow") == []


def test_a_process_that_has_not_run_is_read_only_now_and_then(python, monkeypatch):
    sleeper = python("print(flush=True); input(); held = b'x' * 50_000_000; print(flush=True); input()")
    sleeper.stdout.readline()
    until(lambda: psutil.Process(sleeper.pid).status() == psutil.STATUS_SLEEPING)
    table = ProcessTable("/proc")
    key = RunKey("any", "/root", "run")
    table.own(sleeper.pid, read_stat("/proc", sleeper.pid), key, ProcessOwner("build", "worker"))
    reads = []
    read = ProcFile.read
    monkeypatch.setattr(ProcFile, "read", lambda file: reads.append(file) or read(file))
    for _ in range(11):
        table.refresh(set())
        table.refresh(resting={key})
    assert len(reads) == 2
    sleeper.stdin.write("\n")
    sleeper.stdout.readline()
    (change,), _ = table.refresh(set())
    assert change.process.stat.rss - change.before.rss > 45_000_000
    table.forget(key)
