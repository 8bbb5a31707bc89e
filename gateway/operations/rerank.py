"""A query and documents, and how well each document answers it."""

import math
from typing import Any

from gateway.core.counts import Counts
from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, BOOLEAN, INTEGER, NUMBER, STRING, expect, expect_filled, expect_items
from gateway.core.jsonio import Json
from gateway.core.normalise import is_count
from gateway.core.usage import estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough

_DOCUMENTS_PER_SEARCH = 100


class Rerank(Passthrough):
    path = "/rerank"
    plural = "reranking"
    fields = COMMON_FIELDS | {"top_n": INTEGER, "return_documents": BOOLEAN}

    def check_input(self, body: Json) -> None:
        expect(body.get("query"), STRING, "query")
        expect_items(expect_filled(body.get("documents"), ARRAY, "documents"), STRING, "documents")
        if body.get("top_n") is not None and body["top_n"] < 1:
            raise invalid("top_n", "must be at least 1")

    def conversation(self, body: Json) -> list[Any]:
        return [body["query"], *body["documents"]]

    def estimate_prompt_tokens(self, body: Json) -> int:
        """The model reads the query again with each document."""
        documents = body["documents"]
        return estimate_tokens(body["query"]) * len(documents) + sum(map(estimate_tokens, documents))

    def count_units(self, body: Json, reply: Json | None = None) -> Counts:
        match reply:
            case {"body": {"meta": {"billed_units": {"search_units": searches}}}} if is_count(searches):
                return Counts(searches=searches)
        return Counts(searches=math.ceil(len(body["documents"]) / _DOCUMENTS_PER_SEARCH))

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        body = {"results": answer} if type(answer) is list else answer
        documents = sent["documents"]
        results = [_scored(each, len(documents)) for each in body.pop("results", None) or body.pop("data")]
        wanted = min(sent.get("top_n") or len(documents), len(documents))
        if len(results) < wanted or len({each["index"] for each in results}) < len(results):
            raise ValueError("not one score for each document")
        results.sort(key=lambda each: -each["relevance_score"])
        del results[wanted:]
        scores = [{"index": each["index"], "relevance_score": each["relevance_score"]} for each in results]
        if sent.get("return_documents"):  # llama-server ignores it
            for each in results:
                each["document"] = {"text": documents[each["index"]]}
        body.update(model=model, results=results)
        return {"body": body, "logged": {"object": "rerank", "results": scores}, "usage": body.get("usage")}


def _scored(result: Json, documents: int) -> Json:
    if "relevance_score" not in result:
        result["relevance_score"] = result.pop("score")
    index = result["index"]
    if type(index) is not int or not 0 <= index < documents or type(result["relevance_score"]) not in NUMBER:
        raise ValueError("not a document's score")
    return result


OPERATION = Rerank()
