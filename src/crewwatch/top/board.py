"""The two lists of `top`, alerts above and runs below, with one selection that moves through both."""

import time
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.widget import Widget

from crewwatch.core.units import plural
from crewwatch.top import drawing
from crewwatch.top.rows import ListedRow, Listing, Trends, ViewChoices

# The two titles, and the header of the columns.
_FIXED_LINES = 3


class _DrawnLine(NamedTuple):
    text: Text
    number: int | None = None  # of the row that it shows


class Board(Widget, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", show=False),
        Binding("up,k", "move(-1)", show=False),
        Binding("pagedown,ctrl+f", "page(1)", show=False),
        Binding("pageup,ctrl+b", "page(-1)", show=False),
        Binding("home,g", "first", show=False),
        Binding("end,G", "last", show=False),
        Binding("tab,shift+tab", "other_list", show=False),
    ]

    def __init__(self, choices: ViewChoices) -> None:
        super().__init__()
        self.trends = Trends()
        self._choices = choices
        self._listing: Listing | None = None
        self._rows: list[ListedRow] = []
        self._cursor = 0
        self._first_alert = 0
        self._first_run = 0
        self._drawn: list[_DrawnLine] = []

    @property
    def selected(self) -> ListedRow | None:
        return self._rows[self._cursor] if self._rows else None

    def show(self, listing: Listing) -> None:
        """The selection stays on its row, so that a key never acts on one that has just slid under it."""
        key = self.selected.key if self.selected else None
        self._listing = listing
        self._rows = [*listing.alerts, *listing.runs]
        self._select(next((number for number, row in enumerate(self._rows) if row.key == key), self._cursor))

    def action_move(self, rows: int) -> None:
        self._select(self._cursor + rows)

    def action_page(self, pages: int) -> None:
        self._select(self._cursor + pages * max(1, self.size.height // 2))

    def action_first(self) -> None:
        self._select(0)

    def action_last(self) -> None:
        self._select(len(self._rows))

    def action_other_list(self) -> None:
        alerts = len(self._listing.alerts) if self._listing else 0
        self._select(alerts + self._first_run if self._cursor < alerts else self._first_alert)

    def show_first_runs(self) -> None:
        """After a new sort, it is the top of the list that the person wants to see."""
        self._first_run = 0
        self._select(min(self._cursor, len(self._listing.alerts) if self._listing else 0))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_click(self, event: events.Click) -> None:
        number = self._drawn[event.y].number if event.y < len(self._drawn) else None
        if number is not None:
            self._select(number)

    def _select(self, number: int) -> None:
        self._cursor = max(0, min(number, len(self._rows) - 1))
        self.refresh()

    def render(self) -> Text:
        if self._listing is None:
            return Text("Connecting…", "dim")
        room = max(2, self.size.height - _FIXED_LINES)
        # Alerts may have half of the screen, and whatever the runs leave.
        alerts = self._alert_lines(self._listing, max(room // 2, room - max(1, len(self._listing.runs))))
        self._drawn = [*alerts, *self._run_lines(self._listing, room - (len(alerts) - 1))]
        texts = []
        for line in self._drawn:
            line.text.truncate(self.size.width, pad=True)
            is_selected = line.number == self._cursor
            texts.append(Text(line.text.plain, "reverse") if is_selected else line.text)
        return Text("\n", no_wrap=True).join(texts)

    def _alert_lines(self, listing: Listing, room: int) -> list[_DrawnLine]:
        """They are wrapped if they all fit so. Otherwise only the selected one is."""
        rows = listing.alerts
        wall = time.time()

        def drawn(number: int, *, whole: bool) -> list[Text]:
            return drawing.alert_lines(rows[number], self.size.width, wall, whole=whole)

        all_fit = len(rows) <= room and sum(len(drawn(number, whole=True)) for number in range(len(rows))) <= room
        extra = len(drawn(self._cursor, whole=True)) - 1 if self._cursor < len(rows) and not all_fit else 0
        shown = _window(len(rows), max(1, room - extra), self._first_alert, self._cursor)
        self._first_alert = shown.start
        lines = [
            _DrawnLine(text, number)
            for number in shown
            for text in drawn(number, whole=all_fit or number == self._cursor)
        ]
        notes = [_extent(shown, len(rows))]
        if listing.acknowledged:
            notes.append(f"{listing.acknowledged} acknowledged")
        return [self._title("Alerts", notes), *lines[:room]]

    def _run_lines(self, listing: Listing, room: int) -> list[_DrawnLine]:
        rows = listing.runs
        above = len(listing.alerts)
        columns = drawing.columns_for(self.size.width)
        shown = _window(len(rows), room, self._first_run, self._cursor - above)
        self._first_run = shown.start
        lines = [
            _DrawnLine(drawing.run_line(rows[number], columns, self.trends.of(rows[number])), above + number)
            for number in shown
        ]
        notes = [f"by {self._choices.order.value}" if rows else "none"]
        if len(shown) < len(rows):
            notes.append(f"rows {_extent(shown, len(rows))}")
        if listing.idle:
            notes.append(f"{plural(listing.idle, 'idle conversation')} folded")
        return [self._title("Runs", notes), _DrawnLine(drawing.header(columns)), *lines]

    def _title(self, name: str, notes: Sequence[str]) -> _DrawnLine:
        title = Text.assemble(("─ ", "dim"), (name, "bold"), f" {', '.join(notes)} ")
        return _DrawnLine(title.append("─" * self.size.width, "dim"))


def _window(count: int, room: int, first: int, cursor: int) -> range:
    """The rows to draw. It moves only as far as it must to keep the cursor in view."""
    if 0 <= cursor < count:
        first = max(cursor - room + 1, min(first, cursor))
    first = max(0, min(first, count - room))
    return range(first, min(count, first + room))


def _extent(shown: range, count: int) -> str:
    if len(shown) < count:
        return f"{shown.start + 1}-{shown.stop} of {count}"
    return str(count) if count else "none"
