"""Folders below a root that are symbolic links, as when people move or share their history.

No file is ever opened through a link. The link's target is checked, and then swept by its real path like a root.
A folder that several roots lead to is read once, under one of them.
"""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from crewwatch.sources.io import sweep
from crewwatch.sources.io.files import RefusedError, own_folder, why
from crewwatch.system import fs


class Location(NamedTuple):
    """Where the agent believes a folder to be."""

    root: str
    names: tuple[str, ...] = ()  # below the root
    is_linked: bool = False

    def below(self, names: Sequence[str]) -> "Location":
        return self._replace(names=(*self.names, *names))


class FolderLayout(Protocol):
    """What a source keeps below a root. `names` lead from the root to a folder, as the agent sees it."""

    depth: int  # of the deepest folder
    main_depth: int  # of the folders in which work begins

    def inside(self, folder: str, names: Sequence[str], entries: list[fs.Entry]) -> tuple[sweep.Inside, list[str]]:
        """What matters in a folder, and the names of the links that stand where a folder would matter."""

    def patterns_below(self, names: Sequence[str]) -> list[list[str]]:
        """What is looked for in a folder. Empty if no sweep reaches it."""

    def may_hide_files(self, link: str, names: Sequence[str], *, is_missing: bool) -> bool:
        """Whether a link that cannot be followed is worth an alert. `is_missing` if it leads to no folder."""


class LinkedFolders:
    def __init__(self, layout: FolderLayout) -> None:
        self._layout = layout
        # By folder: the top that it was reached from, and its links' paths below that top.
        self._links: dict[str, tuple[str, list[list[str]]]] = {}
        self.tops: dict[str, Location] = {}  # the folders to sweep: the roots, and the targets of links
        self.shared: dict[str, set[str]] = {}  # by root: the other roots under which some of its files are read
        self.problems: dict[str, str] = {}  # the links that are not followed, and why
        self.changed = False  # whether links have come or gone since `follow`

    def inside(self, folder: str, depth: int, entries: list[fs.Entry]) -> sweep.Inside:
        """What the sweeper asks of each folder. Links are only noted here."""
        top, *names = folder.rsplit("/", depth)
        location = self.tops[top].below(names)
        _check_owner(folder, location)
        inside, links = self._layout.inside(folder, location.names, entries)
        noted = (top, [[*names, link] for link in links]) if links else None
        if noted != self._links.get(folder):
            self.changed = True
            if noted:
                self._links[folder] = noted
            else:
                del self._links[folder]
        return inside

    def is_main(self, folder: str, depth: int) -> bool:
        """Whether a conversation may begin or be resumed in this folder, or in a new one below it."""
        top = folder.rsplit("/", depth)[0]
        return len(self.tops[top].names) + depth <= self._layout.main_depth

    def follow(self, roots: Sequence[str]) -> None:
        """Check each link again. A folder goes to the root that really holds it, or else to the first with a link."""
        before = self.tops
        self.changed = False
        self.tops = {root: Location(root) for root in roots}
        self.shared = {}
        self.problems = {}
        self._links = {folder: noted for folder, noted in self._links.items() if noted[0] in before}
        by_top: dict[str, list[list[str]]] = {}
        for top, links in self._links.values():
            by_top.setdefault(top, []).extend(links)
        # Links near a root come first, since a deeper one may lead into their targets.
        for depth in range(1, self._layout.depth + 1):
            for top, location in list(self.tops.items()):
                for names in sorted(by_top.get(top, ())):
                    if len(location.names) + len(names) == depth:
                        self._follow("/".join([top, *names]), location.below(names), before)

    def walk(self, roots: Sequence[str], problems: dict[str, str]) -> Iterator[tuple[str, str]]:
        """Each file with its root, for a command that looks once. Adds what cannot be read to `problems`."""
        walked: set[str] = set()
        self.follow(roots)
        while waiting := [top for top in self.tops if top not in walked]:
            walked.update(waiting)
            for top in waiting:
                for path in sweep.walk(top, self.inside, problems):
                    yield self.tops[top].root, path
            self.follow(roots)
        problems |= self.problems

    def agents_path(self, path: str) -> str:
        """What the agent calls a real path."""
        location = self._location_of_file(path)
        return "/".join([location.root, *location.names]) if location else path

    def checked_path(self, path: str) -> str:
        """As `agents_path`, for a file that is about to be read. Raises OSError if it must not be."""
        if location := self._location_of_file(path):
            _check_owner(path, location)
        return self.agents_path(path)

    def _location_of_file(self, path: str) -> Location | None:
        """None unless it is behind a link."""
        if not self._links:
            return None
        folder, name = os.path.split(path)
        location = self._locate(folder)
        return location.below([name]) if location and location.is_linked else None

    def _locate(self, folder: str) -> Location | None:
        """None if no sweep reaches this folder."""
        names = folder.split("/")
        for length in range(len(names), 1, -1):
            top = self.tops.get("/".join(names[:length]))
            if top and self._layout.patterns_below((location := top.below(names[length:])).names):
                return location
        return None

    def _follow(self, link: str, location: Location, before: dict[str, Location]) -> None:
        try:
            target = own_folder(link, location.root)
        except fs.StuckError as error:
            # What a hung mount holds is remembered until it answers.
            target = fs.realpath(link)
            if target not in before:
                self.problems[target] = why(error)
                return
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if self._layout.may_hide_files(link, location.names, is_missing=is_missing):
                self.problems[link] = "the link's target is missing" if is_missing else why(error)
            return
        known = self._locate(target)
        if known is None:
            self.tops[target] = location._replace(is_linked=True)
        elif self._layout.patterns_below(known.names) != self._layout.patterns_below(location.names):
            self.problems[link] = "it is a link to a folder that is watched for other files"
        elif known.root != location.root:
            self.shared.setdefault(location.root, set()).add(known.root)


def _check_owner(path: str, location: Location) -> None:
    """A user's own folder may hold another's files, and a link must not bring those in."""
    if location.is_linked and fs.lstat(path).st_uid != fs.lstat(location.root).st_uid:
        raise RefusedError("it is behind a link, and belongs to another user")
