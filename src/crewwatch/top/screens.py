"""What `top` opens over its lists: the evidence, the question of how long to silence, and the help."""

import time
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Input, Static

from crewwatch.core.evidence import Evidence
from crewwatch.core.units import parse_duration
from crewwatch.queries.respond import LONGEST_SILENCE
from crewwatch.reports import evidence_view
from crewwatch.reports.terminal import plain
from crewwatch.top.feeds import PictureFeed
from crewwatch.top.rows import ListedRow

_KEYS = {
    "↑ ↓ j k": "Select a row. PgUp, PgDn, g and G go further",
    "Tab": "Jump between the alerts and the runs",
    "Enter": "Show the evidence, as `crewwatch show` does",
    "a": "Acknowledge the alert, or the alerts of the run or task",
    "s": "Silence the alert, run, task or host for a while",
    "/": "Filter by any words. Esc clears the filter",
    "o": "Sort by trouble, project, silence, CPU, memory or cost",
    "u": "Unfold idle runs, ended tasks and acknowledged alerts",
    "q": "Quit",
    "✖ ▲": "A high alert or a failure; a medium alert",
}


class EvidenceScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,backspace", "dismiss", "Back"),
        Binding("f", "toggle_full", "Full text"),
        Binding("r", "read", "Read again"),
    ]

    def __init__(self, feed: PictureFeed, row: ListedRow) -> None:
        super().__init__()
        self.row = row
        self._feed = feed
        self._evidence: Evidence | None = None
        self._is_full = False
        self._text = Static(Text("Reading…", "dim"))

    def compose(self) -> ComposeResult:
        yield VerticalScroll(self._text)
        yield Footer()

    def on_mount(self) -> None:
        self._read()

    def on_resize(self) -> None:
        self._draw()

    def action_read(self) -> None:
        self._read()

    def action_toggle_full(self) -> None:
        self._is_full = not self._is_full
        self._draw()

    @work(exclusive=True)
    async def _read(self) -> None:
        try:
            self._evidence = await self._feed.evidence(self.row.subject)
        except Exception as error:  # noqa: BLE001 - one run's files must not close the whole view
            self._text.update(plain(f"The evidence cannot be read: {error}", "bold red"))
        else:
            self._draw()

    def _draw(self) -> None:
        if self._evidence:
            # One column is the scroll bar's, and one row the legend's.
            rows = None if self._is_full else self.size.height - 1
            width = max(1, self.size.width - 1)
            lines = evidence_view.lines(self._evidence, time.time(), width, rows, for_more="f")
            # A long path or command is broken at the edge, as a terminal would break it.
            folded = (part for line in lines for part in line.divide(range(width, len(line), width)))
            self._text.update(Text("\n").join(folded))


class SilenceScreen(ModalScreen[float | None]):
    """Gives the seconds, or None if the person backs out."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, what: str) -> None:
        super().__init__()
        self._what = what
        self._advice = Static(Text("Enter sets it, and Esc backs out.", "dim"))

    def compose(self) -> ComposeResult:
        question = Static(plain(f"Silence {self._what} for how long?"))
        yield Vertical(question, Input("1h", compact=True), self._advice, classes="dialog")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        try:
            seconds = parse_duration(event.value)
        except ValueError:
            seconds = 0
        if 0 < seconds <= LONGEST_SILENCE:
            self.dismiss(seconds)
        else:
            self._advice.update(Text("Write a time such as 30m, 2h or 1d.", "bold red"))

    def on_input_changed(self, event: Input.Changed) -> None:
        """It is not the filter, so the app must not hear of it."""
        event.stop()


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,question_mark", "dismiss"),
        Binding("q", "app.quit"),
    ]

    def compose(self) -> ComposeResult:
        lines = [Text.assemble((f"{keys:<9}", "bold"), meaning) for keys, meaning in _KEYS.items()]
        yield Static(Text("\n").join(lines), classes="dialog")
