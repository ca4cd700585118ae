"""What alerts say once the kernel has been asked: exits, OOM kills, streams, shared memory and full disks."""

import socket
import time

import pytest

from crewwatch.procs.sockets import Traffic
from tests.support.crew import started
from tests.support.namespaces import beside, unshare
from tests.support.programs import until

HOUR = 3600


def count_oom_kills(night, kills):
    (night.proc.path / "vmstat").write_text(f"pgfault 7\noom_kill {kills}\n")


@pytest.mark.parametrize(
    ("kills", "blamed", "kernel_log"), [(1, True, False), (0, False, False), (None, False, True)], ids=str
)
def test_a_sigkill_is_put_down_to_the_oom_killer_only_if_its_counter_rose(night, kills, blamed, kernel_log):
    if kills is not None:
        count_oom_kills(night, 0)
    run = night.run()
    run.begin("build")
    night.wait(3)
    if kills is not None:
        count_oom_kills(night, kills)
    run.end_worker("build", None, "SIGKILL")
    run.finish("build", "failed", "Child Pi exited")
    night.wait(5)
    alert = night.first("worker_died").message
    assert ("probably by the OOM killer" in alert.summary, "journalctl -k" in alert.hint) == (blamed, kernel_log)


def test_timeout_is_named_for_a_leader(night):
    timer = night.proc.spawn("timeout", rss=1e6)
    (night.proc.path / f"{timer.pid}/cmdline").write_text("timeout\0" + "5\0pi\0")
    run = night.run(watched=False)
    run.leader.ppid = timer.pid
    night.proc.advance(0)
    run.begin("build")
    night.wait(5)
    night.proc.kill(run.leader)
    night.wait(6)
    assert "stopped by `timeout` at its limit of 5s" in night.first("leader_died").message.summary


def test_a_leaders_exit_code_is_told(daemons, python):
    daemon = daemons("[rules.leader_died]\nafter = '0s'").start()
    leader = python("import os; os._exit(int(input()))")
    started(daemon.root, leader=leader.pid)
    until(lambda: [run.leader_alive for run in daemon.status().runs] == [True])
    print(7, file=leader.stdin)
    alert = daemon.alert("leader_died")
    assert f"(pid {leader.pid}) is gone (exit code 7)" in alert["summary"]
    assert alert["context"]["exit_code"] == 7


def test_a_leader_that_we_cannot_see_is_not_dead_while_its_run_goes_on_writing(night):
    run = night.run(watched=False)
    night.proc.kill(run.leader)
    run.start("build")
    night.wait(3, lambda: run.work("build"))
    night.wait(60)
    assert (night.pages(), night.view(run).leader_alive) == ([], None)


def test_a_stream_that_is_read_with_recv_is_no_silence(daemons, python):
    daemon = daemons("[rules.stalled]\nmodel = '7s'").start()
    run = started(daemon.root)
    code = "import socket, sys\nlink = socket.create_connection(('127.0.0.1', sys.argv[1]))\nwhile link.recv(99): pass"
    with socket.create_server(("127.0.0.1", 0)) as provider:
        links = {}
        for task in ("slow", "hung"):
            run.start(task, python(code, provider.getsockname()[1]).pid)
            run.work(task)
            links[task], _ = provider.accept()

        def stream():
            links["slow"].send(b"data: a few more tokens\n")
            time.sleep(0.1)
            return daemon.alerts(rule="stalled", task="hung")

        with links["slow"], links["hung"]:
            until(stream)
            assert daemon.alerts(task="slow") == []


@pytest.mark.parametrize(
    ("every", "connection", "stalls"),
    [(3, None, False), (9, None, True), (3, Traffic(sent=5000, received=0), True)],
    ids=["a stream", "lone reads", "a silent connection"],
)
def test_lone_reads_do_not_hide_a_hang(night, every, connection, stalls):
    night.configure("[rules.stalled]\nmodel = '20s'")
    worker = night.run().begin("build", socket=connection)

    def read():
        if night.second % every == 0:
            worker.received += 3000

    night.wait(28, read)
    assert bool(night.of("stalled")) == stalls


@pytest.mark.parametrize(("each", "told"), [(20, None), (260, "build holds 4.2GB")])
def test_memory_that_processes_share_is_counted_once(night, each, told):
    run = night.run()
    run.begin("build", rss=0)
    for _ in range(16):
        process = run.command("build", "pytest", rss=300e6)
        rollup = f"00-ff [rollup]\nRss:  {300e6 // 1024:.0f} kB\nPss:  {each * 1e6 // 1024:.0f} kB\nPss_Anon:  1 kB\n"
        (night.proc.path / str(process.pid) / "smaps_rollup").write_text(rollup)
    run.steady("build", 100)
    assert [heard.message.summary[:17] for heard in night.of("rss_high")] == ([told] if told else [])
    assert night.task(run, "build").pss_bytes == pytest.approx(16 * each * 1e6, rel=0.01)


def test_programs_that_start_one_by_one_and_map_one_file_never_show_more_than_its_size(night):
    run = night.run()
    run.begin("build", rss=0)
    processes = []
    shown = []
    for second in range(50):
        if second < 30:
            processes.append(run.command("build", "pytest", rss=250e6))
        for process in processes:
            rollup = f"Rss:  {250e6 // 1024:.0f} kB\nPss:  {250e6 / len(processes) // 1024:.0f} kB\n"
            (night.proc.path / str(process.pid) / "smaps_rollup").write_text(f"00-ff [rollup]\n{rollup}")
        night.wait(1)
        shown.append(night.task(run, "build").pss_bytes or 0)
    assert (max(shown), shown[-1]) == pytest.approx((250e6, 250e6), rel=0.01)
    assert night.of("rss_high") == []


def fill_disk(night, free, rate, seconds):
    """Returns after how many seconds it paged, if it did."""
    night.disk_free = free
    run = night.run()
    run.begin("build", receiving=1000)
    began = night.second

    def write():
        night.disk_free = max(0, night.disk_free - rate)

    night.wait(seconds, write)
    night.wait(20)
    pages = night.of("disk_exhaustion", state="firing")
    return pages[0].second - began if pages else None


@pytest.mark.parametrize(
    ("free", "rate", "seconds", "pages_by"),
    [
        pytest.param(15e9, 110e6, 28, None, id="an install"),
        pytest.param(15e9, 110e6, 70, 65, id="a trend that lasts"),
        pytest.param(15e9, 300e6, 30, 24, id="a fast fill"),
        pytest.param(1.5e9, 10e6, 30, 24, id="little is left"),
    ],
)
def test_a_filling_disk_pages_once_it_matters(night, free, rate, seconds, pages_by):
    paged_after = fill_disk(night, free, rate, seconds)
    if pages_by is None:
        assert paged_after is None
    else:
        assert paged_after <= pages_by


def test_runs_that_start_together_are_no_shortage_of_memory(night):
    night.memory_free = 25e9
    run = night.run()
    workers = [run.begin(f"task{number}", rss=0, growth=30e6, receiving=1000) for number in range(5)]
    night.wait(28)
    for worker in workers:
        worker.growth = 0
    night.wait(30)
    assert night.pages() == []


def test_a_sleep_while_no_daemon_ran_is_not_silence(night):
    run = night.run(watched=False)
    run.begin("build")
    night.wall += 8 * HOUR
    night.proc.uptime += 8 * HOUR
    night.slept = 8 * HOUR
    night.wait(30)
    assert (night.told(), night.task(run, "build").silent_s) == ([], 30)


SPOOL = """
import os, sys, time
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
print(flush=True)
sys.stdin.readline()
os.write(file, bytes(19_500_000))
sum(range(2_000_000))
time.sleep(600)
"""


def test_a_task_that_fills_another_file_system_is_named(daemons, python, tmp_path):
    (tmp_path / "temp").mkdir()
    daemon = daemons().start(wrapper=unshare("mount -t tmpfs -o size=20m none temp"))
    worker = python(SPOOL, tmp_path / "temp/spool", wrapper=beside(daemon.process.pid))
    worker.stdout.readline()
    started(daemon.root).start("build", worker.pid)
    until(lambda: (task := daemon.task("build")) and task.processes)
    print(file=worker.stdin)
    alert = daemon.alert("disk_exhaustion", task="build")
    assert f"at {tmp_path}/temp has" in alert["summary"]
    assert f"(pid {worker.pid})" in alert["summary"]
