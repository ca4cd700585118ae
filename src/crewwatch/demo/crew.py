"""The demo's pi-crew run: three workers, one of which is killed."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from crewwatch.demo.stage import StagedRun

_HEALTHY = ("01_write-docs", "03_run-tests")
_KILLED = "02_fix-basket"
_STEPS = 18
_KILL_STEP = 12
# It ends when its input closes, so none outlives the demo however that ends.
_WORKER = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]


def crew(root: Path) -> Iterator[None]:
    """Yields after each step."""
    run = StagedRun(root, time.strftime("team_%Y%m%d%H%M%S_demo", time.gmtime()))
    run.set_status("running", workflow="demo", goal="Fix the basket total, then test and document it")
    run.beat(os.getpid())
    with ExitStack() as stack:
        workers = {}
        for task in sorted((*_HEALTHY, _KILLED)):
            workers[task] = stack.enter_context(
                subprocess.Popen(_WORKER, stdin=subprocess.PIPE, start_new_session=True)
            )
            run.start(task, workers[task].pid)
        for step in range(_STEPS):
            yield
            if step % 3 == 0:
                for task in workers:
                    run.call(task, "edit", f"src/part-{step}.py", "Edited.")
            if step == _KILL_STEP:
                killed = workers.pop(_KILLED)
                killed.kill()
                killed.wait()
                run.exit(_KILLED, killed.pid, None, "SIGKILL")
                # pi-crew really does mark such a task completed.
                run.finish(_KILLED)
        for task, worker in workers.items():
            run.reply(task)
            worker.communicate()
            run.exit(task, worker.pid)
            run.finish(task)
    run.set_status("completed")
