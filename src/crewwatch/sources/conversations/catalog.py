"""Whose each transcript is. An old one is not opened until its conversation matters."""

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from crewwatch.core.model.facts import RunKey
from crewwatch.core.text import label
from crewwatch.sources.conversations.copies import lead_of
from crewwatch.sources.conversations.dialect import MAIN, UUID, Dialect, Owner
from crewwatch.sources.conversations.layout import FileLayout
from crewwatch.sources.conversations.storage import HEAD_BYTES, Stored
from crewwatch.sources.io.files import read_part
from crewwatch.system import fs


class Filed(NamedTuple):
    root: str
    run: str
    task: str
    folder: str
    created_at: float
    written_at: float


class TranscriptCatalog:
    def __init__(self, dialect: Dialect, agents_path: Callable[[str], str] = lambda path: path) -> None:
        """`agents_path` gives what the agent calls a file that is behind a link, or raises OSError to refuse it."""
        self._agents_path = agents_path
        self._dialect = dialect
        self._filed: dict[str, Filed] = {}  # by path
        self._paths: dict[tuple[str, str], set[str]] = defaultdict(set)  # by root and run
        self._mains: dict[str, list[str]] = defaultdict(list)  # main transcripts, by what they share with their copies
        self._subagents: dict[str, str] = {}  # the run of each
        self._old: dict[str, dict[str, float]] = defaultdict(dict)  # by root: files not yet filed, and their times
        self._foreign: set[str] = set()  # the transcripts of other frameworks' workers
        self._headers: dict[str, dict[str, bytes]] = defaultdict(dict)  # by file, then by transcript in it
        self._marks: dict[str, int] = {}  # by file: how far its storage has looked for changes
        self._horizons: dict[str, float] = {}
        self.wanted: deque[tuple[str, str, float]] = deque()  # old files to file after all: root, path and time

    def transcripts_in(self, file: str) -> list[Stored]:
        """Raises OSError."""
        return self._note_headers(file, self._dialect.storage(file).transcripts(file))

    def changed_in(self, file: str, written_at: float) -> list[Stored]:
        """The transcripts that a write to this file may have changed. Raises OSError."""
        changed, mark = self._dialect.storage(file).changed(file, written_at, self._marks.get(file, 0))
        if mark:
            self._marks[file] = mark
        return self._note_headers(file, changed)

    def _note_headers(self, file: str, found: list[Stored]) -> list[Stored]:
        for stored in found:
            if stored.header:
                self._headers[file][stored.path] = stored.header
        return found

    def file(self, root: str, path: str, written_at: float) -> Filed | None:
        """None if it is foreign, or its start is unfinished. Raises OSError if it cannot be read."""
        self._old[root].pop(path, None)
        if path in self._foreign:
            return None
        if known := self._filed.get(path):
            filed = self._filed[path] = known._replace(written_at=max(written_at, known.written_at))
            return filed
        owner = self._owner(path)
        foreign = self._dialect.is_foreign(partial(read_part, path, 0, HEAD_BYTES)) if owner else None
        if foreign:
            self.disown(root, path)
        if owner is None or foreign is not False:
            return None
        run = self._subagents.get(owner.run, owner.run)
        if owner.task == MAIN:
            self._mains[self._dialect.original_of(run)].append(path)
        else:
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
        """For a file or a transcript."""
        self._marks.pop(path, None)
        for transcript in self._headers.pop(path, ()):
            self.forget(root, transcript)
        self._foreign.discard(path)
        self._old[root].pop(path, None)
        if filed := self._filed.pop(path, None):
            self._subagents.pop(filed.task, None)
            if filed.task == MAIN:
                original = self._dialect.original_of(filed.run)
                self._mains[original].remove(path)
                if not self._mains[original]:
                    del self._mains[original]
            self._paths[filed.root, filed.run].discard(path)
            if not self._paths[filed.root, filed.run]:
                del self._paths[filed.root, filed.run]

    def get(self, path: str) -> Filed | None:
        return self._filed.get(path)

    def files_of(self, root: str, run: str) -> dict[str, Filed]:
        """The most recently written last. Those that the agent has copied into a newer layout are left out."""
        found = [(path, self._filed[path]) for path in self._paths.get((root, run), ())]
        files = dict(sorted(found, key=lambda each: each[1].written_at))
        if older := {path for path in files if self._dialect.storage(path).is_older_layout}:
            upgraded = {filed.task for path, filed in files.items() if path not in older}
            return {path: filed for path, filed in files.items() if path not in older or filed.task not in upgraded}
        return files

    def holding_all_of(self, root: str, run: str) -> Iterator[tuple[Filed, bool]]:
        """The other conversations whose transcripts hold all of this one's, and whether each goes further."""
        namesakes = {path: self._filed[path] for path in self._mains.get(self._dialect.original_of(run), ())}
        own = [path for path, filed in namesakes.items() if (filed.root, filed.run) == (root, run)]
        for path in namesakes.keys() - own if own else ():
            leads = [lead_of(path, over=each) for each in own]
            if None not in leads:
                yield namesakes[path], all(leads)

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
        storage = self._dialect.storage(path)
        file = storage.file_of(path)

        def first_record() -> bytes:
            nonlocal unfinished
            record = self._headers.get(file, {}).get(path) or storage.first_record(path)
            unfinished = record is None
            return record or b""

        owner = self._dialect.owner(self._agents_path(file) + path.removeprefix(file), first_record)
        if owner or unfinished:
            return owner
        # Its header is damaged or of a new kind. The rest may be fine, and if not, the reader says so.
        name = os.path.splitext(os.path.basename(path))[0]
        found = UUID.search(name)
        return Owner(found[0] if found else label(name))


def run_at(dialect: Dialect, path: str) -> RunKey | None:
    """The conversation that a transcript in an agent's folder belongs to."""
    given = os.path.abspath(path)
    real = fs.realpath(given)
    layout = FileLayout(dialect)
    # Only the given path shows the root if a folder on the way is a link.
    named = given if layout.root_of(given) and fs.realpath(os.path.dirname(given)) == os.path.dirname(real) else real
    root = layout.root_of(named)
    if root and real.endswith((".jsonl", ".json")) and not fnmatchcase(named, f"{root}/{dialect.state_pattern}"):
        with contextlib.suppress(OSError):
            if filed := TranscriptCatalog(dialect, lambda _: named).file(root, real, 0.0):
                return RunKey(dialect.name, fs.realpath(root), filed.run)
    return None
