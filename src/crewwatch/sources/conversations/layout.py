"""Which folders and files below a root are an agent's."""

import glob
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase, translate
from functools import cache

from crewwatch.sources.conversations.dialect import Dialect
from crewwatch.sources.io.sweep import Inside
from crewwatch.system import fs


class FileLayout:
    """A dialect's patterns, as the sweeper wants them."""

    def __init__(self, dialect: Dialect) -> None:
        patterns = [*dialect.patterns, *filter(None, [dialect.state_pattern])]
        self._owns = dialect.owns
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
        is_wanted_file = _matcher(*(each[0] for each in patterns if len(each) == 1))
        is_wanted_folder = _matcher(*(each[0] for each in patterns if len(each) > 1))
        folders = []
        files = []
        links = []
        for entry in entries:
            path = f"{folder}/{entry.name}"
            if entry.is_folder:
                if is_wanted_folder(entry.name):
                    folders.append(path)
            elif is_wanted_file(entry.name) and self._owns(path):
                files.append(path)
            elif entry.is_link and is_wanted_folder(entry.name):
                links.append(entry.name)
        return Inside(folders, files), links

    def may_hide_files(self, link: str, names: Sequence[str], *, is_missing: bool) -> bool:
        if is_missing:
            # A whole history may be on a disk that is not mounted. Deeper links outlive projects that were deleted.
            return len(names) == 1 and fs.lexists(link)
        # People link other folders that lie among the transcripts too, such as a team's notes.
        wanted = [pattern[0] for pattern in self.patterns_below(names)]
        return any(glob.has_magic(name) or fs.lexists(f"{fs.realpath(link)}/{name}") for name in wanted)

    def root_of(self, path: str) -> str | None:
        """The root under which this would be one of the agent's files."""
        names = path.split("/")
        for pattern in self._patterns:
            if len(names) > len(pattern) and _matches(pattern, names[-len(pattern) :]) and self._owns(path):
                return "/".join(names[: -len(pattern)]) or "/"
        return None


@cache
def _matcher(*patterns: str) -> Callable[[str], object]:
    """It tells whether a name fits any of them."""
    return re.compile("|".join(map(translate, patterns))).match if patterns else lambda _: False


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    return all(map(fnmatchcase, names, pattern))
