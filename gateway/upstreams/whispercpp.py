"""whisper.cpp's server. It has one route, /inference, on which a field asks for a translation."""

from gateway.core.errors import unsupported
from gateway.upstreams.base import ProbeResult
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.openai import OpenAi

# After an error the server keeps that request's settings for the next, even its prompt. So these are always sent.
_DEFAULTS = {"language": "auto", "prompt": "", "response_format": "json", "temperature": 0}
_IGNORED = ("chunking_strategy", "include[]", "known_speaker_names[]", "known_speaker_references[]")


class WhisperCpp(OpenAi):
    is_self_hosted = True
    main_routes = ("/inference",)
    routes_start_at_root = True
    kinds = ("transcription", "translation")

    async def pass_through(self, exchange: Exchange, path: str) -> None:
        body = exchange.body
        if body.get("response_format") == "diarized_json":
            raise unsupported("diarized_json")
        exchange.dropped += [name for name in _IGNORED if body.pop(name, None) is not None]
        for name, value in _DEFAULTS.items():
            body[name] = body.get(name) or value
        body["translate"] = exchange.call.kind == "translation"
        await super().pass_through(exchange, "/inference")

    async def probe(self) -> ProbeResult:
        await self.http.lookup("/health")
        return ProbeResult(slots=1)

    async def list_models(self) -> dict[str, int | None]:
        return {}
