"""Jobs in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from crewwatch.core.alerting.messages import JobRunView, JobView
from crewwatch.core.text import printable
from crewwatch.core.units import duration, plural
from crewwatch.jobs import words
from crewwatch.jobs.overview import SHOWN_RUNS
from crewwatch.reports.terminal import STYLES, columns, plain

_COLOURS = {"done": "green", "unfinished": "yellow", "failed": "red", "missed": "red", "running": "cyan"}
_SHORTEST_NAME = 16
_SHORTEST_STRIP = 6
_MOST_SUGGESTIONS = 3
_KEY = "✓ done  ! unfinished  ✗ failed  - cancelled  ? unknown  ▸ running"


def all_jobs(jobs: Sequence[JobView], period: str, wall: float, width: int) -> Iterator[RenderableType]:
    yield Text.assemble((f"{words.verdict(jobs)}.", "bold"), f" {period}: {words.totals(jobs)}.")
    yield Text()
    names = [f"{job.host}/{name}" if job.host else name for name, job in zip(words.names(jobs), jobs, strict=True)]
    yield _table(jobs, names, wall, width)
    if any(job.recent for job in jobs):
        yield Text(_KEY, "dim")
    if troubled := [(name, job) for name, job in zip(names, jobs, strict=True) if job.needs_you and job.alerts]:
        yield Text()
        yield _alerts(troubled)
    yield from _suggestions(jobs)


def one_job(job: JobView, period: str, wall: float) -> Iterator[RenderableType]:
    where = [job.host, job.project if job.project != job.job else None, job.source, job.user, job.unit]
    yield Text(" ").join([plain(job.job, "bold"), plain(", ".join(filter(None, where)), "dim")])
    yield plain(f"{period}: {words.totals([job])}.")
    if job.schedule and job.next_due_at:
        due = words.when(job.next_due_at, wall)
        yield plain(f"Schedule: {job.schedule}. {'It missed' if job.is_missed else 'Next start:'} {due}.")
    if job.alerts:
        yield Text()
        yield _alerts([("", job)], every_alert=True)
    if job.recent:
        yield Text()
        table = columns("START", "TOOK", "OUTCOME", "COST", "RUN", wrap=["RUN"], right=["TOOK", "COST"])
        for run in job.recent:
            cost = "?" if run.cost is None else f"${run.cost:,.2f}"
            outcome = _coloured(words.outcome_words(run.outcome, run.reason))
            start = words.when(run.started_at, wall)
            table.add_row(plain(start), plain(duration(run.duration_s)), outcome, plain(cost), plain(run.run, "dim"))
        yield table
    yield from _suggestions([job])


def _table(jobs: Sequence[JobView], names: Sequence[str], wall: float, width: int) -> Table:
    """On a narrow screen the strips get shorter, and then the names."""
    headers = ("JOB", "LAST RUN", "AT", "RECENT", "DONE", "COST", "NEXT")
    rows = [_cells(name, job, wall) for name, job in zip(names, jobs, strict=True)]
    widths = [max(len(header), *(row[column].cell_len for row in rows)) for column, header in enumerate(headers)]
    name_width, strip_width = widths[0], widths[3]
    room = width - (sum(widths) - name_width - strip_width) - len(headers)
    strip_width = min(strip_width, max(_SHORTEST_STRIP, room - name_width))
    name_width = max(room - strip_width, _SHORTEST_NAME)
    filled = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    table = columns(*(headers[column] for column in filled), right=["AT", "DONE", "COST"])
    for row in rows:
        row[0].truncate(name_width, overflow="ellipsis")
        row[3] = row[3][max(0, len(row[3]) - strip_width) :]
        table.add_row(*(row[column] for column in filled))
    return table


def _cells(name: str, job: JobView, wall: float) -> list[Text]:
    due = words.when(job.next_due_at, wall) if job.next_due_at else ""
    at = words.when(job.last_run_at, wall) if job.last_run_at else ""
    return [
        plain(name, "bold" if job.needs_you else ""),
        _coloured(words.state_of(job)),
        plain(due if job.is_missed else at),
        _strip(job.recent[-SHOWN_RUNS:]),
        plain(f"{job.done}/{job.runs}" if job.runs else ""),
        plain(words.cost_of([job]) if job.runs else ""),
        plain("late", "red") if job.is_missed else plain("due" if words.is_due(job, wall) else due),
    ]


def _coloured(state: str) -> Text:
    return plain(state, _COLOURS.get(state.partition(":")[0], "dim"))


def _strip(runs: Sequence[JobRunView]) -> Text:
    return Text().join(Text(words.sign(run), _COLOURS.get(run.outcome or "running", "dim")) for run in runs)


def _alerts(jobs: Sequence[tuple[str, JobView]], *, every_alert: bool = False) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, job in jobs:
        for alert in job.alerts if every_alert else job.alerts[:1]:
            owner = job.host if name and alert.summary.startswith(f"{job.job} ") else name
            parts = [plain(f"{owner}:", "bold")] if owner else []
            parts.append(plain(alert.summary))
            if alert.acked_at:
                parts.append(plain("(acked)", "cyan"))
            if len(job.alerts) > 1 and not every_alert:
                parts.append(plain(f"(and {plural(len(job.alerts) - 1, 'more alert')})", "dim"))
            text = Text(" ").join(parts)
            if every_alert:
                text.append("\n").append(plain(f"→ {alert.hint}", "dim"))
            table.add_row(plain(alert.short_id, STYLES["acked" if alert.acked_at else alert.severity]), text)
    return table


def _suggestions(jobs: Sequence[JobView]) -> Iterator[Text]:
    periodic = [job for job in jobs if job.suggested_settings and not job.host]
    if not periodic:
        return
    yield Text()
    looks = "job looks" if len(periodic) == 1 else "jobs look"
    yield plain(f"{len(periodic)} {looks} periodic. To be paged for a missed start, add to the settings:")
    headings: set[str] = set()
    for job in periodic[:_MOST_SUGGESTIONS]:
        heading, _, settings = (job.suggested_settings or "").partition("\n")
        if heading in headings:
            heading = f"{heading[:-1]}-{len(headings) + 1}]"
        headings.add(heading)
        # A line that was wrapped could not be pasted.
        yield Text(printable(f"\n{heading}\n{settings}"), "cyan", no_wrap=True, overflow="ignore")
    if len(periodic) > _MOST_SUGGESTIONS:
        yield plain("`crewwatch jobs NAME` prints the settings for each of the others.", "dim")
