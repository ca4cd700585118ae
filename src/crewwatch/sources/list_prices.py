"""The table of list prices that the build makes from genai-prices, in `scripts/price_table.py`. Nothing is fetched."""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

TABLE = os.path.join(os.path.dirname(__file__), "list_prices.json")

# A kind of test, and its text or its further patterns.
_Pattern = tuple[str, Any]
# Each rate, with the size of request above which it holds.
Steps = tuple[tuple[int, float], ...]
Rates = dict[str, Steps]  # by kind of token

_COMPACT_DATE = r"-(20\d\d)(\d\d)(\d\d)(?=[-:]|$)"


class _Period(Struct, array_like=True):
    rates: Rates | None  # None if the model is not paid by the token; empty if it is free
    since: float = 0.0
    daily: tuple[int, int] | None = None  # from and until which second of a day in UTC

    def holds(self, at: float) -> bool:
        if self.daily is None:
            return at >= self.since
        start, end = self.daily
        return (at - start) % 86400 < (end - start) % 86400


class ListedModel(Struct, array_like=True):
    names: _Pattern
    periods: list[_Period]  # the last that holds counts
    tiers: dict[str, list[_Period]]  # the first that holds replaces some of the usual rates

    def rates(self, at: float) -> Rates | None:
        return next((period for period in reversed(self.periods) if period.holds(at)), self.periods[0]).rates

    def tier_rates(self, tier: str, at: float) -> Rates | None:
        """None if the list does not say what that tier cost then."""
        periods = [period for period in self.tiers.get(tier, ()) if period.holds(at)]
        if not periods:
            return None
        return {kind: steps for period in reversed(periods) for kind, steps in (period.rates or {}).items()}


class _Provider(Struct, array_like=True):
    id: str
    names: _Pattern | None
    own_models: _Pattern | None  # the names that are taken to be its own, when no provider is known
    resells: list[str]
    models: Raw  # decoded only for the providers that are used


class _PriceTable(Struct):
    version: str
    providers: list[_Provider]


@cache
def _table() -> _PriceTable:
    with open(TABLE, "rb") as file:
        return msgspec.json.decode(file.read(), type=_PriceTable)


def version() -> str:
    """Changes with the table, which is not read for this."""
    try:
        status = os.stat(TABLE)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


@lru_cache(maxsize=256)
def find(model: str, provider: str) -> ListedModel | None:
    """The provider's own price, or else the maker's, which a gateway usually passes on.

    Raises OSError or msgspec.DecodeError if the table cannot be read. It is tried again at the next call.
    """
    model = model.lower()
    for seller, name in _places_to_look(model, provider.lower()):
        for spelling in dict.fromkeys([name, re.sub(_COMPACT_DATE, r"-\1-\2-\3", name)]):
            for owner in (seller.id, *seller.resells):
                for listed in _models_of(owner):
                    if _matches(listed.names, spelling):
                        return listed
    return None


def _places_to_look(model: str, provider: str) -> Iterator[tuple[_Provider, str]]:
    providers = _table().providers
    bare = model.rpartition("/")[2]
    named = [each for each in providers if each.id == provider]
    named = named or [each for each in providers if provider and _matches(each.names, provider)]
    for seller in named[:1]:
        yield seller, model
        yield seller, bare
    # A tag, as in `deepseek-r1:14b` or `:free`, names another product than the maker sells. Bedrock's end in a number.
    if ":" in bare and not bare.rpartition(":")[2].isdecimal():
        return
    for maker in providers:
        if _matches(maker.own_models, bare):
            yield maker, bare
            break
    # Bedrock puts the maker first, as in `us.anthropic.claude-opus-4-8`.
    if re.match(r"[a-z-]+\.[a-z]", bare):
        yield from ((each, bare) for each in providers if each.id == "aws")


@cache
def _models_of(provider: str) -> list[ListedModel]:
    (models,) = (each.models for each in _table().providers if each.id == provider)
    return msgspec.json.decode(models, type=list[ListedModel])


def _matches(pattern: _Pattern | None, name: str) -> bool:
    match pattern:
        case "equals", str(text):
            return name == text
        case "or", list(patterns):
            return any(_matches(each, name) for each in patterns)
        case "and", list(patterns):
            return all(_matches(each, name) for each in patterns)
        case "starts_with", str(text):
            return name.startswith(text)
        case "ends_with", str(text):
            return name.endswith(text)
        case "contains", str(text):
            return text in name
        case "regex", str(text):
            return re.search(text, name) is not None
    return False
