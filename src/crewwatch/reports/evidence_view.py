"""The evidence on an alert or a run, as `show` prints it and `top` opens it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from crewwatch.core.alerting.messages import Message, RunView, TaskView, label_line
from crewwatch.core.evidence import Evidence, QuotedCall, QuotedProcess, Related
from crewwatch.core.model.statuses import TASK_ACTIVE
from crewwatch.core.text import flat, printable
from crewwatch.core.units import duration, epoch, size
from crewwatch.reports import figures
from crewwatch.reports.terminal import STYLES, grade_of

_GUTTER = 10
_NARROWEST = 40
_WHOLE = 10**5
_OUTCOME_STYLES = {"done": "green", "unfinished": "yellow", "failed": "red"}
# Only for measuring and wrapping text.
_RULER = Console()


@dataclass
class _PagePart:
    """A labelled block. On a short screen it may be cut down to `least` lines."""

    label: str
    lines: list[Text]
    least: int = 1
    keeps_end: bool = False
    is_cut: bool = False

    def cut(self) -> None:
        del self.lines[0 if self.keeps_end else -1]
        self.is_cut = True


def lines(
    evidence: Evidence, wall: float, width: int, rows: int | None = None, *, for_more: str = "--full"
) -> list[Text]:
    """With `rows`, it is cut to fit one screen. Commands and paths are never cut, so they may exceed `width`."""
    width = max(width, _NARROWEST)
    head = list(_head(evidence, wall, width))
    parts = [part for part in _parts(evidence, wall, width - _GUTTER, brief=rows is not None) if part.lines]
    foot = []
    if rows is not None and _height(parts, width) + len(head) > rows:
        foot.append(Text(f"Cut to fit the screen: {for_more} shows all of it.", "dim"))
        _fit(parts, width, rows - len(head) - len(foot))
    body = []
    for part in parts:
        for number, line in enumerate(part.lines):
            label = "" if number else part.label
            body.append(Text.assemble((label.ljust(_GUTTER), "bold cyan"), line))
    return [*head, *body, *foot]


def _height(parts: Sequence[_PagePart], width: int) -> int:
    return sum(1 + (_GUTTER + line.cell_len - 1) // width for part in parts for line in part.lines)


def _fit(parts: Sequence[_PagePart], width: int, rows: int) -> None:
    """The block with most to spare gives way first."""
    for part in parts:
        while len(part.lines) > max(rows, part.least):
            part.cut()
    while parts and _height(parts, width) > rows:
        longest = max(parts, key=lambda part: len(part.lines) - part.least)
        if len(longest.lines) <= longest.least:
            break
        longest.cut()
    for part in parts:
        if part.is_cut and not part.keeps_end:
            part.lines[-1].truncate(width - _GUTTER - 2, overflow="ellipsis")
            if not part.lines[-1].plain.endswith("…"):
                part.lines[-1].append(" …", "dim")


def _wrapped(text: str, width: int, style: str = "") -> list[Text]:
    paragraphs = [line.rstrip().expandtabs(4) for line in printable(text).splitlines() if line.strip()]
    return [line for paragraph in paragraphs for line in Text(paragraph, style).wrap(_RULER, width)]


def _one_line(text: Text, width: int) -> Text:
    text.truncate(width, overflow="ellipsis")
    return text


def _head(evidence: Evidence, wall: float, width: int) -> Iterator[Text]:
    alert = evidence.alert
    if alert:
        grade = grade_of(alert, evidence.muted_by)
        place = f"in {alert.project} on {alert.host}" if alert.project else f"on {alert.host}"
        title = Text.assemble((grade.upper(), STYLES[grade]), " ", (flat(f"{alert.rule} {place}"), "bold"))
        notes = [_ago(alert.started_at, wall), *_marks(alert), alert.short_id]
        if evidence.muted_by:
            notes.append(f"muted by {_muter(evidence.muted_by, evidence)}")
        yield from title.append(f"  {flat(', '.join(notes))}", "dim").wrap(_RULER, width)
        yield from _wrapped(alert.summary, width)
        yield from _wrapped(f"→ {alert.hint}", width)
        yield from _wrapped(label_line(alert), width, "dim")
    elif run := evidence.run:
        title = Text.assemble((flat(run.project or run.run), "bold"), " ", flat(figures.run_state(run)))
        if run.started_at:
            title.append(f"  began {_ago(run.started_at, wall)}", "dim")
        yield _one_line(title, width)
    for note in evidence.notes:
        yield from _wrapped(note, width, "yellow")


def _ago(moment: str, wall: float) -> str:
    return f"{duration(int(max(0.0, wall - (epoch(moment) or wall))))} ago"


def _marks(alert: Message) -> list[str]:
    """Those that its grade does not say."""
    return ["silenced"] if alert.silenced_by else []


def _muter(muted_by: str, evidence: Evidence) -> str:
    known = [related.alert for related in evidence.related]
    if evidence.alert:
        known.append(evidence.alert)
    return next((alert.rule for alert in known if alert.id == muted_by), muted_by)


def _parts(evidence: Evidence, wall: float, width: int, *, brief: bool) -> Iterator[_PagePart]:
    if run := evidence.run:
        yield _PagePart("Run", _run_lines(run, width, with_state=evidence.alert is not None), least=_WHOLE)
    if run and run.outcome:
        outcome = f"{run.outcome} ({run.reason}): {evidence.outcome_evidence}"
        yield _PagePart("Outcome", _wrapped(outcome, width, _OUTCOME_STYLES.get(run.outcome, "")), least=_WHOLE)
    yield _PagePart("Goal", _wrapped(evidence.goal or "", width))
    if run:
        tasks = sorted(run.tasks, key=lambda task: (task.id != evidence.task, task.status not in TASK_ACTIVE))
        yield _PagePart("Tasks", [_task_line(task, width, is_shown=task.id == evidence.task) for task in tasks])
    yield _PagePart("Error", _wrapped(evidence.error or "", width, "red"), least=4)
    calls = [line for call in evidence.calls for line in _call_lines(call, wall, width, brief=brief)]
    yield _PagePart("Calls", calls, least=max(4, _since_last_cycle(evidence.calls)), keeps_end=True)
    yield _PagePart("Answer", _wrapped(evidence.answer or "", width), least=3, keeps_end=True)
    yield _PagePart("Changed", _wrapped(", ".join(map(_verbatim, evidence.changed_files)), width), least=2)
    processes = _own_first(evidence.processes, evidence.task) if brief else evidence.processes
    yield _PagePart("Processes", [_process_line(process, width) for process in processes], least=3)
    related = [_related_line(related, evidence, width) for related in evidence.related]
    yield _PagePart("Alerts", related)
    files = evidence.files[-1:] if brief else evidence.files
    yield _PagePart("Files", [Text(_verbatim(path), "dim") for path in files])
    commands = [
        Text.assemble((f"{command.purpose}: ", "dim"), (_verbatim(command.text), "bold"))
        for command in evidence.commands
    ]
    yield _PagePart("Commands", commands, least=_WHOLE)


def _verbatim(text: str) -> str:
    """Spaces are kept, because they matter in a path."""
    return printable(text).replace("\n", "\ufffd").replace("\t", "\ufffd")


def _run_lines(run: RunView, width: int, *, with_state: bool) -> list[Text]:
    facts = [run.source, f"{figures.tokens(run)} tokens", "cost unknown" if run.cost is None else figures.cost(run)]
    if with_state:
        facts.insert(1, figures.run_state(run))
    return list(Text.assemble(flat(", ".join(facts)), " ", (flat(run.run), "dim")).wrap(_RULER, width))


def _task_line(task: TaskView, width: int, *, is_shown: bool) -> Text:
    facts = [figures.doing(task)]
    if task.silent_s is not None:
        facts.append(f"silent for {duration(int(task.silent_s))}")
    if task.model and is_shown:
        facts.append(task.model)
    line = Text.assemble((flat(task.id), "bold" if is_shown else ""), ": ", flat(", ".join(facts)))
    if not is_shown:
        line.stylize("dim")
    return _one_line(line, width)


def _since_last_cycle(calls: Sequence[QuotedCall]) -> int:
    """How many lines it takes to show a cycle that is still going, or has only just ended."""
    lengths = [len(calls) - place for place, call in enumerate(calls) if call.repeats > 1]
    return max((length for length in lengths if length <= 8), default=0)


def _call_lines(call: QuotedCall, wall: float, width: int, *, brief: bool) -> list[Text]:
    line = Text()
    if call.at:
        line.append(f"{figures.clock(call.at, wall)} ", "dim")
    if call.repeats > 1:
        line.append(f"↻ {call.repeats}x ", "bold yellow")
    line.append(f"{flat(call.tool, 40)} ", "bold").append(flat(call.command, _WHOLE))
    result = _result(call)
    if not brief:
        rest = [Text("  ").append(part) for part in result.wrap(_RULER, width - 2)]
        return [*line.wrap(_RULER, width), *rest]
    # The result gets what the command leaves, and at least two fifths of the line.
    room = width - 1 - min(result.cell_len, 2 * width // 5)
    return [_one_line(Text.assemble(_one_line(line, room), " ", result), width)]


def _result(call: QuotedCall) -> Text:
    if call.result is None:
        return Text("… no result", "yellow")
    words = flat(call.result, _WHOLE) or "(empty)"
    return Text(f"✗ {words}", "red") if call.failed else Text(f"→ {words}", "dim")


def _own_first(processes: Sequence[QuotedProcess], task: str | None) -> list[QuotedProcess]:
    """The leader and the task's own tree come first, so that they are the last to be cut."""
    return sorted(processes, key=lambda process: (process.task is not None, process.task != task))


def _process_line(process: QuotedProcess, width: int) -> Text:
    figures_of = f"{process.pid:<7} {process.cpu_pct:3.0f}% {size(process.rss_bytes):>6} "
    owner = f" ({flat(process.task or 'leader', 30)})"
    line = Text(figures_of + "  " * min(process.depth, 8) + flat(process.command or process.name, _WHOLE))
    return Text.assemble(_one_line(line, width - cell_len(owner)), (owner, "dim"))


def _related_line(related: Related, evidence: Evidence, width: int) -> Text:
    alert = related.alert
    grade = grade_of(alert, related.muted_by)
    notes = _marks(alert)
    if related.muted_by:
        notes.append(f"muted by {_muter(related.muted_by, evidence)}")
    line = Text.assemble((alert.short_id, "dim"), " ", (grade, STYLES[grade]), " ", (flat(alert.rule), "bold"))
    if notes:
        line.append(f" ({flat(', '.join(notes))})", "dim")
    return _one_line(line.append(f": {flat(alert.summary, 600)}"), width)
