"""A process as a source sees it when it decides whether the process is one of its own."""

import glob
import os
import pwd
import re
import time
from collections.abc import Iterator
from functools import cached_property

from crewwatch.core.model.facts import InUnit
from crewwatch.procs import namespaces, paths
from crewwatch.procs.stat import HZ, Stat, descriptor_links, list_pids, read_link, read_once, read_stat
from crewwatch.system import fs
from crewwatch.system.services import service_in

_TERMINAL = re.compile(r"/dev/(pts/[0-9]+|tty\w*|console)( \(deleted\))?")
_UID = re.compile(rb"^Uid:\s+([0-9]+)", re.MULTILINE)
_MAX_CMDLINE = 2**17
_TERMINAL_FIELD = 4  # of /proc/PID/stat, counted from the first after the name


class ProcessView:
    """Only `stat` has been read. Everything else is read when it is first asked for, and then kept.

    What is hidden from us, or went with the process, is empty or None. Paths are as the process sees
    them: pass one through `reachable` before opening it.
    """

    def __init__(self, proc: str, pid: int, stat: Stat, booted_at: float | None = None) -> None:
        """`booted_at` is the wall time of the host's boot, for callers that have a clock of their own."""
        self.pid = pid
        self.stat = stat
        self.folder = f"{proc}/{pid}"
        self.proc = proc
        self._booted_at = booted_at

    def bare(self) -> "ProcessView":
        """A copy that knows only its pids, for keeping: this one may hold a whole environment."""
        view = ProcessView(self.proc, self.pid, self.stat, self._booted_at)
        if "_pids" in vars(self):
            view._pids = self._pids
        return view

    def everyone(self) -> Iterator["ProcessView"]:
        """Every process on the host."""
        return filter(None, map(self.other, list_pids(self.proc)))

    def other(self, pid: int) -> "ProcessView | None":
        """A new view of the process that has this pid as the daemon sees it."""
        stat = read_stat(self.proc, pid)
        return ProcessView(self.proc, pid, stat, self._booted_at) if stat else None

    def again(self) -> "ProcessView | None":
        """A new view of this process. None once it has ended, even if another has taken its pid."""
        view = self.other(self.pid)
        if view is None or view.stat.start != self.stat.start or view.stat.zombie:
            return None
        return view

    def ancestors(self) -> Iterator["ProcessView"]:
        """Its parent, then that one's parent, and so on."""
        seen = {self.pid}
        view = self.other(self.stat.ppid)
        while view and view.pid not in seen:
            yield view
            seen.add(view.pid)
            view = view.other(view.stat.ppid)

    def children(self) -> list["ProcessView"]:
        """It reads a file for each thread, or every process's on a kernel without those files."""
        files = glob.glob(f"{glob.escape(self.folder)}/task/*/children")
        pids = [int(word) for file in files for word in read_once(file).split()] if files else list_pids(self.proc)
        return [view for view in map(self.other, pids) if view and view.stat.ppid == self.pid]

    # What it runs

    @property
    def name(self) -> str:
        return self.stat.name

    @cached_property
    def cmdline(self) -> tuple[str, ...]:
        """It can hold a prompt or a secret, so no part of it may go into a fact."""
        data = read_once(f"{self.folder}/cmdline", _MAX_CMDLINE).rstrip(b"\0")
        return tuple(map(os.fsdecode, data.split(b"\0"))) if data else ()

    @cached_property
    def cwd(self) -> str:
        return read_link(f"{self.folder}/cwd").removesuffix(" (deleted)")

    @cached_property
    def open_files(self) -> tuple[str, ...]:
        """The paths that it holds open and that still exist."""
        links = descriptor_links(self.proc, self.pid).values()
        return tuple(link for link in links if link.startswith("/") and not link.endswith(" (deleted)"))

    def position_in(self, ending: str) -> int | None:
        """Where its descriptor stands in the open file whose path ends so."""
        for number, link in descriptor_links(self.proc, self.pid).items():
            if link.endswith(ending):
                words = read_once(f"{self.folder}/fdinfo/{number}", 64).split()
                return int(words[1]) if len(words) > 1 else None
        return None

    @cached_property
    def at_terminal(self) -> bool | None:
        """Whether descriptors 0 and 1 are both a terminal. None if we cannot see them."""
        links = [self.descriptor(0), self.descriptor(1)]
        if not any(links):
            return None
        return all(_TERMINAL.fullmatch(link) for link in links)

    @cached_property
    def has_terminal(self) -> bool:
        """Whether it has a controlling terminal, wherever its descriptors point."""
        fields = read_once(f"{self.folder}/stat", 1024).rpartition(b")")[2].split()
        return len(fields) > _TERMINAL_FIELD and fields[_TERMINAL_FIELD] != b"0"

    def descriptor(self, number: int) -> str:
        """Where an open descriptor points, such as "/dev/pts/3" or "pipe:[1234]"."""
        return read_link(f"{self.folder}/fd/{number}")

    def variable(self, name: str) -> str | None:
        """One variable by name. The environment also holds API keys, so it is never handed out whole."""
        start = self._environ.find(b"\0%s=" % name.encode())
        if start < 0:
            return None
        return os.fsdecode(self._environ[start + len(name) + 2 :].partition(b"\0")[0])

    @cached_property
    def _environ(self) -> bytes:
        return b"\0" + read_once(f"{self.folder}/environ")

    @property
    def booted_at(self) -> float:
        """When the host booted, as wall time."""
        if self._booted_at is None:
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return self._booted_at

    @property
    def started_at(self) -> float:
        """When it began, as wall time."""
        return self.booted_at + self.stat.start / HZ

    @cached_property
    def uid(self) -> int | None:
        match = _UID.search(read_once(f"{self.folder}/status", 4096))
        return int(match[1]) if match else None

    @cached_property
    def home(self) -> str | None:
        """Its HOME. systemd sets none in a unit without `User=`, and programs then use the home in passwd."""
        if home := self.variable("HOME"):
            return home
        # A hidden or exiting process also seems to have no variables, though it may have any HOME.
        if not self.cmdline or not self.cwd or self.uid is None:
            return None
        try:
            return pwd.getpwuid(self.uid).pw_dir
        except KeyError:
            return None

    # Where it runs

    @cached_property
    def namespace(self) -> int | None:
        """The inode of its pid namespace."""
        return namespaces.namespace_of(self.proc, self.pid)

    @property
    def inner_pid(self) -> int:
        """Its pid as it sees it, which is the one that it writes into files."""
        return self._pids[-1]

    @property
    def contained(self) -> bool:
        """Whether it is in a pid namespace below the daemon's."""
        return len(self._pids) > 1

    @cached_property
    def _pids(self) -> list[int]:
        return namespaces.pids_of(self.proc, self.pid)

    @cached_property
    def container(self) -> str:
        """Its container's name, where its cgroup tells. Empty for the container that the daemon itself is in."""
        if not self.contained:
            return ""
        return namespaces.container_name(self._cgroups)

    @cached_property
    def unit(self) -> InUnit | None:
        """The systemd service that it runs in."""
        service = service_in(self._cgroups)
        return InUnit(*service, is_own=self.variable("INVOCATION_ID") is not None) if service else None

    @cached_property
    def _cgroups(self) -> str:
        return os.fsdecode(read_once(f"{self.folder}/cgroup", 8192))

    def outer_pid(self, inner_pid: int) -> int | None:
        """The daemon's pid for a pid that this process names. None if that cannot be resolved."""
        if not self.contained:
            return inner_pid
        return namespaces.outer_pid(self.proc, self.pid, inner_pid)

    def reachable(self, path: str) -> str | None:
        """A path without symbolic links at which the daemon finds what this process calls `path`.

        That is the host's own path wherever the host has the same file. Otherwise it leads through
        /proc/PID/root, and lasts as long as the container. The file need not exist yet.
        None if the process's files are hidden from us.
        """
        path = os.path.join(self.cwd, path) if not path.startswith("/") else path
        if not path.startswith("/") or "\0" in path:
            return None
        root = f"{self.folder}/root"
        if not read_link(root):
            return None if self.contained else fs.realpath(path)
        inside = fs.realpath_inside(root, path)
        existing = paths.existing_part(root, inside)
        missing = os.path.relpath(inside, existing)
        for ours in paths.paths_between(self.folder, existing, f"{self.proc}/self"):
            if paths.is_same_file(ours, root + existing):
                return os.path.normpath(os.path.join(fs.realpath(ours), missing))
        for pid in self._longer_lived():
            if paths.is_same_file(f"{self.proc}/{pid}/root{existing}", root + existing):
                return f"{self.proc}/{pid}/root{inside}"
        return root + inside

    def _longer_lived(self) -> Iterator[int]:
        """Its container's first process, then its ancestors from the oldest.

        A path through one of these outlives this process, and is the same for its neighbours.
        """
        if self.contained and (first := self.outer_pid(1)):
            yield first
        yield from reversed([view.pid for view in self.ancestors()])
