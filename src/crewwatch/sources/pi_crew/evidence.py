"""What a pi-crew run's files show, for `crewwatch show`."""

import contextlib
import glob
from typing import Any

from msgspec.structs import replace

from crewwatch.core.evidence import Command
from crewwatch.core.model.statuses import RUN_ACTIVE, RunState
from crewwatch.core.patterns import reads_as_error
from crewwatch.core.text import label
from crewwatch.core.units import epoch
from crewwatch.sources.base import EvidenceRequest, Excerpts
from crewwatch.sources.io.files import read_whole, why
from crewwatch.sources.io.loose import items, table
from crewwatch.sources.io.quotes import Answered, Called, Failed, Returned, Story, last_rows, paths_in, text_of
from crewwatch.sources.pi_crew.documents import MAX_DOCUMENT, parse_any
from crewwatch.sources.pi_crew.paths import ID, run_folder
from crewwatch.system import fs

_EDITING_TOOLS = ("write", "edit")
# The files that a run changed are looked for in the logs of this many tasks.
_MOST_TASKS = 50


def read_evidence(request: EvidenceRequest) -> Excerpts:
    folder = run_folder(request.run.key)
    found = Excerpts()
    manifest = table(_document(f"{folder}/manifest.json", found))
    if not manifest and not found.unreadable:
        return found
    found.files.append(folder)
    found.goal = text_of(manifest.get("goal"))
    story = _story(request, found)
    found.calls = story.calls
    found.answer = story.answer
    for task in list(request.run.tasks)[:_MOST_TASKS]:
        edits = story if task == request.task else _story(replace(request, task=task), Excerpts())
        found.changed += [path for path in edits.changed if path not in found.changed]
    found.error = _task_error(_document(f"{folder}/tasks.json", found), request.task) or story.error
    if not found.error and manifest.get("status") in (RunState.FAILED, RunState.BLOCKED):
        found.error = text_of(manifest.get("summary"))
    found.commands = _commands(request)
    return found


def _document(path: str, found: Excerpts) -> Any:
    try:
        return parse_any(read_whole(path, MAX_DOCUMENT))
    except FileNotFoundError:
        return None
    except OSError as error:
        found.unreadable[path] = why(error)
        return None


def _task_error(document: Any, task: str) -> str:
    for entry in map(table, items(table(document).get("tasks", document))):
        if entry.get("id") == task:
            return text_of(entry.get("error"))
    return ""


def _story(request: EvidenceRequest, found: Excerpts) -> Story:
    story = Story()
    path = _log_of(request)
    if path is None:
        return story
    found.files.append(path)
    try:
        for row in last_rows(path):
            # An agent log wraps the records that a transcript holds bare.
            _add(story, table(row.get("event")) or row, epoch(row.get("time")))
    except OSError as error:
        found.unreadable[path] = why(error)
    return story


def _log_of(request: EvidenceRequest) -> str | None:
    """The task's agent log, or else its latest transcript."""
    key = request.run.key
    task = request.task
    if not ID.fullmatch(task):
        return None
    path = f"{run_folder(key)}/agents/{task}/events.jsonl"
    if fs.lexists(path):
        return path
    stem = glob.escape(f"{key.root}/artifacts/{key.run}/transcripts/{task}")
    transcripts = [*fs.glob(f"{stem}.jsonl"), *fs.glob(f"{stem}.attempt-*.jsonl")]
    with contextlib.suppress(OSError):
        return max(transcripts, key=lambda path: fs.lstat(path).st_mtime, default=None)
    return None


def _add(story: Story, record: dict[str, Any], at: float | None) -> None:
    message = table(record.get("message"))
    if record.get("type") == "tool_execution_start":
        tool = label(record.get("toolName") or record.get("name"))
        arguments = record.get("args")
        story.add(Called("", tool, arguments, paths_in(arguments) if tool in _EDITING_TOOLS else ()), at)
    elif record.get("type") != "message_end":
        return
    elif message.get("role") == "toolResult":
        text = text_of(message.get("content"))
        story.add(Returned("", text, reads_as_error(text.encode(errors="replace"))), at)
    elif message.get("role") == "assistant":
        story.give_up_open_calls()
        story.add(Answered(text_of(message.get("content"))), at)
        if error := text_of(message.get("errorMessage")):
            story.add(Failed(error), at)


def _commands(request: EvidenceRequest) -> list[Command]:
    """pi-crew has no program of its own: its commands are typed in pi. A run's id is always a plain word."""
    run = request.run
    resume = Command("Resume the run, in pi", f"/team-resume {run.key.run}")
    if run.status not in RUN_ACTIVE:
        return [] if run.status is RunState.COMPLETED else [resume]
    commands = [Command("Stop the run, in pi", f"/team-cancel {run.key.run}")]
    if pid := request.workers.get(request.task):
        commands.append(Command("Or stop this worker alone", f"kill {pid}"))
    if run.leader.alive is False:
        commands.append(resume)
    return commands
