"""Text from runs stays text: in Markdown, CSV cells and file names."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from crewwatch.core.errors import UsageError
from crewwatch.core.text import flat, printable

# An underscore inside a word is no emphasis, and ids are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_HTML = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def inline(value: object, limit: int = 400) -> str:
    """For a Markdown line or table cell."""
    return re.sub(r"[&<>]", lambda match: _HTML[match[0]], _MARKUP.sub(r"\\\g<0>", flat(str(value), limit)))


def fenced(text: str) -> str:
    """A code block whose fence is longer than any run of backticks in it."""
    text = printable(text)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text.removesuffix(chr(10))}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *([inline(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Spreadsheets run a cell that begins like a formula.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith("\t") else text


def write_csv(file: TextIO, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([_cell(value) for value in row] for row in rows)


def file_name(name: str) -> str:
    """One harmless path component. A name that had to change gets a hash, so that no two collide."""
    safe = re.sub(r"[^\w.,=+@ -]|^[.-]", "_", name).encode()[:150].decode(errors="ignore")
    if name and safe == name:
        return name
    return f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


class OutputFolder:
    """An output folder. Nothing is written outside it, even through a link that lies in it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def create(self, *parts: str) -> TextIO:
        target = self.path.joinpath(*parts)
        try:
            if not target.resolve().is_relative_to(self.path.resolve()):
                raise UsageError(f"{target} leads outside {self.path}. Remove the link, or give another --out.")
            target.parent.mkdir(parents=True, exist_ok=True)
            # Reports hold goals and error texts, from files that only their owner may read.
            handle = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise UsageError(f"Cannot write {target}: {error.strerror}. Give another --out.") from None
        return open(handle, "w", encoding="utf-8", errors="replace", newline="")

    def text(self, text: str, *parts: str) -> None:
        with self.create(*parts) as file:
            file.write(text)

    def blocks(self, blocks: Iterable[str], *parts: str) -> None:
        """Markdown, a paragraph at a time."""
        self.text("\n\n".join(blocks) + "\n", *parts)

    def json(self, value: object, *parts: str) -> None:
        self.text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", *parts)

    def csv(self, headers: Sequence[str], rows: Iterable[Sequence[object]], *parts: str) -> None:
        with self.create(*parts) as file:
            write_csv(file, headers, rows)
