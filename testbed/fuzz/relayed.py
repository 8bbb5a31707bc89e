"""The targets for reranking, audio, images and llama.cpp's own routes. Either the request or the reply is damaged."""

import functools
from random import Random
from typing import NamedTuple

from gateway.core.jsonio import dumps
from testbed.fuzz.mutation import Mutator, as_header, damage, words_in
from testbed.fuzz.rig import JSON, MODEL, Reply
from testbed.fuzz.traffic import Traffic


class Route(NamedTuple):
    path: str
    types: tuple[str, ...]  # of upstream
    request: dict
    reply: dict


_USAGE = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5, "seconds": 2, "cost": 0.1}
_IMAGE = "data:image/png;base64,iVBORw0KGgo="
ROUTES = {
    "rerank": Route(
        "/v1/rerank",
        ("openai", "llamacpp"),
        {"query": "Why", "documents": ["So", {"text": "No"}], "top_n": 2, "return_documents": True},
        {
            "results": [{"index": 0, "relevance_score": -1.5}, {"index": 1, "score": 2}],
            "meta": {"billed_units": {"search_units": 1}},
            "usage": _USAGE,
        },
    ),
    "form": Route(
        "/v1/audio/transcriptions",
        ("openai", "whispercpp"),
        {"prompt": "Names", "temperature": "0.2", "language": "en", "timestamp_granularities[]": "word", "n": "1"},
        {"text": "Hello", "duration": "1.5", "segments": [{"text": "Hello"}], "usage": _USAGE},
    ),
    "speech": Route(
        "/v1/audio/speech",
        ("openai",),
        {"input": "Hello", "voice": "alloy", "instructions": "Slowly", "speed": 1, "response_format": "mp3"},
        {"error": {"message": "No such voice"}},
    ),
    "images": Route(
        "/v1/images/generations",
        ("openai",),
        {"prompt": "A fox", "n": 2, "size": "256x256", "response_format": "b64_json", "image": _IMAGE},
        {"data": [{"b64_json": "iVBORw0KGgo=", "revised_prompt": "Fox"}, {"url": _IMAGE}], "usage": _USAGE},
    ),
    "infill": Route(
        "/infill",
        ("llamacpp",),
        {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "prompt": "d", "n_predict": 4}
        | {"response_fields": ["content"], "stream": True},
        {"content": "e", "model": "f", "tokens_evaluated": 3, "tokens_predicted": 1, "timings": {"cache_n": 1}},
    ),
    "tokenize": Route("/tokenize", ("llamacpp",), {"content": "Hello", "with_pieces": False}, {"tokens": [1, 2]}),
    "detokenize": Route("/detokenize", ("llamacpp",), {"tokens": [1, 2]}, {"content": "Hello"}),
}
_PRICE = {"input": 1, "output": 1, "per_minute": 1, "per_million_characters": 1, "per_image": 1, "per_search": 1}
_WAV = b"RIFF(\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0@\x1f\0\0\x80>\0\0\2\0\x10\0data\4\0\0\0\0\0\0\0"
_FORM_TYPE = b'multipart/form-data; boundary="b"'
_FORM_TOKENS = (
    b"\r\n--b\r\n",
    b"\r\n--b--",
    b"\r\n",
    b'"',
    b";",
    b"\\",
    b"*=",
    b"*0*=a''%ff",
    b"; name*=x'y'%41",
    b"=?",
)
_FORMATS = ("json", "verbose_json", "text", "srt", "vtt")


def damaged_traffic(name: str, random: Random):
    route, damages_request = ROUTES[name], random.random() < 0.6
    fields = {"model": MODEL} | route.request
    if name == "form":
        fields |= {"response_format": random.choice(_FORMATS), "stream": random.choice(("true", "false"))}
        body, content_type = form(fields, damage(_WAV, random) if damages_request else _WAV, random, damages_request)
    else:
        body, content_type = dumps(_mutator().mutate(fields, random) if damages_request else fields), JSON

    def invent(path, sent):
        if not sent:
            return Reply(["{}"])
        data = dumps(route.reply if damages_request else _mutator().mutate(route.reply, random))
        headers = {"Content-Type": random.choice((JSON, "audio/mpeg", "audio/mpeg")), "Content-Length": str(len(data))}
        status = random.choice((200,) * 12 + (204, 400, 404, 405, 500, 501))
        return Reply([data.decode("latin-1")], status, headers, is_cut=random.random() < 0.05)

    upstream = {"type": random.choice(route.types), "models": {MODEL: {"price": _PRICE}}}
    case = Traffic([upstream], route.path, body.decode("latin-1"), headers={"Content-Type": content_type})
    return case, functools.partial(case.run, invent)


def form(fields, file: bytes, random, is_damaged):
    """The body, and its type."""
    start, content_type = b"--b\r\nContent-Disposition: form-data; name=", _FORM_TYPE
    parts = [b'%b"%b"\r\n\r\n%b\r\n' % (start, name.encode(), value.encode()) for name, value in fields.items()]
    parts.append(b'%b"file"; filename="a.wav"\r\nContent-Type: audio/wav\r\n\r\n%b\r\n' % (start, file))
    if is_damaged:
        at = random.randrange(len(parts))
        parts[at] = damage(parts[at], random, _FORM_TOKENS) if random.random() < 0.8 else parts[at] * 2
        if random.random() < 0.1:
            content_type = damage(content_type, random, _FORM_TOKENS)[:4000]
    return b"".join(parts) + b"--b--\r\n", as_header(content_type)


@functools.cache
def _mutator():
    seeds = [seed for route in ROUTES.values() for seed in (route.request, route.reply)]
    return Mutator(seeds, words_in("dialects/*.py", "operations/*.py", "core/validate.py", "upstreams/passthrough.py"))
