"""What `doctor` says about one agent."""

import contextlib
import time
from collections.abc import Iterator

from crewwatch.core.model.facts import Billed, Fact, Now, RunKey
from crewwatch.core.units import plural
from crewwatch.history.hindsight import fold_all
from crewwatch.sources.base import Check, Source
from crewwatch.sources.conversations.dialect import Dialect

_NEWEST = 5
_MAX_READS = 32
_BUDGET = 2**19


def checks(dialect: Dialect, source: Source) -> Iterator[Check]:
    """Nothing for an agent that has no conversations here."""
    found = [listed for listed in source.listing() if not listed.problem]
    if not found:
        return
    count = plural(len(found), "conversation")
    yield Check(dialect.name, "ok", f"{dialect.title} has {count} here. It does not show {dialect.cannot_show}")
    wall = time.time()
    runs = [fold_all(listed.key, _facts(source, listed.key, wall), wall) for listed in found[-_NEWEST:]]
    for model in sorted({model for run in runs for model in run.unpriced_models() if model}):
        yield Check(
            dialect.name,
            "warn",
            f"the model {model} has no known price, so only the token limit guards its spending",
            f'Give its dollars per million tokens under [prices."{model}"].',
        )


def _facts(source: Source, key: RunKey, wall: float) -> Iterator[list[Fact]]:
    """Without the agent's own bills, which come only when a conversation ends."""
    with contextlib.closing(source.open(key, None)) as reader:
        for _ in range(_MAX_READS):
            if reader.dirty:
                yield [fact for fact in reader.read(Now(wall, wall), _BUDGET) if not isinstance(fact, Billed)]
