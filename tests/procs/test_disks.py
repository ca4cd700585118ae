"""Which file systems are watched, on real mounts."""

import subprocess
import sys

import msgspec

from crewwatch.core.model.facts import Pool
from tests.support.namespaces import unshare

# Samples the disks for a run whose worker is this process. It writes nothing.
SAMPLE = """
import os, msgspec
from crewwatch.core.model.facts import Now, Proc, RunKey, Sample
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.procs.disks import Disks
run = Run(RunKey("pi", "/root-of-run", "job"))
fold(run, Sample((Proc(os.getpid(), 1, 0, "pi", "main", "worker", 0, 0.0),)), Now(0, 0))
disks = Disks("/proc")
print(msgspec.json.encode([disks.sample([], runs, t) for t, runs in [(0, [run]), (200, []), (400, [])]]).decode())
"""
MOUNTS = """
mkdir temp dev work
mount -t tmpfs -o size=1m,nr_inodes=20 none temp
mount -t tmpfs -o size=2m none dev
mount -t tmpfs -o size=3m,ro none work
(cd temp; touch $(seq 19))
export TMPDIR=$PWD/temp HOME=$PWD/dev
cd work
"""


def test_a_runs_writable_folders_are_watched_and_a_full_one_outlasts_the_run():
    command = [*unshare(" && ".join(MOUNTS.strip().splitlines())), sys.executable, "-c", SAMPLE]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    during, _, long_after = msgspec.json.decode(output, type=list[list[Pool]])
    assert [(pool.name.rpartition("/")[2], pool.needed_by, pool.is_full) for pool in during] == [
        ("dev", ("/root-of-run",), False),
        ("temp", ("/root-of-run",), True),
    ]
    assert [(pool.name.rpartition("/")[2], pool.inodes.free) for pool in long_after] == [("temp", 0)]
