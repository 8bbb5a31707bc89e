"""What clients speak. Each API is one file or folder, and one line here for each of its routes."""

from pkgutil import resolve_name

from gateway.dialects import goinfer
from gateway.dialects.anthropic.dialect import CountTokens, Messages
from gateway.dialects.base import Dialect
from gateway.dialects.openai import ChatCompletions, Completions, Embeddings
from gateway.dialects.responses.dialect import Responses

ROUTES: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/embeddings": Embeddings,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/goinfer/completion": goinfer.Completion,
}
# These are imported when they are first called.
LAZY_ROUTES = {
    "/v1/rerank": "rerank:Rerank",
    "/v1/audio/transcriptions": "audio:Transcriptions",
    "/v1/audio/translations": "audio:Translations",
    "/v1/audio/speech": "audio:Speech",
    "/v1/images/generations": "images:Generations",
    "/infill": "llamacpp:Infill",
    "/tokenize": "llamacpp:Tokenize",
    "/detokenize": "llamacpp:Detokenize",
}


def dialect_at(path: str) -> type[Dialect] | None:
    if path in LAZY_ROUTES:
        dialect: type[Dialect] = resolve_name(f"gateway.dialects.{LAZY_ROUTES[path]}")
        return dialect
    return ROUTES.get(path)
