"""What clients speak. Each API is one file or folder, and one line here for each of its routes."""

import functools
from pkgutil import resolve_name

from gateway.dialects.base import Dialect

# A dialect that is given by its name is imported when its route is first called.
ROUTES: dict[str, type[Dialect] | str] = {
    "/v1/chat/completions": "gateway.dialects.openai:ChatCompletions",
    "/v1/completions": "gateway.dialects.openai:Completions",
    "/v1/embeddings": "gateway.dialects.openai:Embeddings",
    "/v1/responses": "gateway.dialects.responses.dialect:Responses",
    "/v1/responses/compact": "gateway.dialects.responses.dialect:Compact",
    "/v1/messages": "gateway.dialects.anthropic.dialect:Messages",
    "/v1/messages/count_tokens": "gateway.dialects.anthropic.dialect:CountTokens",
    "/v1/rerank": "gateway.dialects.passthrough:Rerank",
    "/v1/audio/transcriptions": "gateway.dialects.audio:Transcriptions",
    "/v1/audio/translations": "gateway.dialects.audio:Translations",
    "/v1/audio/speech": "gateway.dialects.audio:Speech",
    "/v1/images/generations": "gateway.dialects.passthrough:Generations",
    "/goinfer/completion": "gateway.dialects.goinfer:Completion",
    "/infill": "gateway.dialects.llamacpp:Infill",
    "/tokenize": "gateway.dialects.llamacpp:Tokenize",
    "/detokenize": "gateway.dialects.llamacpp:Detokenize",
}
_imported = functools.cache(resolve_name)


def dialect_at(route: str) -> type[Dialect]:
    dialect = ROUTES[route]
    return _imported(dialect) if isinstance(dialect, str) else dialect
