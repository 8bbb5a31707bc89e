"""The arithmetic, the catalogue, and which price is in force."""

import random
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data import providers

from gateway.core.billing import counts_of
from gateway.core.counts import Cost, Counts
from gateway.core.errors import UserError
from gateway.core.jsonio import dumps
from gateway.core.usage import Usage
from gateway.prices import catalogue
from gateway.prices.addresses import _HOSTS, catalogue_of
from gateway.prices.price_list import PriceList
from gateway.server.configuration import parse_config
from gateway.upstreams.anthropic.reply import whole_reply

NOON = "2026-12-30 12:00:00.000000"  # a Wednesday


@pytest.fixture(scope="module", autouse=True)
def loaded():
    catalogue.load(set(_HOSTS))


def upstream_with(**settings):
    upstream = {"name": "u", "type": "openai", "url": "http://127.0.0.1:1/v1", "api_key": "k"} | settings
    return parse_config(dumps({"upstreams": [upstream]}), "test", Path()).upstreams[0]


def cost(model, counts, at=NOON, **settings):
    found = PriceList(upstream_with(**settings)).cost(model, counts if type(counts) is list else [counts], at)
    return found and pytest.approx(found.amount, rel=1e-12)


def calls_of(reply):
    return counts_of(reply, Usage.of(reply["usage"]))


CACHING = {"cached": 50_000, "cache_write": 10_000, "cache_write_1h": 6000}


@pytest.mark.parametrize(
    ("provider", "model", "counts", "dollars"),
    [
        ("openai", "gpt-4o-mini", Counts(1000, 100), 0.00021),
        ("openai", "GPT-4o-mini-20240718", Counts(1000, 100, tier="priority"), 0.00035),
        ("openai", "gpt-4o-mini", Counts(1000, 100, tier="batch"), 0.000105),
        ("openai", "gpt-4o-mini", Counts(10_000, 500, cached=8000), 0.0012),
        ("openai", "gpt-4o-2024-05-13", Counts(1_000_000), 5),
        ("anthropic", "claude-sonnet-5-5", Counts(61_000, 2000, **CACHING), 0.061),
        ("anthropic", "claude-sonnet-5-5", Counts(61_000, 2000, **CACHING, web_searches=2), 0.081),
        ("anthropic", "claude-sonnet-5-5", Counts(61_000, 2000, **CACHING, region="us"), 0.0671),
        ("anthropic", "claude-sonnet-5-5", Counts(61_000, 2000, **CACHING, region="us", web_searches=2), 0.0871),
        ("anthropic", "claude-opus-5-5", Counts(1000, 100, tier="fast", region="us"), 0.006 * 2 * 1.1),
        ("anthropic", "claude-haiku-5-5", Counts(100_000, 1000), 0.0105),
        ("anthropic", "claude-haiku-5-5", Counts(100_001, 1000), 0.0525005),
        ("anthropic", "claude-haiku-5-5", Counts(150_000, 1000, 100_000, 40_000, cache_write_1h=40_000), 0.0525),
        ("openai", "gpt-5.6-sol", Counts(300_000, 1000), 3.045),
        ("openai", "gpt-5.6-sol", Counts(300_000, 1000, tier="flex"), 1.5225),
        ("openai", "gpt-5.6-sol", Counts(2000, cache_write=2000, cache_write_12h=1000), 0.00625 + 0.0125),
        ("openai", "gpt-audio", Counts(1000, 500, audio_input=600, audio_output=400), 0.0468),
        ("openai", "whisper-1", Counts(seconds=120), 0.012),
        ("openai", "tts-1", Counts(10, characters=1000), 0.015),
        ("openai", "gpt-4o-mini-tts", Counts(10, 1000, audio_output=1000, characters=1000), 0.012006),
        ("openai", "gpt-4o-mini-2027-01-01", Counts(1000), None),
    ],
)
def test_list_prices(provider, model, counts, dollars):
    assert cost(model, counts, catalogue=provider) == dollars


@pytest.mark.parametrize(
    ("at", "dollars"), [("2026-12-30 02:00:00", 0.00042), (NOON, 0.00021), ("2026-12-27 02:00:00", 0.00021)]
)
def test_a_peak_is_on_working_days(at, dollars):
    assert cost("deepseek-v4-flash", Counts(1000, 100), at, catalogue="deepseek") == dollars


@pytest.mark.parametrize("provider", _HOSTS)
def test_the_arithmetic_is_that_of_the_catalogues_own_package(provider):
    chance, prices, compared = random.Random(provider), PriceList(upstream_with(catalogue=provider)), 0
    models = catalogue.listings_of(provider)
    contexts = {None: {}, "batch": {"processing": "batch"}} | {t: {"service_tier": t} for t in ("flex", "priority")}
    for name in (model.name for model in models for _ in range(1 if len(models) > 200 else 6)):
        size = chance.choice((100, 20_000, 100_000))
        text, cached, short, long, audio, cached_audio, image, said, thought, spoken = (
            chance.choice((0, chance.randrange(size))) for _ in range(10)
        )
        prompt = text + cached + short + long + audio + cached_audio + image
        counts = Counts(prompt, said + thought + spoken, cached + cached_audio, short + long, long)
        counts.audio_input, counts.cached_audio, counts.image_input = audio + cached_audio, cached_audio, image
        counts.reasoning, counts.audio_output = thought, spoken
        counts.web_searches, counts.tier = chance.randrange(3), chance.choice(list(contexts))
        at = datetime(*chance.choice(((2026, 9, 1), (2026, 12, 30), (2027, 1, 4))), chance.randrange(24), tzinfo=UTC)
        if (ours := prices.cost(name, [counts], f"{at:%F %T}")) is None:
            continue
        if prices.tariff(name).price_at(f"{at:%F %T}").cache_write_1h is None:
            counts.cache_write_1h = 0  # the package would take such a write for a short one
            ours = prices.cost(name, [counts], f"{at:%F %T}")
        usage = genai_prices.Usage(
            input_tokens=prompt,
            output_tokens=counts.completion,
            cache_read_tokens=counts.cached,
            cache_write_tokens=counts.cache_write,
            cache_write_1h_tokens=counts.cache_write_1h,
            input_audio_tokens=counts.audio_input,
            cache_audio_read_tokens=cached_audio,
            input_image_tokens=image,
            cache_image_read_tokens=0,
            input_video_tokens=0,
            output_reasoning_tokens=thought,
            output_audio_tokens=spoken,
            output_image_tokens=0,
            output_video_tokens=0,
            web_searches=counts.web_searches,
        )
        theirs = genai_prices.calc_price(
            usage, name, provider_id=provider, genai_request_timestamp=at, price_context=contexts[counts.tier]
        )
        assert ours.amount == pytest.approx(float(theirs.total_price), rel=1e-9), (name, at, counts)
        compared += 1
    assert compared >= len(models) / 2


def test_a_name_finds_the_model_that_the_package_finds():
    for provider in (each for each in providers if each.id in _HOSTS and each.id != "openrouter"):
        for name in (f"{model.id}{end}" for model in provider.models for end in ("", "-20260101", "x")):
            ours, theirs = catalogue.find(provider.id, name), provider.find_model(name, all_providers=providers)
            assert ours is None or theirs.is_match(ours.name) or ours.name == theirs.id
            assert ours or not (theirs and theirs.get_prices(datetime.now(UTC)).output_mtok)


def claude(usage, **message):
    return calls_of(whole_reply({"content": [], "stop_reason": "end_turn", "usage": usage} | message))


def iteration(kind, read, written, **more):
    return {"type": kind, "input_tokens": read, "output_tokens": written} | more


def test_iterations_are_billed_in_place_of_the_top_level_counts():
    iterations = [iteration("compaction", 180_000, 3500), iteration("message", 23_000, 1000)]
    calls = claude({"input_tokens": 23_000, "output_tokens": 1000, "iterations": iterations})
    assert cost("claude-sonnet-5-5", calls, catalogue="anthropic") == 0.451


@pytest.mark.parametrize(("category", "dollars"), [("cyber", 0), ("bio", 0.002)])
def test_a_refusal_before_any_output_is_billed_by_its_category(category, dollars):
    refused = {"stop_reason": "refusal", "stop_details": {"category": category}}
    calls = claude({"input_tokens": 1000, "output_tokens": 0}, **refused)
    assert cost("claude-sonnet-5-5", calls, catalogue="anthropic") == dollars

    iterations = [iteration("message", 1000, 0), iteration("fallback_message", 1000, 100, model="claude-opus-5-5")]
    block = {"type": "fallback", "trigger": {"category": category}}
    calls = claude({"input_tokens": 1000, "output_tokens": 100, "iterations": iterations}, content=[block])
    assert cost("claude-sonnet-5-5", calls, catalogue="anthropic") == dollars + 0.006


def test_a_second_model_without_a_price_makes_the_cost_a_guess():
    prices = PriceList(upstream_with(models={"a": {"price": {"input": 1}}}))
    assert prices.cost("a", [Counts(10**6), Counts(10**6, model="b")], NOON) == Cost(2, "file", True)


@pytest.mark.parametrize("name", ["claude-x", "claude-x@20260101", "us.anthropic.claude-x-20260101-v1:0"])
def test_a_reply_may_name_the_requests_model_in_another_form(name):
    prices = PriceList(upstream_with(models={"a": {"name": name, "price": {"input": 1}}}))
    assert prices.cost("a", [Counts(10**6, model="claude-x-20260101")], NOON) == Cost(1, "file", False)


def test_no_usage_makes_a_cost_negative():
    chance = random.Random(0)
    rates = dict.fromkeys(("input", "output", "cached_input", "cache_write"), 1)
    media = ("audio_input", "cached_audio", "image_input", "cached_image", "audio_output", "image_output", "reasoning")
    prices = PriceList(upstream_with(prices={"*": rates | dict.fromkeys((*media, "cache_write_1h"), 0)}))

    def some(*names):
        return {name: chance.choice((None, "x", -1, 0, 30, 70, 500)) for name in names}

    for _ in range(2000):
        read = some("cached_tokens", "cache_write_tokens", "audio_tokens", "image_tokens")
        read["cached_tokens_details"] = some("audio_tokens", "image_tokens")
        read["cache_write_tokens_details"] = some("ttl_1h_tokens")
        usage = {"prompt_tokens": 100, "completion_tokens": 100, "prompt_tokens_details": read} | some("iterations")
        usage["completion_tokens_details"] = some("audio_tokens", "image_tokens", "reasoning_tokens")
        assert 0 <= prices.cost("m", calls_of({"usage": usage}), NOON).amount <= 200e-6


def test_the_most_literal_pattern_wins_and_among_equals_the_first():
    prices = {"gpt-4o*": {"input": 2.5}, "gpt-4o-mini*": {"input": 0.15}, "a*": {"input": 1}, "*b": {"input": 2}}
    assert [cost(name, Counts(10**6), prices=prices) for name in ("gpt-4o-mini", "gpt-4o", "ab")] == [0.15, 2.5, 1]


def test_no_spelling_gets_past_a_models_price():
    models = {"gpt-4o": {"price": {"input": 2}}, "big": {"name": "large", "price": {"input": 3}}}
    assert cost("GPT-4o", Counts(10**6), models=models, prices={"*": {}}) == 2
    assert cost("Large", Counts(10**6), models=models) == 3


def test_above_prices_the_whole_request():
    price = {"input": 3, "output": 15, "cached_input": 0.3, "cache_write_1h": 6, "per_web_search": 0.01}
    prices = {"*": price | {"above": {"200000": {"input": 6, "output": 22.5}}}}
    assert cost("m", Counts(200_000, 1000), prices=prices) == 0.615
    assert cost("m", Counts(300_000, 1000, cached=100_000, web_searches=1), prices=prices) == 1.2 + 0.06 + 0.0325


def test_a_price_in_the_file_is_for_the_standard_tier_unless_the_file_sets_another():
    def flex(**model):
        counts = Counts(10**6, tier="flex", web_searches=1)
        return cost("m", counts, catalogue="openai", models={"m": {"name": "gpt-5.6-sol"} | model})

    assert flex(price={"input": 4}) == 2.01
    assert flex(price={"input": 4}, overrides={"service_tier": "flex"}) == 4.01
    assert flex(price={"input": 4, "factors": {"flex": 0.25}, "per_web_search": 0}) == 1
    assert flex(price={}) == 0


@pytest.mark.parametrize(
    ("settings", "provider"),
    [
        ({"url": None}, "openai"),
        ({"url": None, "type": "anthropic"}, "anthropic"),
        ({"url": None, "type": "xai"}, "x-ai"),
        ({"url": None, "type": "gemini"}, "google"),
        ({"url": None, "catalogue": False}, None),
        ({"url": "https://bedrock-mantle.eu-west-1.api.aws/anthropic", "type": "anthropic"}, "aws"),
        ({"url": "https://aws-external-anthropic.us-west-2.api.aws", "type": "anthropic"}, "anthropic"),
        ({"url": "https://api.openai.com.example.com/v1"}, None),
        ({"type": "deepseek"}, None),
        ({"catalogue": "OpenAI"}, "openai"),
    ],
)
def test_the_catalogue_is_that_of_the_provider_at_the_address(settings, provider):
    assert catalogue_of(upstream_with(**settings)) == provider


def test_models_are_priced_under_vertexs_names():
    vertex = {"type": "vertex", "url": "https://aiplatform.googleapis.com/v1/projects/p"}
    assert cost("google/gemini-2.5-pro", Counts(1000), **vertex) == 0.00075
    assert cost("claude-haiku-4-5@20251001", Counts(10**6), **vertex) == 1


@pytest.mark.parametrize(("location", "factor"), [("global", 1), ("europe-west1", 1.1)])
def test_a_region_in_the_address_costs_more(location, factor):
    url = f"https://aiplatform.googleapis.com/v1/projects/p/locations/{location}"
    assert cost("claude-sonnet-5-5", Counts(10**6), url=url) == 2 * factor


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"catalogue": True}, "must be a provider, such as openai, or false"),
        ({"catalogue": "opnai"}, "`catalogue: opnai` is no provider. Choose from anthropic"),
        ({"prices": {"*": {"above": {"200k": {}}}}}, "must be a number of tokens"),
    ],
)
def test_a_faulty_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        cost("m", Counts(), **settings)
