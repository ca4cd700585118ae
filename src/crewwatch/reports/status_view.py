"""A host or a fleet as `status` prints it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from crewwatch.core.alerting.messages import DaemonView, FleetStatus, HostView, Message, RunView, Status, TaskView
from crewwatch.core.model.facts import RANK
from crewwatch.core.model.statuses import RUN_ACTIVE, TASK_ACTIVE
from crewwatch.core.text import flat
from crewwatch.core.units import duration, plural
from crewwatch.reports import figures
from crewwatch.reports.terminal import STYLES, alert_lines, columns, plain

_NARROWEST_COLUMN = 8
_HEADERS = ("TASK", "QUEUE", "PHASE", "SILENT", "CPU", "RSS", "TOKENS", "COST")
_LEFT_ALIGNED = ("TASK", "QUEUE", "PHASE")


class _Shown(NamedTuple):
    run: RunView
    host: str = ""
    stale: bool = False


def host_view(
    status: Status, folder: Path, wall: float, width: int, *, times: bool = False
) -> Iterator[RenderableType]:
    yield from health(status.daemon, folder)
    yield ""
    yield _alerts(status.alerts, wall, hosts=False)
    yield ""
    yield from _runs([_Shown(run) for run in status.runs], width, wall if times else None)


def fleet_view(fleet: FleetStatus, wall: float, width: int, *, with_low: bool = False) -> Iterator[RenderableType]:
    """The hosts in trouble come first, so that a large fleet's first screen is the one to read."""
    hosts = sorted(fleet.hosts if with_low else map(_without_low_alerts, fleet.hosts), key=_urgency)
    alerts = [alert for host in hosts for alert in host.alerts]
    runs = [_Shown(run, host.host, host.stale) for host in hosts for run in host.runs]
    offline = sum(host.stale for host in hosts)
    counts = [plural(len(hosts), "host"), f"{offline} offline", plural(len(runs), "run"), plural(len(alerts), "alert")]
    yield plain(", ".join(counts), "bold red" if offline else "bold")
    if fleet.incomplete:
        yield plain(f"This view may be incomplete: {flat(fleet.incomplete)}.", "yellow")
    if alerts:
        yield ""
        yield _alerts(alerts, wall, hosts=True)
    yield ""
    yield _hosts(hosts)
    yield ""
    yield from _runs(runs, width)


def health(daemon: DaemonView, folder: Path) -> Iterator[Text]:
    age = "" if daemon.age_s is None else f"{duration(max(0.0, daemon.age_s))} old"
    record = f"This is its last record, {age}." if age else f"It has stored nothing in {folder}."
    if not daemon.running:
        yield plain(f"The daemon is NOT RUNNING. {record}", "bold red")
    elif daemon.pid is None:
        yield plain(f"The daemon is NOT ANSWERING. {record}", "bold red")
    else:
        yield plain(f"The daemon is running (pid {daemon.pid}). Data is {age}.", "green")
    for name, output in daemon.outputs.items():
        if output.error:
            yield plain(f"{name} is down, with {output.waiting} waiting: {output.error}", "red")


def _alerts(alerts: list[Message], wall: float, *, hosts: bool) -> RenderableType:
    if not alerts:
        return plain("No active alerts.", "dim")
    worst_first = sorted(alerts, key=lambda alert: (RANK[alert.severity], alert.at), reverse=True)
    return alert_lines([(alert, None) for alert in worst_first], wall, hosts=hosts)


def _without_low_alerts(host: HostView) -> HostView:
    return replace(host, alerts=[alert for alert in host.alerts if not alert.is_note])


def _urgency(host: HostView) -> tuple[int, bool, int, str]:
    """An offline host ranks with a high alert."""
    worst = RANK["high"] if host.stale else max((RANK[alert.severity] for alert in host.alerts), default=0)
    return -worst, not host.runs, -len(host.alerts), host.host


def _hosts(hosts: Sequence[HostView]) -> RenderableType:
    numbers = ("RUNS", "WORKING", "ALERTS", "COST")
    table = columns("HOST", "STATE", *numbers, right=numbers)
    for host in hosts:
        working = sum(task.status in TASK_ACTIVE for run in host.runs for task in run.tasks)
        state = "offline, stale" if host.stale else "online"
        cells = (flat(host.host, 30), state, len(host.runs), working, len(host.alerts), figures.cost_of_all(host.runs))
        table.add_row(*map(plain, cells), style="red" if host.stale else "")
    return table


def _runs(runs: list[_Shown], width: int, wall: float | None = None) -> Iterator[Text]:
    """Given the time, it also says when each run started and how long it took."""
    if not runs:
        yield plain("No live runs.", "dim")
        return
    widths = _widths([_HEADERS, *(_cells(task) for shown in runs for task in shown.run.tasks)], width)
    yield _row(_HEADERS, widths, "dim")
    for shown in sorted(runs, key=lambda shown: shown.run.status not in RUN_ACTIVE):
        heading = _heading(shown)
        heading.truncate(width, overflow="ellipsis")
        yield heading
        if wall and shown.run.started_at:
            yield plain(_times(shown.run.started_at, shown.run, wall), "dim")
        for task in shown.run.tasks:
            yield _row(_cells(task), widths, "" if task.status in TASK_ACTIVE else STYLES.get(task.status, "dim"))


def _heading(shown: _Shown) -> Text:
    run = shown.run
    state = figures.run_state(run)
    if shown.stale:
        state += ", stale"
    in_trouble = shown.stale or figures.has_dead_leader(run)
    place = ":".join(name for name in (shown.host, run.project) if name)
    cost = "cost unknown" if run.cost is None else figures.cost(run)
    notes = [f"{run.source} in {place}" if place else run.source, cost, f"{figures.tokens(run)} tokens"]
    if run.skipped_lines:
        notes.append(f"{plural(run.skipped_lines, 'line')} skipped")
    parts = (plain(run.run, "bold"), plain(state, "red" if in_trouble else ""), plain(", ".join(notes), "dim"))
    return Text(" ").join(parts)


def _times(started_at: str, run: RunView, wall: float) -> str:
    so_far = " so far" if run.status in RUN_ACTIVE and not figures.has_dead_leader(run) else ""
    return f"started {figures.clock(started_at, wall)}, ran {duration(run.duration_s or 0.0)}{so_far}"


def _cells(task: TaskView) -> tuple[str, ...]:
    words = (flat(task.id), flat(task.queue, 8), flat(figures.doing(task)))
    return (*words, *figures.cells(task, [task], task.silent_s))


def _widths(rows: Sequence[Sequence[str]], width: int) -> dict[str, int]:
    """The task and its phase give way, since a number that is cut would mislead."""
    widths = {name: max(cell_len(row[place]) for row in rows) for place, name in enumerate(_HEADERS)}
    while sum(widths.values()) + len(widths) > width:
        wider = max(("PHASE", "TASK"), key=widths.__getitem__)
        if widths[wider] <= _NARROWEST_COLUMN:
            break
        widths[wider] -= 1
    return widths


def _row(cells: Sequence[str], widths: dict[str, int], style: str) -> Text:
    row = Text(style=style, no_wrap=True)
    for name, cell in zip(_HEADERS, cells, strict=True):
        text = Text(cell if name in _LEFT_ALIGNED else cell.rjust(widths[name]))
        text.truncate(widths[name], overflow="ellipsis", pad=True)
        row.append(" ").append(text)
    return row
