"""Where rummy's databases lie, and the files that a benchmark puts beside them."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from crewwatch.sources.io.files import read_part, read_whole
from crewwatch.sources.io.loose import parsed
from crewwatch.sources.io.sweep import Inside, walk
from crewwatch.system import fs

_DEPTH = 5
# These folders are large, and never hold a benchmark's results.
_PASSED_OVER = frozenset({"node_modules", "__pycache__", "venv", "site-packages", "target"})
_DATABASE = re.compile(r"rummy.*\.db", re.DOTALL)
_SUMMARY = re.compile(rb"__RUMMY_RUN_SUMMARY__\s+(\{.*\})\s*$", re.MULTILINE)
_TRACE_TAIL = 2**20
# Behind a link that is not followed, so many folders are searched for a database, so often.
_FOLDERS_SEARCHED = 200
_SEARCH_EVERY = 600.0


def inside(folder: str, depth: int, entries: list[fs.Entry]) -> Inside:
    """The databases in a folder, and the folders to look in next.

    A benchmark task gives the path where its database belongs, even if it has none.
    """
    folders = [entry.name for entry in entries if entry.is_folder]
    depends_on = [f"{folder}/{name}" for name in ("agent", "verifier") if name in folders]
    if databases := _task_databases(folder, folders):
        if len(databases) > 1:
            depends_on += (database + suffix for database in databases for suffix in ("", "-wal"))
        return Inside(files=[_main_database(databases)], depends_on=depends_on)
    files = [
        f"{folder}/{entry.name}"
        for entry in entries
        if entry.name.endswith(".db") and not entry.is_folder and (depth == 0 or is_named(entry.name))
    ]
    # Other frameworks keep thousands of runs in such a folder.
    holds_other_runs = "state" in folders and fs.isdir(f"{folder}/state/runs")
    if depth >= _DEPTH or holds_other_runs:
        return Inside(files=files, depends_on=depends_on)
    below = [name for name in folders if _may_hold_results(name)]
    return Inside([f"{folder}/{name}" for name in below], files, depends_on)


def _may_hold_results(name: str) -> bool:
    return name == ".rummy" or not (name.startswith(".") or name in _PASSED_OVER)


class DatabaseLayout:
    """For following links. A root may be a whole project, where most links have nothing to do with rummy."""

    depth = main_depth = _DEPTH

    def __init__(self) -> None:
        self._searched: dict[str, tuple[float, bool]] = {}  # by link: when, and whether a database was found

    def inside(self, folder: str, names: Sequence[str], entries: list[fs.Entry]) -> tuple[Inside, list[str]]:
        links = [entry.name for entry in entries if entry.is_link and self.patterns_below([*names, entry.name])]
        # A link to a folder above would bring in all of the root's neighbours.
        links = [
            name for name in links if not f"{folder}/".startswith(fs.realpath(f"{folder}/{name}").rstrip("/") + "/")
        ]
        return inside(folder, len(names), entries), links

    def patterns_below(self, names: Sequence[str]) -> list[list[str]]:
        return [["*"]] if len(names) <= _DEPTH and all(map(_may_hold_results, names)) else []

    def may_hide_files(self, link: str, names: Sequence[str], *, is_missing: bool) -> bool:
        if is_missing:
            return False
        now = time.monotonic()
        if link not in self._searched or now - self._searched[link][0] >= _SEARCH_EVERY:
            self._searched[link] = (now, _holds_a_database(fs.realpath(link), len(names)))
        return self._searched[link][1]


def _holds_a_database(top: str, depth_of_top: int) -> bool:
    searched = count()

    def inside_some(folder: str, depth: int, entries: list[fs.Entry]) -> Inside:
        return inside(folder, depth_of_top + depth, entries) if next(searched) < _FOLDERS_SEARCHED else Inside()

    return next(walk(top, inside_some, {}), None) is not None


def linked_databases(root: str) -> Iterator[str]:
    """The databases under a folder that a person has named, where links to other folders are followed."""
    seen: set[str] = set()

    def inside_with_links(folder: str, depth: int, entries: list[fs.Entry]) -> Inside:
        if (real := fs.realpath(folder)) in seen:
            return Inside()
        seen.add(real)
        followed = [replace(entry, is_folder=fs.isdir(f"{folder}/{entry.name}")) for entry in entries]
        return inside(folder, depth, followed)

    return walk(root, inside_with_links, {})


def is_named(path: str) -> bool:
    """Whether a file's name says that it is rummy's."""
    return _DATABASE.fullmatch(os.path.basename(path)) is not None


def _task_databases(folder: str, folders: list[str]) -> list[str]:
    """Empty if the folder is not a benchmark task's."""
    usual = [f"{folder}/agent/rummy.db"]
    if "agent" in folders:
        try:
            names = sorted(filter(is_named, fs.listdir(f"{folder}/agent")))
        except OSError:
            return usual
        if names:
            return [f"{folder}/agent/{name}" for name in names]
    elif "verifier" not in folders:
        return []
    traces = (f"{folder}/verifier/reward.txt", f"{folder}/agent/rummy.txt")
    return usual if any(map(fs.exists, traces)) else []


def _main_database(databases: list[str]) -> str:
    """`rummy.db` if it has content, else the largest. A young database has all its content in its WAL."""
    sizes = {path: _size(path) + _size(f"{path}-wal") for path in databases}
    with_content = (path for path in databases if path.endswith("/rummy.db") and sizes[path])
    return next(with_content, max(sizes, key=sizes.__getitem__))


def _size(path: str) -> int:
    try:
        return fs.stat(path).st_size
    except OSError:
        return 0


def task_folder(database: str) -> str | None:
    folder = os.path.dirname(database)
    return os.path.dirname(folder) if os.path.basename(folder) == "agent" else None


def task_name(database: str) -> str:
    folder = task_folder(database)
    if folder is None:
        return os.path.basename(database).removesuffix(".db")
    return re.sub(r"(?<=.)__[A-Za-z0-9]+$", "", os.path.basename(folder).removesuffix(".digest"))


def task_names(database: str) -> list[str]:
    """A benchmark's runs are known by their task, which names their folder, with or without a trial's suffix."""
    folder = task_folder(database)
    if folder is None:
        return []
    name = os.path.basename(folder)
    return [name, *(name[: match.start()] for match in re.finditer(r"(?=__\w+$)", name))]


def reward_file(database: str) -> str | None:
    folder = task_folder(database)
    return f"{folder}/verifier/reward.txt" if folder else None


def reward(database: str) -> int | None:
    """The verifier's verdict, 0 or 1."""
    try:
        path = reward_file(database)
        text = read_whole(path, 1024).decode("utf-8-sig", "replace").strip() if path else ""
    except OSError:
        return None
    return int(text) if text in {"0", "1"} else None


def judged_run(database: str, aliases: Sequence[str]) -> str:
    """The alias of the run that the verdict is about: the one that the summary names, or else the last."""
    named = summary(database).get("run") if len(aliases) > 1 else None
    return next((alias for alias in aliases if alias == named), aliases[-1])


def summary(database: str) -> dict[str, Any]:
    """The line that a command-line run prints as it ends."""
    if task_folder(database) is None:
        return {}
    try:
        match = _SUMMARY.search(read_part(f"{os.path.dirname(database)}/rummy.txt", -_TRACE_TAIL, _TRACE_TAIL))
    except OSError:
        return {}
    return parsed(match[1]) if match else {}
