"""Our side of docs/guides/coming-from-litellm.md is valid, and says what LiteLLM's side does."""

import re

import pytest
import yaml

from gateway.config.load import ConfigError
from gateway.server.configuration import parse_config
from testbed.harness import ROOT

PAGE = (ROOT / "docs/guides/coming-from-litellm.md").read_text()
BEFORE, AFTER = re.findall(r"^```yaml\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    for name in ("LITELLM_MASTER_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, f"secret-of-{name}")


def load(example):
    return parse_config(example.encode(), "page", ROOT)


def test_each_deployment_becomes_an_upstream():
    upstreams = load(AFTER).upstreams
    for deployment, upstream in zip(yaml.safe_load(BEFORE)["model_list"], upstreams, strict=True):
        name, params = deployment["model_name"], deployment["litellm_params"]
        provider, _, model = params["model"].partition("/")
        assert upstream.type == provider.removeprefix("hosted_")
        assert upstream.weight == params.get("weight", 1)
        if "*" in name:
            assert upstream.allow == (name,) == (model,)
        else:
            assert upstream.models[name].name == model
        if "api_base" in params:
            assert (upstream.url, upstream.pool) == (params["api_base"], "gpus")
        else:
            assert upstream.api_key == params["api_key"].replace("os.environ/", "secret-of-")


def test_prices_routing_and_the_master_key_carry_over():
    theirs, ours = yaml.safe_load(BEFORE), load(AFTER)
    cost, price = theirs["model_list"][2]["model_info"], ours.upstreams[2].models["big"].price
    assert price.input == pytest.approx(cost["input_cost_per_token"] * 1e6)
    assert price.output == pytest.approx(cost["output_cost_per_token"] * 1e6)
    assert theirs["router_settings"] == {
        "fallbacks": [{name: list(others)} for name, others in ours.routing.fallbacks.items()],
        "num_retries": ours.routing.retries,
        "cooldown_time": ours.routing.cooldown,
        "timeout": ours.timeouts.total,
    }
    assert [list(key.roles) for key in ours.keys] == [["admin"]]


def test_litellms_own_file_is_refused_by_name():
    with pytest.raises(ConfigError, match="model_list: is not a setting"):
        load(BEFORE)
