"""llama.cpp's own routes, called as the editors' plugins call them."""

import json

from testbed.harness import running_llama_server
from tests.support.media import form

# The small model has no tokens for infill, so three others stand in. Its answers are then no good, but are real.
MARKERS = ",".join(f"tokenizer.ggml.fim_{name}_token_id=int:{at}" for at, name in enumerate(("pre", "suf", "mid"), 5))
EDIT = {
    "input_prefix": "def add(a, b):\n",
    "input_suffix": "\nprint(add(1, 2))\n",
    "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "other.py"}],
    "prompt": "    return",
    "n_predict": 4,
    "n_indent": 0,
    "stop": [],
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "ignore_eos": True,
    "t_max_prompt_ms": 500,
}


async def test_infill_and_tokens_without_a_models_name(scripted, start_gateway):
    elsewhere = await scripted()
    with running_llama_server("-c", "512", "-np", "1", "--alias", "coder", "--override-kv", MARKERS) as url:
        gateway = await start_gateway(
            elsewhere.config(models={"chat": {}}), {"name": "box", "type": "llamacpp", "url": url}
        )
        filled = (await gateway.post("/infill", EDIT)).json
        row = await gateway.row()
        assert (row["model"], row["response_text"], row["finish_reason"]) == ("coder", filled["content"], "length")
        assert (row["prompt_tokens"], row["completion_tokens"]) == (filled["tokens_evaluated"], 4)
        assert json.loads(row["request_json"]) == EDIT

        # llama.vim names the fields that it wants, and none at all when it only warms the cache.
        fields = ["content", "timings/predicted_n"]
        assert list((await gateway.post("/infill", EDIT | {"response_fields": fields})).json) == fields
        row = await gateway.row()
        assert row["completion_tokens"] == 4 and row["cached_tokens"] > 0
        warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
        assert (await gateway.post("/infill", EDIT | warming | {"samplers": []})).json == {}

        streamed = await gateway.post("/infill", EDIT | {"stream": True})
        assert [(event["stop"], event["tokens_predicted"]) for event in streamed.events] == [(True, 4)]
        assert streamed.headers["x-gateway-dropped-params"] == "stream"

        tokens = (await gateway.post("/tokenize", {"content": "Hello there"})).json["tokens"]
        assert (await gateway.post("/detokenize", {"tokens": tokens})).json == {"content": "Hello there"}
        assert (await gateway.row())["response_text"] == "Hello there"
        assert not elsewhere.requests


async def test_a_model_must_be_named_where_there_are_several(llama_url, start_gateway):
    gateway = await start_gateway(
        {"name": "box", "type": "llamacpp", "url": llama_url, "models": {"one": {}, "two": {}}},
        keys=[{"name": "all", "key": "key-of-all"}, {"name": "few", "key": "key-of-few", "allow": ["two"]}],
    )
    assert (await gateway.post("/tokenize", {"content": "Hi"}, "key-of-all")).json["error"]["param"] == "model"
    assert (await gateway.post("/tokenize", {"content": "Hi", "model": "one"}, "key-of-few")).status == 403
    assert (await gateway.post("/tokenize", {"content": "Hi", "model": ""}, "key-of-few")).status == 200
    assert (await gateway.row())["model"] == "two"
    lacking = await gateway.post("/infill", EDIT, "key-of-few")
    assert (lacking.status, lacking.json["error"]["code"]) == (400, "unsupported_feature")
    deaf = await gateway.post("/v1/audio/transcriptions", form(model="two"), "key-of-few")
    assert (deaf.status, deaf.json["error"]["code"]) == (400, "unsupported_feature")
