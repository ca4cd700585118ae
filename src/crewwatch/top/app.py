"""The application: it follows a feed, and acts on the selected row."""

import asyncio
import signal
import time
import traceback
from collections.abc import Awaitable
from typing import ClassVar

from msgspec.structs import replace
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Input, Static
from textual.worker import Worker, WorkerState

from crewwatch.core.model.facts import Silence
from crewwatch.core.text import flat, printable
from crewwatch.core.units import duration, plural
from crewwatch.queries import respond
from crewwatch.reports import figures
from crewwatch.top import rows
from crewwatch.top.board import Board
from crewwatch.top.feeds import FAILURES, Picture, PictureFeed, Subject
from crewwatch.top.screens import EvidenceScreen, HelpScreen, SilenceScreen

_OF_THE_LISTS = ("show", "filter", "clear_filter", "sort", "unfold", "help")


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Board { height: 1fr; }
    Input > .input--selection { background: ansi_default; color: ansi_default; text-style: underline; }
    #filter { display: none; }
    VerticalScroll { scrollbar-size-vertical: 1; }
    ModalScreen { align: center middle; }
    .dialog { width: 72; max-width: 100%; height: auto; padding: 0 1; border: round $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "show", "Show", key_display="enter"),
        Binding("a", "acknowledge", "Ack"),
        Binding("s", "silence", "Silence"),
        Binding("slash", "filter", "Filter"),
        Binding("escape", "clear_filter", show=False),
        Binding("o", "sort", "Sort"),
        Binding("u", "unfold", "Unfold"),
        Binding("question_mark", "help", "Help"),
        Binding("q,Q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, feed: PictureFeed, interval: float) -> None:
        # The terminal's own colours suit both a light and a dark background.
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"
        self._feed = feed
        self._interval = interval
        self._choices = rows.ViewChoices()
        self._picture = Picture([], [])
        self._heading = Static()
        self._board = Board(self._choices)
        self._filter = Input(placeholder="Filter by job, project, host, agent, rule or task", id="filter", compact=True)

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._board
        yield self._filter
        yield Footer()

    def on_mount(self) -> None:
        if not self.is_headless:
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        self._board.focus()
        self._follow()

    @work(exit_on_error=False)
    async def _follow(self) -> None:
        async for picture in self._feed.pictures(self._interval):
            self.take(picture)

    def on_worker_state_changed(self, event: Worker.StateChanged) -> None:
        """Textual's own report of a bug prints local variables, and those may hold the broker's password."""
        if event.state is WorkerState.ERROR:
            report = printable("".join(traceback.format_exception(event.worker.error)))
            self.exit(return_code=1, message=Text(report))

    def take(self, picture: Picture) -> None:
        self._picture = picture
        self._board.trends.update(self._list().runs)

    def _list(self) -> rows.Listing:
        listing = rows.listing(self._picture.hosts, self._choices)
        self._board.show(listing)
        self._heading.update(self._heading_text())
        return listing

    def _heading_text(self) -> Text:
        hosts = self._picture.hosts
        runs = [run for host in hosts for run in host.runs]
        text = Text.assemble(("crewwatch", "bold"), f" {time.strftime('%H:%M:%S')}  ")
        if self._feed.is_fleet:
            offline = sum(host.stale for host in hosts)
            text.append(f"{plural(len(hosts), 'host')}, ")
            text.append(f"{offline} offline", "bold red" if offline else "").append(", ")
        text.append(plural(len(runs), "run"))
        if runs:
            text.append(f", {figures.cost_of_all(runs)}")
        if self._choices.wanted:
            text.append(f"  /{flat(self._choices.wanted, 30)}", "bold yellow")
        return Text("\n").join([text, *self._picture.health])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in _OF_THE_LISTS or len(self.screen_stack) == 1

    # Choosing what to see

    def action_filter(self) -> None:
        self._filter.display = True
        self._filter.focus()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._choices.wanted = event.value
        self._list()
        self._board.action_first()

    def on_input_submitted(self) -> None:
        self._close_filter()

    def action_clear_filter(self) -> None:
        self._filter.value = ""
        self._close_filter()

    def _close_filter(self) -> None:
        self._filter.display = False
        self._board.focus()

    def action_sort(self) -> None:
        self._choices.order = self._choices.order.following()
        self._list()
        self._board.show_first_runs()

    def action_unfold(self) -> None:
        self._choices.unfolded = not self._choices.unfolded
        self._list()

    def action_help(self) -> None:
        self.push_screen(HelpScreen())

    # Acting on a row

    def _row(self) -> rows.ListedRow | None:
        return self.screen.row if isinstance(self.screen, EvidenceScreen) else self._board.selected

    def action_show(self) -> None:
        if row := self._board.selected:
            self.push_screen(EvidenceScreen(self._feed, row))

    def action_acknowledge(self) -> None:
        row = self._row()
        alerts = [alert for alert in row.alerts if not alert.acked_at] if row else []
        if not alerts:
            self.notify("There is no alert to acknowledge here.", severity="warning")
            return
        names = ", ".join(f"{alert.rule} {alert.short_id}" for alert in alerts)
        self._carry_out(self._feed.acknowledge(alerts), f"Acknowledged {names}.")

    @work(exit_on_error=False)
    async def action_silence(self) -> None:
        row = self._row()
        if row is None:
            return
        silence = _silence_of(row.subject)
        seconds = await self.push_screen_wait(SilenceScreen(_scope(silence)))
        if seconds:
            silence = replace(silence, until=time.time() + seconds)
            done = f"Silenced {_scope(silence)} for {duration(seconds)}, as {silence.id}."
            self._carry_out(self._feed.silence(silence), done)

    @work(exit_on_error=False)
    async def _carry_out(self, request: Awaitable[None], done: str) -> None:
        try:
            await request
        except FAILURES as error:
            self.notify(flat(str(error), 400), severity="error", timeout=10, markup=False)
            return
        self.notify(flat(done, 400), timeout=3, markup=False)
        if isinstance(self.screen, EvidenceScreen):
            self.screen.action_read()


def _silence_of(subject: Subject) -> Silence:
    """The narrowest silence that covers the row. It has yet to be given its end."""
    host = subject.host.host or None
    if alert := subject.alert:
        return respond.new_silence(0, rule=alert.rule, run=alert.run, task=alert.task, host=host)
    return respond.new_silence(0, run=subject.run.run if subject.run else None, task=subject.task, host=host)


def _scope(silence: Silence) -> str:
    words = [silence.rule or "every alert"]
    for preposition, name in (("of", silence.task), ("in", silence.run), ("on", silence.host)):
        if name:
            words.append(f"{preposition} {name}")
    return " ".join(words)
