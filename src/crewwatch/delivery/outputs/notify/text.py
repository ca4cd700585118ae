"""The words of a notification: a burst of alerts as one short, harmless text."""

import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from crewwatch.core.alerting.messages import Message, advice, one_line
from crewwatch.core.alerting.notices import DAILY_SUMMARY
from crewwatch.core.model.facts import RANK, Severity
from crewwatch.core.text import flat

Grade = Severity | Literal["resolved"]

_MAX_LINES = 10
_MAX_SUMMARY_LINES = 50
_LINE_CHARS = 800
_HINT_CHARS = 450
_ZERO_WIDTH_SPACE = "\u200b"
# The places where a zero-width space breaks the syntax of a mention or a link.
_MARKUP = re.compile(
    r"""
      (?<=[@<])(?=\S)   # @channel, <!here>, <@123>, <https://example.org|text>
    | (?<=\])(?=\()     # [text](address)
    | (?<=:)(?=//)      # https://
    """,
    re.VERBOSE,
)
# Chat services also make links of bare host names and IPv4 addresses. These file endings are no domains.
_HOST_NAME_DOT = re.compile(
    r"(?<=\w\.)(?!(?:db|html|js|jsonl?|lock|log|service|timer|toml|tsx?|txt|ya?ml)(?![\w.-]))(?=[^\W\d_]{2}|\d+\.\d+\.\d)"
)
_ADDRESS = re.compile(r"https?://[\w./?=&%#:~+-]+")


class Notification(NamedTuple):
    title: str
    body: str
    grade: Grade  # of the worst alert


def compose(messages: Iterable[Message], fits: Callable[[Notification], bool]) -> Notification:
    """The longest text that fits. The worst alert comes first, and is the last to be shortened."""
    newest = {message.key: message for message in messages}
    ranked = sorted(newest.values(), key=lambda message: (message.state == "resolved", -RANK[message.severity]))
    if ranked[0].rule == DAILY_SUMMARY.name:
        return _daily_summary(ranked[0], fits)
    for count in range(min(len(ranked), _MAX_LINES), 0, -1):
        notification = _notification(ranked, count)
        if fits(notification):
            return notification
    # Not even one alert fits with its hint, as in an SMS. The title still says how many there are.
    line = _harmless(flat(one_line(ranked[0]), _LINE_CHARS))
    notification = notification._replace(body=line)
    line = line.removesuffix(f" id {ranked[0].short_id}")
    while line and not fits(notification):
        line = line[:-5]
        notification = notification._replace(body=f"{line}… id {ranked[0].short_id}")
    return notification


def _daily_summary(message: Message, fits: Callable[[Notification], bool]) -> Notification:
    """Its last lines matter least."""
    verdict, _, totals = flat(message.summary, _LINE_CHARS).partition(". ")
    title = _MARKUP.sub(_ZERO_WIDTH_SPACE, flat(f"{message.host}: {verdict}"))
    details = str(message.context.get("details", "")).splitlines()[:_MAX_SUMMARY_LINES]
    lines = [_harmless(flat(line, _LINE_CHARS)) for line in (totals, *details)]
    notification = Notification(title, "\n".join(lines), "low")
    while len(lines) > 1 and not fits(notification):
        del lines[-1]
        notification = notification._replace(body="\n".join([*lines, "…"]))
    return notification


def without_details(message: Message) -> Message:
    """For a service that refuses an alert's own text."""
    hint = "The service refused the full text. `crewwatch alerts` on that host shows it."
    return replace(
        message, summary="details left out", hint=hint, run=None, project=None, job=None, labels={}, context={}
    )


def _notification(ranked: list[Message], count: int) -> Notification:
    worst = ranked[0]
    title = f"{worst.host}: {worst.rule}"
    if worst.project:
        title += f" in {_harmless(flat(worst.project, 40))}"
    if worst.state == "resolved":
        title += " resolved"
    elif worst.reminder:
        title += f" (reminder {worst.reminder})"
    if len(ranked) > 1:
        title += f" and {len(ranked) - 1} more"
    several_hosts = any(message.host != worst.host for message in ranked)
    lines = []
    for message in ranked[:count]:
        line = f"{message.host}: {one_line(message)}" if several_hosts else one_line(message)
        lines.append(_harmless(flat(line, _LINE_CHARS)))
    if worst.state == "firing":
        lines[1:1] = [_harmless(f"→ {flat(advice(worst), _HINT_CHARS)}"), *_label_lines(worst)]
    if len(ranked) > count:
        lines.append(f"…and {len(ranked) - count} more. `crewwatch alerts` lists them.")
    grade: Grade = "resolved" if worst.state == "resolved" else worst.severity
    # People search by the host's name, so its dots stay as they are.
    return Notification(_MARKUP.sub(_ZERO_WIDTH_SPACE, flat(title)), "\n".join(lines), grade)


def _label_lines(message: Message) -> list[str]:
    """Labels come from settings and never from a run, so a plain address stays a link."""
    return [
        f"{name}: {value if _ADDRESS.fullmatch(value) else _harmless(value)}" for name, value in message.labels.items()
    ]


def _harmless(text: str) -> str:
    """Text that reads the same, but mentions nobody and forms no link."""
    return _HOST_NAME_DOT.sub(_ZERO_WIDTH_SPACE, _MARKUP.sub(_ZERO_WIDTH_SPACE, text))
