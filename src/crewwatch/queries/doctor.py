"""What crewwatch can see on this host."""

import contextlib
import os
import socket
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from crewwatch.config import Settings
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import BlindSpot, Now
from crewwatch.core.units import plural, size
from crewwatch.daemon import control
from crewwatch.history import runs
from crewwatch.sources.base import Check, Listed, Source
from crewwatch.sources.io.files import is_absent
from crewwatch.sources.registry import rootless_sources
from crewwatch.store.reading import stored
from crewwatch.system import fs
from crewwatch.system.inotify import Inotify
from crewwatch.system.users import user_name

_RUNS_TRIED = 10
_FURTHER_READS = 50
_ENOUGH_WATCHES = 8192
_AS_OWNER = "Run files have mode 0600: run crewwatch as their owner, or use `sudo crewwatch install --system`."


def store_checks(folder: Path) -> Iterator[Check]:
    status = control.ask(folder)
    if status:
        yield Check("daemon", "ok", f"running as pid {status.daemon.pid}, with {plural(len(status.runs), 'live run')}")
        for alert in status.alerts:
            if alert.rule == "monitor_blind":
                yield Check("daemon", "fail", alert.summary)
    elif control.is_running(folder):
        yield Check("daemon", "fail", "running, but not answering", "Restart it, and look at its log.")
    else:
        yield Check("daemon", "warn", f"not running on {folder}", "Run `crewwatch watch`, or `crewwatch install`.")
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with stored(folder) as store:
            held = f"{plural(len(store.runs()), 'run')} in {size(store.size())}" if store else "empty so far"
            if store:
                store.verify()
    except (sqlite3.Error, UsageError) as error:
        fix = "The daemon sets a corrupt store aside by itself." if isinstance(error, sqlite3.Error) else ""
        yield Check("store", "fail", f"{folder}: {error}", fix)
        return
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield Check("store", "fail", f"{folder} cannot be written", "Give --state-dir a folder that you own.")
    else:
        yield Check("store", "ok", f"{folder}: {held}; {size(psutil.disk_usage(str(nearest)).free)} free")


def root_checks(settings: Settings, folder: Path) -> Iterator[Check]:
    try:
        with stored(folder) as store:
            sources = runs.sources_of(settings, store, only_given=not settings.watch.discover)
    except (sqlite3.Error, UsageError):
        sources = runs.sources_of(settings, None, only_given=not settings.watch.discover)
    with_runs: list[str] = []
    for source in sources.values():
        by_root: dict[str, list[Listed]] = {}
        for run in source.listing():
            by_root.setdefault(run.key.root, []).append(run)
        with_runs += by_root
        for root, found in by_root.items():
            if not fs.is_stuck(root):
                yield _root_check(source, root, found)
        yield from source.checks()
    for pattern in settings.watch.roots:
        if not runs.roots_under([pattern], with_runs) and not _is_hidden(pattern):
            yield _empty_root(pattern)
    for mount, reason in fs.stuck_mounts().items():
        yield Check("mount", "fail", f"{mount}: {reason}", "Check its server, or unmount it with `umount -l`.")
    if with_runs or settings.watch.roots:
        return
    if settings.watch.discover:
        fix = "Runs are found when they start. To be sure, name the project with --root."
        yield Check("roots", "warn", "no run was found", fix)
    else:
        yield Check("roots", "fail", "no run was found", "Set watch.roots.")


def _empty_root(pattern: str) -> Check:
    if is_absent(pattern):
        return Check(
            "root", "warn", f"{pattern} does not exist yet", "It is watched once it appears. Check its spelling."
        )
    fix = f"A root is one project. For all the projects in a folder, give '{pattern}/*'."
    return Check("root", "warn", f"{pattern} holds no run yet", fix)


def _is_hidden(path: str) -> bool:
    try:
        fs.lstat(fs.realpath(path))
    except OSError as error:
        return isinstance(error, PermissionError | fs.StuckError)
    return False


def _root_check(source: Source, root: str, found: list[Listed]) -> Check:
    """Really read the newest runs, and those whose date could not be read."""
    problems = [run.problem for run in found if run.problem]
    readable = sorted((run for run in found if not run.problem), key=lambda run: -(run.written_at or float("inf")))
    for run in readable[:_RUNS_TRIED]:
        with contextlib.closing(source.open(run.key, None)) as reader:
            facts = reader.read(Now(time.time(), time.time()), 2**16)
            # A large file is read on another thread, so what is wrong with it comes a little later.
            for _ in range(_FURTHER_READS):
                if reader.behind:
                    facts += reader.read(Now(time.time(), time.time()), 2**12)
        problems += [
            f"{run.name}/{fact.where}: {fact.reason}" for fact in facts if isinstance(fact, BlindSpot) and fact.reason
        ]
    if not problems:
        return Check("root", "ok", f"{root}: {plural(len(found), source.name + ' run')}")
    if "permission denied" in problems[0]:
        fix = f"{_AS_OWNER} {source.permission_note}".rstrip()
    else:
        fix = "Fix or remove it; the other runs are still watched."
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return Check("root", "fail", f"{root}: {problems[0]}{more}", fix)


def metrics_checks(settings: Settings, folder: Path) -> Iterator[Check]:
    """Nothing is checked while a daemon runs, because it holds the port."""
    if (address := settings.metrics.listen) and not control.is_running(folder):
        try:
            family, *_ = socket.getaddrinfo(address.host, address.port)[0]
            socket.create_server(address, family=family).close()
        except OSError as error:
            yield Check("metrics", "fail", f"it cannot listen: {error.strerror}", "Choose another metrics.listen.")
        else:
            yield Check("metrics", "ok", f"port {address.port} is free")


def host_checks() -> Iterator[Check]:
    yield _processes()
    inotify = Inotify(quiet=True)
    working = inotify.handle is not None
    inotify.close()
    try:
        watches = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())
    except (OSError, ValueError):
        watches = 0
    slower = "alerts may come a second later"
    if not working:
        yield Check(
            "inotify", "warn", f"no instance is free, so {slower}", "sudo sysctl fs.inotify.max_user_instances=1024"
        )
    elif watches < _ENOUGH_WATCHES:
        fix = "sudo sysctl fs.inotify.max_user_watches=65536"
        yield Check("inotify", "warn", f"only {watches} watches are allowed, so {slower}", fix)
    else:
        yield Check("inotify", "ok", f"{watches:,} watches are allowed")


def _processes() -> Check:
    if not os.access("/proc/self/stat", os.R_OK) or not os.access("/proc/loadavg", os.R_OK):
        return Check("/proc", "fail", "it is missing or restricted", "Mount /proc, and do not set ProcSubset=pid.")
    agents = {name for source in rootless_sources().values() for name in source.process_names}
    hidden: Counter[str] = Counter()
    hidden_names = set()
    for process in psutil.process_iter(["name", "uids"]):
        if process.info["name"] in agents:
            try:
                os.close(os.open(f"/proc/{process.pid}/environ", os.O_RDONLY))
            except PermissionError:
                hidden[user_name(process.info["uids"].real)] += 1
                hidden_names.add(process.info["name"])
            except OSError:
                continue
    if hidden:
        count = plural(hidden.total(), f"{' or '.join(sorted(hidden_names))} process")
        detail = f"the environment and I/O of {count} of {', '.join(hidden)} cannot be read"
        return Check("/proc", "warn", detail, "To watch other users' agents: `sudo crewwatch install --system`.")
    if not os.path.exists("/proc/1/stat"):
        return Check(
            "/proc",
            "warn",
            "other users' processes are hidden",
            "Their leaders would look dead: watch only your own runs.",
        )
    if not os.path.exists("/proc/self/io"):
        return Check(
            "/proc",
            "warn",
            "this kernel counts no I/O, so a slow stream looks like a stall",
            "Raise rules.stalled.model.",
        )
    return Check("/proc", "ok", "processes, their environment and their I/O can be read")
