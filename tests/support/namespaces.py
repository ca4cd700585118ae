"""Private namespaces, for a journald, a small disk or a low inotify limit of a test's own."""

import subprocess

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


class Journald:
    """A real journald, which only commands run behind `inside` can reach."""

    def __init__(self):
        script = _JOURNALD.format(journald=program("systemd-journald"))
        wrapper = unshare(script, "--pid", "--fork", "--kill-child", "--mount-proc")
        self.process = subprocess.Popen([*wrapper, "sh", "-c", "echo; read line"], stdin=-1, stdout=-1)
        self.process.stdout.readline()
        with open(f"/proc/{self.process.pid}/task/{self.process.pid}/children") as children:
            init = children.read().strip()
        self.inside = [program("nsenter"), "--target", init, "--user", "--mount", "--pid", "--preserve-credentials"]

    def run(self, *words):
        return subprocess.run([*self.inside, *words], capture_output=True, text=True, check=True).stdout

    def signal(self, name):
        self.run("sh", "-c", f"kill -{name} $(cat /run/journald.pid)")
