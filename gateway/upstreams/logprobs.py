"""For servers that give a completion's logprobs in the shape of a chat's."""

from gateway.core.jsonio import Json


class TextLogprobs:
    """Gives one choice's tokens, piece by piece, the shape that OpenAI's completions have."""

    def __init__(self, offset: int) -> None:
        """`offset` is the prompt's length, from which `text_offset` counts."""
        self._offset = offset

    def of(self, tokens: list[Json]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [
                {str(each["token"]): _logprob(each) for each in (*(token.get("top_logprobs") or ()), token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def _logprob(token: Json) -> float:
    return -9999.0 if token.get("logprob") is None else token["logprob"]  # JSON has no -Infinity
