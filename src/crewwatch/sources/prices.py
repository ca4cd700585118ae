"""List prices, for agents that record tokens and no cost.

The user's `[prices]` come first, then genai-prices' bundled table. Importing that costs more memory than
the daemon may use, so the daemon asks this module as a program, once for each model.
"""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from crewwatch.core.model.facts import Cost, TokenCount

_MAX_MODELS = 256
_LOOKUP_SECONDS = 120.0
# What genai-prices calls each field of a Price.
_LISTED_AS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "long_cache_write": "cache_write_1h_mtok",
}


class Price(Struct, frozen=True):
    """Dollars per million tokens. A cache price that is not given is the price of input."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    long_cache_write: float | None = None  # for a cache that lasts an hour
    long_from: int = 0  # a request with more input than this, cached or not, pays `long` for everything
    long: "Price | None" = None

    def for_request(self, tokens: TokenCount) -> "Price":
        if self.long and tokens.input + tokens.cache_read + tokens.cache_write > self.long_from:
            return self.long
        return self

    def of(self, tokens: TokenCount, long_cache: int = 0) -> Cost:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        long_cache = min(long_cache, tokens.cache_write)
        written = (tokens.cache_write - long_cache) * write + long_cache * (self.long_cache_write or write)
        for_input = tokens.input * self.input / 1e6
        for_output = tokens.output * self.output / 1e6
        for_reads = tokens.cache_read * read / 1e6
        for_writes = written / 1e6
        return Cost(for_input, for_output, for_reads, for_writes, for_input + for_output + for_reads + for_writes)


class _Lookup(NamedTuple):
    model: str
    child: "subprocess.Popen[bytes]"
    deadline: float


class PriceList:
    def __init__(self, found: Mapping[str, Price | None] | None = None) -> None:
        """`found` are list prices that were looked up before."""
        self.given: Mapping[str, Price] = {}
        self.in_background = False  # if not, a lookup imports the library here and waits for it
        self.found = dict(found or {})
        self._asking: _Lookup | None = None

    def get(self, model: str) -> Price | None:
        """None if the model has no price, or its price has not come yet."""
        if model in self.given:
            return self.given[model]
        if self.is_pending(model):
            if self.in_background:
                self._ask(model)
            else:
                self.found[model] = list_price(model)
        return self.found.get(model)

    def is_pending(self, model: str) -> bool:
        known = model in self.given or model in self.found
        return bool(model) and not known and len(self.found) < _MAX_MODELS

    def collect(self) -> None:
        """Take the answer of a lookup that has ended."""
        if self._asking is None:
            return
        model, child, deadline = self._asking
        if child.poll() is None:
            if time.monotonic() > deadline:
                child.kill()
            return
        self._asking = None
        answer, _ = child.communicate()
        self.found[model] = msgspec.json.decode(answer, type=Price | None) if child.returncode == 0 else None

    def _ask(self, model: str) -> None:
        if self._asking:
            return
        # -P keeps the working folder off the module path.
        argv = [sys.executable, "-P", "-m", __name__, model]
        try:
            child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        except OSError:
            return  # it is tried again at the next reply
        self._asking = _Lookup(model, child, time.monotonic() + _LOOKUP_SECONDS)


def list_version() -> str:
    """Changes when another genai-prices is installed. It is not imported."""
    spec = find_spec("genai_prices")
    return str(os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else ""


def list_price(model: str) -> Price | None:
    """From the table that genai-prices ships. Nothing is fetched."""
    import genai_prices

    try:
        listed = genai_prices.calc_price(genai_prices.Usage(), model.rpartition("/")[2]).model_price
    except LookupError:
        return None
    rates = {ours: getattr(listed, theirs, None) for ours, theirs in _LISTED_AS.items()}
    if rates["input"] is None or rates["output"] is None:
        return None
    usual = _price(rates, 0)
    starts = [tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())]
    if not starts:
        return usual
    return msgspec.structs.replace(usual, long_from=min(starts), long=_price(rates, min(starts) + 1))


def _rate(rate: Any, tokens: int) -> float | None:
    if rate is None:
        return None
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tokens > tier.start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


def _price(rates: dict[str, Any], tokens: int) -> Price:
    """For a request of so many tokens."""
    return msgspec.convert({name: _rate(rate, tokens) for name, rate in rates.items()}, Price)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(list_price(sys.argv[1])))
