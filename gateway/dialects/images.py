"""OpenAI's route for making images."""

from gateway.dialects.relayed import RelayedDialect


class Generations(RelayedDialect):
    kind = "image_generation"
    repeated_fields = ("prompt",)
    text_fields = ("prompt", "negative_prompt")
    has_media = True
