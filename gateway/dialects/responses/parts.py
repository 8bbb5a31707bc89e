"""The content of a Responses message or tool output, as parts in the inner form."""

import re
from typing import Any

from gateway.core.errors import invalid
from gateway.core.fields import ARRAY, OBJECT, STRING, expect
from gateway.core.jsonio import Json
from gateway.dialects.chat_request import ChatRequest, file_part, optional_string, required_string, text_part

_TEXT_KINDS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_INLINE_AUDIO = re.compile(r"data:audio/([\w-]{1,32})[^,]{0,100};base64,")
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav"}


def parts_of(request: ChatRequest, content: Any, param: str) -> list[Json]:
    if type(expect(content, STRING + ARRAY, param)) is str:
        return [text_part(content)]
    parts = (_part(request, part, f"{param}[{position}]") for position, part in enumerate(content))
    return [part for part in parts if part]


def _part(request: ChatRequest, part: Any, where: str) -> Json | None:
    kind = required_string(expect(part, OBJECT, where), "type", where)
    for name in ("annotations", "logprobs", "prompt_cache_breakpoint"):
        if part.get(name):
            request.drop(name, "input.")
    if kind in _TEXT_KINDS:
        return text_part(required_string(part, "text", where))
    if kind == "refusal":
        return text_part(required_string(part, "refusal", where))
    if kind == "input_image":
        return _image(request, part, where)
    if kind == "input_file":
        return _file(request, part, where)
    if kind == "input_audio":
        return _audio(part, where)
    request.drop(kind, "input.")
    return None


def _image(request: ChatRequest, part: Json, where: str) -> Json:
    if not (url := optional_string(part, "image_url", where)):
        return _stored_file(part, where, "image_url")
    image = {"url": url}
    if part.get("detail") in ("low", "high"):
        image["detail"] = part["detail"]
    elif part.get("detail") == "original":
        image["detail"] = "high"
        request.drop("input.detail")
    return {"type": "image_url", "image_url": image}


def _file(request: ChatRequest, part: Json, where: str) -> Json:
    if part.get("detail") not in (None, "auto"):
        request.drop("input.detail")
    if data := optional_string(part, "file_data", where) or optional_string(part, "file_url", where):
        return file_part(filename=optional_string(part, "filename", where) or "document.pdf", file_data=data)
    return _stored_file(part, where, "file_data")


def _audio(part: Json, where: str) -> Json:
    if part.get("input_audio") is not None:
        return {"type": "input_audio", "input_audio": expect(part["input_audio"], OBJECT, f"{where}.input_audio")}
    if not (url := optional_string(part, "audio_url", where)):
        return _stored_file(part, where, "audio_url")
    if not (inline := _INLINE_AUDIO.match(url)):
        return file_part(filename="audio", file_data=url)
    audio = {"data": url[inline.end() :], "format": _AUDIO_FORMATS.get(inline[1], inline[1])}
    return {"type": "input_audio", "input_audio": audio}


def _stored_file(part: Json, where: str, inline_field: str) -> Json:
    if file_id := optional_string(part, "file_id", where):
        return file_part(file_id=file_id)
    raise invalid(f"{where}.{inline_field}", "is required, unless 'file_id' is given")
