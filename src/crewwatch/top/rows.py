"""Which rows `top` lists, and in what order. A row holds no text: only those on the screen are ever drawn."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from crewwatch.core.alerting.messages import HostView, Message, RunView, TaskView
from crewwatch.core.model.facts import RANK
from crewwatch.core.model.statuses import RUN_ACTIVE, TASK_ACTIVE, RunState, TaskState
from crewwatch.reports.figures import cpu_of, memory_of
from crewwatch.top.feeds import Subject

_TREND_POINTS = 16
_NOTHING_TO_SEE = (TaskState.COMPLETED, TaskState.SKIPPED, TaskState.CANCELLED)


class Order(Enum):
    TROUBLE = "trouble"
    PROJECT = "project"
    SILENCE = "silence"
    CPU = "CPU"
    MEMORY = "memory"
    COST = "cost"

    def following(self) -> "Order":
        orders = list(Order)
        return orders[(orders.index(self) + 1) % len(orders)]


@dataclass
class ViewChoices:
    """What the person has asked to see."""

    order: Order = Order.TROUBLE
    wanted: str = ""  # words that a row must all contain
    unfolded: bool = False


class RowKind(Enum):
    ALERT = auto()
    HOST = auto()
    RUN = auto()
    TASK = auto()


class ListedRow(NamedTuple):
    kind: RowKind
    key: Hashable  # the same in every refresh, so that the selection stays on it
    subject: Subject
    tasks: Sequence[TaskView] = ()  # those that its figures are of
    alerts: Sequence[Message] = ()  # those about it, the worst first


class Listing(NamedTuple):
    alerts: list[ListedRow]
    runs: list[ListedRow]
    idle: int  # conversations that are folded away
    acknowledged: int  # alerts that are


def listing(hosts: Sequence[HostView], choices: ViewChoices) -> Listing:
    words = choices.wanted.lower().split()
    alerts: list[ListedRow] = []
    blocks: list[list[ListedRow]] = []
    for host in hosts:
        firing = sorted((alert for alert in host.alerts if alert.is_loud), key=_urgency, reverse=True)
        wanted = [alert for alert in firing if not words or _has(words, _words_of_alert(host, alert))]
        alerts += [
            ListedRow(RowKind.ALERT, (host.host, alert.id), Subject(host, alert), alerts=[alert]) for alert in wanted
        ]
        blocks += _blocks_of(host, firing, words, unfolded=choices.unfolded)
    shown_alerts = [row for row in alerts if choices.unfolded or not row.alerts[0].acked_at]
    shown_alerts.sort(key=lambda row: _urgency(row.alerts[0]), reverse=True)
    shown_blocks = [block for block in blocks if choices.unfolded or not _is_idle(block[0])]
    shown_blocks.sort(key=lambda block: _place(block[0], choices.order))
    shown_blocks = _by_job(shown_blocks)
    return Listing(
        alerts=shown_alerts,
        runs=[row for block in shown_blocks for row in block],
        idle=len(blocks) - len(shown_blocks),
        acknowledged=len(alerts) - len(shown_alerts),
    )


def _by_job(blocks: list[list[ListedRow]]) -> list[list[ListedRow]]:
    """A job's other runs follow its first."""
    groups: dict[Hashable, list[list[ListedRow]]] = defaultdict(list)
    for block in blocks:
        subject = block[0].subject
        job = subject.run.job if subject.run else None
        groups[(subject.host.host, job) if job else block[0].key].append(block)
    return [block for group in groups.values() for block in group]


def _urgency(alert: Message) -> tuple[bool, int, str]:
    return not (alert.acked_at or alert.silenced_by), RANK[alert.severity], alert.at


def _has(words: Iterable[str], fields: Iterable[str | None]) -> bool:
    text = " ".join(filter(None, fields)).lower()
    return all(word in text for word in words)


def _words_of_alert(host: HostView, alert: Message) -> list[str | None]:
    names = [host.host, alert.job, alert.project, alert.source, alert.run, alert.task, alert.rule, alert.severity]
    return [*names, alert.short_id, alert.summary, *alert.labels.values()]


def _words_of_run(row: ListedRow, run: RunView) -> list[str | None]:
    names = [row.subject.host.host, run.job, run.project, run.source, run.run, run.status, *run.labels.values()]
    return [*names, *(task.id for task in run.tasks), *(alert.rule for alert in row.alerts)]


def _blocks_of(host: HostView, firing: list[Message], words: list[str], *, unfolded: bool) -> Iterator[list[ListedRow]]:
    """A block is a run with its tasks. A host of a fleet has a row if it is offline, or has nothing else to show."""
    needs_row = host.stale or (not host.runs and (unfolded or bool(words)))
    if host.host and needs_row and _has(words, [host.host, "offline" if host.stale else "online"]):
        yield [ListedRow(RowKind.HOST, host.host, Subject(host))]
    by_run = defaultdict(list)
    for alert in firing:
        by_run[alert.root, alert.run].append(alert)
    for run in host.runs:
        key = (host.host, run.root, run.run)
        heading = ListedRow(RowKind.RUN, key, Subject(host, run=run), run.tasks, by_run.get((run.root, run.run), ()))
        if not words or _has(words, _words_of_run(heading, run)):
            yield [heading, *_task_rows(heading, run, unfolded=unfolded)]


def _task_rows(heading: ListedRow, run: RunView, *, unfolded: bool) -> list[ListedRow]:
    """A run that is only ever one agent is one row. Tasks that ended well are folded away."""
    if is_one_agent(run):
        return []
    rows = []
    for task in run.tasks:
        alerts = [alert for alert in heading.alerts if alert.task == task.id]
        if unfolded or alerts or task.status not in _NOTHING_TO_SEE:
            subject = Subject(heading.subject.host, run=run, task=task.id)
            rows.append(ListedRow(RowKind.TASK, (heading.key, task.id), subject, [task], alerts))
    return sorted(rows, key=lambda row: (-_trouble(row), row.tasks[0].status not in TASK_ACTIVE))


def is_one_agent(run: RunView) -> bool:
    """A member of a crew has a role, even where it is the only one so far."""
    return len(run.tasks) == 1 and not run.tasks[0].role


def _is_idle(row: ListedRow) -> bool:
    run = row.subject.run
    return run is not None and run.status == RunState.IDLE and all(alert.acked_at for alert in row.alerts)


def _place(row: ListedRow, order: Order) -> tuple[float, str, str, str]:
    run = row.subject.run
    host = row.subject.host.host
    if run is None:
        return -_weight_of_host(row.subject.host, order), "", host, ""
    return -_weight(row, run, order), (run.project or "").lower(), host, run.run


def _weight_of_host(host: HostView, order: Order) -> float:
    """An offline host ranks with a high alert."""
    return RANK["high"] if host.stale and order is Order.TROUBLE else -1


def _trouble(row: ListedRow) -> int:
    """Zero unless it has an alert that nobody has acknowledged."""
    return RANK[row.alerts[0].severity] if row.alerts and not row.alerts[0].acked_at else 0


def _weight(row: ListedRow, run: RunView, order: Order) -> float:
    match order:
        case Order.TROUBLE:
            return _trouble(row) or (0 if run.status in RUN_ACTIVE else -0.5)
        case Order.SILENCE:
            return max((task.silent_s or 0 for task in run.tasks), default=0)
        case Order.CPU:
            return cpu_of(run.tasks) or 0
        case Order.MEMORY:
            return memory_of(run.tasks) or 0
        case Order.COST:
            return run.cost or 0
    return 0


class Load(NamedTuple):
    cpu: float
    memory: int


class Trends:
    """Each listed row's recent CPU and memory, for sparklines."""

    def __init__(self) -> None:
        self._loads: dict[Hashable, deque[Load]] = {}

    def update(self, rows: Iterable[ListedRow]) -> None:
        loads = {}
        for row in rows:
            memory = memory_of(row.tasks)
            if memory is not None and not row.subject.host.stale:
                loads[row.key] = self._loads.get(row.key) or deque(maxlen=_TREND_POINTS)
                loads[row.key].append(Load(cpu_of(row.tasks) or 0.0, memory))
        self._loads = loads

    def of(self, row: ListedRow) -> list[Load]:
        return list(self._loads.get(row.key, ()))
