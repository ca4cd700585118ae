"""Conversations that cost nothing: a hundred at rest, beside months of history."""

import json
import os
import shutil
import subprocess
import time
import uuid

from benchmarks.load import PRICES
from benchmarks.measure import cpu, daemon_with_broker, idle_figures, show, show_idle
from crewwatch.core.units import iso
from crewwatch.procs.stat import read_stat
from tests.support.programs import stop, until

# By then the past has been added to the usage totals, and the conversations are stored for the last time.
_SETTLING = 70
_IDLE_SECONDS = 50


def write_transcript(root, project, at):
    run = str(uuid.uuid4())
    path = root / f"projects/-project-{project}/{run}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    row = {"timestamp": iso(at), "cwd": f"/project/{project}", "entrypoint": "cli"}
    reply = {"id": run, "model": "acme-large", "stop_reason": "end_turn", "content": "Done."}
    rows = [
        row | {"type": "user", "message": {"content": "Do it."}},
        row | {"type": "assistant", "message": reply | {"usage": {"input_tokens": 900, "output_tokens": 90}}},
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    os.utime(path, (at, at))
    return run


def _idle_agent(program, root, project):
    """`sleep` under Claude Code's name, with the files of a person who has had an answer."""
    process = subprocess.Popen([program, "3600"], env={"CLAUDE_CONFIG_DIR": str(root)})
    state = {"sessionId": write_transcript(root, project, time.time() + 1), "entrypoint": "cli", "status": "idle"}
    state["procStart"] = read_stat("/proc", process.pid).start
    (root / f"sessions/{process.pid}.json").write_text(json.dumps(state))
    return process


def at_rest(folder, _):
    root = folder / "shop/.claude"
    program = shutil.copy(shutil.which("sleep"), folder / "claude")
    (root / "sessions").mkdir(parents=True)
    for number in range(5000):
        write_transcript(root, number % 50, time.time() - 3600 - 1500 * number)
    agents = [_idle_agent(program, root, number % 50) for number in range(100)]
    try:
        with daemon_with_broker(folder, PRICES) as (daemon, _):
            began = time.monotonic()
            pid = daemon.start().process.pid
            show("ready, with 5,000 old transcripts", time.monotonic() - began, "s", 2)
            show("CPU until then", cpu(pid), "s")
            until(lambda: sum(bool(run.tasks[0].rss_bytes) for run in daemon.status().runs) == 100)
            show("all 100 shown with their processes", time.monotonic() - began, "s")
            time.sleep(_SETTLING)
            show_idle("100 idle conversations", idle_figures([pid], _IDLE_SECONDS)[0], 0.5, 60)
            show("alerts", len(daemon.alerts()), most=0)
    finally:
        for agent in agents:
            stop(agent)
