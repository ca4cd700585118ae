"""The digest of a sweep, a task folder or one database."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey
from crewwatch.sources.base import Listed
from crewwatch.sources.digest import Digest, DigestedRun, DigestRequest, Json, RunPages
from crewwatch.sources.io import sqlite
from crewwatch.sources.io.sqlite import EmptyError, UnreadableError
from crewwatch.sources.rummy import layout, markers, tables
from crewwatch.sources.rummy.summary import Given, digest
from crewwatch.sources.rummy.tables import RunRow
from crewwatch.system import fs

_TOKEN_KINDS = ("prompt", "completion", "cached")
_COLUMNS = (
    *("task", "reward", "status", "turns"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "cost", "wall_seconds", "markers"),
)


class _IndexItem(NamedTuple):
    """One row of the index: a run, or a task whose database cannot be read."""

    database: str
    task: str
    parts: list[str]  # of its output folder
    run: RunRow | None
    among: Sequence[RunRow] = ()
    problem: UnreadableError | None = None

    @property
    def name(self) -> str:
        return f"{self.task}/{self.run.alias}" if self.run and len(self.among) > 1 else self.task


def read_digest(request: DigestRequest) -> Digest | None:
    path = request.path
    items = _items(path)
    if not items:
        return None
    if fs.isfile(path) and items[0].problem:
        raise UsageError(f"{path} cannot be read: {items[0].problem}.")
    if request.wanted:
        items = [_select(request, items)]
    return Digest(_COLUMNS, _digested_runs(request, items), sorted_by="task")


def _digested_runs(request: DigestRequest, items: list[_IndexItem]) -> Iterator[DigestedRun]:
    limits = {name: rule.limits for name, rule in request.policy.rules(request.path).all.items()}
    noted: set[str] = set()
    for item in request.progress(items):
        try:
            pages = _pages(item, limits)
        except UnreadableError as error:
            marker = markers.of_unreadable(error)
            row = {"task": item.name, "reward": layout.reward(item.database), "turns": 0, "markers": marker}
            yield DigestedRun(row, unreadable=(item.database, str(error)))
            continue
        if "note" in pages.data and item.database not in noted:
            noted.add(item.database)
            request.warn(f"{item.database}: {pages.data['note']}")
        yield DigestedRun(_row(pages.data), pages.data["errors"], pages=pages, folder=item.parts)


def _row(data: Json) -> Json:
    row = {column: data[column] for column in ("task", "reward", "status", "turns", "cost")}
    row |= {f"{kind}_tokens": data["tokens"].get(kind) for kind in _TOKEN_KINDS}
    if data["cost"]:
        row["cost"] = f"{data['cost']:.10f}".rstrip("0").rstrip(".")
    return row | {"wall_seconds": data["wallSeconds"], "markers": ";".join(data["markers"])}


def _items(path: str) -> list[_IndexItem]:
    databases = [path] if fs.isfile(path) else list(layout.linked_databases(path))
    names = Counter(map(layout.task_name, databases))
    items = []
    for found in databases:
        home = layout.task_folder(found) or found.removesuffix(".db")
        alone = len(databases) == 1 and not (layout.task_folder(found) and home.startswith(f"{path}/"))
        parts = [] if alone else os.path.relpath(home, path).split("/")
        task = layout.task_name(found)
        if names[task] > 1:  # repeated trials of a task share its name
            task = os.path.relpath(home, path)
        database = fs.realpath(found)
        try:
            rows = sqlite.read(database, tables.runs)
        except UnreadableError as error:
            if found == path or layout.is_named(found):
                items.append(_IndexItem(database, task, parts, None, problem=error))
            continue
        for row in rows:
            own_parts = [*parts, row.alias] if len(rows) > 1 else parts
            items.append(_IndexItem(database, task, own_parts, row, rows))
        if not rows and layout.task_folder(found):
            items.append(_IndexItem(database, task, parts, None, problem=EmptyError("it holds no run")))
    return items


def _select(request: DigestRequest, items: list[_IndexItem]) -> _IndexItem:
    exact = [item for item in items if item.run and item.run.alias == request.wanted]
    if len(exact) == 1:
        return exact[0]
    by_listing = {}
    for number, item in enumerate(items):
        created_at = item.run.created_at if item.run else None
        key = RunKey("rummy", item.database, str(number))
        by_listing[Listed(key, item.name, created_at or 0.0)] = item
    return by_listing[request.choose(list(by_listing))]


def _pages(item: _IndexItem, limits: dict[str, Any]) -> RunPages:
    if item.run is None:
        raise item.problem or UnreadableError
    several = len(item.among) > 1
    summary = {} if several else layout.summary(item.database)
    judged = layout.judged_run(item.database, [row.alias for row in item.among])
    reward = layout.reward(item.database) if judged == item.run.alias else None
    given = Given(item.task, item.run.alias if several else None, reward, summary, limits)
    return sqlite.read(item.database, partial(digest, run=item.run, given=given))
