"""The build's hook that writes the table of list prices, from the genai-prices package.

Importing that package takes a third of a second and 20 MB, so crewwatch ships its figures and not its code.
`sources/list_prices.py` reads the table, and describes its format.
"""

import json
from datetime import UTC, datetime, time
from importlib import metadata
from pathlib import Path
from typing import Any

from genai_prices import types
from genai_prices.data import providers
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TABLE = "src/crewwatch/sources/list_prices.json"
# Our name for each rate that an agent's usage can be charged at.
_RATES = {
    "input_mtok": "input",
    "output_mtok": "output",
    "cache_read_mtok": "cache_read",
    "cache_write_mtok": "cache_write",
    "cache_write_1h_mtok": "long_cache_write",
    "web_searches_kcount": "searches",
}


class PriceTableHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        Path(self.root, TABLE).write_bytes(table())
        build_data["artifacts"].append(f"/{TABLE}")


def table() -> bytes:
    package = metadata.distribution("genai-prices")
    whole = {
        "version": package.version,
        "license": package.read_text("licenses/LICENSE"),
        "providers": [_provider(provider) for provider in providers],
    }
    return json.dumps(whole, separators=(",", ":")).encode()


def _provider(provider: types.Provider) -> list[Any]:
    return [
        provider.id,
        provider.provider_match and _pattern(provider.provider_match),
        provider.model_match and _pattern(provider.model_match),
        provider.fallback_model_providers or [],
        [_model(model) for model in provider.models],
    ]


def _model(model: types.ModelInfo) -> list[Any]:
    periods = model.prices if isinstance(model.prices, list) else [types.ConditionalPrice(prices=model.prices)]
    tiers: dict[str, list[Any]] = {}
    for variant in model.price_variants or ():
        if len(variant.when) == 1 and variant.when.keys() <= {"speed", "service_tier", "processing"}:
            (tier,) = variant.when.values()
            tiers.setdefault(tier, []).append(_period(variant))
    return [_pattern(model.match), [_period(period) for period in periods], tiers]


def _pattern(clause: Any) -> list[Any]:
    ((kind, value),) = vars(clause).items()
    if kind in ("or_", "and_"):
        return [kind.removesuffix("_"), [_pattern(each) for each in value]]
    if kind not in ("equals", "starts_with", "ends_with", "contains", "regex"):
        raise ValueError(f"genai-prices matches names in a new way: {clause}")
    return [kind, value if kind == "regex" else value.lower()]


def _period(period: types.ConditionalPrice | types.PriceVariant) -> list[Any]:
    given = {name: rate for name, rate in vars(period.prices).items() if rate is not None}
    rates = {ours: _steps(given[theirs]) for theirs, ours in _RATES.items() if theirs in given}
    # No rate at all means that the model is free. One that charges only by the hour or the page is not.
    listed = None if given and not rates else rates
    match period.constraint:
        case None:
            return [listed]
        case types.StartDateConstraint(start_date=day):
            return [listed, datetime.combine(day, time(), UTC).timestamp()]
        case types.TimeOfDateConstraint(start_time=start, end_time=end):
            return [listed, 0, [_second_of_day(start), _second_of_day(end)]]
    raise ValueError(f"genai-prices limits a price in a new way: {period.constraint}")


def _steps(rate: Any) -> list[tuple[int, float]]:
    if isinstance(rate, types.TieredPrices):
        return [(0, float(rate.base)), *((tier.start, float(tier.price)) for tier in rate.tiers)]
    return [(0, float(rate))]


def _second_of_day(moment: time) -> int:
    return int(datetime.combine(datetime.fromtimestamp(0, UTC), moment, moment.tzinfo or UTC).timestamp() % 86400)
