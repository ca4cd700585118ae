"""What `doctor` says about one agent."""

import contextlib
import time
from collections.abc import Iterator

from crewwatch.core.model.facts import Now, Reply, RunKey
from crewwatch.core.units import plural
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
    for model in sorted({model for listed in found[-_NEWEST:] for model in _unpriced_models(source, listed.key)}):
        yield Check(
            dialect.name,
            "warn",
            f"the model {model} has no known price, so only the token limit guards its spending",
            f'Give its dollars per million tokens under [prices."{model}"].',
        )


def _unpriced_models(source: Source, key: RunKey) -> Iterator[str]:
    """The agent's own bills do not count, since they come only when a conversation ends."""
    wall = time.time()
    with contextlib.closing(source.open(key, None)) as reader:
        for _ in range(_MAX_READS):
            for fact in reader.read(Now(wall, wall), _BUDGET) if reader.dirty else ():
                if isinstance(fact, Reply) and _lacks_a_price(fact):
                    yield fact.model


def _lacks_a_price(reply: Reply) -> bool:
    return bool(reply.model and reply.tokens.total) and not reply.cost.total and not reply.estimated
