"""llama.cpp's own routes, which editors call for code completion. They seldom name a model."""

from collections.abc import Callable

from gateway.core.call import Call
from gateway.core.errors import invalid
from gateway.core.fields import INTEGER, expect_fields
from gateway.core.jsonio import Json
from gateway.core.sse import encode_event
from gateway.dialects.passthrough import PassthroughDialect


class _Native(PassthroughDialect):
    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        if body.get("model") in (None, ""):
            names = callable_models()
            if len(names) != 1:
                raise invalid("model", f"is required, since this key has {len(names)} models for this route")
            body = body | {"model": names[0]}
        return super().parse(body, callable_models)


class Infill(_Native):
    kind = infers_model_for = "infill"
    repeated_fields = ("input_extra", "input_prefix", "input_suffix")
    counted_lists = (*repeated_fields, "messages", "response_fields")
    _wants_events = False

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        inner = body.copy()
        expect_fields(inner, {"n_predict": INTEGER})
        # Under this name, the model's `defaults` and `overrides` apply to it.
        if (limit := inner.pop("n_predict", None)) is not None:
            inner.pop("max_completion_tokens", None)
            inner["max_tokens"] = limit
        call = super().parse(inner, callable_models)
        if call.body.get("stream"):
            call.body["stream"] = False
            call.dropped.append("stream")
            self._wants_events, self.reply_type = True, "text/event-stream"
        return call

    def reply(self, reply: Json) -> Json | bytes:
        return encode_event(reply["body"] | {"stop": True}) if self._wants_events else super().reply(reply)


class Tokenize(_Native):
    kind = infers_model_for = "tokenization"
    repeated_fields = ("content",)
    counted_lists = ("content", "messages")


class Detokenize(_Native):
    kind = infers_model_for = "detokenization"
