"""Pid namespaces. A process in a container has one pid there, and another as the daemon sees it."""

import errno
import fcntl
import re

from crewwatch.core.text import label
from crewwatch.procs.stat import list_pids, read_link, read_once

_NS_GET_TGID_FROM_PIDNS = 0x8004B707  # since Linux 6.11
_NSPID = re.compile(rb"^NSpid:(.*)$", re.MULTILINE)
_KUBERNETES = re.compile(r"kubepods.*[/-]([0-9a-f]{64})")
_BY_ID = re.compile(r"\b(?P<runtime>docker|libpod|containerd|crio|nerdctl)[/-](?P<id>[0-9a-f]{64})")
_LXC = re.compile(r"/lxc(?:\.payload[./]|/)([^/\n]+)")
_MACHINE = re.compile(r"/(?:machine-|systemd-nspawn@)([^/\n]+)\.(?:scope|service)")


def namespace_of(proc: str, pid: int) -> int | None:
    """The inode of a process's pid namespace. None if it is hidden from us."""
    link = read_link(f"{proc}/{pid}/ns/pid")
    return int(link.removeprefix("pid:[").removesuffix("]")) if link else None


def pids_of(proc: str, pid: int) -> list[int]:
    """A process's pid in each namespace: ours first, its own last."""
    match = _NSPID.search(read_once(f"{proc}/{pid}/status", 2**16))
    return [int(word) for word in match[1].split()] if match else [pid]


def outer_pid(proc: str, member: int, inner_pid: int) -> int | None:
    """Our pid for the process that `member` knows as `inner_pid`. None if there is none, or we cannot tell."""
    try:
        with open(f"{proc}/{member}/ns/pid", "rb") as file:
            return fcntl.ioctl(file, _NS_GET_TGID_FROM_PIDNS, inner_pid)
    except OverflowError:
        return None
    except OSError as error:
        if error.errno == errno.ESRCH:
            return None
    # An older kernel does not answer, so look at every process.
    namespace = namespace_of(proc, member)
    if namespace is None:
        return None
    members = (pid for pid in list_pids(proc) if namespace_of(proc, pid) == namespace)
    return next((pid for pid in members if pids_of(proc, pid)[-1] == inner_pid), None)


def container_name(cgroups: str) -> str:
    """The container that a /proc/PID/cgroup file names, such as "docker 3f2a9c1b7d4e". Empty if it names none."""
    if match := _KUBERNETES.search(cgroups):
        return f"kubernetes {match[1][:12]}"
    if match := _BY_ID.search(cgroups):
        runtime = "podman" if match["runtime"] == "libpod" else match["runtime"]
        return f"{runtime} {match['id'][:12]}"
    if match := _LXC.search(cgroups):
        return label(f"lxc {match[1]}", 64)
    if match := _MACHINE.search(cgroups):
        name = match[1].replace(r"\x2d", "-")
        return label(f"machine {name}", 64)
    return ""
