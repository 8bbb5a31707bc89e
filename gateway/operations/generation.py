"""What chats and completions share: a reply made of choices, which can be streamed."""

import time
from typing import ClassVar

from gateway.core.choices import ChoiceForm
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.core.normalise import normalise_envelope
from gateway.core.operation import Operation
from gateway.core.stream import ChunkStream
from gateway.core.usage import estimate_message_tokens

_DEFAULT_RESERVED_TOKENS = 1024  # for an answer without a limit
_MAX_RESERVED_TOKENS = 131_072  # clients can write any number, and a reservation holds up their whole team
_FEATURE_OF_PART = {"image_url": "images", "input_audio": "audio", "file": "files"}


class Generation(Operation):
    can_stream = True
    form: ClassVar[ChoiceForm]
    id_prefix: ClassVar[str]

    def count_choices(self, body: Json) -> int:
        count: int = body.get("n") or 1
        return count

    def features(self, body: Json) -> set[str]:
        features = set()
        if (body.get("tools") or body.get("functions")) and body.get("tool_choice") != "none":
            features.add("tools")
        if (wanted := body.get("response_format")) is not None:
            if type(wanted) is str:  # a client's has been checked, so this one is from the file
                message = f"The model's `response_format` setting is for audio or images, not for {self.plural}"
                raise ApiError(400, message, "unsupported_feature", param="model")
            if wanted and wanted.get("type") != "text":
                features.add("response_format")
        if (body.get("n") or 1) > 1:
            features.add("n")
        if "audio" in (body.get("modalities") or ()):
            features.add("audio")
        for message in body.get("messages") or ():
            if type(message.get("content")) is list:
                kinds = {part.get("type") for part in message["content"]}
                features.update(feature for kind, feature in _FEATURE_OF_PART.items() if kind in kinds)
        return features

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        prompt = self.estimate_prompt_tokens(body)
        answers = (self.form.as_message(choice) for choice in (reply["choices"] if reply else ()))
        completion = sum(map(estimate_message_tokens, answers))
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total, "estimated": True}

    def likely_answer_tokens(self, body: Json, context_length: int | None = None) -> int:
        limits = [body[name] for name in ("max_completion_tokens", "max_tokens") if body.get(name) is not None]
        answer = limits[0] if limits and limits[0] >= 0 else _DEFAULT_RESERVED_TOKENS
        answer = min(answer, context_length or _MAX_RESERVED_TOKENS)
        return max(answer, min(answer * self.count_choices(body), _MAX_RESERVED_TOKENS))

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        identity = self._identity(self.form.reply_object, model, request_id)
        if type(reply.get("id")) is str and reply["id"]:
            identity["id"] = reply["id"]
        normalise_envelope(reply, identity)
        choices = reply["choices"]
        if not choices:
            raise ValueError("no choices")
        for position, choice in enumerate(choices):
            if len(choices) == 1 or type(choice.get("index")) is not int:
                choice["index"] = position
            self.form.normalise_whole(choice)
        return ["n"] if len(choices) < (sent.get("n") or 0) else []

    def open_stream(self, model: str, request_id: str, sent: Json, max_bytes: int) -> ChunkStream:
        stream = ChunkStream(self.form, self._identity(self.form.chunk_object, model, request_id), max_bytes)
        stream.expected_choices = self.count_choices(sent)
        return stream

    def _identity(self, object_type: str, model: str, request_id: str) -> Json:
        reply_id = f"{self.id_prefix}-{request_id}"
        return {"id": reply_id, "object": object_type, "created": int(time.time()), "model": model}
