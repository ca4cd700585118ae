"""Terminal views of runs and alerts. All text from runs goes through `plain`, so it is never markup."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from crewwatch.core.facts import RANK
from crewwatch.core.messages import DaemonView, FleetStatus, HostView, Message, RunView, Status, TaskView, Tokens
from crewwatch.core.state import TASK_ACTIVE, TASK_ENDED
from crewwatch.core.text import flat
from crewwatch.core.units import compact, duration, epoch, money, plural, size

STYLES = {"high": "bold red", "medium": "yellow", "low": "dim", "resolved": "green", "muted": "dim", "failed": "red"}
_SPARKS = "▁▂▃▄▅▆▇█"
_MAX_TASKS = 12
_DETAILED_HOSTS = 5


def console(*, stderr: bool = False) -> Console:
    """In a pipe, lines are as long as they need to be."""
    screen = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 1000
    return screen


def show(parts: Iterable[RenderableType]) -> None:
    screen = console()
    with screen.capture() as captured:
        for part in parts:
            screen.print(part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def plain(value: object, style: str = "") -> Text:
    return Text(flat(str(value), 600), style=style)


def columns(*headers: str, wrap: Sequence[str] = (), right: Sequence[str] = ()) -> Table:
    table = Table(box=None, padding=(0, 1, 0, 0), header_style="dim", pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(header, no_wrap=header not in wrap, justify="right" if header in right else "left")
    return table


class Trends:
    """Each task's recent CPU and memory, for sparklines."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, str], deque[tuple[float, float]]] = {}

    def update(self, runs: Iterable[tuple[str, RunView]]) -> None:
        seen = {}
        for host, run in runs:
            for task in run.tasks:
                if task.rss_bytes is not None:
                    key = (host + run.root, run.run, task.id)
                    seen[key] = self._seen.get(key) or deque(maxlen=20)
                    seen[key].append((task.cpu_pct or 0.0, task.rss_bytes))
        self._seen = seen

    def lines(self, host: str, run: RunView, task: TaskView, width: int) -> tuple[str, str]:
        points = list(self._seen.get((host + run.root, run.run, task.id), ()))[-width:]
        return _spark([cpu for cpu, _ in points], 100), _spark([rss for _, rss in points], 1)


def _spark(values: list[float], least_top: float) -> str:
    top = max([least_top, *values])
    return "".join(_SPARKS[round(7 * max(0.0, value) / top)] for value in values)


def daemon_line(daemon: DaemonView) -> Text:
    age = "" if daemon.age_s is None else f"{duration(max(0.0, daemon.age_s))} old"
    if not daemon.running:
        shown = f"This is its last record, {age}." if age else "It has stored nothing here."
        return plain(f"The daemon is NOT RUNNING. {shown}", "bold red")
    if daemon.pid is None:
        return plain(f"The daemon is NOT ANSWERING. This is its last record{', ' + age if age else ''}.", "bold red")
    line = plain(f"The daemon is running (pid {daemon.pid}). Data is {age}.", "green")
    for name, output in daemon.outputs.items():
        if output.error:
            line.append("\n").append(plain(f"{name} is down, with {output.waiting} waiting: {output.error}", "red"))
    return line


def alert_lines(
    alerts: Sequence[tuple[Message, str | None]], wall: float, *, hosts: bool = False, hints: bool = False
) -> Table:
    """Each alert comes with what muted it, if anything did."""
    table = Table.grid(padding=(0, 1))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for message, muted_by in alerts:
        at = datetime.fromtimestamp(epoch(message.at) or 0, UTC).astimezone()
        grade = "resolved" if message.state == "resolved" else "muted" if muted_by else message.severity
        where = ", ".join(filter(None, (message.host * hosts, message.run, "late" * message.late)))
        text = plain(f"{message.rule}:", "bold").append(" ").append(plain(message.summary, "not bold"))
        for note in (f"[{where}]" if where else "", f"(muted by {muted_by})" if muted_by else ""):
            text.append(" " * bool(note)).append(plain(note, "not bold dim"))
        if hints and grade in {"high", "medium"}:
            text.append("\n").append(plain(f"→ {message.hint}", "not bold dim"))
        recent = wall - at.timestamp() < 12 * 3600
        table.add_row(plain(f"{at:%H:%M:%S}" if recent else f"{at:%b %d %H:%M}"), plain(grade, STYLES[grade]), text)
    return table


def _worst_first(alerts: Iterable[Message]) -> list[tuple[Message, None]]:
    ranked = sorted(alerts, key=lambda alert: (RANK[alert.severity], alert.at), reverse=True)
    return [(alert, None) for alert in ranked]


def _total(tokens: Tokens) -> str:
    return compact(tokens.input + tokens.output + tokens.cache_read + tokens.cache_write)


def _cost(dollars: float | None) -> str:
    return "?" if dollars is None else f"${dollars:.2f}"


def run_table(run: RunView, host: str, trends: Trends | None, width: int) -> Iterator[RenderableType]:
    dead = ", leader dead" * (run.leader_alive is False and run.status in {"running", "queued"})
    head = plain(run.run, "bold").append(" ").append(plain(run.status + dead, "not bold red" if dead else "not bold"))
    skipped = f", {plural(run.skipped_lines, 'line')} skipped" if run.skipped_lines else ""
    totals = f"{_total(run.tokens)} tokens, cost {money(run.cost)}{skipped}"
    yield head.append("  ").append(plain(totals, "not bold dim"))
    if not run.tasks:
        return
    numbers = ("SILENT", "CPU", "RSS", "TOKENS", "COST")
    table = columns("TASK", "QUEUE", "PHASE", *numbers, right=numbers)
    sparks = max(0, min(20, (width - 72) // 2)) if trends else 0
    room = width - 56 - (2 * sparks + 2 if sparks else 0) + 12
    tasks = run.tasks
    if trends and len(tasks) > _MAX_TASKS:
        tasks = sorted(tasks, key=lambda task: (task.status not in TASK_ACTIVE, task.status != "failed"))[:_MAX_TASKS]
    for task in tasks:
        cpu, rss = trends.lines(host, run, task, sparks) if trends and sparks else ("", "")
        phase = task.status if task.status in TASK_ENDED else f"tool {task.tool}" if task.tool else task.phase
        cells = (
            flat(task.id, max(10, room // 2)),
            task.queue,
            flat(phase, max(10, room // 2 - 4)),
            "" if task.silent_s is None else duration(int(task.silent_s)),
            "" if task.cpu_pct is None else f"{cpu} {task.cpu_pct:3.0f}%",
            "" if task.rss_bytes is None else f"{rss} {size(task.rss_bytes)}",
            _total(task.tokens),
            _cost(task.cost),
        )
        style = "" if task.status in TASK_ACTIVE else STYLES.get(task.status, "dim")
        table.add_row(*map(plain, cells), style=style)
    yield Padding(table, (0, 0, 0, 1), expand=False)
    if len(tasks) < len(run.tasks):
        yield plain(f"and {len(run.tasks) - len(tasks)} more", "dim")


def host_view(
    status: Status, wall: float, width: int, trends: Trends | None = None, most_alerts: int | None = None
) -> Iterator[RenderableType]:
    yield daemon_line(status.daemon)
    yield from _alerts(status.alerts, wall, most_alerts, hosts=False)
    if not status.runs:
        yield from ("", plain("No live runs.", "dim"))
    for run in status.runs:
        yield from ("", *run_table(run, "", trends, width))


def _alerts(alerts: list[Message], wall: float, most: int | None, *, hosts: bool) -> Iterator[RenderableType]:
    yield ""
    yield alert_lines(_worst_first(alerts)[:most], wall, hosts=hosts) if alerts else plain("No active alerts.", "dim")
    if most is not None and len(alerts) > most:
        yield plain(f"and {plural(len(alerts) - most, 'more alert')}", "dim")


def _urgency(host: HostView) -> tuple[int, bool, int, str]:
    worst = max((RANK[alert.severity] for alert in host.alerts), default=-1)
    return -max(worst, 2 * host.stale), not host.runs, -len(host.alerts), host.host


def fleet_view(
    fleet: FleetStatus, wall: float, width: int, trends: Trends | None = None, most_alerts: int | None = None
) -> Iterator[RenderableType]:
    """The hosts in trouble come first, so that a large fleet's first screen is the one to read."""
    hosts = sorted(fleet.hosts, key=_urgency)
    alerts = [alert for host in hosts for alert in host.alerts]
    offline, runs = sum(host.stale for host in hosts), sum(len(host.runs) for host in hosts)
    counts = f"{plural(len(hosts), 'host')}, {offline} offline, {plural(runs, 'run')}, {plural(len(alerts), 'alert')}"
    yield plain(counts, "bold red" if offline else "bold")
    yield from _alerts(alerts, wall, most_alerts, hosts=True)
    table = columns("HOST", "STATE", "RUNS", "WORKING", "ALERTS", "COST", right=("RUNS", "WORKING", "ALERTS", "COST"))
    # A refreshing view shows one screen, and drawing the rest would only cost time.
    for host in hosts[: 100 if trends else None]:
        working = sum(task.status in TASK_ACTIVE for run in host.runs for task in run.tasks)
        state = "offline, stale" if host.stale else "online"
        cells = (
            flat(host.host, 30),
            state,
            len(host.runs),
            working,
            len(host.alerts),
            _cost(sum(run.cost or 0 for run in host.runs)),
        )
        table.add_row(*map(plain, cells), style="red" if host.stale else "")
    yield from ("", table)
    for host in [host for host in hosts if host.runs][: _DETAILED_HOSTS if trends else None]:
        yield from ("", plain(host.host + " (stale: its last known runs)" * host.stale, "bold underline"))
        for run in host.runs:
            yield from run_table(run, host.host, trends, width)
