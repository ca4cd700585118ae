"""A look at some processes and their descendants, for a person to read."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from crewwatch.core.evidence import QuotedProcess
from crewwatch.core.model.constants import LEADER
from crewwatch.core.text import flat
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stat import list_pids, read_stat
from crewwatch.procs.view import ProcessView

# CPU use is the difference between two looks this many seconds apart.
_BETWEEN_LOOKS = 0.25
_COMMAND_CHARS = 300


class _Member(NamedTuple):
    view: ProcessView
    depth: int
    owner: str


def everyone(kernel: Kernel) -> dict[int, ProcessView]:
    """The host's live processes, by pid."""
    stats = ((pid, read_stat(kernel.proc, pid)) for pid in list_pids(kernel.proc))
    return {pid: ProcessView(kernel.proc, pid, stat) for pid, stat in stats if stat and not stat.zombie}


def family(views: Mapping[int, ProcessView], owners: Mapping[int, str]) -> list[QuotedProcess]:
    """The owned processes and all below them. A leader may serve other runs, so its other children are left out."""
    members = list(_members(views, owners))
    if not members:
        return []
    before = [member.view.again() for member in members]
    began = time.monotonic()
    time.sleep(_BETWEEN_LOOKS)
    found = []
    for member, earlier in zip(members, before, strict=True):
        view = member.view.again()
        if earlier is None or view is None:
            continue
        found.append(
            QuotedProcess(
                pid=view.pid,
                depth=member.depth,
                task=member.owner or None,
                name=view.name,
                command=flat(" ".join(view.cmdline), _COMMAND_CHARS),
                cpu_pct=round(100 * (view.stat.own - earlier.stat.own) / (time.monotonic() - began), 1),
                rss_bytes=view.stat.rss,
            )
        )
    return found


def _members(views: Mapping[int, ProcessView], owners: Mapping[int, str]) -> Iterator[_Member]:
    children: dict[int, list[ProcessView]] = {}
    for view in views.values():
        children.setdefault(view.stat.ppid, []).append(view)
    # A parent began before its children, so it is reached first and takes them with it.
    tops = sorted((views[pid] for pid in owners), key=lambda view: (view.stat.start, view.pid), reverse=True)
    waiting = [_Member(view, 0, owners[view.pid]) for view in tops]
    listed = set()
    while waiting:
        member = waiting.pop()
        if member.view.pid in listed:
            continue
        listed.add(member.view.pid)
        yield member
        below = children.get(member.view.pid, [])
        if member.owner == LEADER:
            below = [child for child in below if child.pid in owners]
        waiting += [_Member(child, member.depth + 1, owners.get(child.pid, member.owner)) for child in reversed(below)]
