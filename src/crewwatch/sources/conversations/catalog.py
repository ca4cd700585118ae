"""Which files are transcripts, and whose. An old file is not opened until its conversation matters."""

import contextlib
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from crewwatch.core.model.facts import RunKey
from crewwatch.core.text import label
from crewwatch.sources.conversations.dialect import MAIN, Dialect, Owner
from crewwatch.sources.conversations.events import Noted
from crewwatch.sources.io.files import read_part
from crewwatch.sources.io.sweep import Inside
from crewwatch.system import fs

_MAX_FIRST_LINE = 2**19
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Layout:
    """A dialect's patterns, as the sweeper wants them."""

    def __init__(self, dialect: Dialect) -> None:
        patterns = [*dialect.patterns, *filter(None, [dialect.state_pattern])]
        self._patterns = [pattern.split("/") for pattern in patterns]
        self.depth = max(map(len, self._patterns)) - 1  # of the deepest folder
        self.main_depth = len(self._patterns[0]) - 1  # of the folders in which conversations begin

    def patterns_below(self, names: Sequence[str]) -> list[list[str]]:
        """What is left of each pattern that leads through the folder with these names below a root."""
        depth = len(names)
        return [each[depth:] for each in self._patterns if len(each) > depth and _matches(each[:depth], names)]

    def inside(self, folder: str, names: Sequence[str], entries: list[fs.Entry]) -> tuple[Inside, list[str]]:
        """What matters in a folder, and the names of the links that stand where a folder would matter."""
        patterns = self.patterns_below(names)
        folders = []
        files = []
        links = []
        for entry in entries:
            lengths = {len(each) for each in patterns if fnmatchcase(entry.name, each[0])}
            if entry.is_folder:
                if lengths - {1}:
                    folders.append(f"{folder}/{entry.name}")
            elif 1 in lengths:
                files.append(f"{folder}/{entry.name}")
            elif entry.is_link and lengths:
                links.append(entry.name)
        return Inside(folders, files), links

    def root_of(self, path: str) -> str | None:
        """The root under which this would be one of the agent's files."""
        names = path.split("/")
        for pattern in self._patterns:
            if len(names) > len(pattern) and _matches(pattern, names[-len(pattern) :]):
                return "/".join(names[: -len(pattern)]) or "/"
        return None


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    return all(map(fnmatchcase, names, pattern))


class Filed(NamedTuple):
    root: str
    run: str
    task: str
    folder: str
    created_at: float
    written_at: float


class Catalog:
    def __init__(self, dialect: Dialect, agents_path: Callable[[str], str] = lambda path: path) -> None:
        """`agents_path` gives what the agent calls a file that is behind a link, or raises OSError to refuse it."""
        self._agents_path = agents_path
        self._dialect = dialect
        self._filed: dict[str, Filed] = {}  # by path
        self._paths: dict[tuple[str, str], set[str]] = defaultdict(set)  # by root and run
        self._subagents: dict[str, str] = {}  # the run of each
        self._old: dict[str, dict[str, float]] = defaultdict(dict)  # by root: files not yet filed, and their times
        self._foreign: set[str] = set()  # the transcripts of other frameworks' workers
        self._horizons: dict[str, float] = {}
        self.wanted: deque[tuple[str, str, float]] = deque()  # old files to file after all: root, path and time

    def file(self, root: str, path: str, written_at: float) -> Filed | None:
        """None if it is foreign, or its start is unfinished. Raises OSError if it cannot be read."""
        self._old[root].pop(path, None)
        if path in self._foreign:
            return None
        if known := self._filed.get(path):
            filed = self._filed[path] = known._replace(written_at=max(written_at, known.written_at))
            return filed
        owner = self._owner(path)
        foreign = self._dialect.is_foreign(partial(read_part, path, 0, _MAX_FIRST_LINE)) if owner else None
        if foreign:
            self.disown(root, path)
        if owner is None or foreign is not False:
            return None
        run = self._subagents.get(owner.run, owner.run)
        if owner.task != MAIN:
            self._subagents[owner.task] = run
        filed = self._filed[path] = Filed(root, run, owner.task, owner.folder, owner.created_at, written_at)
        self._paths[root, run].add(path)
        return filed

    def set_aside(self, root: str, path: str, written_at: float) -> None:
        """Note a file that was last written before watching began."""
        if path in self._filed or written_at >= self._horizons.get(root, float("inf")):
            self.wanted.append((root, path, written_at))
        else:
            self._old[root][path] = written_at

    def reach_back(self, root: str, at: float) -> None:
        """Want every file written since `at`: it may belong to a live conversation or process."""
        if at >= self._horizons.get(root, float("inf")):
            return
        self._horizons[root] = at
        old = self._old[root]
        for path in sorted(path for path, written_at in old.items() if written_at >= at):
            self.wanted.append((root, path, old.pop(path)))

    def want(self, root: str, run: str) -> None:
        """A live process has this conversation, however long ago it was written."""
        old = self._old[root]
        if (root, run) not in self._paths:
            for path in [path for path in old if run in path]:
                self.wanted.append((root, path, old.pop(path)))

    def disown(self, root: str, path: str) -> None:
        self.forget(root, path)
        self._foreign.add(path)

    def forget(self, root: str, path: str) -> None:
        self._foreign.discard(path)
        self._old[root].pop(path, None)
        if filed := self._filed.pop(path, None):
            self._subagents.pop(filed.task, None)
            self._paths[filed.root, filed.run].discard(path)
            if not self._paths[filed.root, filed.run]:
                del self._paths[filed.root, filed.run]

    def get(self, path: str) -> Filed | None:
        return self._filed.get(path)

    def files_of(self, root: str, run: str) -> dict[str, Filed]:
        """The most recently written last."""
        paths = sorted(self._paths.get((root, run), ()), key=lambda path: self._filed[path].written_at)
        return {path: self._filed[path] for path in paths}

    def runs(self) -> Iterator[tuple[str, str]]:
        return iter(list(self._paths))

    def latest(self, root: str, folder: str, since: float) -> list[str]:
        """The conversations written since then that may be in this working folder, the newest first."""
        files = [each for each in self._filed.values() if each.root == root and each.written_at >= since]
        files.sort(key=lambda each: each.written_at, reverse=True)
        return list(dict.fromkeys(each.run for each in files if each.folder in ("", folder)))

    def run_of_subagent(self, task: str) -> str | None:
        return self._subagents.get(task)

    def exists(self, root: str, run: str) -> bool:
        """Every agent names a transcript after its conversation."""
        return (root, run) in self._paths or any(run in path for path in self._old[root])

    def _owner(self, path: str) -> Owner | None:
        unfinished = False

        def first_line() -> bytes:
            nonlocal unfinished
            line, unfinished = first_line_of(path)
            return line

        owner = self._dialect.owner(self._agents_path(path), first_line)
        if owner or unfinished:
            return owner
        # Its header is damaged or of a new kind. The rest may be fine, and if not, the reader says so.
        name = os.path.basename(path).removesuffix(".jsonl")
        found = _UUID.search(name)
        return Owner(found[0] if found else label(name))


def first_line_of(path: str) -> tuple[bytes, bool]:
    """The first line that is not blank, and whether its end has yet to be written."""
    start = b""
    for size in (2**15, _MAX_FIRST_LINE):
        start = read_part(path, 0, size)
        line, newline, _ = start.lstrip().partition(b"\n")
        if newline or len(start) < size:
            return line, not newline
    return start, False


def run_at(dialect: Dialect, path: str) -> RunKey | None:
    """The conversation that a transcript in an agent's folder belongs to."""
    given = os.path.abspath(path)
    real = fs.realpath(given)
    layout = Layout(dialect)
    # Only the given path shows the root if a folder on the way is a link.
    named = given if layout.root_of(given) and fs.realpath(os.path.dirname(given)) == os.path.dirname(real) else real
    root = layout.root_of(named)
    if root and real.endswith(".jsonl"):
        with contextlib.suppress(OSError):
            if filed := Catalog(dialect, lambda _: named).file(root, real, 0.0):
                return RunKey(dialect.name, fs.realpath(root), filed.run)
    return None


def speaks(dialect: Dialect, path: str) -> bool:
    """Whether a file that lies outside any agent's folder is a transcript in this dialect."""
    parser = dialect.parser()
    with contextlib.suppress(OSError):
        lines = read_part(path, 0, _MAX_FIRST_LINE).splitlines()[:50]
        return any(not isinstance(event, Noted) for line in lines for event in parser.parse(line) or ())
    return False
