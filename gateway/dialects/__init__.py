"""What clients speak. Each API is one file, and one line here for each of its routes."""

from gateway.dialects import anthropic, goinfer, responses
from gateway.dialects.base import Dialect
from gateway.dialects.openai import ChatCompletions, Completions, Embeddings

ROUTES: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/embeddings": Embeddings,
    "/v1/responses": responses.Responses,
    "/v1/messages": anthropic.Messages,
    "/v1/messages/count_tokens": anthropic.CountTokens,
    "/goinfer/completion": goinfer.Completion,
}
