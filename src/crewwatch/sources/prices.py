"""What a reply costs, for agents that record tokens and no cost. The user's `[prices]` come before list prices."""

from collections.abc import Mapping
from functools import cache, lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from crewwatch.core.model.facts import Cost, TokenCount
from crewwatch.core.model.timesheet import quarter_of
from crewwatch.sources import list_prices

# Servers that run a model on the user's own machine, as agents name them, without dots, dashes and underscores.
_LOCAL_PROVIDERS = ("ollama", "lmstudio", "llamacpp", "llamaserver", "vllm", "mlx", "local")
_NO_PUNCTUATION = str.maketrans("", "", ".-_ ")
_USUAL_TIERS = ("", "standard", "default", "auto")
# Every other tier costs at least as much as the usual one.
_CHEAPER_TIERS = ("flex", "batch")


class Price(Struct, frozen=True):
    """Dollars per million tokens. A cache price that is not given is the price of input."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    long_cache_write: float | None = None  # for a cache that lasts an hour
    searches: float | None = None  # dollars per thousand web searches
    long_from: int = 0  # a request with more input than this, cached or not, pays `long` for everything
    long: "Price | None" = None
    is_lower_bound: bool = False  # it is the usual price, and the tier that was used costs more

    def for_request(self, tokens: TokenCount) -> "Price":
        if self.long and tokens.input + tokens.cache_read + tokens.cache_write > self.long_from:
            return self.long.for_request(tokens)
        return self

    def of(self, tokens: TokenCount, long_cache: int = 0, searches: int = 0) -> Cost:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        if long_cache > tokens.cache_write:
            long_cache = tokens.cache_write
        written = (tokens.cache_write - long_cache) * write + long_cache * (self.long_cache_write or write)
        for_input = tokens.input * self.input / 1e6
        for_output = tokens.output * self.output / 1e6
        for_reads = tokens.cache_read * read / 1e6
        for_writes = written / 1e6
        total = for_input + for_output + for_reads + for_writes
        if searches:
            total += self.of_searches(searches)
        return Cost(for_input, for_output, for_reads, for_writes, total)

    def of_searches(self, searches: int) -> float:
        return searches * (self.searches or 0.0) / 1000


_FREE = Price(0.0, 0.0, searches=0.0)


class PriceList:
    def __init__(self, given: Mapping[str, Price] | None = None) -> None:
        self.given = given or {}

    def get(self, model: str, provider: str, tier: str, at: float) -> Price | None:
        """None if no price is known. The user's price for a model holds for every provider, tier and date."""
        given = self.given.get(model)
        try:
            listed = _list_price(model, provider, "" if given else tier, quarter_of(at))
        except (OSError, msgspec.DecodeError):
            listed = None
        if given is None:
            return listed
        return replace(given, searches=listed.searches or 0.0 if listed else 0.0)


@lru_cache(maxsize=256)
def is_local(model: str, provider: str) -> bool:
    """Ollama also passes on models from its own cloud, and says so in their names."""
    name = provider.lower().translate(_NO_PUNCTUATION)
    return (name == "oss" or name.startswith(_LOCAL_PROVIDERS)) and "cloud" not in name and not model.endswith("cloud")


@lru_cache(maxsize=256)
def _list_price(model: str, provider: str, tier: str, at: float) -> Price | None:
    if is_local(model, provider):
        return _FREE
    listed = list_prices.find(model, provider) if model else None
    rates = listed.rates(at) if listed else None
    if listed is None or rates is None:
        return None
    if not rates:
        return _FREE
    tier_rates = {} if tier in _USUAL_TIERS else listed.tier_rates(tier, at)
    if "input" not in rates or (tier_rates is None and tier in _CHEAPER_TIERS):
        return None
    return _price(tuple((rates | (tier_rates or {})).items()), 0, is_lower_bound=tier_rates is None)


@cache
def _price(rates: tuple[tuple[str, list_prices.Steps], ...], size: int, *, is_lower_bound: bool) -> Price:
    """For requests of more than `size` tokens."""
    reached = {kind: [rate for start, rate in steps if start <= size][-1] for kind, steps in rates}
    next_size = min((start for _, steps in rates for start, _ in steps if start > size), default=0)
    return Price(
        input=reached["input"],
        output=reached.get("output", 0.0),
        cache_read=reached.get("cache_read"),
        cache_write=reached.get("cache_write"),
        long_cache_write=reached.get("long_cache_write"),
        searches=reached.get("searches"),
        long_from=next_size,
        long=_price(rates, next_size, is_lower_bound=is_lower_bound) if next_size else None,
        is_lower_bound=is_lower_bound,
    )
