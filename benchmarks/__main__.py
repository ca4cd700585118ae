import argparse
import compileall
import os
import platform
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import crewwatch
from benchmarks import alerts, apart, busy, conversations, large, many, passes, top, usage

BENCHMARKS = {
    "busy": busy.cpu_and_scale,
    "talking": busy.talking,
    "latency": busy.latency,
    "alerts": alerts.flood,
    "idle": many.idle,
    "conversations": conversations.at_rest,
    "catch-up": large.catch_up,
    "report": large.report,
    "usage": usage.beside_ccusage,
    "store": passes.store,
    "large-files": passes.large_files,
    "churn": many.churn,
    "watcher": many.watcher,
    "top": top.large_fleet,
    "recordings": busy.recordings,
}
# These mostly wait, and measure CPU time, memory or counts. So they run at the same time, after the others.
_TOGETHER = {"idle", "conversations", "churn", "watcher", "recordings"}


def _run(flags, name):
    """Print its figures in one piece. Returns whether it ran to its end."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        status = apart.run_apart([name, *flags], output)
        output.seek(0)
        print(f"\n{name}\n{output.read()}  (took {time.monotonic() - began:.0f} s)", flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--analyzer", type=Path, help="pi-crew's scripts/analyze-run.mjs, the peer for `report`")
    parser.add_argument("--corpus", type=Path, default=os.environ.get("CREWWATCH_CORPUS"), help="recorded runs")
    parser.add_argument("--seconds", type=int, default=25, help="length of each steady measurement")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    if apart.is_apart():
        (name,) = options.names
        with tempfile.TemporaryDirectory(prefix="crewwatch-bench-") as folder:
            BENCHMARKS[name](Path(folder).resolve(), options)
        return
    # An installed copy has its bytecode, whatever PYTHONDONTWRITEBYTECODE says.
    for folder in (Path(crewwatch.__file__).parent, sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)
    memory = psutil.virtual_memory().total / 2**30
    print(f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.machine()}, Python {platform.python_version()}")
    flags = [f"--{flag}={value}" for flag, value in vars(options).items() if flag != "names" and value is not None]
    names = options.names or list(BENCHMARKS)
    failed = [name for name in names if name not in _TOGETHER and not _run(flags, name)]
    together = [name for name in names if name in _TOGETHER]
    with ThreadPoolExecutor(len(_TOGETHER)) as pool:
        ends = pool.map(partial(_run, flags), together)
        failed += [name for name, has_ended in zip(together, ends, strict=True) if not has_ended]
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}")


main()
