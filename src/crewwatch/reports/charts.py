"""The geometry of the HTML report's charts. The template draws it.

Places and widths are percentages, so that a chart fits any screen while its text keeps its size.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.statuses import TASK_ACTIVE, TurnOutcome
from crewwatch.core.model.task import Task
from crewwatch.core.model.usage import Usage
from crewwatch.core.text import flat
from crewwatch.core.units import at_least, compact, duration, epoch, money, size
from crewwatch.history.observers import Point
from crewwatch.queries.report import ReportInput, RunSpan
from crewwatch.sources.digest import RUN

_COLOURS = 8
_MAX_ROWS = 200
_LABEL_CHARS = 40
_THINNEST_BAR = 0.3
_MOST_TIME_TICKS = 6
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200, 86400)
# What each style of the timeline stands for.
_KEY = {
    "launch": "launch",
    "startup": "start-up",
    "work": "work",
    "gap": "longest silence",
    "finish": "finishing",
    "broken": "a turn that did not finish",
    "medium": "medium alert",
    "high": "high alert",
}


class Bar(NamedTuple):
    x: float
    width: float
    style: str
    tip: str


class ChartMark(NamedTuple):
    x: float
    style: str
    tip: str


class ChartRow(NamedTuple):
    label: str
    bars: list[Bar]
    marks: list[ChartMark]
    text: str = ""


class AxisTick(NamedTuple):
    place: float
    text: str


class BarChart(NamedTuple):
    title: str
    rows: list[ChartRow]
    key: dict[str, str]  # what each style stands for


class ChartLine(NamedTuple):
    label: str
    style: str
    points: str


class Plot(NamedTuple):
    title: str
    lines: list[ChartLine]
    ticks: list[AxisTick]


class _Stretch(NamedTuple):
    style: str
    start: float
    end: float


class Charts:
    def __init__(self, inputs: ReportInput) -> None:
        self._inputs = inputs
        span = inputs.span or RunSpan(0.0, 0.0)
        sampled = (series.points[-1].at for series in inputs.resources.series.values())
        self._start = span.start
        self._length = max(span.end, *sampled, span.start + 0.1) - span.start
        self._tasks = inputs.tasks()[:_MAX_ROWS]

    def _x(self, at: float) -> float:
        return round(100 * min(max((at - self._start) / self._length, 0.0), 1.0), 2)

    def _bar(self, stretch: _Stretch, name: str) -> Bar:
        x = self._x(stretch.start)
        width = max(self._x(stretch.end) - x, _THINNEST_BAR)
        return Bar(x, round(width, 2), stretch.style, f"{name}: {duration(max(0.0, stretch.end - stretch.start))}")

    def time_ticks(self) -> list[AxisTick]:
        fitting = (step for step in _TIME_STEPS if self._length / step <= _MOST_TIME_TICKS)
        step = next(fitting, self._length / _MOST_TIME_TICKS)
        offsets = (number * step for number in range(int(self._length / step) + 1))
        return [AxisTick(self._x(self._start + offset), duration(offset)) for offset in offsets]

    def waterfall(self) -> BarChart:
        rows = [
            ChartRow(flat(task.id, _LABEL_CHARS), self._bars(task), self._marks(task.id), task.status)
            for task in self._tasks
        ]
        if marks := self._marks(None):
            rows.insert(0, ChartRow(RUN, [], marks))
        used = {bar.style for row in rows for bar in row.bars} | {mark.style for row in rows for mark in row.marks}
        title = "Turns over time" if self._inputs.turns else "Tasks over time"
        return BarChart(title, rows, {style: text for style, text in _KEY.items() if style in used})

    def _bars(self, task: Task) -> list[Bar]:
        if self._inputs.turns and not task.parent:
            return self._turn_bars()
        return [self._bar(each, _KEY[each.style]) for each in self._phases(task) if each.end > each.start]

    def _turn_bars(self) -> list[Bar]:
        bars = []
        for turn in self._inputs.turns:
            style = "work" if turn.outcome in (None, TurnOutcome.FINISHED) else "broken"
            bars.append(self._bar(_Stretch(style, turn.began_at, turn.last_at), f"turn {turn.number}"))
        return bars

    def _phases(self, task: Task) -> list[_Stretch]:
        line = task.timeline
        start = line.first_started_at or task.started_at
        end = self._start + self._length if task.status in TASK_ACTIVE else task.ended_at
        if start is None or end is None:
            return []
        spawn = line.first_spawn_at or start
        work = (line.first_progress_at or end) if line.first_spawn_at else start
        finish = line.last_progress_at if task.ended_at and line.last_progress_at else end
        phases = [
            _Stretch("launch", start, spawn),
            _Stretch("startup", spawn, work),
            _Stretch("work", work, finish),
            _Stretch("finish", max(work, finish), end),
        ]
        if line.max_gap_at and line.max_gap > self._length / 10:
            phases.append(_Stretch("gap", line.max_gap_at - line.max_gap, line.max_gap_at))
        return phases

    def _marks(self, task: str | None) -> list[ChartMark]:
        """The worst is drawn last, on top."""
        messages = [alert.message for alert in reversed(self._inputs.problems) if alert.message.task == task]
        return [
            ChartMark(self._x(epoch(message.started_at) or 0.0), message.severity, f"{message.rule}: {message.summary}")
            for message in messages
        ]

    def plots(self) -> list[Plot]:
        if not self._inputs.resources.series:
            return []
        return [
            self._plot("CPU", lambda point: point.cpu, lambda value: f"{value:g}%"),
            self._plot("Memory", lambda point: point.rss, size),
        ]

    def _plot(self, title: str, value: Callable[[Point], float], words: Callable[[float], str]) -> Plot:
        series = self._inputs.resources.series
        peak = max(1.0, *(value(point) for one in series.values() for point in one.points))
        # At most four steps, each 1, 2 or 5 times a power of ten.
        power = math.pow(10, math.floor(math.log10(peak / 4)))
        step = next(factor * power for factor in (1, 2, 5, 10) if peak / (factor * power) <= 4)
        steps = math.ceil(peak / step)

        def y(amount: float) -> float:
            return round(100 * (1 - amount / (step * steps)), 1)

        styles = {LEADER: "leader"} | {task.id: _colour(number) for number, task in enumerate(self._tasks)}
        lines = []
        for owner, style in styles.items():
            if owner in series:
                points = " ".join(f"{self._x(point.at)},{y(value(point))}" for point in series[owner].points)
                lines.append(ChartLine(flat(owner, _LABEL_CHARS) or "leader", style, points))
        return Plot(title, lines, [AxisTick(y(number * step), words(number * step)) for number in range(steps + 1)])

    def costs(self) -> BarChart:
        """A bar for each task, split by model. Tokens stand in for an unknown cost."""
        is_priced = self._inputs.run.usage.known_cost is not None
        words = money if is_priced else compact

        def amount(usage: Usage) -> float:
            return usage.cost if is_priced else usage.tokens

        used = (model for task in self._tasks for model, usage in task.replies.by_model.items() if amount(usage))
        styles = {model: _colour(number) for number, model in enumerate(dict.fromkeys(used))}
        title = "Cost by task and model" if is_priced else "Tokens by task and model (the cost is unknown)"
        most = max((amount(task.usage) for task in self._tasks), default=0)
        if not most:
            return BarChart(title, [], {})
        rows = []
        for task in self._tasks:
            bars = []
            x = 0.0
            for model, usage in task.replies.by_model.items():
                if amount(usage):
                    width = round(100 * amount(usage) / most, 2)
                    bars.append(Bar(x, width, styles[model], f"{model}: {words(amount(usage))}"))
                    x += width
            rows.append(ChartRow(flat(task.id, _LABEL_CHARS), bars, [], _total(task.usage, is_priced=is_priced)))
        return BarChart(title, rows, {style: model or "unnamed model" for model, style in styles.items()})


def _colour(number: int) -> str:
    return f"c{number % _COLOURS}"


def _total(usage: Usage, *, is_priced: bool) -> str:
    if usage.is_unknown:
        return "unknown"
    return at_least(money(usage.known_cost) if is_priced else compact(usage.tokens), is_lower_bound=usage.partial)
