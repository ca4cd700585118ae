"""Private namespaces, for discovery, a journald, a small disk or a low inotify limit of a test's own."""

import subprocess
from pathlib import Path

import pytest

from tests.support.programs import program

_JOURNALD = """
mount -t tmpfs none /run; mount -t tmpfs none /var/log; mkdir -p /run/systemd/journald.conf.d
printf '[Journal]\\nStorage=volatile\\nReadKMsg=no\\nAudit=\\n' > /run/systemd/journald.conf.d/test.conf
{journald} >&2 &
echo $! > /run/journald.pid
while [ ! -S /run/systemd/journal/socket ]; do sleep 0.02; done
"""


def unshare(script, *more):
    """A wrapper that runs `script`, and then its command, as root of new user and mount namespaces."""
    base = [program("unshare"), "--map-root-user", "--mount", *more]
    if subprocess.run([*base, "mount", "-t", "tmpfs", "none", "/run"], capture_output=True).returncode:
        pytest.skip("user namespaces are not available")
    return [*base, "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def own_pids(script="", *more):
    """Like `unshare`, with a pid namespace too. Its command is pid 1 there, and ends when the wrapper does."""
    return unshare(script, "--pid", "--fork", "--kill-child", "--mount-proc", *more)


def beside(pid, *more):
    """A wrapper that runs its command in the user and mount namespaces of a process."""
    return [program("nsenter"), "--target", str(pid), "--user", "--mount", "--preserve-credentials", *more]


def among_the_pids_of(wrapper):
    """A wrapper that runs its command in the namespaces of a process that was started behind `own_pids`."""
    (first,) = children_of(wrapper.pid)
    return beside(first, "--pid", "--wd")


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Journald:
    """A real journald, which only commands run behind `inside` can reach."""

    def __init__(self):
        script = _JOURNALD.format(journald=program("systemd-journald"))
        argv = [*own_pids(script), "sh", "-c", "echo; read line"]
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process.stdout.readline()
        self.inside = among_the_pids_of(self.process)

    def run(self, *words):
        return subprocess.run([*self.inside, *words], capture_output=True, text=True, check=True).stdout

    def signal(self, name):
        self.run("sh", "-c", f"kill -{name} $(cat /run/journald.pid)")
