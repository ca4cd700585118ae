from datetime import datetime

import genai_prices
import pytest

from crewwatch import config
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import TokenCount
from crewwatch.sources import list_prices, prices
from crewwatch.sources.prices import Price, PriceList
from scripts import price_table

NOW = datetime.fromisoformat("2026-12-20T12:00Z").timestamp()


def forget_the_table():
    for cached in (list_prices._table, list_prices._models_of, list_prices.find, prices._list_price):
        cached.cache_clear()


@pytest.fixture(scope="module", autouse=True)
def table(tmp_path_factory):
    """From the genai-prices that is installed, which need not be the one that the package was built with."""
    path = tmp_path_factory.mktemp("prices") / "table.json"
    path.write_bytes(price_table.table())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(list_prices, "TABLE", str(path))
        forget_the_table()
        yield path
    forget_the_table()


def price(model, provider="", tier="", at=NOW):
    return PriceList().get(model, provider, tier, at)


def test_each_kind_of_token_has_its_price():
    price = Price(3, 15, cache_read=0.3, cache_write=3.75, long_cache_write=6)
    cost = price.of(TokenCount(1_000_000, 1_000_000, 1_000_000, 2_000_000), long_cache=1_000_000)
    assert (cost.input, cost.output, cost.cache_read, cost.cache_write) == (3, 15, 0.3, 9.75)
    assert Price(3, 15).of(TokenCount(cache_read=1_000_000)).total == 3


@pytest.mark.parametrize("cached", [1000, 400_000])
@pytest.mark.parametrize(
    ("model", "provider", "context", "moment"),
    [
        ("claude-sonnet-4-5-20250929", "", {}, "2026-01-01T12:00Z"),
        ("claude-opus-5", "", {"speed": "fast"}, "2026-12-20T12:00Z"),
        ("claude-opus-4-8", "bedrock", {}, "2026-12-20T12:00Z"),
        ("claude-opus-4-8", "vertex", {}, "2026-12-20T12:00Z"),
        ("openai.gpt-5.5", "amazon-bedrock", {}, "2026-12-20T12:00Z"),
        ("gpt-5.5", "openai", {"service_tier": "priority"}, "2026-12-20T12:00Z"),
        ("gpt-5.5", "openai", {"service_tier": "flex"}, "2026-12-20T12:00Z"),
        ("gpt-5.5-20260423", "azure", {}, "2026-12-20T12:00Z"),
        ("gpt-5.6-sol", "openai", {}, "2026-11-30T23:59Z"),
        ("gpt-5.6-sol", "openai", {}, "2026-12-01T00:00Z"),
        ("deepseek-chat", "deepseek", {}, "2025-06-01T00:29Z"),
        ("deepseek-chat", "deepseek", {}, "2025-06-01T00:30Z"),
        ("anthropic/claude-sonnet-4.5", "openrouter", {}, "2026-12-20T12:00Z"),
    ],
)
def test_a_list_price_gives_the_librarys_own_figure(model, provider, context, moment, cached):
    at = datetime.fromisoformat(moment)
    tokens = TokenCount(500, 700, cached, 300)
    usage = genai_prices.Usage(
        input_tokens=800 + cached, output_tokens=700, cache_read_tokens=cached, cache_write_tokens=300, web_searches=2
    )
    theirs = genai_prices.calc_price(
        usage, model, provider_id=provider or None, genai_request_timestamp=at, price_context=context
    )
    ours = price(model, provider, "".join(context.values()), at.timestamp())
    assert ours.for_request(tokens).of(tokens, searches=2).total == pytest.approx(float(theirs.total_price))
    assert not ours.is_lower_bound


def test_a_gateway_is_taken_to_charge_the_makers_price_and_bedrock_is_known_by_its_names():
    assert price("openai/gpt-5.5", "our-gateway") == price("gpt-5.5", "openai") is not None
    assert price("us.anthropic.claude-opus-4-8") == price("claude-opus-4-8", "bedrock") != price("claude-opus-4-8")


def test_a_local_or_free_model_costs_nothing_and_is_never_given_a_clouds_price():
    for model, provider in [("deepseek-r1:14b", "ollama"), ("gpt-oss-20b", "LM Studio"), ("x", "llama.cpp")]:
        assert (price(model, provider).input, price(model, provider).output) == (0, 0)
    assert price("qwen/qwq-32b-preview:free", "openrouter").output == 0
    assert price("deepseek-r1:14b", "my-box") is None
    assert price("gpt-oss:120b-cloud", "ollama") is None


def test_a_tier_with_no_price_is_a_lower_bound_unless_it_may_be_cheaper():
    dearer = price("claude-sonnet-4-5", tier="fast")
    assert (dearer.input, dearer.is_lower_bound) == (3, True)
    assert price("claude-sonnet-4-5", tier="flex") is None


def test_an_unknown_model_has_no_price_and_the_users_own_comes_first():
    given = PriceList({"gpt-5": Price(1, 2)})
    assert given.get("acme-large", "", "", NOW) is None
    assert given.get("gpt-5", "openai", "priority", NOW) == Price(1, 2, searches=10)


def test_a_table_that_could_not_be_read_is_tried_again(table):
    forget_the_table()
    away = table.rename(table.with_suffix(".away"))
    assert price("gpt-5") is None
    away.rename(table)
    assert price("gpt-5").output == 10


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[prices.big]\ninput = 3", "needs both input and output"),
        ("[prices.big]\ninput = 3\noutput = -1", "dollars per million tokens"),
        ("[prices.big]\ninput = 3\noutput = 9\ncached = 1", "unknown key"),
        ("[prices.gpt-5.5]\ninput = 3\noutput = 9", "needs quotes"),
        ("[watch]\nsources = ['claude']", "claude-code"),
    ],
)
def test_a_bad_setting_says_how_to_fix_it(tmp_path, text, words):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        config.load(tmp_path / "settings.toml")
