import argparse
import compileall
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import psutil

import crewwatch
from benchmarks import apart, busy, conversations, large, many, passes, top, usage

BENCHMARKS = {
    "busy": busy.cpu_and_scale,
    "talking": busy.talking,
    "latency": busy.latency,
    "deaths": busy.deaths,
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


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--analyzer", type=Path, help="pi-crew's scripts/analyze-run.mjs, the peer for `report`")
    parser.add_argument("--corpus", type=Path, default=os.environ.get("CREWWATCH_CORPUS"), help="recorded runs")
    parser.add_argument("--seconds", type=int, default=30, help="length of each steady measurement")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    if apart.is_apart():
        (name,) = options.names
        with tempfile.TemporaryDirectory(prefix="crewwatch-bench-") as folder:
            BENCHMARKS[name](Path(folder).resolve(), options)
        return
    # An installed copy has its bytecode, whatever PYTHONDONTWRITEBYTECODE says.
    compileall.compile_dir(Path(crewwatch.__file__).parent, quiet=1)
    memory = psutil.virtual_memory().total / 2**30
    print(f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.machine()}, Python {platform.python_version()}")
    flags = [f"--{flag}={value}" for flag, value in vars(options).items() if flag != "names" and value is not None]
    failed = []
    for name in options.names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        began = time.monotonic()
        if apart.run_apart([name, *flags]):
            failed.append(name)
        print(f"  (took {time.monotonic() - began:.0f} s)", flush=True)
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}")


main()
