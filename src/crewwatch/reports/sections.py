"""A report's sections as plain tables, which the Markdown and the HTML both show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from crewwatch.core.model.statuses import RUN_ACTIVE, CostBasis
from crewwatch.core.text import flat
from crewwatch.core.units import at_least, duration, money, plural, size
from crewwatch.sources.digest import NONE, Json

_PHASES = {"launch": "Launch", "startup": "Start-up", "activeWork": "Work", "drain": "Drain", "total": "Total"}
_TOKEN_KINDS = ("input", "output", "cacheRead", "cacheWrite")
_STATISTICS = ("peak", "p95", "avg")
_RESOURCE_HEADERS = ("Memory peak", "p95", "Mean", "CPU peak", "p95", "Mean")
_MAX_PROCESSES = 40
_TITLE_CHARS = 100
_TOOLS_NAMED = 4


class ReportSection(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""  # said under the table, or instead of an empty one


def millis(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{value:.0f}ms" if value < 1000 else duration(value / 1000)


def cost_of(task: Json) -> str:
    return _dollars(task["cost"]["total"], task["costBasis"], is_lower_bound=task["lowerBounds"])


def _dollars(cost: float, basis: str, *, is_lower_bound: bool) -> str:
    if basis == CostBasis.UNKNOWN:
        return money(None)
    text = at_least(money(cost), is_lower_bound=is_lower_bound)
    return f"{text} (estimated)" if basis == CostBasis.ESTIMATED else text


def _token_count(usage: Json, kind: str, *, is_lower_bound: bool) -> str:
    if is_lower_bound and not usage["totalTokens"]:
        return "unknown"
    return at_least(f"{usage[kind]:,}", is_lower_bound=is_lower_bound)


def title(report: Json) -> str:
    """The project and the first line of the goal."""
    summary = report["summary"]
    goal = flat((summary["goal"] or "").strip().partition("\n")[0], _TITLE_CHARS)
    if not goal:
        goal = f"{report['source']['framework']} {'conversation' if report['turns'] else 'run'}"
    return f"{summary['project']}: {goal}" if summary["project"] else goal


def date(moment: str | None) -> str:
    """`2026-12-25 17:02 UTC`."""
    return f"{moment[:10]} {moment[11:16]} UTC" if moment else "date unknown"


def provenance(report: Json) -> str:
    source = report["source"]
    facts = "the run's files" if source["facts"] == "files" else "crewwatch's store"
    samples = {None: "no samples of CPU or memory", "store": "samples from crewwatch's store"}
    text = f"Made from {facts}, with {samples.get(source['samples'], 'samples from ' + str(source['samples']))}."
    if report["summary"]["status"] in RUN_ACTIVE:
        text += " The run has not ended, so this is the picture so far."
    if source["recordsLost"]:
        text += " Part of its log is lost, so counts and phases may fall short."
    if source["usageMissing"]:
        text += " Some of its model calls were not recorded, so tokens and cost are lower bounds."
    if source["skippedLines"]:
        text += f" {plural(source['skippedLines'], 'malformed line')} skipped."
    return text + "".join(f" {where} cannot be read: {reason}." for where, reason in source["unreadable"].items())


def headline(report: Json) -> dict[str, str]:
    summary = report["summary"]
    turns = report["turns"]
    partial = report["source"]["lowerBounds"]
    figures = {"Status": summary["status"], "Wall time": millis(summary["wallMs"])}
    if summary["resumes"]:
        figures["Status"] += f", after {plural(summary['resumes'], 'resume')}"
    if turns:
        figures["Turns"] = str(turns[-1]["turn"])
    else:
        figures["Tasks"] = str(summary["subagentCount"])
    figures["Tokens"] = _token_count(summary["totalTokens"], "totalTokens", is_lower_bound=partial)
    figures["Cost"] = _dollars(summary["totalCost"], summary["costBasis"], is_lower_bound=partial)
    return figures


def _throughput(report: Json) -> str:
    """A conversation spends most of its time waiting for prompts, so it has none."""
    if report["turns"]:
        return ""
    summary = report["summary"]
    events = f"{summary['eventsPerSec']} events a second"
    if report["source"]["usageMissing"]:
        return events
    return f"{summary['tokensPerSec']} output tokens and {events}"


def summary_section(report: Json) -> ReportSection:
    summary = report["summary"]
    rows = {
        "Started": summary["startedAt"],
        "Workflow": summary["workflow"],
        "Goal": summary["goal"],
        "Models": ", ".join(summary["modelBreakdown"]),
        "Throughput": _throughput(report),
        "Root": report["source"]["root"],
    }
    return ReportSection("Summary", ["", ""], [[name, value] for name, value in rows.items() if value])


def anomalies_section(report: Json, task: str | None = None) -> ReportSection:
    rules = {item["id"]: item["category"] for item in report["anomalies"]}
    rows = [
        [item["severity"].lower(), item["category"], item["subagent"], item["message"], rules.get(item["mutedBy"], "")]
        for item in report["anomalies"]
        if task in {None, item["subagent"]}
    ]
    return listed("Anomalies", ["Severity", "Rule", "Task", "What happened", "Muted by"], rows)


def turns_section(report: Json) -> ReportSection:
    turns = report["turns"]
    rows = [
        [
            turn["turn"],
            date(turn["startedAt"]),
            millis(turn["durationMs"]),
            _turn_ending(turn),
            turn["replies"],
            _turn_work(turn),
            f"{turn['usage']['totalTokens']:,}",
            money(turn["cost"]),
        ]
        for turn in turns
    ]
    notes = []
    if turns[0]["turn"] > 1:
        notes.append(f"These are the last {len(turns):,} turns.")
    if abs(sum(turn["cost"] or 0 for turn in turns) - report["summary"]["totalCost"]) >= 0.01:
        notes.append("The total cost is not their sum: an agent may report its own figure only for the whole.")
    headers = ["Turn", "Began", "Took", "Ended", "Replies", "Calls", "Tokens", "Cost"]
    return ReportSection("Turns", headers, rows, " ".join(notes))


def _turn_ending(turn: Json) -> str:
    ending: str = (turn["outcome"] or "not recorded").replace("_", " ")
    if turn["error"]:
        return f"{ending}: {turn['error']}"
    if turn["apiErrors"]:
        return f"{ending}, after {plural(turn['apiErrors'], 'failed request')}"
    return ending


def _turn_work(turn: Json) -> str:
    tools = list(turn["tools"].items())
    parts = [f"{count} {name}" for name, count in tools[:_TOOLS_NAMED]]
    if others := sum(count for _, count in tools[_TOOLS_NAMED:]):
        parts.append(f"{others} other")
    if turn["subagents"]:
        parts.append(plural(len(turn["subagents"]), "subagent"))
    return ", ".join(parts) or NONE


def task_sections(tasks: list[Json]) -> list[ReportSection]:
    return [_phases_section(tasks), _usage_section(tasks), _resources_section(tasks)]


def _phases_section(tasks: list[Json]) -> ReportSection:
    return ReportSection(
        "Tasks and phases",
        ["Task", "Role", "Status", *_PHASES.values(), "Longest gap"],
        [
            [task["taskId"], task["role"], task["status"]]
            + [millis(task["timeline"]["phases"][phase]) for phase in _PHASES]
            + [millis(task["timeline"]["maxGap"])]
            for task in tasks
        ],
    )


def _usage_section(tasks: list[Json]) -> ReportSection:
    return ReportSection(
        "Tokens, cost and models",
        [
            "Task",
            "Input",
            "Output",
            "Cache read",
            "Cache write",
            "Cost",
            "Replies",
            "Errors",
            "Tools",
            "Spawns",
            "Models",
        ],
        [
            [
                task["taskId"],
                *(_token_count(task["usage"], kind, is_lower_bound=task["lowerBounds"]) for kind in _TOKEN_KINDS),
                cost_of(task),
                task["assistantMsgs"],
                task["apiErrors"],
                task["tools"],
                task["spawnCount"],
                _chain(task),
            ]
            for task in tasks
        ],
    )


def _resources_section(tasks: list[Json]) -> ReportSection:
    sampled = [task["resource"] for task in tasks if task["resource"] and task["resource"]["attributed"]]
    return ReportSection(
        "Resources by task",
        ["Task", *_RESOURCE_HEADERS, "CPU time"],
        [
            [
                item["taskId"],
                *(size(item[f"{kind}RssBytes"]) for kind in _STATISTICS),
                *(f"{item[f'{kind}CpuPct']:.0f}%" for kind in _STATISTICS),
                duration(item["cpuSeconds"]),
            ]
            for item in sampled
        ],
        "Each task's processes are summed in each sample. 100% is one core." if sampled else "No samples.",
    )


def _chain(task: Json) -> str:
    marks = {True: "", False: " ✗", None: " …"}
    return (
        " → ".join(attempt["model"] + marks[attempt["success"]] for attempt in task["modelAttempts"]) or task["model"]
    )


def listed(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]], empty: str = "None.") -> ReportSection:
    return ReportSection(title, headers, rows, "" if rows else empty)


def recommendations_section(report: Json) -> ReportSection:
    return listed(
        "Recommendations", ["Rule", "What to do"], [text.split(": ", 1) for text in report["recommendations"]]
    )


def live_alerts_section(report: Json) -> ReportSection:
    rows = [
        [date(alert["started_at"]), alert["severity"], alert["rule"], alert["summary"], _state(alert)]
        for alert in report["alerts"]
    ]
    headers = ["Began", "Severity", "Rule", "Summary", "State"]
    return listed("Alerts raised live", headers, rows, "None is stored for this run.")


def _state(alert: Json) -> str:
    if alert["muted_by"]:
        return "muted"
    return "announced" if alert["kind"] == "finding" else str(alert["state"])


def detail_sections(report: Json) -> Iterator[ReportSection]:
    """A conversation has no phases, graph or event log."""
    tasks = report["subagents"]
    if not report["turns"]:
        yield _phases_section(tasks)
    yield _usage_section(tasks)
    yield _resources_section(tasks)
    if report["resources"]:
        yield _processes_section(report["resources"]["byPid"])
    if not report["turns"]:
        yield from _log_sections(report)


def _log_sections(report: Json) -> Iterator[ReportSection]:
    yield _graph_section(report["graph"])
    yield listed("Tasks with empty output", ["Task"], [[task] for task in report["emptyOutputs"]])
    yield listed(
        "Problems",
        ["Rank", "Type", "Task", "Detail"],
        [[item["severity"], item["type"], item["taskId"] or NONE, item["message"]] for item in report["problems"]],
    )
    yield listed(
        "Bottlenecks",
        ["Task", "Phase", "Took", "What"],
        [[item["taskId"], item["phase"], millis(item["durationMs"]), item["label"]] for item in report["bottlenecks"]],
    )
    yield listed(
        "Longest gaps",
        ["Gap", "Ended at", "By event", "Task"],
        [
            [millis(gap["deltaMs"]), millis(gap["elapsedMs"]), gap["type"], gap["taskId"] or NONE]
            for gap in report["eventTimeline"]["topGaps"]
        ],
    )
    yield listed("Events", ["Type", "Count"], Counter(report["typeCounts"]).most_common())


def _processes_section(processes: list[Json]) -> ReportSection:
    largest = sorted(processes, key=lambda item: -item["peakRss"])[:_MAX_PROCESSES]
    rows = [
        [
            item["pid"],
            item["name"],
            item["taskId"] or "(leader)",
            *(size(item[f"{kind}Rss"]) for kind in _STATISTICS),
            *(f"{item[f'{kind}Cpu']:.0f}%" for kind in _STATISTICS),
        ]
        for item in largest
    ]
    note = f"The {len(largest)} largest of {len(processes)}." if len(largest) < len(processes) else ""
    return ReportSection("Resources by process", ["Pid", "Name", "Task", *_RESOURCE_HEADERS], rows, note)


def _graph_section(graph: Json) -> ReportSection:
    path = graph["criticalPath"]
    rows = [
        [task["taskId"], ", ".join(task["dependsOn"]) or NONE, task["queue"], "yes" if task["taskId"] in path else ""]
        for task in graph["tasks"]
    ]
    note = f"Critical path: {' → '.join(path) or NONE} ({millis(graph['criticalPathMs'])})."
    return ReportSection("Task graph", ["Task", "Depends on", "Queue", "Critical"], rows, note)
