"""The files that `crewwatch install` writes: systemd units, and the others that ship with the package."""

import os
import re
import sys
from importlib import resources
from pathlib import Path

from crewwatch.core.errors import UsageError

_COMMAND = re.compile(r"(?m)^(?P<key>ExecStart|ExecReload)=/usr/bin/env crewwatch (?P<words>.*)$")


def shipped_file(name: str) -> str:
    """Reads a file of the repository's top level. A wheel carries these inside the package."""
    packaged = resources.files("crewwatch") / "shipped" / name
    if packaged.is_file():
        return packaged.read_text()
    return (Path(__file__).parents[3] / name).read_text()


def unit_text(name: str, settings: Path | None, state_dir: str | None, *, system: bool) -> str:
    """The shipped unit, made to run this installation with these options."""
    options = ""
    if settings:
        options += f" --config {_argument(str(settings))}"
    if state_dir:
        if system:
            raise UsageError(f"The system unit can write only to /var/lib/{name}. Leave out --state-dir.")
        options += f" --state-dir {_argument(os.path.abspath(state_dir))}"
    text = shipped_file(f"systemd/{'system' if system else 'user'}/{name}.service")
    return _COMMAND.sub(lambda shipped: f"{shipped['key']}={own_command()} {shipped['words']}{options}", text)


def own_command() -> str:
    script = Path(sys.executable).with_name("crewwatch")
    return _quoted(str(script)) if script.exists() else f"{_quoted(sys.executable)} -m crewwatch"


def _argument(word: str) -> str:
    """systemd expands variables in arguments, though not in the program's path."""
    return _quoted(word.replace("$", "$$"))


def _quoted(word: str) -> str:
    """One word of a command line, safe from systemd's specifiers and its splitting."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./$-]+", word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
