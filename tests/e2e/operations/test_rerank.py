"""Reranking, on a real llama-server that the gateway starts, and on servers with other habits."""

import json
import subprocess

from gateway.server.configuration import parse_config
from testbed.harness import ROOT
from testbed.provision import llama_server, reranking_model
from testbed.scripted import reply
from tests.e2e.docs.test_docs import blocks

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "France is a country in Europe."]
ASK = {"model": "ranker", "query": "What is the capital of France?", "documents": DOCUMENTS}


async def test_a_launched_cross_encoder_after_a_server_that_cannot_rank(llama_url, start_gateway):
    model = {"file": str(reranking_model()), "reranking": True, "threads": 1}
    gateway = await start_gateway(
        {"name": "chat", "type": "llamacpp", "url": llama_url},
        {"name": "own", "type": "llamacpp", "launch": {"command": [str(llama_server())]}, "models": {"ranker": model}},
    )
    for _ in range(4):
        ranked = await gateway.openai().post("/rerank", body=ASK, cast_to=object)
    assert [each["index"] for each in ranked["results"]] == [1, 2, 0] and ranked["model"] == "ranker"
    assert [each["error_code"] for each in await gateway.attempts()] == ["unsupported", None]
    assert "Resting" not in gateway.log
    row = await gateway.row()
    assert row["prompt_tokens"] == ranked["usage"]["prompt_tokens"] > 30
    assert json.loads(row["request_json"]) == ASK
    assert json.loads(row["response_json"])["results"] == ranked["results"]

    as_objects = {"documents": [{"text": text} for text in DOCUMENTS], "top_n": 1, "return_documents": True}
    (best,) = (await gateway.post("/v1/rerank", ASK | as_objects)).json["results"]
    assert best["document"] == {"text": DOCUMENTS[1]}

    example = blocks("docs/reference/routes.md", "sh")[0].replace("http://127.0.0.1:4000", gateway.url)
    assert json.loads(subprocess.check_output(["bash", "-c", example]))["results"][0]["index"] == 1


def test_the_manuals_file_is_valid(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-openai")
    config = parse_config(blocks("docs/reference/routes.md", "yaml")[0].encode(), "routes.md", ROOT)
    assert [upstream.private for upstream in config.upstreams] == [True, True, False]


async def test_other_servers_replies_are_put_in_order_or_rejected(scripted, start_gateway):
    upstream = await scripted()
    gateway = await start_gateway(
        upstream.config(prices={"*": {"per_search": 2}}), limits={"max_messages": 3}, routing={"cooldown": 0}
    )
    scores = [{"index": index, "relevance_score": score} for index, score in enumerate((0.1, 0.9, 0.5))]
    bare = [{"index": each["index"], "score": each["relevance_score"]} for each in scores]
    billed = {"results": scores, "meta": {"billed_units": {"search_units": 3}}}
    for answer, cost in (({"data": scores}, 2), (bare, 2), (billed, 6)):
        upstream.script = [reply(answer)]
        ranked = await gateway.post("/v1/rerank", ASK | {"top_n": 2})
        assert ranked.json["results"] == scores[1:]
        assert (await gateway.row(ranked.id))["cost"] == cost
    for results in (scores[:2], scores[:1] * 3, [*scores[:2], {"index": 3, "relevance_score": 1}], "none"):
        upstream.script = [reply({"results": results})]
        assert (await gateway.post("/v1/rerank", ASK)).status == 502

    upstream.script = [reply({"error": "Unexpected endpoint or method. (POST /v1/rerank)"})]
    assert (await gateway.post("/v1/rerank", ASK)).json["error"]["code"] == "unsupported_feature"
    too_many = await gateway.post("/v1/rerank", ASK | {"documents": DOCUMENTS * 2})
    assert too_many.json["error"]["code"] == "too_many_messages"
    image = await gateway.post("/v1/rerank", ASK | {"documents": [{"image": "QUJD" * 100}]})
    assert image.json["error"]["param"] == "documents[0]"
    assert json.loads((await gateway.row(image.id))["request_json"])["documents"][0]["image"]["size"] == 300
