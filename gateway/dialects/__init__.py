"""What clients speak. Each API is one file, and one line here for each of its routes."""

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
