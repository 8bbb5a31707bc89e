"""The check that other tests rely on refuses a malformed reply, with or without the published schemas."""

import pydantic
import pytest

from testbed.scripted import USAGE, completion, text
from tests.support.schemas import validate, validate_anthropic_event


@pytest.mark.parametrize(
    ("name", "value", "field"),
    [
        ("CreateChatCompletionResponse", completion(created="1"), "created"),
        ("CreateChatCompletionResponse", completion(finish_reason="eos_token"), "finish_reason"),
        ("CreateChatCompletionResponse", completion(usage=USAGE | {"total_tokens": 13.5}), "total_tokens"),
        ("CreateChatCompletionStreamResponse", text("Hi") | {"object": "text_completion"}, "object"),
        ("CreateChatCompletionStreamResponse", text("Hi") | {"choices": [{"delta": {}}]}, "index"),
        ("ErrorResponse", {"error": {"message": "No", "type": "server_error", "code": 500}}, "code"),
        ("ListModelsResponse", {"object": "list", "data": [{"id": "a", "object": "model", "created": 1}]}, "owned_by"),
        ("ResponseStreamEvent", {"type": "response.output_text.delta", "delta": "Hi"}, "sequence_number"),
    ],
)
def test_the_openai_sdks_types_refuse(name, value, field):
    with pytest.raises(pydantic.ValidationError) as refusal:
        validate(name, value)
    assert field in {error["loc"][-1] for error in refusal.value.errors()}


def test_the_anthropic_sdks_types_refuse():
    validate_anthropic_event({"type": "content_block_stop", "index": 0})
    with pytest.raises(pydantic.ValidationError, match="index"):
        validate_anthropic_event({"type": "content_block_stop", "index": "0"})
