"""Uploaded audio, and what is said in it. The body's `file` describes the upload, with a guess at its `seconds`."""

import math
import re
from typing import Any

from gateway.core.counts import Counts
from gateway.core.errors import invalid
from gateway.core.fields import NUMBER, OBJECT, STRING, expect, without
from gateway.core.jsonio import Json
from gateway.core.media import as_part
from gateway.core.normalise import expect_text
from gateway.core.usage import estimate_tokens
from gateway.core.validate import COMMON_FIELDS
from gateway.operations.passthrough import Passthrough, logged_answer

TEXT_FORMATS = ("text", "srt", "vtt")
_FORMATS = ("json", "verbose_json", "diarized_json", *TEXT_FORMATS)
_AUDIO_TOKENS_PER_MINUTE = 1000
_TEXT_TOKENS_PER_MINUTE = 250
_MAX_SECONDS = 1e7
_CUE_END = re.compile(r" --> (?:(\d{1,3}):)?(\d\d):(\d\d)")


class Transcription(Passthrough):
    path = "/audio/transcriptions"
    plural = "transcription"
    fields = COMMON_FIELDS | {"response_format": STRING, "prompt": STRING, "language": STRING}
    must_be_named = True

    def check_input(self, body: Json) -> None:
        if not expect(body.get("file"), OBJECT, "file")["size"]:
            raise invalid("file", "must not be empty")
        if body.get("response_format") not in (None, *_FORMATS):
            raise invalid("response_format", f"must be one of {', '.join(_FORMATS)}")

    def conversation(self, body: Json) -> list[Any]:
        audio = as_part("audio", without(body["file"], "seconds"))
        prompt = [{"type": "text", "text": body["prompt"]}] if body.get("prompt") else []
        return [{"role": "user", "content": [*prompt, audio]}]

    def estimate_prompt_tokens(self, body: Json) -> int:
        return estimate_tokens(body.get("prompt") or "") + math.ceil(_minutes(body) * _AUDIO_TOKENS_PER_MINUTE)

    def likely_answer_tokens(self, body: Json, context_length: int | None = None) -> int:
        return math.ceil(_minutes(body) * _TEXT_TOKENS_PER_MINUTE)

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        return super().estimate_usage(body) | {"completion_tokens": estimate_tokens(reply["text"]) if reply else 0}

    def count_units(self, body: Json, reply: Json | None = None) -> Counts:
        """The upstream's own figure where it gives one."""
        guess = body["file"]["seconds"]
        answer = reply and reply["body"]
        if type(answer) is str:
            cues = _CUE_END.findall(answer[-4096:]) if body["response_format"] != "text" else []
            ends = [int(hours or 0) * 3600 + int(minutes) * 60 + int(seconds) for hours, minutes, seconds in cues]
            return Counts(seconds=max([guess, *ends]))
        return Counts(seconds=_stated_seconds(answer or {}) or guess)

    def wants_text(self, body: Json) -> bool:
        return body.get("response_format") in TEXT_FORMATS

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        is_text = self.wants_text(sent)
        text = expect_text(answer if is_text else answer["text"])
        logged = logged_answer(self.plural, text)
        return {"body": answer, "text": text, "logged": logged, "usage": None if is_text else answer.get("usage")}


def _minutes(body: Json) -> float:
    return float(body["file"]["seconds"]) / 60


def _stated_seconds(answer: Json) -> float | None:
    usage = answer["usage"] if type(answer.get("usage")) is dict else {}
    for stated in (usage.get("seconds"), usage.get("prompt_audio_seconds"), answer.get("duration")):
        if type(stated) is str and re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", stated):
            stated = float(stated)
        if stated and type(stated) in NUMBER and 0 < stated < _MAX_SECONDS:
            return float(stated)
    return None


OPERATION = Transcription()
