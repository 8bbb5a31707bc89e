"""goinfer's completion API: a raw prompt in, numbered token events out."""

import time
from collections.abc import Callable

from gateway.core.call import Call
from gateway.core.chunks import Chunk
from gateway.core.errors import ApiError, invalid
from gateway.core.fields import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    expect,
    expect_fields,
    value_at,
    without_nulls,
)
from gateway.core.jsonio import Json
from gateway.core.sse import encode_event
from gateway.core.validate import check_request
from gateway.dialects.base import Dialect
from gateway.dialects.chat_request import printable_name

_CARRIED = {
    "stream": BOOLEAN,
    "top_k": INTEGER,
    "top_p": NUMBER,
    "temperature": NUMBER,
    "frequency_penalty": NUMBER,
    "presence_penalty": NUMBER,
    "repeat_penalty": NUMBER,
    "tfs_z": NUMBER,
    "stop": ARRAY,
}
_TRANSLATED = {"prompt": STRING, "template": STRING, "model": OBJECT, "n_predict": INTEGER}
_FIELDS = _CARRIED | _TRANSLATED | {"threads": INTEGER}
_MODEL = {"name": STRING, "ctx": INTEGER, "gpu_layers": INTEGER}
# goinfer's other defaults switch their feature off, so they need not be sent.
_DEFAULTS = {"n_predict": 512, "top_k": 40, "top_p": 0.95, "temperature": 0.2, "stop": ["</s>"], "template": "{prompt}"}


class Completion(Dialect):
    repeated_fields = ("prompt", "template")

    def __init__(self, request_id: str) -> None:
        super().__init__(request_id)
        self._started = time.monotonic()
        self._thinking: float | None = None  # seconds until the first token
        self._tokens = 0

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        sent = _DEFAULTS | without_nulls(body)
        expect_fields(sent, _FIELDS)
        prompt = expect(body.get("prompt"), STRING, "prompt")
        model = dict(expect(sent.get("model", {}), OBJECT, "model"))
        expect_fields(model, _MODEL, "model.")
        inner: Json = {name: sent[name] for name in _CARRIED if name in sent}
        inner["model"] = model.pop("name", None) or _only_model(callable_models())
        inner["prompt"] = str(sent["template"]).replace("{prompt}", prompt, 1)
        if expect(sent["n_predict"], INTEGER, "n_predict") > 0:
            inner["max_tokens"] = sent["n_predict"]
        check_request("completion", inner)
        dropped = [printable_name(name) for name in sent if name not in _CARRIED and name not in _TRANSLATED]
        return Call("completion", inner, dropped + [f"model.{printable_name(name)}" for name in model])

    def reply(self, reply: Json) -> Json:
        # A whole reply shows no first token, but llama.cpp says how long it spent writing.
        total = time.monotonic() - self._started
        writing = value_at(reply, "timings", "predicted_ms")
        thinking = total - writing / 1000 if type(writing) is float and 0 < writing / 1000 < total else 0.0
        return _result(reply, reply["usage"]["completion_tokens"], thinking, total)

    def chunks(self, chunks: list[Chunk]) -> bytes:
        events = []
        if self._thinking is None:
            self._thinking = time.monotonic() - self._started
            data = {"thinking_time": int(self._thinking * 1e9), "thinking_time_format": _duration(self._thinking)}
            events.append(_event("system", "start_emitting", 0, data))
        for chunk in chunks:
            for choice in chunk.choices():
                if choice["text"]:
                    events.append(_event("token", choice["text"], self._tokens))
                    self._tokens += 1
        return b"".join(events)

    def stream_end(self, reply: Json) -> bytes:
        result = _result(reply, self._tokens, self._thinking or 0.0, time.monotonic() - self._started)
        return _event("system", "result", self._tokens + 1, result)

    def stream_error(self, error: ApiError) -> bytes:
        return _event("error", str(error), self._tokens + 1, self.error(error)["error"])


def _only_model(names: list[str]) -> str:
    if len(names) != 1:
        raise invalid("model.name", "is required, unless this key may call exactly one named model")
    return names[0]


def _event(kind: str, content: str, number: int, data: Json | None = None) -> bytes:
    return encode_event({"content": content, "num": number, "msg_type": kind, "data": data})


def _result(reply: Json, tokens: int, thinking: float, total: float) -> Json:
    emitting = total - thinking
    stats: Json = {"tokensPerSecond": round(tokens / emitting, 2) if emitting else 0.0, "totalTokens": tokens}
    for name, seconds in (("thinkingTime", thinking), ("emitTime", emitting), ("totalTime", total)):
        stats |= {name: seconds, f"{name}Format": _duration(seconds)}
    # Clients of goinfer 0.11 read the numbers under `stats`, and earlier ones beside the text.
    return {"text": reply["choices"][0]["text"], **stats, "stats": stats}


def _duration(seconds: float) -> str:
    """In the manner of Go's durations: 250.5ms, 1.5s, 2m3s."""
    minutes, rest = divmod(round(seconds, 3), 60)
    if 0 < seconds < 1:
        return f"{round(seconds * 1000, 3):g}ms"
    return f"{minutes:.0f}m{round(rest, 3):g}s" if minutes else f"{rest:g}s"
