"""The targets that read bytes by themselves: the SSE decoder, the configuration reader and GGUF headers."""

import functools
import os
import re
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random
from unittest.mock import patch

import yaml
from msgspec import Struct

from gateway.config.load import load_audit, load_key_settings
from gateway.core.errors import UpstreamError, UserError
from gateway.core.jsonio import dumps
from gateway.core.sse import SseDecoder, parse_event
from gateway.local.gguf import read_metadata
from gateway.server.configuration import load_config
from testbed.fuzz.mutation import Mutator, cut_up, damage, words_in
from testbed.fuzz.replies import FAMILIES
from testbed.fuzz.traffic import SSE_TOKENS

_EXAMPLE = Path(__file__).parents[2] / "config.example.yaml"
_ENVIRONMENT = {"ADMIN_KEY": "a", "SUPPORT_KEY": "b", "OPENROUTER_API_KEY": "c", "REPLICATE_API_TOKEN": "d"}
_MAX_REPEATS = 200  # thousands of upstreams take a second, and rightly so
_YAML_TOKENS = (
    *(
        b"&a ",
        b"*a",
        b"<<: *a\n",
        b"&a {<<: *a}",
        b"&a [*a, *a]",
        b"&a {<<: [*a, *a]}",
        b"? ",
        b": ",
        b"- ",
        b"|\n",
        b"---\n",
        b"%YAML 9\n",
    ),
    *(b"!!binary ", b"!!set ", b"!!int ", b"!!float ", b"!!null ", b"!!merge ", b"!x ", b"${A}", b"${A:-1}", b"~"),
    *(b"[", b"{", b"'", b'"', b"\t", b"\n", b"  ", b"#", b".nan", b".inf", b"0x_", b"=", b"2001-13-45", b'"\\0"'),
)
_MODEL = {
    "name": "a/b",
    "template": "chatml",
    "defaults": {"temperature": 0.2, "stop": ["END"], "response_format": {"type": "text"}, "options": {"a": [1]}},
    "overrides": {"max_tokens": 9},
    "initial_messages": [{"role": "system", "content": "Be kind"}],
    "price": {"input": 1, "cache_write": 2},
    "capabilities": {"context_length": 9, "prefill": True},
}
_PRICE = {"input": 1, "output": 2, "per_web_search": 1, "above": {200000: {"input": 6}}, "factors": {"flex": 0.5}}
_LAUNCH = {"command": ["server", "-v"], "directory": "models", "env": {"A": "b"}, "ttl": 5}
_UPSTREAMS = [
    {"type": "openai", "url": "http://[::1]:9/v1?a=b", "headers": {"A": "b"}, "models": {"m": _MODEL}},
    {"type": "openai", "api_key": "k", "api": "responses", "catalogue": "openai", "prices": {"g*": _PRICE}},
    {"type": "vertex", "url": "https://aiplatform.example/v1", "credentials": "google", "shared_state": True},
    {"type": "azure", "url": "https://a.openai.azure.com", "api_key": "k", "drop_params": ["seed"]},
    {"type": "anthropic", "api_key": "k", "timeouts": {"idle": 5}},
    {"type": "ollama", "models": {"m": "llama"}},
    {"type": "gpt4all", "models": {"m": {"file": "a.gguf", "threads": 2}}},
    {"type": "llamacpp", "launch": _LAUNCH, "models": {"m": {"file": "a.gguf", "args": ["-a"], "gpu_layers": 1}}},
    {"type": "llamacpp", "launch": {}, "models": {"m": {"file": "https://example.com/a.gguf", "sha256": "0" * 64}}},
    {"type": "tgi", "launch": _LAUNCH, "models": {"m": {"model_id": "a/b", "quantize": "awq"}}},
]
_ACCESS = {
    "listen": "[::]:4000",
    "trusted_proxies": ["10.0.0.0/8"],
    "cors_origins": ["https://chat.example.com"],
    "keys": [{"name": "k", "key_sha256": "0" * 64, "upstreams": ["u"], "deny": ["a*"], "team": "t"}],
    "teams": [{"name": "t", "expires": "2099-01-31T12:00+01:00", "per_user": {"budget": {"day": 1}}}],
    "managed_keys": True,
    "routing": {"fallbacks": {"m": ["n"]}},
}
_FEATURES = {
    "keys": [{"name": "k", "key": "sk-k", "team": "t", "mcp": ["s/*"], "priority": "low", "cache": {"seconds": 9}}],
    "teams": [{"name": "t", "mcp": ["s/a"], "budget": {"week": 1}}],
    "mcp_servers": [
        {"name": "s", "url": "https://a.example/mcp?key=b", "headers": {"A": "b"}, "deny": ["c*"]}
        | {"timeouts": {"total": 5}}
    ],
    "sso": {
        "issuer": "https://login.example",
        "public_url": "https://gateway.example",
        "client_id": "c",
        "api_audience": "a",
        "scopes": ["openid"],
        "key_days": 3,
        "groups": {"g": {"team": "t", "roles": ["team_admin"]}},
    },
    "alerts": [{"url": "https://a.example/hook", "format": "json", "secret": f"whsec_{'A' * 32}", "events": ["spill"]}],
    "guards": [{"name": "g", "detect": ["card"], "pattern": "a+", "action": "block", "mask": True, "teams": ["t"]}],
    "routing": {"splits": {"m": {"m": 90, "n": 10}}},
    "limits": {"max_file_mb": 1, "max_stored_mb": 2, "max_tools": 3},
    "audit": {"search_index": False, "keep_days": 2, "seal_key": "k" * 32},
}


class Events(Struct):
    reads: list[str]  # as Latin-1

    def run(self):
        with suppress(UpstreamError):
            whole = _events_in(["".join(self.reads)])
            assert _events_in(self.reads) == whole, "the events depend on where the bytes were cut"


class ConfigFile(Struct):
    data: str  # as Latin-1

    def run(self):
        path = _written(self.data)
        with patch.dict(os.environ, _ENVIRONMENT):
            for load in (load_config, load_audit, load_key_settings):
                with suppress(UserError):
                    load(path)


class GgufFile(Struct):
    data: str  # as Latin-1

    def run(self):
        with suppress(ValueError):
            read_metadata(_written(self.data))


def damaged_events(random: Random):
    seed = random.choice(_streams())
    data = b"".join(seed.encode(seed.value)).replace(b"\n", random.choice((b"\n", b"\r\n", b"\r")))
    case = Events([read.decode("latin-1") for read in cut_up(damage(data, random, SSE_TOKENS), random)])
    return case, case.run


def damaged_config(random: Random):
    seeds, mutator = _configs()
    seed, roll = random.choice(seeds), random.random()
    if roll < 0.25:
        data = damage(yaml.safe_dump(seed).encode(), random, _YAML_TOKENS, _MAX_REPEATS)
    else:
        data = dumps(mutator.mutate(seed, random)).replace(b'":', b'": ')  # JSON is YAML
        if roll < 0.5:  # YAML's own syntax, in place of one value or before it
            value = random.choice(list(re.finditer(rb'(?<=: )("[^"]*"|[\d.]*)|$', data)))
            data = data[: value.start()] + random.choice(_YAML_TOKENS) + data[random.choice(value.span()) :]
    case = ConfigFile(data.decode("latin-1"))
    return case, case.run


def damaged_gguf(random: Random):
    entries = [_gguf_string(b"general.name") + _gguf_value(random) for _ in range(random.randrange(6))]
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + b"".join(entries)
    numbers = [struct.pack("<Q", number) for number in (1, 8, 9, 2**20, 2**31, 2**33, 2**40, 2**63 - 1, 2**63)]
    case = GgufFile(damage(data, random, (*numbers, struct.pack("<IQ", 9, 1))).decode("latin-1"))
    return case, case.run


def _events_in(reads):
    decoder = SseDecoder(2**20)
    frames = [frame for read in reads for frame in decoder.feed(read.encode("latin-1"))]
    return list(filter(None, map(parse_event, [*frames, decoder.flush()])))


@functools.cache
def _streams():
    return [
        seed for family in FAMILIES.values() for seeds in family.routes.values() for seed in seeds if seed.is_stream
    ]


@functools.cache
def _configs():
    seeds = [yaml.safe_load(_EXAMPLE.read_text())]
    seeds += (more | {"upstreams": [{"name": "u"} | upstream]} for upstream in _UPSTREAMS for more in ({}, _ACCESS))
    seeds += (_FEATURES | {"upstreams": [{"name": "u"} | upstream]} for upstream in _UPSTREAMS[:3] * 4)
    words = words_in("config/*.py", "local/settings.py", "upstreams/__init__.py")
    return seeds, Mutator(seeds, words, _MAX_REPEATS)


def _gguf_string(text):
    return struct.pack("<Q", len(text)) + text


def _gguf_value(random):
    """Its type, and then the value."""
    kind, item = random.choice(((4, b"\7\0\0\0"), (7, b"\1"), (12, bytes(8)), (8, _gguf_string(b"llama"))))
    for _ in range(random.choice((0, 0, 1, 2))):
        kind, item = 9, struct.pack("<IQ", kind, 3) + item * 3
    return struct.pack("<I", kind) + item


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="gateway-fuzz-")


def _written(data):
    path = Path(_folder().name, "input")
    path.write_bytes(data.encode("latin-1"))
    return path
