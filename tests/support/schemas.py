"""Strict validation of replies: always by the SDKs' own types, and by OpenAI's schemas where a copy is at hand."""

import functools
import json
from typing import Literal

import anthropic.types
import jsonschema
import openai.types
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import recordings

_PUBLISHED = "openai/schemas.json"


class _ErrorResponse(pydantic.BaseModel):
    error: openai.types.ErrorObject


class _ModelList(pydantic.BaseModel):
    object: Literal["list"]
    data: list[openai.types.Model]


# By their names in OpenAI's schemas.
_OPENAI_TYPES = {
    "CreateChatCompletionResponse": ChatCompletion,
    "CreateChatCompletionStreamResponse": ChatCompletionChunk,
    "CreateCompletionResponse": openai.types.Completion,
    "ErrorResponse": _ErrorResponse,
    "ListModelsResponse": _ModelList,
    "Response": Response,
    "ResponseStreamEvent": ResponseStreamEvent,
}
_adapter = functools.cache(pydantic.TypeAdapter)


def validate(name, value):
    """Check one of OpenAI's objects. The published schemas add a check that a nullable field is present."""
    validate_as(_OPENAI_TYPES[name], value)
    if recordings.exists(_PUBLISHED):
        _published_validator(name).validate(value)


def validate_anthropic_event(event):
    validate_as(anthropic.types.RawMessageStreamEvent, event)


def validate_as(sdk_type, value):
    """The SDKs themselves build their objects without checking them."""
    _adapter(sdk_type).validate_json(json.dumps(value), strict=True)


@functools.cache
def _published_validator(name):
    return jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", **recordings.load(_PUBLISHED)})
