"""Keeping count of what a turn's calls came to, as evidence for its outcome."""

import re
from zlib import crc32

from msgspec.structs import replace

from crewwatch.core.model.facts import TurnWork
from crewwatch.core.patterns import changes_files, only_probes
from crewwatch.sources.conversations.events import CallEffect, Result

# Every agent's to-do tool has this status. It may be in JSON, in JSON inside a string, or in a script.
_NOT_BEGUN = re.compile(rb"""status[\\"']*: ?[\\"']+pending""")


def effect_of_command(command: bytes) -> CallEffect:
    """For a shell tool's arguments, as they were written."""
    if changes_files(command):
        return CallEffect.CHANGE
    return CallEffect.PROBE if only_probes(command) else CallEffect.COMMAND


def prompt_digest(text: str | bytes) -> int:
    """Equal for prompts with the same text. It is never 0, which stands for an unknown prompt."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return crc32(data.strip()) or 1


def items_not_begun(plan: bytes) -> int:
    """For the arguments of a tool that sets the whole to-do list."""
    return len(_NOT_BEGUN.findall(plan))


def after_result(work: TurnWork, effect: CallEffect, result: Result, *, is_main: bool) -> TurnWork:
    if effect is CallEffect.NOTE:
        return work
    changes = effect in (CallEffect.CHANGE, CallEffect.EDIT)
    worked = not result.failed and not result.denied
    ends_on_change = (changes and worked) if is_main else work.ends_on_change
    work = replace(
        work,
        calls=work.calls + 1,
        worked=work.worked + worked,
        ends_on_change=ends_on_change,
        changes=work.changes + (changes and worked),
        results=(work.results + result.digest) % 2**32,
    )
    is_command = effect in (CallEffect.COMMAND, CallEffect.CHANGE)
    if result.denied:
        return replace(
            work,
            denied=work.denied + 1,
            denied_changes=work.denied_changes + changes,
            denied_in_a_row=work.denied_in_a_row + (effect is not CallEffect.LOOK),
        )
    if not worked and is_command:
        return replace(work, failure=result.digest or 1, ends_on_failure=True)
    if not worked:
        return replace(work, failed_edits=work.failed_edits + (effect is CallEffect.EDIT))
    if effect is CallEffect.LOOK:
        return work
    return replace(
        work,
        edits=work.edits + (effect is CallEffect.EDIT),
        denied_changes=0 if changes else work.denied_changes,
        denied_in_a_row=0,
        failed_edits=0,
        ends_on_failure=work.ends_on_failure and effect is CallEffect.PROBE,
    )
