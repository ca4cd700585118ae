"""The digest of a sweep, a task folder or one database."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import RunKey
from crewwatch.reports.safe import Folder, file_name
from crewwatch.sources.base import Digested, DigestRequest, Listed
from crewwatch.sources.rummy import connection, digest_pages, layout, tables
from crewwatch.sources.rummy.connection import EmptyError, UnreadableError
from crewwatch.sources.rummy.summary import Given, Json, digest
from crewwatch.sources.rummy.tables import RunRow
from crewwatch.system import fs


class _Item(NamedTuple):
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


def write_digest(request: DigestRequest) -> Digested | None:
    path = request.path
    items = _items(path)
    if not items:
        return None
    if fs.isfile(path) and items[0].problem:
        raise UsageError(f"{path} cannot be read: {items[0].problem}.")
    if request.wanted:
        items = [_select(request, items)]
    limits = {name: rule.limits for name, rule in request.policy.rules(path).all.items()}
    index: list[Json] = []
    errors: list[Json] = []
    unreadable: dict[str, str] = {}
    noted: set[str] = set()
    for item in request.progress(items):
        try:
            data = _digest_run(item, limits, request.out)
            errors += data["errors"]
            if "note" in data and item.database not in noted:
                noted.add(item.database)
                request.warn(f"{item.database}: {data['note']}")
        except UnreadableError as error:
            unreadable[item.database] = str(error)
            data = dict.fromkeys(("status", "tokens", "cost", "wallSeconds"))
            data |= {"task": item.name, "reward": layout.reward(item.database), "turns": 0, "markers": [error.marker]}
        index.append({key: value for key, value in data.items() if key not in {"turnRows", "errors"}})
    digest_pages.write_index(request.out, index)
    return Digested(len(index), errors, unreadable)


def _items(path: str) -> list[_Item]:
    databases = [path] if fs.isfile(path) else list(layout.linked_databases(path))
    names = Counter(map(layout.task_name, databases))
    items = []
    for found in databases:
        home = layout.task_folder(found) or found.removesuffix(".db")
        alone = len(databases) == 1 and not (layout.task_folder(found) and home.startswith(f"{path}/"))
        parts = [] if alone else [file_name(part) for part in os.path.relpath(home, path).split("/")]
        task = layout.task_name(found)
        if names[task] > 1:  # repeated trials of a task share its name
            task = os.path.relpath(home, path)
        database = fs.realpath(found)
        try:
            rows = connection.read(database, tables.runs)
        except UnreadableError as error:
            if found == path or layout.is_named(found):
                items.append(_Item(database, task, parts, None, problem=error))
            continue
        for row in rows:
            own_parts = [*parts, file_name(row.alias)] if len(rows) > 1 else parts
            items.append(_Item(database, task, own_parts, row, rows))
        if not rows and layout.task_folder(found):
            items.append(_Item(database, task, parts, None, problem=EmptyError("it holds no run")))
    return items


def _select(request: DigestRequest, items: list[_Item]) -> _Item:
    exact = [item for item in items if item.run and item.run.alias == request.wanted]
    if len(exact) == 1:
        return exact[0]
    by_listing = {}
    for number, item in enumerate(items):
        created_at = item.run.created_at if item.run else None
        key = RunKey(request.source.name, item.database, str(number))
        by_listing[Listed(key, item.name, created_at or 0.0)] = item
    return by_listing[request.choose(list(by_listing))]


def _digest_run(item: _Item, limits: dict[str, Any], out: Folder) -> Json:
    if item.run is None:
        raise item.problem or UnreadableError
    several = len(item.among) > 1
    summary = {} if several else layout.summary(item.database)
    judged = layout.judged_run(item.database, [row.alias for row in item.among])
    reward = layout.reward(item.database) if judged == item.run.alias else None
    given = Given(item.task, item.run.alias if several else None, reward, summary, limits)
    result = connection.read(item.database, partial(digest, run=item.run, given=given))
    result.data["dir"] = "/".join(item.parts) or "."
    digest_pages.write_run(out, item.parts, result)
    return result.data
