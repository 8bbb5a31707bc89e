"""What clients speak. Each API is one file, and one line here for each of its routes."""

from gateway.dialects.base import Dialect
from gateway.dialects.openai import ChatCompletions, Completions, Embeddings

ROUTES: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/embeddings": Embeddings,
}
