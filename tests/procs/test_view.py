"""What a source can learn about a real process, on the host and in a container."""

import errno
import fcntl
import os
import pwd
import subprocess
import time

import pytest

from crewwatch.procs.namespaces import container_name
from crewwatch.sources.io.files import RefusedError, read_whole
from crewwatch.system import fs
from tests.procs.conftest import view_of

ID = "3f2a9c1b7d4e" + "0" * 52


def test_a_process_on_the_host(python, tmp_path):
    before = time.time()
    process = python("file = open('held', 'w'); print(flush=True); input()", "a b", env={"WANTED": "x=y"})
    process.stdout.readline()
    view = view_of(process.pid)
    assert (view.cmdline[-1], view.cwd) == ("a b", str(tmp_path))
    assert str(tmp_path / "held") in view.open_files
    assert (view.variable("WANTED"), view.variable("ANTED")) == ("x=y", None)
    assert (view.uid, view.at_terminal, view.contained, view.inner_pid) == (os.getuid(), False, False, process.pid)
    assert before - 0.1 < view.started_at < time.time()
    assert (view.has_terminal, view.descriptor(0)[:5]) == (False, "pipe:")
    assert process.pid in [child.pid for child in view_of(os.getpid()).children()]
    assert next(view.ancestors()).pid == os.getpid()
    (tmp_path / "link").symlink_to(tmp_path / "folder")
    assert view.reachable("link/not/yet") == str(tmp_path / "folder/not/yet")

    late = view.again()
    process.kill()
    process.wait()
    assert view.again() is None
    assert (late.cmdline, late.cwd, late.open_files, late.uid, late.at_terminal) == ((), "", (), None, None)


@pytest.mark.parametrize("variables", [{}, {"PATH": "/bin"}, {"HOME": "/srv/jobs"}])
def test_without_a_home_variable_the_home_is_the_one_in_passwd(variables):
    with subprocess.Popen(
        ["/bin/sh", "-c", "echo; read _"], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        view, late = view_of(process.pid), view_of(process.pid)
        assert view.home == variables.get("HOME", pwd.getpwuid(os.getuid()).pw_dir)
        assert late.uid == os.getuid()
    assert late.home is None


def test_a_terminal_needs_both_input_and_output():
    ours, theirs = os.openpty()
    for output, expected in ((theirs, True), (subprocess.DEVNULL, False)):
        with subprocess.Popen(["sleep", "600"], stdin=theirs, stdout=output) as process:
            seen = view_of(process.pid).at_terminal
            process.kill()
        assert seen is expected
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("old_kernel", [False, True])
def test_pids_resolve_in_their_own_container(container, monkeypatch, old_kernel):
    def unknown_request(*_):
        raise OSError(errno.ENOTTY, "unknown request")

    containers = [container(""), container("")]
    if old_kernel:
        monkeypatch.setattr(fcntl, "ioctl", unknown_request)
    for first, child in containers:
        assert (first.contained, first.inner_pid, first.namespace) == (True, 1, child.namespace)
        assert (child.outer_pid(1), first.outer_pid(child.inner_pid)) == (first.pid, child.pid)
        assert first.outer_pid(20_000) is None


def test_a_volume_maps_to_the_hosts_own_path(container, tmp_path):
    (tmp_path / "my shop/src").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    _, child = container("mount --bind 'my shop' work")
    assert child.reachable(f"{tmp_path}/work/src/new") == f"{tmp_path}/my shop/src/new"
    assert child.reachable(f"{tmp_path}/my shop") == f"{tmp_path}/my shop"


def test_a_private_home_is_read_through_the_containers_root_and_links_are_refused(container, tmp_path):
    (tmp_path / "secret").write_text("of the host")
    (tmp_path / "private").mkdir()
    first, child = container(
        "mount -t tmpfs none private; cd private; mkdir real; echo inside > real/log; mkfifo pipe\n"
        f"ln -s $PWD/real folder; ln -s {tmp_path}/secret file; ln -s {tmp_path} out; ln -s loop loop"
    )
    private = f"/proc/{first.pid}/root{tmp_path}/private"
    assert child.reachable(f"{tmp_path}/private/folder/log") == f"{private}/real/log"
    assert fs.realpath(f"{private}/folder/log") == f"{private}/real/log"
    assert child.reachable(f"{tmp_path}/private/loop") == f"{private}/loop"
    assert read_whole(f"{private}/real/log", 100) == b"inside\n"
    for name in ("file", "out/secret", "folder/log", "../secret", "pipe", "loop"):
        with pytest.raises(RefusedError):
            read_whole(f"{private}/{name}", 100)


@pytest.mark.parametrize(
    ("cgroup", "name"),
    [
        (f"0::/system.slice/docker-{ID}.scope", "docker 3f2a9c1b7d4e"),
        (f"4:memory:/docker/{ID}\n0::/", "docker 3f2a9c1b7d4e"),
        (f"0::/user.slice/user@1000.service/user.slice/libpod-{ID}.scope/container", "podman 3f2a9c1b7d4e"),
        (f"0::/kubepods.slice/kubepods-pod12_ab.slice/cri-containerd-{ID}.scope", "kubernetes 3f2a9c1b7d4e"),
        ("0::/lxc.payload.builder/system.slice/cron.service", "lxc builder"),
        (r"0::/machine.slice/machine-night\x2djob.scope/payload", "machine night-job"),
        ("0::/system.slice/docker.service", ""),
    ],
)
def test_a_cgroup_names_its_container(cgroup, name):
    assert container_name(cgroup + "\n") == name
