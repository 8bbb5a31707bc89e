"""Whatever the installed SDKs' types allow is translated, unless it needs stored state or names nothing."""

import pytest
from anthropic.types import MessageCountTokensParams, MessageCreateParams
from anthropic.types.beta import MessageCountTokensParams as BetaCountTokensParams
from anthropic.types.beta import MessageCreateParams as BetaCreateParams
from openai.types.responses import ResponseCreateParams

from gateway.core.errors import ApiError
from gateway.dialects import dialect_at
from testbed.harness import HELLO
from tests.support.sdk_samples import WORD, samples


def refusals(route, bodies):
    found = set()
    for body in bodies:
        try:
            if refusal := dialect_at(route)("id").parse(body, list).untranslatable:  # at an upstream that has only chat
                raise refusal
        except ApiError as error:
            found.add(error.param)
    return found


@pytest.mark.parametrize(
    ("route", "parameters"),
    [
        ("/v1/messages", MessageCreateParams),
        ("/v1/messages", BetaCreateParams),
        ("/v1/messages/count_tokens", MessageCountTokensParams),
        ("/v1/messages/count_tokens", BetaCountTokensParams),
    ],
)
def test_messages(route, parameters):
    tools = {"tools": [{"name": WORD, "input_schema": {"type": "object"}}]}
    bodies = [tools | body | {"messages": [*HELLO, *body["messages"]]} for body in samples(parameters)]
    assert len(bodies) > 500
    assert refusals(route, bodies) == ({"thread"} if any("thread" in body for body in bodies) else set())


def test_responses():
    least = {"model": "chat", "instructions": "Be brief.", "tools": [{"type": "function", "name": WORD}]}
    bodies = [least | {name: value for name, value in body.items() if value} for body in samples(ResponseCreateParams)]
    assert len(bodies) > 500
    stateful = {"previous_response_id", "conversation", "prompt", "background", "input", "input[0]"}
    # The types let an image or a file have neither data nor an id.
    empty = {f"input[0].{holder}[0].{name}" for holder in ("content", "output") for name in ("image_url", "file_data")}
    assert refusals("/v1/responses", bodies) == stateful | empty
    items = [body["input"][0] for body in bodies if {"input", "input[0]"} & refusals("/v1/responses", [body])]
    assert {item.get("type") for item in items} == {"item_reference", None, "compaction"}
