"""All that a provider bills for an attempt. The log keeps it, so that the attempt can be priced again."""

from typing import Literal

from msgspec import Struct


class Counts(Struct, omit_defaults=True, gc=False):
    """Of one call of a model. These names are stored, and users query them."""

    prompt: int = 0
    completion: int = 0
    # Parts of the prompt. What is cached or written for longer is also a part of the count before it.
    cached: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    cache_write_12h: int = 0
    audio_input: int = 0
    cached_audio: int = 0
    image_input: int = 0
    cached_image: int = 0
    # Parts of the completion.
    reasoning: int = 0
    audio_output: int = 0
    image_output: int = 0
    # What is not tokens.
    web_searches: int = 0
    file_searches: int = 0
    seconds: float = 0
    characters: int = 0
    images: int = 0
    searches: int = 0
    # What decides the rates, unless it is the attempt's own model, the standard tier and no region.
    model: str | None = None
    tier: str | None = None
    region: str | None = None
    reported_cost: float | None = None


class Cost(Struct, frozen=True, gc=False):
    amount: float
    source: Literal["reported", "file", "catalogue"]
    is_guess: bool = False  # another model worked on the request, and has no price
