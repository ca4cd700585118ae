"""A real FUSE mount that never answers, in a mount namespace of the test's own."""

import subprocess
import sys

import pytest

from tests.support.crew import started
from tests.support.namespaces import beside, unshare
from tests.support.programs import stop

# Each line of input mounts the file system, or takes it away again.
_MOUNTER = """
import ctypes, os, sys
libc, place = ctypes.CDLL(None), os.fsencode(sys.argv[1])
try:
    fuse = os.open("/dev/fuse", os.O_RDWR)
except OSError:
    sys.exit()
print("ready", flush=True)
input()
print(libc.mount(b"hung", place, b"fuse", 0, b"fd=%d,rootmode=40000,user_id=0,group_id=0" % fuse), flush=True)
input()
libc.umount2(place, 2)
os.close(fuse)
print("gone", flush=True)
input()
"""


@pytest.fixture
def mounter(tmp_path):
    (tmp_path / "nfs").mkdir()
    argv = [*unshare("true"), sys.executable, "-c", _MOUNTER, tmp_path / "nfs"]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    try:
        if not process.stdout.readline():
            pytest.skip("/dev/fuse cannot be opened")
        yield process
    finally:
        stop(process)


def tell(mounter):
    mounter.stdin.write("\n")
    return mounter.stdout.readline().strip()


def test_a_root_that_hangs_blinds_only_itself(tmp_path, daemons, mounter):
    inside = beside(mounter.pid)
    nfs = tmp_path / "nfs"
    daemon = daemons()
    (tmp_path / "link").symlink_to(nfs)
    remote = started(nfs / "shop/.crew", "team_remote")
    remote.start("build")
    daemon.configure(f"[roots.'{tmp_path}/link/shop'.rules.stalled]\nenabled = false")
    daemon.argv += ["--root", str(daemon.root), "--root", f"{tmp_path}/link/*", "--root", f"{nfs}/rummy.db"]
    daemon.start(wrapper=inside)
    daemon.lose_a_worker("team_before")

    if tell(mounter) != "0":
        pytest.skip("FUSE cannot be mounted")
    assert f"{nfs}: its file system does not answer" in daemon.alert("monitor_blind", run=None)["summary"]
    daemon.lose_a_worker("team_during")
    assert daemon.stop() == 0
    daemon.start(wrapper=inside)
    daemon.lose_a_worker("team_after_a_restart")

    tell(mounter)
    remote.complete_after_sigkill("build")
    daemon.alert("worker_died", run="team_remote")
    daemon.alert("monitor_blind", run=None, state="resolved")
    assert {alert["rule"] for alert in daemon.alerts(severity="high")} == {"worker_died"}
