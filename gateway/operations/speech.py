"""A text, and the audio of it being spoken."""

from typing import Any

from gateway.core.counts import Counts
from gateway.core.errors import ApiError
from gateway.core.fields import NUMBER, OBJECT, STRING, expect_filled
from gateway.core.jsonio import Json
from gateway.core.media import as_part
from gateway.core.usage import estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough, logged_answer

_AUDIO_TOKENS_PER_TOKEN = 6  # no reply counts them. A minute of speech is about 1,300, and its text 220
_OWN_FIELDS = {"instructions": STRING, "response_format": STRING, "speed": NUMBER, "voice": STRING + OBJECT}


class Speech(Passthrough):
    path = "/audio/speech"
    plural = "speech"
    fields = COMMON_FIELDS | _OWN_FIELDS
    can_stream = streams_bytes = must_be_named = True

    def check_input(self, body: Json) -> None:
        expect_filled(body.get("input"), STRING, "input")
        if body.get("stream_format") not in (None, "audio"):
            message = "'stream_format' must be 'audio': the gateway streams the audio itself, and not events"
            raise ApiError(400, message, "unsupported_feature", param="stream_format")

    def conversation(self, body: Json) -> list[Any]:
        instructions = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        return [*instructions, body["input"]]

    def estimate_prompt_tokens(self, body: Json) -> int:
        return estimate_tokens(body["input"]) + estimate_tokens(body.get("instructions") or "")

    def count_units(self, body: Json, reply: Json | None = None) -> Counts:
        spoken = _AUDIO_TOKENS_PER_TOKEN * estimate_tokens(body["input"])
        return Counts(characters=len(body["input"]), completion=spoken, audio_output=spoken)

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        """`answer` describes the audio that has been passed on, which may not be all."""
        return {"logged": logged_answer("speech", [as_part("audio", answer)], finish_reason=None)}


OPERATION = Speech()
