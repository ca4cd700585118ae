"""The text of `top`'s rows. Trouble has a sign as well as a colour, so that it shows without colours too."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from crewwatch.core.alerting.messages import Message, RunView, TaskView
from crewwatch.core.model.statuses import TASK_ACTIVE, TASK_ENDED, RunState, TaskState
from crewwatch.core.text import flat
from crewwatch.reports import figures
from crewwatch.reports.terminal import STYLES
from crewwatch.top.rows import ListedRow, Load, RowKind, is_one_agent

_SPARKS = "▁▂▃▄▅▆▇█"
# A sparkline is full at this much, or at its own peak if that is more.
_FULL_CPU = 100
_FULL_MEMORY = 2 * 10**9
_LONGEST_SPARKLINE = 16
_SIGNS = {"high": "✖", "medium": "▲"}
_ALERT_INDENT = 11
# Only for wrapping text.
_RULER = Console()


class Columns(NamedTuple):
    """The widths of the columns that vary."""

    name: int
    doing: int
    sparkline: int


def columns_for(width: int) -> Columns:
    sparkline = min(_LONGEST_SPARKLINE, max(0, (width - 88) // 6))
    if sparkline < 4:
        sparkline = 0
    taken = len("✖ ") + 1 + _figures_text(figures.Cells(), sparkline, []).cell_len
    room = max(20, width - taken)
    doing = min(32, 2 * room // 5)
    return Columns(room - doing, doing, sparkline)


def header(columns: Columns) -> Text:
    titles = figures.Cells("SILENT", "CPU", "MEM", "TOKENS", "COST")
    line = _line(Text(" "), Text("PROJECT / TASK"), Text("DOING"), columns)
    line.append(_figures_text(titles, columns.sparkline, []))
    line.stylize("dim")
    return line


def alert_lines(row: ListedRow, width: int, wall: float, *, whole: bool) -> list[Text]:
    """One line, or with `whole` as many as its summary needs."""
    alert = row.alerts[0]
    style = _style(alert)
    text = Text()
    if alert.acked_at:
        text.append("(acked) ", "cyan")
    elif alert.silenced_by:
        text.append("(silenced) ", "cyan")
    if place := _place(alert.job or alert.project, row.subject.host.host):
        text.append(place).append(" ")
    text.append(flat(alert.rule), style).append(f" {flat(alert.summary, 600)} ").append(alert.short_id, "dim")
    start = Text.assemble((_SIGNS[alert.severity], style), " ", (figures.clock(alert.at, wall), "dim"), " ")
    if not whole:
        return [_fitted(start.append(text), width)]
    first, *rest = text.wrap(_RULER, max(10, width - start.cell_len))
    return [start.append(first), *(Text(" " * _ALERT_INDENT).append(line) for line in rest)]


def run_line(row: ListedRow, columns: Columns, loads: Sequence[Load]) -> Text:
    host = row.subject.host
    run = row.subject.run
    if run is None:
        if host.stale:
            name = Text(flat(host.host), "bold")
            return _line(Text(_SIGNS["high"], "bold red"), name, Text("offline", "bold red"), columns)
        return _line(Text(" "), Text(flat(host.host)), Text("no runs", "dim"), columns)
    task = row.tasks[0] if row.kind is RowKind.TASK or is_one_agent(run) else None
    name = Text(f"  {flat(task.id)}") if task and row.kind is RowKind.TASK else _run_name(run, host.host)
    line = _line(_sign(row, run, task), name, _doing(row, run, task), columns)
    spender = task if task and row.kind is RowKind.TASK else run
    cells = figures.cells(spender, row.tasks, task.silent_s if task else None)
    line.append(_figures_text(cells, columns.sparkline, loads))
    is_at_rest = run.status == RunState.IDLE or (task is not None and task.status not in TASK_ACTIVE)
    if host.stale or (is_at_rest and not row.alerts and not _has_failed(run, task)):
        line.stylize("dim")
    return line


def _style(alert: Message) -> str:
    return "dim" if alert.acked_at else STYLES[alert.severity]


def _place(project: str | None, host: str) -> Text:
    names = [Text(flat(project or "", 40), "bold"), Text(flat(host, 40), "cyan")]
    return Text(" ").join(name for name in names if name)


def _run_name(run: RunView, host: str) -> Text:
    parts = [_place(run.job or run.project, host), Text(flat(run.source)), Text(flat(run.run), "dim")]
    return Text(" ").join(part for part in parts if part)


def _has_failed(run: RunView, task: TaskView | None) -> bool:
    if task and task.status in (TaskState.FAILED, TaskState.NEEDS_ATTENTION):
        return True
    return run.status == RunState.FAILED and task is None


def _sign(row: ListedRow, run: RunView, task: TaskView | None) -> Text:
    if row.alerts:
        return Text(_SIGNS[row.alerts[0].severity], _style(row.alerts[0]))
    if _has_failed(run, task) or (row.kind is RowKind.RUN and figures.has_dead_leader(run)):
        return Text(_SIGNS["high"], "red")
    return Text(" ")


def _doing(row: ListedRow, run: RunView, task: TaskView | None) -> Text:
    """The worst alert takes the place of a task's phase, and of a run's status if it is about the whole run."""
    own_alerts = [alert for alert in row.alerts if task or not alert.task]
    if own_alerts:
        return Text(flat(own_alerts[0].rule), _style(own_alerts[0]))
    if row.kind is RowKind.RUN and figures.has_dead_leader(run):
        return Text("leader dead", "bold red")
    if row.kind is RowKind.RUN and row.subject.host.stale:
        return Text(f"was {flat(run.status)}")
    if task is None:
        done = sum(each.status in TASK_ENDED for each in run.tasks)
        if run.status == RunState.RUNNING and run.tasks:
            return Text(f"{done} of {len(run.tasks)} done")
        return Text(flat(run.status), "red" if _has_failed(run, None) else "")
    if _has_failed(run, task):
        return Text(flat(task.status), "red")
    if task.status == TaskState.QUEUED:
        return Text(f"queued, {flat(task.queue)}")
    return Text(flat(figures.doing(task)), "green" if task.status in TASK_ACTIVE else "")


def _figures_text(values: figures.Cells, sparkline: int, loads: Sequence[Load]) -> Text:
    """A figure that is too wide pushes the others along, because one that is cut would mislead."""
    text = Text(f" {values.silent:>6}")
    if sparkline:
        text.append(f" {spark([load.cpu for load in loads], _FULL_CPU, sparkline)}", "blue")
    text.append(f" {values.cpu:>4}")
    if sparkline:
        text.append(f" {spark([load.memory for load in loads], _FULL_MEMORY, sparkline)}", "magenta")
    return text.append(f" {values.memory:>6} {values.tokens:>6} {values.cost:>7}")


def spark(values: Sequence[float], full: float, width: int) -> str:
    recent = values[-width:]
    top = max([full, *recent])
    highest = len(_SPARKS) - 1
    return "".join(_SPARKS[round(highest * max(0.0, value) / top)] for value in recent).rjust(width)


def _line(sign: Text, name: Text, doing: Text, columns: Columns) -> Text:
    return Text.assemble(sign, " ", _fitted(name, columns.name), " ", _fitted(doing, columns.doing))


def _fitted(text: Text, width: int) -> Text:
    text.truncate(width, overflow="ellipsis", pad=True)
    return text
