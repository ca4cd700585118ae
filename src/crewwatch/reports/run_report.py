"""Writing one run's report: JSON, Markdown and HTML, and on request its events and task pages."""

from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from crewwatch.core.text import printable
from crewwatch.reports import charts, sections
from crewwatch.reports.analysis import Evidence, analyse
from crewwatch.reports.safe import Folder, file_name, inline, table
from crewwatch.reports.sections import Section

_EVENT_COLUMNS = ("seq", "elapsed_ms", "delta_ms", "type", "taskId", "worker_pid", "rss_bytes", "cpu_pct")


def write(
    out: Folder, evidence: Evidence, *, events: bool = False, agents: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the report, and the names of what was written."""
    report, stem = analyse(evidence), file_name(evidence.run.name)
    names = [f"{stem}.html", f"{stem}.md", f"{stem}.json"]
    summary, anomalies = sections.summary_section(report), sections.anomalies_section(report)
    details = list(sections.detail_sections(report))
    out.text(_html(evidence, report, anomalies, [*details[:2], summary, *details[2:]]), names[0])
    summary = summary._replace(rows=[*sections.headline(report).items(), *summary.rows])
    head = [f"# Run {inline(report['runId'])}", inline(sections.provenance(report), 2000)]
    out.blocks([*head, *_markdown([summary, anomalies, *details])], names[1])
    out.json(report, names[2])
    if events:
        names.append(f"{stem}.events-timeline.csv")
        out.csv(_EVENT_COLUMNS, _event_rows(evidence), names[-1])
    if agents:
        names.append(f"{stem}.agents")
        for task in report["subagents"]:
            out.blocks(_task_page(report, task), names[-1], f"{file_name(task['taskId'])}.md")
    return report, names


def _markdown(parts: Iterable[Section]) -> Iterator[str]:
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


def _event_rows(evidence: Evidence) -> Iterator[list[object]]:
    first = previous = None
    for event in evidence.events.kept():
        first, task = first or event.at, evidence.run.tasks.get(event.task)
        series = evidence.resources.series.get(event.task) if task else None
        point = series.near(event.at) if series else None
        workers = [worker.pid for worker in task.workers.values() if worker.spawned_at <= event.at] if task else []
        times = [round(1000 * (event.at - first)), round(1000 * (event.at - (previous or event.at)))]
        figures = [point.rss, round(point.cpu, 1)] if point else [None, None]
        yield [event.seq, *times, event.event, event.task, workers[-1] if workers else None, *figures]
        previous = event.at


def _html(evidence: Evidence, report: dict[str, Any], anomalies: Section, rest: list[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("crewwatch.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    drawn = charts.Charts(evidence)
    page = environment.get_template("report.html").render(
        {name: getattr(charts, name) for name in ("WIDTH", "LEFT", "RIGHT", "ROW", "PLOT")},
        name=report["runId"],
        provenance=sections.provenance(report),
        headline=sections.headline(report),
        anomalies=anomalies,
        sections=rest,
        time_ticks=drawn.time_ticks(),
        waterfall=drawn.waterfall(),
        plots=drawn.plots(),
        costs=drawn.costs(),
    )
    return printable(page)
