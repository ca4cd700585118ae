"""Writing one run's report: JSON, Markdown and HTML, and on request its events and task pages."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2

from crewwatch.core.model.facts import Logged
from crewwatch.core.text import printable
from crewwatch.queries.report import ReportInput
from crewwatch.reports import charts, sections
from crewwatch.reports.analysis import analyse
from crewwatch.reports.safe import OutputFolder, file_name, inline, table
from crewwatch.reports.sections import ReportSection

_EVENT_COLUMNS = ("seq", "elapsed_ms", "delta_ms", "type", "taskId", "worker_pid", "rss_bytes", "cpu_pct")


class WrittenReport(NamedTuple):
    report: dict[str, Any]
    names: list[str]  # of the files and folders


def write(out: OutputFolder, inputs: ReportInput, *, events: bool = False, agents: bool = False) -> WrittenReport:
    report = analyse(inputs)
    stem = file_name(inputs.run.name)
    out.text(_html(inputs, report), f"{stem}.html")
    out.blocks(_page(report), f"{stem}.md")
    out.json(report, f"{stem}.json")
    names = [f"{stem}.html", f"{stem}.md", f"{stem}.json"]
    if events:
        timeline = f"{stem}.events-timeline.csv"
        out.csv(_EVENT_COLUMNS, _event_rows(inputs), timeline)
        names.append(timeline)
    if agents:
        folder = f"{stem}.agents"
        for task in report["subagents"]:
            out.blocks(_task_page(report, task), folder, f"{file_name(task['taskId'])}.md")
        names.append(folder)
    return WrittenReport(report, names)


def _page(report: dict[str, Any]) -> Iterator[str]:
    yield f"# {inline(sections.title(report))}"
    yield inline(_subtitle(report))
    yield f"## {inline(report['verdict']['text'])}"
    if (verdict := report["verdict"])["outcome"]:
        yield inline(f"Outcome: {verdict['outcome']} ({verdict['reason']}): {verdict['evidence']}.")
    yield inline(sections.provenance(report), 2000)
    summary = sections.summary_section(report)
    yield from _markdown([summary._replace(rows=[*sections.headline(report).items(), *summary.rows])])
    if report["turns"]:
        yield from _markdown([sections.turns_section(report)])
    yield from _markdown(
        [
            sections.anomalies_section(report),
            sections.recommendations_section(report),
            sections.live_alerts_section(report),
            *sections.detail_sections(report),
        ]
    )


def _subtitle(report: dict[str, Any]) -> str:
    return f"{sections.date(report['summary']['startedAt'])} · {report['source']['framework']} · {report['runId']}"


def _markdown(parts: Iterable[ReportSection]) -> Iterator[str]:
    for section in parts:
        yield f"## {section.title}"
        if section.rows:
            yield table(section.headers, section.rows)
        if section.note:
            yield inline(section.note, 2000)


def _task_page(report: dict[str, Any], task: dict[str, Any]) -> Iterator[str]:
    yield f"# Task {inline(task['taskId'])} of {inline(report['runId'])}"
    attempts = [
        [
            attempt["model"],
            {True: "worked", False: "failed", None: "in flight"}[attempt["success"]],
            attempt.get("error", ""),
        ]
        for attempt in task["modelAttempts"]
    ]
    yield from _markdown(
        [
            sections.anomalies_section(report, task["taskId"]),
            *sections.task_sections([task]),
            sections.listed("Model attempts", ["Model", "Outcome", "Error"], attempts),
        ]
    )


def _event_rows(inputs: ReportInput) -> Iterator[list[object]]:
    first_at = None
    previous_at = None
    for event in inputs.events.kept():
        first_at = first_at or event.at
        elapsed_ms = round(1000 * (event.at - first_at))
        delta_ms = round(1000 * (event.at - (previous_at or event.at)))
        yield [event.seq, elapsed_ms, delta_ms, event.event, event.task, *_worker_cells(inputs, event)]
        previous_at = event.at


def _worker_cells(inputs: ReportInput, event: Logged) -> list[object]:
    """The pid, memory and CPU of the event's task at that time."""
    task = inputs.run.tasks.get(event.task)
    if task is None:
        return [None, None, None]
    pids = [worker.pid for worker in task.workers.values() if worker.spawned_at <= event.at]
    pid = pids[-1] if pids else None
    series = inputs.resources.series.get(task.id)
    point = series.near(event.at) if series else None
    return [pid, point.rss, round(point.cpu, 1)] if point else [pid, None, None]


def _html(inputs: ReportInput, report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("crewwatch.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    drawn = charts.Charts(inputs)
    page = environment.get_template("report.html").render(
        title=sections.title(report),
        date=sections.date(report["summary"]["startedAt"]),
        subtitle=_subtitle(report),
        verdict=report["verdict"],
        provenance=sections.provenance(report),
        headline=sections.headline(report),
        turns=sections.turns_section(report) if report["turns"] else None,
        sections=[
            sections.summary_section(report),
            sections.anomalies_section(report),
            sections.live_alerts_section(report),
            *sections.detail_sections(report),
        ],
        time_ticks=drawn.time_ticks(),
        waterfall=drawn.waterfall(),
        plots=drawn.plots(),
        costs=drawn.costs(),
    )
    return printable(page)
