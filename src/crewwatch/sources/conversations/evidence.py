"""What a conversation's transcript shows, for `crewwatch show`. Each dialect says what its rows hold."""

import contextlib
import os
import shlex
from typing import TYPE_CHECKING

from crewwatch.core.evidence import Command
from crewwatch.core.model.facts import RunKey
from crewwatch.core.text import session_argument
from crewwatch.core.units import epoch
from crewwatch.procs.view import ProcessView
from crewwatch.sources.base import EvidenceRequest, Excerpts
from crewwatch.sources.conversations.dialect import MAIN, Dialect
from crewwatch.sources.conversations.layout import FileLayout
from crewwatch.sources.io.files import why
from crewwatch.sources.io.quotes import Prompted, Story, first_prompt, rows_in

if TYPE_CHECKING:
    from crewwatch.sources.conversations.source import Conversations

_MOST_SUBAGENTS = 200


def read_evidence(source: "Conversations", request: EvidenceRequest) -> Excerpts:
    dialect = source.dialect
    key = request.run.key
    paths = source.transcripts(key, request.task or MAIN) or source.transcripts(key, MAIN)
    found = Excerpts(files=[dialect.storage(path).file_of(path) for path in paths])
    if paths:
        try:
            _read(dialect, paths, request.turn_at, found)
        except OSError as error:
            found.unreadable[found.files[-1]] = why(error)
    else:
        found.unreadable = source.problems_hiding(key)
    found.changed = _changed_files(source, request)
    main_paths = source.transcripts(key, MAIN)
    found.pid = request.workers.get(MAIN) or _holder(dialect, request, main_paths)
    if found.pid:
        found.commands.append(Command(_stopping(dialect, request, found.pid), f"kill {found.pid}"))
    if main_paths:
        found.commands.append(
            Command(
                "Then resume it" if found.pid else "Resume it",
                _resume(dialect, request, source.agents_path(main_paths[-1])),
            )
        )
    return found


def _read(dialect: Dialect, paths: list[str], turn_at: float | None, found: Excerpts) -> None:
    story = _story(dialect, paths[-1], turn_at)
    found.goal = story.prompt or first_prompt(dialect.storage(paths[0]).first_records(paths[0]), dialect.quote)
    found.error = story.error
    found.answer = story.answer
    found.calls = story.calls


def _story(dialect: Dialect, path: str, turn_at: float | None) -> Story:
    """The turn that an alert was raised in is the one to show, even if others have followed."""
    story = Story()
    for row in rows_in(dialect.storage(path).last_records(path)):
        at = epoch(row.get("timestamp"))
        quotes = list(dialect.quote(row))
        is_later = turn_at is not None and at is not None and at > turn_at
        if is_later and any(isinstance(quote, Prompted) for quote in quotes):
            break
        for quote in quotes:
            story.add(quote, at)
    return story


def _changed_files(source: "Conversations", request: EvidenceRequest) -> list[str]:
    """By the agent and its latest subagents. Those in its folder are named from there."""
    run = request.run
    inside = f"{run.info.folder}/" if run.info.folder else ""
    changed: list[str] = []
    for task in dict.fromkeys([MAIN, *list(run.tasks)[-_MOST_SUBAGENTS:]]):
        for path in source.transcripts(run.key, task):
            with contextlib.suppress(OSError):
                changed += _story(source.dialect, path, request.turn_at).changed
    return list(dict.fromkeys(path.removeprefix(inside) for path in changed))


def _holder(dialect: Dialect, request: EvidenceRequest, paths: list[str]) -> int | None:
    """For when no daemon has bound the conversation: the process that says that it has it."""
    key = request.run.key
    for process in request.processes:
        if dialect.launch(process) and _holds(dialect, process, key, paths):
            return process.pid
    return None


def _holds(dialect: Dialect, process: ProcessView, key: RunKey, paths: list[str]) -> bool:
    return any(
        held.run == key.run or (held.transcript and process.reachable(held.transcript) in paths)
        for held in dialect.held(process, key.root) or ()
    )


def _stopping(dialect: Dialect, request: EvidenceRequest, pid: int) -> str:
    """One process may serve many conversations, and each subagent counts as one."""
    run = request.run
    for process in request.processes:
        if process.pid == pid and len(dialect.held(process, run.key.root) or ()) > max(1, len(run.tasks)):
            return "Stop its process, which has other conversations too"
    return "Stop its process"


def _resume(dialect: Dialect, request: EvidenceRequest, transcript: str) -> str:
    run = request.run
    command = dialect.resume.format(run=session_argument(run.key.run))
    is_usual = run.key.root.endswith(f"/{dialect.home_folder}")
    if (
        not is_usual
        and dialect.root_variables
        and FileLayout(dialect).root_of(dialect.storage(transcript).file_of(transcript))
    ):
        folder = run.key.root.removesuffix(dialect.below_variables)
        command = f"{dialect.root_variables[0]}={shlex.quote(folder)} {command}"
    if os.path.isabs(run.info.folder):
        command = f"cd {shlex.quote(run.info.folder)} && {command}"
    return command
