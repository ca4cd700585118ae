"""What would have been announced for the runs on disk."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message
from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Severity
from crewwatch.history.recording import Tape
from crewwatch.history.runs import readable_runs
from crewwatch.history.tapes import PastOutcome, play
from crewwatch.sources.base import Listed, Source, pieces
from crewwatch.sources.io.files import why
from crewwatch.sources.repositories import repository_of

# Tapes that take more than this go to a temporary file.
_IN_MEMORY = 2**24
_PIECE = 2**22


class RuleTotal(NamedTuple):
    """Each alert counts once, at the highest severity that it reached."""

    rule: str
    high: int
    medium: int
    low: int


class Backtest(NamedTuple):
    runs: int
    agent_hours: float
    alerts: list[Message]
    unreadable: dict[str, str]
    outcomes: list[PastOutcome]

    def totals(self) -> list[RuleTotal]:
        """The rules with the most pages first."""
        grades: dict[str, list[Severity]] = {}
        for message in {message.id: message for message in self.alerts}.values():
            grades.setdefault(message.rule, []).append(message.severity)
        totals = [
            RuleTotal(rule, found.count("high"), found.count("medium"), found.count("low"))
            for rule, found in grades.items()
        ]
        return sorted(totals, key=lambda total: (-total.high, -total.medium, -total.low, total.rule))


def run(
    sources: dict[str, Source],
    settings: Settings,
    since: float,
    progress: Callable[[Sequence[Listed]], Iterable[Listed]],
) -> Backtest:
    listing, unreadable = readable_runs(sources)
    tapes = []
    with SpooledTemporaryFile(_IN_MEMORY) as file:
        for listed in progress([listed for listed in listing if listed.written_at >= since]):
            source = sources[listed.key.source]
            tape = Tape(listed.key, file)
            tape.record(_facts(source, listed, unreadable), time.time(), in_order=source.reads_in_order)
            if tape:
                tapes.append(tape)
        result = play(tapes, settings.policy(), settings.watch.host, since)
    return Backtest(len(tapes), result.agent_seconds / 3600, result.alerts, unreadable, result.outcomes)


def _facts(source: Source, listed: Listed, unreadable: dict[str, str]) -> Iterator[f.Fact]:
    """What cannot be read now was not a blind spot at the time, so it is noted in `unreadable` and raises nothing."""
    folder = None
    try:
        with contextlib.closing(source.open(listed.key, None)) as reader:
            for fact in chain.from_iterable(pieces(reader, _PIECE)):
                if not isinstance(fact, f.BlindSpot):
                    yield fact
                elif fact.reason:
                    unreadable[f"{listed.name}: {fact.where}"] = fact.reason
                if isinstance(fact, f.RunStatus) and fact.folder != folder:
                    folder = fact.folder
                    yield from filter(None, [repository_of(listed.key, folder)])
    except OSError as error:
        unreadable[listed.name] = why(error)
