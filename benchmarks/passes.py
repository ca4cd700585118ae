"""The longest pass of the daemon's loop under unbounded work, and the cost of replaying a short period."""

import contextlib
import resource
import sqlite3
import time

import structlog

from benchmarks.measure import show
from crewwatch.store import schema
from tests.support.night import Night
from tests.support.programs import crewwatch
from tests.support.rummy import Server

_DAY = 86400
_RUNS_A_DAY = 200
# While any run is live, the daemon stores a row for the run and one for the host about this often.
_ROW_EVERY = 3
_LONGEST_PASS_MS = 100


def _night(folder):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    folder.mkdir()
    return Night(folder)


def _aged_store(folder, days):
    """One short run is stored for real. Its rows are then repeated into the past, up to two hours ago."""
    night = _night(folder)
    run = night.run()
    run.begin("build")
    run.succeed("build")
    run.set_status("completed")
    night.wait(10)
    night.stop()
    rows = days * _DAY // _ROW_EVERY
    runs = days * _RUNS_A_DAY
    end = time.time() - 7200
    with contextlib.closing(sqlite3.connect(night.state / schema.FILE)) as db, db:
        (data,) = db.execute("SELECT data FROM steps WHERE run = 0 ORDER BY batch DESC").fetchone()
        db.execute("UPDATE steps SET batch = batch + ?", (rows,))
        db.execute("UPDATE meta SET value = value + ? WHERE key = 'batch'", (rows,))
        db.executemany(
            "INSERT INTO runs SELECT ?1, source, root, run || ?1, name, 0, ?2, stamp, cursor FROM runs WHERE id = 1",
            ((2 + number, end - (runs - 1 - number) * _DAY / _RUNS_A_DAY) for number in range(runs)),
        )
        db.executemany(
            "INSERT INTO steps VALUES (?, ?, ?, ?)",
            (
                (batch, owner, end - (rows - batch) * _ROW_EVERY, data)
                for batch in range(rows)
                for owner in (0, 2 + batch * runs // rows)
            ),
        )
    return night


def _replay_seconds(night):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    crewwatch("replay", "--since", "10m", *night.options)
    return used() - before


def _longest_pass(night, seconds, most_passes=100_000):
    """In milliseconds of the loop's own CPU time."""
    times = []
    for _ in range(seconds):
        night.pass_time(1)
        is_first = True
        while (is_first or night.monitor.busy) and len(times) < most_passes:
            is_first = False
            began = time.thread_time()
            night.monitor.run_pass(night.now)
            times.append(time.thread_time() - began)
    return 1000 * max(times)


def store(folder, _options):
    day, month = _aged_store(folder / "day", 1), _aged_store(folder / "month", 30)
    show("a store of 30 days", (month.state / schema.FILE).stat().st_size / 1e6, "MB")
    short, long = _replay_seconds(day), _replay_seconds(month)
    show("CPU of `replay --since 10m` on it", long, "s")
    show("  as a ratio to the same on a store of one day", long / short, "", 1.5)
    month.configure("[store]\nmax_age = '1h'")
    month.start(settle=False)
    show("longest of 1,000 passes while it is pruned", _longest_pass(month, 1, 1000), "ms", _LONGEST_PASS_MS)
    month.stop()


def large_files(folder, _options):
    night = _night(folder / "rummy")
    server = Server(folder / "rummy.db", lambda: night.wall)
    run = server.run()
    for _ in range(20_000):
        run.turn("Thinking. " * 500)
    server.close()
    night.configure("", [server.path])
    night.start(settle=False)
    size = server.path.stat().st_size / 1e6
    show(f"longest pass on a rummy database of {size:.0f} MB", _longest_pass(night, 3), "ms", _LONGEST_PASS_MS)
    assert night.monitor.run_views()[0].tokens.output == 20_000 * 100
    night.stop()

    night = _night(folder / "crew")
    run = night.run()
    tasks = [{"id": f"task_{number}", "status": "queued", "title": "x" * 14_000} for number in range(2000)]
    run.replace("tasks.json", tasks)
    size = (run.folder / "tasks.json").stat().st_size / 1e6
    show(f"longest pass on a list of 2,000 tasks in {size:.0f} MB", _longest_pass(night, 3), "ms", _LONGEST_PASS_MS)
    assert len(night.view(run).tasks) == 2000
    night.stop()
