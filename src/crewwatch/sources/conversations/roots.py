"""The folders and single transcripts that one agent's source reads."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from crewwatch.sources.base import Memory
from crewwatch.sources.conversations.dialect import Dialect
from crewwatch.sources.conversations.events import Noted
from crewwatch.sources.conversations.layout import FileLayout
from crewwatch.sources.conversations.storage import HEAD_BYTES
from crewwatch.sources.io.files import homes, read_part, real_paths
from crewwatch.sources.io.links import LinkedFolders
from crewwatch.system import fs

# Most configured roots belong to other frameworks, so only a few are asked again each time.
_RECHECKS = 4


class Roots:
    def __init__(self, dialect: Dialect, layout: FileLayout, memory: Memory) -> None:
        self._dialect = dialect
        self._on_the_way = [f"/{part}" for part in PurePosixPath(dialect.home_folder).parents[:-1]]
        self._layout = layout
        self._memory = memory
        self._patterns: Sequence[str] = ()
        self._discover = False
        self._usual: list[str] = []
        self._learnt: set[str] = set()  # from the environments of processes
        self._given: set[str] = set()
        self._own: set[str] = set()  # given folders that have turned out to be this agent's
        self._undecided: deque[str] = deque()
        self.files: dict[str, str] = {}  # single transcripts, and the root that each counts under
        self.folders: set[str] = set()

    def configure(self, patterns: Sequence[str], *, discover: bool) -> None:
        self._patterns = patterns
        self._discover = discover
        self._usual = []
        self._learnt = set()
        if discover:
            self._usual = [f"{home}/{self._dialect.home_folder}" for home in homes()]
            self._usual += map(os.path.abspath, self._dialect.moved_roots(os.getenv))
            self._learnt = set(self._memory.roots(self._dialect.name))

    @property
    def is_off(self) -> bool:
        return not self._discover and not self._patterns

    def allows(self, root: str) -> bool:
        """Whether a process that keeps its files here is to be watched."""
        return self._discover or root in self._given or root in self.folders or root in self.files.values()

    def learn(self, root: str) -> None:
        """A process keeps its files here."""
        if root in self._given:
            self._own.add(root)
        elif self._discover and root not in self.folders:
            self._learnt.add(root)
            if not fs.is_through_root(root):
                self._memory.remember(self._dialect.name, root)

    def since(self, root: str) -> float:
        """A container's path is new each time, so it is not stored: it counts as watched as long as the host."""
        if fs.is_through_root(root) and self._usual:
            root = fs.realpath(self._usual[0])
        return self._memory.since(root)

    def oldest_first(self) -> list[str]:
        """The folders, in an order that finding another does not change."""
        return sorted(self.folders, key=lambda root: (self.since(root), root))

    def update(self, in_use: Iterable[str]) -> None:
        in_use = set(in_use)
        self._learnt = {root for root in self._learnt if root in in_use or fs.isdir(root)}
        given = set(real_paths(self._patterns))
        new = given - self._given
        self._given = given
        self._own &= given | set(map(self._usual_folder_in, given))
        self.files = {path: root for path, root in self.files.items() if self._file_of(path) in given}
        again = [self._undecided.popleft() for _ in range(min(_RECHECKS, len(self._undecided)))]
        self._undecided += [path for path in (*again, *sorted(new)) if path in given and not self._decide(path)]
        self.folders = {*real_paths(self._usual), *self._learnt, *map(fs.realpath, self._own)}

    def _file_of(self, path: str) -> str:
        return self._dialect.storage(path).file_of(path)

    def _usual_folder_in(self, path: str) -> str:
        """The agent's folder below a home, or below a folder on the way there: `~/.pi` holds `~/.pi/agent`."""
        home = next((path.removesuffix(part) for part in self._on_the_way if path.endswith(part)), path)
        return f"{home}/{self._dialect.home_folder}"

    def _decide(self, path: str) -> bool:
        if fs.isfile(path):
            root = self._layout.root_of(path)
            if root or (path.endswith(".jsonl") and _speaks(self._dialect, path)):
                for file in (path, *self._dialect.storage(path).companions(path)):
                    self.files[file] = root or os.path.dirname(path)
            return path in self.files
        usual = self._usual_folder_in(path)
        links = LinkedFolders(self._layout)
        if path.endswith(f"/{self._dialect.home_folder}"):
            self._own.add(path)
        elif next(links.walk([fs.realpath(usual)], {}), None) or links.problems:
            self._own.add(usual)
        elif next(links.walk([path], {}), None):
            self._own.add(path)
        else:
            return False
        return True


def _speaks(dialect: Dialect, path: str) -> bool:
    """Whether a file that lies outside any agent's folder is a transcript in this dialect."""
    parser = dialect.parser()
    with contextlib.suppress(OSError):
        lines = read_part(path, 0, HEAD_BYTES).splitlines()[:50]
        return any(not isinstance(event, Noted) for line in lines for event in parser.parse(line) or ())
    return False
