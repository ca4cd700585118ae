"""A real systemd as pid 1 of private namespaces, with no stock unit. Setting it up needs root."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import PATIENCE, REPOSITORY, program, until

# Root inside is this unprivileged user outside.
_FIRST_ID = 200_000
_ENTER = f"""
import ctypes, os, sys
if os.fork() == 0:
    os.read(0, 1)
    for name in ("uid_map", "gid_map"):
        open(f"/proc/{{os.getppid()}}/{{name}}", "w").write("0 {_FIRST_ID} 65536")
    os._exit(0)
assert ctypes.CDLL(None).unshare(0x10000000) == 0
print(flush=True)
os.wait()
os.setgroups([]); os.setgid(0); os.setuid(0)
os.execv(sys.argv[1], sys.argv[1:])
"""
_BOOT = """
mount -t tmpfs -o mode=755 none /mnt/new; cd /mnt/new
mkdir -p usr etc/systemd/system proc sys dev/pts run var/lib var/log var/tmp tmp home root old; chmod 1777 tmp var/tmp
mount --rbind /usr usr
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
for name in system system-generators; do mount -t tmpfs none usr/lib/systemd/$name; done
{binds}
cp -r /mnt/etc/. etc
mount -t proc none proc; mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro none sys; mount -t cgroup2 none sys/fs/cgroup
mount -t tmpfs -o mode=755 none dev; mkdir dev/pts dev/shm
for name in null zero full random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
mount -t devpts -o newinstance,ptmxmode=666 none dev/pts; ln -s pts/ptmx dev/ptmx
pivot_root . old; umount -l /old
exec env -i container=other /lib/systemd/systemd --unit=test.target
"""
_BARE = "[Unit]\nDefaultDependencies=no\n"
_ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/sh\nops:x:1001:1001::/home/ops:/bin/sh\n",
    "group": "root:x:0:\ndev:x:1000:\nops:x:1001:\noncall:x:1002:ops\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    "os-release": "ID=test\n",
    "systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
    **{f"systemd/system/{name}.target": _BARE for name in ("sysinit", "basic", "shutdown")},
    "systemd/system/test.target": f"{_BARE}Wants=systemd-journald.service\n",
    "systemd/system/systemd-journald.socket": f"{_BARE}[Socket]\nListenDatagram=/run/systemd/journal/socket\n"
    "ListenStream=/run/systemd/journal/stdout\nSocketMode=0666\nPassCredentials=yes\n",
    "systemd/system/systemd-journald.service": f"{_BARE}Requires=systemd-journald.socket\n"
    "After=systemd-journald.socket\n[Service]\nType=notify\nExecStart=/lib/systemd/systemd-journald\nStandardOutput=null\n",
}


class Machine:
    def __init__(self, init):
        self._inside = [program("nsenter"), "--target", init, "--all", "--root", "--wd"]
        self.files = Path(f"/proc/{init}/root")

    def run(self, *words, check=True):
        done = subprocess.run([*self._inside, "env", "-i", "PATH=/usr/bin", *words], capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr + self.run("journalctl", check=False)
        return done.stdout.strip()

    def give_to_user(self, folder, uid):
        """As pi-crew leaves its files: for their owner's eyes only."""
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o700 if path.is_dir() else 0o600)
            os.chown(path, _FIRST_ID + uid, _FIRST_ID + uid)


@contextlib.contextmanager
def booted(folder):
    """It sees this Python and this checkout at their own paths, and `folder`/home as /home."""
    program("systemd")
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    try:
        group = Path(next(words[1] for words in mounts if words[2] == "cgroup2"), f"crewwatch-test-{os.getpid()}")
        subprocess.run([program("unshare"), "--mount", "unshare", "--user", "true"], check=True, capture_output=True)
        group.mkdir()
    except (StopIteration, OSError, subprocess.CalledProcessError):
        pytest.skip("a private systemd needs root, user namespaces and a writable cgroup2 file system")
    try:
        for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            os.chown(group / name, _FIRST_ID, _FIRST_ID)
        with subprocess.Popen(_command(folder, group), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outer:
            try:
                outer.stdout.readline()
                outer.stdin.close()
                children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children")
                until(lambda: Path(f"/proc/{outer.pid}/comm").read_text() == "unshare\n", "its namespaces")
                machine = Machine(until(lambda: children.read_text().strip(), "its pid 1"))
                until((machine.files / "run/systemd/journal/socket").exists, "its journald", PATIENCE / 4)
                yield machine
            finally:
                outer.kill()
    finally:
        until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for path, _, _ in os.walk(group, topdown=False):
            os.rmdir(path)


def _command(folder, group):
    for name, text in _ETC.items():
        (folder / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "etc" / name).write_text(text)
    (folder / "home").mkdir(exist_ok=True)
    shown = {path: path for path in sorted({sys.base_prefix, sys.prefix, str(REPOSITORY)} - {"/usr"})}
    shown = {"/home": str(folder / "home")} | shown
    # Real root stages them first, since the paths to them may be closed to anybody else.
    stage = [
        f"mount -t tmpfs -o mode=755 none {folder}/stage",
        f"cd {folder}/stage",
        f"cp -r {folder}/etc .",
        "mkdir new",
    ]
    binds = []
    for number, (target, source) in enumerate(shown.items()):
        stage.append(f"mkdir {number}; mount --bind {shlex.quote(source)} {number}")
        binds.append(f"mkdir -p .{shlex.quote(target)}; mount --bind /mnt/{number} .{shlex.quote(target)}")
    stage += ["mount --rbind . /mnt", "cd /", f"echo $$ > {group}/cgroup.procs", 'exec "$@"']
    (folder / "stage").mkdir()
    private = [program("unshare"), "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child"]
    boot = ["sh", "-ec", _BOOT.format(binds="\n".join(binds))]
    return ["unshare", "--mount", "sh", "-ec", "\n".join(stage), "sh", sys.executable, "-c", _ENTER, *private, *boot]
